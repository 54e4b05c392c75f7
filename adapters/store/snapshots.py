"""Loading snapshots, and writing the rows that events project to."""

from collections.abc import Callable, Collection, Iterable
from typing import Any, TypeVar

from pydantic import TypeAdapter, ValidationError

from retryledger.adapters.store.backends.base import Session
from retryledger.adapters.store.salvage import job_from_events, run_from_events
from retryledger.domain.handler_run import HandlerRun
from retryledger.domain.job import Job
from retryledger.projections.projector import JOB_SNAPSHOT, RUN_SNAPSHOT, Changes, Row

T = TypeVar("T", Job, HandlerRun)


def sound(adapter: TypeAdapter[T], id: str, snapshot: Any) -> T | None:
    """The job or the handler run, or None if its snapshot is damaged."""
    try:
        found = adapter.validate_json(snapshot)
    except ValidationError:
        return None
    return found if found.id == id else None


def load(
    session: Session, adapter: TypeAdapter[T], table: str, ids: Collection[str]
) -> dict[str, T | None]:
    sql = f"SELECT id, snapshot FROM {table} WHERE id = ANY(?)"
    rows = session.execute(sql, list(ids)) if ids else []
    return {id: sound(adapter, id, snapshot) for id, snapshot in rows}


def jobs_of(session: Session, rows: Iterable[Row]) -> list[Job]:
    """From rows of id and snapshot. A damaged snapshot is made again from the job's events."""
    jobs = (sound(JOB_SNAPSHOT, id, data) or job_from_events(session, id) for id, data in rows)
    return [job for job in jobs if job]


def runs_of(session: Session, rows: Iterable[Row]) -> list[HandlerRun]:
    runs = (sound(RUN_SNAPSHOT, id, data) or run_from_events(session, id) for id, data in rows)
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
