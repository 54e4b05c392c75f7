"""When a job that recurs runs next, by its policy's `every` or `cron`."""

from datetime import datetime

from retryledger.domain import events as ev
from retryledger.domain.commands.step import Draft
from retryledger.domain.cron import Cron
from retryledger.domain.job import Job
from retryledger.domain.policy import Policy
from retryledger.domain.retry_rules import is_gone
from retryledger.domain.states import FINISHED
from retryledger.domain.time import after


def calendar_of(job: Job, policy: Policy) -> Cron | None:
    return None if job.from_schedule else policy.calendar


def recurrence(draft: Draft, policy: Policy) -> datetime | None:
    """The run after the one that has ended. Runs missed during downtime are never made up."""
    job = draft.job
    if calendar := calendar_of(job, policy):
        return calendar.next_after(max(draft.now, job.updated_at))
    if policy.every is None or job.from_schedule:
        return None
    return max(after(job.recent[-1], policy.every), draft.now)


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
