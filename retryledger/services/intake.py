"""Turning checked requests into events, within one transaction."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime

from retryledger.adapters.config.settings import Config
from retryledger.adapters.store.queries.tags import held_among
from retryledger.adapters.store.unit_of_work import Transaction
from retryledger.domain.commands import control
from retryledger.domain.commands import enqueue as commands
from retryledger.domain.commands.step import Status, Step
from retryledger.domain.job import Job
from retryledger.domain.states import State
from retryledger.services.job_requests import Checked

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
    """Loads what a batch of requests needs at once, and then takes them one by one."""

    def __init__(self, transaction: Transaction, config: Config, batch: Sequence[Checked]) -> None:
        self._transaction = transaction
        self._config = config
        self._jobs = transaction.jobs([checked.job_id for checked in batch])
        tags = {checked.request.tag for checked in batch} | {j.tag for j in self._jobs.values()}
        self._held = held_among(transaction.session, [tag for tag in tags if tag])

    def take(self, checked: Checked) -> Receipt:
        transaction, id, payload = self._transaction, checked.job_id, checked.payload
        before = self._jobs.get(id)
        step = self._again(before, checked) if before else new_job(checked, transaction.now)
        if step.events and step.job.tag in self._held:
            step = control.pause_for_tag(step, transaction.now)
        self._jobs[id] = transaction.append(step).job
        old = before.payload if before else None
        # A job may have failed because its stored payload was damaged, and this mends that.
        revived = before and before.state == State.FAILED and step.events
        if step.job.payload != old or (revived and old == payload.ref):
            transaction.put_blob(id, payload.ref, "payload", payload.dump())
        return Receipt.of(step, replaced=old not in (None, step.job.payload))

    def _again(self, job: Job, checked: Checked) -> Step:
        request, now = checked.request, self._transaction.now
        if checked.if_new:
            return Step(job, (), "skipped", "the job already exists")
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
        )


def new_job(checked: Checked, now: datetime) -> Step:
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
    )
