"""Turning checked requests into events, within one transaction."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime

from retryledger.adapters.config.settings import Config
from retryledger.adapters.store.queries.pauses import Pauses
from retryledger.adapters.store.unit_of_work import Transaction
from retryledger.domain.commands import control
from retryledger.domain.commands import enqueue as commands
from retryledger.domain.commands.step import Status, Step
from retryledger.domain.job import Job
from retryledger.domain.states import State
from retryledger.services.enqueueing.job_requests import Checked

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


class Intake:
    """Loads what a batch of requests needs in one round trip, and then takes them one by one."""

    def __init__(self, transaction: Transaction, config: Config, batch: Sequence[Checked]) -> None:
        self._transaction = transaction
        self._config = config
        jobs = transaction.jobs_later([checked.job_id for checked in batch])
        pauses = transaction.pauses_later(
            tags={checked.request.tag for checked in batch if checked.request.tag},
            # Only a key can name a job that has a tag without giving that tag.
            jobs=[c.job_id for c in batch if c.request.key and not c.request.tag],
        )
        self._jobs = jobs()
        self._pauses = Pauses(rows) if (rows := pauses()) else None

    def take(self, checked: Checked) -> Receipt:
        transaction, id, payload = self._transaction, checked.job_id, checked.payload
        before, now = self._jobs.get(id), transaction.now
        step = self._again(before, checked) if before else self._new(checked)
        if self._pauses and step.events and step.status not in ("skipped", "refused"):
            endpoint = self._config.kind(step.job.kind).endpoint
            if what := self._pauses.holding(step.job, endpoint):
                step = control.pause_for(step, now, what)
        self._jobs[id] = transaction.append(step).job
        old = before.payload if before else None
        # A job may have failed because its stored payload was damaged, and this mends that.
        revived = (
            before and before.state == State.FAILED and step.events and step.status != "skipped"
        )
        if step.job.payload != old or (revived and old == payload.ref):
            transaction.put_blob(id, payload.ref, "payload", payload.dump())
        return Receipt.of(step, replaced=old not in (None, step.job.payload))

    def _new(self, checked: Checked) -> Step:
        return new_job(checked, self._transaction.now, self._config, self._transaction.secret)

    def _again(self, job: Job, checked: Checked) -> Step:
        request, now = checked.request, self._transaction.now
        return commands.request(
            job,
            now,
            self._config.policy_for(request.kind),
            trigger=request.trigger,
            payload=checked.payload.ref,
            url=checked.subject,
            force=request.force,
            depth=checked.depth,
            tag=request.tag,
            start_at=checked.start_at(now),
            if_new=checked.if_new,
            priority=request.priority,
            ordering_key=request.ordering_key,
            trace=checked.trace,
            secret=self._transaction.secret,
        )


def new_job(checked: Checked, now: datetime, config: Config, secret: bytes) -> Step:
    request = checked.request
    return commands.create(
        checked.subject,
        now,
        kind=request.kind,
        key=request.key,
        id=checked.job_id,
        payload=checked.payload.ref,
        depth=checked.depth,
        from_schedule=checked.from_schedule,
        configured=checked.configured,
        tag=request.tag,
        salt=checked.salt,
        start_at=checked.start_at(now),
        once=checked.once,
        priority=request.priority or 0,
        ordering_key=request.ordering_key,
        trace=checked.trace,
        secret=secret,
        policy=config.policy_for(request.kind),
    )
