"""Opening the files that people hand us, and the one place where their bytes become text."""

import bz2
import codecs
import gzip
import io
import lzma
import os
import sys
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import chain
from typing import IO, Any

from retryledger.domain.errors import InvalidInput
from retryledger.domain.text import printable

StrPath = str | os.PathLike[str]

UTF_8 = "utf-8"
CHUNK_BYTES = 8 << 20
EXPANDED_BYTES = 64 << 30
EXPANSION = 600
"""Times its compressed size, once past `EXPANSION_GRACE`. Identical lines gzip about 300-fold."""
EXPANSION_GRACE = 32 << 20

_SAMPLE_BYTES = 4 << 20
# Single-byte encodings cannot be told apart on mostly ASCII text, so only the commonest is listed.
_CANDIDATES = [
    *("utf_8", "cp1252"),
    *("utf_16", "utf_16_le", "utf_16_be", "utf_32", "utf_32_le", "utf_32_be"),
]
_COMPRESSED: dict[bytes, Callable[[Any], Any]] = {
    b"\x1f\x8b": gzip.open,
    b"BZh": bz2.open,
    b"\xfd7zXZ\x00": lzma.open,
}
_NOT_TEXT = {
    b"PK\x03\x04": "a zip archive or a spreadsheet; unpack it, or export it as CSV",
    b"\xd0\xcf\x11\xe0": "a spreadsheet; export it as CSV",
    b"\x28\xb5\x2f\xfd": "compressed with zstd; pipe it in through `zstd -dc`",
    b"SQLite format 3": "a SQLite database, not text",
}


def encoding_of(start: bytes, named: str | None = None) -> str:
    """Python's name for the encoding that the user `named`, or else for that of a file's start."""
    if named is None:
        from charset_normalizer import from_bytes  # many commands read no file

        # A sample that ends inside a character would rule its encoding out.
        ends = range(_SAMPLE_BYTES, 0, -4) if len(start) > _SAMPLE_BYTES else ()
        sample = start[: next((end for end in ends if start[end - 2 : end].isascii()), None)]
        found = from_bytes(sample, cp_isolation=_CANDIDATES, preemptive_behaviour=False).best()
        named = found.encoding if found and found.encoding != "ascii" else UTF_8
    try:
        b"\n\0\0\0".decode(named, "replace")  # base64 is a codec too, but not of text
        return codecs.lookup(named).name
    except (LookupError, ValueError):
        raise InvalidInput(f"--encoding {named!r} is not an encoding, such as cp1251") from None


def text_of(data: bytes, encoding: str | None = None) -> str:
    """The text of a whole file. A byte that its encoding lacks becomes U+FFFD."""
    return data.decode(encoding_of(data, encoding), "replace").removeprefix("\ufeff")


def decoder(encoding: str) -> codecs.IncrementalDecoder:
    """For a stream in which one bad byte must cost no more than itself, such as a log."""
    return codecs.getincrementaldecoder(encoding)("replace")


@contextmanager
def open_text(path: StrPath, encoding: str | None = None) -> Iterator[Iterator[str]]:
    """A file's lines with their endings, as `csv` wants them. No byte is replaced or dropped."""
    with open_bytes(path) as chunks:
        first = next(chunks, b"")
        yield _lines(name_of(path), chain([first], chunks), encoding_of(first, encoding))


@contextmanager
def open_bytes(
    path: StrPath, advance: Callable[[int], None] | None = None
) -> Iterator[Iterator[bytes]]:
    """A file, or standard input for `-`, decompressed. `advance` is told of each read's size."""
    with ExitStack() as stack:
        try:
            piped = os.fspath(path) == "-"
            stream = sys.stdin.buffer if piped else stack.enter_context(open(path, "rb"))
        except OSError as error:
            raise InvalidInput(f"cannot read {name_of(path)}: {error.strerror}") from None
        yield _expanded(name_of(path), _Counted(stream, advance))


def name_of(path: StrPath) -> str:
    return "stdin" if os.fspath(path) == "-" else printable(os.fspath(path))


def is_plain(start: bytes) -> bool:
    """Whether a file that starts so is neither compressed nor of a known binary sort."""
    return not start.startswith((*_COMPRESSED, *_NOT_TEXT))


def _lines(name: str, chunks: Iterator[bytes], encoding: str) -> Iterator[str]:
    last = ""
    try:
        for text in codecs.iterdecode(chunks, encoding):
            text = last + text if last else text.removeprefix("\ufeff")
            *whole, last = io.StringIO(text, newline="").readlines() or [""]
            yield from whole
    except UnicodeError:
        raise InvalidInput(f"{name} is not {encoding} text; name its --encoding") from None
    if last:
        yield last


class _Counted(io.RawIOBase):
    """Counts what is read from disk, which is what progress and expansion are measured by."""

    def __init__(self, stream: IO[bytes], advance: Callable[[int], None] | None) -> None:
        self._stream, self._advance = stream, advance
        self._ahead = stream.read(16)  # a pipe cannot be rewound
        self.magic = self._ahead
        self.count = 0

    def readable(self) -> bool:
        return True

    def read(self, size: int = -1, /) -> bytes:
        if self._ahead:
            wanted = len(self._ahead) if size < 0 else size
            data, self._ahead = self._ahead[:wanted], self._ahead[wanted:]
            data += self._stream.read(size if size < 0 else size - len(data))
        else:
            data = self._stream.read(size)
        self.count += len(data)
        if self._advance:
            self._advance(len(data))
        return data


def _expanded(name: str, raw: _Counted) -> Iterator[bytes]:
    for magic, what in _NOT_TEXT.items():
        if raw.magic.startswith(magic):
            raise InvalidInput(f"{name} is {what}")
    opener = next((found for key, found in _COMPRESSED.items() if raw.magic.startswith(key)), None)
    if opener is None:
        yield from iter(lambda: raw.read(CHUNK_BYTES), b"")
        return
    size = 0
    try:
        with opener(raw) as stream:
            while chunk := stream.read(CHUNK_BYTES):
                size += len(chunk)
                if size > min(max(EXPANSION_GRACE, raw.count * EXPANSION), EXPANDED_BYTES):
                    raise InvalidInput(
                        f"{name} decompresses past the limit ({EXPANSION} times its size, "
                        f"or {EXPANDED_BYTES >> 30} GiB); decompress it yourself"
                    )
                yield chunk
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        raise InvalidInput(f"{name} is compressed, but damaged or cut short: {error}") from None
