"""What an audit is asked. Times are microseconds since 1970."""

from bisect import bisect_left
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta, timezone, tzinfo

from retryledger.domain.errors import InvalidInput
from retryledger.domain.time import MICROSECOND, from_micros
from retryledger.projections.submission import SECOND

HOUR, DAY = 3600 * SECOND, 86_400 * SECOND

GROUPINGS = (
    "url", "route", "prefix", "job", "host", "endpoint", "kind", "tag", "client", "user", "site",
    "method", "outcome", "status", "status_class", "day", "hour",
)  # fmt: skip
TIMES = frozenset({"day", "hour"})


@dataclass(frozen=True)
class Scope:
    """The submissions from `since` up to but not at `until` that match every filter."""

    since: int | None = None
    until: int | None = None
    filters: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """A filter is met by any of its values, which are spelt as the store spells them.

    `url` and `job` are one filter: a submission has to match either.
    """
    zone: tzinfo = UTC
    """Whose clocks say when a day or an hour begins."""

    @property
    def is_everything(self) -> bool:
        return self.since is None and self.until is None and not self.filters

    @property
    def period(self) -> str:
        """In words. Empty if it has no ends."""
        return " ".join(
            f"{word} {from_micros(at).astimezone(self.zone):%Y-%m-%d %H:%M:%S %Z}"
            for word, at in (("from", self.since), ("up to", self.until))
            if at is not None
        )

    def local(self, at: int) -> datetime:
        """With a fixed offset, since Python takes the two 2:30s of a long night for equal."""
        moment = from_micros(at).astimezone(self.zone)
        return moment.replace(tzinfo=timezone(moment.utcoffset() or timedelta()), fold=0)

    def offsets(self, first: int, last: int) -> Iterator[tuple[int, int]]:
        """The zone's offset at `first`, and then each change of it up to `last`, with its time."""
        offset = self._offset(first)
        yield first, offset
        for start in range(first, last, DAY):
            day = range(start, min(start + DAY, last) + 1)
            if (new := self._offset(day[-1])) != offset:
                yield day[bisect_left(day, True, key=lambda at: self._offset(at) == new)], new
                offset = new

    def _offset(self, at: int) -> int:
        return (self.local(at).utcoffset() or timedelta()) // MICROSECOND


def groupings(by: str | Iterable[str]) -> tuple[str, ...]:
    """Read "host,day" or ["host", "day"]."""
    parts = [by] if isinstance(by, str) else by
    names = [name.strip().lower() for part in parts for name in str(part).split(",")]
    for name in names or [""]:
        if name not in GROUPINGS:
            raise InvalidInput(f"cannot group by {name!r}; choose from {', '.join(GROUPINGS)}")
    return tuple(dict.fromkeys(names))
