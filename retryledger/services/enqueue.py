"""Storing requests for jobs."""

import secrets
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import partial
from itertools import islice

from retryledger.adapters.config.settings import Config
from retryledger.adapters.store.queries.tags import held_among
from retryledger.adapters.store.store import PATIENCE, Store
from retryledger.adapters.store.unit_of_work import Transaction
from retryledger.domain.commands import control
from retryledger.domain.commands import enqueue as commands
from retryledger.domain.commands.step import Status, Step
from retryledger.domain.job import Job
from retryledger.services.requests import Checked as Checked
from retryledger.services.requests import Request as Request
from retryledger.services.requests import check as check

PER_COMMIT = 1000


@dataclass(frozen=True)
class Receipt:
    """What came of a request or an operator's command."""

    job: Job
    status: Status
    reason: str
    run_at: datetime | None
    """When the next request is expected; None if none is, or if it waits on the one in flight."""
    replaced: bool = False
    """The new payload took the place of an older one."""

    @classmethod
    def of(cls, step: Step, *, replaced: bool = False) -> "Receipt":
        reason = step.reason
        if replaced:
            reason += "; its payload was replaced"
        return cls(step.job, step.status, reason, step.job.run_at, replaced)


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
    jobs = transaction.jobs([checked.job_id for checked in batch])
    tags = {checked.request.tag for checked in batch} | {job.tag for job in jobs.values()}
    held = held_among(transaction.session, [tag for tag in tags if tag])
    receipts = []
    for checked in batch:
        id, payload = checked.job_id, checked.payload
        before = jobs.get(id)
        step = _step(before, checked, config, transaction.now)
        if step.events and step.job.tag in held:
            step = control.pause_for_tag(step, transaction.now)
        jobs[id] = transaction.append(step).job
        old = before.payload if before else None
        if step.job.payload != old:
            transaction.put_blob(id, payload.ref, "payload", payload.dump())
        receipts.append(Receipt.of(step, replaced=old not in (None, step.job.payload)))
    return receipts


def _step(before: Job | None, checked: Checked, config: Config, now: datetime) -> Step:
    request = checked.request
    if before is None:
        return commands.create(
            checked.subject,
            now,
            kind=request.kind,
            key=request.key,
            id=checked.job_id,
            payload=checked.payload.ref,
            depth=checked.depth,
            configured=request.kind in config.kinds,
            tag=request.tag,
            salt=secrets.token_hex(6),
            start_at=checked.start_at(now),
        )
    if request.if_new or config.kind(request.kind).once:
        return Step(before, (), "skipped", "the job already exists")
    return commands.request(
        before,
        now,
        config.policy_for(request.kind),
        trigger=request.trigger,
        payload=checked.payload.ref,
        url=checked.subject,
        force=request.force,
        depth=checked.depth,
        tag=request.tag,
        start_at=checked.start_at(now),
    )
