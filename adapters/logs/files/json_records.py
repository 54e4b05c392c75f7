"""Finding JSON objects in lines and documents, and values inside them."""

import json
import re
from collections.abc import Iterator
from typing import Any
from urllib.parse import parse_qsl

from pydantic_core import from_json

from retryledger.adapters.logs import limits
from retryledger.adapters.logs.fields import BLANKS, plain
from retryledger.domain.errors import InvalidInput

Record = dict[str, Any]
Numbered = Iterator[tuple[int, Record | str | None]]
"""A line's number, with its record, or why it is unreadable, or None if it holds no record."""

# Slower than from_json, but it says where a value ends and allows raw control codes.
_LENIENT = json.JSONDecoder(strict=False)
_OBJECT_START = re.compile(r'\{\s*"')
_TAIL = re.compile(r'":[^:]*+(?<=\})$')  # of an object whose start was cut off
BROKEN = "it is not valid JSON, or is cut short"
_RESTARTS = 10
_NAMED_VALUE = [{name, "value"} for name in ("name", "key", "field")]
_BETWEEN = re.compile(r"[\s,]*")
_ARRAY = re.compile(r"\[\s*+[{\]]")
_NESTING = re.compile(r'"(?:[^"\\]|\\.)*+"?|([\[{])|([\]}])')
_SURROGATE = re.compile("[\ud800-\udfff]")


def is_document(head: str) -> bool:
    """Whether text is one JSON value, or indented ones, rather than a value on each line."""
    text = head.strip()
    first, _, rest = text.partition("\n")
    if text.startswith("{"):
        # RapidLoad puts a comma after each whole object.
        return not rest or first.rstrip().replace("},", "}").endswith(("[", "{", ","))
    return _ARRAY.match(text) is not None


def values_in_document(text: str, name: str) -> list[Any]:
    """The top-level values: usually one, but `jq` writes several."""
    try:
        return [from_json(text)]
    except ValueError:
        _check_depth(text, name)
    values, at = [], _skip(text, 0)
    while at < len(text):
        try:
            value, at = _LENIENT.raw_decode(text, at)
        except ValueError as error:
            raise InvalidInput(f"{name} is not valid JSON, or is cut short: {error}") from None
        values.append(value)
        at = _skip(text, at)
    return values


def entries(value: object) -> list[Any] | None:
    """The longest list of objects in an export, such as `{"data": [...]}`."""
    if isinstance(value, list):
        return value if any(isinstance(item, dict) for item in value) else None
    if isinstance(value, dict):
        return max(filter(None, map(entries, value.values())), key=len, default=None)
    return None


def items_at(value: object, path: str) -> list[Any]:
    """The items of the lists at a dotted path, in which lists on the way are passed through."""
    if isinstance(value, list):
        return [item for each in value for item in items_at(each, path)] if path else value
    step, _, rest = path.partition(".")
    return items_at(value[step], rest) if isinstance(value, dict) and step in value else []


def keyed(value: Any) -> Any:
    """The same value with each list of names and values, such as headers, made an object."""
    if isinstance(value, dict):
        return {key: keyed(item) for key, item in value.items()}
    if not isinstance(value, list):
        return value
    if value and all(isinstance(item, dict) and item.keys() in _NAMED_VALUE for item in value):
        named = (
            (next(v for k, v in item.items() if k != "value"), item["value"]) for item in value
        )
        return {str(name): _untyped(item) for name, item in named}
    return [keyed(item) for item in value]


def _untyped(value: Any) -> Any:
    """OTLP writes a value as `{"stringValue": "x"}`."""
    if isinstance(value, dict) and len(value) == 1 and next(iter(value)).endswith("Value"):
        return next(iter(value.values()))
    return value


def flattened(record: Record, prefix: str = "") -> Record:
    """Every value under its dotted path, objects included."""
    if not prefix and dict not in map(type, record.values()):
        return record
    flat = {prefix + key: value for key, value in record.items()} if prefix else dict(record)
    for key, value in record.items():
        if type(value) is dict:
            flat.update(flattened(value, f"{prefix}{key}."))
    return flat


def inside(value: object, path: str) -> Any:
    """The value at a dotted path, looking into text that is itself JSON or a form."""
    if isinstance(value, str):
        try:
            value = from_json(value)
        except ValueError:
            value = dict(parse_qsl(str(value)))
    if isinstance(value, list):
        value = {str(index): item for index, item in enumerate(value)}
    if not isinstance(value, dict):
        return None
    if path in value:
        return value[path]
    for key, item in value.items():
        if plain(key) == plain(path):
            return item
    first, dot, rest = path.partition(".")
    return inside(inside(value, first), rest) if dot else None


def as_text(value: object) -> str | None:
    """A JSON value or a cell as text, or None if it is one of the usual ways to say nothing."""
    if type(value) is str:
        text = value.strip()
        if text in BLANKS:
            return None
        return text if text.isascii() else _SURROGATE.sub("\ufffd", text)
    if isinstance(value, (dict, list)):
        return json.dumps(value, sort_keys=True) if value else None
    return None if value is None else str(value)


def salvage(line: str, where: str) -> list[Record | str | None]:
    """Objects after a container's prefix, before a comma, or run together by unlocked writes."""
    found: list[Record | str | None] = []
    start = _OBJECT_START.search(line)
    if start:
        _check_depth(line, where)
    failures = 0
    while start and failures < _RESTARTS:
        try:
            value, end = _LENIENT.raw_decode(line, start.start())
        except ValueError as error:
            if not failures:
                found.append(BROKEN)
            failures += 1
            # A write that was cut off may have the next one straight after it.
            end = max(start.end(), getattr(error, "pos", len(line)) - 2)
        else:
            found.append(value)
        start = _OBJECT_START.search(line, end)
    if not found and (line.lstrip().startswith("{") or _TAIL.search(line)):
        return [BROKEN]
    return found or [None]


def _check_depth(text: str, where: str) -> None:
    if text.count("{") + text.count("[") <= limits.JSON_DEPTH:
        return
    depth = 0
    for token in _NESTING.finditer(text):
        depth = max(0, depth + bool(token[1]) - bool(token[2]))
        if depth > limits.JSON_DEPTH:
            raise InvalidInput(f"{where}: JSON nests deeper than the limit of {limits.JSON_DEPTH}")


def _skip(text: str, at: int) -> int:
    found = _BETWEEN.match(text, at)
    return found.end() if found else at
