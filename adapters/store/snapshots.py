"""Loading snapshots, and writing the rows that events project to."""

from collections.abc import Collection

from pydantic import ValidationError

from retryledger.adapters.store.backends.base import PREFIX, Session
from retryledger.adapters.store.retractions import delete_retracted
from retryledger.domain.errors import StoreError
from retryledger.domain.handler_run import HandlerRun
from retryledger.domain.job import Job
from retryledger.projections.projector import JOB_SNAPSHOT, RUN_SNAPSHOT, Changes
from retryledger.projections.read_models import url_key


def job_of(snapshot: str) -> Job:
    try:
        return JOB_SNAPSHOT.validate_json(snapshot)
    except ValidationError:
        raise StoreError("a job's snapshot is damaged; run `retryledger rebuild`") from None


def load_jobs(session: Session, ids: Collection[str], prefix: str = PREFIX) -> dict[str, Job]:
    sql = f"SELECT id, snapshot FROM {prefix}jobs WHERE id IN (?*)"
    return {id: job_of(data) for id, data in session.execute(sql, list(ids))} if ids else {}


def load_runs(
    session: Session, ids: Collection[str], prefix: str = PREFIX
) -> dict[str, HandlerRun]:
    sql = f"SELECT id, snapshot FROM {prefix}handler_runs WHERE id IN (?*)"
    rows = session.execute(sql, list(ids)) if ids else []
    return {id: RUN_SNAPSHOT.validate_json(data) for id, data in rows}


def write_changes(session: Session, changes: Changes, prefix: str = PREFIX) -> None:
    # Kept as a running total, since counting the rows would make every audit scan them.
    if urls := [url_key(url) for url, (sent, _) in changes.urls.items() if sent > 0]:
        sql = f"SELECT count(*) FROM {prefix}url_counts WHERE url_key IN (?*)"
        changes.counters["urls", "", ""] += len(urls) - session.value(sql, urls)
    session.upsert_all(changes.rows(), prefix)
    if changes.retracted:
        delete_retracted(session, changes, prefix)
    _refresh_lanes(session, changes.lanes, prefix)


def _refresh_lanes(session: Session, lanes: Collection[tuple[str, str]], prefix: str) -> None:
    for kind in {kind for kind, _ in lanes}:
        session.execute(
            f"UPDATE {prefix}lanes AS l SET send_at = ("
            f"  SELECT min(send_at) FROM {prefix}jobs j"
            "   WHERE j.kind = l.kind AND j.host = l.host AND j.send_at IS NOT NULL"
            ") WHERE kind = ? AND host IN (?*)",
            kind,
            [host for of_kind, host in lanes if of_kind == kind],
        )
