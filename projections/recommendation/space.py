"""The policies that are worth trying on a log.

The fewest requests would come from one retry a day later. So the search is among policies that a
person would accept: a first wait that is short beside the outage, no wait longer than the outage,
and enough attempts for an outage several times as long. Waits double, which every library can do.
"""

import math
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import Any

from retryledger.domain.limits import Rate
from retryledger.domain.policy import Policy, grown, waits_of
from retryledger.domain.simulation.simulator import peak
from retryledger.domain.time import DAY, EPOCH, after, seconds
from retryledger.projections.recommendation.workload import LoggedJob, passing_failures, sample

HEADROOM = 3
"""A recommended policy outlasts an outage this many times as long as the log's longest."""

_ROUND_TIMES = [
    seconds(text)
    for text in "1s 2s 3s 5s 10s 15s 20s 30s 45s 1m 2m 3m 5m 10m 15m 20m 30m 45m "  # noqa: SIM905
    "1h 2h 3h 4h 6h 8h 12h 1d 2d 3d 7d 14d 30d".split()
]
LONGEST_OUTAGE = 365 * DAY
_JOBS_READ = 500
_DEFAULT = Policy()

Settings = dict[str, Any]


class Space:
    """The policies worth trying."""

    def __init__(
        self,
        outage: float | None,
        outlast: float | None,
        quota: Rate | None,
        other: Settings,
        longest_wait: float,
    ) -> None:
        self._quota, self._other = quota, other
        if outage is None:  # nothing shows how long to wait, so stay near the default policy
            self.cover = sum(waits_of(_DEFAULT, 3))
            self._first, self._longest = _DEFAULT.base_delay, _DEFAULT.max_delay
        else:
            self.cover = max(HEADROOM * outage, 60)
            self._first, self._longest = min(max(outage / 4, 5), 600), max(outage, 30)
        if outlast:
            self.cover = max(self.cover, outlast)
            self._longest = max(self._longest, outlast / HEADROOM)
        self._longest, self._limit = min(self._longest, longest_wait), longest_wait

    def schedules(self) -> list[Settings]:
        firsts = [time for time in _ROUND_TIMES if time <= self._first]
        ceilings = [time for time in _ROUND_TIMES if time <= self._longest]
        grid = [self._covering(a, b) for a in firsts[-3:] for b in ceilings[-2:]]
        if found := list(filter(self.within_quota, grid)):
            return found
        # The quota calls for longer waits, and the shortest that keep to it delay work least.
        assert self._quota
        longer = (self._covering(time, ceilings[-1]) for time in _ROUND_TIMES[len(firsts) :])
        return [next(filter(self.within_quota, longer), self.evenly_spaced(self._quota))]

    def is_stretched(self, settings: Settings) -> bool:
        """Whether its first wait is longer than the outage alone would call for."""
        return bool(settings["base_delay"] > self._first)

    def evenly_spaced(self, quota: Rate) -> Settings:
        return self._covering(_spacing(quota), self._longest)

    def alternatives(self, best: Settings) -> Iterator[tuple[str, Settings]]:
        first, ceiling = best["base_delay"], best["max_delay"]
        attempts = max(2, best["max_attempts"] // 2)
        longest = math.ceil(grown(first, 2, attempts - 2, ceiling))
        fewer = best | {"max_attempts": attempts, "max_delay": longest}
        quicker = self._covering(_round_down(first / 4), _round_down(ceiling / 6))
        if "change_interval" in best:
            interval = _round_down(best["change_interval"] / 4)
            quicker |= {"change_interval": interval, "budget": math.ceil(DAY / interval)}
        yield "fewer", fewer
        yield "quicker", quicker
        longer = min(4 * self.cover, max(self.cover, LONGEST_OUTAGE))
        yield "patient", self._covering(first, _round_down(min(4 * ceiling, self._limit)), longer)

    def within_quota(self, settings: Settings) -> bool:
        if self._quota is None:
            return True
        policy = Policy.of("default", **settings)
        times = accumulate(waits_of(policy, settings["max_attempts"]), initial=0.0)
        return peak([after(EPOCH, at) for at in times], self._quota.period) <= self._quota.most

    def _covering(self, first: float, ceiling: float, cover: float | None = None) -> Settings:
        """The fewest attempts with these waits that outlast the outage, and at least three."""
        cover, waits = cover or self.cover, list[float]()
        while len(waits) < 2 or sum(waits) < cover:
            waits.append(grown(first, 2, len(waits), max(first, ceiling)))
        settings = {
            "max_attempts": len(waits) + 1,
            "base_delay": math.ceil(first),
            "multiplier": 2,
            "max_delay": math.ceil(waits[-1]),
        }
        per_day = peak([after(EPOCH, at) for at in accumulate(waits, initial=0.0)])
        if per_day > (_DEFAULT.budget or math.inf):
            settings["budget"] = per_day
        if cover > (_DEFAULT.deferral_limit or math.inf):
            settings["deferral_limit"] = math.ceil(cover)
        return settings | self._other


def other_settings(jobs: Sequence[LoggedJob], quota: Rate | None, repeats: bool) -> Settings:
    """What the log and the quota call for, whatever the waits."""
    settings: Settings = {}
    recovered = [job for job in jobs if job.outage is not None]
    final = {
        (phase.outcome, phase.status)
        for job, _ in sample(recovered, _JOBS_READ)
        for phase in passing_failures(job.scenario)
        if phase.outcome in _DEFAULT.permanent or phase.status in _DEFAULT.gone_statuses
    }
    # The default gives up on a 404 or a 403 at once, but here they passed.
    statuses = {status for _, status in final if status and 100 <= status <= 599}
    if not statuses <= set(_DEFAULT.retry_statuses):
        settings["retry_statuses"] = sorted({*_DEFAULT.retry_statuses, *statuses})
    if classes := {outcome for outcome, status in final if status not in statuses}:
        settings["permanent"] = [each.value for each in _DEFAULT.permanent if each not in classes]
    spacing = _spacing(quota) if quota else 0
    if repeats or spacing > _DEFAULT.change_interval:
        settings["change_interval"] = max(round(_DEFAULT.change_interval), spacing)
    if spacing > _DEFAULT.retry_after_min:
        settings["retry_after_min"] = spacing
    if quota and quota.period >= DAY:
        settings["budget"] = min(quota.most, _DEFAULT.budget or quota.most)
    return settings


def _spacing(quota: Rate) -> int:
    return math.ceil(quota.period / quota.most)


def _round_down(time: float) -> float:
    return max((each for each in _ROUND_TIMES if each <= time), default=_ROUND_TIMES[0])
