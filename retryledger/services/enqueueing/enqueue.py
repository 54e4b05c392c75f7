"""Storing requests for jobs."""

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

# For one commit. Ids are random, so a commit writes a page of each index for nearly every job,
# until it has more jobs than the index has pages. Other writers on SQLite wait half a second.
_MOST_REQUESTS = 5000
_MOST_BYTES = 32 * 2**20


def check_all(requests: Iterable[Request | str], config: Config) -> list[Checked]:
    """Every request is checked before any is stored."""
    if isinstance(requests, str):
        raise InvalidInput("enqueue_many takes a list; for one URL use enqueue")
    return [check(Request(item) if isinstance(item, str) else item, config) for item in requests]


def enqueue_all(store: Store, config: Config, requests: Iterable[Request]) -> list[Receipt]:
    return list(enqueue_checked(store, config, check_all(requests, config)))


def enqueue_checked(
    store: Store, config: Config, checked: Iterable[Checked], timeout: float | None = None
) -> Iterator[Receipt]:
    """Store the requests in few commits, holding only one commit's worth at a time."""
    started = time.monotonic()
    for batch in _batches(checked):
        left = None if timeout is None else max(0.0, started + timeout - time.monotonic())
        yield from store.write(partial(enqueue, config=config, batch=batch), timeout=left)


def _batches(checked: Iterable[Checked]) -> Iterator[list[Checked]]:
    batch, size = [], 0
    for one in checked:
        batch.append(one)
        size += len(one.payload.body or b"")
        if len(batch) == _MOST_REQUESTS or size >= _MOST_BYTES:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def enqueue(transaction: Transaction, config: Config, batch: Sequence[Checked]) -> list[Receipt]:
    # An earlier request that still sat in the inbox would otherwise overwrite a later one.
    apply_earlier = inbox.ahead_of(transaction, config, batch)
    intake = Intake(transaction, config, batch)
    if apply_earlier():
        intake = Intake(transaction, config, batch)
    return list(map(intake.take, batch))
