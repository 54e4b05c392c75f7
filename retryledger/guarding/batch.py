"""One transaction's share of the guarded calls."""

from collections.abc import Callable, Sequence

from retryledger.adapters.config.settings import Config
from retryledger.adapters.store.unit_of_work import Transaction
from retryledger.domain.commands import guard
from retryledger.domain.commands.enqueue import create
from retryledger.domain.commands.guard import Refusal, Try
from retryledger.domain.commands.step import Step
from retryledger.domain.events import RefusalReason
from retryledger.domain.job import Job
from retryledger.domain.outcomes import Outcome
from retryledger.domain.text import guarded_url
from retryledger.guarding.call import Call
from retryledger.services.limiter import Limiter, Subject

Errand = tuple[Callable[["ErrandBatch", Call], None], Call]
"""A method of ErrandBatch, and the call to give it."""


class ErrandBatch:
    """It runs the errands in order, and changes nothing outside a transaction that may be rerun."""

    def __init__(self, transaction: Transaction, config: Config, errands: Sequence[Errand]) -> None:
        self.answers: dict[Call, Refusal | Try] = {}
        self.jobless: list[Call] = []
        """The calls that were sent, and that no job's history has counted."""
        self._transaction = transaction
        self._limiter = Limiter(transaction, config)
        # Jobs are locked before limits, as by every other writer.
        ids = {call.id for _, call in errands if call.id}
        self.jobs: dict[str, Job | None] = dict.fromkeys(ids) | transaction.jobs(ids)
        """Each job that it has looked at, as it leaves it."""
        self._limiter.lock([self._subject(call) for _, call in errands if call.is_limited])
        for errand, call in errands:
            errand(self, call)
        self._limiter.save()

    def ask(self, call: Call) -> None:
        """Decide whether the call may leave."""
        if not call.gave_up:
            self.answers[call] = self._answer(call)

    def end(self, call: Call) -> None:
        assert call.reply
        job, tried = self.jobs.get(call.id or ""), call.tried
        reply = call.reply.model_copy(update={"duration": round(max(call.elapsed, 0.0), 6)})
        if call.is_limited and tried is call.answer:
            self._limiter.answered(self._subject(call), reply, tried.sent_at)
        if job is None:  # it was purged, if the call has a claim
            tried = tried._replace(token=None, joined=None)
        is_for_a_job = call.id and (tried.is_counted or not _is_left_out(call))
        if is_for_a_job and guard.concerns(job, tried, reply, call.policy):
            now = self._transaction.now
            self._append(guard.settle(self._job(call), tried, reply, now, call.policy))
        elif not reply.unsent:
            self.jobless.append(call)

    def name(self, call: Call) -> None:
        """What a warning names needs a job, so that an operator can give it to `retry`."""
        self._job(call)

    def slow(self, call: Call) -> None:
        now, enforced = self._transaction.now, call.would_stop is None
        self._append(guard.slow(self._job(call), now, call.policy, call.site, enforced=enforced))

    def _answer(self, call: Call) -> Refusal | Try:
        job, now, policy = self.jobs.get(call.id or ""), self._transaction.now, call.policy
        refusal = job and guard.refusal(job, now, policy)
        # A long poll is never held, though others that make the same request may be.
        if refusal and not (refusal.reason == "backoff" and call.is_jobless):
            return refusal
        wait = self._limiter.admit(self._subject(call)) if call.is_limited else None
        if wait and not guard.is_lifted(job):
            reason: RefusalReason = "rate" if wait.cause == "retry_after" else wait.cause
            return Refusal(reason, wait.until, wait.reason)
        tried = Try(now, call.method, call.site)
        if call.id and guard.must_claim(job, policy) and not refusal:
            step, tried = guard.admit(self._job(call), tried, policy)
            self._append(step)
        return tried

    def _subject(self, call: Call) -> Subject:
        url = guarded_url(call.url, self._transaction.secret)
        return Subject(call.kind, url, call.method, policy=call.policy)

    def _job(self, call: Call) -> Job:
        assert call.id
        return self.jobs[call.id] or self._append(
            create(
                call.url,
                self._transaction.now,
                kind=call.kind,
                key=call.key,
                id=call.id,
                guarded=True,
                site=call.site,
                secret=self._transaction.secret,
            )
        )

    def _append(self, step: Step) -> Job:
        job = self.jobs[step.job.id] = self._transaction.append(step).job
        return job


def _is_left_out(call: Call) -> bool:
    """A reply that only observing has let happen changes no job. Any other success ends one."""
    if call.would_stop and call.would_stop.reason != "slowed":
        return True
    return call.is_jobless and call.reply is not None and call.reply.outcome is not Outcome.OK
