"""Submissions counted into intervals of time, by what became of them."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime
from typing import Self

from retryledger.domain.outcomes import Outcome
from retryledger.domain.time import from_micros
from retryledger.projections.audit.questions import DAY, HOUR
from retryledger.projections.submission import SECOND

MINUTE = 60 * SECOND

# Fifteen colours cannot be told apart, so outcomes share them. From the bottom of a column up.
SHADES = {
    "server": "server error",
    "limited": "rate limited",
    "refused": "refused",
    "silent": "no reply",
    "other": "other failure",
    "ok": "succeeded",
    "unknown": "not known",
}
_SHADE_OF: dict[str, str] = {
    Outcome.OK: "ok",
    Outcome.DEGRADED: "ok",
    Outcome.PENDING: "unknown",
    Outcome.UNKNOWN: "unknown",
    Outcome.HTTP_5XX: "server",
    Outcome.HTTP_429: "limited",
    Outcome.HTTP_4XX: "refused",
    Outcome.AUTHENTICATION: "refused",
    Outcome.BLOCKED: "refused",
    Outcome.TIMEOUT: "silent",
    Outcome.CONNECTION: "silent",
    Outcome.CLAIM_EXPIRED: "silent",
}

_MOST_BINS, _FEWEST_BINS, _MOST_TICKS = 100, 20, 9
_ROUND = (
    *(unit * count for unit in (SECOND, MINUTE) for count in (1, 2, 5, 10, 15, 30)),
    *(HOUR * count for count in (1, 2, 3, 6, 12)),
    *(DAY * 2**power for power in range(23)),  # more than any two dates can be apart
)


def shade(outcome: str) -> str:
    return _SHADE_OF.get(outcome, "other")


@dataclass(frozen=True)
class Bins:
    """Equal intervals that start on round times. Times are microseconds since 1970."""

    start: int
    step: int
    count: int

    @classmethod
    def covering(cls, first: int, last: int) -> Self:
        step = next(step for step in _ROUND if last // step - first // step < _MOST_BINS)
        return cls(first - first % step, step, max(_FEWEST_BINS, last // step - first // step + 1))

    @property
    def end(self) -> int:
        return self.start + self.step * self.count

    def index(self, at: int) -> int:
        return (at - self.start) // self.step

    def time(self, index: int) -> datetime:
        return from_micros(self.start + index * self.step)

    def ticks(self) -> dict[int, str]:
        """A few intervals that start on rounder times still, with a label for each.

        A narrow page shows only the first label, the third and so on, so those carry the dates.
        """
        span = self.step * self.count
        every = next(s for s in _ROUND if s % self.step == 0 and span <= s * _MOST_TICKS)
        marks = range(-self.start % every // self.step, self.count, every // self.step)
        midnights = [index for index in marks if (self.start + index * self.step) % DAY == 0]
        if every < DAY and midnights and marks.index(midnights[0]) % 2:
            marks = marks[1:]
        labels = {}
        for index in marks:
            at = self.time(index)
            if span > 300 * DAY:
                labels[index] = f"{at:%b %Y}"
            elif index in midnights:
                labels[index] = f"{at.day} {at:%b}"
            elif not midnights and not labels:
                labels[index] = f"{at.day} {at:%b %H:%M}" + f":{at:%S}" * (at.second > 0)
            else:
                labels[index] = f"{at:%H:%M:%S}" if every < MINUTE else f"{at:%H:%M}"
        return labels


class Timeline:
    def __init__(self, bins: Bins, counts: Iterable[tuple[int, str, int]]) -> None:
        """`counts` are an interval's index, an outcome, and how many submissions had both."""
        self.bins = bins
        self.columns: dict[int, Counter[str]] = {}
        for index, outcome, count in counts:
            self.columns.setdefault(index, Counter())[shade(outcome)] += count
        self.totals = sum(self.columns.values(), Counter[str]())
        self.total = self.totals.total()
        self.peak = max((column.total() for column in self.columns.values()), default=0)
