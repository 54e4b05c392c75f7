"""Requests on their way through the inbox: into rows for a caller, and from rows into events."""

import itertools
import secrets
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import datetime
from functools import partial
from typing import TypeVar

from pydantic import BaseModel

from retryledger.adapters.config.settings import Config
from retryledger.adapters.payloads import Payload
from retryledger.adapters.store import inbox
from retryledger.adapters.store.inbox import InboxRow
from retryledger.adapters.store.store import PATIENCE, Store
from retryledger.adapters.store.unit_of_work import Transaction
from retryledger.domain.commands import control
from retryledger.domain.commands.enqueue import Trigger, create, shown_url
from retryledger.domain.errors import RetryLedgerError, StoreError
from retryledger.domain.time import to_micros
from retryledger.domain.urls import digest
from retryledger.services.intake import PER_COMMIT, Intake, Receipt, new_job
from retryledger.services.job_requests import Checked, Request

T = TypeVar("T")

_SEQUENCE = itertools.count()


class _Stored(BaseModel):
    """What a row's `request` column holds. This is part of the stored format."""

    subject: str
    payload: str
    """The payload's reference, by which damage to it shows."""
    salt: str
    key: str | None = None
    start_at: datetime | None = None
    trigger: Trigger = "change"
    force: bool = False
    if_new: bool = False


def rows_for(batch: Sequence[Checked], now: datetime) -> list[InboxRow]:
    return [_row(checked, now) for checked in batch]


def receipts_for(batch: Sequence[Checked], now: datetime) -> list[Receipt]:
    """Each shows its job as it will be if it is new, since nothing has looked for an older one."""
    jobs = (new_job(checked, now).job for checked in batch)
    reason = "it takes effect when the transaction commits"
    return [Receipt(job, "queued", reason, job.run_at) for job in jobs]


def _row(checked: Checked, now: datetime) -> InboxRow:
    request = checked.request
    stored = _Stored(
        subject=checked.subject,
        payload=checked.payload.ref,
        salt=checked.salt,
        key=request.key,
        start_at=checked.start_at(now),
        trigger=request.trigger,
        force=request.force,
        if_new=checked.if_new,
    )
    return InboxRow(
        # Rows are applied by time and then by id, so one caller's requests keep their order.
        id=f"{time.time_ns():016x}{next(_SEQUENCE) % 2**32:08x}{secrets.token_hex(6)}",
        at=to_micros(now),
        job_id=checked.job_id,
        kind=request.kind,
        configured=int(checked.configured),
        url=shown_url(checked.subject),
        tag=request.tag,
        request=stored.model_dump_json(exclude_defaults=True),
        payload=checked.payload.dump(),
    )


def waiting(transaction: Transaction, config: Config) -> bool:
    return inbox.has_rows(transaction.session, config.kinds)


def apply(transaction: Transaction, config: Config, *, every_kind: bool = False) -> int:
    """Turn the oldest rows into events, and return how many there were."""
    rows = inbox.oldest(transaction.session, None if every_kind else config.kinds, PER_COMMIT)
    _apply(transaction, config, rows)
    return len(rows)


def apply_for(transaction: Transaction, config: Config, job_ids: list[str]) -> None:
    _apply(transaction, config, inbox.for_jobs(transaction.session, job_ids))


def catch_up(
    store: Store, config: Config, *, every_kind: bool = False, patience: float = PATIENCE
) -> None:
    """Apply what is committed by now. With nothing to apply, this takes no write lock."""
    kinds = None if every_kind else config.kinds
    if store.read(lambda transaction: inbox.has_rows(transaction.session, kinds), patience):
        batch = partial(apply, config=config, every_kind=every_kind)
        while store.write(batch, patience) == PER_COMMIT:
            pass


def read_caught_up(store: Store, config: Config, work: Callable[[Transaction], T]) -> T:
    """Read the store so that a caller finds the jobs that it has just committed.

    If they cannot be applied at once, as for a user who may only read, they are left to a worker.
    """
    found = store.read(lambda t: [] if waiting(t, config) else [work(t)])
    if found:
        return found[0]
    with suppress(StoreError):
        catch_up(store, config, patience=1)
    return store.read(work)


def _apply(transaction: Transaction, config: Config, rows: list[InboxRow]) -> None:
    if not rows:
        return
    readable: list[tuple[InboxRow, Checked]] = []
    for row in rows:
        try:
            readable.append((row, _checked(row)))
        except (KeyError, TypeError, ValueError):
            _reject(transaction, row, None, "its row in the inbox was damaged")
    together = None
    with suppress(RetryLedgerError):  # one damaged job; taking the rows singly finds out which
        together = Intake(transaction, config, [checked for _, checked in readable])
    for row, checked in readable:
        try:
            receipt = (together or Intake(transaction, config, [checked])).take(checked)
        except RetryLedgerError as error:
            _reject(transaction, row, checked.payload, str(error))
            continue
        # Turning down an automatic request is the policy at work, and no fault.
        if receipt.status == "refused" and checked.request.trigger != "auto":
            _reject(transaction, row, checked.payload, receipt.reason)
    inbox.delete(transaction.session, rows)


def _checked(row: InboxRow) -> Checked:
    stored, payload = _Stored.model_validate_json(row.request), Payload.load(bytes(row.payload))
    if payload.ref != stored.payload:
        raise ValueError("the payload has changed")
    request = Request(
        stored.subject,
        kind=row.kind,
        key=stored.key,
        at=stored.start_at,
        tag=row.tag,
        trigger=stored.trigger,
        force=stored.force,
    )
    configured = bool(row.configured)
    return Checked(
        request, row.job_id, stored.subject, payload, 0, configured, stored.if_new, stored.salt
    )


def _reject(transaction: Transaction, row: InboxRow, payload: Payload | None, why: str) -> None:
    """The caller has long returned, so the row becomes a failed job for operators to see."""
    start = partial(
        create,
        now=transaction.now,
        id=digest("inbox", row.id),
        kind=row.kind,
        configured=bool(row.configured),
        tag=row.tag,
        payload=payload.ref if payload else None,
        salt=secrets.token_hex(6),
    )
    try:
        created = start(row.url)
    except RetryLedgerError:
        created = start("http://unknown.invalid/")
    job = transaction.append(created).job
    reason = f"the request for the job {row.job_id} could not be applied: {why}"
    transaction.append(control.reject(job, transaction.now, reason))
    if payload:
        transaction.put_blob(job.id, payload.ref, "payload", payload.dump())
