"""Telling a file's shape (a JSON document, a table, or lines) and cutting it into blocks."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import islice

import polars as pl
from pydantic_core import from_json

from retryledger.adapters.logs.fields import guess_fields, has_url, names_a_job, plain
from retryledger.adapters.logs.files.csv_rows import find_header
from retryledger.adapters.logs.files.json_records import (
    entries,
    flattened,
    is_document,
    keyed,
    values_in_document,
)
from retryledger.adapters.logs.files.json_rows import batched_items
from retryledger.adapters.logs.files.records import Records, json_line
from retryledger.adapters.logs.files.source import Source
from retryledger.adapters.logs.files.tables import W3C_FIELDS, csv_blocks, w3c_blocks
from retryledger.adapters.logs.formats.schema import Format
from retryledger.adapters.logs.frames import with_seq
from retryledger.adapters.logs.options import ReadOptions
from retryledger.adapters.logs.tally import Tally
from retryledger.domain.errors import InvalidInput
from retryledger.domain.text import storable

Block = tuple[pl.DataFrame | Records, bytes | None]
"""Lines, with their bytes if those are at hand, or records."""

NEEDED = "names a time and a URL or job id; map the columns with --column time=NAME,url=NAME"
_ENTRIES = 50_000
_HAS_W3C_FIELDS = re.compile(rf"^{W3C_FIELDS}", re.MULTILINE)
# A message may list names too, as SQL does. It has a time before them, or a bracket around them.
_PART_OF_A_MESSAGE = re.compile(r"^\{|[0-9]:[0-9]{2}:[0-9]{2}|[(\[][^()\[\]]*$")
_LIKE_A_REQUEST = re.compile(r"https?://|\b(?:GET|POST|PUT)\b|(?i:retry|fail|\bjob\b|\btask\b)")


def blocks_of(
    source: Source, formats: Sequence[Format], options: ReadOptions, tally: Tally
) -> Iterator[Block]:
    named = (options.format or "").lower()
    if options.pattern is None:
        if named != "csv" and (named == "har" or is_document(source.head)):
            return _document(source, formats, options, tally)
        if _HAS_W3C_FIELDS.search(source.head):
            lines = (lines for lines, _ in _lines(source, tally))
            return ((records, None) for records in w3c_blocks(lines, tally))
    if header := find_header(source.head, partial(_is_header, formats, options)):
        return ((records, None) for records in csv_blocks(source.blocks(), header, tally))
    if named == "csv":
        raise InvalidInput(f"{source.name} has no header that {NEEDED}")
    return _lines(source, tally)


def unrecognised(source: Source, options: ReadOptions) -> str:
    """Why nothing was found in a file, with one of its lines, and what the user can do."""
    lines = [(n, text.strip()) for n, text in enumerate(source.head.split("\n"), 1) if text.strip()]
    if options.pattern is None:
        for text in (lines[0][1], source.head):
            with suppress(ValueError):
                value = from_json(text, allow_partial=True)
                if isinstance(record := (entries(value) or [value])[0], dict) and record:
                    names = storable(", ".join(flattened(record)))
                    return f"it has no record that {NEEDED}. Its first record has: {names}"
    number, text = next((line for line in lines if _LIKE_A_REQUEST.search(line[1])), lines[0])
    cause = "the format is not recognised: no line looks like a request or a job's run"
    if options.pattern is not None or options.format:
        given = f"--format {storable(options.format)}" if options.format else "--pattern"
        cause = f"no line fits {given}"
    return (
        f"{cause}. Line {number} is: `{storable(text, 200)}`. "
        "Describe such a line with --pattern, a regular expression with named groups, such as "
        r"'(?P<method>[A-Z]+) (?P<url>/\S*) (?P<status>\d{3})'. For more than one sort of line, "
        "pass a format file to --format (docs/how-to/log-formats.md). For a table, name its "
        "columns with --column time=NAME,url=NAME"
    )


def _lines(source: Source, tally: Tally) -> Iterator[tuple[pl.DataFrame, bytes]]:
    start = 1
    for block in source.blocks():
        if not block.isascii():  # text pasted from a web page has no-break spaces
            block = block.replace("\N{NO-BREAK SPACE}".encode(), b" ")
        # Polars would take "x^" for the start of a zlib stream, so a blank line goes first.
        extra = int(block.startswith(b"x"))
        lines = pl.read_lines(
            b"\n" * extra + block,
            name="text",
            row_index_name="line",
            row_index_offset=start - extra,
        ).slice(extra)
        start += lines.height
        tally.lines += lines.height
        yield with_seq(lines), block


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


def _document(
    source: Source, formats: Sequence[Format], options: ReadOptions, tally: Tally
) -> Iterator[Block]:
    text = source.text()
    values = values_in_document(text, source.name)
    has_named_values = '"value"' in text
    items = [
        item
        for value in values
        for item in batched_items(value, formats)
        or _unpacked(keyed(value) if has_named_values else value, options)
    ]
    if len(items) > 1 or "\n" in text.strip():
        tally.note("line numbers count the entries of the JSON document")
    tally.lines += len(items)
    numbered = ((n, json_line(item)) for n, item in enumerate(items, 1) if isinstance(item, dict))
    while batch := list(islice(numbered, _ENTRIES)):
        rows = pl.DataFrame(batch, schema={"line": pl.UInt32, "text": pl.String}, orient="row")
        yield with_seq(rows), None


def _unpacked(value: object, options: ReadOptions) -> list[object]:
    if not isinstance(value, dict):
        return value if isinstance(value, list) else [value]
    flat = flattened(value)
    fields = guess_fields(flat, options.columns)
    is_request = fields.get("time") in flat and (names_a_job(fields) or "event" in value)
    return [value] if is_request or "startedDateTime" in flat else entries(value) or [value]
