"""Commands that hold under every policy."""

from datetime import datetime

from retryledger.domain import events as ev
from retryledger.domain.commands.step import Draft, Step
from retryledger.domain.job import Job
from retryledger.domain.machine import State


def cancel(job: Job, now: datetime) -> Step:
    """End the job and whatever it has pending. A reply still on its way will change nothing."""
    draft = Draft(job, now)
    if is_at_rest(job) and (job.cancelled or job.state == State.SUCCEEDED):
        return draft.done("skipped", f"it is already {job.reason or job.state}")
    draft.add(ev.Cancelled)
    return draft.done("applied", "cancelled")


def pause(job: Job, now: datetime) -> Step:
    draft = Draft(job, now)
    if job.paused or job.pausing:
        return draft.done("skipped", "it is already paused")
    if job.state == State.SUBMITTING:
        draft.add(ev.PauseRequested)
        return draft.done("applied", "it pauses when its submission ends")
    draft.add(ev.Paused)
    return draft.done("applied", "paused")


def resume(job: Job, now: datetime) -> Step:
    """Put the job back as it was, with the same due time."""
    draft = Draft(job, now)
    if not (job.paused or job.pausing):
        return draft.done("skipped", "it is not paused")
    draft.add(ev.Resumed, state=job.paused_from or job.state)
    return draft.done("applied", "resumed")


def hit(job: Job, now: datetime) -> Step:
    """Note a use of the result. It resets no count."""
    draft = Draft(job, now)
    draft.add(ev.Hit)
    return draft.done("applied")


def forget(job: Job, now: datetime) -> Step:
    """Let go of the payload and result. With nothing left to send, the job is cancelled."""
    draft = Draft(job, now)
    if not is_at_rest(job):
        draft.add(ev.Cancelled)
    draft.add(ev.Forgotten)
    return draft.done("applied", "forgotten")


def is_at_rest(job: Job) -> bool:
    """Finished, and nothing will send it again unless someone asks."""
    return job.state in (State.SUCCEEDED, State.FAILED) and job.tend_at is None
