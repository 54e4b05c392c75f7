"""Erasing payloads and results, while their jobs and events stay."""

from collections.abc import Sequence
from dataclasses import astuple, dataclass
from datetime import datetime
from functools import partial
from itertools import groupby
from typing import Self

from retryledger.adapters.store import blobs, erasing
from retryledger.adapters.store.store import Store
from retryledger.adapters.store.unit_of_work import Transaction
from retryledger.domain.commands import control
from retryledger.domain.errors import InvalidInput
from retryledger.domain.job import Job
from retryledger.domain.time import after, to_micros
from retryledger.services import lookup
from retryledger.services.context import Context
from retryledger.services.enqueueing import inbox
from retryledger.services.lookup import Targets

_JOBS_PER_COMMIT = 500


@dataclass(frozen=True)
class Summable:
    """Counts that add up, field by field."""

    def __add__(self, other: Self) -> Self:
        return type(self)(*map(sum, zip(astuple(self), astuple(other), strict=True)))


@dataclass(frozen=True)
class Erased(Summable):
    payloads: int = 0
    results: int = 0
    bytes: int = 0
    jobs: int = 0
    """How many jobs lost something."""


@dataclass(frozen=True)
class Removal:
    """What to remove. With both limits, a payload or result must be past both."""

    older_than: float | None = None
    keep: int | None = None
    finished: bool = False

    def __post_init__(self) -> None:
        if self.older_than is None and self.keep is None:
            raise InvalidInput("say what is old: give an age, a number to keep, or both")
        if self.keep is not None and (type(self.keep) is not int or self.keep < 0):
            raise InvalidInput("the number to keep must be a whole number, and cannot be negative")
        if self.finished and self.older_than is None:
            raise InvalidInput("letting go of finished jobs needs an age")


def prune(store: Store, rule: Removal, *, dry_run: bool) -> Erased:
    """Each page is judged and erased in one transaction, so nothing can start using it between."""

    def page(transaction: Transaction, after_id: str) -> tuple[list[str], Erased]:
        ids = blobs.jobs_with_blobs(transaction.session, after_id, _JOBS_PER_COMMIT)
        return ids, prune_jobs(transaction, ids, rule, dry_run=dry_run)

    total, last = Erased(), ""
    while True:
        work = partial(page, after_id=last)
        ids, erased = store.read(work) if dry_run else store.write(work)
        if not ids:
            break
        total, last = total + erased, ids[-1]
    if not dry_run:
        erasing.leave_no_copies(store)
    return total


def prune_jobs(
    transaction: Transaction, ids: Sequence[str], rule: Removal, *, dry_run: bool = False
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
        if doomed:
            total += _tally(doomed) if dry_run else _erase(transaction, job, doomed, released)
    return total


def forget(context: Context, targets: Targets) -> Erased:
    """Each target has to name one job."""

    def erase(transaction: Transaction) -> Erased:
        total = Erased()
        for select in selections:
            job = lookup.one(transaction, context.config, select)
            total += _erase(transaction, job, blobs.blob_list(transaction.session, [job.id]), True)
        return total

    selections = lookup.to_change(targets)
    inbox.catch_up(context.store, context.config, about=selections)
    erased = context.store.write(erase)
    erasing.leave_no_copies(context.store)
    return erased


def _erase(
    transaction: Transaction, job: Job, doomed: Sequence[blobs.BlobInfo], everything: bool
) -> Erased:
    erasing.delete_blobs(transaction.session, job.id, [blob.ref for blob in doomed])
    if everything:
        transaction.append(control.forget(job, transaction.now))
    return _tally(doomed)


def _in_use(job: Job) -> set[str | None]:
    claims = filter(None, (job.claim, job.lapsed))
    claimed = (ref for claim in claims for ref in (claim.payload, claim.ticket))
    return {job.payload, job.result, *claimed}


def _is_unused(job: Job, cutoff: datetime | None) -> bool:
    """Any event, a hit included, moves `updated_at`."""
    return job.at_rest and cutoff is not None and job.updated_at <= cutoff


def _tally(found: Sequence[blobs.BlobInfo]) -> Erased:
    payloads = sum(blob.role == "payload" for blob in found)
    size = sum(blob.size for blob in found)
    return Erased(payloads, len(found) - payloads, size, int(bool(found)))
