"""One commit of a worker: it stores what has finished, and claims what is next."""

import time
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Literal, NamedTuple

from retryledger.adapters.config.hooks import described
from retryledger.adapters.http.orders import FullReply, Order
from retryledger.adapters.payloads import Payload, result_head
from retryledger.adapters.store.event_store import DamagedEvent
from retryledger.adapters.store.queries import due
from retryledger.adapters.store.unit_of_work import Appended, Transaction
from retryledger.domain import handler_run
from retryledger.domain.commands import control, send
from retryledger.domain.commands.step import Step
from retryledger.domain.errors import IllegalMove
from retryledger.domain.events import Event, Failed, Succeeded
from retryledger.domain.handler_run import HandlerResult, HandlerRun
from retryledger.domain.job import Job
from retryledger.domain.limits import Limit
from retryledger.domain.outcomes import Outcome, Reply
from retryledger.services.enqueueing import enqueue
from retryledger.services.limiter import Change, Subject
from retryledger.services.upkeep import erasure
from retryledger.worker.handler_runner import Handled, Started, completion_for
from retryledger.worker.scheduler import Plan
from retryledger.worker.setup import Setup

# What reading damaged data raises, or applying a rule to it. A database's errors are not these.
_DAMAGE = (ArithmeticError, AttributeError, LookupError, TypeError, ValueError, IllegalMove)

Blobs = dict[tuple[str, str], bytes]


class Outbound(NamedTuple):
    """A request that may be made, with what is needed to store its reply."""

    job: Job
    order: Order
    subject: Subject
    host: str


class Answered(NamedTuple):
    outbound: Outbound
    answer: FullReply


class InHand(NamedTuple):
    """What a worker brings to a commit."""

    sent: list[Answered]
    handled: list[Handled]
    own: Collection[str]
    """The jobs and handler runs that it has started and not yet stored the end of."""

    def has_results(self) -> bool:
        return bool(self.sent or self.handled)


class _Content(NamedTuple):
    """What is stored for a job's next request."""

    payload: Payload | None = None
    """None if it was erased, which the sender reports."""
    ticket: str | None = None
    damaged: Literal["payload", "ticket"] | None = None


@dataclass
class Batch:
    """What one commit holds. Nothing in it may be acted on before that commit."""

    plan: Plan | None = None
    orders: list[Outbound] = field(default_factory=list)
    started: list[Started] = field(default_factory=list)
    journal: list[Appended] = field(default_factory=list)
    handled: list[tuple[HandlerRun, Event]] = field(default_factory=list)
    limits: list[Change] = field(default_factory=list)
    damaged: dict[str, str] = field(default_factory=dict)
    """The jobs that were taken off the schedule, each with the cause."""
    kept_sent: list[Answered] = field(default_factory=list)
    kept_handled: list[Handled] = field(default_factory=list)
    """Results for the next commit, since another writer has their job or its limits in hand."""

    def is_thwarted(self) -> bool:
        """There was something to do, and none of it could be done."""
        if self.journal or self.handled or self.limits or (self.plan and self.plan.made_ready):
            return False
        return bool(self.kept_sent or self.kept_handled or (self.plan and self.plan.has_work()))


class Writer:
    """It passes over the jobs and limits that others have in hand, rather than wait for them."""

    def __init__(self, transaction: Transaction, setup: Setup, in_hand: InHand) -> None:
        self.batch = Batch(journal=transaction.journal)
        self.limiter = setup.limiter(transaction)
        self._transaction = transaction
        self._setup = setup
        self._in_hand = in_hand
        self._started = time.monotonic()
        self._policy = setup.config.policy_for

    def store_results(self) -> None:
        self._record(self._in_hand.sent)
        self._finish_runs(self._in_hand.handled)

    def carry_out(self, plan: Plan, *, may_expire: bool) -> None:
        """Unless `may_expire`, what other workers have started is not yet presumed lost."""
        self.batch.plan = plan
        self._transaction.expect_payloads(plan.picks)
        jobs = self._due([*plan.advance, *plan.picks])
        for job in (jobs[id] for id in plan.advance if id in jobs):
            if not job.claim or (may_expire and job.id not in self._in_hand.own):
                self._advance(job)
        # Another worker may have expired a claim whose reply has just come back to this one.
        left = {*plan.advance, *self._in_hand.own}
        self._claim_all([jobs[id] for id in plan.picks if id in jobs and id not in left])
        runs = self._transaction.runs(plan.runs, wait=False).values()
        self._transaction.jobs([run.origin.job_id for run in runs], wait=False)
        for run in (run for run in runs if run.origin.job_id not in self._transaction.busy):
            if run.status != "running" or (may_expire and run.id not in self._in_hand.own):
                self._start_run(run)

    def finish(self) -> Batch:
        self.batch.limits = self.limiter.save()
        return self.batch

    def _record(self, sent: Sequence[Answered]) -> None:
        transaction, limiter = self._transaction, self.limiter
        known = [one.outbound.job for one in sent]
        jobs = transaction.jobs([job.id for job in known], wait=False, known=known)
        heeding = [limiter.counting(one.outbound.subject, one.answer.reply) for one in sent]
        taken = limiter.try_lock(chain.from_iterable(heeding))
        for one, limits in zip(sent, heeding, strict=True):
            (claimed, order, subject, _), (reply, blob) = one
            if claimed.id in transaction.busy or any(limit.id in taken for limit in limits):
                self.batch.kept_sent.append(one)
                continue
            job = jobs.get(claimed.id)
            # If it was purged while its request was out, nothing of the reply may be stored:
            # not its host, and not under a new job that has the same id.
            if job is None or job.salt != claimed.salt:
                continue
            if limits:
                limiter.answered(subject, reply, order.claimed_at)
            if job.payload is None:  # forgotten while its request was out
                reply, blob = reply.model_copy(update={"result": None}), None
            try:
                step = send.record(job, order.token, reply, transaction.now, self._policy(job.kind))
            except _DAMAGE as error:
                self._set_aside(job.id, described(error))
                continue
            jobs[job.id] = self._append(job, step)
            if blob is not None and reply.result:
                transaction.put_blob(job.id, reply.result, _role(reply), blob)

    def _advance(self, job: Job) -> None:
        try:
            step = send.advance(job, self._transaction.now, self._policy(job.kind))
        except _DAMAGE as error:
            self._set_aside(job.id, described(error))
        else:
            self._apply(job, step)

    def _claim_all(self, jobs: Sequence[Job]) -> None:
        """The plan read the limits with no lock, so each is asked again under one."""
        limiter, subjects = self.limiter, [Subject.of(job) for job in jobs]
        counting = [limiter.counting(subject) for subject in subjects]
        taken = limiter.try_lock(chain.from_iterable(counting))
        blobs = self._transaction.blobs([(job.id, ref) for job in jobs for ref in _refs(job)])
        contents, claimed = [_content(job, blobs) for job in jobs], []
        for job, subject, limits, content in zip(jobs, subjects, counting, contents, strict=True):
            if limits and not self._may_send(limits, taken):
                continue
            try:
                step = self._claim(job, limits, content)
            except _DAMAGE as error:
                self._set_aside(job.id, described(error))
                continue
            self._apply(job, step)
            if step.status in ("claimed", "polling"):
                limiter.count(subject, limits)
                claimed.append((step.job, subject, content))
        self.batch.orders = [
            Outbound(job, self._order(job, content), subject, limiter.address(subject))
            for job, subject, content in claimed
        ]

    def _may_send(self, limits: Sequence[Limit], taken: set[str]) -> bool:
        if any(limit.id in taken for limit in limits):
            return False
        return all(self.limiter.room(limit) for limit in limits if limit.scope == "host")

    def _claim(self, job: Job, limits: Sequence[Limit], content: _Content) -> Step:
        now, (payload, _, damaged) = self._transaction.now, content
        if not job.is_due(now):
            return Step(job, (), "skipped")
        if damaged:
            return control.reject(job, now, f"its stored {damaged} is damaged")
        if limits and (deferred := self.limiter.defer(job, limits)):
            return deferred
        method = self._setup.config.kind(job.kind).method_for(payload) if payload else None
        endpoint = self._setup.endpoints.get(job.kind)
        return send.claim(job, now, self._policy(job.kind), method=method, endpoint=endpoint)

    def _order(self, job: Job, content: _Content) -> Order:
        assert job.claim
        assert job.claim.token
        conditional = job.result and self._setup.config.kind(job.kind).conditional
        earlier = self._transaction.blob(job.id, job.result) if conditional else None
        return Order(
            kind=job.kind,
            token=job.claim.token,
            idempotency_key=job.idempotency_key,
            payload=content.payload,
            ticket=content.ticket,
            claimed_at=self._transaction.now,
            started=self._started,
            unsent=job.unsent,
            trace=job.trace,
            result=job.result,
            last_result=result_head(earlier),
            job=None if self._setup.sender.is_apart else job,
        )

    def _start_run(self, run: HandlerRun) -> None:
        now, policy = self._transaction.now, self._policy(run.origin.kind)
        if run.due_at is None or now < run.due_at:
            due.reschedule_run(self._transaction.session, run.id, run.due_at)
            return
        run = self._append_to_run(run, handler_run.start(run, now, policy))
        if run.status != "running":
            return
        try:
            completion = completion_for(self._transaction, self._setup.config, run)
        except (*_DAMAGE, AssertionError, DamagedEvent):
            verdict = HandlerResult("failed", "what is stored of its job is damaged", final=True)
            self._append_to_run(run, handler_run.finish(run, verdict, now, policy))
        else:
            self.batch.started.append(Started(run, completion))

    def _finish_runs(self, handled: Sequence[Handled]) -> None:
        transaction = self._transaction
        runs = transaction.runs([done.run.id for done in handled], wait=False)
        for done in handled:
            run, verdict, effects = done
            if run.id in transaction.busy:
                self.batch.kept_handled.append(done)
            if run.id not in runs or runs[run.id].version != run.version:
                continue  # else it was purged, or presumed lost and has been or will be run again
            policy = self._policy(run.origin.kind)
            self._append_to_run(run, handler_run.finish(run, verdict, transaction.now, policy))
            enqueue.enqueue(transaction, self._setup.config, list(effects.requests))
            if effects.prune:
                transaction.flush()
                erasure.prune_jobs(transaction, [run.origin.job_id], effects.prune)

    def _due(self, ids: Sequence[str]) -> dict[str, Job]:
        """The jobs that the schedule names. Any that it should not name are taken off it."""
        jobs = self._transaction.jobs(ids, wait=False)
        for id in [id for id, job in jobs.items() if job.guarded]:
            due.reschedule(self._transaction.session, id, None)
            del jobs[id]
        return jobs

    def _set_aside(self, job_id: str, cause: str) -> None:
        self.batch.damaged[job_id] = cause
        due.reschedule(self._transaction.session, job_id, None)

    def _apply(self, job: Job, step: Step) -> None:
        if step.events:
            self._append(job, step)
        else:  # the schedule disagrees with the job, and would name it again and again
            due.reschedule(self._transaction.session, job.id, job)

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


def _content(job: Job, blobs: Blobs) -> _Content:
    (payload_ref, ticket_ref), payload = _refs(job), None
    if payload_ref and job.payload:
        payload = _payload_of(payload_ref, blobs.get((job.id, payload_ref)))
        if payload is None:
            return _Content(damaged="payload")
    if not job.claim:
        return _Content(payload)
    try:
        return _Content(payload, blobs[job.id, ticket_ref].decode() if ticket_ref else "")
    except (KeyError, UnicodeDecodeError):
        return _Content(damaged="ticket")


def _payload_of(ref: str, data: bytes | None) -> Payload | None:
    try:
        payload = Payload.load(data or b"")
        return payload if payload.ref == ref else None
    except _DAMAGE:
        return None


def _role(reply: Reply) -> str:
    # Errors are counted apart from results, so a bad day cannot push good results out of `keep`.
    if reply.outcome == Outcome.PENDING:
        return "ticket"
    return "result" if reply.outcome in (Outcome.OK, Outcome.DEGRADED) else "error"
