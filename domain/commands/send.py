"""Sending a job: claims, replies and the passing of time, turned into events."""

from datetime import datetime

from retryledger.domain import events as ev
from retryledger.domain.commands import schedule
from retryledger.domain.commands.step import Draft, Status, Step, status_of
from retryledger.domain.job import FINISHED, Claim, Job
from retryledger.domain.outcomes import SUCCESSES, Outcome, Reply
from retryledger.domain.policy import Policy, grown
from retryledger.domain.retry_rules import Decision, decide, is_gone, keeps_polling, poll_wait
from retryledger.domain.text import shown_url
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
    if not draft.job.is_due(draft.now):
        return draft.done("skipped", "it is not due")
    if draft.job.claim:
        expires_at = after(draft.now, policy.claim_timeout)
        draft.add(ev.PollStarted, token=_next_token(draft), expires_at=expires_at)
        return draft.done("polling")
    if schedule.hold(draft, policy):
        return draft.done("deferred", draft.job.reason)
    add_claim(draft, policy, method, endpoint=endpoint and shown_url(endpoint))
    return draft.done("claimed")


def add_claim(draft: Draft, policy: Policy, method: str | None, **fields: str | None) -> None:
    """Claim the job, for a worker or a guard. `fields` are any others of the event Claimed."""
    draft.add(
        ev.Claimed,
        token=_next_token(draft),
        expires_at=after(draft.now, policy.claim_timeout),
        method=method,
        budget=policy.budget,
        forced=draft.job.forced,
        max_attempts=policy.max_attempts,
        **fields,
    )


def _next_token(draft: Draft) -> str:
    """The time keeps it apart from the tokens of a purged job that had the same id."""
    return f"{draft.job.version + 1}-{to_micros(draft.now):x}"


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
    schedule.rewind(draft, policy)
    job = draft.job
    if job.awaits_cron and job.ordering_key and job.is_due(draft.now):
        draft.add(ev.Placed, priority=job.priority, ordering_key=job.ordering_key)
        return "applied"
    if job.claim:
        if job.claim.token is None or draft.now < job.claim.due_at:
            return "skipped"
        lost = Outcome.TIMEOUT if job.claim.poll_deadline else Outcome.CLAIM_EXPIRED
        reply = Reply(outcome=lost, detail="the worker did not report in time")
        return _record(draft, job.claim, reply, policy)
    if job.follow_up_at:
        content = schedule.Content(job.payload, job.depth, job.trace)
        if schedule.requeue_for_change(draft, policy, content):
            return "queued"
    if job.state not in FINISHED:
        return "skipped"
    schedule.postpone_follow_up(draft, policy)
    schedule.reschedule(draft, policy)
    if (due_at := draft.job.recur_at) and draft.now >= due_at:
        content = schedule.Content(job.payload, job.depth)  # a new run is a trace of its own
        schedule.requeue(draft, policy, "schedule", due_at, content)
        return "queued"
    return "applied" if draft.events else "skipped"


def _record(draft: Draft, held: Claim, reply: Reply, policy: Policy) -> Status:
    if reply.outcome in SUCCESSES:
        return settle(draft, reply, policy)
    now = draft.now
    if reply.outcome == Outcome.UNKNOWN:
        reply = reply.model_copy(update={"outcome": Outcome.UNEXPECTED})
    if held.poll_deadline is None and reply.outcome == Outcome.PENDING:
        deadline = after(now, policy.poll_deadline)
        poll_at = _poll_at(draft, reply, policy, policy.poll_min, deadline)
        draft.add(ev.Accepted, reply=reply, poll_at=poll_at, deadline=deadline)
        return "accepted"
    if held.poll_deadline and keeps_polling(reply, policy):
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
        draft.add(ev.Succeeded, reply=reply, recur_at=schedule.recurrence(draft, policy))
    else:
        _fail(draft, reply, policy, decision or decide(draft.job, reply, draft.now, policy))
    status = status_of(draft.events[-1])
    schedule.postpone_follow_up(draft, policy)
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
    again = {"reply": reply, "reason": reason, "due_at": due_at, "new_key": new_key}
    if action in ("retry", "resend"):
        draft.add(ev.RetryScheduled, counted=action == "retry", **again)
    elif action in ("defer", "open_circuit"):
        draft.add(ev.Deferred, hold="retry_after" if action == "defer" else "circuit", **again)
    else:
        draft.add(
            ev.Failed,
            ending=action,
            reply=reply,
            reason=reason,
            not_before=due_at if wait else None,
            recur_at=None if is_gone(reply, policy) else schedule.recurrence(draft, policy),
        )
