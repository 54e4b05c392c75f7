"""A file as people really save it, turned into clean UTF-8 in blocks of whole lines."""

import bz2
import gzip
import io
import lzma
import os
import re
import sys
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import chain
from typing import IO, Any

from retryledger.adapters.logs import limits
from retryledger.adapters.text import UTF_8, StrPath, decoder, encoding_of
from retryledger.domain.errors import InvalidInput
from retryledger.domain.text import printable

BLOCK_BYTES = 8 * limits.MIB
_SAMPLE_BYTES = 4 * limits.MIB
_HEAD_BYTES = 256 * 1024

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
COLOUR = r"\x1b\[[0-9;?]*[A-Za-z]"
_COLOUR = re.compile(COLOUR.encode())
_ENDS_IN_RETURN = re.compile(rb"[^\r\n]*+\r++(?!\n)")
_LONE_RETURN = re.compile(rb"\r(?!\n)")
_BYTE_ORDER_MARK = "\ufeff".encode()
_REPLACEMENT = "\ufffd".encode()


class Source:
    """Text that can be read once, by `blocks`, `lines` or `text`."""

    def __init__(self, name: str, chunks: Iterator[bytes], encoding: str | None = None) -> None:
        self.name = name
        first = next(chunks, b"")
        chosen = encoding_of(_sample(first), encoding)
        self.doubt: str | None = None
        """What a user should know of how the bytes were read. Final once they all have been."""
        if not encoding and chosen != UTF_8:
            self.doubt = f"the text is not UTF-8 and was read as {chosen} (see --encoding)"
        self._encoding = chosen
        chunks = _without_padding(
            text.encode() for text in map(decoder(chosen).decode, chain([first], chunks))
        )
        first = next(chunks, b"")
        self._chunks = chain([first], chunks)
        self._bare_returns = _ENDS_IN_RETURN.match(first[:_HEAD_BYTES]) is not None
        self.head = self._clean(first[:_HEAD_BYTES]).decode(errors="ignore")
        """The start of the text, to tell its format by."""
        self.empty = len(first) < _HEAD_BYTES and not self.head.strip()

    def blocks(self) -> Iterator[bytes]:
        rest, offset = b"", 0
        for chunk in self._chunks:
            ending = b"\r" if self._bare_returns and b"\n" not in chunk else b"\n"
            first_end = chunk.find(ending)
            if len(rest) + (len(chunk) if first_end < 0 else first_end) > limits.LINE_BYTES:
                raise InvalidInput(
                    f"{self.name}: the line at byte {offset:,} is longer than the limit of "
                    f"{limits.LINE_BYTES // limits.MIB} MiB"
                )
            cut = chunk.rfind(ending) + 1
            if cut:
                block, rest = b"".join((rest, memoryview(chunk)[:cut])), b""
                offset += len(block)
                yield self._clean(block)
            rest += chunk[cut:]
        if last := self._clean(rest):
            yield last

    def lines(self) -> Iterator[str]:
        """Each line with its ending."""
        for block in self.blocks():
            yield from io.StringIO(block.decode(), newline="\n")

    def text(self) -> str:
        whole = bytearray()
        for chunk in self._chunks:
            whole += chunk
            if len(whole) > limits.DOCUMENT_BYTES:
                raise InvalidInput(
                    f"{self.name}: one document may be at most "
                    f"{limits.DOCUMENT_BYTES // limits.MIB} MiB; JSON Lines has no such limit"
                )
        return self._clean(bytes(whole)).decode()

    def _clean(self, block: bytes) -> bytes:
        if b"\x1b" in block:
            block = _COLOUR.sub(b"", block)
        if self._bare_returns:
            block = _LONE_RETURN.sub(b"\n", block)
        if block.isascii():
            return block
        if not self.doubt and _REPLACEMENT in block:
            self.doubt = f"some bytes are not {self._encoding} and were replaced (see --encoding)"
        # Files that were joined together have a byte-order mark in the middle too.
        return block.replace(_BYTE_ORDER_MARK, b"")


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


@contextmanager
def open_source(
    path: StrPath, advance: Callable[[int], None] | None = None, encoding: str | None = None
) -> Iterator[Source]:
    """Open a file, or standard input for `-`. `advance` is told of each read's size."""
    piped = os.fspath(path) == "-"
    name = "stdin" if piped else printable(os.fspath(path))
    with ExitStack() as stack:
        try:
            stream = sys.stdin.buffer if piped else stack.enter_context(open(path, "rb"))
        except OSError as error:
            raise InvalidInput(f"cannot read {name}: {error.strerror}") from None
        yield Source(name, _expanded(name, _Counted(stream, advance)), encoding)


def _expanded(name: str, raw: _Counted) -> Iterator[bytes]:
    for magic, what in _NOT_TEXT.items():
        if raw.magic.startswith(magic):
            raise InvalidInput(f"{name} is {what}")
    opener = next((found for key, found in _COMPRESSED.items() if raw.magic.startswith(key)), None)
    if opener is None:
        yield from iter(lambda: raw.read(BLOCK_BYTES), b"")
        return
    size = 0
    try:
        with opener(raw) as stream:
            while chunk := stream.read(BLOCK_BYTES):
                size += len(chunk)
                allowed = max(limits.EXPANSION_GRACE, raw.count * limits.EXPANSION)
                if size > min(allowed, limits.EXPANDED_BYTES):
                    raise InvalidInput(
                        f"{name} decompresses past the limit ({limits.EXPANSION} times its size, "
                        f"or {limits.EXPANDED_BYTES >> 30} GiB); decompress it yourself"
                    )
                yield chunk
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        raise InvalidInput(f"{name} is compressed, but damaged or cut short: {error}") from None


def _sample(start: bytes) -> bytes:
    """The start of a file, cut between characters, since half of one rules its encoding out."""
    ends = range(_SAMPLE_BYTES, 0, -4) if len(start) > _SAMPLE_BYTES else ()
    return start[: next((end for end in ends if start[end - 2 : end].isascii()), None)]


def _without_padding(chunks: Iterator[bytes]) -> Iterator[bytes]:
    # A crash leaves NUL bytes at the end of a log, and rotation by truncating at its start.
    return filter(None, (chunk.replace(b"\0", b"") if 0 in chunk else chunk for chunk in chunks))
