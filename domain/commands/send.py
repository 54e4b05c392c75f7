"""Sending a job: claims, replies and the passing of time, turned into events."""

from datetime import datetime

from retryledger.domain import events as ev
from retryledger.domain.commands.enqueue import Content, change_due_at, hold, requeue, shown_url
from retryledger.domain.commands.schedule import recurrence, reschedule
from retryledger.domain.commands.step import Draft, Status, Step, status_of
from retryledger.domain.job import Claim, Job
from retryledger.domain.outcomes import SUCCESSES, Outcome, Reply
from retryledger.domain.policy import Policy, grown
from retryledger.domain.retry_rules import (
    Decision,
    decide,
    is_gone,
    keeps_polling,
    poll_wait,
    throttled_until,
)
from retryledger.domain.states import FINISHED
from retryledger.domain.time import after, spoken, to_micros

_TAKEN = SUCCESSES | {Outcome.PENDING}


def advance(job: Job, now: datetime, policy: Policy) -> Step:
    """Do what time alone has made due: expire a claim, fire a follow-up or a recurrence."""
    draft = Draft(job, now)
    status = _advance(draft, policy)
    return draft.done(status, draft.job.reason)


def claim(
    job: Job,
    now: datetime,
    policy: Policy,
    *,
    method: str | None = None,
    endpoint: str | None = None,
) -> Step:
    """Advance the job, then claim it if it is due.

    If the status is "claimed" or "polling", store the events and only then make one request.
    `endpoint` is where that goes, if not to the job's URL.
    """
    draft = Draft(job, now)
    _advance(draft, policy)
    job, now = draft.job, draft.now
    if not job.is_due(now):
        return draft.done("skipped", "it is not due")
    token = f"{job.version + 1}-{to_micros(now):x}"
    expires_at = after(now, policy.claim_timeout)
    if job.claim and draft.offer(ev.PollStarted, token=token, expires_at=expires_at):
        return draft.done("polling")
    if hold(draft, policy):
        return draft.done("deferred", draft.job.reason)
    draft.add(
        ev.Claimed,
        token=token,
        expires_at=expires_at,
        method=method,
        budget=policy.budget,
        forced=job.forced,
        max_attempts=policy.max_attempts,
        endpoint=endpoint and shown_url(endpoint),
    )
    return draft.done("claimed")


def record(job: Job, token: str, reply: Reply, now: datetime, policy: Policy) -> Step:
    """Record the reply to the request that was made under `token`.

    A success still counts after its claim has expired, unless the job has been sent again.
    """
    draft = Draft(job, now)
    if job.lapsed and job.lapsed.token == token and reply.outcome in _TAKEN:
        draft.add(ev.Reclaimed)
        if job.paused:
            draft.add(ev.PauseRequested)
        job = draft.job
    if job.claim is None or job.claim.token != token:
        draft.add(ev.LateReply, token=token, reply=reply)
        return draft.done("ignored", "its claim had already ended")
    status = _record(draft, job.claim, reply, policy)
    return draft.done(status, draft.job.reason)


def _advance(draft: Draft, policy: Policy) -> Status:
    draft.rewind()
    job = draft.job
    if job.claim:
        if job.claim.token is None or draft.now < job.claim.due_at:
            return "skipped"
        lost = Outcome.TIMEOUT if job.claim.poll_deadline else Outcome.CLAIM_EXPIRED
        reply = Reply(outcome=lost, detail="the worker did not report in time")
        return _record(draft, job.claim, reply, policy)
    if job.follow_up and (due_at := change_due_at(draft, policy)):
        requeue(draft, policy, "change", due_at, Content(job.payload, None, job.depth, job.trace))
        return "queued"
    if job.state not in FINISHED:
        return "skipped"
    _postpone_follow_up(draft, policy)
    reschedule(draft, policy)
    if draft.job.recur_at and draft.now >= draft.job.recur_at:
        requeue(
            draft, policy, "schedule", draft.job.recur_at, Content(job.payload, None, job.depth)
        )
        return "queued"
    return "applied" if draft.events else "skipped"


def _record(draft: Draft, held: Claim, reply: Reply, policy: Policy) -> Status:
    now = draft.now
    if reply.outcome == Outcome.UNKNOWN:
        reply = reply.model_copy(update={"outcome": Outcome.UNEXPECTED})
    if held.poll_deadline is None and reply.outcome == Outcome.PENDING:
        deadline = after(now, policy.poll_deadline)
        poll_at = _poll_at(draft, reply, policy, policy.poll_min, deadline)
        draft.add(ev.Accepted, reply=reply, poll_at=poll_at, deadline=deadline)
        return "accepted"
    if held.poll_deadline and reply.outcome not in SUCCESSES and keeps_polling(reply, policy):
        # The deadline is checked after a poll, so a worker that was away still collects a result.
        if now < held.poll_deadline:
            wait = grown(policy.poll_min, 2, held.polls, policy.poll_max)
            poll_at = _poll_at(draft, reply, policy, wait, held.poll_deadline)
            draft.add(ev.Polled, reply=reply, poll_at=poll_at)
            return "polling"
        detail = f"no result after polling for {spoken(policy.poll_deadline)}"
        reply = Reply(outcome=Outcome.TIMEOUT, detail=detail)
    return settle(draft, reply, policy)


def settle(draft: Draft, reply: Reply, policy: Policy, decision: Decision | None = None) -> Status:
    """End the job's claim with this reply. A guard brings its own `decision` on a failure."""
    if reply.outcome in SUCCESSES:
        draft.add(ev.Succeeded, reply=reply, recur_at=recurrence(draft, policy))
    else:
        _fail(draft, reply, policy, decision or decide(draft.job, reply, draft.now, policy))
    status = status_of(draft.events[-1])
    _postpone_follow_up(draft, policy)
    if draft.job.pausing:
        draft.add(ev.Paused)
    return status


def _poll_at(
    draft: Draft, reply: Reply, policy: Policy, wait: float, deadline: datetime
) -> datetime:
    asked = poll_wait(draft.job, reply, policy)
    return max(min(after(draft.now, wait), deadline), after(draft.now, asked))


def _fail(draft: Draft, reply: Reply, policy: Policy, decision: Decision) -> None:
    action, wait, reason = decision
    due_at = after(draft.now, wait)
    # Under the old key, the server would only point again at the work that it has failed.
    new_key = reply.outcome == Outcome.REMOTE_FAILED
    if action in ("retry", "resend"):
        counted = action == "retry"
        draft.add(
            ev.RetryScheduled,
            reply=reply,
            reason=reason,
            due_at=due_at,
            counted=counted,
            new_key=new_key,
        )
    elif action in ("defer", "open_circuit"):
        hold = "retry_after" if action == "defer" else "circuit"
        draft.add(
            ev.Deferred, hold=hold, reply=reply, reason=reason, due_at=due_at, new_key=new_key
        )
    else:
        draft.add(
            ev.Failed,
            ending=action,
            reply=reply,
            reason=reason,
            not_before=due_at if wait else None,
            recur_at=None if is_gone(reply, policy) else recurrence(draft, policy),
        )


def _postpone_follow_up(draft: Draft, policy: Policy) -> None:
    job = draft.job
    if job.follow_up_at and job.state in FINISHED:
        until = throttled_until(job, policy)
        if until > job.follow_up_at:
            draft.add(ev.FollowUpPostponed, due_at=until)
