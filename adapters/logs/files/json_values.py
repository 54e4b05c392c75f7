"""The values inside a JSON record, by their dotted paths."""

import json
import re
from collections.abc import Iterator
from typing import Any
from urllib.parse import parse_qsl

from pydantic_core import from_json

from retryledger.adapters.logs.fields import BLANKS, plain

BROKEN = "it is not valid JSON, or is cut short"

Path = tuple[str, ...]

_SURROGATE = re.compile("[\ud800-\udfff]")


def walk(value: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """Every value in a record under its path, objects included."""
    for key, item in value.items() if type(value) is dict else ():
        yield (*path, key), item
        if type(item) is dict:
            yield from walk(item, (*path, key))


def names_in(record: dict[str, Any]) -> list[str]:
    return [".".join(path) for path, _ in walk(record)]


def json_line(record: object) -> str:
    return _whole(json.dumps(record, ensure_ascii=False))


def text_inside(path: str, text: str) -> str | None:
    """The value at a dotted path in text that is JSON or a form, unless it says nothing."""
    found = _inside(text, path)
    if isinstance(found, str):
        return None if found.strip() in BLANKS else _whole(found.strip())
    if isinstance(found, dict | list):
        return None if found == [] else json.dumps(found, sort_keys=True)
    return None if found is None else str(found)


def _inside(value: object, path: str) -> Any:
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
    return _inside(_inside(value, first), rest) if dot else None


def _whole(text: str) -> str:
    """Polars takes no half of a surrogate pair."""
    return text if text.isascii() else _SURROGATE.sub("\ufffd", text)
