"""Listing and erasing the payloads and results that are kept beside the events."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from retryledger.adapters.store.backends.base import Session
from retryledger.projections.projector import RUN_SNAPSHOT


class BlobInfo(NamedTuple):
    job_id: str
    ref: str
    role: str
    at: int
    size: int


def jobs_with_blobs(session: Session, after_id: str, limit: int) -> list[str]:
    sql = "SELECT DISTINCT job_id FROM rl_blobs WHERE job_id > ? ORDER BY job_id LIMIT ?"
    return [id for (id,) in session.execute(sql, after_id, limit)]


def blob_list(session: Session, job_ids: Sequence[str]) -> list[BlobInfo]:
    """By job and role, newest first."""
    rows = session.execute(
        "SELECT job_id, ref, role, at, length(data) FROM rl_blobs WHERE job_id IN (?*) "
        "ORDER BY job_id, role, at DESC",
        list(job_ids),
    )
    return [BlobInfo(*row) for row in rows]


def delete_blobs(session: Session, job_id: str, refs: list[str]) -> None:
    session.execute("DELETE FROM rl_blobs WHERE job_id = ? AND ref IN (?*)", job_id, refs)


def refs_awaited_by_handlers(
    session: Session, job_ids: Sequence[str]
) -> dict[str, set[str | None]]:
    sql = "SELECT snapshot FROM rl_handler_runs WHERE job_id IN (?*) AND due_at + 0 IS NOT NULL"
    awaited: defaultdict[str, set[str | None]] = defaultdict(set)
    for (snapshot,) in session.execute(sql, list(job_ids)):
        origin = RUN_SNAPSHOT.validate_json(snapshot).origin
        awaited[origin.job_id] |= {origin.payload, origin.result}
    return dict(awaited)
