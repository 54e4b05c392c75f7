"""Lists of jobs to enqueue: one URL a line, CSV, JSON Lines or OPML."""

import csv
import re
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice
from typing import Any

from retryledger.adapters.files.job_fields import JSON, READERS, fields_in, names_a_url, read_json
from retryledger.adapters.files.opml import read_opml
from retryledger.adapters.text import StrPath, name_of, open_text
from retryledger.domain.errors import InvalidInput

_TITLE_LINES = 50
_LONGEST_CELL = 64 * 2**20
_DELIMITERS = "\t,;|"  # a single column falls to the first, and a URL may hold any but a tab
_XML = re.compile(r"\s*<[?!A-Za-z]")
# An array, or an object that is indented over several lines.
_JSON_DOCUMENT = re.compile(r'\s*(\[\s*["{\]]|\{\s*$|\{.*[\[{]\s*$)', re.MULTILINE)
_JSON_LINE = re.compile(r'\s*\{\s*"')
_NOT_BLANK = re.compile(r"[^\s,]")
_CELL_BREAK = re.compile(r'[,;]\s|"[,;]|[,;]"|[,;]https?://')
_SECOND_FIELD = re.compile(r"\t| (?:[\w-]+=|https?://|[{\[])")

Row = tuple[int, dict[str, Any] | str]
"""A line's number, with its fields or why it is unusable."""


def read_jobs(
    path: StrPath, encoding: str | None = None, note: Callable[[str], object] = lambda _: None
) -> Iterator[Row]:
    """The arguments of `enqueue` in each row of a file, or of standard input for `-`.

    A file that cannot be read at all raises InvalidInput. `note` is told at the end of any fields
    that mean nothing here.
    """
    unknown: dict[str, None] = {}
    with open_text(path, encoding) as lines:
        records, typed = _read(lines, name_of(path))
        for line, record in records:
            yield line, record if isinstance(record, str) else fields_in(record, typed, unknown)
    if unknown:
        names = ", ".join(repr(name[:40]) for name in islice(unknown, 20))
        note(f"{name_of(path)}: ignored {names}; a row takes {', '.join(READERS)}")


def _read(lines: Iterator[str], name: str) -> tuple[Iterator[Row], bool]:
    """The records, and whether their values have types, as in JSON, or are all text."""
    numbered = enumerate(lines, 1)
    head = list(islice((pair for pair in numbered if pair[1].strip()), 1))
    if not head:
        raise InvalidInput(f"{name} is empty")
    head += islice(numbered, _TITLE_LINES)
    start, whole = "".join(line for _, line in head), chain(head, numbered)
    blank = "\n" * (head[0][0] - 1)
    if _XML.match(start):
        return read_opml(blank + start + "".join(lines), name), False
    if _JSON_DOCUMENT.match(start):
        return _json_document(blank + start + "".join(lines), name), True
    for index, (number, line) in enumerate(head):
        if header := _header(line):
            rest = (line for _, line in islice(whole, index + 1, None))
            return _table(rest, number, *header), False
    if any(_JSON_LINE.match(line) for _, line in head):
        return _json_lines(whole), True
    return _url_list(whole), False


def _header(line: str) -> tuple[list[str], str] | None:
    """The names and the delimiter, if one of the names is that of a URL."""
    # A row of data may well have a cell that says "feed", but it also has a URL.
    if "://" in line or line.lstrip().startswith(("#", "{")) or len(line) > csv.field_size_limit():
        return None
    readings = (
        ([cell.strip() for cell in cells], each)
        for each in _DELIMITERS
        for cells in csv.reader([line], delimiter=each, skipinitialspace=True)
    )
    fitting = [reading for reading in readings if names_a_url(reading[0])]
    return max(fitting, key=lambda reading: len(reading[0]), default=None)


def _table(lines: Iterator[str], above: int, names: list[str], delimiter: str) -> Iterator[Row]:
    csv.field_size_limit(max(csv.field_size_limit(), _LONGEST_CELL))
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    # A second column of one name gets a name of its own, so that it is reported.
    columns = [
        f"{name} (column {n + 1})" if name in names[:n] else name for n, name in enumerate(names)
    ]
    while True:
        number = above + reader.line_num + 1
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error:
            last = above + reader.line_num
            lost = f", so nothing was read up to line {last}" if last > number else ""
            yield number, f"a quote is out of place or never closed{lost}"
            continue
        if any(map(str.strip, cells[len(names) :])):
            yield number, f"it has {len(cells)} cells, but the header has {len(names)}"
        elif any(map(str.strip, cells)) and cells != names:  # joined files repeat their header
            yield number, dict(zip(columns, cells, strict=False))


def _json_lines(lines: Iterable[tuple[int, str]]) -> Iterator[Row]:
    for number, line in lines:
        if (text := line.strip()) and not text.startswith("#"):
            try:
                yield from _json_records(read_json(text.removesuffix(",")), number)
            except ValueError as error:
                yield number, str(error)


def _json_document(text: str, name: str) -> Iterator[Row]:
    """One value, or several as `jq` writes them. An item's place stands for its line."""
    items, at = [], 0
    while start := _NOT_BLANK.search(text, at):
        try:
            value, at = JSON.raw_decode(text, start.start())
        except (ValueError, RecursionError) as error:
            raise InvalidInput(f"{name} is not valid JSON, or is cut short: {error}") from None
        items += value if isinstance(value, list) else [value]
    for number, item in enumerate(items, 1):
        yield from _json_records({"url": item} if isinstance(item, str) else item, number)


def _json_records(value: object, number: int) -> Iterator[Row]:
    if not isinstance(value, dict):
        yield number, "it is not a JSON object"
    elif not names_a_url(value) and (listed := _exported(value)):
        for place, item in enumerate(listed, number):
            yield from _json_records(item, place)
    else:
        yield number, value


def _exported(value: object) -> list[Any]:
    """The longest list of objects in an export, such as `{"data": [...]}`."""
    if isinstance(value, dict):
        return max(map(_exported, value.values()), key=len, default=[])
    return value if isinstance(value, list) and any(isinstance(v, dict) for v in value) else []


def _url_list(lines: Iterable[tuple[int, str]]) -> Iterator[Row]:
    for number, line in lines:
        text = line.strip()
        if not text.strip(',;\t"') or text.startswith("#"):
            continue
        if text[0] == text[-1] == '"' and text.count('"') == 2:  # a spreadsheet's quotes
            yield number, {"url": text[1:-1]}
        elif _CELL_BREAK.search(text.partition("?")[0]) or _SECOND_FIELD.search(text):
            yield number, "it has several cells, but no header names the url column"
        else:
            yield number, {"url": text}
