"""From judged stretches to what is reported: loops with their evidence, and what was set aside."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import polars as pl

from retryledger.domain.policy import Policy
from retryledger.domain.simulation.scenario import Scenario
from retryledger.domain.simulation.simulator import Simulation, simulate
from retryledger.domain.time import after, from_micros
from retryledger.domain.urls import host_of, route
from retryledger.projections.loops.estimates import estimate
from retryledger.projections.loops.excuses import Excused
from retryledger.projections.loops.judgement import Looping
from retryledger.projections.loops.patterns import change_for, diagnose, longest_run
from retryledger.projections.loops.rows import Rows
from retryledger.projections.loops.scenarios import scenario_of
from retryledger.projections.loops.storms import StormCase
from retryledger.projections.loops.stretches import Stretch
from retryledger.projections.loops.thresholds import Thresholds
from retryledger.projections.loops.verdicts import Excuse, Loop, Pattern, SetAside
from retryledger.projections.submission import Submission, is_url

_MOST_ESTIMATES = 10  # fitting a client's settings takes longer than all else about a loop
_NUMBER_OR_PATH = r'\d{4,}|"[^"]*/[^"]*"'
_WORD, _ADDRESS = r"[^\W\d]+", r"(?i)[\w.-]*[a-z.][\w-]*:\d{2,5}\b"


@dataclass(frozen=True)
class Case:
    """A loop with all that lies behind it. Simulated times count from its first row."""

    loop: Loop
    rows: pl.DataFrame
    """The loop's own stretch, in time order."""
    scenario: Scenario
    simulation: Simulation | None = None
    """None if the loop is not `identified`, or no policy was given."""

    def under(self, policy: Policy | None) -> "Case":
        # What fails on a schedule may yet be a retry, but no policy is like a redirect or a probe.
        like_a_job = self.loop.retries or self.loop.pattern == Pattern.FAILING_SCHEDULE
        if policy is None or not (self.loop.identified and like_a_job):
            return self
        run = simulate(self.scenario, policy)
        costs = {name: getattr(run, name) for name in ("pending", "given_up", "delayed", "delay")}
        loop = replace(self.loop, simulated=run.submissions, **costs)
        return replace(self, loop=loop, simulation=run)


def case_of(looping: Looping, thresholds: Thresholds) -> Case:
    stretch, rows = looping.stretch, looping.rows
    findings = diagnose(looping, thresholds)
    unproven = stretch.among or (stretch.repeats and not rows.has("payload"))
    loop = Loop(
        **_about(stretch, rows, thresholds),
        pattern=findings[0].pattern,
        suspected=bool(unproven) or not looping.identified,
        failures=len(stretch.failures),
        consecutive_failures=len(longest_run(stretch.rows)),
        first=from_micros(rows.start),
        last=from_micros(rows.end),
        findings=findings,
        identified=looping.identified,
        method=rows.first.method,
        cause=stretch.failures.cause,
        rhythm=_rhythm(stretch.successes if stretch.repeats else stretch.failures),
        ending=looping.ending,
        change=change_for(looping, findings),
        over_at=after(from_micros(rows.end), looping.patience),
    )
    # Nothing is known of the server after a loop's last failure.
    known_until = looping.end if looping.ending == "recovered" or stretch.repeats else rows.end
    return Case(loop, rows.frame[Submission._fields], scenario_of(rows.frame, known_until))


def entry_of(stretch: Stretch, excused: Excused, thresholds: Thresholds) -> SetAside:
    rows = stretch.successes if stretch.repeats else stretch.rows
    timed = rows.end != 0 or rows.first.source is None
    return SetAside(
        **_about(stretch, rows, thresholds),
        **excused._asdict(),
        failures=0 if stretch.repeats else len(stretch.failures),
        cause=None if stretch.repeats else stretch.failures.cause,
        first=from_micros(rows.start) if timed else None,
        last=from_micros(rows.end) if timed else None,
    )


def _about(stretch: Stretch, rows: Rows, thresholds: Thresholds) -> dict[str, Any]:
    first = rows.first
    return {
        "url": first.url,
        "job": first.job,
        "kind": first.kind,
        "client": first.client if thresholds.per_client else None,
        "agent": rows.commonest("agent"),
        "work": None if stretch.work == first.job else stretch.work,
        "submissions": len(rows),
        "message": rows.commonest("message"),
        # A guard names the calling line at first, and the looping line once it has seen the loop.
        "site": rows.frame["site"][-1],
    }


def _rhythm(rows: Rows) -> str:
    period = rows.rhythm.period
    pauses = period and rows.seconds > 60 + 10 * period * len(rows)
    return f"{rows.rhythm}, with pauses" if pauses else str(rows.rhythm)


def ranked(cases: Iterable[Case]) -> list[Case]:
    """Largest first, and each with the number of the largest loop that is much like it."""

    def order(case: Case) -> tuple[object, ...]:
        it = case.loop
        return -it.submissions, it.kind, it.job, it.client or "", it.first, it.work or ""

    leaders: dict[tuple[object, ...], int] = {}
    found, groups = [], 0
    for number, case in enumerate(sorted(cases, key=order), 1):
        loop, likenesses = case.loop, _likenesses(case.loop)
        group = next((leaders[key] for key in likenesses if key in leaders), number)
        if group == number:
            leaders.update(dict.fromkeys(likenesses, number))
            groups += 1
        shown = (groups if group == number else number) <= _MOST_ESTIMATES
        fits = shown and loop.identified and loop.retries
        guess = estimate(case.rows, loop.ending == "stopped") if fits else None
        found.append(replace(case, loop=replace(loop, group=group, estimate=guess)))
    return found


def _likenesses(loop: Loop) -> list[tuple[object, ...]]:
    """Loops are alike if they fail the same way, at one route or from one client at one host.

    Messages are if they begin alike, or if they end with the same cause at the same address.
    """
    mend = loop.change.partition("; ")[0]
    if loop.message:
        cause = loop.cause or loop.message
        first, last = re.findall(_WORD, loop.message)[:4], re.findall(_WORD, cause)[-4:]
        places = frozenset(re.findall(_ADDRESS, cause))
        return [(loop.job,), (mend, *first), (mend, places, *last)]
    cause = re.sub(_NUMBER_OR_PATH, "", loop.cause or "")
    same = (loop.kind, loop.method, cause, mend, loop.url)
    if not is_url(loop.url):
        return [same]
    how = (loop.kind, loop.method, cause, loop.pattern, loop.suspected)
    return [same, (*how, route(loop.url)), (*how, host_of(loop.url), loop.client, loop.agent)]


def merged(entries: Iterable[SetAside], storms: Sequence[StormCase]) -> tuple[SetAside, ...]:
    """One entry for each job and excuse, in the words of its largest stretch. Failures first."""
    kept: dict[tuple[object, ...], SetAside] = {}
    for entry in sorted(entries, key=lambda entry: -entry.submissions):
        if not _needs_no_mention(entry, storms):
            key = (entry.kind, entry.job, entry.client, entry.work, entry.code, entry.failures > 0)
            kept[key] = _added(kept[key], entry) if key in kept else entry

    def order(it: SetAside) -> tuple[object, ...]:
        return not it.failures, -it.submissions, it.job, it.client or "", it.work or ""

    return tuple(sorted(kept.values(), key=order))


def _needs_no_mention(entry: SetAside, storms: Sequence[StormCase]) -> bool:
    """Different work at one endpoint is ordinary if it succeeds, and told already in a storm."""
    if entry.code != Excuse.DIFFERENT_WORK or not (entry.first and entry.last):
        return False
    return not entry.failures or any(
        case.storm.first <= entry.last
        and entry.first <= case.storm.last
        and entry.job in case.rows["job"]
        for case in storms
    )


def _added(larger: SetAside, other: SetAside) -> SetAside:
    return replace(
        larger,
        submissions=larger.submissions + other.submissions,
        failures=larger.failures + other.failures,
        first=min(filter(None, (larger.first, other.first)), default=None),
        last=max(filter(None, (larger.last, other.last)), default=None),
    )
