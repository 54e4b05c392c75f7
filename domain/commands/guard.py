"""A guarded job: whether its caller's next try may leave, and what a reply makes of it.

The caller's own client sends every request, so nothing here ever makes one due. A job exists
only once its request has failed, or if the policy counts successes against a budget.
"""

from datetime import datetime
from typing import NamedTuple

from retryledger.domain import events as ev
from retryledger.domain.commands.enqueue import hold, request
from retryledger.domain.commands.step import Draft, Step
from retryledger.domain.job import Job
from retryledger.domain.outcomes import FAILURES, SUCCESSES, Outcome, Reply
from retryledger.domain.policy import Policy
from retryledger.domain.retry_rules import budget_frees_at, decide, poll_wait
from retryledger.domain.states import FINISHED
from retryledger.domain.text import plural
from retryledger.domain.time import after, to_micros


class Refusal(NamedTuple):
    reason: ev.RefusalReason
    run_at: datetime
    why: str


class Try(NamedTuple):
    """A request that has left, and how its job counted it, if it did."""

    sent_at: datetime
    method: str | None = None
    token: str | None = None
    """Its claim."""
    joined: int | None = None
    """The version of the event by which it joined another caller's claim."""

    @property
    def is_counted(self) -> bool:
        return self.token is not None or self.joined is not None


def catch_up(job: Job, now: datetime, policy: Policy) -> Step:
    """Do what time alone has made due: end a lost claim, and an episode that nobody pursues."""
    draft = Draft(job, now)
    _catch_up(draft, policy)
    return draft.done("applied" if draft.events else "skipped")


def refusal(job: Job, now: datetime, policy: Policy) -> Refusal | None:
    """Why a try may not leave now, if it may not."""
    job = catch_up(job, now, policy).job
    if job.paused or job.pausing:
        return Refusal("paused", after(now, policy.max_delay), "an operator has paused it")
    if job.forced:
        return None
    holds = []
    if (frees_at := budget_frees_at(job, policy)) and frees_at > now:
        why = f"its budget of {plural(policy.budget or 0, 'request')} in 24 h is used up"
        holds.append(Refusal("budget", frees_at, why))
    if job.state not in FINISHED:
        if job.not_before and job.not_before > now:
            holds.append(Refusal("retry_after", job.not_before, "the server asked it to wait"))
        last = job.last_reply and (job.last_reply.brief() or job.last_reply.outcome)
        failing = f"it keeps failing ({last})"
        if job.due_at > now and job.hold != "budget":
            holds.append(Refusal("backoff", job.due_at, failing))
        elif job.claim and job.failures >= policy.free_tries:
            until = after(now, policy.backoff(job.failures))
            holds.append(Refusal("backoff", until, f"{failing}, and another try is out"))
    return max(holds, key=lambda each: each.run_at, default=None)


def admit(job: Job, now: datetime, policy: Policy, method: str | None = None) -> tuple[Step, Try]:
    """Count a try for which there is no `refusal`. Store the events before it leaves."""
    draft = Draft(job, now)
    _catch_up(draft, policy)
    # Callers that overlap are not retrying each other, so one blip must not make them queue.
    if draft.offer(ev.Joined, method=method, budget=policy.budget):
        return draft.done("claimed"), Try(draft.now, method, joined=draft.job.version)
    _reopen(draft)
    token = f"{draft.job.version + 1}-{to_micros(draft.now):x}"
    draft.add(
        ev.Claimed,
        token=token,
        expires_at=after(draft.now, policy.claim_timeout),
        method=method,
        budget=policy.budget,
        forced=draft.job.forced,
        max_attempts=policy.max_attempts,
    )
    return draft.done("claimed"), Try(draft.now, method, token=token)


def settle(job: Job, tried: Try, reply: Reply, now: datetime, policy: Policy) -> Step:
    """Record how a try ended. An unknown outcome is neither a success nor a failure."""
    draft = Draft(job, now)
    # A reply may be stored well after it came, as when the store was down.
    ended_at = min(draft.now, after(tried.sent_at, reply.duration or 0))
    if tried.token is None:
        _report(draft, tried, reply, ended_at, policy)
    elif job.claim and job.claim.token == tried.token:
        _end_claim(draft, reply, ended_at, policy)
    elif reply.outcome in SUCCESSES:
        # Otherwise a call that always outlasts its claim could never end its episode.
        draft.add(ev.Reported, sent_at=tried.sent_at, reply=reply, late=True)
    else:
        draft.add(ev.LateReply, token=tried.token, reply=reply)
    return draft.done("applied", draft.job.reason)


def lift(job: Job, now: datetime, *, force: bool = False, by: str | None = None) -> Step:
    """An operator's `retry`: the next try goes, and the free tries start again."""
    policy = Policy.of("guard", budget=job.budget)
    draft = Draft(job, now)
    if job.claim:
        _catch_up(draft, policy)
    if draft.job.state in FINISHED and not force:
        return draft.done("skipped", "it is guarded, and its episode is over")
    step = request(draft.job, now, policy, trigger="explicit", force=force, by=by)
    return Step(step.job, (*draft.events, *step.events), step.status, step.reason)


def _catch_up(draft: Draft, policy: Policy) -> None:
    held = draft.job.claim
    if held and draft.now >= held.due_at:
        lost = Reply(outcome=Outcome.CLAIM_EXPIRED, detail="its caller did not report in time")
        _end_claim(draft, lost, held.due_at, policy)
    if draft.now >= after(draft.job.due_at, policy.abandon_after):
        draft.offer(ev.Abandoned)


def _reopen(draft: Draft) -> None:
    if draft.job.state in FINISHED:
        draft.add(ev.Requeued, trigger="explicit", due_at=draft.now, by="its caller")


def _end_claim(draft: Draft, reply: Reply, ended_at: datetime, policy: Policy) -> None:
    job = draft.job
    if reply.outcome in SUCCESSES:
        draft.add(ev.Succeeded, reply=reply)
    elif reply.outcome in FAILURES:
        due_at, reason = _backoff(job, reply, ended_at, policy)
        draft.add(ev.RetryScheduled, reply=reply, reason=reason, due_at=due_at)
        asked = _asked_until(job, reply, ended_at, policy)
        if asked and asked >= due_at:
            why = "the server asked it to wait"
            draft.add(ev.Deferred, hold="retry_after", reason=why, due_at=asked)
        hold(draft, policy)
    else:
        wait = policy.backoff(job.failures) if job.failures else 0
        due_at = max(job.due_at, after(ended_at, wait))
        draft.add(
            ev.RetryScheduled, reply=reply, reason="it was cut off", due_at=due_at, counted=False
        )
    if draft.job.pausing:
        draft.add(ev.Paused)


def _report(draft: Draft, tried: Try, reply: Reply, ended_at: datetime, policy: Policy) -> None:
    verdict: dict[str, object] = {}
    if reply.outcome in FAILURES:
        _catch_up(draft, policy)
        _reopen(draft)
        job = draft.job
        verdict["not_before"] = _asked_until(job, reply, ended_at, policy)
        # Requests that were out together failed for one reason, so they earn one wait.
        if job.failures < policy.free_tries or tried.sent_at >= job.due_at:
            due_at, reason = _backoff(job, reply, ended_at, policy)
            verdict |= {"counted": True, "due_at": due_at, "reason": reason}
    draft.add(
        ev.Reported,
        sent_at=tried.sent_at,
        reply=reply,
        method=tried.method,
        joined=tried.joined,
        budget=policy.budget,
        **verdict,
    )
    if verdict and not draft.job.claim and not draft.job.paused:
        hold(draft, policy)


def _backoff(job: Job, reply: Reply, ended_at: datetime, policy: Policy) -> tuple[datetime, str]:
    """Unlike a worker's, a reply that names a wait is a failure too, so its waits grow."""
    plain = Reply(outcome=reply.outcome, status=reply.status, should_retry=reply.should_retry)
    action, wait, reason = decide(job, plain, ended_at, policy)
    if action not in ("retry", "open_circuit"):
        wait = policy.abandon_after  # a guard cannot make its caller give up, only wait
    due_at = after(ended_at, wait)
    return max(job.due_at, due_at) if job.failures else due_at, reason


def _asked_until(job: Job, reply: Reply, ended_at: datetime, policy: Policy) -> datetime | None:
    """With no jitter, since a client that waits exactly as it was told has to get through."""
    wait = poll_wait(job, reply, policy.model_copy(update={"jitter": 0.0}))
    return max(after(ended_at, wait), job.not_before or ended_at) if wait else None
