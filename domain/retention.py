"""Which jobs may be purged for their age alone."""

from datetime import datetime

from retryledger.domain.job import Job


def is_live(job: Job, now: datetime) -> bool:
    """Whether it may yet be sent, or is held back, without anyone asking for it again."""
    if job.guarded:  # only its caller ever sends it, so what matters is whether it still holds
        return job.paused or (job.claim.due_at if job.claim else job.due_at) > now
    return not job.at_rest


def outlives_its_age(job: Job, now: datetime) -> bool:
    """Whether a job must stay however old it is.

    A job that is made again starts afresh, so purging this one must not lift a limit.
    """
    budgeted = job.budget is not None and job.budget_used(now) > 0
    return is_live(job, now) or budgeted or (job.not_before or now) > now
