"""Which jobs an operator's command leaves alone, when it is given to more than a named job."""

from collections.abc import Collection
from datetime import datetime

from retryledger.domain.commands.control import Action
from retryledger.domain.job import Job
from retryledger.domain.states import FINISHED, State
from retryledger.domain.time import iso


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
        return f"it keeps its own time; name it, or force it, to send it before {_at(job.start_at)}"
    own_state = job.paused_from or job.state
    done = own_state in FINISHED and not (job.follow_up or job.recur_at)
    if not done or own_state in states or (action == "retry" and own_state == State.FAILED):
        return None
    if action == "cancel" and job.paused:
        return None  # cancelling lifts the pause, and leaves a success as it was
    return f"it has already {own_state}; name it, or select that state"


def _at(moment: datetime) -> str:
    return iso(moment, "seconds")
