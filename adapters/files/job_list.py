"""Lists of jobs to enqueue: one URL a line, CSV, JSON Lines or OPML."""

import csv
import json
import re
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache
from itertools import chain, islice
from typing import Any, NamedTuple, NoReturn

from retryledger.adapters.files.opml import read_opml
from retryledger.adapters.text import StrPath, name_of, open_text
from retryledger.domain.errors import InvalidInput
from retryledger.domain.text import printable
from retryledger.domain.time import read_moment

# Other names that a field goes by in people's files, best first.
_ALSO = {
    "url": (
        *("feedurl", "xmlurl", "webhookurl", "targeturl", "pageurl", "uri", "urls"),
        *("link", "endpoint", "feed", "address"),
    ),
    "kind": ("jobkind",),
    "key": ("jobkey",),
    "body": ("data", "payload"),
    "headers": ("header",),
}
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
_WHOLE_NUMBER = re.compile(r"([+-]?[0-9]{1,18})(?:[.,]0)?")
_YES, _NO = ("true", "yes", "y", "1"), ("false", "no", "n", "0")

Note = Callable[[str], object]
Record = dict[str, Any]
Numbered = Iterator[tuple[int, Record | str]]
"""Each line's number, with its record or why it is unreadable."""


class Row(NamedTuple):
    line: int
    fields: dict[str, Any]
    """Arguments of `enqueue`. Those that the row leaves blank are not among them."""


class Rejected(NamedTuple):
    line: int
    reason: str


def read_jobs(
    path: StrPath, encoding: str | None = None, note: Note = lambda _: None
) -> Iterator[Row | Rejected]:
    """Each job in a file, or in standard input for `-`. Values are read here, but not checked.

    A bad row is a `Rejected`. A file that cannot be read at all raises `InvalidInput`.
    `note` is told at the end of any fields that mean nothing here.
    """
    unknown: dict[str, None] = {}
    with open_text(path, encoding) as lines:
        records, typed = _read(lines, name_of(path))
        for line, found in records:
            yield (
                Rejected(line, found)
                if isinstance(found, str)
                else _row(line, found, typed, unknown)
            )
    if unknown:
        names = ", ".join(repr(printable(name[:40])) for name in islice(unknown, 20))
        note(f"{name_of(path)}: ignored {names}; a row takes {', '.join(_READERS)}")


def _read(lines: Iterator[str], name: str) -> tuple[Numbered, bool]:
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
    fitting = [reading for reading in readings if _names_a_url(reading[0])]
    return max(fitting, key=lambda reading: len(reading[0]), default=None)


def _names_a_url(names: Iterable[str]) -> bool:
    return "url" in _fields_of(tuple(names)).values()


def _table(lines: Iterator[str], above: int, names: list[str], delimiter: str) -> Numbered:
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


def _json_lines(lines: Iterable[tuple[int, str]]) -> Numbered:
    for number, line in lines:
        if (text := line.strip()) and not text.startswith("#"):
            try:
                yield from _json_records(_json(text.removesuffix(",")), number)
            except ValueError as error:
                yield number, str(error)


def _json_document(text: str, name: str) -> Numbered:
    """One value, or several as `jq` writes them. An item's place stands for its line."""
    items, at = [], 0
    while start := _NOT_BLANK.search(text, at):
        try:
            value, at = _JSON.raw_decode(text, start.start())
        except (ValueError, RecursionError) as error:
            raise InvalidInput(f"{name} is not valid JSON, or is cut short: {error}") from None
        items += value if isinstance(value, list) else [value]
    for number, item in enumerate(items, 1):
        yield from _json_records({"url": item} if isinstance(item, str) else item, number)


def _json_records(value: object, number: int) -> Numbered:
    if not isinstance(value, dict):
        yield number, "it is not a JSON object"
    elif not _names_a_url(value) and (listed := _exported(value)):
        for place, item in enumerate(listed, number):
            yield from _json_records(item, place)
    else:
        yield number, value


def _exported(value: object) -> list[Any]:
    """The longest list of objects in an export, such as `{"data": [...]}`."""
    if isinstance(value, dict):
        return max(map(_exported, value.values()), key=len, default=[])
    return value if isinstance(value, list) and any(isinstance(v, dict) for v in value) else []


def _url_list(lines: Iterable[tuple[int, str]]) -> Numbered:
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


# From a record to the arguments of `enqueue`


def _row(line: int, record: Record, typed: bool, unknown: dict[str, None]) -> Row | Rejected:
    fields, meanings = {}, _fields_of(tuple(record))
    for name, value in record.items():
        if value is None or (isinstance(value, str) and not value.strip()):
            continue
        if (field := meanings.get(name)) is None:
            unknown[name] = None
        else:
            try:
                fields[field] = value if typed and field == "json" else _READERS[field](value)
            except (InvalidInput, ValueError) as error:
                return Rejected(line, f"its {field} cannot be used: {error}")
    return Row(line, fields) if "url" in fields else Rejected(line, "it has no URL")


@lru_cache(maxsize=256)
def _fields_of(names: tuple[str, ...]) -> dict[str, str]:
    """Which field each name stands for. Case, spaces and underscores make no difference."""
    spelt = {_plain(name): name for name in reversed(names)}
    found = {}
    for field in _READERS:
        if known := [each for each in (_plain(field), *_ALSO.get(field, ())) if each in spelt]:
            found[spelt[known[0]]] = field
    return found


def _plain(name: str) -> str:
    return re.sub(r"[\W_]+", "", name.casefold())


def _text(value: object) -> str:
    if isinstance(value, dict | list):
        raise ValueError("it must be text")
    return str(value).strip()


def _url(value: object) -> str:
    """Feed readers write `feed://host/` for HTTP, and `feed:https://host/` for any scheme."""
    url = _text(value)
    if url[:5].lower() != "feed:":
        return url
    return re.sub(r"(?i)^feed:(?://)?(https?://)?", lambda found: found[1] or "http://", url)


def _body(value: object) -> bytes:
    if not isinstance(value, str):
        value = json.dumps(value, separators=(",", ":"), allow_nan=False)
    try:
        return value.encode()
    except UnicodeEncodeError:
        raise ValueError("it is not valid Unicode") from None


def _refuse(constant: str) -> NoReturn:
    raise ValueError(f"JSON has no {constant}")


_JSON = json.JSONDecoder(parse_constant=_refuse)


def _json(text: str) -> Any:
    try:
        return _JSON.decode(text)
    except (ValueError, RecursionError):
        raise ValueError("it is not valid JSON") from None


def _headers(value: object) -> object:
    if isinstance(value, str):
        value = _json(value) if value.lstrip().startswith("{") else value.strip().splitlines()
    return headers_of([str(line) for line in value]) if isinstance(value, list) else value


def headers_of(lines: list[str]) -> dict[str, str]:
    """From lines such as `Name: value`."""
    headers: dict[str, str] = {}
    for text in lines:
        name, colon, value = text.partition(":")
        if not colon:
            raise InvalidInput('write a header as "Name: value"')
        name = name.strip().lower()
        headers[name] = f"{headers[name]}, {value.strip()}" if name in headers else value.strip()
    return headers


def _whole_number(value: object) -> int:
    if not (found := _WHOLE_NUMBER.fullmatch(_text(value))):
        raise ValueError("it must be a whole number")
    return int(found[1])


def _yes_or_no(value: object) -> bool:
    if (word := _text(value).lower()) not in _YES + _NO:
        raise ValueError("it must be true or false")
    return word in _YES


_READERS: dict[str, Callable[[Any], object]] = {
    "url": _url,
    "kind": _text,
    "key": _text,
    "body": _body,
    "json": _json,
    "content_type": _text,
    "headers": _headers,
    "method": _text,
    "delay": _text,
    "at": lambda value: read_moment(_text(value), None),
    "tag": _text,
    "priority": _whole_number,
    "ordering_key": _text,
    "trigger": lambda value: _text(value).lower(),
    "force": _yes_or_no,
    "if_new": _yes_or_no,
}
