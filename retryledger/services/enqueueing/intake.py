"""Turning checked requests into events. Every request ends here, whichever way it came."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime

from retryledger.adapters.config.settings import Config
from retryledger.adapters.store.queries import pauses
from retryledger.adapters.store.unit_of_work import Transaction
from retryledger.domain.commands import control
from retryledger.domain.commands import enqueue as commands
from retryledger.domain.commands.step import Status, Step
from retryledger.domain.job import Job, State
from retryledger.services.enqueueing.job_requests import Checked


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
    held: bool = False
    """It was retried, but a limit, a pause or its ordering key holds it, as `reason` says."""


class Intake:
    """Loads what a batch of requests needs in one round trip, and then takes them one by one."""

    def __init__(self, transaction: Transaction, config: Config, batch: Sequence[Checked]) -> None:
        self._transaction = transaction
        self._config = config
        jobs = transaction.jobs_later([asked.job_id for asked in batch])
        paused = pauses.read_later(
            transaction,
            tags=list({asked.tag for asked in batch if asked.tag}),
            # Only a key can name a job that has a tag without giving that tag.
            jobs=[asked.job_id for asked in batch if asked.key and not asked.tag],
        )
        self._jobs, self._paused = jobs(), paused()

    def take(self, asked: Checked) -> Receipt:
        transaction, id, payload = self._transaction, asked.job_id, asked.payload
        before, now = self._jobs.get(id), transaction.now
        step = step_of(asked, before, now, self._config, transaction.secret)
        taken = step.events and step.status not in ("skipped", "refused")
        if taken and (self._paused.tags or self._paused.hosts):
            endpoint = self._config.kind(asked.kind).endpoint
            if what := self._paused.holding(step.job, endpoint):
                step = control.pause_for(step, now, what)
        job = self._jobs[id] = transaction.append(step).job
        old = before.payload if before else None
        # A job may have failed because its stored payload was damaged, and this mends that.
        revived = taken and before and before.state == State.FAILED and old == payload.ref
        if job.payload != old or revived:
            transaction.put_blob(id, payload.ref, "payload", payload.dump())
        replaced = old not in (None, job.payload)
        reason = f"{step.reason}; its payload was replaced" if replaced else step.reason
        return Receipt(job, step.status, reason, job.run_at, replaced)


def step_of(asked: Checked, job: Job | None, now: datetime, config: Config, secret: bytes) -> Step:
    """What the request does to its job, or the making of the job if there is none."""
    policy = config.policy_for(asked.kind)
    if job is None:
        return commands.create(
            asked.subject,
            now,
            policy=policy,
            id=asked.job_id,
            kind=asked.kind,
            configured=asked.configured,
            key=asked.key,
            salt=asked.salt,
            once=asked.once,
            from_schedule=asked.from_schedule,
            payload=asked.payload.ref,
            depth=asked.depth,
            tag=asked.tag,
            start_at=asked.starts(now),
            priority=asked.priority or 0,
            ordering_key=asked.ordering_key,
            trace=asked.trace,
            secret=secret,
        )
    return commands.request(
        job,
        now,
        policy,
        url=asked.subject,
        trigger=asked.trigger,
        force=asked.force,
        if_new=asked.if_new,
        payload=asked.payload.ref,
        depth=asked.depth,
        tag=asked.tag,
        start_at=asked.starts(now),
        priority=asked.priority,
        ordering_key=asked.ordering_key,
        trace=asked.trace,
        secret=secret,
    )
