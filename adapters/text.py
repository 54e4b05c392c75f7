"""Opening the files that people hand us, and the one place where their bytes become text."""

import bz2
import codecs
import gzip
import io
import lzma
import os
import sys
import zlib
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing, contextmanager, nullcontext
from typing import Any

from retryledger.domain.errors import InvalidInput
from retryledger.domain.text import printable

StrPath = str | os.PathLike[str]

CHUNK_BYTES = 8 << 20
EXPANDED_BYTES = 64 << 30
EXPANSION = 600
"""Times its compressed size, once past `EXPANSION_GRACE`. Identical lines gzip about 300-fold."""
EXPANSION_GRACE = 32 << 20

# Single-byte encodings cannot be told apart on mostly ASCII text, so only the commonest is listed.
_ENCODINGS = [
    *("utf_8", "cp1252"),
    *("utf_16", "utf_16_le", "utf_16_be", "utf_32", "utf_32_le", "utf_32_be"),
]
_SMALLEST_READ = 4096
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


def decoded(
    chunks: Iterable[bytes],
    encoding: str | None,
    errors: str = "replace",
    detected: Callable[[str], None] = lambda _: None,
) -> Iterator[str]:
    """The text of each chunk in turn. With no `encoding`, that of the first is `detected`."""
    decoder = None
    for chunk in chunks:
        if chunk and not decoder:
            if encoding is None:
                detected(encoding := _encoding_of(chunk))
            decoder = codecs.getincrementaldecoder(encoding_named(encoding))(errors)
            yield decoder.decode(chunk).removeprefix("\ufeff")
        else:
            yield decoder.decode(chunk) if decoder else ""
    if decoder and (rest := decoder.decode(b"", final=True)):
        yield rest


def _encoding_of(chunk: bytes) -> str:
    from charset_normalizer import from_bytes  # many commands read no file

    # A read may end inside a character, and such a sample would rule the true encoding out.
    ends = range(len(chunk) // 4 * 4, _SMALLEST_READ // 2, -4)
    end = next((end for end in ends if chunk[end - 2 : end].isascii()), None)
    # With more steps, each encoding would be judged on other stretches of the text.
    fitting = from_bytes(chunk[:end], steps=1, cp_isolation=_ENCODINGS, preemptive_behaviour=False)
    names = [each.encoding for each in fitting]
    return encoding_named("utf_8" if "utf_8" in names or not names else names[0])


def encoding_named(name: str) -> str:
    """Python's own name for an encoding."""
    try:
        b"\n\0\0\0".decode(name, "replace")  # base64 is a codec too, but not of text
        return codecs.lookup(name).name
    except (LookupError, ValueError):
        raise InvalidInput(f"--encoding {name!r} is not an encoding, such as cp1251") from None


def text_of(data: bytes) -> str:
    """The text of a whole file. A byte that its encoding lacks becomes U+FFFD."""
    return "".join(decoded([data], None))


@contextmanager
def open_text(path: StrPath, encoding: str | None = None) -> Iterator[Iterator[str]]:
    """A file's lines with their endings, as `csv` wants them. No byte is replaced or dropped."""
    with closing(chunks_of(path)) as chunks:
        yield _lines(name_of(path), chunks, encoding)


def _lines(name: str, chunks: Iterable[bytes], encoding: str | None) -> Iterator[str]:
    last = ""
    try:
        for text in decoded(chunks, encoding, "strict"):
            *whole, last = io.StringIO(last + text, newline="").readlines() or [""]
            yield from whole
    except UnicodeError:
        expected = encoding or "all UTF-8, UTF-16 or Windows-1252"
        raise InvalidInput(f"{name} is not {expected} text; name its --encoding") from None
    if last:
        yield last


def name_of(path: StrPath) -> str:
    return "stdin" if os.fspath(path) == "-" else printable(os.fspath(path))


def is_plain(start: bytes) -> bool:
    """Whether a file that starts so is neither compressed nor of a known binary sort."""
    return not start.startswith((*_COMPRESSED, *_NOT_TEXT))


def chunks_of(
    path: StrPath, advance: Callable[[int], None] | None = None
) -> Generator[bytes, None, None]:
    """A file, or standard input for `-`, decompressed. `advance` is told of each read's size."""
    name, piped = name_of(path), os.fspath(path) == "-"
    try:
        with nullcontext(sys.stdin.buffer) if piped else open(path, "rb") as file:
            counted = _Counted(file, advance)
            stream = io.BufferedReader(counted)
            start = stream.peek()
            if what := next((it for key, it in _NOT_TEXT.items() if start.startswith(key)), None):
                raise InvalidInput(f"{name} is {what}")
            if opener := next((it for k, it in _COMPRESSED.items() if start.startswith(k)), None):
                yield from _expanded(name, opener(stream), counted)
            else:
                yield from iter(lambda: stream.read(CHUNK_BYTES), b"")
    except OSError as error:
        raise InvalidInput(f"cannot read {name}: {error.strerror}") from None


class _Counted(io.RawIOBase):
    """Counts what is read from disk, which is what progress and expansion are measured by."""

    def __init__(self, file: Any, advance: Callable[[int], None] | None) -> None:
        self._file, self._advance = file, advance
        self.count = 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any, /) -> int:
        size: int = self._file.readinto(buffer)
        self.count += size
        if self._advance:
            self._advance(size)
        return size


def _expanded(name: str, stream: io.BufferedIOBase, counted: _Counted) -> Iterator[bytes]:
    size = 0
    try:
        while chunk := stream.read(CHUNK_BYTES):
            size += len(chunk)
            if size > min(max(EXPANSION_GRACE, counted.count * EXPANSION), EXPANDED_BYTES):
                raise InvalidInput(
                    f"{name} decompresses past the limit ({EXPANSION} times its size, "
                    f"or {EXPANDED_BYTES >> 30} GiB); decompress it yourself"
                )
            yield chunk
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        raise InvalidInput(f"{name} is compressed, but damaged or cut short: {error}") from None
