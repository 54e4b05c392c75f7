"""Storing a log's submissions as observations, which no worker will ever send."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from operator import attrgetter

from retryledger.adapters.store.store import Store
from retryledger.adapters.store.unit_of_work import Transaction
from retryledger.domain.events import Observed, Sighting
from retryledger.domain.text import printable
from retryledger.domain.time import from_micros
from retryledger.domain.urls import digest
from retryledger.projections.submission import Submission
from retryledger.services.log_retraction import LogFile, retract

# Each commit rewrites much of the index by time, but holds up workers while it lasts.
_ROWS_PER_COMMIT = 50_000
_ROWS_PER_EVENT = 200
_DETAILS = [name for name in Sighting.model_fields if name != "at"]
_DETAILS_OF = attrgetter(*_DETAILS)


@dataclass(frozen=True)
class Imported:
    added: int
    already_stored: int
    replaced: int = 0
    """Submissions of an earlier import that were taken back."""


def import_submissions(
    db: str,
    rows: Iterable[Submission],
    *,
    label: str = "",
    files: Sequence[LogFile] = (),
    replace: bool = False,
) -> Imported:
    """Add the rows that the store lacks. They come grouped by job, each job in time order.

    Rows are matched by content, as a multiset: identical lines all count, but the same file
    twice adds nothing. That also makes an interrupted import safe to run again. `files` are those
    that the rows came from, and `replace` first takes back what they were imported as before.
    """
    added = total = 0
    label = printable(label)
    fingerprints = {file.name: file.fingerprint for file in files if file.fingerprint}
    with closing(Store(db)) as store:
        replaced = retract(store, files, label) if replace else 0
        for batch in _batches(rows):
            added += store.write(partial(_add, batch=batch, label=label, fingerprints=fingerprints))
            total += len(batch)
    return Imported(added, total - added, replaced)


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


def _add(
    transaction: Transaction,
    batch: Sequence[Submission],
    label: str,
    fingerprints: Mapping[str, str],
) -> int:
    jobs: dict[str, list[Submission]] = {}
    for (kind, job), group in groupby(batch, lambda row: (row.kind, row.job)):
        jobs.setdefault(digest("observed", label, kind, job), []).extend(group)
    sql = "SELECT id, max(version) FROM rl_observed WHERE id = ANY(?) GROUP BY id"
    versions: dict[str, int] = dict(transaction.session.execute(sql, list(jobs)))
    added = 0
    for id, rows in jobs.items():
        new = _unseen(transaction, id, rows) if id in versions else rows
        added += len(new)
        for version, start in enumerate(range(0, len(new), _ROWS_PER_EVENT), versions.get(id, 0)):
            part = new[start : start + _ROWS_PER_EVENT]
            sources = {row.source for row in part}
            event = {
                "version": version + 1,
                "at": transaction.now,
                "kind": part[0].kind,
                "job": part[0].job,
                "label": label,
                # Counting the rows instead would reuse the numbers of those taken back.
                "first": version * _ROWS_PER_EVENT,
                "sightings": [_sighting(row) for row in part],
                "files": [pair for pair in fingerprints.items() if pair[0] in sources],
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
    known: dict[str, object] = {"at": from_micros(row.at)}
    for name, value in zip(_DETAILS, _DETAILS_OF(row), strict=True):
        if value is not None:
            known[name] = value
    return known
