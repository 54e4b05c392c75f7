"""What a reply says about coming back, in the forms that the major APIs use."""

import json
import math
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from functools import lru_cache
from typing import Any, NamedTuple

from retryledger.domain.time import DAY, seconds

_NUMBER = re.compile(r"[0-9]+(\.[0-9]+)?")
_LIMIT_HEADER = re.compile(r"rate-?limit|retry-(?:after|in)|^x-should-retry$|api-call-limit$")
_is_about_limits = lru_cache(maxsize=512)(_LIMIT_HEADER.search)
_IN_MILLISECONDS = ("retry-after-ms", "x-ms-retry-after-ms", "x-amz-retry-after")
_PARAMETER = re.compile(r"(?:^|[;,]) *(r|t|remaining|reset)=([0-9.]+)")
_LONGEST = 1e12
_LONGEST_REFUSAL = 16_384
_GRAPHQL_CODES = ("THROTTLED", "RATE_LIMITED")  # Shopify's and GitHub's
_GRAPHQL_REFUSAL = re.compile("|".join(_GRAPHQL_CODES).encode())


class Signals(NamedTuple):
    """The fields of the same names in a Reply."""

    retry_after: float | None = None
    reset_after: float | None = None
    should_retry: bool | None = None


def signals(status: int, headers: Mapping[str, str], now: datetime, body: bytes = b"") -> Signals:
    """Read the headers, whose names must be in lower case, and the body of a refusal."""
    if is_throttled(status, body):
        said = _in_headers(429, headers, now)
        return said._replace(reset_after=max(said.reset_after or 0, _until_restored(body)))
    said = _in_headers(status, headers, now)
    if status == 429 and said.retry_after is None:
        # Discord has it at the top, and Telegram among the parameters.
        refusal = _parsed(body)
        asked = _at(refusal, "retry_after") or _at(refusal, "parameters", "retry_after")
        return said._replace(retry_after=parse_retry_after(str(asked), now))
    return said


def is_throttled(status: int, body: bytes) -> bool:
    """Whether a 200 is a GraphQL API's refusal to do any of the work until later."""
    if status != 200 or len(body) > _LONGEST_REFUSAL or not _GRAPHQL_REFUSAL.search(body):
        return False
    reply = _parsed(body)
    errors = _at(reply, "errors")
    if not (errors and isinstance(errors, list)) or _at(reply, "data") is not None:
        return False
    return all((_at(e, "extensions", "code") or _at(e, "type")) in _GRAPHQL_CODES for e in errors)


def _until_restored(body: bytes) -> float:
    """Shopify gives back points at a steady rate, and says how many the query needs."""
    cost = _at(_parsed(body), "extensions", "cost")
    try:
        bucket = cost["throttleStatus"]
        wait = (cost["requestedQueryCost"] - bucket["currentlyAvailable"]) / bucket["restoreRate"]
        return float(math.ceil(min(wait, _LONGEST)))
    except (ArithmeticError, LookupError, TypeError, ValueError):
        return 0.0


def _parsed(body: bytes) -> object:
    try:
        return json.loads(body) if len(body) <= _LONGEST_REFUSAL else None
    except (ValueError, RecursionError):
        return None


def _at(value: object, *path: str) -> Any:
    for name in path:
        value = value.get(name) if isinstance(value, dict) else None
    return value


def _in_headers(status: int, headers: Mapping[str, str], now: datetime) -> Signals:
    found = {name: headers[name].strip() for name in filter(_is_about_limits, headers)}
    if not found:
        return Signals()
    # A time is measured by the server's own clock, so ours being ahead cannot make us early.
    now = _date(headers.get("date", "")) or now
    asked = _wait(found.get("retry-after", ""), now)
    for name in _IN_MILLISECONDS if asked is not None else ():  # the seconds are these, rounded
        if _NUMBER.fullmatch(found.get(name, "")):
            asked = min(float(found[name]) / 1000, _LONGEST)
    return Signals(
        asked,
        max((wait for wait in _resets(status, found, now) if wait is not None), default=None),
        {"true": True, "false": False}.get(found.get("x-should-retry", "").lower()),
    )


def parse_retry_after(value: str | None, now: datetime) -> float | None:
    """Seconds to wait, or None unless `value` is a number or a date (RFC 9110, 10.2.3)."""
    text = (value or "").strip()
    if _NUMBER.fullmatch(text):
        return float(math.ceil(min(float(text), _LONGEST)))
    moment = _date(text)
    return None if moment is None else _until(moment.timestamp(), now)


def _resets(status: int, headers: Mapping[str, str], now: datetime) -> Iterator[float | None]:
    """When each limit that the reply shows as used up will allow a request again."""
    for name, value in headers.items():
        if name in _IN_MILLISECONDS:
            yield _wait(f"{value}ms", now)
        elif name == "ratelimit":
            # The IETF's header: `"day";r=0;t=30, ...`, or `remaining=0, reset=30` in early drafts.
            for limit in [value] if "reset=" in value else value.split(","):
                stated = dict(_PARAMETER.findall(limit))
                if _is_zero(stated.get("r") or stated.get("remaining", "")):
                    yield _wait(stated.get("t") or stated.get("reset", ""), now)
        elif name.endswith("api-call-limit"):
            # Shopify's `40/40` is a full bucket, which has room again within a second.
            used, _, size = value.partition("/")
            yield 1.0 if used == size and _NUMBER.fullmatch(used) else None
        elif "retry-" in name and name != "retry-after":
            yield _wait(value, now) if status >= 400 else None
        elif "remaining" in name:
            # Even with no time given, this tells a rate limit from a lack of permission.
            yield 0.0 if status == 403 and any(map(_is_zero, _listed(value))) else None
        elif "reset" in name:
            remaining = headers.get(re.sub("reset(-after|-in|-at)?", "remaining", name))
            # A request may need more tokens than the few that remain.
            refused = status == 429 and (remaining is None or "tokens" in name)
            if f"{name}-after" in headers:
                continue
            left, resets = _listed(remaining or ""), _listed(value)
            if len(left) > 1 and len(left) == len(resets):  # several limits, side by side
                yield from (_wait(t, now) for n, t in zip(left, resets, strict=True) if _is_zero(n))
            elif refused or any(map(_is_zero, left)):
                yield _wait(value, now)


def _wait(text: str, now: datetime) -> float | None:
    """Seconds from now, a duration such as `6m0s`, a Unix time in s or ms, or a date."""
    if _NUMBER.fullmatch(text):
        for unit in (1, 1000):
            if abs(float(text) / unit - now.timestamp()) < 3650 * DAY:
                return _until(float(text) / unit, now)
    if (wait := parse_retry_after(text, now)) is not None:
        return wait
    with suppress(ValueError):
        return float(math.ceil(seconds(text)))
    # A proxy and the server behind it may each have sent the header.
    repeated = _listed(text)
    if len(repeated) > 1 and all(map(_NUMBER.fullmatch, repeated)):
        return max(_wait(part, now) or 0 for part in repeated)
    return None


def _listed(text: str) -> list[str]:
    return [part.strip() for part in text.split(",")]


def _date(text: str) -> datetime | None:
    iso = re.match(r"[0-9]{4}-", text)
    try:
        text = text.replace(":60 ", ":59 ")  # a leap second
        moment = datetime.fromisoformat(text) if iso else parsedate_to_datetime(text)
    except (ValueError, OverflowError):
        return None
    return moment if moment.tzinfo else moment.replace(tzinfo=UTC)


def _until(timestamp: float, now: datetime) -> float:
    return float(max(0, math.ceil(timestamp - now.timestamp())))


def _is_zero(text: str) -> bool:
    return _NUMBER.fullmatch(text) is not None and float(text) < 1
