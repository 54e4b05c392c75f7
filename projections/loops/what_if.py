"""From submissions to loops, their diagnosis, and what a policy would have sent instead."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime

import polars as pl

from retryledger.domain.outcomes import FAILURES
from retryledger.domain.policy import Policy
from retryledger.domain.simulation.scenario import Demand, Phase, Scenario
from retryledger.domain.simulation.simulator import Simulation, simulate
from retryledger.domain.text import plural
from retryledger.domain.time import from_micros, iso
from retryledger.projections.loops.clock_checks import clock_warnings
from retryledger.projections.loops.detection import (
    SECOND,
    Looping,
    Thresholds,
    each_job,
    find_loops,
    repeats_without_method,
)
from retryledger.projections.loops.diagnosis import Finding, Pattern, diagnose
from retryledger.projections.loops.frames import FAILED, rows_of
from retryledger.projections.submission import Submission

ASSUMPTIONS = (
    "The policy runs on a virtual clock, from each job's first submission to the log's last.",
    "A request gets the outcome of the job's latest logged submission at or before it.",
    "A job's first submission is the demand. One after a failure is the old system's retry; "
    "one after a success, or an unknown outcome, is a new change.",
)


@dataclass(frozen=True, kw_only=True)
class Loop:
    """One job of one client that loops."""

    url: str
    job: str
    kind: str
    client: str | None
    pattern: Pattern
    """The most specific of `findings`."""
    suspected: bool
    """Only its successes loop, and the log cannot show that they carried the same payload."""
    submissions: int
    """All of this job's submissions by this client, inside the loop or not."""
    failures: int
    consecutive_failures: int
    """The longest run that is a loop."""
    first: datetime
    last: datetime
    findings: tuple[Finding, ...]
    simulated: int
    pending: bool
    given_up: int
    delayed: int
    delay: float


@dataclass(frozen=True, kw_only=True)
class WhatIf:
    """What the policy saves and what it costs, summed over `jobs` jobs."""

    policy: str
    scope: str
    """`loops` or `all`."""
    jobs: int
    observed: int
    simulated: int
    given_up: int
    """Demands that succeeded in the log, but that the policy gave up on."""
    delayed: int
    """Demands that it got done later than the log did, or left waiting."""
    delay: float
    """The longest such delay, in seconds."""
    pending: int
    """Jobs with work still waiting when the log ends."""
    assumptions: tuple[str, ...] = ASSUMPTIONS


@dataclass(frozen=True)
class Case:
    """A loop with all that lies behind it. Simulated times count from its first row."""

    loop: Loop
    rows: pl.DataFrame
    scenario: Scenario
    simulation: Simulation


@dataclass(frozen=True)
class Analysis:
    cases: tuple[Case, ...]
    """Most submitted first."""
    what_if: WhatIf
    warnings: tuple[str, ...]

    @property
    def loops(self) -> tuple[Loop, ...]:
        return tuple(case.loop for case in self.cases)


def analyse(
    frame: pl.DataFrame,
    policy: Policy,
    thresholds: Thresholds | None = None,
    *,
    every_job: bool = False,
    by_kind: Mapping[str, Policy] | None = None,
) -> Analysis:
    """Find and explain the loops. `every_job` sums the what-if over healthy jobs too.

    A loop whose kind is in `by_kind` is simulated under that policy instead.
    """
    thresholds = thresholds or Thresholds()
    end: int = frame.select(pl.col("at").max()).item() or 0
    found = find_loops(frame, thresholds)
    own = by_kind or {}
    cases = sorted(
        (_case(loop, own.get(loop.rows[0].kind, policy), thresholds, end) for loop in found),
        key=lambda case: (
            -case.loop.submissions,
            case.loop.kind,
            case.loop.job,
            case.loop.client or "",
        ),
    )
    if every_job:
        what_if = _sum(policy, "all", _every_job(frame, policy, thresholds, end))
    else:
        what_if = _sum(policy, "loops", ((c.loop.submissions, c.simulation) for c in cases))
    warnings = clock_warnings(frame)
    if apart := sorted({c.loop.kind for c in cases if own.get(c.loop.kind, policy) != policy}):
        warnings.append(f"these kinds were simulated under their own policies: {', '.join(apart)}")
    if unsure := repeats_without_method(frame, thresholds):
        warnings.append(
            f"{plural(unsure, 'job')} succeeded more than {thresholds.daily_successes} times in a "
            "day by a method that is not logged; if that is not polling, pass --method POST"
        )
    return Analysis(tuple(cases), what_if, tuple(warnings))


def scenario_of(rows: Sequence[Submission], end: int) -> Scenario:
    """One job's rows, in time order, with the old system's retries left out."""
    start, url = rows[0].at, rows[0].url
    phases: list[Phase] = []
    demands: list[Demand] = []
    successes: list[float] = []
    reply, done = None, False
    for row in rows:
        at = (row.at - start) / SECOND
        if done:
            demands.append(Demand(at=at))
        if done := row.outcome not in FAILURES:
            successes.append(at)
        if reply != (reply := (row.outcome, row.status, row.retry_after)):
            phases.append(
                Phase(at=at, outcome=row.outcome, status=row.status, retry_after=row.retry_after)
            )
    return Scenario(
        url=url,
        note=f"From a log, starting at {iso(from_micros(start))}.",
        duration=(end - start) / SECOND,
        observed=len(rows),
        phases=tuple(phases),
        demands=tuple(demands),
        successes=tuple(successes),
    )


def _case(looping: Looping, policy: Policy, thresholds: Thresholds, end: int) -> Case:
    rows = looping.rows
    scenario = scenario_of(rows, end)
    simulation = simulate(scenario, policy)
    findings = diagnose(looping, thresholds)
    first = rows[0]
    loop = Loop(
        url=first.url,
        job=first.job,
        kind=first.kind,
        client=first.client if thresholds.per_client else None,
        pattern=findings[0].pattern,
        suspected=not looping.run and all(row.payload is None for row in looping.repeats),
        submissions=len(rows),
        failures=sum(row.outcome in FAILURES for row in rows),
        consecutive_failures=len(looping.run),
        first=from_micros(first.at),
        last=from_micros(rows[-1].at),
        findings=findings,
        simulated=simulation.submissions,
        pending=simulation.pending,
        given_up=simulation.given_up,
        delayed=simulation.delayed,
        delay=simulation.delay,
    )
    return Case(loop, looping.frame, scenario, simulation)


def _every_job(
    frame: pl.DataFrame, policy: Policy, thresholds: Thresholds, end: int
) -> Iterator[tuple[int, Simulation]]:
    # Most jobs are one request that went well, and those all come out the same.
    trivial = frame.select((pl.len().over(thresholds._keys) == 1) & ~FAILED).to_series()
    if trivial.any():
        once = simulate(scenario_of(list(rows_of(frame.filter(trivial).head(1))), end), policy)
        yield from ((1, once) for _ in range(int(trivial.sum())))
    for rows in each_job(frame.filter(~trivial), thresholds):
        yield len(rows), simulate(scenario_of(rows, end), policy)


def _sum(policy: Policy, scope: str, runs: Iterable[tuple[int, Simulation]]) -> WhatIf:
    jobs = observed = simulated = given_up = delayed = pending = 0
    delay = 0.0
    for submissions, run in runs:
        jobs += 1
        observed += submissions
        simulated += run.submissions
        given_up += run.given_up
        delayed += run.delayed
        pending += run.pending
        delay = max(delay, run.delay)
    return WhatIf(
        policy=policy.name,
        scope=scope,
        jobs=jobs,
        observed=observed,
        simulated=simulated,
        given_up=given_up,
        delayed=delayed,
        delay=delay,
        pending=pending,
    )
