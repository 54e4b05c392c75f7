"""The real domain on a virtual clock, with instant replies."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime
from itertools import chain, repeat

from retryledger.domain.commands.enqueue import create, request
from retryledger.domain.commands.send import claim, record
from retryledger.domain.errors import InvalidInput
from retryledger.domain.job import Job
from retryledger.domain.machine import State
from retryledger.domain.outcomes import SUCCESSES, Outcome, Reply
from retryledger.domain.policy import Policy
from retryledger.domain.simulation.scenario import Demand, Scenario, Turn
from retryledger.domain.time import DAY, EPOCH, after

# A policy with no waits would otherwise spin for ever at one instant.
_MOST_AT_ONE_INSTANT = 20_000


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
    """The most submissions in any 24 hours."""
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
    """Run one job through the scenario. The same arguments always give the same result."""
    if isinstance(policy, str):
        policy = Policy.of(policy)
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


def peak(times: Sequence[datetime]) -> int:
    """The most of these sorted times in any half-open window of 24 hours."""
    return max((bisect_left(times, after(at, DAY)) - i for i, at in enumerate(times)), default=0)


def next_claim(
    job: Job, now: datetime, policy: Policy, until: datetime | None = None
) -> tuple[Job, datetime]:
    """Let time pass until the job is claimed, comes to rest, or would pass `until`."""
    while job.claim is None and job.run_at and not (until and max(now, job.run_at) > until):
        now = max(now, job.run_at)
        job = claim(job, now, policy).job
    return job, now


def answer(job: Job, reply: Reply, now: datetime, policy: Policy) -> Job:
    assert job.claim
    assert job.claim.token
    return record(job, job.claim.token, reply, now, policy).job


def follow(job: Job, turn: Turn, now: datetime, policy: Policy) -> tuple[Job, datetime]:
    """What a turn does after its reply: the job, and when the worker next looks at it."""
    if turn.then:
        now = after(now, turn.wait)
        job = request(job, now, policy, trigger=turn.then).job
    if turn.late and job.run_at:
        now = after(max(now, job.run_at), turn.late)
    return job, now


class _Run:
    def __init__(self, scenario: Scenario, policy: Policy) -> None:
        self.policy = policy
        self.now = EPOCH
        self.job = create(scenario.url, EPOCH).job
        self.sent: list[tuple[datetime, Outcome]] = []
        self._phases = sorted(scenario.phases, key=lambda phase: phase.at)
        self._starts = [after(EPOCH, phase.at) for phase in self._phases]
        self._turns: Iterator[Turn] = chain.from_iterable(
            repeat(turn, turn.times) for turn in scenario.turns
        )
        self._turn = next(self._turns, None)

    def ask(self, demand: Demand) -> None:
        at = after(EPOCH, demand.at)
        self.until(at)
        self.now = max(self.now, at)
        self.job = request(self.job, self.now, self.policy, trigger=demand.trigger).job

    def until(self, end: datetime) -> None:
        while self._phases or self._turn:
            self.job, self.now = next_claim(self.job, self.now, self.policy, end)
            if self.job.claim is None:
                return
            phase = max(0, bisect_right(self._starts, self.now) - 1)
            reply = (self._turn or self._phases[phase]).reply()
            self.job = answer(self.job, reply, self.now, self.policy)
            self.sent.append((self.now, reply.outcome))
            if self._turn:
                self.job, self.now = follow(self.job, self._turn, self.now, self.policy)
                self._turn = next(self._turns, None)
            elif len(self.sent) > _MOST_AT_ONE_INSTANT:
                self._refuse_to_spin()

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
