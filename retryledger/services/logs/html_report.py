"""The incident report: one HTML file that needs nothing else."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

import polars as pl
from markupsafe import Markup

from retryledger.adapters.files.disk import REPORT, replacing
from retryledger.adapters.html.environment import render
from retryledger.adapters.html.timeline import Bins, Timeline
from retryledger.domain.policy import Policy, spelled_out
from retryledger.domain.text import plural
from retryledger.projections.loops import summary
from retryledger.projections.loops.analysis import Analysis, Case
from retryledger.projections.loops.frames import CALLS, TIMED
from retryledger.projections.loops.totals import totals_of
from retryledger.projections.loops.verdicts import Loop, SetAside
from retryledger.projections.recommendation.search import Advice
from retryledger.projections.recommendation.snippets import snippet
from retryledger.projections.submission import SECOND

if TYPE_CHECKING:
    from retryledger.services.logs.log_replay import Investigation

# With every other part clipped, these keep the whole under 2 MB whatever the log holds.
_BYTES_OF_TIMELINES = 1_000_000
_BYTES_OF_ROWS = 400_000
_MOST_URLS = 100
_MOST_INCIDENTS = 5
_MOST_STORMS = 10
_MOST_SET_ASIDE = 50
_DIGEST = re.compile("[0-9a-f]{32}")

_Verdict = TypeVar("_Verdict", Loop, SetAside)


def write_replay(path: Path, found: "Investigation", logs: Sequence[str], what_if: bool) -> None:
    """The report has one total: the recommendation's, or with `what_if` the chosen policy's."""
    replay, advice = found.replay, None if what_if else found.advice
    analysis = found.analysis
    if advice:
        policy = advice.recommended.policy
        analysis = replace(analysis, cases=tuple(case.under(policy) for case in analysis.cases))
    read = f"Read {plural(replay.lines, 'line')}, and skipped {replay.skipped:,}."
    write_report(
        path,
        found.frame,
        replace(analysis, warnings=replay.warnings, unexplained_lines=replay.unexplained_lines),
        sources=["standard input" if log == "-" else log for log in logs],
        top=len(replay.top),
        notes=[read, *replay.notes],
        advice=advice,
        policy=found.policy,
        lines=replay.lines,
    )


def write_report(
    path: Path,
    frame: pl.DataFrame,
    analysis: Analysis,
    *,
    sources: Sequence[str],
    top: int,
    notes: Sequence[str] = (),
    advice: Advice | None = None,
    policy: Policy | None = None,
    lines: int = 0,
) -> None:
    """`notes` say what was assumed or skipped in reading `sources`. `policy` was simulated."""
    cases = tuple(replace(case, loop=_without_ids(case.loop)) for case in analysis.cases)
    analysis = replace(
        analysis, cases=cases, set_aside=tuple(map(_without_ids, analysis.set_aside))
    )
    drawn = _fitting((_card(n, case) for n, case in enumerate(cases, 1)), _BYTES_OF_TIMELINES)
    rest = enumerate(analysis.loops[len(drawn) :], len(drawn) + 1)
    listed = _fitting(
        (render("report_row.html", number=n, case=loop) for n, loop in rest), _BYTES_OF_ROWS
    )
    totals = totals_of(frame, min(top, _MOST_URLS))
    timed = frame.select("at", "outcome", "source", "calls").filter(TIMED)
    what_if = analysis.what_if
    if advice:
        best = advice.recommended
        what_if = replace(
            what_if,
            jobs=advice.jobs,
            observed=advice.observed,
            simulated=best.total,
            given_up=best.given_up,
            delayed=best.delayed,
        )
    elif what_if.scope == "loops" and not analysis.of_retries().cases:
        what_if = replace(what_if, jobs=0)
    incidents = summary.incidents(analysis)
    page = render(
        "report.html",
        headline=summary.headline(
            analysis, totals.submissions, timed.height > 0 or frame.is_empty(), lines
        ),
        sources=sources,
        period=totals.first and totals.last and summary.period(totals.first, totals.last),
        totals=totals,
        incidents=incidents[:_MOST_INCIDENTS],
        more_incidents=len(incidents[_MOST_INCIDENTS:]),
        activity=_whole(timed) if timed.height else None,
        loops=analysis.loops,
        drawn=drawn,
        listed=listed,
        left_out=analysis.loops[len(drawn) + len(listed) :],
        storms=[
            (case.storm, summary.period(case.storm.first, case.storm.last), _whole(case.rows))
            for case in analysis.storm_cases[:_MOST_STORMS]
        ],
        more_storms=len(analysis.storms[_MOST_STORMS:]),
        set_aside=[(summary.name_of(each), each) for each in analysis.set_aside[:_MOST_SET_ASIDE]],
        more_set_aside=len(analysis.set_aside[_MOST_SET_ASIDE:]),
        advice=advice,
        settings=advice and snippet(advice, "toml").code,
        what_if=what_if,
        not_understood=summary.not_understood(analysis),
        unexplained=analysis.unexplained,
        policy=policy and spelled_out(policy),
        warnings=analysis.warnings,
        notes=notes,
    )
    with replacing(path, REPORT) as file:
        file.write(page.encode())


def timeline_of(frame: pl.DataFrame, bins: Bins) -> Timeline:
    index = (pl.col("at") - bins.start) // bins.step
    return Timeline(bins, frame.group_by(index, "outcome").agg(CALLS.sum()).iter_rows())


def _without_ids(verdict: _Verdict) -> _Verdict:
    """A ledger's id is a digest of the unmasked request, against which guesses could be tested."""
    job = verdict.url if _DIGEST.fullmatch(verdict.job) else verdict.job
    return replace(
        verdict, job=job, work=None if _DIGEST.fullmatch(verdict.work or "") else verdict.work
    )


def _whole(rows: pl.DataFrame) -> Timeline:
    return timeline_of(rows, Bins.covering(*rows.select(pl.min("at"), last=pl.max("at")).row(0)))


def _card(number: int, case: Case) -> str:
    first, last = case.rows["at"][0], case.rows["at"][-1]
    run = case.simulation if case.loop.retries else None
    sends = [(first + round(send.at * SECOND), send.outcome) for send in (run.sends if run else ())]
    bins = Bins.covering(first, max([last, *(at for at, _ in sends)]))
    return render(
        "report_loop.html",
        number=number,
        case=case.loop,
        period=summary.period(case.loop.first, case.loop.last),
        policy=run and run.policy,
        observed=timeline_of(case.rows, bins),
        simulated=Timeline(bins, ((bins.index(at), outcome, 1) for at, outcome in sends)),
    )


def _fitting(parts: Iterator[str], room: int) -> list[Markup]:
    kept = []
    for part in parts:
        if (room := room - len(part.encode())) < 0:
            break
        kept.append(Markup(part))
    return kept
