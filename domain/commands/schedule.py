"""When a job runs again: its requeue, its pending change, and its `every` or `cron`.

These are parts of commands. Asking for a job and the passing of time both use them.
"""

from datetime import datetime
from typing import Any, NamedTuple

from retryledger.domain import events as ev
from retryledger.domain.commands.step import Draft
from retryledger.domain.cron import Cron
from retryledger.domain.job import FINISHED, Job
from retryledger.domain.policy import Policy
from retryledger.domain.retry_rules import budget_frees_at, is_gone, throttled_until
from retryledger.domain.time import after, utc


class Content(NamedTuple):
    """What a request brings to its job: the fields that Requeued and Changed share."""

    payload: str | None
    depth: int
    trace: str | None = None
    url: str | None = None


def requeue(
    draft: Draft, policy: Policy, trigger: str, due_at: datetime, content: Content, **fields: Any
) -> bool:
    """Start the job afresh if the machine allows it, and say whether it did."""
    if not draft.offer(ev.Requeued, trigger=trigger, due_at=due_at, **content._asdict(), **fields):
        return False
    hold(draft, policy)  # now rather than at the claim, so that the caller learns when it runs
    return True


def requeue_for_change(
    draft: Draft, policy: Policy, content: Content, since: datetime | None = None
) -> bool:
    """Likewise, once the throttle has ended. A finished job is due from then, or from `since`."""
    job, until = draft.job, throttled_until(draft.job, policy)
    # A job stuck in a backlog keeps its place in the line.
    due_at = (since or until) if job.state in FINISHED else job.due_at
    return draft.now >= until and requeue(draft, policy, "change", due_at, content)


def hold(draft: Draft, policy: Policy) -> bool:
    """Defer the job if a Retry-After or the budget rules out sending it when it is due."""
    job = draft.job
    if job.forced:
        return False
    due_at = max(job.due_at, draft.now)
    frees_at = budget_frees_at(job, policy)
    if frees_at and frees_at > max(due_at, job.not_before or due_at):
        hold_for_budget(draft, policy, frees_at)
    elif job.not_before and job.not_before > due_at:
        reason = "the server's Retry-After still holds"
        draft.add(ev.Deferred, hold="retry_after", reason=reason, due_at=job.not_before)
    else:
        return False
    return True


def hold_for_budget(draft: Draft, policy: Policy, until: datetime) -> None:
    reason = f"the budget of {policy.budget} submissions in 24 h is used up"
    draft.add(ev.Deferred, hold="budget", reason=reason, due_at=until, budget=policy.budget)


def postpone_follow_up(draft: Draft, policy: Policy) -> None:
    """A finished job's pending change waits out the throttle, counted from its latest request."""
    job = draft.job
    if job.follow_up_at and job.state in FINISHED:
        until = throttled_until(job, policy)
        if until > job.follow_up_at:
            draft.add(ev.FollowUpPostponed, due_at=until)


def calendar_of(job: Job, policy: Policy) -> Cron | None:
    return None if job.from_schedule else policy.calendar


def await_cron(draft: Draft, calendar: Cron, since: datetime | None = None) -> None:
    """Have the job first run at the next time that its cron names, from now or from `since`."""
    start_at = calendar.first_from(max(draft.now, utc(since or draft.now)))
    if start_at != draft.job.start_at:
        draft.add(ev.Scheduled, start_at=start_at, by_cron=True)


def rewind(draft: Draft, policy: Policy) -> None:
    """Undo the dates of a clock that was ahead, and that of a first run chosen by it."""
    if draft.rewind() and draft.job.awaits_cron and (calendar := policy.calendar):
        await_cron(draft, calendar)


def recurrence(draft: Draft, policy: Policy) -> datetime | None:
    """The run after the one that has ended. Runs missed during downtime are never made up."""
    job = draft.job
    if job.from_schedule:
        return None
    if policy.every:
        return max(after(job.recent[-1], policy.every), draft.now)
    calendar = policy.calendar
    return calendar.next_after(max(draft.now, job.updated_at)) if calendar else None


def reschedule(draft: Draft, policy: Policy) -> None:
    """Bring a finished job's next run in line with a schedule that is new, changed or gone."""
    job = draft.job
    if job.state not in FINISHED:
        return
    ended = job.cancelled or is_gone(job.last_reply, policy)
    wanted = recurrence(draft, policy) if job.recent and not ended else None
    if wanted and job.recur_at:
        calendar = policy.calendar
        if calendar is None or (job.recur_at <= wanted and calendar.names(job.recur_at)):
            return
    if wanted != job.recur_at:
        draft.add(ev.Rescheduled, recur_at=wanted)
