"""What a policy makes of a failure or a request: whether, how long, and why. No events here."""

import zlib
from datetime import datetime
from typing import Literal, NamedTuple

from retryledger.domain.job import Ending, Job, State
from retryledger.domain.outcomes import FAILURES, TRANSIENT, Outcome, Reply
from retryledger.domain.policy import Policy, grown
from retryledger.domain.replies import is_lasting_redirect
from retryledger.domain.time import DAY, EPOCH, MICROSECOND, after, spoken

_LONGEST_SPREAD = 300.0
_LONGEST_LOCAL_WAIT = 3600.0


class Decision(NamedTuple):
    action: Literal["retry", "resend", "defer", "open_circuit"] | Ending
    """A `resend` uses no attempt."""
    wait: float
    reason: str


def decide(job: Job, reply: Reply, now: datetime, policy: Policy) -> Decision:
    if reply.unsent == "local":
        wait = jittered(grown(1, 2, job.unsent, _LONGEST_LOCAL_WAIT), job, policy)
        return Decision("resend", wait, "this machine could not send it, so no attempt was used")
    if reply.unsent == "stale" and job.unsent < policy.free_resends:
        return Decision("resend", 0, "the connection had been closed, so no attempt was used")

    asked = honoured_retry_after(reply, policy)
    if asked is not None:
        wait = _spread(max(asked, policy.shortest_deferral(job.put_off)), job, policy)
        limit = policy.deferral_limit
        if limit and job.put_off_since and now >= after(job.put_off_since, limit):
            return Decision("put_off", wait, f"the server has put it off for {spoken(limit)}")
        if reply.retry_after is None:
            return Decision("defer", wait, f"its rate limit resets in {spoken(asked)}")
        return Decision("defer", wait, f"Retry-After asked for {spoken(reply.retry_after)}")

    # Any other failure takes its usual course, but the next request is never before this.
    least = _spread(_hinted_wait(reply, policy), job, policy)
    redirected = reply.outcome == Outcome.UNEXPECTED and 300 <= (reply.status or 0) < 400
    if redirected and _ends_at_redirect(job, reply, policy):
        return Decision("permanent", least, reply.detail or "it is redirected")
    if reason := _why_final(reply, policy):
        return Decision("permanent", least, reason)

    row = policy.classes.get(reply.outcome)
    count, cap = job.failures + 1, (row and row.max_attempts) or policy.max_attempts
    reason = f"{reply.outcome} was failure {count}" + (f" of {cap}" if cap else "")
    if (redirected or not reply.left) and reply.detail:
        reason += f": {reply.detail}"
    if cap is None or count < cap:
        wait = policy.backoff(count) if row is None or row.delay is None else row.delay
        return Decision("retry", max(jittered(wait, job, policy), least), reason)
    if circuit := (row and row.circuit) or policy.circuit:
        return Decision("open_circuit", max(circuit, least), reason)
    return Decision("exhausted", least, reason)


def _ends_at_redirect(job: Job, reply: Reply, policy: Policy) -> bool:
    lasting = is_lasting_redirect(job.claim.method if job.claim else None, reply.status)
    excepted = reply.status in policy.retry_statuses or reply.outcome in policy.classes
    return lasting and bool(policy.permanent) and policy.server_hints and not excepted


def _why_final(reply: Reply, policy: Policy) -> str | None:
    if reply.status in policy.retry_statuses and reply.should_retry is not False:
        return None
    if is_gone(reply, policy):
        return f"status {reply.status} says that it is gone for good"
    if reply.outcome in policy.classes or not policy.permanent:
        return None
    if policy.server_hints and reply.should_retry is not None:
        return None if reply.should_retry else "the server said not to retry"
    if reply.outcome in policy.permanent and reply.status not in policy.retry_statuses:
        return f"{reply.outcome} is not retried"
    return None


def is_gone(reply: Reply | None, policy: Policy) -> bool:
    """Whether the reply ends the job at once, and its schedule with it."""
    return (
        reply is not None
        and reply.status in policy.gone_statuses
        and reply.status not in policy.retry_statuses
        and reply.outcome in FAILURES
    )


def honoured_retry_after(reply: Reply, policy: Policy) -> float | None:
    """The wait for which the reply defers its job, or None if it is an ordinary failure."""
    # A classifier may find a rate limit in a reply whose status says otherwise.
    status = 429 if reply.outcome == Outcome.HTTP_429 else reply.status
    return _asked(reply, policy) if status in policy.retry_after_statuses else None


def poll_wait(job: Job, reply: Reply, policy: Policy) -> float:
    """The least time before the next poll, by the server's word."""
    asked = honoured_retry_after(reply, policy) or _hinted_wait(reply, policy)
    return _spread(asked, job, policy)


def _asked(reply: Reply, policy: Policy) -> float | None:
    asked = reply.retry_after
    if asked is None and policy.server_hints:
        asked = reply.reset_after
    return None if asked is None else min(asked, policy.retry_after_max)


def _hinted_wait(reply: Reply, policy: Policy) -> float:
    heeded = policy.server_hints and policy.retry_after_statuses
    return (_asked(reply, policy) or 0) if heeded else 0


def _spread(wait: float, job: Job, policy: Policy) -> float:
    """Jobs that were all told the same time come back after it, but not all at once."""
    if not wait:
        return 0
    return wait + min(wait * policy.jitter, _LONGEST_SPREAD) * _share(job)


def keeps_polling(reply: Reply, policy: Policy) -> bool:
    """A poll that failed in passing says nothing about the remote job."""
    return (
        reply.outcome == Outcome.PENDING
        or reply.outcome in TRANSIENT
        or reply.status in policy.retry_statuses
        or honoured_retry_after(reply, policy) is not None
    )


def jittered(wait: float, job: Job, policy: Policy) -> float:
    return wait * (1 + policy.jitter * _share(job))


def _share(job: Job) -> float:
    """From 0 to 1 by the job and its version, not by chance, so that a run can be repeated."""
    return zlib.crc32(f"{job.version}:{job.id}".encode()) / 2**32


def throttled_until(job: Job, policy: Policy) -> datetime:
    """When a change may start the job afresh."""
    return after(max(job.requeued_at, job.due_at, *job.recent[-1:]), policy.change_interval)


def budget_frees_at(job: Job, policy: Policy) -> datetime | None:
    """When the next submission fits in the budget, or None if it always has."""
    if policy.budget is None or len(job.recent) < policy.budget:
        return None
    return after(job.recent[-policy.budget], DAY)


def auto_allowed_at(job: Job, policy: Policy) -> datetime | None:
    """From when a finished job accepts an automatic requeue, or None if it never will."""
    if job.state == State.FAILED:
        allowed = not job.cancelled and job.lifetime <= policy.auto_failed_limit
        return EPOCH if allowed else None
    if job.state != State.SUCCEEDED:
        return None
    if job.lifetime <= policy.auto_succeeded_limit:
        return EPOCH
    refresh = policy.auto_refresh_after
    return after(job.recent[-1], refresh) + MICROSECOND if refresh else None
