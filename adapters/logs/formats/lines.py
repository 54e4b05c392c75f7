"""Logs with one entry a line: telling their format, and reading them a block at a time."""

from collections.abc import Callable, Iterator

import polars as pl

from retryledger.adapters.logs.fields import guess_fields
from retryledger.adapters.logs.formats.columns import choose_dialect, no_fields, read_records
from retryledger.adapters.logs.formats.regex import (
    ALB,
    APP,
    COMBINED,
    LOGFMT,
    PYTHON,
    TEXT_FORMATS,
    TextFormat,
    note_other_requests,
    users_format,
)
from retryledger.adapters.logs.formats.structured import WORKER, Dialect
from retryledger.adapters.logs.json_records import Record, objects_in_lines, pairs_in_lines
from retryledger.adapters.logs.line_report import Tally
from retryledger.adapters.logs.options import ReadOptions
from retryledger.adapters.logs.source import Source
from retryledger.domain.errors import InvalidInput

_BlockReader = Callable[[pl.DataFrame], Iterator[pl.DataFrame]]

_SAMPLE = 1000
_MESSAGES = ("log", "message", "msg", "textPayload", "event")
_TEXT = pl.col("text")
_HOLDS_JSON = _TEXT.str.contains(r'\{\s*"')
_IS_WORKERS_TEXT = _TEXT.str.contains(
    " logger=retryledger ", literal=True
) & ~_TEXT.str.starts_with("{")
_IS_JSON = _TEXT.str.contains(r'^\s*\{\s*"')


def read_by_line(source: Source, options: ReadOptions, tally: Tally) -> Iterator[pl.DataFrame]:
    reader: _BlockReader | None = None
    start = 1
    for block in source.blocks():
        lines = _split(block, start)
        start += lines.height
        # An application may log for a long time before its first request.
        reader = reader or _choose_reader(lines, options, tally)
        if reader:
            yield from reader(lines)
        else:
            tally.lines += lines.height
    if reader is None:
        raise _unrecognised(source)


def _split(block: bytes, start: int) -> pl.DataFrame:
    if not block.isascii():  # text pasted from a web page has no-break spaces
        block = block.replace("\N{NO-BREAK SPACE}".encode(), b" ")
    # Polars would take "x^" for the start of a zlib stream, so a blank line goes first.
    extra = int(block.startswith(b"x"))
    lines = pl.read_lines(
        b"\n" * extra + block, name="text", row_index_name="line", row_index_offset=start - extra
    )
    return lines.slice(extra)


def _choose_reader(
    lines: pl.DataFrame, options: ReadOptions, tally: Tally, *, unwrapped: bool = False
) -> _BlockReader | None:
    text = TEXT_FORMATS.get(options.format or "")
    if options.pattern is not None:
        text = users_format(options.pattern, options)
    elif options.format in (None, WORKER.name) and lines.select(_IS_WORKERS_TEXT.any()).item():
        return lambda block: read_records(pairs_in_lines(block.iter_rows()), WORKER, options, tally)
    json = lines.filter(_HOLDS_JSON)
    sample = _objects(json, tally.name)
    if text:
        # A pattern is written for the line as the user sees it, unless it only fits the message.
        wrapped = options.pattern is None or not text.matches(lines)
        structured = wrapped and lines.filter(_IS_JSON).height * 2 > lines.height
    else:
        matches = 0
        if not options.format and not options.columns:
            text, matches = _likeliest(lines.filter(~_IS_JSON))
        # JSON after a container's prefix may itself quote a request line.
        structured = json.height > matches or (text is APP and json.height == matches)
        if structured and (dialect := choose_dialect(sample, options, tally)):
            return _json_reader(dialect, options, tally)
    unwrap = _unwrapping(sample) if structured and not unwrapped else None
    if unwrap is not None:
        inner = _choose_reader(lines.with_columns(unwrap), options, tally, unwrapped=True)
        if inner:
            return lambda block: inner(block.with_columns(unwrap))
    return (lambda block: iter([text.read(block, tally)])) if text else None


def _likeliest(lines: pl.DataFrame) -> tuple[TextFormat | None, int]:
    """The format that fits most lines, and how many. The loose ones are a last resort."""
    for candidates in ((COMBINED, ALB, PYTHON), (LOGFMT, APP)):
        scores = {each: each.matches(lines) for each in candidates}
        best = max(scores, key=scores.__getitem__)
        if scores[best]:
            return best, scores[best]
    return None, 0


def _objects(lines: pl.DataFrame, name: str) -> list[Record]:
    # Spread out, since a log often opens with a long stretch of start-up messages.
    spread = pl.concat([lines.head(_SAMPLE), lines.slice(_SAMPLE).gather_every(7)])
    found = (record for _, record in objects_in_lines(spread.iter_rows(), name))
    return [record for record in found if isinstance(record, dict)]


def _json_reader(dialect: Dialect, options: ReadOptions, tally: Tally) -> _BlockReader:
    def read(lines: pl.DataFrame) -> Iterator[pl.DataFrame]:
        note_other_requests(lines.filter(~_HOLDS_JSON), tally)
        records = objects_in_lines(lines.iter_rows(), tally.name)
        return read_records(records, dialect, options, tally)

    return read


def _unwrapping(sample: list[Record]) -> pl.Expr | None:
    """Docker's json-file driver and JSON formatters hold each line of text in an object."""
    for record in sample:
        message = next((name for name in _MESSAGES if isinstance(record.get(name), str)), None)
        if message:
            text = _TEXT.str.json_path_match(f"$.{message}").str.strip_chars_end()
            time = guess_fields(record, {}).get("time", "")
            if time.isascii() and time.replace("@", "").replace("_", "").isalnum():
                stamp = _TEXT.str.json_path_match(f"$['{time}']")
                text = pl.concat_str(stamp, text, separator=" ").fill_null(text)
            return text.fill_null(_TEXT).alias("text")
    return None


def _unrecognised(source: Source) -> InvalidInput:
    for _, record in objects_in_lines([(1, source.head.partition("\n")[0])], source.name):
        if isinstance(record, dict):
            return no_fields(source.name, record)
    return InvalidInput(
        f"{source.name}: the format is not recognised: no line looks like a request. Name it "
        "with --format, map a table's columns with --column, or describe a line with --pattern"
    )
