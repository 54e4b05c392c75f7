"""A log's text, cleaned of what is no part of its lines.

Each function gives one piece for each that it is given, even an empty one. A log that is followed
gives empty pieces while nothing is written, and must not be waited for.
"""

import re
from collections.abc import Iterable, Iterator

from retryledger.adapters.logs import limits
from retryledger.adapters.logs.tally import Tally
from retryledger.adapters.text import decoded
from retryledger.domain.errors import InvalidInput

COLOUR = r"\x1b\[[0-9;?]*[A-Za-z]"
_COLOUR = re.compile(COLOUR.encode())
_LONE_RETURN = re.compile(rb"\r(?=[^\n])")
_FEWEST_NULS = 64  # a few may be part of a character in UTF-16 or UTF-32


def utf8_of(chunks: Iterable[bytes], encoding: str | None, tally: Tally) -> Iterator[bytes]:
    """Polars reads only UTF-8."""

    def detected(name: str) -> None:
        if name != "utf-8":
            tally.note(f"the text is not UTF-8 and was read as {name} (see --encoding)")

    def encoded(text: str) -> bytes:
        if "\ufffd" in text:
            tally.note("some bytes are not text and were replaced (see --encoding)")
        # Files that were joined together have a byte-order mark in the middle too.
        data = text.replace("\ufeff", "").encode(errors="replace")
        return data.replace(b"\0", b"") if 0 in data else data

    return map(encoded, decoded(_without_padding(chunks, tally), encoding, detected=detected))


def _without_padding(chunks: Iterable[bytes], tally: Tally) -> Iterator[bytes]:
    padding = 0
    for chunk in chunks:
        is_padding = len(chunk) >= _FEWEST_NULS and chunk[-1] == 0 and chunk == bytes(len(chunk))
        padding += len(chunk) * is_padding
        if padding > limits.PADDING_BYTES:
            raise InvalidInput(
                f"{tally.name} holds over {limits.PADDING_BYTES >> 30} GiB of NUL bytes; "
                r"if it is a log, pipe it in through `tr -d '\0'`"
            )
        yield b"" if is_padding else chunk


def whole_lines(pieces: Iterable[bytes], tally: Tally) -> Iterator[bytes]:
    """Pieces that each end with a line. The start of a line waits for its end."""
    rest, offset = b"", 0
    for data in pieces:
        if b"\n" not in data:  # old Macs, and some spreadsheets still, end lines with a return
            data, rest = _LONE_RETURN.sub(b"\n", rest + data), b""
        first_end = data.find(b"\n")
        if len(rest) + (len(data) if first_end < 0 else first_end) > limits.LINE_BYTES:
            raise InvalidInput(
                f"{tally.name}: the line at byte {offset:,} is longer than the limit "
                f"of {limits.LINE_BYTES // limits.MIB} MiB"
            )
        cut = data.rfind(b"\n") + 1
        data, rest = b"".join((rest, memoryview(data)[:cut])), data[cut:]
        offset += len(data)
        yield colourless(data)
    if rest:
        yield colourless(rest) + b"\n"


def whole_document(pieces: Iterable[bytes], tally: Tally) -> str:
    """All of a document, whose one line may be longer than a log's."""
    data = bytearray()
    for piece in pieces:
        data += piece
        if len(data) > limits.DOCUMENT_BYTES:
            raise InvalidInput(
                f"{tally.name}: one document may be at most "
                f"{limits.DOCUMENT_BYTES // limits.MIB} MiB; JSON Lines has no such limit"
            )
    return re.sub(COLOUR, "", data.decode())


def colourless(lines: bytes) -> bytes:
    return _COLOUR.sub(b"", lines) if b"\x1b" in lines else lines
