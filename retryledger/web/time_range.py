"""The period that a page shows."""

import re
from dataclasses import dataclass
from datetime import datetime
from typing import Self

from retryledger.adapters.store.queries import submissions
from retryledger.adapters.store.queries.jobs import Where
from retryledger.adapters.store.unit_of_work import Transaction
from retryledger.domain.errors import InvalidInput
from retryledger.domain.text import printable
from retryledger.domain.time import from_micros, iso, read_moment, to_micros
from retryledger.projections.audit.questions import DAY
from retryledger.projections.submission import SECOND, UNDATED_BEFORE
from retryledger.web.visit import Query

ALL = "all"
PRESETS = {
    "1h": "the last hour",
    "24h": "the last 24 hours",
    "7d": "the last 7 days",
    "30d": "the last 30 days",
    ALL: "all time",
}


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
            latest = submissions.end(session, Where(), latest=True)
            if latest is not None:
                end = latest + 1 if self.last_day else max(end, latest + 1)
        if self.since == ALL:
            # Logs with no dates sit in the 1970s, and would squeeze all else into one column.
            dated = submissions.end(session, Where(("at >= ?", UNDATED_BEFORE)), latest=False)
            first = dated or submissions.end(session, Where(), latest=False)
            start = first if first is not None and first < end else end - DAY
        else:
            start = to_micros(read_moment(self.since, now)) if self.since else end - DAY
        if end <= start:
            raise InvalidInput("the time range ends before it begins")
        if start < -DAY or end > 2900 * 365 * DAY:
            raise InvalidInput("a time range must lie between the years 1970 and 4800")
        return start, end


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
