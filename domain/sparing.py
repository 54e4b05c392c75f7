"""Which jobs are left alone by an operator's command to a selection, or by a purge for age."""

from collections.abc import Collection
from datetime import datetime

from retryledger.domain.commands.control import Action
from retryledger.domain.job import FINISHED, Job, State
from retryledger.domain.policy import Policy
from retryledger.domain.retry_rules import auto_allowed_at
from retryledger.domain.time import DAY, after, iso


def moved_on(action: Action, job: Job, chosen_in: Collection[str]) -> str | None:
    """Why a job that was chosen in one of these states is no longer what was meant, if it is not.

    A retrying job goes round the live states many times while someone reads a confirmation, and
    whoever wanted to stop it still does.
    """
    were_live = any(state not in FINISHED for state in chosen_in)
    if job.state in chosen_in or (action != "retry" and were_live and job.state not in FINISHED):
        return None
    return f"it has moved on, and is now {job.state}"


def spared_in_bulk(
    action: Action, job: Job, now: datetime, states: Collection[str], *, revive: bool, force: bool
) -> str | None:
    """Why a command given to a whole selection leaves this job alone, if it does.

    Finished work is touched only by someone who selected its state, and a cancelled job is
    retried only by someone who asked to `revive` those too.
    """
    if action == "resume":
        return None
    if action == "retry" and job.cancelled:
        return None if revive else "it was cancelled; name it, or ask for cancelled jobs too"
    if action == "retry" and job.start_at and job.start_at > now and not force:
        own_time = iso(job.start_at, "seconds")
        return f"it keeps its own time; name it, or force it, to send it before {own_time}"
    own_state = job.paused_from or job.state
    done = own_state in FINISHED and not (job.follow_up or job.recur_at)
    if not done or own_state in states or (action == "retry" and own_state == State.FAILED):
        return None
    if action == "cancel" and job.paused:
        return None  # cancelling lifts the pause, and leaves a success as it was
    return f"it has already {own_state}; name it, or select that state"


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
