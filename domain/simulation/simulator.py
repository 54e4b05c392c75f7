"""The real domain on a virtual clock, with instant replies."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime

from retryledger.domain.commands.enqueue import Trigger, create, request
from retryledger.domain.commands.send import claim, record
from retryledger.domain.errors import InvalidInput
from retryledger.domain.job import Job, State
from retryledger.domain.outcomes import SUCCESSES, Outcome, Reply
from retryledger.domain.policy import Policy
from retryledger.domain.simulation import guarded_caller
from retryledger.domain.simulation.scenario import (
    MOST_SUBMISSIONS,
    Demand,
    Scenario,
    Server,
    Turn,
)
from retryledger.domain.time import DAY, EPOCH, after, spoken

# A policy with no waits would otherwise spin for ever at one instant.
_MOST_AT_ONE_INSTANT = 20_000
_PACE_SAMPLE = 5000


@dataclass(frozen=True)
class Send:
    at: float
    """Seconds from the start."""
    outcome: Outcome


@dataclass(frozen=True)
class Simulation:
    policy: str
    submissions: int
    peak: int
    """The most submissions of one job in any 24 hours."""
    state: State
    pending: bool
    """Work was still waiting at the end."""
    given_up: int
    """Demands that the real system got done and this policy dropped."""
    delayed: int
    """Demands done later than by the real system, or still waiting."""
    delay: float
    """The longest such delay in seconds; for waiting work, up to the end."""
    sends: tuple[Send, ...]


def simulate(scenario: Scenario, policy: Policy | str = "default") -> Simulation:
    """Run the scenario's job, or each of a storm's. The same arguments give the same result."""
    if isinstance(policy, str):
        policy = Policy.of(policy)
    if scenario.jobs:
        return _storm(scenario, policy)
    if not scenario.jitter:
        policy = policy.model_copy(update={"jitter": 0.0})
    run = _Run(scenario, policy)
    demands = sorted(scenario.demands, key=lambda demand: demand.at)
    for demand in demands:
        if demand.at <= scenario.duration:
            run.ask(demand)
    run.until(after(EPOCH, scenario.duration))
    sends = tuple(Send((at - EPOCH).total_seconds(), outcome) for at, outcome in run.sent)
    job = run.job
    pending = job.state not in (State.SUCCEEDED, State.FAILED) or job.follow_up
    given_up, delays = _cost(scenario, demands, sends, pending)
    return Simulation(
        policy=policy.name,
        submissions=len(sends),
        peak=peak([at for at, _ in run.sent]),
        state=job.state,
        pending=pending,
        given_up=given_up,
        delayed=len(delays),
        delay=max(delays, default=0.0),
        sends=sends,
    )


def _storm(scenario: Scenario, policy: Policy) -> Simulation:
    runs: list[Simulation] = []
    sends: list[Send] = []
    for index, job in enumerate(scenario.jobs):
        runs.append(simulate(scenario.alone(job, index), policy))
        sends += (Send(job.at + send.at, send.outcome) for send in runs[-1].sends)
        if len(sends) > _PACE_SAMPLE:
            _refuse_if_endless(len(sends) / len(runs) * len(scenario.jobs), scenario, policy)
    worst = max(runs, key=lambda run: (run.state == State.FAILED, run.pending))
    return Simulation(
        policy=policy.name,
        submissions=len(sends),
        peak=max(run.peak for run in runs),
        state=worst.state,
        pending=any(run.pending for run in runs),
        given_up=sum(run.given_up for run in runs),
        delayed=sum(run.delayed for run in runs),
        delay=max(run.delay for run in runs),
        sends=tuple(sorted(sends, key=lambda send: send.at)),
    )


def _refuse_if_endless(expected: float, scenario: Scenario, policy: Policy) -> None:
    if expected > MOST_SUBMISSIONS:
        raise InvalidInput(
            f"under the policy {policy.name} this scenario would take more than "
            f"{MOST_SUBMISSIONS:,} submissions; shorten its duration of "
            f"{spoken(scenario.duration)}, or give the policy a max_attempts or budget"
        )


def peak(times: Sequence[datetime], window: float = DAY) -> int:
    """The most of these sorted times in any half-open window of so many seconds."""
    return max((bisect_left(times, after(at, window)) - i for i, at in enumerate(times)), default=0)


def next_claim(
    job: Job, now: datetime, policy: Policy, until: datetime | None = None, method: str = "POST"
) -> tuple[Job, datetime]:
    """Let time pass until the job is claimed, comes to rest, or would pass `until`."""
    if policy.guarded:
        return guarded_caller.next_claim(job, now, policy, until)
    while job.claim is None and job.run_at and not (until and max(now, job.run_at) > until):
        now = max(now, job.run_at)
        job = claim(job, now, policy, method=method).job
    return job, now


def answer(job: Job, reply: Reply, now: datetime, policy: Policy) -> Job:
    if policy.guarded:
        return guarded_caller.answer(job, reply, now, policy)
    assert job.claim
    assert job.claim.token
    return record(job, job.claim.token, reply, now, policy).job


def follow(job: Job, turn: Turn, now: datetime, policy: Policy) -> tuple[Job, datetime]:
    """What a turn does after its reply: the job, and when the worker next looks at it."""
    if turn.then:
        now = after(now, turn.wait)
        job = _asked_again(job, now, policy, turn.then)
    if turn.late and job.run_at:
        now = after(max(now, job.run_at), turn.late)
    return job, now


def _asked_again(job: Job, now: datetime, policy: Policy, trigger: Trigger) -> Job:
    if policy.guarded:
        return guarded_caller.ask(job, now)
    return request(job, now, policy, trigger=trigger).job


class _Run:
    def __init__(self, scenario: Scenario, policy: Policy) -> None:
        self.policy = policy
        self.now = EPOCH
        self.job = create(scenario.url, EPOCH, guarded=policy.guarded, policy=policy).job
        self.sent: list[tuple[datetime, Outcome]] = []
        self._scenario = scenario
        self._server = Server(scenario)
        self._replies: dict[int, Reply] = {}

    def ask(self, demand: Demand) -> None:
        at = after(EPOCH, demand.at)
        self.until(at)
        self.now = max(self.now, at)
        self.job = _asked_again(self.job, self.now, self.policy, demand.trigger)

    def until(self, end: datetime) -> None:
        server, sent, method = self._server, self.sent, self._scenario.method
        while server.phases or server.turns_left(len(sent)):
            self.job, self.now = next_claim(self.job, self.now, self.policy, end, method)
            if self.job.claim is None:
                return
            step = server.answer(len(sent), (self.now - EPOCH).total_seconds())
            if id(step) not in self._replies:
                self._replies[id(step)] = step.reply_under(self.policy, method)
            reply = self._replies[id(step)]
            self.job = answer(self.job, reply, self.now, self.policy)
            sent.append((self.now, reply.outcome))
            if isinstance(step, Turn):
                self.job, self.now = follow(self.job, step, self.now, self.policy)
            elif len(sent) % _PACE_SAMPLE == 0:
                self._check_pace(end)

    def _check_pace(self, end: datetime) -> None:
        """Refuse a run that is far too long now, rather than after minutes of simulating it."""
        if len(self.sent) >= _MOST_AT_ONE_INSTANT:
            self._refuse_to_spin()
        took = (self.now - self.sent[-_PACE_SAMPLE][0]).total_seconds()
        now, left = (self.now - EPOCH).total_seconds(), (end - self.now).total_seconds()
        for phase in self._server.phases[self._server.index_at(now) + 1 :][:1]:
            left = min(left, phase.at - now)
        more = _PACE_SAMPLE * left / took if took else 0
        if self.policy.max_attempts and self.job.failures >= _PACE_SAMPLE:
            more = min(more, self.policy.max_attempts - self.job.failures)
        _refuse_if_endless(len(self.sent) + more, self._scenario, self.policy)

    def _refuse_to_spin(self) -> None:
        if self.sent[-_MOST_AT_ONE_INSTANT][0] == self.now:
            raise InvalidInput(
                f"the policy {self.policy.name} resends without end and without waiting; "
                "give it a base_delay, max_attempts or budget"
            )


def _cost(
    scenario: Scenario, demands: Sequence[Demand], sends: Sequence[Send], pending: bool
) -> tuple[int, list[float]]:
    """Compare each demand that the real system got done with our first success after it."""
    ours = [send.at for send in sends if send.outcome in SUCCESSES]
    asked = [0.0, *(demand.at for demand in demands)]
    given_up, delays = 0, []
    for asked_at, theirs in zip(asked, scenario.successes, strict=False):
        index = bisect_left(ours, asked_at - 1e-6)
        if index < len(ours):
            if ours[index] > theirs + 1e-6:
                delays.append(ours[index] - theirs)
        elif pending:
            delays.append(max(0.0, scenario.duration - theirs))
        else:
            given_up += 1
    return given_up, delays
