"""A log's bytes as clean UTF-8, in blocks of whole lines."""

import re
from collections.abc import Iterable, Iterator

from retryledger.adapters.logs import limits
from retryledger.adapters.logs.tally import Tally
from retryledger.adapters.text import UTF_8, decoder, encoding_of
from retryledger.domain.errors import InvalidInput

COLOUR = r"\x1b\[[0-9;?]*[A-Za-z]"
_COLOUR = re.compile(COLOUR.encode())
_ENDS_IN_RETURN = re.compile(rb"[^\r\n]*+\r++(?!\n)[^\n]*+\Z")
_LONE_RETURN = re.compile(rb"\r(?!\n)")
_FIRST_BYTES = 256 * 1024


class Source:
    """Is given a file's bytes as they come, and holds back a line until it has ended."""

    def __init__(self, tally: Tally, encoding: str | None) -> None:
        self._tally, self._named = tally, encoding
        self._encoding = ""
        self._bare_returns: bool | None = None
        self._rest = b""
        self._offset = self._padding = 0

    def blocks(self, chunks: Iterable[bytes]) -> Iterator[bytes]:
        yield from filter(None, map(self.feed, chunks))
        if last := self.finish():
            yield last

    def feed(self, chunk: bytes) -> bytes:
        """The lines that `chunk` completes."""
        chunk = self._as_utf8(chunk)
        if self._bare_returns is None and (b"\n" in chunk or b"\r" in chunk[:-1]):
            self._bare_returns = _ENDS_IN_RETURN.match(chunk[:_FIRST_BYTES]) is not None
        ending = b"\r" if self._bare_returns and b"\n" not in chunk else b"\n"
        first_end = chunk.find(ending)
        if len(self._rest) + (len(chunk) if first_end < 0 else first_end) > limits.LINE_BYTES:
            raise InvalidInput(
                f"{self._tally.name}: the line at byte {self._offset:,} is longer than the limit "
                f"of {limits.LINE_BYTES // limits.MIB} MiB"
            )
        if first_end < 0:
            self._rest += chunk
            return b""
        cut = chunk.rfind(ending) + 1
        block, self._rest = b"".join((self._rest, memoryview(chunk)[:cut])), chunk[cut:]
        self._offset += len(block)
        return self._clean(block)

    def whole(self, chunks: Iterator[bytes]) -> bytes:
        """All of a document, whose one line may be longer than a log's."""
        parts, size = [], self._offset + len(self._rest)
        while size <= limits.DOCUMENT_BYTES and (chunk := next(chunks, b"")):
            parts.append(self._as_utf8(chunk))
            size += len(parts[-1])
        if size > limits.DOCUMENT_BYTES:
            raise InvalidInput(
                f"{self._tally.name}: one document may be at most "
                f"{limits.DOCUMENT_BYTES // limits.MIB} MiB; JSON Lines has no such limit"
            )
        return self._clean(b"".join([self._rest, *parts]))

    def head(self, block: bytes) -> str:
        """The start of the text, if `block` is the first that was given out."""
        start = block[:_FIRST_BYTES] + self._clean(self._rest[:_FIRST_BYTES])
        return start[:_FIRST_BYTES].decode(errors="ignore")

    def finish(self) -> bytes:
        """The last line, if the file ends without ending it."""
        last, self._rest = self._rest, b""
        return self._clean(last)

    def _as_utf8(self, chunk: bytes) -> bytes:
        if chunk[-1:] == b"\0" and len(chunk) >= _FIRST_BYTES and chunk == bytes(len(chunk)):
            self._padding += len(chunk)
            if self._padding > limits.PADDING_BYTES:
                raise InvalidInput(
                    f"{self._tally.name} holds over {limits.PADDING_BYTES >> 30} GiB of NUL bytes; "
                    r"if it is a log, pipe it in through `tr -d '\0'`"
                )
            return b""
        if not self._encoding:
            self._encoding = encoding_of(chunk, self._named)
            self._decoder = decoder(self._encoding)
            if self._encoding != UTF_8 and not self._named:
                self._tally.note(
                    f"the text is not UTF-8 and was read as {self._encoding} (see --encoding)"
                )
        if self._encoding != UTF_8 or not chunk.isascii() or self._decoder.getstate()[0]:
            text = self._decoder.decode(chunk)
            if "\ufffd" in text:
                self._tally.note(
                    f"some bytes are not {self._encoding} and were replaced (see --encoding)"
                )
            # Files that were joined together have a byte-order mark in the middle too.
            chunk = text.replace("\ufeff", "").encode(errors="replace")
        return chunk.replace(b"\0", b"") if 0 in chunk else chunk

    def _clean(self, block: bytes) -> bytes:
        if b"\x1b" in block:
            block = _COLOUR.sub(b"", block)
        return _LONE_RETURN.sub(b"\n", block) if self._bare_returns else block
