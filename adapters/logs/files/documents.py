"""Finding the records in a JSON document, or in a line that holds a batch of them."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import Any

import polars as pl

from retryledger.adapters.logs.fields import guess_fields, names_a_job
from retryledger.adapters.logs.files.json_values import BROKEN, json_line, names_in
from retryledger.adapters.logs.formats.schema import Format
from retryledger.adapters.logs.frames import with_seq
from retryledger.adapters.logs.options import ReadOptions
from retryledger.adapters.logs.tally import Tally
from retryledger.domain.errors import InvalidInput

_RECORDS_PER_BLOCK = 50_000
_DECODER = json.JSONDecoder(parse_constant=lambda _: None)
_NAMED_VALUE = [{name, "value"} for name in ("name", "key", "field")]
_NEXT_VALUE = re.compile(r"[^\s,]")
_OBJECT = re.compile(r'\{\s*+["}]')
_ARRAY = re.compile(r"\[\s*+(?:\{\s*+[\"}]|\]\s*+\Z)")


def is_document(head: str) -> bool:
    """Whether text is one JSON value, or indented ones, rather than a value on each line."""
    text = head.strip()
    first, _, rest = text.partition("\n")
    # RapidLoad puts a comma after each whole object.
    opens = not rest or first.rstrip().replace("},", "}").endswith(("[", "{", ","))
    return bool((opens and _OBJECT.match(text)) or _ARRAY.match(text))


def document_rows(
    text: str, formats: Sequence[Format], options: ReadOptions, tally: Tally
) -> Iterator[pl.DataFrame]:
    """A document's records, as if each had been a line."""
    has_named_values = '"value"' in text
    items = [
        item
        for value in _values(text, tally)
        for item in batched_items(value, formats)
        or _unpacked(_keyed(value) if has_named_values else value, options)
    ]
    if len(items) > 1 or "\n" in text.strip():
        tally.note("line numbers count the records of the JSON document")
    tally.count(len(items))
    numbered = ((n, json_line(item)) for n, item in enumerate(items, 1) if isinstance(item, dict))
    while batch := list(islice(numbered, _RECORDS_PER_BLOCK)):
        yield with_seq(pl.DataFrame(batch, {"line": pl.UInt32, "text": pl.String}, orient="row"))


def _values(text: str, tally: Tally) -> list[Any]:
    """The top-level values: usually one, but `jq` writes several."""
    values: list[Any] = []
    at = 0
    while start := _NEXT_VALUE.search(text, at):
        try:
            value, at = _DECODER.raw_decode(text, start.start())
            values.append(value)
        except RecursionError:
            raise InvalidInput(f"{tally.name}: its JSON nests too deeply") from None
        except ValueError as error:
            if not values:
                cause = f"is not valid JSON, or is cut short: {error}"
                raise InvalidInput(f"{tally.name} {cause}") from None
            # A log of indented records, each of which starts a line.
            tally.count(1)
            tally.reject([(len(values) + 1, BROKEN)])
            at = text.find("\n{", start.start()) + 1 or len(text)
    return values


def _unpacked(value: object, options: ReadOptions) -> list[object]:
    if not isinstance(value, dict):
        return value if isinstance(value, list) else [value]
    names = names_in(value)
    fields = guess_fields(names, options.columns)
    is_request = fields.get("time") in names and (names_a_job(fields) or "event" in value)
    return [value] if is_request or "startedDateTime" in names else exported(value) or [value]


def exported(value: object) -> list[Any] | None:
    """The longest list of objects in an export, such as `{"data": [...]}`."""
    if isinstance(value, list):
        return value if any(isinstance(item, dict) for item in value) else None
    if isinstance(value, dict):
        return max(filter(None, map(exported, value.values())), key=len, default=None)
    return None


def batched_items(value: object, formats: Iterable[Format]) -> list[dict[str, Any]]:
    """The records inside a value, if some format says where a batch keeps them."""
    items = (item for each in formats for path in each.each for item in _items_at(value, path))
    return [
        _keyed(item) if isinstance(item, dict) else {str(n): part for n, part in enumerate(item)}
        for item in items
        if isinstance(item, dict | list)
    ]


def _items_at(value: object, path: str) -> list[Any]:
    """The items of the lists at a dotted path, in which lists on the way are passed through."""
    if isinstance(value, list):
        return [item for each in value for item in _items_at(each, path)] if path else value
    step, _, rest = path.partition(".")
    return _items_at(value[step], rest) if isinstance(value, dict) and step in value else []


def _keyed(value: Any) -> Any:
    """The same value with each list of names and values, such as headers, made an object."""
    if isinstance(value, dict):
        return {key: _keyed(item) for key, item in value.items()}
    if not isinstance(value, list):
        return value
    if value and all(isinstance(item, dict) and item.keys() in _NAMED_VALUE for item in value):
        names = (next(item[key] for key in item if key != "value") for item in value)
        return {str(name): _untyped(it["value"]) for name, it in zip(names, value, strict=True)}
    return [_keyed(item) for item in value]


def _untyped(value: Any) -> Any:
    """OTLP writes a value as `{"stringValue": "x"}`."""
    if isinstance(value, dict) and len(value) == 1 and next(iter(value)).endswith("Value"):
        return next(iter(value.values()))
    return value
