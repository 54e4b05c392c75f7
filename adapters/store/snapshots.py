"""Loading snapshots, and writing the rows that events project to."""

from collections.abc import Callable, Collection, Iterable
from typing import Any, TypeVar

from pydantic import TypeAdapter, ValidationError

from retryledger.adapters.store.backends.base import PREFIX, Session, on_conflict
from retryledger.adapters.store.retractions import delete_retracted
from retryledger.adapters.store.salvage import job_from_events, run_from_events
from retryledger.domain.handler_run import HandlerRun
from retryledger.domain.job import Job
from retryledger.projections.projector import JOB_SNAPSHOT, RUN_SNAPSHOT, Changes, Row
from retryledger.projections.read_models import COUNTERS, url_key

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


def write_changes(
    session: Session,
    changes: Changes,
    prefix: str = PREFIX,
    *,
    also: Callable[[], None] = lambda: None,
) -> None:
    """`also` makes other writes, which then share a round trip with these."""
    with session.unawaited():
        _count_new_urls(session, changes, prefix)
        # The rows that are quickest to make go first, to keep the database busy meanwhile.
        session.upsert_all(changes.other_rows(), prefix)
        also()
        session.upsert_all(changes.job_rows(), prefix)
        _refresh_lanes(session, changes.lanes, prefix)
    if changes.retracted:
        delete_retracted(session, changes, prefix)


def _count_new_urls(session: Session, changes: Changes, prefix: str) -> None:
    """They are kept as a running total, since counting the rows would make every audit scan."""
    if urls := [url_key(url) for url, (sent, _) in changes.urls.items() if sent > 0]:
        session.execute(
            f"INSERT INTO {prefix}counters AS t SELECT 'urls', '', '', ? - count(*) "
            f"FROM {prefix}url_counts WHERE url_key = ANY(?) {on_conflict(COUNTERS)}",
            len(urls),
            urls,
        )


def _refresh_lanes(session: Session, lanes: Collection[tuple[str, str]], prefix: str) -> None:
    for kind in {kind for kind, _ in lanes}:
        session.execute(
            f"UPDATE {prefix}lanes AS l SET send_at = ("
            f"  SELECT min(send_at) FROM {prefix}jobs j"
            "   WHERE j.kind = l.kind AND j.host = l.host AND j.send_at IS NOT NULL"
            ") WHERE kind = ? AND host = ANY(?)",
            kind,
            [host for of_kind, host in lanes if of_kind == kind],
        )
