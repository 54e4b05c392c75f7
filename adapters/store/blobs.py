"""Listing, checking and erasing the payloads and results that are kept beside the events."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from retryledger.adapters.payloads import Payload, load_result
from retryledger.adapters.store.backends.base import Session
from retryledger.adapters.store.event_store import as_bytes
from retryledger.adapters.store.salvage import Damage
from retryledger.adapters.store.snapshots import jobs_of, runs_of
from retryledger.domain.errors import RetryLedgerError
from retryledger.projections.snapshot import EVENTS_TO_FOLD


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
        "SELECT job_id, ref, role, at, length(data) FROM rl_blobs WHERE job_id = ANY(?) "
        "ORDER BY job_id, role, at DESC",
        list(job_ids),
    )
    return [BlobInfo(*row) for row in rows]


def refs_awaited_by_handlers(
    session: Session, job_ids: Sequence[str]
) -> dict[str, set[str | None]]:
    sql = (
        "SELECT id, snapshot FROM rl_handler_runs WHERE job_id = ANY(?) AND due_at + 0 IS NOT NULL"
    )
    awaited: defaultdict[str, set[str | None]] = defaultdict(set)
    for origin in (run.origin for run in runs_of(session, session.execute(sql, list(job_ids)))):
        awaited[origin.job_id] |= {origin.payload, origin.result}
    return dict(awaited)


def damaged_blobs(session: Session) -> Iterator[Damage]:
    """A payload is checked against its digest. A result has none, so it only has to be readable."""
    sql = "SELECT job_id, ref, role, data FROM rl_blobs"
    for job_id, ref, role, data in session.stream(sql, large=True):
        if not _is_sound(role, ref, as_bytes(data)):
            part = "payload" if role == "payload" else "result"
            yield Damage(job_id, part, f"its stored {role} is damaged")
    yield from _missing_payloads(session)


def _is_sound(role: str, ref: str, data: bytes) -> bool:
    try:
        if role == "payload":
            return Payload.load(data).ref == ref
        return bool(data.decode() if role == "ticket" else load_result(data))
    except (RetryLedgerError, ValueError, LookupError, TypeError, AttributeError):
        return False


def _missing_payloads(session: Session) -> Iterator[Damage]:
    """Erasing a payload is an event, so a job that still refers to one must have it."""
    sql = "SELECT id, snapshot FROM rl_jobs WHERE id > ? ORDER BY id LIMIT 1000"
    last = ""
    while rows := session.execute(sql, last):
        last = rows[-1][0]
        blobs = blob_list(session, [id for id, _ in rows])
        held = {(blob.job_id, blob.ref) for blob in blobs}
        # A job on its first try has only ever had one, so it need not be folded if it has any.
        with_any = {blob.job_id for blob in blobs if blob.role == "payload"}
        doubtful = [row for row in rows if not (row[0] in with_any and row[1] in EVENTS_TO_FOLD)]
        for job in jobs_of(session, doubtful):
            if job.payload and not job.guarded and (job.id, job.payload) not in held:
                yield Damage(job.id, "payload", "its stored payload is missing")
