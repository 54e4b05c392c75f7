"""JSON documents, and the values inside them."""

import json
import re
from collections.abc import Iterable
from typing import Any
from urllib.parse import parse_qsl

from pydantic_core import from_json

from retryledger.adapters.logs.fields import BLANKS, plain
from retryledger.adapters.logs.formats.schema import Format
from retryledger.adapters.logs.tally import Tally
from retryledger.domain.errors import InvalidInput

Record = dict[str, Any]

BROKEN = "it is not valid JSON, or is cut short"

_DECODER = json.JSONDecoder(parse_constant=lambda _: None)
_NAMED_VALUE = [{name, "value"} for name in ("name", "key", "field")]
_BETWEEN = re.compile(r"[\s,]*")
_OBJECT = re.compile(r'\{\s*+["}]')
_ARRAY = re.compile(r"\[\s*+(?:\{\s*+[\"}]|\]\s*+\Z)")
_SURROGATE = re.compile("[\ud800-\udfff]")


def is_document(head: str) -> bool:
    """Whether text is one JSON value, or indented ones, rather than a value on each line."""
    text = head.strip()
    first, _, rest = text.partition("\n")
    if text.startswith("{"):
        # RapidLoad puts a comma after each whole object.
        opens = not rest or first.rstrip().replace("},", "}").endswith(("[", "{", ","))
        return opens and _OBJECT.match(text) is not None
    return _ARRAY.match(text) is not None


def values_in_document(text: str, tally: Tally) -> list[Any]:
    """The top-level values: usually one, but `jq` writes several."""
    values: list[Any] = []
    at = _skip(text, 0)
    while at < len(text):
        try:
            value, at = _DECODER.raw_decode(text, at)
        except ValueError as error:
            if not values:
                cause = f"is not valid JSON, or is cut short: {error}"
                raise InvalidInput(f"{tally.name} {cause}") from None
            # A log of indented records, each of which starts a line.
            tally.lines += 1
            tally.reject([(len(values) + 1, BROKEN)])
            at = text.find("\n{", at) + 1 or len(text)
            continue
        except RecursionError:
            raise InvalidInput(f"{tally.name}: its JSON nests too deeply") from None
        values.append(value)
        at = _skip(text, at)
    return values


def exported(value: object) -> list[Any] | None:
    """The longest list of objects in an export, such as `{"data": [...]}`."""
    if isinstance(value, list):
        return value if any(isinstance(item, dict) for item in value) else None
    if isinstance(value, dict):
        return max(filter(None, map(exported, value.values())), key=len, default=None)
    return None


def batched_items(value: object, formats: Iterable[Format]) -> list[Record]:
    """The records inside a value, if some format says where a batch keeps them."""
    items = (item for each in formats for path in each.each for item in _items_at(value, path))
    return [
        keyed(item) if isinstance(item, dict) else {str(n): part for n, part in enumerate(item)}
        for item in items
        if isinstance(item, dict | list)
    ]


def json_line(record: Record) -> str:
    """A record as a line for Polars, which takes no half of a surrogate pair."""
    text = json.dumps(record, ensure_ascii=False)
    return text if text.isascii() else _SURROGATE.sub("\ufffd", text)


def _items_at(value: object, path: str) -> list[Any]:
    """The items of the lists at a dotted path, in which lists on the way are passed through."""
    if isinstance(value, list):
        return [item for each in value for item in _items_at(each, path)] if path else value
    step, _, rest = path.partition(".")
    return _items_at(value[step], rest) if isinstance(value, dict) and step in value else []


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


def _skip(text: str, at: int) -> int:
    found = _BETWEEN.match(text, at)
    return found.end() if found else at
