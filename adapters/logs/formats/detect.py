"""Telling a file's shape (a JSON document, a table, or lines) and running its reader."""

from collections.abc import Iterator
from functools import partial
from itertools import chain, islice

import polars as pl

from retryledger.adapters.logs.csv_rows import find_header, read_table
from retryledger.adapters.logs.fields import guess_fields, names_a_job, plain
from retryledger.adapters.logs.formats.columns import (
    NEEDED,
    choose_dialect,
    no_fields,
    read_records,
)
from retryledger.adapters.logs.formats.lines import read_by_line
from retryledger.adapters.logs.formats.regex import TEXT_FORMATS
from retryledger.adapters.logs.formats.structured import DIALECTS, HAR, SOURCE_MONITOR
from retryledger.adapters.logs.json_records import (
    Numbered,
    Record,
    entries,
    flattened,
    is_document,
    values_in_document,
)
from retryledger.adapters.logs.line_report import Tally
from retryledger.adapters.logs.options import ReadOptions
from retryledger.adapters.logs.source import Source
from retryledger.domain.errors import InvalidInput
from retryledger.domain.text import storable

FORMATS = sorted({*TEXT_FORMATS, *DIALECTS, "csv", "json", "jsonl", "nginx-json"})
_SAMPLE = 1000


def read_fields(source: Source, options: ReadOptions, tally: Tally) -> Iterator[pl.DataFrame]:
    """The file's requests as columns of text, a batch at a time."""
    if options.format not in (None, *FORMATS):
        raise InvalidInput(f"--format {options.format!r} is not one of {', '.join(FORMATS)}")
    if options.pattern is None and options.format not in TEXT_FORMATS:
        if options.format != "csv" and (options.format == HAR.name or is_document(source.head)):
            return _document(source, options, tally)
        if options.format in (None, "csv", SOURCE_MONITOR.name):
            if header := find_header(source.head, partial(_is_header, options)):
                return _records(read_table(source.lines(), header), options, tally)
            if options.format == "csv":
                raise InvalidInput(f"{source.name} has no header that {NEEDED}")
    return read_by_line(source, options, tally)


def _is_header(options: ReadOptions, names: list[str]) -> bool:
    if any(name.startswith("{") for name in names):
        return False
    present = {plain(name) for name in names}
    fields = {
        field: name
        for field, name in guess_fields(names, options.columns).items()
        if plain(name) in present or plain(name.partition(".")[0]) in present
    }
    is_table = "time" in fields and (names_a_job(fields) or "sourceid" in present)
    missing = [
        f"{field}={name}" for field, name in options.columns.items() if name and field not in fields
    ]
    if missing and len(fields) > 1:
        raise InvalidInput(
            f"--column {missing[0]}: the header has only {storable(', '.join(names))}"
        )
    return is_table


def _document(source: Source, options: ReadOptions, tally: Tally) -> Iterator[pl.DataFrame]:
    text = source.text()
    values = values_in_document(text, source.name)
    items = [item for value in values for item in _unpacked(value, options)]
    if items == values and "\n" not in text.strip():  # JSON Lines, with only one line
        return read_by_line(Source(source.name, iter([text.encode()])), options, tally)
    tally.note("line numbers count the entries of the JSON document")
    numbered = ((n, item if isinstance(item, dict) else None) for n, item in enumerate(items, 1))
    return _records(numbered, options, tally)


def _unpacked(value: object, options: ReadOptions) -> list[object]:
    if not isinstance(value, dict):
        return value if isinstance(value, list) else [value]
    flat = flattened(value)
    fields = guess_fields(flat, options.columns)
    is_request = fields.get("time") in flat and names_a_job(fields)
    return [value] if is_request or HAR.read(value) else entries(value) or [value]


def _records(records: Numbered, options: ReadOptions, tally: Tally) -> Iterator[pl.DataFrame]:
    first: list[tuple[int, Record | str | None]] = []
    sample: list[Record] = []
    while not sample and (batch := list(islice(records, _SAMPLE))):
        first += batch
        sample = [record for _, record in batch if isinstance(record, dict)]
    if not sample:
        tally.lines += len(first)
        tally.reject((line, why) for line, why in first if isinstance(why, str))
        return iter(())
    dialect = choose_dialect(sample, options, tally)
    if dialect is None:
        raise no_fields(tally.name, sample[0])
    return read_records(chain(first, records), dialect, options, tally)
