"""Reading one row of a list of jobs as the arguments of `enqueue`, which checks them later."""

import json
import re
from collections.abc import Callable, Iterable
from difflib import get_close_matches
from functools import lru_cache, partial
from typing import Any, NoReturn

from retryledger.domain.errors import InvalidInput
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
_WHOLE_NUMBER = re.compile(r"([+-]?[0-9]{1,18})(?:[.,]0)?")
_YES, _NO = ("true", "yes", "y", "1"), ("false", "no", "n", "0")
_ALIKE = 0.8  # as "tags" is to "tag", and "dealy" to "delay"
_SHAPES_A_REQUEST = r".*(?:method|body|headers|params|delay)|verb|form|query|(?:run|send)at"

Reader = Callable[[Any], object]


def fields_in(
    record: dict[str, Any], typed: bool, unknown: dict[str, None]
) -> dict[str, Any] | str:
    """The fields that the row does not leave blank, or why it is unusable.

    Its values are all text unless it is `typed`. Names that mean nothing are added to `unknown`.
    """
    fields, meanings = {}, _meanings(tuple(record))
    for name, value in record.items():
        if value is None or (isinstance(value, str) and not value.strip()):
            continue
        if name not in meanings:
            unknown[name] = None
            continue
        field, read = meanings[name]
        try:
            fields[field] = value if typed and read is read_json else read(value)
        except ValueError as error:
            return f"its {field} cannot be used: {error}"
    return fields if "url" in fields else "it has no URL"


def names_a_url(names: Iterable[str]) -> bool:
    return ("url", _url) in _meanings(tuple(names)).values()


@lru_cache(maxsize=256)
def _meanings(names: tuple[str, ...]) -> dict[str, tuple[str, Reader]]:
    """Which field each name stands for. Case, spaces and underscores make no difference.

    Exports have many columns of their own, which do no harm. But the job must not go without one
    that is nearly the name of a missing field, or that seems to say what to send or when.
    """
    spelt = {_plain(name): name for name in reversed(names)}
    found, missing = {}, {}
    for field, read in READERS.items():
        if known := [each for each in (_plain(field), *_ALSO.get(field, ())) if each in spelt]:
            found[spelt.pop(known[0])] = field, read
        elif field != "at":  # too short to tell a slip from another word, such as "lat"
            missing[_plain(field)] = field
    for plain, name in spelt.items():
        if meant := get_close_matches(plain, missing, 1, _ALIKE):
            found[name] = missing[meant[0]], partial(_stray, f"it is spelt {name!r}")
        elif re.fullmatch(_SHAPES_A_REQUEST, plain):
            found[name] = repr(name), partial(_stray, "`enqueue` has no such field")
    return found


def _stray(fault: str, _: object) -> NoReturn:
    raise ValueError(f"{fault}; correct that, or give it another name to leave it out")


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


JSON = json.JSONDecoder(parse_constant=_refuse)


def read_json(text: str) -> Any:
    try:
        return JSON.decode(text)
    except (ValueError, RecursionError):
        raise ValueError("it is not valid JSON") from None


def _headers(value: object) -> object:
    if isinstance(value, str):
        value = read_json(value) if value.lstrip().startswith("{") else value.strip().splitlines()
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


READERS: dict[str, Reader] = {
    "url": _url,
    "kind": _text,
    "key": _text,
    "body": _body,
    "json": read_json,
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
