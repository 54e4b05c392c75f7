"""A guarded job: whether its caller's next try may leave, and what a reply makes of it.

The caller's own client sends every request, so nothing here ever makes one due. A job exists only
once its request has met an outage or been stopped, or if the policy has a budget to count.

A request is held once it has long been failing, or while a wait that its server named lasts. Its
waits grow with how long it has been failing, and not with how often, so the guard makes nobody
much later than the outage did.
"""

from datetime import datetime
from typing import NamedTuple

from retryledger.domain import events as ev
from retryledger.domain.commands import schedule, send
from retryledger.domain.commands.step import Draft, Step
from retryledger.domain.guard import is_outage
from retryledger.domain.job import FINISHED, Job
from retryledger.domain.outcomes import FAILURES, SUCCESSES, Outcome, Reply
from retryledger.domain.policy import Policy
from retryledger.domain.retry_rules import Decision, budget_frees_at, jittered
from retryledger.domain.text import plural
from retryledger.domain.time import after, spoken

# Slowing covers a named wait of up to this many seconds, and needs to invent no answer.
_TOO_SHORT_TO_HOLD = 2.0


class Refusal(NamedTuple):
    reason: ev.RefusalReason
    run_at: datetime
    why: str
    failure: Reply | None = None
    """How a held call has to fail. A limit that the user set has none, and raises NotDue."""


class Try(NamedTuple):
    """A request that has left, and how its job counted it, if it did."""

    sent_at: datetime
    method: str | None = None
    site: str | None = None
    token: str | None = None
    """Its claim."""
    joined: int | None = None
    """The version of the event by which it joined another caller's claim."""

    @property
    def is_counted(self) -> bool:
        return self.token is not None or self.joined is not None


def is_open(job: Job | None) -> bool:
    return job is not None and job.state not in FINISHED


def is_lifted(job: Job | None) -> bool:
    """Whether an operator's `retry` still stands."""
    return job is not None and job.forced and is_open(job)


def must_claim(job: Job | None, policy: Policy) -> bool:
    """Whether a try has to be stored before it leaves, so that other processes know of it."""
    if job is None or not is_open(job):
        return policy.count_successes
    return bool(policy.budget or job.hold or job.claim or job.forced)


def named_wait(reply: Reply, policy: Policy) -> float:
    """How long the server has asked this request to stay away, if that is worth a hold."""
    wait = reply.retry_after if reply.status in policy.retry_after_statuses else None
    return min(wait, policy.retry_after_max) if wait and wait > _TOO_SHORT_TO_HOLD else 0


def counts_against(reply: Reply, policy: Policy) -> bool:
    """Whether a job has to remember the failure."""
    if reply.outcome not in FAILURES:
        return False
    return is_outage(reply) or bool(named_wait(reply, policy) or policy.budget)


def paused(now: datetime, policy: Policy) -> Refusal:
    return Refusal("paused", after(now, policy.max_delay), "an operator has paused it")


def refusal(job: Job, now: datetime, policy: Policy) -> Refusal | None:
    """Why a try may not leave now, if it may not."""
    job = catch_up(job, now, policy).job
    if job.paused or job.pausing:
        return paused(now, policy)
    if is_lifted(job) or not must_claim(job, policy):
        return None
    if (frees_at := budget_frees_at(job, policy)) and frees_at > now:
        why = f"its budget of {plural(policy.budget or 0, 'request')} in 24 h is used up"
        return Refusal("budget", frees_at, why)
    last = job.last_reply
    if last is None or not is_open(job):
        return None
    if job.not_before and job.not_before > now:
        return Refusal("retry_after", job.not_before, "its server asked it to wait", last)
    # One try goes after each wait, however many callers there are.
    until = job.due_at
    if job.claim:
        until = after(job.recent[-1], _wait(job, last, job.recent[-1], policy))
    if until > now and job.failures and job.hold != "budget":
        why = f"it has been failing for {spoken(_age(job, now))} ({last.brief() or last.outcome})"
        return Refusal("backoff", until, why, last)
    return None


def catch_up(job: Job, now: datetime, policy: Policy) -> Step:
    """Do what time alone has made due: end a lost claim, and an episode that nobody pursues."""
    draft = Draft(job, now)
    _catch_up(draft, policy)
    return draft.done("applied" if draft.events else "skipped")


def admit(job: Job, tried: Try, policy: Policy) -> tuple[Step, Try]:
    """Count a try for which there is no `refusal`. Store the events before it leaves."""
    draft = Draft(job, tried.sent_at)
    _catch_up(draft, policy)
    if draft.offer(ev.Joined, method=tried.method, site=tried.site, budget=policy.budget):
        return draft.done("claimed"), tried._replace(joined=draft.job.version)
    _reopen(draft)
    send.add_claim(draft, policy, tried.method, site=tried.site)
    assert draft.job.claim
    return draft.done("claimed"), tried._replace(token=draft.job.claim.token)


def concerns(job: Job | None, tried: Try, reply: Reply, policy: Policy) -> bool:
    """Whether the reply belongs in the job's history, which it may have to begin."""
    if tried.is_counted or counts_against(reply, policy):
        return True
    if reply.outcome is Outcome.UNKNOWN:
        return False
    if policy.count_successes or job is None or not is_open(job):
        return policy.count_successes
    # Replies are stored in batches, so this one may be older than the failures.
    if job.episode and after(tried.sent_at, reply.duration or 0) < job.episode.started_at:
        return False
    return reply.outcome in SUCCESSES or job.failures > 0


def settle(job: Job, tried: Try, reply: Reply, now: datetime, policy: Policy) -> Step:
    """Record how a try ended. An unknown outcome is neither a success nor a failure."""
    draft = Draft(job, now)
    # A reply may be stored well after it came, as when the store was down.
    ended_at = min(draft.now, after(tried.sent_at, reply.duration or 0))
    if tried.token is None:
        _report(draft, tried, reply, ended_at, policy)
    elif job.claim and job.claim.token == tried.token:
        _end_claim(draft, reply, ended_at, policy)
    elif reply.outcome in SUCCESSES:
        # Otherwise a call that always outlasts its claim could never end its episode.
        draft.add(ev.Reported, sent_at=tried.sent_at, reply=reply, late=True)
    else:
        draft.add(ev.LateReply, token=tried.token, reply=reply)
    return draft.done("applied", draft.job.reason)


def slow(job: Job, now: datetime, policy: Policy, site: str | None, *, enforced: bool) -> Step:
    """Note that its caller is a loop, and keep the job open for an operator to act on."""
    draft = Draft(job, now)
    _catch_up(draft, policy)
    _reopen(draft)
    draft.offer(ev.Slowed, site=site, enforced=enforced)
    return draft.done("applied")


def lift(job: Job, now: datetime, *, by: str | None = None) -> Step:
    """An operator's `retry`: the next try goes whatever stopped it, and it starts afresh."""
    draft = Draft(job, now)
    if job.claim:
        lost = Reply(outcome=Outcome.UNKNOWN, detail="an operator did not wait for it")
        _end_claim(draft, lost, draft.now, Policy.of("guard"))
    draft.add(ev.Requeued, trigger="explicit", due_at=draft.now, forced=True, by=by)
    return draft.done("queued", "the guard lets its next try go, and stops slowing its loop")


def _age(job: Job, now: datetime) -> float:
    is_failing = job.episode and not job.episode.ending
    return (now - job.episode.started_at).total_seconds() if job.episode and is_failing else 0


def _wait(job: Job, reply: Reply, ended_at: datetime, policy: Policy) -> float:
    """How long the request is held after its failures, of which the last was `reply`."""
    if not is_outage(reply):
        return 0
    if policy.max_attempts and job.failures >= policy.max_attempts:
        return policy.abandon_after  # a guard cannot make its caller give up, only wait
    age = _age(job, ended_at)
    is_long = age >= policy.hold_after or named_wait(reply, policy)
    if job.failures < policy.free_tries or not is_long:
        return 0
    return min(max(age * (policy.multiplier - 1), policy.base_delay), policy.max_delay)


def _catch_up(draft: Draft, policy: Policy) -> None:
    held = draft.job.claim
    if held and draft.now >= held.due_at:
        lost = Reply(outcome=Outcome.CLAIM_EXPIRED, detail="its caller did not report in time")
        _end_claim(draft, lost, held.due_at, policy)
    job, patience = draft.job, policy.abandon_after
    # A few failures some time ago must not make the next blip look like a long outage.
    is_limited = job.hold or policy.budget or policy.max_attempts
    if 0 < job.failures < policy.free_tries and not is_limited:
        patience = min(patience, policy.max_delay)
    if draft.now >= after(max(job.due_at, job.updated_at), patience):
        draft.offer(ev.Abandoned)


def _reopen(draft: Draft) -> None:
    if draft.job.state in FINISHED:
        draft.add(ev.Requeued, trigger="explicit", due_at=draft.now, by="its caller")


def _end_claim(draft: Draft, reply: Reply, ended_at: datetime, policy: Policy) -> None:
    counted = counts_against(reply, policy)
    decision = Decision("retry" if counted else "resend", 0, _reason(draft.job, reply, counted))
    send.settle(draft, reply, policy, decision)
    _hold(draft, reply, ended_at, policy)


def _report(draft: Draft, tried: Try, reply: Reply, ended_at: datetime, policy: Policy) -> None:
    verdict: dict[str, object] = {}
    if counts_against(reply, policy):
        _catch_up(draft, policy)
        _reopen(draft)
        verdict = {"counted": True, "reason": _reason(draft.job, reply, True), "due_at": ended_at}
    draft.add(
        ev.Reported,
        sent_at=tried.sent_at,
        reply=reply,
        method=tried.method,
        site=tried.site,
        joined=tried.joined,
        budget=policy.budget,
        **verdict,
    )
    _hold(draft, reply, ended_at, policy)


def _reason(job: Job, reply: Reply, counted: bool) -> str:
    return f"{reply.outcome} was failure {job.failures + 1}" if counted else str(reply)


def _hold(draft: Draft, reply: Reply, ended_at: datetime, policy: Policy) -> None:
    job = draft.job
    if job.claim or job.paused or not is_open(job):
        return
    if reply.outcome not in FAILURES or reply.outcome is Outcome.CLAIM_EXPIRED:
        return
    if not counts_against(reply, policy):
        if job.failures:  # the server answers again, so its outage is over
            draft.add(ev.Requeued, trigger="explicit", due_at=draft.now, by="an answer")
        return
    # The wait that comes with a 5xx is only an estimate, so it is not taken at its word.
    named = 0 if reply.outcome is Outcome.HTTP_5XX else named_wait(reply, policy)
    wait = jittered(_wait(job, reply, ended_at, policy), job, policy)
    if (frees_at := budget_frees_at(job, policy)) and frees_at > draft.now:
        schedule.hold_for_budget(draft, policy, frees_at)
    elif named and named >= wait:
        why = "its server asked it to wait"
        draft.add(ev.Deferred, hold="retry_after", reason=why, due_at=after(ended_at, named))
    elif wait:
        why = f"it has been failing for {spoken(_age(job, ended_at))}"
        draft.add(ev.Deferred, hold="backoff", reason=why, due_at=after(ended_at, wait))
