"""Deleting the rows of imported submissions that were taken back."""

from retryledger.adapters.store.backends.base import Session
from retryledger.projections.projector import Changes
from retryledger.projections.read_models import COUNTERS, url_key


def delete_retracted(session: Session, changes: Changes, prefix: str) -> None:
    """Call it after the upserts, which have already lowered the counts."""
    for job_id, rows in changes.retracted.items():
        times, numbers = zip(*rows, strict=True)
        session.execute(
            f"DELETE FROM {prefix}submissions "
            "WHERE job_id = ? AND at BETWEEN ? AND ? AND CAST(seq AS TEXT) = ANY(?)",
            *(job_id, min(times), max(times), list(map(str, numbers))),
        )
    if fewer := [url_key(url) for url, (sent, _) in changes.urls.items() if sent < 0]:
        emptied = f"FROM {prefix}url_counts WHERE submissions = 0 AND url_key = ANY(?)"
        gone = session.value(f"SELECT count(*) {emptied}", fewer)
        session.execute(f"DELETE {emptied}", fewer)
        session.upsert_all([(COUNTERS, [("urls", "", "", -gone)])], prefix)
