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
from retryledger.adapters.store.inbox_callers import InboxWriter
from retryledger.adapters.store.store import PATIENCE, Store
from retryledger.adapters.store.unit_of_work import Transaction
from retryledger.domain.commands import control
from retryledger.domain.commands.enqueue import Trigger, create, shown_url
from retryledger.domain.errors import RetryLedgerError, StoreError
from retryledger.domain.identity import job_id
from retryledger.domain.text import printable
from retryledger.domain.time import to_micros
from retryledger.domain.urls import digest
from retryledger.projections.tables import url_key
from retryledger.services.enqueueing.intake import PER_COMMIT, Intake, Receipt, new_job
from retryledger.services.enqueueing.job_requests import Checked, Request
from retryledger.services.lookup import Select, is_id, spellings

T = TypeVar("T")

_SEQUENCE = itertools.count()


class _Stored(BaseModel, defer_build=True):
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
    once: bool = False
    priority: int | None = None
    ordering_key: str | None = None
    trace: str | None = None


class Inbox:
    """Enqueues through a caller's own connection."""

    def __init__(self, store: Store, config: Config) -> None:
        self._store = store
        self._config = config
        self._writer = InboxWriter(store)

    def insert(
        self, batch: Sequence[Checked], connection: object, limit: float | None
    ) -> list[Receipt]:
        now = self._writer.insert(connection, partial(self._rows, batch), limit)
        return self._receipts(batch, now)

    async def insert_async(
        self, batch: Sequence[Checked], connection: object, limit: float | None
    ) -> list[Receipt]:
        now = await self._writer.insert_async(connection, partial(self._rows, batch), limit)
        return self._receipts(batch, now)

    def _rows(self, batch: Sequence[Checked], now: datetime) -> list[InboxRow]:
        return [_row(checked, now, self._store.secret) for checked in batch]

    def _receipts(self, batch: Sequence[Checked], now: datetime) -> list[Receipt]:
        """Each shows its job as it will be if it is new, since nothing has looked for another."""
        jobs = (new_job(checked, now, self._config, self._store.secret).job for checked in batch)
        reason = "it takes effect when the transaction commits"
        return [Receipt(job, "queued", reason, job.run_at) for job in jobs]


def _line(checked: Checked) -> str | None:
    key = checked.request.ordering_key
    return key and url_key(printable(key))


def _row(checked: Checked, now: datetime, secret: bytes) -> InboxRow:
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
        once=checked.once,
        priority=request.priority,
        ordering_key=request.ordering_key,
        trace=checked.trace,
    )
    return InboxRow(
        # Rows are applied by time and then by id, so one caller's requests keep their order.
        id=f"{time.time_ns():016x}{next(_SEQUENCE) % 2**32:08x}{secrets.token_hex(6)}",
        at=to_micros(now),
        job_id=checked.job_id,
        kind=request.kind,
        configured=int(checked.configured),
        url=shown_url(checked.subject, secret),
        tag=request.tag,
        request=stored.model_dump_json(exclude_defaults=True),
        payload=checked.payload.dump(),
        line=_line(checked),
    )


def waiting(transaction: Transaction, config: Config) -> bool:
    return inbox.has_rows(transaction.session, config.kinds)


def apply(
    transaction: Transaction, config: Config, *, every_kind: bool = False, wait: bool = False
) -> int:
    """Turn the oldest rows into events, and return how many it did.

    Without `wait`, it leaves the rows that other writers have, and those that must follow them.
    """
    kinds = None if every_kind else config.kinds
    rows, others = inbox.oldest(transaction.session, kinds, PER_COMMIT, wait=wait)
    transaction.jobs([row.job_id for row in rows], wait=wait)
    return _apply(transaction, config, inbox.in_turn(rows, others, transaction.busy))


def ahead_of(
    transaction: Transaction, config: Config, batch: Sequence[Checked]
) -> Callable[[], int]:
    """Call the result to apply the rows that these requests must follow."""
    lines = [line for checked in batch if (line := _line(checked))]
    rows = inbox.ahead_of(transaction.session, [checked.job_id for checked in batch], lines)
    return lambda: _apply(transaction, config, rows())


def catch_up(
    store: Store, config: Config, *, every_kind: bool = False, about: Sequence[Select] = (Select(),)
) -> None:
    """Apply what is committed by now.

    An operator's command takes `every_kind`. It also waits for the rows that other writers are
    applying, if any of those may be one of the jobs that it is `about`.
    """
    found = _catch_up(store, config, every_kind, PATIENCE, wait=False)
    if found and every_kind and store.read(lambda t: _may_select(t, config, about)):
        _catch_up(store, config, every_kind, PATIENCE, wait=True)


def _catch_up(
    store: Store, config: Config, every_kind: bool, patience: float, *, wait: bool
) -> bool:
    """Says whether there were rows. If there are none, it only reads."""
    kinds = None if every_kind else config.kinds
    if not store.read(lambda transaction: inbox.has_rows(transaction.session, kinds), patience):
        return False
    batch = partial(apply, config=config, every_kind=every_kind, wait=wait)
    while store.write(batch, patience) >= PER_COMMIT:
        pass
    return True


def read_caught_up(store: Store, config: Config, work: Callable[[Transaction], T]) -> T:
    """Read the store so that a caller finds the jobs that it has just committed.

    If they cannot be applied at once, as for a user who may only read, they are left to a worker.
    """
    found = store.read(lambda t: [] if waiting(t, config) else [work(t)])
    if found:
        return found[0]
    with suppress(StoreError):
        for wait in (False, True):  # so that a frozen writer keeps back only the rows that it has
            _catch_up(store, config, False, 0.5, wait=wait)
    return store.read(work)


def _may_select(transaction: Transaction, config: Config, selections: Sequence[Select]) -> bool:
    """False only if a tag, a key, an id or a URL rules out every row's job."""
    rows = inbox.named(transaction.session)
    for select in selections if rows else ():
        tags, keys, names = map(select.values, ("tag", "key", "url"))
        ids = tuple(filter(is_id, names or ()))
        urls = {
            url_key(url)
            for name in set(names or ()).difference(ids)
            for url in spellings(config, name, None, transaction.secret)
        }
        if any(
            (tags is None or tag in tags or had_tag in tags)
            and (keys is None or any(job_id("", kind=kind, key=key) == id for key in keys))
            and (names is None or id.startswith(ids) or url_key(url) in urls or had_url in urls)
            for id, kind, url, tag, had_url, had_tag in rows
        ):
            return True
    return False


def _apply(transaction: Transaction, config: Config, rows: list[InboxRow]) -> int:
    if not rows:
        return 0
    readable: list[tuple[InboxRow, Checked]] = []
    for row in rows:
        try:
            readable.append((row, _checked(row)))
        except (KeyError, TypeError, ValueError):
            _reject(transaction, row, None, "its row in the inbox was damaged")
    intake = Intake(transaction, config, [checked for _, checked in readable])
    for row, checked in readable:
        try:
            receipt = intake.take(checked)
        except RetryLedgerError as error:
            _reject(transaction, row, checked.payload, str(error))
            continue
        # Turning down an automatic request is the policy at work, and no fault.
        if receipt.status == "refused" and checked.request.trigger != "auto":
            _reject(transaction, row, checked.payload, receipt.reason)
    inbox.delete(transaction.session, rows)
    return len(rows)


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
        priority=stored.priority,
        ordering_key=stored.ordering_key,
        trigger=stored.trigger,
        force=stored.force,
    )
    return Checked(
        *(request, row.job_id, stored.subject, payload, 0, bool(row.configured)),
        *(stored.if_new, stored.salt),
        once=stored.once,
        trace=stored.trace,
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
        secret=transaction.secret,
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
