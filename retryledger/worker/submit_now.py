"""Submitting one job now and waiting for its outcome: a worker that sees only that job."""

import asyncio
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from retryledger.adapters.payloads import Result, load_result
from retryledger.adapters.store import ordering
from retryledger.adapters.store.queries import due, jobs
from retryledger.adapters.store.store import Store
from retryledger.adapters.store.unit_of_work import Transaction
from retryledger.domain.commands.step import Status, status_of
from retryledger.domain.descriptions import describe, explain
from retryledger.domain.errors import InvalidInput, NotFound
from retryledger.domain.events import Accepted, Cancelled, LateReply, Polled, Rejected
from retryledger.domain.job import Job
from retryledger.domain.outcomes import Reply
from retryledger.domain.time import to_micros
from retryledger.services.context import AnyLedger
from retryledger.services.enqueueing.enqueue import Receipt, Request, enqueue_all
from retryledger.services.limiter import Limiter, Subject, waiting_for
from retryledger.worker.scheduler import Capacity, Plan, closed
from retryledger.worker.setup import Setup, opened
from retryledger.worker.shift import Shift
from retryledger.worker.work_report import Left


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
    store, setup = await opened(ledger)
    await setup.sender.load()
    request = replace(Request(request) if isinstance(request, str) else request, trigger="explicit")
    receipt = await asyncio.to_thread(_enqueue, store, setup, request)
    if receipt.status != "queued":
        return Submitted(receipt.job, "skipped", receipt.reason)
    if receipt.job.guarded:
        return Submitted(receipt.job, "skipped", "only the guarded client sends it")
    shift = _OneJob(store, setup, receipt)
    await shift.run()
    return await asyncio.to_thread(store.read, shift.outcome)


def _enqueue(store: Store, setup: Setup, request: Request) -> Receipt:
    if (kind := request.kind) not in setup.config.kinds:
        stored = store.read(lambda transaction: due.kinds(transaction.session))
        if any(it.name == kind and it.configured for it in stored):
            raise InvalidInput(f"this ledger was opened without the settings of the kind {kind}")
    return enqueue_all(store, setup.config, [request])[0]


class _OneJob(Shift):
    def __init__(self, store: Store, setup: Setup, receipt: Receipt) -> None:
        super().__init__(store, setup, concurrency=1)
        self._receipt = receipt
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
    ) -> Callable[[], Plan]:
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

    def _left_if_over(self, transaction: Transaction, limiter: Limiter, plan: Plan) -> Left | None:
        return None if plan.queueing or self._job(transaction).claim else {}

    def outcome(self, transaction: Transaction) -> Submitted:
        job, receipt = self._job(transaction), self._receipt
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
