"""What one visitor asks of one page: its parameters, its place in a list and its time range."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any, Generic, Self, TypeVar
from urllib.parse import urlencode

from retryledger.adapters.config.settings import Config
from retryledger.adapters.store.backends.base import Session
from retryledger.adapters.store.queries import audit
from retryledger.adapters.store.queries.jobs import Where
from retryledger.adapters.store.unit_of_work import Transaction
from retryledger.domain.errors import InvalidInput
from retryledger.domain.text import printable
from retryledger.domain.time import from_micros, iso, read_moment, to_micros
from retryledger.projections.audit.questions import DAY, Scope
from retryledger.projections.submission import SECOND, UNDATED_BEFORE

T = TypeVar("T")
Values = dict[str, Any]
"""What a template is given."""

PAGE = 50
ALL = "all"
PRESETS = {
    "1h": "the last hour",
    "24h": "the last 24 hours",
    "7d": "the last 7 days",
    "30d": "the last 30 days",
    ALL: "all time",
}


@dataclass(frozen=True)
class Page(Generic[T]):
    rows: Sequence[T]
    name: str
    number: int
    offset: int
    total: int
    previous: str | None
    next: str | None


class Query:
    """Links repeat only the parameters that a page has read, as it cleaned them."""

    def __init__(self, given: Mapping[str, str]) -> None:
        self._given = given
        self._kept: dict[str, str] = {}

    def text(self, name: str, clean: Callable[[str], str]) -> str | None:
        self._kept[name] = clean(self._given.get(name, "").strip()[:2000])
        return self._kept[name] or None

    @property
    def kept(self) -> dict[str, str]:
        return {name: value for name, value in self._kept.items() if value}

    def link(self, **changes: object) -> str:
        merged = self._kept | changes
        return "?" + urlencode({name: value for name, value in merged.items() if value})

    def page(
        self, name: str, total: int, fetch: Callable[[int, int], Sequence[T]], size: int = PAGE
    ) -> Page[T]:
        """`fetch` takes a limit and an offset."""
        number, last = self._number(name), max(1, -(-total // size))
        offset = (number - 1) * size
        rows = fetch(size, offset) if offset < total else []
        previous = self.link(**{name: min(number - 1, last)}) if number > 1 else None
        following = self.link(**{name: number + 1}) if number < last else None
        return Page(rows, name, number, offset, total, previous, following)

    def page_of(self, name: str, rows: Sequence[T], size: int = PAGE) -> Page[T]:
        return self.page(name, len(rows), lambda n, skip: rows[skip : skip + n], size)

    def reach(self, name: str) -> int:
        """How many rows lie on this page and on those before it."""
        return self._number(name) * PAGE

    def _number(self, name: str) -> int:
        given = self._given.get(name, "1")
        if not re.fullmatch(r"[1-9][0-9]{0,6}", given):
            raise InvalidInput("a page's number is from 1 to 9999999")
        return int(given)


@dataclass(frozen=True)
class Visit:
    transaction: Transaction
    config: Config
    query: Query
    show_replies: bool

    @property
    def session(self) -> Session:
        return self.transaction.session


@dataclass(frozen=True)
class TimeRange:
    """As it was asked for, so that "24h" is the same range at each look. The default is a day."""

    since: str | None = None
    until: str | None = None
    last_day: bool = False
    """The 24 hours up to the latest submission."""

    @classmethod
    def of(cls, query: Query) -> Self:
        last_day = query.text("day", lambda day: day if day == "last" else "")
        return cls(query.text("since", printable), query.text("until", printable), bool(last_day))

    @property
    def preset(self) -> str | None:
        name = self.since or "24h"
        return name if name in PRESETS and not (self.until or self.last_day) else None

    @property
    def words(self) -> str:
        return PRESETS[self.preset] if self.preset else "this period"

    @property
    def params(self) -> dict[str, str]:
        """What carries the range to another page."""
        given = {"since": self.since, "until": self.until, "day": "last" * self.last_day}
        return {name: value for name, value in given.items() if value}

    def bounds(self, transaction: Transaction) -> tuple[int, int]:
        """In microseconds. The second is the first moment that is not in the range."""
        session, now = transaction.session, transaction.now
        end = to_micros(read_end(self.until, now)) if self.until else to_micros(now) + 1
        if self.last_day or (self.since == ALL and not self.until):
            latest = audit.end(session, Where(), latest=True)
            if latest is not None:
                end = latest + 1 if self.last_day else max(end, latest + 1)
        if self.since == ALL:
            # Logs with no dates sit in the 1970s, and would squeeze all else into one column.
            dated = audit.end(session, Where(("at >= ?", UNDATED_BEFORE)), latest=False)
            first = dated or audit.end(session, Where(), latest=False)
            start = first if first is not None and first < end else end - DAY
        else:
            start = to_micros(read_moment(self.since, now)) if self.since else end - DAY
        if end <= start:
            raise InvalidInput("the time range ends before it begins")
        if start < -DAY or end > 2900 * 365 * DAY:
            raise InvalidInput("a time range must lie between the years 1970 and 4800")
        return start, end

    def scope(self, transaction: Transaction) -> Scope:
        since, until = self.bounds(transaction)
        return Scope(since=since, until=until)


def read_end(text: str, now: datetime) -> datetime:
    """The end of a range. Whoever writes a date there means that day too."""
    moment = read_moment(text, now)
    is_date = re.fullmatch(r"[0-8][0-9]{3}-[0-9]{2}-[0-9]{2}", text)
    return from_micros(to_micros(moment) + DAY) if is_date else moment


def around(first: int, last: int) -> dict[str, str]:
    """The parameters of the shortest range of whole seconds that holds both times."""
    return {
        name: iso(from_micros(at), "seconds")
        for name, at in (("since", first), ("until", last + SECOND))
    }
