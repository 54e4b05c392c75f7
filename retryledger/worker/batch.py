"""One turn of a worker: store what has finished and claim what is next, in one commit."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from retryledger.adapters.config.settings import Config
from retryledger.adapters.http.request_builder import method_of
from retryledger.adapters.http.sender import Answer, Order, Sender
from retryledger.adapters.payloads import Payload
from retryledger.adapters.store.unit_of_work import Appended, Transaction
from retryledger.domain import handler_run
from retryledger.domain.commands import send
from retryledger.domain.commands.step import Step
from retryledger.domain.events import Event, Failed, Succeeded
from retryledger.domain.handler_run import HandlerRun
from retryledger.domain.hosts import Gate
from retryledger.domain.job import Job
from retryledger.domain.outcomes import Outcome, Reply
from retryledger.handlers import Handler
from retryledger.services import enqueue, retention
from retryledger.worker.handler_runner import Handled, Started, completion_for
from retryledger.worker.host_limits import Gates
from retryledger.worker.scheduler import Pick, Plan


class Sent(NamedTuple):
    order: Order
    answer: Answer


@dataclass
class Turn:
    """What a turn committed. Nothing in it may be acted on before the commit."""

    orders: list[tuple[Order, str]] = field(default_factory=list)
    """Each with the host that it goes to."""
    started: list[Started] = field(default_factory=list)
    journal: list[Appended] = field(default_factory=list)
    handled: list[tuple[HandlerRun, Event]] = field(default_factory=list)
    gates: list[tuple[Gate, Gate]] = field(default_factory=list)


@dataclass(frozen=True)
class Desk:
    """What a worker brings to every turn."""

    config: Config
    sender: Sender
    handlers: dict[str, dict[str, Handler]]

    def gates(self, transaction: Transaction) -> Gates:
        return Gates(transaction, self.config, self.sender)


def take_turn(
    transaction: Transaction,
    desk: Desk,
    sent: Sequence[Sent],
    handled: Sequence[Handled],
    plan: Callable[[Transaction, Gates], Plan | None],
) -> Turn:
    taker = _Taker(transaction, desk)
    # Results first: one that arrived in time must not lose to its own claim's expiry.
    taker.record(sent)
    taker.finish_runs(handled)
    if made := plan(transaction, taker.gates):
        taker.tend(made.tend)
        taker.claim(made.picks)
        taker.start_runs(made.runs)
    taker.turn.gates = taker.gates.save()
    return taker.turn


class _Taker:
    def __init__(self, transaction: Transaction, desk: Desk) -> None:
        self.turn = Turn(journal=transaction.journal)
        self.gates = desk.gates(transaction)
        self._transaction = transaction
        self._desk = desk
        self._now = transaction.now
        self._started = time.monotonic()
        self._policy = desk.config.policy_for

    def record(self, sent: Sequence[Sent]) -> None:
        jobs = self._transaction.jobs([order.job_id for order, _ in sent])
        for order, (reply, blob) in sent:
            job = jobs[order.job_id]
            self.gates.answered(job, order.claimed_at, reply)
            if job.payload is None:  # forgotten while its request was out
                reply, blob = reply.model_copy(update={"result": None}), None
            step = send.record(job, order.token, reply, self._now, self._policy(job.kind))
            jobs[job.id] = self._append(job, step).job
            if blob is not None and reply.result:
                self._transaction.put_blob(job.id, reply.result, _role(reply), blob)

    def tend(self, ids: Sequence[str]) -> None:
        for job in self._transaction.jobs(ids).values():
            self._append(job, send.advance(job, self._now, self._policy(job.kind)))

    def claim(self, picks: Sequence[Pick]) -> None:
        jobs = self._transaction.jobs([pick.job_id for pick in picks])
        blobs = self._transaction.blobs(
            [(id, ref) for id, job in jobs.items() for ref in _needs(job)]
        )
        for job_id, host in picks:
            job = jobs[job_id]
            data, *ticket = (blobs.get((job_id, ref or "")) for ref in _needs(job))
            payload = None if data is None else Payload.load(data)
            method = method_of(self._desk.config.kind(job.kind), payload) if payload else None
            step = send.claim(job, self._now, self._policy(job.kind), method=method)
            held = self._append(job, step).job.claim
            if step.status not in ("claimed", "polling") or not (held and held.token):
                continue
            self.gates.claimed(host)
            order = Order(
                job_id=job_id,
                kind=job.kind,
                token=held.token,
                idempotency_key=step.job.idempotency_key,
                payload=payload,
                ticket=(ticket[0] or b"").decode() if ticket else None,
                claimed_at=self._now,
                started=self._started,
            )
            self.turn.orders.append((order, host))

    def start_runs(self, ids: Sequence[str]) -> None:
        for run in self._transaction.runs(ids).values():
            if run.due_at and run.due_at <= self._now:
                event = handler_run.start(run, self._now, self._policy(run.origin.kind))
                run = self._append_to_run(run, event)
                if run.status == "running":
                    completion = completion_for(self._transaction, self._desk.config, run)
                    self.turn.started.append(Started(run, completion))

    def finish_runs(self, handled: Sequence[Handled]) -> None:
        transaction = self._transaction
        runs = transaction.runs([done.run.id for done in handled])
        for run, verdict, effects in handled:
            if runs[run.id].version != run.version:
                continue  # it was presumed lost, and has been or will be run again
            policy = self._policy(run.origin.kind)
            self._append_to_run(run, handler_run.finish(run, verdict, self._now, policy))
            enqueue.enqueue(transaction, self._desk.config, list(effects.requests))
            if effects.prune:
                transaction.flush()
                retention.prune_jobs(transaction, [run.origin.job_id], effects.prune)

    def _append(self, before: Job, step: Step) -> Step:
        self._transaction.append(step)
        for name in self._desk.handlers.get(before.kind, ()):
            for event in step.events:
                if isinstance(event, Succeeded | Failed):
                    self._transaction.schedule(handler_run.schedule(before, event, name))
        return step

    def _append_to_run(self, run: HandlerRun, event: Event) -> HandlerRun:
        run = self._transaction.append_to_run(run.id, event)
        self.turn.handled.append((run, event))
        return run


def _needs(job: Job) -> tuple[str | None, ...]:
    """The payload for the job's next request and, if that is a poll, the ticket."""
    return (job.claim.payload, job.claim.ticket) if job.claim else (job.payload,)


def _role(reply: Reply) -> str:
    # Errors are counted apart from results, so a bad day cannot push good results out of `keep`.
    if reply.outcome == Outcome.PENDING:
        return "ticket"
    return "result" if reply.outcome in (Outcome.OK, Outcome.DEGRADED) else "error"
