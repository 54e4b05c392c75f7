"""One commit of a worker: it stores what has finished, and claims what is next."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from retryledger.adapters.config.hooks import described
from retryledger.adapters.http.request_builder import method_of
from retryledger.adapters.http.sender import Answer, Order
from retryledger.adapters.payloads import Payload, result_head
from retryledger.adapters.store.queries import due
from retryledger.adapters.store.unit_of_work import Appended, Transaction
from retryledger.domain import handler_run
from retryledger.domain.commands import send, unsendable
from retryledger.domain.commands.step import Step
from retryledger.domain.errors import IllegalMove, StoreError
from retryledger.domain.events import Event, Failed, Succeeded
from retryledger.domain.handler_run import HandlerRun, Verdict
from retryledger.domain.hosts import HostState
from retryledger.domain.job import Job
from retryledger.domain.outcomes import Outcome, Reply
from retryledger.services import enqueue, erasure, inbox
from retryledger.services.host_limits import HostLimiter
from retryledger.worker.handler_runner import Handled, Started, completion_for
from retryledger.worker.scheduler import Pick, Plan
from retryledger.worker.setup import Setup
from retryledger.worker.url_budgets import UrlBudgets

# What reading damaged data raises, or applying a rule to it. A database's errors are not these.
_DAMAGE = (ArithmeticError, AttributeError, LookupError, TypeError, ValueError, IllegalMove)

Blobs = dict[tuple[str, str], bytes]


class Sent(NamedTuple):
    order: Order
    host: str
    answer: Answer


@dataclass
class Batch:
    """What one commit holds. Nothing in it may be acted on before that commit."""

    plan: Plan | None = None
    orders: list[tuple[Order, str]] = field(default_factory=list)
    """Each with the host that it goes to."""
    started: list[Started] = field(default_factory=list)
    journal: list[Appended] = field(default_factory=list)
    handled: list[tuple[HandlerRun, Event]] = field(default_factory=list)
    hosts: list[tuple[HostState, HostState]] = field(default_factory=list)
    damaged: dict[str, str] = field(default_factory=dict)
    """The jobs that were taken off the schedule, each with the cause."""


def write_batch(
    transaction: Transaction,
    setup: Setup,
    sent: Sequence[Sent],
    handled: Sequence[Handled],
    plan: Callable[[Transaction, HostLimiter], Plan | None],
    *,
    read_inbox: bool = False,
) -> Batch:
    writer = _Writer(transaction, setup)
    # Results first: one that arrived in time must not lose to its own claim's expiry.
    writer.record(sent)
    writer.finish_runs(handled)
    if read_inbox and inbox.apply(transaction, setup.config):
        transaction.flush()
    if made := plan(transaction, writer.hosts):
        writer.batch.plan = made
        writer.advance(made.advance)
        writer.claim(made.picks)
        writer.start_runs(made.runs)
    writer.budgets.save()
    writer.batch.hosts = writer.hosts.save()
    return writer.batch


class _Writer:
    def __init__(self, transaction: Transaction, setup: Setup) -> None:
        self.batch = Batch(journal=transaction.journal)
        self.hosts = setup.hosts(transaction)
        self.budgets = UrlBudgets(transaction, setup.config)
        self._transaction = transaction
        self._setup = setup
        self._now = transaction.now
        self._started = time.monotonic()
        self._policy = setup.config.policy_for

    def record(self, sent: Sequence[Sent]) -> None:
        claimed = {order.job_id: order.job for order, _, _ in sent if order.job}
        self._transaction.adopt(due.unchanged(self._transaction.session, claimed))
        jobs = self._transaction.jobs([one.order.job_id for one in sent])
        self.hosts.load(host for _, host, answer in sent if self.hosts.heeds(host, answer.reply))
        for order, host, (reply, blob) in sent:
            job = jobs.get(order.job_id)
            # If it was purged while its request was out, nothing of the reply may be stored:
            # not its host, and not under a new job that has the same id.
            if job is None or (order.job and order.job.salt != job.salt):
                continue
            self.hosts.answered(host, order.kind, reply, order.claimed_at)
            if job.payload is None:  # forgotten while its request was out
                reply, blob = reply.model_copy(update={"result": None}), None
            try:
                step = send.record(job, order.token, reply, self._now, self._policy(job.kind))
            except _DAMAGE as error:
                self._set_aside(job.id, described(error))
                continue
            if reply.unsent == "local" and order.ticket is None and step.status != "ignored":
                self.budgets.load([job])
                self.budgets.refund(job, order.claimed_at)
            jobs[job.id] = self._append(job, step)
            if blob is not None and reply.result:
                self._transaction.put_blob(job.id, reply.result, _role(reply), blob)

    def advance(self, ids: Sequence[str]) -> None:
        for job in self._due(ids).values():
            try:
                step = send.advance(job, self._now, self._policy(job.kind))
            except _DAMAGE as error:
                self._set_aside(job.id, described(error))
            else:
                self._apply(job, step)

    def claim(self, picks: Sequence[Pick]) -> None:
        jobs = self._due([pick.job_id for pick in picks])
        self.budgets.load(jobs.values())
        wanted = [(id, ref) for id, job in jobs.items() for ref in _refs(job)]
        blobs = self._transaction.blobs(wanted)
        for job_id, host in picks:
            if (job := jobs.get(job_id)) is None:
                continue
            try:
                step, order = self._claim(job, blobs)
            except _DAMAGE as error:
                self._set_aside(job_id, described(error))
                continue
            self._apply(job, step)
            if order:
                self.hosts.claimed(host)
                self.batch.orders.append((order, host))

    def _claim(self, job: Job, blobs: Blobs) -> tuple[Step, Order | None]:
        now, kind = self._now, self._setup.config.kind(job.kind)
        if job.send_at is None or now < job.send_at:
            return Step(job, (), "skipped"), None
        payload_ref, ticket_ref = _refs(job)
        payload = ticket = None
        if payload_ref and job.payload:  # else it was erased, which the sender reports
            payload = _payload_of(payload_ref, blobs.get((job.id, payload_ref)))
            if payload is None:
                return unsendable.give_up(job, now, "its stored payload is damaged"), None
        if job.claim:
            ticket = _ticket_of(blobs.get((job.id, ticket_ref)) if ticket_ref else b"")
            if ticket is None:
                return unsendable.give_up(job, now, "its stored ticket is damaged"), None
        if deferred := self.budgets.defer(job):
            return deferred, None
        step = send.claim(
            job,
            now,
            self._policy(job.kind),
            method=method_of(kind, payload) if payload else None,
            endpoint=self._setup.endpoints.get(job.kind),
        )
        held = step.job.claim
        if step.status not in ("claimed", "polling") or not (held and held.token):
            return step, None
        if step.status == "claimed":
            self.budgets.spend(job)
        conditional = kind.conditional and job.result
        earlier = self._transaction.blob(job.id, job.result) if conditional else None
        return step, Order(
            job_id=job.id,
            kind=job.kind,
            token=held.token,
            idempotency_key=step.job.idempotency_key,
            payload=payload,
            ticket=ticket,
            claimed_at=now,
            started=self._started,
            job=step.job,
            last_result=result_head(earlier),
        )

    def start_runs(self, ids: Sequence[str]) -> None:
        runs = self._transaction.runs(ids)
        for id in ids:
            run = runs.get(id)
            if run is None:  # it is damaged, and the store has said so
                continue
            if run.due_at is None or self._now < run.due_at:
                due.reschedule_run(self._transaction.session, id, run.due_at)
                continue
            policy = self._policy(run.origin.kind)
            run = self._append_to_run(run, handler_run.start(run, self._now, policy))
            if run.status != "running":
                continue
            try:
                completion = completion_for(self._transaction, self._setup.config, run)
            except (*_DAMAGE, AssertionError, StoreError):
                verdict = Verdict("failed", "what is stored of its job is damaged", final=True)
                self._append_to_run(run, handler_run.finish(run, verdict, self._now, policy))
            else:
                self.batch.started.append(Started(run, completion))

    def finish_runs(self, handled: Sequence[Handled]) -> None:
        transaction = self._transaction
        runs = transaction.runs([done.run.id for done in handled])
        for run, verdict, effects in handled:
            if run.id not in runs or runs[run.id].version != run.version:
                continue  # it was purged, or presumed lost and has been or will be run again
            policy = self._policy(run.origin.kind)
            self._append_to_run(run, handler_run.finish(run, verdict, self._now, policy))
            enqueue.enqueue(transaction, self._setup.config, list(effects.requests))
            if effects.prune:
                transaction.flush()
                erasure.prune_jobs(transaction, [run.origin.job_id], effects.prune)

    def _due(self, ids: Sequence[str]) -> dict[str, Job]:
        """The jobs that the schedule names. Any that it should not name are taken off it."""
        jobs = self._transaction.jobs(ids)
        for id in [id for id, job in jobs.items() if job.guarded]:
            due.reschedule(self._transaction.session, id, None, None)
            del jobs[id]
        return jobs

    def _set_aside(self, job_id: str, cause: str) -> None:
        self.batch.damaged[job_id] = cause
        due.reschedule(self._transaction.session, job_id, None, None)

    def _apply(self, job: Job, step: Step) -> None:
        if step.events:
            self._append(job, step)
        else:  # the schedule disagrees with the job, and would name it again and again
            due.reschedule(self._transaction.session, job.id, job.send_at, job.tend_at)

    def _append(self, before: Job, step: Step) -> Job:
        self._transaction.append(step)
        for name in self._setup.handlers.get(before.kind, ()):
            for event in step.events:
                if isinstance(event, Succeeded | Failed):
                    self._transaction.schedule(handler_run.schedule(before, event, name))
        return step.job

    def _append_to_run(self, run: HandlerRun, event: Event) -> HandlerRun:
        run = self._transaction.append_to_run(run.id, event)
        self.batch.handled.append((run, event))
        return run


def _refs(job: Job) -> tuple[str | None, str | None]:
    """The payload of the job's next request and, if that is a poll, the ticket."""
    return (job.claim.payload, job.claim.ticket) if job.claim else (job.payload, None)


def _payload_of(ref: str, data: bytes | None) -> Payload | None:
    try:
        payload = Payload.load(data or b"")
        return payload if payload.ref == ref else None
    except _DAMAGE:
        return None


def _ticket_of(data: bytes | None) -> str | None:
    try:
        return None if data is None else data.decode()
    except UnicodeDecodeError:
        return None


def _role(reply: Reply) -> str:
    # Errors are counted apart from results, so a bad day cannot push good results out of `keep`.
    if reply.outcome == Outcome.PENDING:
        return "ticket"
    return "result" if reply.outcome in (Outcome.OK, Outcome.DEGRADED) else "error"
