"""Erasing payloads and results. Events stay, so every audit keeps its counts."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import partial
from itertools import groupby

from retryledger.adapters.store import blobs
from retryledger.adapters.store.store import Store
from retryledger.adapters.store.unit_of_work import Transaction
from retryledger.domain.commands import control
from retryledger.domain.errors import InvalidInput
from retryledger.domain.job import Job
from retryledger.domain.time import after, to_micros

_JOBS_PER_COMMIT = 500


@dataclass(frozen=True)
class Erased:
    payloads: int = 0
    results: int = 0
    bytes: int = 0
    jobs: int = 0
    """How many jobs lost something."""

    def __add__(self, other: "Erased") -> "Erased":
        return Erased(
            *(a + b for a, b in zip(vars(self).values(), vars(other).values(), strict=True))
        )


@dataclass(frozen=True)
class Rule:
    """What to remove. With both limits, a payload or result must be past both."""

    older_than: float | None = None
    keep: int | None = None
    finished: bool = False

    def __post_init__(self) -> None:
        if self.older_than is None and self.keep is None:
            raise InvalidInput("say what is old: give an age, a number to keep, or both")
        if self.keep is not None and self.keep < 0:
            raise InvalidInput("the number to keep cannot be negative")
        if self.finished and self.older_than is None:
            raise InvalidInput("letting go of finished jobs needs an age")


def prune(store: Store, rule: Rule, *, dry_run: bool) -> Erased:
    """Each page is judged and erased in one transaction, so nothing can start using it between."""

    def page(transaction: Transaction, after_id: str) -> tuple[list[str], Erased]:
        ids = blobs.jobs_with_blobs(transaction.session, after_id, _JOBS_PER_COMMIT)
        return ids, prune_jobs(transaction, ids, rule, dry_run=dry_run)

    total, last = Erased(), ""
    while True:
        ids, erased = (store.read if dry_run else store.write)(partial(page, after_id=last))
        if not ids:
            return total
        total, last = total + erased, ids[-1]


def prune_jobs(
    transaction: Transaction, ids: Sequence[str], rule: Rule, *, dry_run: bool = False
) -> Erased:
    session, total = transaction.session, Erased()
    cutoff = None if rule.older_than is None else after(transaction.now, -rule.older_than)
    jobs = transaction.jobs(ids)
    awaited = blobs.refs_awaited_by_handlers(session, ids)
    for id, of_job in groupby(blobs.blob_list(session, ids), lambda blob: blob.job_id):
        job = jobs.get(id)
        if job is None:
            continue  # the projections are damaged, and what cannot be judged is kept
        released = rule.finished and id not in awaited and _is_unused(job, cutoff)
        used = set() if released else _in_use(job) | awaited.get(id, set())
        doomed = [
            blob
            for _, newest_first in groupby(of_job, lambda blob: blob.role)
            for blob in list(newest_first)[0 if released else rule.keep :]
            if blob.ref not in used and (cutoff is None or blob.at <= to_micros(cutoff))
        ]
        total += _tally(doomed)
        if doomed and not dry_run:
            blobs.delete_blobs(session, id, [blob.ref for blob in doomed])
            if released:
                transaction.append(control.forget(job, transaction.now))
    return total


def forget(transaction: Transaction, job: Job) -> Erased:
    found = blobs.blob_list(transaction.session, [job.id])
    blobs.delete_blobs(transaction.session, job.id, [blob.ref for blob in found])
    transaction.append(control.forget(job, transaction.now))
    return _tally(found)


def _in_use(job: Job) -> set[str | None]:
    claimed = {job.claim.payload, job.claim.ticket} if job.claim else set()
    return {job.payload, job.result, *claimed}


def _is_unused(job: Job, cutoff: datetime | None) -> bool:
    """Any event, a hit included, moves `updated_at`."""
    return job.at_rest and cutoff is not None and job.updated_at <= cutoff


def _tally(found: Sequence[blobs.BlobInfo]) -> Erased:
    payloads = sum(blob.role == "payload" for blob in found)
    size = sum(blob.size for blob in found)
    return Erased(payloads, len(found) - payloads, size, int(bool(found)))
