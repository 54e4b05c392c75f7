"""What an audit is asked. Times are microseconds since 1970."""

import re
from bisect import bisect_left
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from datetime import UTC, tzinfo
from typing import Literal, cast, get_args

from retryledger.domain.errors import InvalidInput
from retryledger.domain.outcomes import Outcome
from retryledger.domain.quotas import Rate
from retryledger.domain.time import MICROSECOND, from_micros
from retryledger.projections.submission import SECOND

HOUR, DAY = 3600 * SECOND, 86_400 * SECOND

Grouping = Literal[
    "url", "route", "prefix", "job", "host", "endpoint", "kind", "tag", "client", "user", "site",
    "method", "outcome", "status", "status_class", "day", "hour",
]  # fmt: skip
GROUPINGS: tuple[Grouping, ...] = get_args(Grouping)
KEPT_BY_PURGE = frozenset({"url", "route", "prefix", "host", "kind", "outcome", "tag", "day"})
"""What the daily counts that a purge leaves can still be grouped and filtered by."""
KNOWN_OF_REFUSALS = frozenset(
    {"url", "route", "prefix", "host", "endpoint", "kind", "site", "day", "hour"}
)
"""A call that a guard refused has no reply, and its record has no job, client or tag."""

Values = tuple[str, ...] | None


@dataclass(frozen=True, kw_only=True)
class Scope:
    """The submissions from `since` up to but not at `until` that match every filter given.

    A filter is met by any of its values, which are spelt as the store spells them.
    """

    since: int | None = None
    until: int | None = None
    url: Values = None
    job: Values = None
    """It is one filter with `url`: a submission has to match either."""
    route: Values = None
    """Here and in `prefix`, a bare path matches on every host."""
    prefix: Values = None
    host: Values = None
    """The host of the job's URL, or of the endpoint it was sent to. No port means every port."""
    kind: Values = None
    tag: Values = None
    client: Values = None
    user: Values = None
    site: Values = None
    method: Values = None
    outcome: Values = None
    status: Values = None
    """Each is a status or a class of them, as "503" and "5xx" are."""

    def __post_init__(self) -> None:
        if self.since is not None and self.until is not None and self.until < self.since:
            raise InvalidInput("`until` is earlier than `since`")
        for outcome in self.outcome or ():
            if outcome not in list(Outcome):
                raise InvalidInput(
                    f"no outcome is called {outcome!r}; choose from {', '.join(Outcome)}"
                )
        for status in self.status or ():
            if not re.fullmatch("[0-9]{1,3}|[1-9]xx", status):
                raise InvalidInput(f"{status!r} is not an HTTP status; write 503, or 5xx")

    @property
    def filters(self) -> list[str]:
        """The names of the fields that are given, apart from the times."""
        given = (name for name, value in vars(self).items() if value is not None)
        return [name for name in given if name not in ("since", "until")]


@dataclass(frozen=True)
class Question:
    scope: Scope
    by: tuple[Grouping, ...] = ("url",)
    top: int = 20
    quota: Rate | None = None
    """How often each URL may be submitted in any stretch of so long."""
    compare: int | None = None
    """The moment that divides before from after."""
    zone: tzinfo = UTC
    """Whose clocks say when a day or an hour begins."""

    def __post_init__(self) -> None:
        if self.top < 0:
            raise InvalidInput("`top` cannot be negative")
        if "prefix" in self.by and not self.scope.prefix:
            raise InvalidInput("to group by prefix, give each prefix as a filter too")
        since, until, moment = self.scope.since, self.scope.until, self.compare
        if moment is not None and (
            (since is not None and moment <= since) or (until is not None and until <= moment)
        ):
            raise InvalidInput("`compare` must lie between `since` and `until`")


def groupings(by: str | Iterable[str]) -> tuple[Grouping, ...]:
    """Read "host,day" or ["host", "day"]."""
    parts = [by] if isinstance(by, str) else by
    names = [name.strip().lower() for part in parts for name in str(part).split(",")]
    for name in names or [""]:
        if name not in GROUPINGS:
            raise InvalidInput(f"cannot group by {name!r}; choose from {', '.join(GROUPINGS)}")
    return cast(tuple[Grouping, ...], tuple(dict.fromkeys(names)))


def quota_of(text: str) -> Rate:
    try:
        return Rate.parse(str(text))
    except InvalidInput:
        raise InvalidInput(
            f"{text!r} is not a quota; write a count and a window, such as 24/24h"
        ) from None


def offset_at(zone: tzinfo, at: int) -> int:
    """How far the zone's clocks are ahead of UTC."""
    offset = from_micros(at).astimezone(zone).utcoffset()
    return offset // MICROSECOND if offset else 0


def offsets(zone: tzinfo, first: int, last: int) -> Iterator[tuple[int, int]]:
    """The zone's offset at `first`, and then each change of it up to `last`, with its time."""
    offset = offset_at(zone, first)
    yield first, offset
    for start in range(first, last, DAY):
        day = range(start, min(start + DAY, last) + 1)
        if (new := offset_at(zone, day[-1])) != offset:
            yield day[bisect_left(day, True, key=lambda at: offset_at(zone, at) == new)], new
            offset = new
