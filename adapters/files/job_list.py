"""Lists of jobs to enqueue: one URL a line, CSV, JSON Lines or OPML."""

import json
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import islice
from typing import NoReturn

from retryledger.adapters.files.opml import read_opml
from retryledger.adapters.logs.csv_rows import find_header, read_table
from retryledger.adapters.logs.fields import plain
from retryledger.adapters.logs.json_records import (
    Numbered,
    Record,
    as_text,
    entries,
    is_document,
    values_in_document,
)
from retryledger.adapters.logs.source import Source, StrPath, open_source
from retryledger.domain.errors import InvalidInput

_COLUMNS = {
    "url": (
        *("url", "feedurl", "xmlurl", "webhookurl", "targeturl", "pageurl", "uri", "urls"),
        *("link", "endpoint", "feed", "address"),
    ),
    "kind": ("kind", "jobkind"),
    "key": ("key", "jobkey"),
    "body": ("body", "data", "payload"),
}
_XML = re.compile(r"\s*<[?!A-Za-z]")
_JSON_LINE = re.compile(r'^\s*\{\s*"', re.MULTILINE)
_CELL_BREAK = re.compile(r'\t|[,;]\s|"[,;]|[,;]"|[,;]https?://')


@dataclass(frozen=True)
class Row:
    line: int
    url: str
    kind: str | None = None
    key: str | None = None
    body: bytes | None = None


@dataclass(frozen=True)
class Rejected:
    line: int
    reason: str


def read_jobs(
    path: StrPath, encoding: str | None = None, note: Callable[[str], object] = lambda _: None
) -> Iterator[Row | Rejected]:
    """Each job in a file, or in standard input for `-`. URLs are not checked here.

    A bad row is a `Rejected`. A file that cannot be read at all raises `InvalidInput`.
    `note` is told at the end if the encoding had to be guessed.
    """
    with open_source(path, encoding=encoding) as source:
        if source.empty:
            raise InvalidInput(f"{source.name} is empty")
        for row in _read(source):
            if isinstance(row, Row) and row.url[:5].lower() == "feed:":
                row = replace(row, url=_without_feed_scheme(row.url))
            yield row
        if source.doubt:
            note(source.doubt)


def _read(source: Source) -> Iterator[Row | Rejected]:
    if _XML.match(source.head):
        return _opml(source)
    if is_document(source.head) or re.match(r'\s*\[\s*"', source.head):
        return _rows(_json_document(source))
    if header := find_header(source.head, _is_header):
        return _rows(read_table(source.lines(), header))
    if any(map(_JSON_LINE.match, islice(source.head.split("\n"), 50))):
        return _rows(_json_lines(source))
    return _url_list(source)


def _is_header(names: list[str]) -> bool:
    # A row of data may well have a cell that says "feed", but it also has a URL.
    data = any("://" in name or name.startswith(("#", "{")) for name in names)
    return not data and any(plain(name) in _COLUMNS["url"] for name in names)


def _rows(records: Numbered) -> Iterator[Row | Rejected]:
    for line, record in records:
        if isinstance(record, str):
            yield Rejected(line, record)
        elif record is not None:
            yield _row(line, record)


def _row(line: int, record: Record) -> Row | Rejected:
    named = {plain(name): value for name, value in record.items()}
    url, kind, key, body = (
        next((named[name] for name in names if name in named), None) for names in _COLUMNS.values()
    )
    if any(isinstance(value, dict | list) for value in (url, kind, key)):
        return Rejected(line, "url, kind and key must be text")
    if not (url := as_text(url)):
        return Rejected(line, "it has no URL")
    if body is not None and not isinstance(body, str):
        try:
            body = json.dumps(body, separators=(",", ":"), allow_nan=False)
        except ValueError:
            return Rejected(line, "its body is not valid JSON: it holds NaN or Infinity")
    try:
        # "null" or "NA" is a blank in a log, but may be someone's key.
        kind, key = (None if each is None else str(each).strip() or None for each in (kind, key))
        return Row(line, url, kind, key, body.encode() if body else None)
    except UnicodeEncodeError:
        return Rejected(line, "its body is not valid Unicode")


def _json_lines(source: Source) -> Numbered:
    for number, line in enumerate(source.lines(), 1):
        if line.strip() and not line.lstrip().startswith("#"):
            yield number, _json_object(line)


def _json_object(line: str) -> Record | str:
    """The record, or why the line is none. Unlike a log's line, a damaged job is not salvaged."""

    def refuse(constant: str) -> NoReturn:
        raise ValueError(constant)

    try:
        value = json.loads(line.strip().removesuffix(","), parse_constant=refuse)
    except (ValueError, RecursionError):
        return "it is not valid JSON"
    return value if isinstance(value, dict) else "it is not a JSON object"


def _json_document(source: Source) -> Numbered:
    items: list[object] = []
    for value in values_in_document(source.text(), source.name):
        if isinstance(value, dict) and not _is_header(list(value)):
            value = entries(value) or value
        items += value if isinstance(value, list) else [value]
    for number, item in enumerate(items, 1):
        record = {"url": item} if isinstance(item, str) else item
        yield number, record if isinstance(record, dict) else "it is not a JSON object"


def _url_list(source: Source) -> Iterator[Row | Rejected]:
    for number, line in enumerate(source.lines(), 1):
        text = line.strip()
        if not text.strip(',;\t"') or text.startswith("#"):
            continue
        if re.fullmatch(r'"[^"]*"', text):  # a spreadsheet quotes a URL that has a comma
            yield Row(number, text[1:-1].strip())
        elif _CELL_BREAK.search(text.partition("?")[0]) or "\t" in text:
            yield Rejected(number, "it has several cells, but no header names the url column")
        else:
            yield Row(number, text)


def _opml(source: Source) -> Iterator[Row | Rejected]:
    for line, url, problem in read_opml(source.text(), source.name):
        yield Row(line, url) if url else Rejected(line, problem)


def _without_feed_scheme(url: str) -> str:
    """Feed readers write `feed://host/` for HTTP, and `feed:https://host/` for any scheme."""
    return re.sub(r"(?i)^feed:(?://)?(https?://)?", lambda found: found[1] or "http://", url)
