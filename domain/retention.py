"""Which jobs may be purged for their age alone."""

from datetime import datetime

from retryledger.domain.job import Job
from retryledger.domain.policy import Policy
from retryledger.domain.retry_rules import auto_allowed_at
from retryledger.domain.time import DAY, after


def is_live(job: Job, now: datetime) -> bool:
    """Whether it may yet be sent, or is held back, without anyone asking for it again."""
    if job.guarded:  # only its caller ever sends it, so what matters is whether it still holds
        return job.paused or (job.claim.due_at if job.claim else job.due_at) > now
    return not job.at_rest


def outlives_its_age(job: Job, now: datetime, cutoff: datetime, policy: Policy) -> bool:
    """Whether a job must stay although it has had no event since `cutoff`.

    A job that is made again starts afresh, so purging this one must lift no limit that is still
    running, and no refusal that a caller still meets. Refusals are noted only once a day.
    """
    budgeted = job.budget is not None and job.budget_used(now) > 0
    asked_for = job.refused_at is not None and after(job.refused_at, DAY) > cutoff
    waits = (job.not_before, None if job.guarded else auto_allowed_at(job, policy))
    return is_live(job, now) or budgeted or asked_for or any(at and at > now for at in waits)
