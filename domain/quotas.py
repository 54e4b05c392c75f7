"""Quotas: at most so many requests in any stretch of so long."""

import re
from bisect import bisect_left, bisect_right
from dataclasses import dataclass
from datetime import datetime
from typing import NamedTuple

from retryledger.domain.errors import InvalidInput
from retryledger.domain.time import EPOCH, after, seconds

# A larger quota is counted in this many steps of time, so that what is stored stays small.
_STEPS = 100


class Rate(NamedTuple):
    most: int
    period: float

    @classmethod
    def parse(cls, text: str) -> "Rate":
        """Read "60/1m", or "60/m"."""
        found = re.fullmatch(r" *([0-9]{1,12}) */ *([0-9]?)(.*[a-zA-Z]) *", text)
        try:
            if found and int(found[1]) and (period := seconds((found[2] or "1") + found[3])):
                return cls(int(found[1]), period)
        except InvalidInput:
            pass
        raise InvalidInput(f'{text!r} is not a rate; write a count and a period, such as "60/1m"')


@dataclass(frozen=True)
class Window:
    """The recent requests that count against a rate."""

    sends: tuple[tuple[datetime, int], ...] = ()
    """When, and how many, oldest first. A request may be dated late, but never early."""

    def room(self, rate: Rate, now: datetime) -> int:
        return max(0, rate.most - sum(count for _, count in self._current(rate, now)))

    def frees_at(self, rate: Rate, ahead: int = 0) -> datetime:
        """When one more request fits, if `ahead` others (fewer than the quota) go first."""
        allowed = rate.most - ahead
        for at, count in reversed(self.sends):
            allowed -= count
            if allowed <= 0:
                return after(at, rate.period)
        return EPOCH

    def add(self, rate: Rate, at: datetime, count: int = 1) -> "Window":
        sends = self._current(rate, at)
        place = bisect_right(sends, at, key=_time)
        for near in (place - 1, place):
            if 0 <= near < len(sends) and _same_step(rate, sends[near][0], at):
                merged = max(at, sends[near][0]), sends[near][1] + count
                return Window((*sends[:near], merged, *sends[near + 1 :]))
        return Window((*sends[:place], (at, count), *sends[place:]))

    def remove(self, at: datetime) -> "Window":
        """Take back a request that was added for `at`, and has not yet left the window."""
        sends, place = self.sends, bisect_left(self.sends, at, key=_time)
        if place == len(sends):
            return self
        dated, count = sends[place]
        left = ((dated, count - 1),) if count > 1 else ()
        return Window((*sends[:place], *left, *sends[place + 1 :]))

    def shifted(self, by: float) -> "Window":
        return Window(tuple((after(at, by), count) for at, count in self.sends))

    def _current(self, rate: Rate, now: datetime) -> tuple[tuple[datetime, int], ...]:
        return self.sends[bisect_right(self.sends, after(now, -rate.period), key=_time) :]


def _time(send: tuple[datetime, int]) -> datetime:
    return send[0]


def _same_step(rate: Rate, a: datetime, b: datetime) -> bool:
    if rate.most <= _STEPS:
        return a == b
    step = rate.period / _STEPS
    return a.timestamp() // step == b.timestamp() // step
