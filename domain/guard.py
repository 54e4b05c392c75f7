"""A guard's levels taken together: one request, its endpoint and its host.

The same two functions decide in the store and, while that is down, in memory.
"""

from dataclasses import dataclass, replace
from datetime import datetime
from typing import Literal, NamedTuple

from retryledger.domain.commands import guard as commands
from retryledger.domain.commands.enqueue import create
from retryledger.domain.commands.guard import Refusal, Try
from retryledger.domain.commands.step import Step
from retryledger.domain.guard_limits import Circuit, Traffic
from retryledger.domain.job import Job
from retryledger.domain.outcomes import FAILURES, SUCCESSES, Reply
from retryledger.domain.policy import Policy
from retryledger.domain.states import FINISHED
from retryledger.domain.time import after
from retryledger.domain.urls import digest

GUARD_KIND = "guard"
Mode = Literal["off", "observe", "enforce"]
MODES: tuple[Mode, ...] = ("off", "observe", "enforce")
"""From the one that does least."""


class Subject(NamedTuple):
    """What a call is for."""

    id: str
    """The id of its job, whether or not there is one."""
    kind: str
    method: str | None
    url: str
    key: str | None = None


@dataclass(frozen=True)
class Standing:
    """Where a call stands at each level."""

    job: Job | None
    circuit: Circuit
    traffic: Traffic
    steps: tuple[Step, ...] = ()
    """What has just happened to the job, and has to be stored."""

    def then(self, step: Step) -> "Standing":
        return replace(self, job=step.job, steps=(*self.steps, step))


def keyed_id(kind: str, key: str) -> str:
    """It differs from the id of a worker's job with this key, so neither can swallow the other."""
    return digest("guarded key", kind, key)


def is_open(job: Job | None) -> bool:
    """Whether the job's request has to ask before it leaves."""
    return job is not None and job.state not in FINISHED


def enter(
    subject: Subject, standing: Standing, now: datetime, policy: Policy
) -> Refusal | tuple[Standing, Try]:
    """Refuse the call, or count it as it leaves."""
    job = standing.job and commands.catch_up(standing.job, now, policy).job
    circuit = standing.circuit.at(now, policy)
    needs_claim = is_open(job) or policy.count_successes
    # A call that joins another's claim is a caller of its own, not a retry.
    is_retry = job is not None and is_open(job) and job.failures > 0 and job.claim is None
    refusals = [commands.refusal(job, now, policy) if job and needs_claim else None]
    if not (job and job.forced):
        refusals.append(circuit.refusal(now, policy))
        refusals.append(standing.traffic.refusal(now, policy) if is_retry else None)
    if found := max(filter(None, refusals), key=lambda each: each.run_at, default=None):
        return found

    standing = replace(
        standing, circuit=circuit.probed(now, policy) if circuit.is_open else circuit
    )
    if not needs_claim:
        return standing, Try(now, subject.method)
    traffic = standing.traffic.counted(now, policy, firsts=not is_retry, retries=is_retry)
    standing, job = _with_job(subject, replace(standing, traffic=traffic), now)
    step, tried = commands.admit(job, now, policy, subject.method)
    return standing.then(step), tried


def leave(
    subject: Subject, standing: Standing, tried: Try, reply: Reply, now: datetime, policy: Policy
) -> Standing:
    """Take note of how a call ended. If no step results, the call is no part of any job."""
    job, circuit = standing.job, standing.circuit.at(now, policy)
    failed = reply.outcome in FAILURES
    # One request that has been failing for long says nothing new about its endpoint.
    known_bad = failed and job is not None and is_open(job) and job.failures >= policy.free_tries
    if circuit.is_open or not (known_bad and tried.token):
        circuit = circuit.answered(reply, tried.sent_at, policy)
    if job is None:  # it was purged, if the call has a claim
        tried = Try(tried.sent_at, tried.method)
    traffic = standing.traffic
    if not tried.is_counted:
        traffic = traffic.counted(now, policy, firsts=1)
    standing = replace(standing, circuit=circuit, traffic=traffic)
    if not (tried.is_counted or failed or _is_wanted_success(job, tried, reply, policy)):
        return standing
    standing, job = _with_job(subject, standing, now)
    return standing.then(commands.settle(job, tried, reply, now, policy))


def _is_wanted_success(job: Job | None, tried: Try, reply: Reply, policy: Policy) -> bool:
    if reply.outcome not in SUCCESSES:
        return False
    if job is None or not is_open(job):
        return policy.count_successes
    # Successes are stored in batches, so this one may be older than the failures.
    ended_at = after(tried.sent_at, reply.duration or 0)
    return policy.count_successes or job.episode is None or ended_at >= job.episode.started_at


def _with_job(subject: Subject, standing: Standing, now: datetime) -> tuple[Standing, Job]:
    if standing.job:
        return standing, standing.job
    step = create(subject.url, now, kind=subject.kind, key=subject.key, id=subject.id, guarded=True)
    return standing.then(step), step.job
