"""Telling a file's shape (a JSON document, a table, or lines) and making blocks of its text."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import islice

import polars as pl
from pydantic_core import from_json

from retryledger.adapters.logs.fields import guess_fields, has_url, names_a_job, plain
from retryledger.adapters.logs.files.json_values import (
    batched_items,
    exported,
    flattened,
    is_document,
    json_line,
    keyed,
    values_in_document,
)
from retryledger.adapters.logs.files.records import Records
from retryledger.adapters.logs.files.tables import W3C_FIELDS, CsvTable, W3cTable, find_header
from retryledger.adapters.logs.formats.schema import Format
from retryledger.adapters.logs.frames import with_seq
from retryledger.adapters.logs.options import ReadOptions
from retryledger.adapters.logs.tally import Tally
from retryledger.domain.errors import InvalidInput
from retryledger.domain.text import storable

Block = tuple[pl.DataFrame | Records, bytes | None]
"""Lines, with their bytes if those are at hand, or records."""

NEEDED = "names a time and a URL or job id; map the columns with --column time=NAME,url=NAME"
_RECORDS = 50_000
_HAS_W3C_FIELDS = re.compile(rf"^{W3C_FIELDS}", re.MULTILINE)
# A message may list names too, as SQL does. It has a time before them, or a bracket around them.
_PART_OF_A_MESSAGE = re.compile(r"^\{|[0-9]:[0-9]{2}:[0-9]{2}|[(\[][^()\[\]]*$")
_LIKE_A_REQUEST = re.compile(r"https?://|\b(?:GET|POST|PUT)\b|(?i:retry|fail|\bjob\b|\btask\b)")


class Lines:
    """A file whose records end with a line. `head`, its start, shows whether it is a table."""

    def __init__(
        self, head: str, formats: Sequence[Format], options: ReadOptions, tally: Tally
    ) -> None:
        self._tally = tally
        self._line = 1
        self._table: CsvTable | W3cTable | None = None
        if options.pattern is None and _HAS_W3C_FIELDS.search(head):
            self._table = W3cTable(tally)
        elif header := find_header(head, partial(_is_header, formats, options)):
            self._table = CsvTable(header, tally)
        elif (options.format or "").lower() == "csv":
            raise InvalidInput(f"{tally.name} has no header that {NEEDED}")

    def blocks(self, text: bytes, *, last: bool = False) -> Iterator[Block]:
        """The blocks in the file's next whole lines."""
        if isinstance(self._table, CsvTable):
            yield from ((records, None) for records in self._table.records(text, last=last))
        elif text and self._table:
            yield from ((records, None) for records in self._table.records(self._lines(text)[0]))
        elif text:
            yield self._lines(text)

    def _lines(self, text: bytes) -> tuple[pl.DataFrame, bytes]:
        if b"\xa0" in text:  # text pasted from a web page has no-break spaces
            text = text.replace("\N{NO-BREAK SPACE}".encode(), b" ")
        # Polars would take "x^" for the start of a zlib stream, so a blank line goes first.
        extra = int(text.startswith(b"x"))
        lines = pl.read_lines(
            b"\n" * extra + text,
            name="text",
            row_index_name="line",
            row_index_offset=self._line - extra,
        ).slice(extra)
        self._line += lines.height
        self._tally.lines += lines.height
        return with_seq(lines), text


def holds_document(head: str, options: ReadOptions) -> bool:
    named = (options.format or "").lower()
    return options.pattern is None and named != "csv" and (named == "har" or is_document(head))


def unrecognised(head: str, options: ReadOptions) -> str:
    """Why nothing was found in a file, with one of its lines, and what the user can do."""
    lines = [(n, text.strip()) for n, text in enumerate(head.split("\n"), 1) if text.strip()]
    if options.pattern is None:
        for text in (lines[0][1], head):
            with suppress(ValueError):
                value = from_json(text, allow_partial=True)
                if isinstance(record := (exported(value) or [value])[0], dict) and record:
                    names = storable(", ".join(flattened(record)))
                    return f"it has no record that {NEEDED}. Its first record has: {names}"
    number, text = next((line for line in lines if _LIKE_A_REQUEST.search(line[1])), lines[0])
    cause = "the format is not recognised: no line has a time, a request or a job's run"
    if options.names_a_format:
        given = f"--format {storable(options.format)}" if options.format else "--pattern"
        cause = f"no line fits {given}"
    return (
        f"{cause}. Line {number} is: `{storable(text, 200)}`. "
        "Describe such a line with --pattern, a regular expression with named groups, such as "
        r"'(?P<method>[A-Z]+) (?P<url>/\S*) (?P<status>\d{3})'. For more than one sort of line, "
        "pass a format file to --format (docs/how-to/log-formats.md). For a table, name its "
        "columns with --column time=NAME,url=NAME"
    )


def _is_header(formats: Sequence[Format], options: ReadOptions, names: list[str]) -> bool:
    if len(names) < 2 or any(map(_PART_OF_A_MESSAGE.search, names)):
        return False
    present = {plain(name) for name in names}
    fields = {
        field: name
        for field, name in guess_fields(names, options.columns).items()
        if plain(name) in present or plain(name.partition(".")[0]) in present
    }
    missing = [
        f"{field}={name}" for field, name in options.columns.items() if name and field not in fields
    ]
    if missing and len(fields) > 1:
        raise InvalidInput(
            f"--column {missing[0]}: the header has only {storable(', '.join(names))}"
        )
    tables = (each for each in formats if "table" in each.reads)
    if any(present >= set(map(plain, rule.where)) for each in tables for rule in each.record_rules):
        return options.pattern is None
    timed = "time" in fields or (has_url(fields) and "status" in fields)
    by_name = any(each.by_name for each in formats) and names_a_job(fields)
    return timed and (by_name or ("message" in fields and options.pattern is None))


def document_blocks(
    text: str, formats: Sequence[Format], options: ReadOptions, tally: Tally
) -> Iterator[Block]:
    values = values_in_document(text, tally)
    has_named_values = '"value"' in text
    items = [
        item
        for value in values
        for item in batched_items(value, formats)
        or _unpacked(keyed(value) if has_named_values else value, options)
    ]
    if len(items) > 1 or "\n" in text.strip():
        tally.note("line numbers count the records of the JSON document")
    tally.lines += len(items)
    numbered = ((n, json_line(item)) for n, item in enumerate(items, 1) if isinstance(item, dict))
    while batch := list(islice(numbered, _RECORDS)):
        rows = pl.DataFrame(batch, schema={"line": pl.UInt32, "text": pl.String}, orient="row")
        yield with_seq(rows), None


def _unpacked(value: object, options: ReadOptions) -> list[object]:
    if not isinstance(value, dict):
        return value if isinstance(value, list) else [value]
    flat = flattened(value)
    fields = guess_fields(flat, options.columns)
    is_request = fields.get("time") in flat and (names_a_job(fields) or "event" in value)
    return [value] if is_request or "startedDateTime" in flat else exported(value) or [value]
