"""One day's submissions and loops: the only reading whose cost grows with the traffic."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from dataclasses import dataclass
from datetime import datetime
from time import monotonic

import polars as pl

from retryledger.adapters.html.timeline import DAY, Bins, Timeline
from retryledger.adapters.store.backends.base import Session
from retryledger.adapters.store.queries import dashboard, jobs
from retryledger.adapters.store.unit_of_work import Transaction
from retryledger.domain.time import from_micros, to_micros
from retryledger.projections.loops.detection import Thresholds, find_loops
from retryledger.projections.loops.diagnosis import Finding, diagnose
from retryledger.projections.loops.frames import frame_of
from retryledger.projections.submission import Submission

_THRESHOLDS = Thresholds()
_MOST_ROWS, _MOST_ROWS_OF_A_JOB = 200_000, 20_000
_WAIT = 1.0
_REST = 10  # times as long as a slow reading took, so that onlookers cannot keep the store busy


@dataclass(frozen=True)
class LiveLoop:
    latest: Submission
    last: datetime
    rows: pl.DataFrame
    findings: tuple[Finding, ...]


@dataclass(frozen=True)
class Day:
    until: datetime
    activity: Timeline
    loops: list[LiveLoop]
    """Most submitted first."""
    partial: int
    """Jobs that might loop, and that were read only in part or not at all."""


def today(transaction: Transaction) -> Day:
    return _day(transaction.session, to_micros(transaction.now))


def last_active_day(transaction: Transaction) -> Day:
    latest = dashboard.latest_submission(transaction.session, jobs.Where())
    return today(transaction) if latest is None else _day(transaction.session, latest)


def day_until(session: Session, end: int, job_id: str | None = None) -> Timeline:
    bins = Bins.covering(end - DAY + 1, end)
    return Timeline(bins, dashboard.activity(session, _within(end, job_id), bins.start, bins.step))


def _within(end: int, job_id: str | None = None) -> jobs.Where:
    return jobs.between(end - DAY + 1, end + 1, ("job_id = ?", job_id))


def _day(session: Session, end: int) -> Day:
    suspects = dashboard.suspects(
        session,
        _within(end),
        failures=min(_THRESHOLDS.failures, _THRESHOLDS.daily_failures + 1),
        writes=_THRESHOLDS.daily_successes + 1,
    )
    rows: list[Submission] = []
    whole = 0
    for id in suspects:
        if len(rows) >= _MOST_ROWS:
            break
        found = dashboard.latest_submissions(session, _within(end, id), _MOST_ROWS_OF_A_JOB)
        whole += len(found) < _MOST_ROWS_OF_A_JOB
        rows += found
    loops = [
        LiveLoop(
            loop.rows[-1], from_micros(loop.rows[-1].at), loop.frame, diagnose(loop, _THRESHOLDS)
        )
        for loop in (find_loops(frame_of(rows), _THRESHOLDS) if rows else ())
    ]
    loops.sort(key=lambda loop: (-loop.rows.height, loop.latest.job, loop.latest.client or ""))
    return Day(from_micros(end), day_until(session, end), loops, len(suspects) - whole)


class Watch:
    """Keeps pages quick however long a day takes to read.

    A quick reading is made afresh for each page. A slow one goes on in the background, shared by
    all who ask, and pages show the one before it meanwhile.
    """

    def __init__(self, read: Callable[[], Day], patience: float = _WAIT) -> None:
        self._read = read
        self._patience = patience
        self._lock = threading.Lock()
        self._reading: Future[Day] | None = None
        self._last: Day | None = None
        self._took = self._ended = 0.0

    def look(self) -> tuple[Day | None, bool]:
        """The latest reading, if there has been one, and whether a newer is on its way."""
        with self._lock:
            slow = self._last is not None and self._took > self._patience
            if self._reading is None:
                if slow and monotonic() - self._ended < self._took * _REST:
                    return self._last, False
                self._reading = Future()
                threading.Thread(
                    target=self._run, args=[self._reading], name="retryledger-watch", daemon=True
                ).start()
            reading = self._reading
        if wait([reading], 0 if slow else self._patience).done:
            return reading.result(), False
        return self._last, True

    def _run(self, reading: Future[Day]) -> None:
        started = monotonic()
        try:
            day = self._read()
        except Exception as error:
            with self._lock:
                # With nothing to fall back on, the next page waits and so meets the error.
                self._reading = self._last = None
            reading.set_exception(error)
            return
        with self._lock:
            self._ended = monotonic()
            self._reading, self._last, self._took = None, day, self._ended - started
        reading.set_result(day)
