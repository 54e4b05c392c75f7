"""Searching for the policy that sends least while giving up nothing that really succeeded.

Taken literally, that is one retry a day later. So the search is among policies that a person
would accept: a first wait that is short beside the outage, no wait longer than the outage, and
enough attempts for an outage several times as long. Waits double, which every library can do.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any

from retryledger.domain.errors import InvalidInput
from retryledger.domain.policy import Policy, grown
from retryledger.domain.quotas import Rate
from retryledger.domain.simulation.simulator import peak, simulate
from retryledger.domain.simulation.wording import spelled_out, waits_of
from retryledger.domain.text import plural
from retryledger.domain.time import DAY, EPOCH, after, seconds, spoken
from retryledger.projections.loops.analysis import Analysis
from retryledger.projections.loops.verdicts import Pattern
from retryledger.projections.recommendation.workload import (
    LoggedJob,
    jobs_of,
    passing_failures,
    sample,
)

HEADROOM = 3
"""A recommended policy outlasts an outage this many times as long as the log's longest."""

_ROUND_TIMES = [
    seconds(text)
    for text in "1s 2s 3s 5s 10s 15s 20s 30s 45s 1m 2m 3m 5m 10m 15m 20m 30m 45m "  # noqa: SIM905
    "1h 2h 3h 4h 6h 8h 12h 1d 2d 3d 7d 14d 30d".split()
]
_LONGEST_OUTAGE = 365 * DAY
_SEARCH_JOBS, _BRIEF_JOBS, _THOROUGH_JOBS = 6, 60, 500
_DEFAULT = Policy()

Settings = dict[str, Any]
Weighted = Sequence[tuple[LoggedJob, int]]


@dataclass(frozen=True, kw_only=True)
class Candidate:
    """One policy, and what it would have done with the log's loops and storms."""

    name: str
    settings: Settings
    """For `Policy.of("default", **settings)`. Times are seconds."""
    summary: str
    simulated: int
    """Its requests, in the time that the log covers."""
    after_log: int
    """Its further requests, after the log's record of each job ends."""
    given_up: int
    """Work that succeeded in the log, and that it gives up."""
    delayed: int
    delay: float
    """The longest by which it finishes work later than the log did, in seconds."""
    outlasts: float
    """The longest outage that a job survives, in seconds."""
    peak: int
    """The most requests of one job in the quota's period, or else in 24 h."""

    @property
    def total(self) -> int:
        return self.simulated + self.after_log

    @property
    def policy(self) -> Policy:
        return Policy.of("default", name=self.name, **self.settings)


@dataclass(frozen=True, kw_only=True)
class Advice:
    recommended: Candidate
    candidates: tuple[Candidate, ...]
    """The recommended one and its alternatives, the fewest requests first."""
    jobs: int
    observed: int
    outage: float | None
    """The longest that the server failed a job for, if the log shows it recovering."""
    sampled: int | None
    """How many jobs the figures are scaled up from, if not all were simulated."""
    repeats: bool
    """Finished work was sent again, which no setting for retries prevents."""
    hosts: tuple[str, ...]
    """Those that had a storm, and so need a circuit as well."""
    notes: tuple[str, ...]

    def lines(self) -> list[str]:
        """What it is, what it saves and costs, and how much room it leaves."""
        best = self.recommended
        about = "about " if self.sampled else ""
        later = f" ({best.after_log:,} of them after the log ends)" if best.after_log else ""
        cost = f"gives up {f'{best.given_up:,}' if best.given_up else 'nothing'} that succeeded"
        if best.delay:
            cost += f", but finishes work up to {spoken(best.delay)} later"
        seen = (
            "no job in this log recovered from a failure"
            if self.outage is None
            else f"the longest in this log was {spoken(self.outage)}"
        )
        return [
            f"Recommended: {best.summary}.",
            f"It sends {about}{plural(best.total, 'request')}{later} in place of "
            f"{self.observed:,}. It {cost}.",
            f"It outlasts an outage of {spoken(best.outlasts)}; {seen}, and one log is one sample.",
        ]


def recommend(
    analysis: Analysis,
    *,
    quota: Rate | None = None,
    outlast: float | None = None,
    thorough: bool = False,
) -> Advice | None:
    """None if the log has no loop or storm that a policy can be run against.

    `quota` holds for each job. `outlast` is an outage to survive, if longer than the log calls
    for. `thorough` adds alternatives and simulates more jobs; the policy that it finds is the same.
    """
    if outlast is not None and outlast > _LONGEST_OUTAGE:
        raise InvalidInput("the outage to outlast must be at most 365 days")
    if quota and quota.period > _LONGEST_OUTAGE:
        raise InvalidInput("the quota's period must be at most 365 days")
    jobs = jobs_of(analysis)
    if not jobs:
        return None
    outage = jobs[-1].outage
    repeats = any(
        finding.pattern == Pattern.RESUBMISSION_AFTER_SUCCESS
        for loop in analysis.loops
        if loop.identified
        for finding in loop.findings
    )
    measured = sample(jobs, _THOROUGH_JOBS if thorough else _BRIEF_JOBS)
    space = _Space(outage, outlast, quota, _other_settings(jobs, quota, repeats))

    # Repeated successes cost the same under every schedule of retries, and are slow to simulate.
    trial = [each for each in sample(jobs, _SEARCH_JOBS) if not each[0].scenario.demands]
    tried = [_evaluate("recommended", settings, trial, quota) for settings in space.schedules()]
    found = min(tried, key=lambda c: (c.given_up, c.total, c.settings["max_attempts"], c.delay))
    best = _evaluate("recommended", found.settings, measured, quota)
    if quota and best.peak > quota.most:  # repeated demands came on top of the retries
        best = _evaluate("recommended", space.evenly_spaced(quota), measured, quota)

    others = []
    if thorough or best.given_up:
        for name, settings in space.alternatives(best.settings):
            other = _evaluate(name, settings, measured, quota)
            if not quota or (other.peak <= quota.most and space.within_quota(settings)):
                others.append(other)
        roomy = [other for other in others if other.outlasts >= space.cover]
        if safer := min(roomy, key=lambda c: (c.given_up, c.simulated), default=None):
            best = replace(safer, name=best.name) if safer.given_up < best.given_up else best
    shown = [best]
    for other in others:
        if _is_a_trade(other, best) and all(other.settings != each.settings for each in shown):
            shown.append(other)
    observed = sum(job.observed for job in jobs)
    unguided = outage is None and outlast is None and not repeats
    hosts = (case.storm.host for case in analysis.storm_cases)
    return Advice(
        recommended=best,
        candidates=tuple(sorted(shown, key=lambda each: each.total)),
        jobs=len(jobs),
        observed=observed,
        outage=outage,
        sampled=len(measured) if len(measured) < len(jobs) else None,
        repeats=repeats,
        hosts=tuple(dict.fromkeys(filter(None, hosts))),
        notes=(*_not_retried(measured, best), *_notes(analysis, best, observed, unguided)),
    )


class _Space:
    """The policies worth trying."""

    def __init__(
        self, outage: float | None, outlast: float | None, quota: Rate | None, other: Settings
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
        longer = min(4 * self.cover, max(self.cover, _LONGEST_OUTAGE))
        yield "patient", self._covering(first, _round_down(4 * ceiling), longer)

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


def _other_settings(jobs: Sequence[LoggedJob], quota: Rate | None, repeats: bool) -> Settings:
    """What the log and the quota call for, whatever the waits."""
    settings: Settings = {}
    recovered = [job for job in jobs if job.outage is not None]
    final = {
        (phase.outcome, phase.status)
        for job, _ in sample(recovered, _THOROUGH_JOBS)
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


def _evaluate(name: str, settings: Settings, jobs: Weighted, quota: Rate | None) -> Candidate:
    policy = Policy.of("default", name=name, **settings)
    outlasts = sum(waits_of(policy, settings["max_attempts"]))
    simulated = after_log = given_up = delayed = most = 0
    delay = 0.0
    for job, weight in jobs:
        # Work that is still waiting when the log ends must not pass for work that gets done.
        logged = job.scenario
        asked = max((each.retry_after or 0 for each in passing_failures(logged)), default=0)
        extra = 2 * (outlasts + policy.change_interval + asked) + (DAY if logged.successes else 0)
        run = simulate(logged.model_copy(update={"duration": logged.duration + extra}), policy)
        inside = sum(send.at <= logged.duration for send in run.sends)
        simulated += weight * inside
        after_log += weight * (run.submissions - inside)
        given_up += weight * job.stride * run.given_up
        delayed += weight * job.stride * run.delayed
        delay = max(delay, run.delay)
        times = [after(EPOCH, send.at) for send in run.sends] if quota else []
        most = max(most, peak(times, quota.period) if quota else run.peak)
    summary = spelled_out(policy)
    if "change_interval" in settings:
        summary += f"; finished work is sent again at most every {spoken(policy.change_interval)}"
    if extra_statuses := sorted(set(policy.retry_statuses) - set(_DEFAULT.retry_statuses)):
        summary += f"; status {', '.join(map(str, extra_statuses))} is retried too"
    return Candidate(
        name=name,
        settings=settings,
        summary=summary,
        simulated=simulated,
        after_log=after_log,
        given_up=given_up,
        delayed=delayed,
        delay=delay,
        outlasts=outlasts,
        peak=most,
    )


def _is_a_trade(other: Candidate, best: Candidate) -> bool:
    """Fewer requests at the price of lost work, or more of them for speed or patience."""
    if other.given_up > best.given_up:
        return other.total < best.total
    gains = other.delay < best.delay or other.outlasts > 1.5 * best.outlasts
    return gains and other.simulated >= best.simulated


def _not_retried(jobs: Weighted, best: Candidate) -> Iterator[str]:
    policy = best.policy
    final = {
        f"status {first.status}" if first.status else str(first.outcome)
        for first in (job.scenario.phases[0] for job, _ in jobs)
        if first.outcome in policy.permanent
        and first.status not in policy.retry_statuses
        and first.retry_after is None
    }
    if final:
        yield f"It does not retry {' or '.join(sorted(final))}, which never passed in this log."


def _notes(analysis: Analysis, best: Candidate, observed: int, unguided: bool) -> Iterator[str]:
    if best.total >= observed:
        yield (
            "That is no saving: each job already made few requests, and fewer would leave no "
            "room for a longer outage."
        )
    if unguided:
        yield (
            "The log cannot tell how long a retry is worth waiting for. If work must survive an "
            "outage of this server, name its length with `recommend --outlast`."
        )
    if best.given_up:
        yield "Every policy that was tried gives up some work: the server's successes were brief."
    if any(Pattern.NESTED_RETRIES in (f.pattern for f in loop.findings) for loop in analysis.loops):
        yield "The client retries in two layers. Put these settings in one, and turn the other off."
    if analysis.storm_cases:
        yield (
            "A storm also needs one circuit or retry budget for all the jobs of a host. "
            "The figures leave that out."
        )
    if unknown := sum(loop.submissions for loop in analysis.loops if not loop.identified):
        yield f"Left out: {plural(unknown, 'request')} in loops that may be of different work."


def _spacing(quota: Rate) -> int:
    return math.ceil(quota.period / quota.most)


def _round_down(time: float) -> float:
    return max((each for each in _ROUND_TIMES if each <= time), default=_ROUND_TIMES[0])
