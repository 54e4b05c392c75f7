"""Durations and instants as people write them and as the store keeps them."""

import math
import re
from contextlib import suppress
from datetime import UTC, datetime, timedelta, timezone, tzinfo
from zoneinfo import ZoneInfo

from retryledger.domain.errors import InvalidInput

DAY = 86_400.0
EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
MICROSECOND = timedelta(microseconds=1)

# Keeps `now + duration` far inside what datetime can hold.
_LONGEST = 36_500 * DAY
_UNITS = {
    name: seconds
    for names, seconds in (
        ("ms", 0.001),
        ("s sec secs second seconds", 1.0),
        ("m min mins minute minutes", 60.0),
        ("h hr hrs hour hours", 3600.0),
        ("d day days", DAY),
        ("w week weeks", 7 * DAY),
    )
    for name in names.split()
}
_PART = r"([0-9]+(?:\.[0-9]+)?) *([a-z]+) *"


def seconds(value: object) -> float:
    """Read a duration: seconds, a timedelta, or text such as "2m" or "1h 30m"."""
    result = math.nan
    if isinstance(value, timedelta):
        result = value.total_seconds()
    elif isinstance(value, int | float) and not isinstance(value, bool):
        result = value
    elif isinstance(value, str):
        text = value.strip().lower()
        if re.fullmatch(r"[0-9]+(\.[0-9]+)?", text):
            result = float(text)
        elif re.fullmatch(f"(?:{_PART})+", text):
            parts = re.findall(_PART, text)
            result = sum(float(count) * _UNITS.get(unit, math.nan) for count, unit in parts)
    if not 0 <= result <= _LONGEST:
        raise InvalidInput(
            f'{value!r} is not a duration from 0 to 100 years; write seconds, or text such as "2m"'
        )
    return float(result)


Duration = float | str | timedelta
"""What `seconds` reads."""


def after(moment: datetime, wait: float) -> datetime:
    return moment + timedelta(0, wait)


def utc(moment: datetime) -> datetime:
    if moment.tzinfo is UTC:
        return moment
    if moment.utcoffset() is None:
        raise InvalidInput(f"the time {moment} has no zone; pass an aware datetime")
    return moment.astimezone(UTC)


def zone_named(name: str) -> tzinfo:
    """A name such as Europe/Paris, or a fixed offset such as +05:30."""
    try:
        if found := re.fullmatch(r"(?i)(?:UTC)?([+-])([0-9]{1,2}):?([0-5][0-9])?", name):
            offset = timedelta(hours=int(found[2]), minutes=int(found[3] or 0))
            return timezone(-offset if found[1] == "-" else offset)
        return UTC if name.upper() == "UTC" else ZoneInfo(name)
    except (LookupError, ValueError, OSError):
        raise InvalidInput(
            f'no time zone is called {name!r}; write one such as "Europe/Paris"'
        ) from None


def read_moment(text: str, now: datetime | None, zone: tzinfo = UTC) -> datetime:
    """Read ISO 8601, which is in `zone` unless it names one. Given `now`, an age will do too."""
    with suppress(ValueError, OverflowError):
        written = text.strip().upper()
        found = datetime.fromisoformat(written.removesuffix(" UTC"))
        zone = UTC if written.endswith(" UTC") else zone
        return found.replace(tzinfo=found.tzinfo or zone).astimezone(UTC)
    if now is None:
        raise InvalidInput(f"{text!r} is not a time; write one such as 2026-03-14T09:30:00Z")
    # A bare number could be an age, a year or Unix seconds.
    if not text.strip().replace(".", "").isdecimal():
        with suppress(InvalidInput):
            return after(now, -seconds(text.removesuffix("ago")))
    raise InvalidInput(f"{text!r} is not a time; write 2026-03-14T09:30:00Z, or an age like 24h")


def to_micros(moment: datetime) -> int:
    return (moment - EPOCH) // MICROSECOND


def from_micros(micros: int) -> datetime:
    return EPOCH + MICROSECOND * micros


def iso(moment: datetime, timespec: str = "auto") -> str:
    return utc(moment).isoformat(timespec=timespec).replace("+00:00", "Z")


def spoken(duration: float) -> str:
    """A duration in its two largest units: "45 s", "2 min 12 s", "3 d"."""
    if duration < 10:
        return f"{duration:.2g} s"
    rest = round(duration)
    parts: list[str] = []
    for unit, size in (("d", 86_400), ("h", 3600), ("min", 60), ("s", 1)):
        count, rest = divmod(rest, size)
        if count or parts:
            parts.append(f"{count} {unit}" if count else "")
    return " ".join(parts[:2]).strip()


def time_limit(timeout: Duration | None) -> float | None:
    """A caller's `timeout` in seconds. None means that it gave none."""
    if timeout is not None and not seconds(timeout):
        raise InvalidInput("a timeout must be longer than 0")
    return None if timeout is None else seconds(timeout)
