"""One transaction's share of the guarded calls: those that have ended, and those that ask."""

from collections.abc import Sequence
from typing import NamedTuple

from retryledger.adapters.config.settings import Config
from retryledger.adapters.store import guard_state
from retryledger.adapters.store.unit_of_work import Transaction
from retryledger.domain.commands import guard
from retryledger.domain.commands.enqueue import create
from retryledger.domain.commands.guard import Refusal, Try
from retryledger.domain.commands.step import Step
from retryledger.domain.job import Job
from retryledger.domain.outcomes import Outcome
from retryledger.domain.policy import Policy
from retryledger.domain.time import after
from retryledger.guarding.call import Call, Stop
from retryledger.guarding.counts import stored_url
from retryledger.services.limiter import Limiter, Subject

_IDLE_JOBS_AT_ONCE = 500


class Warned(NamedTuple):
    """What a warning has named. It needs a job, so that an operator can give it to `retry`."""

    id: str
    stop: Stop
    policy: Policy


class Batch:
    """It changes nothing outside its transaction, which may be run again."""

    def __init__(
        self,
        transaction: Transaction,
        config: Config,
        calls: Sequence[Call],
        more: Sequence[str] = (),
    ) -> None:
        """It takes the locks that the calls and `more` jobs need, in every writer's order."""
        self.answers: dict[Call, Refusal | Try] = {}
        self._transaction = transaction
        self._limiter = Limiter(transaction, config)
        ids = {*(call.id for call in calls if call.id), *more}
        self.jobs: dict[str, Job | None] = dict.fromkeys(ids) | transaction.jobs(ids)
        """Each job that it has looked at, as it leaves it."""
        if transaction.writing:
            self._limiter.lock([self._subject(call) for call in calls if call.is_limited])

    def answer(self, call: Call) -> None:
        """In a read, a call that needs a write is left unanswered."""
        job, now, policy = self.jobs.get(call.id or ""), self._transaction.now, call.policy
        refusal = job and guard.refusal(job, now, policy)
        # A long poll is never held, though others that make the same request may be.
        if refusal and not (refusal.reason == "backoff" and call.is_jobless):
            self.answers[call] = refusal
            return
        must_claim = call.id is not None and guard.must_claim(job, policy) and not refusal
        if not self._transaction.writing and (must_claim or call.is_limited):
            return
        is_lifted = guard.is_lifted(job)
        if call.is_limited and (wait := self._limiter.admit(self._subject(call))) and not is_lifted:
            reason = "rate" if wait.cause == "retry_after" else wait.cause
            self.answers[call] = Refusal(reason, wait.until, wait.reason)
            return
        tried = Try(now, call.method, call.site)
        if must_claim:
            step, tried = guard.admit(job or self._job_for(call), tried, policy)
            self._append(step)
        self.answers[call] = tried

    def leave(self, call: Call, tried: Try | None) -> bool:
        """Take note of how a call ended. Returns whether it is now in a job's history."""
        assert call.reply
        job, reply = self.jobs.get(call.id or ""), call.timed_reply()
        if call.is_limited and tried:
            self._limiter.answered(self._subject(call), reply, tried.sent_at)
        if tried is None or job is None:  # it was purged, if the call has a claim
            tried = call.unasked()
        if call.id is None or (call.is_jobless and _is_left_out(call, tried)):
            return False
        if not guard.concerns(job, tried, reply, call.policy):
            return False
        job = job or self._job_for(call)
        self._append(guard.settle(job, tried, reply, self._transaction.now, call.policy))
        return True

    def name(self, warned: Warned) -> None:
        id, stop, policy = warned
        job = self.jobs[id] or self._create(id, stop.kind, stop.url, stop.site)
        if stop.reason == "slowed":
            now = self._transaction.now
            self._append(guard.slow(job, now, policy, stop.site, enforced=stop.enforced))

    def save(self) -> None:
        if self._transaction.writing:
            self._limiter.save()

    def _subject(self, call: Call) -> Subject:
        url = stored_url(self._transaction.secret, call.url)
        return Subject(call.kind, url, call.method, policy=call.policy)

    def _job_for(self, call: Call) -> Job:
        assert call.id
        return self._create(call.id, call.kind, call.url, call.site, call.key)

    def _create(
        self, id: str, kind: str, url: str, site: str | None, key: str | None = None
    ) -> Job:
        now, secret = self._transaction.now, self._transaction.secret
        step = create(url, now, kind=kind, key=key, id=id, guarded=True, site=site, secret=secret)
        self._append(step)
        return step.job

    def _append(self, step: Step) -> None:
        self.jobs[step.job.id] = self._transaction.append(step).job


def answer(transaction: Transaction, config: Config, calls: Sequence[Call]) -> Batch:
    batch = Batch(transaction, config, calls)
    for call in calls:
        batch.answer(call)
    batch.save()
    return batch


def idle_jobs(transaction: Transaction, policies: dict[str, Policy]) -> dict[str, Policy]:
    """The jobs whose callers have stopped trying."""
    found: dict[str, Policy] = {}
    for kind, policy in policies.items():
        before = after(transaction.now, -policy.abandon_after)
        ids = guard_state.idle_jobs(transaction.session, kind, before, _IDLE_JOBS_AT_ONCE)
        found |= dict.fromkeys(ids, policy)
    return found


def finish(transaction: Transaction, idle: dict[str, Policy]) -> None:
    for id, job in transaction.jobs(idle).items():
        transaction.append(guard.catch_up(job, transaction.now, idle[id]))


def _is_left_out(call: Call, tried: Try) -> bool:
    """A success still ends a run of failures, unless only observing let it happen."""
    assert call.reply
    is_news = call.reply.outcome is Outcome.OK and not call.refusal
    return not (tried.is_counted or is_news)
