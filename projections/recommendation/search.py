"""Searching for the policy that sends least while giving up nothing that really succeeded."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from retryledger.domain.errors import InvalidInput
from retryledger.domain.limits import Rate
from retryledger.domain.policy import Policy, spelled_out, waits_of
from retryledger.domain.simulation.simulator import peak, simulate
from retryledger.domain.text import plural
from retryledger.domain.time import DAY, EPOCH, after, spoken
from retryledger.projections.loops.analysis import Analysis
from retryledger.projections.loops.verdicts import Pattern
from retryledger.projections.recommendation.space import (
    LONGEST_OUTAGE,
    Settings,
    Space,
    other_settings,
)
from retryledger.projections.recommendation.workload import (
    LoggedJob,
    jobs_of,
    passing_failures,
    sample,
)

_SEARCH_JOBS, _BRIEF_JOBS, _THOROUGH_JOBS = 6, 60, 500
_DEFAULT = Policy()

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
    longest_wait: float = math.inf,
    thorough: bool = False,
) -> Advice | None:
    """None if the log has no loop or storm that a policy can be run against.

    `quota` holds for each job. `outlast` is an outage to survive, if longer than the log calls
    for. `longest_wait` is what the client's library can keep, and only a quota overrides it.
    `thorough` adds alternatives and simulates more jobs; the policy that it finds is the same.
    """
    if outlast is not None and outlast > LONGEST_OUTAGE:
        raise InvalidInput("the outage to outlast must be at most 365 days")
    if quota and quota.period > LONGEST_OUTAGE:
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
    space = Space(outage, outlast, quota, other_settings(jobs, quota, repeats), longest_wait)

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
    policy = best.policy
    retried = any(_final_reply(job, policy) is None for job, _ in measured)
    shown = [best]
    for other in others if retried else ():
        if (
            retried
            and _is_a_trade(other, best)
            and all(other.settings != each.settings for each in shown)
        ):
            shown.append(other)
    observed = sum(job.observed for job in jobs)
    unguided = retried and outage is None and outlast is None and not repeats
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
        notes=(
            *([_about_quota(quota, space.is_stretched(best.settings))] if quota else []),
            *_not_retried(measured, best),
            *_notes(analysis, best, observed, unguided),
        ),
    )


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
        delay=round(delay, 3),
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
    if final := set(filter(None, (_final_reply(job, policy) for job, _ in jobs))):
        yield (
            f"It does not retry {' or '.join(sorted(final))}, which no retry cured in this log. "
            "If a schedule or a page sent those requests again, retry settings will not stop them."
        )


def _final_reply(job: LoggedJob, policy: Policy) -> str | None:
    """The job's first reply, if the policy gives up on it at once."""
    first = job.scenario.phases[0]
    retried = first.status in policy.retry_statuses or first.retry_after is not None
    if retried or first.outcome not in policy.permanent:
        return None
    return f"status {first.status}" if first.status else str(first.outcome)


def _about_quota(quota: Rate, stretched: bool) -> str:
    kept = f"Each job stays within the quota of {quota.most:,} in {spoken(quota.period)}"
    return kept + (", which is why the waits are this long." if stretched else ".")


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
        yield (
            "The client seems to retry in two layers. Put these settings in one, and turn the "
            "other off."
        )
    if analysis.storm_cases:
        yield (
            "A storm also needs one circuit or retry budget for all the jobs of a host. "
            "The figures leave that out."
        )
    if unknown := sum(loop.submissions for loop in analysis.loops if not loop.identified):
        yield f"Left out: {plural(unknown, 'request')} in loops that may be of different work."
