"""The commands that hold under every policy. `by` says which operator gave one."""

from datetime import datetime
from typing import Literal

from retryledger.domain import events as ev
from retryledger.domain.commands.step import Draft, Step
from retryledger.domain.job import FINISHED, Job
from retryledger.domain.outcomes import Outcome, Reply

Action = Literal["retry", "cancel", "pause", "resume"]


def cancel(job: Job, now: datetime, *, by: str | None = None) -> Step:
    """End the job and whatever it has pending. A reply still on its way will change nothing."""
    draft = Draft(job, now)
    _resume_if_finished(draft, by)
    if draft.offer(ev.Cancelled, by=by):
        return draft.done("applied", "cancelled")
    return draft.done("skipped", f"it is already {draft.job.reason or draft.job.state}")


def pause(job: Job, now: datetime, *, by: str | None = None) -> Step:
    draft = Draft(job, now)
    if draft.offer(ev.Paused, by=by):
        return draft.done("applied", "paused")
    if draft.offer(ev.PauseRequested, by=by):
        return draft.done("applied", "it pauses when its submission ends")
    return draft.done("skipped", "it is already paused")


def resume(job: Job, now: datetime, *, by: str | None = None) -> Step:
    """Put the job back as it was, with the same due time."""
    draft = Draft(job, now)
    if draft.offer(ev.Resumed, state=job.paused_from or job.state, by=by):
        return draft.done("applied", "resumed")
    return draft.done("skipped", "it is not paused")


COMMANDS = {"cancel": cancel, "pause": pause, "resume": resume}


def pause_for(step: Step, now: datetime, what: str) -> Step:
    """A request's step, followed by the pause that the job's tag or host is under."""
    paused = pause(step.job, now, by=f"the pause of its {what}")
    reason = f"{step.reason}; its {what} is paused"
    return Step(paused.job, step.events + paused.events, step.status, reason)


def reject(job: Job, now: datetime, reason: str) -> Step:
    """Fail a job whose next request cannot be made from what is stored, and count no submission."""
    draft = Draft(job, now)
    if job.claim is None:
        rejected = draft.offer(ev.Rejected, reason=reason)
        return draft.done("failed" if rejected else "skipped", reason)
    # Only the holder of a token may end the polling.
    draft.add(ev.PollStarted, token=f"{job.version + 1}-unsent", expires_at=draft.now)
    reply = Reply(outcome=Outcome.UNEXPECTED, detail=reason, left=False)
    draft.add(ev.Failed, ending="permanent", reply=reply, reason=reason)
    if draft.job.pausing:
        draft.add(ev.Paused)
    return draft.done("failed", reason)


def hit(job: Job, now: datetime) -> Step:
    """Note a use of the result. It resets no count."""
    draft = Draft(job, now)
    draft.add(ev.Hit)
    return draft.done("applied")


def forget(job: Job, now: datetime) -> Step:
    """Let go of the payload and result. With nothing left to send, the job is cancelled."""
    draft = Draft(job, now)
    _resume_if_finished(draft, None)
    if not draft.job.at_rest:
        draft.add(ev.Cancelled)
    draft.add(ev.Forgotten)
    return draft.done("applied", "forgotten")


def _resume_if_finished(draft: Draft, by: str | None) -> None:
    """Otherwise cancelling a paused job would turn its past success into a failure."""
    if draft.job.paused_from in FINISHED:
        draft.add(ev.Resumed, state=draft.job.paused_from, by=by)
