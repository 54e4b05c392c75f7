"""Storing requests for jobs, in the ledger's own transactions."""

import time
from collections.abc import Iterable, Iterator, Sequence
from functools import partial

from retryledger.adapters.config.settings import Config
from retryledger.adapters.store.store import Store
from retryledger.adapters.store.unit_of_work import Transaction
from retryledger.domain.errors import InvalidInput
from retryledger.services.enqueueing import inbox
from retryledger.services.enqueueing.intake import Intake
from retryledger.services.enqueueing.intake import Receipt as Receipt
from retryledger.services.enqueueing.job_requests import Checked as Checked
from retryledger.services.enqueueing.job_requests import Request as Request
from retryledger.services.enqueueing.job_requests import check as check

# Ids are random, so a commit writes a page of each index for nearly every job, unless it has more
# jobs than the index has pages. Commits therefore grow with the load, until other writers on
# SQLite wait about a second for each.
_FIRST_COMMIT, _LARGEST_COMMIT, _GROWTH = 5000, 16_000, 1.06
_MOST_BYTES = 32 * 2**20


def check_all(requests: Iterable[Request | str], config: Config) -> list[Checked]:
    """Every request is checked before any is stored."""
    if isinstance(requests, str):
        raise InvalidInput("enqueue_many takes a list; for one URL use enqueue")
    return [check(request, config) for request in requests]


def enqueue_all(store: Store, config: Config, requests: Iterable[Request]) -> list[Receipt]:
    return list(enqueue_checked(store, config, check_all(requests, config)))


def enqueue_checked(
    store: Store, config: Config, requests: Iterable[Checked], timeout: float | None = None
) -> Iterator[Receipt]:
    """Store the requests in few commits, holding only one commit's worth at a time."""
    started = time.monotonic()
    for batch in _batches(requests):
        left = None if timeout is None else max(0.0, started + timeout - time.monotonic())
        yield from store.write(partial(enqueue, config=config, batch=batch), timeout=left)


def enqueue(transaction: Transaction, config: Config, batch: Sequence[Checked]) -> list[Receipt]:
    # An earlier request that still sat in the inbox would otherwise overwrite a later one.
    apply_earlier = inbox.ahead_of(transaction, config, batch)
    intake = Intake(transaction, config, batch)
    if apply_earlier():
        intake = Intake(transaction, config, batch)
    return list(map(intake.take, batch))


def _batches(requests: Iterable[Checked]) -> Iterator[list[Checked]]:
    batch, size, most = [], 0, float(_FIRST_COMMIT)
    for asked in requests:
        batch.append(asked)
        size += len(asked.payload.body or b"")
        if len(batch) >= most or size >= _MOST_BYTES:
            yield batch
            batch, size, most = [], 0, min(_LARGEST_COMMIT, most * _GROWTH)
    if batch:
        yield batch
