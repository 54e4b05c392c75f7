"""Storing a log's submissions as observations, which no worker will ever send."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from itertools import groupby

from retryledger.adapters.store.store import Store
from retryledger.adapters.store.unit_of_work import Transaction
from retryledger.domain.events import Observed
from retryledger.domain.text import printable
from retryledger.domain.time import from_micros
from retryledger.domain.urls import digest
from retryledger.projections.submission import Submission

# Each commit rewrites much of the index by time, but holds up workers while it lasts.
_ROWS_PER_COMMIT = 50_000
_ROWS_PER_EVENT = 200


@dataclass(frozen=True)
class Imported:
    added: int
    already_stored: int


def import_submissions(db: str, rows: Iterable[Submission], *, label: str = "") -> Imported:
    """Add the rows that the store lacks. They come grouped by job, each job in time order.

    Rows are matched by content, as a multiset: identical lines all count, but the same file
    twice adds nothing. That also makes an interrupted import safe to run again.
    """
    added = total = 0
    with closing(Store(db)) as store:
        for batch in _batches(rows):
            added += store.write(partial(_add, batch=batch, label=printable(label)))
            total += len(batch)
    return Imported(added, total - added)


def _batches(rows: Iterable[Submission]) -> Iterator[list[Submission]]:
    batch: list[Submission] = []
    for row in rows:
        # Identical rows must meet the store together, or the later ones would look like repeats.
        if len(batch) >= _ROWS_PER_COMMIT and row[:2] != batch[-1][:2]:
            yield batch
            batch = []
        batch.append(row)
    if batch:
        yield batch


def _add(transaction: Transaction, batch: Sequence[Submission], label: str) -> int:
    jobs: dict[str, list[Submission]] = {}
    for (kind, job), group in groupby(batch, lambda row: (row.kind, row.job)):
        jobs.setdefault(digest("observed", label, kind, job), []).extend(group)
    sql = "SELECT id, max(version), sum(sightings) FROM rl_observed WHERE id IN (?*) GROUP BY id"
    known = {id: (v, int(n)) for id, v, n in transaction.session.execute(sql, list(jobs))}
    added = 0
    for id, rows in jobs.items():
        version, first = known.get(id, (0, 0))
        new = _unseen(transaction, id, rows) if id in known else rows
        added += len(new)
        for start in range(0, len(new), _ROWS_PER_EVENT):
            version += 1
            event = {
                "version": version,
                "at": transaction.now,
                "kind": new[0].kind,
                "job": new[0].job,
                "label": label,
                "first": first + start,
                "sightings": [_sighting(row) for row in new[start : start + _ROWS_PER_EVENT]],
            }
            transaction.observe(id, Observed.model_validate(event))
    return added


def _unseen(transaction: Transaction, id: str, rows: Sequence[Submission]) -> list[Submission]:
    stored = Counter(
        transaction.session.execute(
            "SELECT at, method, outcome, status, client FROM rl_submissions "
            "WHERE job_id = ? AND at BETWEEN ? AND ?",
            *(id, rows[0].at, rows[-1].at),
        )
    )

    def take(row: Submission, outcome: str, status: int | None) -> bool:
        mark = (row.at, row.method, outcome, status, row.client)
        stored[mark] -= 1
        return stored[mark] >= 0

    new = [row for row in rows if not take(row, row.outcome, row.status)]
    # A request that was still out when its log was last imported is the same request.
    return [row for row in new if not (take(row, "unknown", None) or take(row, "pending", None))]


def _sighting(row: Submission) -> dict[str, object]:
    return {
        "at": from_micros(row.at),
        "url": row.url,
        "outcome": row.outcome,
        "method": row.method,
        "status": row.status,
        "client": row.client,
        "duration": row.duration,
        "retry_after": row.retry_after,
        "payload": row.payload,
        "source": row.source,
        "line": row.line,
    }
