"""Telling a file's shape (a JSON document, a table, or lines) and making blocks of its text."""

import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain
from typing import NamedTuple

import polars as pl
from pydantic_core import from_json

from retryledger.adapters.logs.fields import guess_fields, has_url, names_a_job, plain
from retryledger.adapters.logs.files.documents import document_rows, exported, is_document
from retryledger.adapters.logs.files.json_values import names_in
from retryledger.adapters.logs.files.records import Records
from retryledger.adapters.logs.files.source import colourless, utf8_of, whole_document, whole_lines
from retryledger.adapters.logs.files.tables import W3C_FIELDS, CsvTable, W3cTable, find_header
from retryledger.adapters.logs.formats.schema import Format
from retryledger.adapters.logs.frames import with_seq
from retryledger.adapters.logs.options import ReadOptions
from retryledger.adapters.logs.tally import Tally
from retryledger.domain.errors import InvalidInput
from retryledger.domain.text import storable

_NEEDED = "names a time and a URL or job id; map the columns with --column time=NAME,url=NAME"
_HEAD_BYTES = 256 * 1024
_HAS_A_LINE = re.compile(rb"(?m)^[^\S\n]*+\S[^\r\n]*+[\r\n]")
_HAS_W3C_FIELDS = re.compile(rf"(?m)^{W3C_FIELDS}")
# A message may list names too, as SQL does. It has a time before them, or a bracket around them.
_PART_OF_A_MESSAGE = re.compile(r"^\{|[0-9]:[0-9]{2}:[0-9]{2}|[(\[][^()\[\]]*$")
_LIKE_A_REQUEST = re.compile(r"https?://|\b(?:GET|POST|PUT)\b|(?i:retry|fail|\bjob\b|\btask\b)")


class LineBlock(NamedTuple):
    rows: pl.DataFrame
    data: bytes | None = None
    """The same text as one run of bytes, if that is at hand."""


Block = LineBlock | Records


class Splitter:
    """Splits one file into blocks."""

    def __init__(self, formats: Sequence[Format], options: ReadOptions, tally: Tally) -> None:
        self._formats, self._options, self._tally = formats, options, tally
        self._named = (options.format or "").lower()
        self.head = ""
        """The start of the file's text, which shows its shape."""

    def blocks(
        self, chunks: Iterable[bytes], *, growing: bool = False
    ) -> Iterator[Sequence[Block]]:
        """The blocks that each chunk completes, which may be none."""
        pieces, start = utf8_of(chunks, self._options.encoding, self._tally), b""
        for piece in pieces:
            start += piece
            if len(start) >= _HEAD_BYTES or _HAS_A_LINE.search(start):
                break
            yield []
        head = colourless(start[:_HEAD_BYTES]).decode(errors="ignore")
        self.head = head if "\n" in head else head.replace("\r", "\n")
        if self.head.strip() or len(start) >= _HEAD_BYTES:
            yield from self._shaped(chain([start], pieces), growing=growing)

    def _shaped(self, pieces: Iterable[bytes], *, growing: bool) -> Iterator[Sequence[Block]]:
        head, tally, patterned = self.head, self._tally, self._options.pattern is not None
        # The first line of JSON Lines is a document too, until more come.
        first_of_many = growing and head.strip().partition("\n")[0].rstrip(", \r").endswith("}")
        by_line = patterned or first_of_many or self._named == "csv"
        document = not by_line and (self._named == "har" or is_document(head))
        if document and growing:
            raise InvalidInput(f"{tally.name} is a JSON document, which cannot be followed")
        if document:
            text = whole_document(pieces, tally)
            return (
                [LineBlock(it)] for it in document_rows(text, self._formats, self._options, tally)
            )
        data = whole_lines(pieces, tally)
        if not patterned and _HAS_W3C_FIELDS.search(head):
            table = W3cTable(tally)
            return ([*table.records(it[0].rows)] if it else [] for it in self._lines(data))
        if not patterned and (header := find_header(head, self._is_header)):
            return CsvTable(header, tally).records(data)
        if self._named == "csv":
            raise InvalidInput(f"{tally.name} has no header that {_NEEDED}")
        return self._lines(data)

    def _lines(self, blocks: Iterable[bytes]) -> Iterator[list[LineBlock]]:
        line = 1
        for data in blocks:
            if not data:
                yield []
                continue
            if b"\xa0" in data:  # text pasted from a web page has no-break spaces
                data = data.replace("\N{NO-BREAK SPACE}".encode(), b" ")
            # Polars would take "x^" for the start of a zlib stream, so a blank line goes first.
            extra = int(data.startswith(b"x"))
            rows = pl.read_lines(b"\n" * extra + data, name="text").slice(extra)
            self._tally.count(rows.height)
            yield [LineBlock(with_seq(rows.rechunk().with_row_index("line", line)), data)]
            line += rows.height

    def _is_header(self, names: list[str]) -> bool:
        if len(names) < 2 or any(map(_PART_OF_A_MESSAGE.search, names)):
            return False
        chosen, present = self._options.columns, {plain(name) for name in names}
        fields = {
            field: name
            for field, name in guess_fields(names, chosen).items()
            if plain(name) in present or plain(name.partition(".")[0]) in present
        }
        missing = [f"{it}={name}" for it, name in chosen.items() if name and it not in fields]
        if missing and len(fields) > 1:
            raise InvalidInput(
                f"--column {missing[0]}: the header has only {storable(', '.join(names))}"
            )
        rules = (it for each in self._formats if "table" in each.reads for it in each.record_rules)
        if any(present >= set(map(plain, rule.where)) for rule in rules):
            return True
        timed = "time" in fields or (has_url(fields) and "status" in fields)
        by_name = any(each.by_name for each in self._formats) and names_a_job(fields)
        return timed and (by_name or "message" in fields)

    def unrecognised(self) -> str:
        """Why nothing was found in the file, with one of its lines, and what the user can do."""
        options, numbered = self._options, enumerate(self.head.split("\n"), 1)
        lines = [(number, text.strip()) for number, text in numbered if text.strip()] or [(1, "")]
        for text in (lines[0][1], self.head) if options.pattern is None else ():
            with suppress(ValueError):
                value = from_json(text, allow_partial=True)
                if isinstance(record := (exported(value) or [value])[0], dict) and record:
                    names = storable(", ".join(names_in(record)))
                    return f"it has no record that {_NEEDED}. Its first record has: {names}"
        number, text = next((line for line in lines if _LIKE_A_REQUEST.search(line[1])), lines[0])
        cause = "the format is not recognised: no line has a time, a request or a job's run"
        if options.names_a_format:
            given = f"--format {storable(options.format)}" if options.format else "--pattern"
            cause = f"no line fits {given}"
        return (
            f"{cause}. Line {number} is: `{storable(text, 200)}`. "
            "Describe such a line with --pattern, a regular expression with named groups, such as "
            r"'(?P<method>[A-Z]+) (?P<url>/\S*) (?P<status>\d{3})'. For more than one sort of "
            "line, pass a format file to --format (docs/how-to/log-formats.md). For a table, name "
            "its columns with --column time=NAME,url=NAME"
        )
