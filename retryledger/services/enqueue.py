"""Storing requests for jobs."""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import islice

from retryledger.adapters.config.settings import Config
from retryledger.adapters.store.store import PATIENCE, Store
from retryledger.adapters.store.unit_of_work import Transaction
from retryledger.services import inbox
from retryledger.services.intake import PER_COMMIT, Intake
from retryledger.services.intake import Receipt as Receipt
from retryledger.services.requests import Checked as Checked
from retryledger.services.requests import Request as Request
from retryledger.services.requests import check as check


def enqueue_all(
    store: Store, config: Config, requests: Iterable[Request], patience: float = PATIENCE
) -> list[Receipt]:
    """Check every request, and only then store them."""
    checked = [check(request, config) for request in requests]
    return list(enqueue_checked(store, config, checked, patience))


def enqueue_checked(
    store: Store, config: Config, checked: Iterable[Checked], patience: float = PATIENCE
) -> Iterator[Receipt]:
    """Store the requests in few commits, holding only one commit's worth at a time."""
    remaining = iter(checked)
    while batch := list(islice(remaining, PER_COMMIT)):
        yield from store.write(partial(enqueue, config=config, batch=batch), patience)


def enqueue(transaction: Transaction, config: Config, batch: Sequence[Checked]) -> list[Receipt]:
    # An earlier request that still sat in the inbox would otherwise overwrite a later one.
    inbox.apply_for(transaction, config, [checked.job_id for checked in batch])
    return list(map(Intake(transaction, config, batch).take, batch))
