"""Submitting one job now and waiting for its outcome: a worker that sees only that job."""

import asyncio
import math
from dataclasses import dataclass, replace
from functools import partial

from retryledger.adapters.payloads import Result, load_result
from retryledger.adapters.store import ordering
from retryledger.adapters.store.queries import due, jobs
from retryledger.adapters.store.unit_of_work import Transaction
from retryledger.domain.commands.step import Status, status_of
from retryledger.domain.descriptions import describe, explain
from retryledger.domain.errors import InvalidInput, NotFound
from retryledger.domain.events import Accepted, Cancelled, LateReply, Polled, Rejected
from retryledger.domain.job import Job
from retryledger.domain.outcomes import Reply
from retryledger.domain.time import to_micros
from retryledger.services.context import AnyLedger, context_of
from retryledger.services.enqueueing.enqueue import Request, enqueue_all
from retryledger.services.limiter import Limiter, Subject, waiting_for
from retryledger.worker.runner import Look, Worker
from retryledger.worker.scheduler import Capacity, Plan, Planning, closed


@dataclass(frozen=True)
class Submitted:
    job: Job
    status: Status
    """succeeded, retry_scheduled, deferred, circuit_opened, exhausted or failed; or skipped if
    the job was already being submitted."""
    reason: str
    reply: Reply | None = None
    """None if nothing was sent."""
    result: Result | None = None


async def submit(ledger: AnyLedger, request: Request | str) -> Submitted:
    worker = _OneJob(ledger, Request(request) if isinstance(request, str) else request)
    await worker.run()
    return await asyncio.to_thread(context_of(ledger).store.read, worker.outcome)


class _OneJob(Worker):
    def __init__(self, ledger: AnyLedger, request: Request) -> None:
        super().__init__(ledger, concurrency=1)
        self._request = replace(request, trigger="explicit")

    async def _before_first_batch(self) -> None:
        kind, known = self._request.kind, self._setup.config.kinds
        stored = await asyncio.to_thread(self._store.read, lambda t: due.kinds(t.session))
        if kind not in known and any(it.name == kind and it.configured for it in stored):
            raise InvalidInput(f"this ledger was opened without the settings of the kind {kind}")
        (self._receipt,) = await asyncio.to_thread(
            enqueue_all, self._store, self._setup.config, [self._request]
        )
        self._stopping = self._receipt.status != "queued" or self._receipt.job.guarded
        self._tidy_at = math.inf

    def _announce(self) -> None:
        """Log no start: the lines for its claim and its result say enough."""

    def _job(self, transaction: Transaction) -> Job:
        job = transaction.job(self._receipt.job.id)
        if job is None:
            raise NotFound("the job was purged while it was being submitted")
        return job

    def _is_settled(self, job: Job) -> bool:
        # Another worker may have taken the claim. Its submission is ours just the same.
        return job.claim is None and job.submissions > self._receipt.job.submissions

    def _start_plan(
        self, transaction: Transaction, limiter: Limiter, capacity: Capacity
    ) -> Planning:
        return partial(self._plan, transaction, limiter, capacity)

    def _plan(self, transaction: Transaction, limiter: Limiter, capacity: Capacity) -> Plan:
        session, job = transaction.session, self._job(transaction)
        plan = Plan(to_micros(transaction.now))
        runs = [run for run in jobs.handler_runs(session, job.id) if not run.attempts]
        plan.runs = [run.id for run in runs if run.due_at][: capacity.handlers]
        if job.claim and job.tend_at:
            plan.advance = plan.due([(job.id, to_micros(job.tend_at))], plan.now)
        elif job.send_at and capacity.free and not self._is_settled(job):
            if not job.is_due(transaction.now):
                plan.wake_at(to_micros(job.send_at))
            elif why := closed(limiter, limiter.address(Subject.of(job)), plan.now):
                plan.wait_for(why)
            elif not (job.ordering_key and ordering.ahead_of(session, job.id)):
                plan.picks = [job.id]
        plan.upkeep = bool(limiter.changed())
        return plan

    def _look(self, transaction: Transaction, capacity: Capacity, idle: bool) -> Look:
        plan = super()._look(transaction, capacity, idle).plan
        waiting = plan.has_work() or plan.queueing or self._job(transaction).claim
        return Look(plan, {} if idle and not waiting else None)

    def outcome(self, transaction: Transaction) -> Submitted:
        job, receipt = self._job(transaction), self._receipt
        if receipt.status != "queued":
            return Submitted(job, "skipped", receipt.reason)
        if job.guarded:
            return Submitted(job, "skipped", "only the guarded client sends it")
        for event in transaction.events(job.id, after=receipt.job.version):
            reply: Reply | None = getattr(event, "reply", None)
            if isinstance(event, Cancelled):
                return Submitted(job, "failed", "cancelled")
            if isinstance(event, Rejected):
                return Submitted(job, "failed", event.reason)
            if reply and not isinstance(event, Accepted | Polled | LateReply):
                data = transaction.blob(job.id, reply.result)
                result = None if data is None else load_result(data)
                return Submitted(job, status_of(event), describe(event), reply, result)
        waits = waiting_for(transaction, self._setup.config, [job]).values()
        return Submitted(job, "deferred", " ".join([explain(job, transaction.now), *waits]))
