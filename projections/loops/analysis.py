"""From submissions to verdicts. Logs, the audit and the dashboard all come through `analyse`.

The steps are in the modules beside this one: `stretches` finds what passes the `thresholds`,
`judgement` calls each a loop or sets it aside, `patterns` names a loop's patterns, `scenarios`
runs a policy against it, and `storms` looks across jobs.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace

import polars as pl

from retryledger.domain.policy import Policy
from retryledger.domain.simulation.scenario import Scenario
from retryledger.domain.simulation.simulator import Simulation, simulate
from retryledger.domain.time import from_micros
from retryledger.domain.urls import host_of
from retryledger.projections.loops import excuses
from retryledger.projections.loops.clock_checks import clock_faults
from retryledger.projections.loops.estimates import estimate
from retryledger.projections.loops.frames import FAILED, SUCCEEDED
from retryledger.projections.loops.judgement import Judge, Looping
from retryledger.projections.loops.patterns import diagnose, longest_run, slow_backoff
from retryledger.projections.loops.scenarios import over_every_job, scenario_of, summed
from retryledger.projections.loops.storms import StormCase, find_storms
from retryledger.projections.loops.stretches import Stretch, find_stretches
from retryledger.projections.loops.thresholds import Thresholds, fewest_failures
from retryledger.projections.loops.traffic import without_cache_busters
from retryledger.projections.loops.verdicts import (
    Ending,
    Finding,
    Loop,
    SetAside,
    Storm,
    WhatIf,
)
from retryledger.projections.submission import Submission, is_url

_MOST_ESTIMATES = 10  # fitting a client's settings takes longer than all else about a loop


@dataclass(frozen=True)
class Case:
    """A loop with all that lies behind it. Simulated times count from its first row."""

    loop: Loop
    rows: pl.DataFrame
    """The loop's own stretch, in time order."""
    scenario: Scenario
    simulation: Simulation | None
    """None if the loop is not `identified`, or no policy was given."""


@dataclass(frozen=True)
class Analysis:
    """Each list has the most submitted first."""

    cases: tuple[Case, ...]
    storm_cases: tuple[StormCase, ...]
    set_aside: tuple[SetAside, ...]
    what_if: WhatIf
    warnings: tuple[str, ...]

    @property
    def loops(self) -> tuple[Loop, ...]:
        return tuple(case.loop for case in self.cases)

    @property
    def storms(self) -> tuple[Storm, ...]:
        return tuple(case.storm for case in self.storm_cases)

    def summary(self) -> dict[str, object]:
        """The fields that a command adds to its JSON."""
        names = ("loops", "storms", "set_aside", "what_if", "warnings")
        return {name: getattr(self, name) for name in names}


def analyse(
    frame: pl.DataFrame,
    policy: Policy | None,
    thresholds: Thresholds | None = None,
    *,
    every_job: bool = False,
    by_kind: Mapping[str, Policy] | None = None,
) -> Analysis:
    """Find and explain the loops and storms. With no policy, nothing is simulated.

    `every_job` sums the what-if over healthy jobs too. A loop whose kind is in `by_kind` is
    simulated under that policy instead.
    """
    thresholds, own = thresholds or Thresholds(), by_kind or {}
    end: int = frame.select(pl.max("at")).item() or 0
    faults = clock_faults(frame)
    warnings = [f"{fault.source}: {fault.words}" for fault in faults]
    broken = {fault.source for fault in faults if fault.hides_rhythm}

    frame = without_cache_busters(frame, fewest_failures(thresholds))
    judge = Judge(frame, thresholds, broken)
    cases, excused = [], []
    for verdict in map(judge.judge, find_stretches(frame, thresholds)):
        if isinstance(verdict, Looping):
            chosen = policy and own.get(verdict.rows.first.kind, policy)
            cases.append(_case(verdict, chosen, thresholds, end))
        else:
            excused.append(excuses.entry_of(verdict, thresholds))
    cases = _ranked(cases)
    storms = find_storms(_outside_chains(frame, cases, broken), thresholds)

    if policy and every_job:
        what_if = over_every_job(frame, policy, thresholds)
    else:
        runs = [(case.loop.submissions, case.simulation) for case in cases if case.simulation]
        left_out = sum(case.loop.submissions for case in cases if not case.simulation)
        what_if = summed(policy.name if policy else "", "loops", runs, left_out)
    if apart := sorted({c.loop.kind for c in cases if own.get(c.loop.kind, policy) != policy}):
        warnings.append(f"these kinds were simulated under their own policies: {', '.join(apart)}")
    aside = excuses.merged(excused, storms)
    return Analysis(tuple(cases), tuple(storms), aside, what_if, tuple(warnings))


def patterns_of(frame: pl.DataFrame, ending: Ending = "stopped") -> tuple[Finding, ...]:
    """The patterns in rows that are known to be one piece of work, whatever their verdict."""
    rows = frame.sort("at", maintain_order=True).with_columns(failed=FAILED, succeeded=SUCCEEDED)
    repeats = rows["succeeded"].sum() > 1
    if not repeats and rows["failed"].sum() < 3:
        return ()
    stretch = Stretch(rows, 0, rows.height, repeats, identified=True)
    return diagnose(Looping(stretch, stretch.rows, "", ending, True, False), Thresholds())


def _case(looping: Looping, policy: Policy | None, thresholds: Thresholds, end: int) -> Case:
    rows, stretch = looping.rows, looping.stretch
    # Nothing is known of the server after a loop's last failure, so its scenario ends there.
    known_until = end if looping.ending == "recovered" or stretch.repeats else rows.end
    scenario = scenario_of(rows.frame, known_until)
    run = simulate(scenario, policy) if policy and looping.identified else None
    findings = diagnose(looping, thresholds) or (slow_backoff(stretch.failures),)
    first = rows.first
    loop = Loop(
        url=first.url,
        job=first.job,
        kind=first.kind,
        client=first.client if thresholds.per_client else None,
        pattern=findings[0].pattern,
        suspected=looping.suspected,
        submissions=len(rows),
        failures=len(stretch.failures),
        consecutive_failures=len(longest_run(looping, thresholds) or ()),
        first=from_micros(rows.start),
        last=from_micros(rows.end),
        findings=findings,
        simulated=run.submissions if run else None,
        pending=run.pending if run else None,
        given_up=run.given_up if run else None,
        delayed=run.delayed if run else None,
        delay=run.delay if run else None,
        identified=looping.identified,
        method=first.method,
        agent=rows.commonest("agent"),
        work=None if stretch.work == first.job else stretch.work,
        cause=stretch.failures.cause(),
        rhythm=looping.rhythm,
        ending=looping.ending,
        estimate=None,
        group=0,
    )
    return Case(loop, rows.frame[Submission._fields], scenario, run)


def _ranked(cases: list[Case]) -> list[Case]:
    """Largest first, and each with the number of the largest loop that is much like it."""

    def order(case: Case) -> tuple[object, ...]:
        loop = case.loop
        return (
            -loop.submissions,
            loop.kind,
            loop.job,
            loop.client or "",
            loop.first,
            loop.work or "",
        )

    leaders: dict[tuple[object, ...], int] = {}
    ranked, groups = [], 0
    for number, case in enumerate(sorted(cases, key=order), 1):
        likenesses = _likenesses(case.loop)
        group = next((leaders[key] for key in likenesses if key in leaders), number)
        if group == number:
            leaders.update(dict.fromkeys(likenesses, number))
            groups += 1
        loop = replace(case.loop, group=group)
        if loop.identified and (groups if group == number else number) <= _MOST_ESTIMATES:
            loop = replace(loop, estimate=estimate(case.rows, loop.ending == "stopped"))
        ranked.append(replace(case, loop=loop))
    return ranked


def _likenesses(loop: Loop) -> list[tuple[object, ...]]:
    """Loops are alike if they fail the same way, at one route or from one client at one host."""
    how = (
        loop.kind,
        loop.method,
        loop.pattern,
        loop.suspected,
        re.sub(r"\d{4,}", "", loop.cause or ""),
    )
    if not is_url(loop.url):
        return [(*how, loop.url)]
    route = re.sub(r"/[^/]*\d[^/]*", "/*", loop.url.partition("?")[0])
    return [(*how, host_of(loop.url), route), (*how, host_of(loop.url), loop.client, loop.agent)]


def _outside_chains(frame: pl.DataFrame, cases: list[Case], broken: set[str]) -> pl.DataFrame:
    """The rows that can make a storm. Calls that one loop made in turn are not many jobs."""
    if broken:
        frame = frame.filter(~pl.col("source").is_in(sorted(broken)).fill_null(False))
    for column in ("work", "payload"):
        chained = [case.rows[column].drop_nulls() for case in cases if not case.loop.identified]
        if any(map(len, chained)):
            inside = pl.col(column).is_in(pl.concat(chained).unique().implode())
            frame = frame.filter(~inside.fill_null(False))
    return frame
