"""Loading snapshots, and writing the rows that events project to."""

from collections.abc import Callable, Iterable

from retryledger.adapters.store.backends.base import Session
from retryledger.adapters.store.salvage import job_from_events, run_from_events
from retryledger.domain.handler_run import HandlerRun
from retryledger.domain.job import Job
from retryledger.projections.projector import Changes
from retryledger.projections.snapshot import load_job, load_run
from retryledger.projections.tables import Row


def jobs_of(session: Session, rows: Iterable[Row]) -> list[Job]:
    """From rows of id and snapshot. A damaged snapshot is made again from the job's events."""
    jobs = (load_job(id, data) or job_from_events(session, id) for id, data in rows)
    return [job for job in jobs if job]


def runs_of(session: Session, rows: Iterable[Row]) -> list[HandlerRun]:
    runs = (load_run(id, data) or run_from_events(session, id) for id, data in rows)
    return [run for run in runs if run]


def write_changes(session: Session, changes: Changes) -> None:
    """Only for a writer that has the ledger to itself."""
    write_own(session, changes)()


def write_own(session: Session, changes: Changes) -> Callable[[], None]:
    """Write the rows that belong to one stream each. Call the result for those that are shared."""
    rows = list(changes.rows())
    session.upsert_all(write for write in rows if write[0].stream_column)

    def write_shared() -> None:
        session.upsert_all(write for write in rows if not write[0].stream_column)
        for sql, params in changes.statements():
            session.later(sql.replace("{position}", session.POSITION), *params)

    return write_shared
