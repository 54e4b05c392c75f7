"""What an audit is asked. Times are microseconds since 1970."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal, cast, get_args

from retryledger.domain.errors import InvalidInput
from retryledger.domain.outcomes import Outcome
from retryledger.domain.quotas import Rate
from retryledger.projections.submission import SECOND

HOUR, DAY = 3600 * SECOND, 86_400 * SECOND

Grouping = Literal[
    "url", "job", "host", "endpoint", "kind", "client", "outcome", "status", "tag", "day", "hour"
]
GROUPINGS: tuple[Grouping, ...] = get_args(Grouping)
KEPT_BY_PURGE = frozenset({"url", "host", "kind", "outcome", "tag", "day"})
"""What the daily counts that a purge leaves can still be grouped and filtered by."""
KNOWN_OF_REFUSALS = frozenset({"url", "host", "endpoint", "kind", "day", "hour"})
"""A call that a guard refused has no reply, and its record has no job, client or tag."""


@dataclass(frozen=True, kw_only=True)
class Scope:
    """The submissions that match every field given, from `since` up to but not at `until`."""

    since: int | None = None
    until: int | None = None
    url: tuple[str, ...] | None = None
    """The spellings under which one URL may be stored."""
    job: str | None = None
    host: str | None = None
    """The host of the job's URL, or of the endpoint it was sent to. No port means every port."""
    kind: str | None = None
    client: str | None = None
    tag: str | None = None
    outcome: str | None = None
    status: int | None = None

    def __post_init__(self) -> None:
        if self.since is not None and self.until is not None and self.until < self.since:
            raise InvalidInput("`until` is earlier than `since`")
        if self.outcome is not None and self.outcome not in list(Outcome):
            raise InvalidInput(
                f"no outcome is called {self.outcome!r}; choose from {', '.join(Outcome)}"
            )
        if self.status is not None and self.status not in range(1000):
            raise InvalidInput(f"{self.status!r} is not an HTTP status; write one such as 503")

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

    def __post_init__(self) -> None:
        if self.top < 0:
            raise InvalidInput("`top` cannot be negative")
        since, until, moment = self.scope.since, self.scope.until, self.compare
        if moment is not None and (
            (since is not None and moment <= since) or (until is not None and until <= moment)
        ):
            raise InvalidInput("`compare` must lie between `since` and `until`")


def groupings(by: str | Iterable[str]) -> tuple[Grouping, ...]:
    """Read "host,day" or ["host", "day"]."""
    names = [str(name).strip().lower() for name in (by.split(",") if isinstance(by, str) else by)]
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
