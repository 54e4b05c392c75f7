"""Requests on their way through the inbox: into rows for a caller, and from rows into events."""

import itertools
import secrets
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import datetime
from functools import cache, partial
from typing import TypeVar

from pydantic import TypeAdapter
from pydantic_core import from_json, to_json

from retryledger.adapters.config.settings import Config
from retryledger.adapters.payloads import Payload
from retryledger.adapters.store import inbox
from retryledger.adapters.store.inbox import InboxRow
from retryledger.adapters.store.store import PATIENCE, Store
from retryledger.adapters.store.unit_of_work import Transaction
from retryledger.domain.commands import control
from retryledger.domain.commands.enqueue import create
from retryledger.domain.errors import RetryLedgerError, StoreError
from retryledger.domain.identity import job_id
from retryledger.domain.text import printable, shown_url
from retryledger.domain.time import to_micros
from retryledger.domain.urls import digest
from retryledger.projections.tables import url_key
from retryledger.services.context import Context
from retryledger.services.enqueueing.intake import Intake, Receipt, step_of
from retryledger.services.enqueueing.job_requests import Checked
from retryledger.services.lookup import Select, is_id, spellings

T = TypeVar("T")

_ROWS_PER_COMMIT = 1000
_READERS_PATIENCE = 0.5
_COLUMNS = ("job_id", "kind", "configured", "tag")  # the other fields go into `request`
_SEQUENCE = itertools.count()
_validator = cache(TypeAdapter[Checked])  # on first use, since making it slows a command's start


# From a caller


def prepare(
    context: Context, batch: Sequence[Checked], now: datetime
) -> tuple[list[InboxRow], list[Receipt]]:
    """The rows to insert. Each receipt shows a new job, since nothing has looked for another."""
    secret, reason = context.store.secret, "it takes effect when the transaction commits"
    jobs = (step_of(asked, None, now, context.config, secret).job for asked in batch)
    receipts = [Receipt(job, "queued", reason, job.run_at) for job in jobs]
    return [_row(asked, now, secret) for asked in batch], receipts


def _row(asked: Checked, now: datetime, secret: bytes) -> InboxRow:
    fields = asked._replace(start_at=asked.starts(now), delay=None)._asdict()
    fields["payload"] = asked.payload.ref  # by which damage to it shows
    usual = Checked._field_defaults
    request = {n: v for n, v in fields.items() if n not in _COLUMNS and v != usual.get(n)}
    return InboxRow(
        # Rows are applied by time and then by id, so one caller's requests keep their order.
        id=f"{time.time_ns():016x}{next(_SEQUENCE) % 2**32:08x}{secrets.token_hex(6)}",
        at=to_micros(now),
        job_id=asked.job_id,
        kind=asked.kind,
        configured=int(asked.configured),
        url=shown_url(asked.subject, secret),
        tag=asked.tag,
        request=to_json(request).decode(),
        payload=asked.payload.dump(),
        line=_line(asked),
    )


def _request_in(row: InboxRow) -> Checked | None:
    """None if the row is damaged."""
    with suppress(KeyError, TypeError, ValueError):
        fields, payload = from_json(row.request), Payload.load(bytes(row.payload))
        if fields["payload"] == payload.ref:
            columns = {name: getattr(row, name) for name in _COLUMNS}
            return _validator(Checked).validate_python(fields | columns | {"payload": payload})
    return None


def _line(asked: Checked) -> str | None:
    return asked.ordering_key and url_key(printable(asked.ordering_key))


# Into events


def waiting(transaction: Transaction, config: Config) -> bool:
    return inbox.has_rows(transaction.session, config.kinds)


def apply(
    transaction: Transaction, config: Config, *, every_kind: bool = False, wait: bool = False
) -> int:
    """Turn the oldest rows into events, and return how many it did.

    Without `wait`, it leaves the rows that other writers have, and those that must follow them.
    """
    kinds = None if every_kind else config.kinds
    rows, others = inbox.oldest(transaction.session, kinds, _ROWS_PER_COMMIT, wait=wait)
    transaction.jobs([row.job_id for row in rows], wait=wait)
    return _apply(transaction, config, inbox.in_turn(rows, others, transaction.busy))


def ahead_of(
    transaction: Transaction, config: Config, batch: Sequence[Checked]
) -> Callable[[], int]:
    """Call the result to apply the rows that these requests must follow."""
    lines = list(filter(None, map(_line, batch)))
    rows = inbox.ahead_of(transaction.session, [asked.job_id for asked in batch], lines)
    return lambda: _apply(transaction, config, rows())


def _apply(transaction: Transaction, config: Config, rows: list[InboxRow]) -> int:
    if not rows:
        return 0
    requests = list(map(_request_in, rows))
    intake = Intake(transaction, config, list(filter(None, requests)))
    for row, asked in zip(rows, requests, strict=True):
        if why := _refusal(intake, asked) if asked else "its row in the inbox was damaged":
            _reject(transaction, row, asked.payload if asked else None, why)
    inbox.delete(transaction.session, rows)
    return len(rows)


def _refusal(intake: Intake, asked: Checked) -> str | None:
    """Take the request, and say why if that fails. Turning down an `auto` one is no fault."""
    try:
        receipt = intake.take(asked)
    except RetryLedgerError as error:
        return str(error)
    return receipt.reason if receipt.status == "refused" and asked.trigger != "auto" else None


def _reject(transaction: Transaction, row: InboxRow, payload: Payload | None, why: str) -> None:
    """The caller has long returned, so the row becomes a failed job for operators to see."""
    created = create(
        row.url,
        transaction.now,
        id=digest("inbox", row.id),
        kind=row.kind,
        configured=bool(row.configured),
        tag=row.tag,
        payload=payload.ref if payload else None,
        salt=secrets.token_hex(6),
        secret=transaction.secret,
    )
    job = transaction.append(created).job
    reason = f"the request for the job {row.job_id} could not be applied: {why}"
    transaction.append(control.reject(job, transaction.now, reason))
    if payload:
        transaction.put_blob(job.id, payload.ref, "payload", payload.dump())


# Catching up, so that a command or a reader finds what callers have committed


def catch_up(store: Store, config: Config, about: Sequence[Select] | None = None) -> None:
    """Apply the rows that are committed by now.

    A command that is `about` some jobs applies the rows of every kind. It also waits for those
    that other writers are applying, if any of them may be one of its jobs.
    """
    drain = partial(_drain, store, config, PATIENCE, every_kind=about is not None)
    if drain(wait=False) and about and store.read(lambda t: _may_select(t, config, about)):
        drain(wait=True)


def read_caught_up(store: Store, config: Config, work: Callable[[Transaction], T]) -> T:
    """Rows that cannot be applied at once, as by a user who may only read, are left to a worker."""
    if found := store.read(lambda t: [] if waiting(t, config) else [work(t)]):
        return found[0]
    with suppress(StoreError):
        for wait in (False, True):  # so that a frozen writer keeps back only the rows that it has
            _drain(store, config, _READERS_PATIENCE, every_kind=False, wait=wait)
    return store.read(work)


def _drain(store: Store, config: Config, patience: float, *, every_kind: bool, wait: bool) -> bool:
    """Says whether there were rows. If there are none, it only reads."""
    kinds = None if every_kind else config.kinds
    if not store.read(lambda transaction: inbox.has_rows(transaction.session, kinds), patience):
        return False
    batch = partial(apply, config=config, every_kind=every_kind, wait=wait)
    while store.write(batch, patience) >= _ROWS_PER_COMMIT:
        pass
    return True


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
