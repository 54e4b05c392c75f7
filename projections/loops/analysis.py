"""From submissions to verdicts. Logs, the audit and the dashboard all come through `analyse`.

The steps are in the modules beside this one: `messages` turns other lines into rows, `sameness`
joins requests that are one job, `stretches` finds what passes the `thresholds`, `judgement` calls
each a loop or sets it aside, `patterns` and `causes` say why it loops, `scenarios` runs a policy
against it, and `storms` looks across jobs.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace

import polars as pl

from retryledger.domain.policy import Policy
from retryledger.domain.simulation.scenario import Scenario
from retryledger.domain.simulation.simulator import Simulation, simulate
from retryledger.domain.time import after, from_micros
from retryledger.domain.urls import host_of, route
from retryledger.projections.loops import excuses, sameness
from retryledger.projections.loops.clock_checks import clock_faults
from retryledger.projections.loops.estimates import estimate
from retryledger.projections.loops.frames import FAILED, SUCCEEDED
from retryledger.projections.loops.judgement import Excused, Judge, Looping
from retryledger.projections.loops.messages import Messages, stored
from retryledger.projections.loops.patterns import change_for, diagnose, longest_run, retry_patterns
from retryledger.projections.loops.rhythm import Rhythm
from retryledger.projections.loops.scenarios import over_every_job, scenario_of, summed
from retryledger.projections.loops.storms import StormCase, find_storms
from retryledger.projections.loops.stretches import Stretch, find_stretches
from retryledger.projections.loops.thresholds import Thresholds, fewest_failures
from retryledger.projections.loops.verdicts import (
    Finding,
    Loop,
    Pattern,
    SetAside,
    Storm,
    Unexplained,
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
    simulation: Simulation | None = None
    """None if the loop is not `identified`, or no policy was given."""


@dataclass(frozen=True)
class Analysis:
    """Each list has the most submitted first."""

    cases: tuple[Case, ...]
    storm_cases: tuple[StormCase, ...]
    set_aside: tuple[SetAside, ...]
    what_if: WhatIf
    warnings: tuple[str, ...]
    unexplained_lines: int = 0
    """The lines that look like trouble, and that no verdict accounts for."""
    unexplained: tuple[Unexplained, ...] = ()
    """The commonest of them."""

    @property
    def loops(self) -> tuple[Loop, ...]:
        return tuple(case.loop for case in self.cases)

    @property
    def storms(self) -> tuple[Storm, ...]:
        return tuple(case.storm for case in self.storm_cases)

    def of_retries(self) -> "Analysis":
        """With only the loops that retrying makes, since retry settings cure no others."""
        return replace(self, cases=tuple(case for case in self.cases if case.loop.retries))

    def under(self, policy: Policy) -> "Analysis":
        """With each loop simulated under another policy. `what_if` stays as it was."""
        return replace(self, cases=tuple(_simulated(case, policy) for case in self.cases))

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
    messages: pl.DataFrame | None = None,
    end: int | None = None,
) -> Analysis:
    """Find and explain the loops and storms. With no policy, nothing is simulated.

    `every_job` sums the what-if over healthy jobs too. A loop whose kind is in `by_kind` is
    simulated under that policy instead. `messages` are a log's other lines, and `end` is its
    last time, if that may be later than the last submission's.
    """
    thresholds, own = thresholds or Thresholds(), by_kind or {}
    fewest = fewest_failures(thresholds)
    end = max(end or 0, frame.select(pl.max("at")).item() or 0)
    frame, told = stored(frame)
    faults = clock_faults(frame)
    warnings = [f"{fault.source}: {fault.words}" for fault in faults]
    broken = {fault.source for fault in faults if fault.hides_rhythm}

    def verdicts(rows: pl.DataFrame) -> list[Looping | Excused]:
        judge = Judge(rows, thresholds, end, broken)
        return list(map(judge.judge, find_stretches(rows, thresholds)))

    said = None if messages is None or messages.is_empty() else Messages(messages, frame, fewest)
    of_messages = verdicts(said.rows if said else told)
    frame = sameness.without_cache_busters(
        sameness.as_guarded(said.requests if said else frame), fewest
    )
    joined = sameness.by_route(sameness.with_redirect_loops(frame, fewest), fewest)
    cases, excused = [], []
    for verdict in (*verdicts(joined), *of_messages):
        if isinstance(verdict, Looping):
            chosen = policy and own.get(verdict.rows.first.kind, policy)
            cases.append(_simulated(_case(verdict, thresholds, end), chosen))
        else:
            excused.append(excuses.entry_of(verdict, thresholds))
    cases = _ranked(cases)
    storms = find_storms(_outside_chains(frame, cases, broken), thresholds)

    if policy and every_job:
        what_if = over_every_job(frame, policy, thresholds)
    else:
        runs = [(case.loop.submissions, case.simulation) for case in cases if case.simulation]
        left_out = sum(
            case.loop.submissions
            for case in cases
            if not (case.loop.identified or case.loop.message)
        )
        what_if = summed(policy.name if policy else "", "loops", runs, left_out)
    if apart := sorted({c.loop.kind for c in cases if own.get(c.loop.kind, policy) != policy}):
        warnings.append(f"these kinds were simulated under their own policies: {', '.join(apart)}")
    excused += excuses.repeated_reads(joined, thresholds)
    aside = excuses.merged(excused, storms)
    rest = said.unexplained(it.stretch.rows.first.job for it in of_messages) if said else (0, ())
    return Analysis(tuple(cases), tuple(storms), aside, what_if, tuple(warnings), *rest)


def patterns_of(frame: pl.DataFrame) -> tuple[Finding, ...]:
    """The patterns in rows that are known to be one piece of work, whatever their verdict."""
    rows = frame.sort("at", maintain_order=True).with_columns(failed=FAILED, succeeded=SUCCEEDED)
    repeats = rows["succeeded"].sum() > 1
    if not repeats and rows["failed"].sum() < 3:
        return ()
    stretch = Stretch(rows, 0, rows.height, repeats, identified=True)
    return retry_patterns(
        Looping(stretch, stretch.rows, Rhythm("", False), "stopped", True, False), Thresholds()
    )


def _case(looping: Looping, thresholds: Thresholds, end: int) -> Case:
    rows, stretch = looping.rows, looping.stretch
    # Nothing is known of the server after a loop's last failure, so its scenario ends there.
    known_until = end if looping.ending == "recovered" or stretch.repeats else rows.end
    scenario = scenario_of(rows.frame, known_until)
    findings = diagnose(looping, thresholds)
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
        consecutive_failures=len(longest_run(stretch.rows)),
        first=from_micros(rows.start),
        last=from_micros(rows.end),
        findings=findings,
        identified=looping.identified,
        method=first.method,
        agent=rows.commonest("agent"),
        work=None if stretch.work == first.job else stretch.work,
        cause=stretch.failures.cause(),
        rhythm=looping.rhythm.words,
        ending=looping.ending,
        change=change_for(looping, findings),
        message=rows.commonest("message"),
        # A guard names the calling line at first, and the looping line once it has seen the loop.
        site=rows.frame["site"][-1],
        over_at=after(from_micros(rows.end), looping.patience),
    )
    return Case(loop, rows.frame[Submission._fields], scenario)


def _simulated(case: Case, policy: Policy | None) -> Case:
    # What fails on a schedule may yet be a retry, but no policy is like a redirect or a probe.
    like_a_job = case.loop.retries or case.loop.pattern == Pattern.FAILING_SCHEDULE
    if policy is None or not (case.loop.identified and like_a_job):
        return case
    run = simulate(case.scenario, policy)
    loop = replace(
        case.loop,
        simulated=run.submissions,
        pending=run.pending,
        given_up=run.given_up,
        delayed=run.delayed,
        delay=run.delay,
    )
    return replace(case, loop=loop, simulation=run)


def _ranked(cases: list[Case]) -> list[Case]:
    """Largest first, and each with the number of the largest loop that is much like it."""

    def order(case: Case) -> tuple[object, ...]:
        it = case.loop
        return -it.submissions, it.kind, it.job, it.client or "", it.first, it.work or ""

    leaders: dict[tuple[object, ...], int] = {}
    ranked, groups = [], 0
    for number, case in enumerate(sorted(cases, key=order), 1):
        likenesses = _likenesses(case.loop)
        group = next((leaders[key] for key in likenesses if key in leaders), number)
        if group == number:
            leaders.update(dict.fromkeys(likenesses, number))
            groups += 1
        loop = replace(case.loop, group=group)
        if (
            loop.identified
            and loop.retries
            and (groups if group == number else number) <= _MOST_ESTIMATES
        ):
            loop = replace(loop, estimate=estimate(case.rows, loop.ending == "stopped"))
        ranked.append(replace(case, loop=loop))
    return ranked


def _likenesses(loop: Loop) -> list[tuple[object, ...]]:
    """Loops are alike if they fail the same way, at one route or from one client at one host."""
    if loop.message:
        return [(loop.job,), (loop.change, *re.findall(r"[^\W\d]+", loop.message)[:4])]
    cause = re.sub(r"\d{4,}", "", loop.cause or "")
    how = (loop.kind, loop.method, loop.pattern, loop.suspected, cause)
    if not is_url(loop.url):
        return [(*how, loop.url)]
    return [(*how, route(loop.url)), (*how, host_of(loop.url), loop.client, loop.agent)]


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
