"""What a policy makes of a failure or a request: whether, how long, and why. No events here."""

import zlib
from datetime import datetime
from typing import Literal, NamedTuple

from retryledger.domain.events import Ending
from retryledger.domain.job import Job
from retryledger.domain.machine import State
from retryledger.domain.outcomes import Outcome, Reply
from retryledger.domain.policy import ClassRule, Policy
from retryledger.domain.time import DAY, EPOCH, MICROSECOND, after, spoken

_NO_ROW = ClassRule()
_TRANSIENT = {Outcome.TIMEOUT, Outcome.CONNECTION, Outcome.HTTP_429, Outcome.HTTP_5XX}


class Decision(NamedTuple):
    action: Literal["retry", "defer", "open_circuit"] | Ending
    wait: float
    reason: str


def decide(job: Job, reply: Reply, now: datetime, policy: Policy) -> Decision:
    asked = honoured_retry_after(reply, policy)
    if asked is not None:
        wait = max(asked, policy.shortest_deferral(job.put_off))
        limit = policy.deferral_limit
        if limit and job.put_off_since and now >= after(job.put_off_since, limit):
            return Decision("put_off", wait, f"the server has put it off for {spoken(limit)}")
        return Decision("defer", wait, f"Retry-After asked for {spoken(reply.retry_after or 0)}")

    row = policy.classes.get(reply.outcome)
    if not row and reply.outcome in policy.permanent and reply.status not in policy.retry_statuses:
        return Decision("permanent", 0, f"{reply.outcome} is not retried")

    row = row or _NO_ROW
    count, cap = job.failures + 1, row.max_attempts or policy.max_attempts
    reason = f"{reply.outcome} was failure {count}" + (f" of {cap}" if cap else "")
    if cap is None or count < cap:
        wait = policy.backoff(count) if row.delay is None else row.delay
        return Decision("retry", jittered(wait, job, policy), reason)
    if circuit := row.circuit or policy.circuit:
        return Decision("open_circuit", circuit, reason)
    return Decision("exhausted", 0, reason)


def honoured_retry_after(reply: Reply, policy: Policy) -> float | None:
    # A classifier may find a rate limit in a reply whose status says otherwise.
    status = 429 if reply.outcome == Outcome.HTTP_429 else reply.status
    if reply.retry_after is None or status not in policy.retry_after_statuses:
        return None
    return min(reply.retry_after, policy.retry_after_max)


def keeps_polling(reply: Reply, policy: Policy) -> bool:
    """A poll that failed in passing says nothing about the remote job."""
    return (
        reply.outcome == Outcome.PENDING
        or reply.outcome in _TRANSIENT
        or reply.status in policy.retry_statuses
    )


def jittered(wait: float, job: Job, policy: Policy) -> float:
    """Spread by job and version, not by chance, so that a run can be repeated exactly."""
    share = zlib.crc32(f"{job.version}:{job.id}".encode()) / 2**32
    return wait * (1 + policy.jitter * share)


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
