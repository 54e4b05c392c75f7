"""The loops and storms of a time range or of one job, by the analysis that `audit --loops` uses."""

from dataclasses import dataclass, replace
from datetime import datetime

import polars as pl

from retryledger.adapters.html.timeline import Bins, Timeline
from retryledger.adapters.store.backends.base import Session
from retryledger.adapters.store.queries import dashboard
from retryledger.adapters.store.queries.jobs import ALL, Where
from retryledger.adapters.store.queries.scopes import ROUTE, has_more_than, submissions_in
from retryledger.adapters.store.queries.submissions import slowings, to_judge
from retryledger.adapters.store.unit_of_work import Transaction
from retryledger.domain.time import from_micros
from retryledger.projections.audit.questions import HOUR, Scope
from retryledger.projections.loops.analysis import analyse
from retryledger.projections.loops.frames import frame_of
from retryledger.projections.loops.thresholds import Thresholds
from retryledger.projections.loops.verdicts import Loop, SetAside, Storm
from retryledger.projections.submission import Submission
from retryledger.services.logs.html_report import timeline_of
from retryledger.web.time_range import TimeRange

_THRESHOLDS = Thresholds()
_MOST_ROWS, _MOST_ROWS_OF_A_JOB = 200_000, 20_000


@dataclass(frozen=True)
class Diagnosis:
    """Each list has the most submitted first. It keeps no rows, since it may be kept for long."""

    read_at: datetime
    until: datetime
    loops: list[tuple[Loop, Timeline]]
    storms: list[tuple[Storm, Timeline]]
    set_aside: list[SetAside]
    warnings: tuple[str, ...] = ()
    sampled: bool = False
    """There was too much to read, so the jobs that cannot be in a loop or storm were left out."""
    partial: int = 0
    """Jobs that can be, and that were read only in part or not at all."""


def of_range(transaction: Transaction, span: TimeRange) -> Diagnosis:
    session, (since, until) = transaction.session, span.bounds(transaction)
    where = submissions_in(session, Scope(since, until))
    if not has_more_than(session, where, _MOST_ROWS):
        return _diagnosis(transaction, frame_of(to_judge(session, where)), until)
    frame, partial = _suspects(session, where)
    return replace(_diagnosis(transaction, frame, until), sampled=True, partial=partial)


def of_job(transaction: Transaction, id: str) -> Diagnosis | None:
    """None if the job never repeated enough to be judged."""
    session, own = transaction.session, Where(("job_id = ?", id))
    if not dashboard.repeating(session, own, "job_id", 2, _THRESHOLDS.daily_successes):
        return None
    rows = list(to_judge(session, own, _MOST_ROWS_OF_A_JOB))
    # The traffic around a job can excuse it, or show it to be part of a storm.
    around = submissions_in(session, Scope(rows[0].at - HOUR, rows[-1].at + HOUR))
    alone = has_more_than(session, around, 2 * _MOST_ROWS_OF_A_JOB)
    frame = frame_of(rows if alone else to_judge(session, around))
    found = _diagnosis(transaction, frame, rows[-1].at + 1, id)
    return replace(found, sampled=alone, partial=int(len(rows) == _MOST_ROWS_OF_A_JOB))


def _suspects(session: Session, period: Where) -> tuple[pl.DataFrame, int]:
    """The jobs that repeated, and then the routes that failed often under ever new ids."""
    rows: list[Submission] = []
    read: list[str] = []
    unread, room = 0, _MOST_ROWS
    for column, failures, repeats in (
        ("job_id", 2, _THRESHOLDS.daily_successes),
        (ROUTE, _THRESHOLDS.failures, ALL),
    ):
        rest = Where(period.condition, ("job_id <> ALL(?)", read or None))
        found, whole = dashboard.repeating(session, rest, column, failures, repeats), []
        for name, size in found:
            if room <= 0:
                break
            room -= min(size, _MOST_ROWS_OF_A_JOB)
            if size <= _MOST_ROWS_OF_A_JOB:
                whole.append(name)
            else:
                own = Where(rest.condition, (f"{column} = ?", name))
                rows += to_judge(session, own, _MOST_ROWS_OF_A_JOB)
        rows += to_judge(session, Where(rest.condition, (f"{column} = ANY(?)", whole)))
        unread, read = unread + len(found) - len(whole), [name for name, _ in found]
    return frame_of(rows), unread


def _diagnosis(
    transaction: Transaction, frame: pl.DataFrame, until: int, job: str | None = None
) -> Diagnosis:
    slowed = slowings(transaction.session, frame.select(pl.min("at")).item() or until, until)
    found = analyse(frame, None, _THRESHOLDS, slowings=slowed)
    # A loop over new ids, or one in a log's messages, is named for its URL and not for a job.
    names = {job, *frame.filter(pl.col("job") == job)["url"].unique()} if job else None
    return Diagnosis(
        read_at=transaction.now,
        until=from_micros(until - 1),
        loops=[(c.loop, _drawn(c.rows)) for c in found.cases if not names or c.loop.job in names],
        storms=[
            (case.storm, _drawn(case.rows))
            for case in found.storm_cases
            if job is None or job in case.rows["job"]
        ],
        set_aside=[entry for entry in found.set_aside if job in (None, entry.job)],
        warnings=found.warnings,
    )


def _drawn(rows: pl.DataFrame) -> Timeline:
    first, last = rows.select(first=pl.min("at"), last=pl.max("at")).row(0)
    each_shows = pl.col("calls").clip(1)  # a message counts as no call
    return timeline_of(rows.with_columns(each_shows), Bins.covering(first, last))
