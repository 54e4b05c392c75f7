"""A guarded job on a virtual clock, whose one caller tries again as soon as it is let through."""

from datetime import datetime

from retryledger.domain import events as ev
from retryledger.domain.commands import guard
from retryledger.domain.commands.step import Draft
from retryledger.domain.job import Job
from retryledger.domain.outcomes import Reply
from retryledger.domain.policy import Policy
from retryledger.domain.states import FINISHED


def next_claim(
    job: Job, now: datetime, policy: Policy, until: datetime | None
) -> tuple[Job, datetime]:
    """A real guard makes no claim for a first try, but one gives the same counts and waits."""
    if job.claim or job.state in FINISHED:
        return job, now
    at = now
    while (job.failures or policy.count_successes) and (found := guard.refusal(job, at, policy)):
        at = found.run_at
    if until and at > until:
        return job, now
    return guard.admit(job, at, policy)[0].job, at


def answer(job: Job, reply: Reply, now: datetime, policy: Policy) -> Job:
    assert job.claim
    return guard.settle(job, guard.Try(now, token=job.claim.token), reply, now, policy).job


def ask(job: Job, now: datetime) -> Job:
    """The program makes the call again. While it is failing, that changes nothing."""
    draft = Draft(job, now)
    if job.state in FINISHED:
        draft.add(ev.Requeued, trigger="explicit", due_at=draft.now)
    return draft.job
