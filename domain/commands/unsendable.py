"""Ending a job whose request cannot be made from what is stored."""

from datetime import datetime

from retryledger.domain import events as ev
from retryledger.domain.commands import control
from retryledger.domain.commands.step import Draft, Step
from retryledger.domain.job import Job
from retryledger.domain.outcomes import Outcome, Reply


def give_up(job: Job, now: datetime, reason: str) -> Step:
    """No submission is counted, and one that the server has accepted is not made again."""
    if job.claim is None:
        return control.reject(job, now, reason)
    draft = Draft(job, now)
    # Only the holder of a token may end the polling.
    draft.add(ev.PollStarted, token=f"{job.version + 1}-unsent", expires_at=draft.now)
    reply = Reply(outcome=Outcome.UNEXPECTED, detail=reason, left=False)
    draft.add(ev.Failed, ending="permanent", reply=reply, reason=reason)
    if draft.job.pausing:
        draft.add(ev.Paused)
    return draft.done("failed", reason)
