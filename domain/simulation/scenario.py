"""A scenario: how a server behaved and when the work was asked for, with no policy in it."""

import json
import re
from bisect import bisect_right
from collections.abc import Mapping
from itertools import accumulate
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, ConfigDict, Field, JsonValue, model_validator

from retryledger.domain.commands.enqueue import Trigger
from retryledger.domain.masking import mask
from retryledger.domain.outcomes import Outcome, Reply, outcome_of
from retryledger.domain.policy import Policy
from retryledger.domain.replies import Asked, reply_to
from retryledger.domain.settings import Frozen, Seconds
from retryledger.domain.text import check_header
from retryledger.domain.time import DAY, EPOCH

MOST_SUBMISSIONS = 1_000_000
"""No run of one scenario is longer than this."""
MOST_JOBS = 10_000

_INSTANT = 5e-7  # the simulator's clock counts whole microseconds


def _sendable(headers: Mapping[str, str]) -> Mapping[str, str]:
    for name, value in headers.items():
        check_header(name, value)
    return headers


class Answer(Frozen):
    """What the server does with a request."""

    model_config = ConfigDict(coerce_numbers_to_str=True)

    outcome: Outcome
    """What the reply means. It may be left out if there is a status."""
    status: int | None = Field(default=None, ge=0, le=999)
    retry_after: Seconds | None = None
    should_retry: bool | None = None
    """The server's word on whether another try could help."""
    unsent: Literal["stale"] | None = None
    """The request met a kept-alive connection that the server had closed."""
    body: JsonValue = None
    """What `reproduce` sends: text as it is, and anything else as JSON."""
    headers: Annotated[Mapping[str, str], AfterValidator(_sendable)] | None = None

    @model_validator(mode="before")
    @classmethod
    def _outcome_from_status(cls, given: Any) -> Any:
        if isinstance(given, dict) and "outcome" not in given:
            if not re.fullmatch(r"[0-9]{1,9}(\.0*)?", str(given.get("status"))):
                raise ValueError("give an `outcome`, or a `status` that is a whole number")
            return given | {"outcome": outcome_of(int(float(given["status"])))}
        return given

    def reply(self) -> Reply:
        # A log that does not show how a request ended has not shown a failure.
        unsure = self.outcome in (Outcome.UNKNOWN, Outcome.PENDING)
        outcome = Outcome.OK if unsure else self.outcome
        return Reply(
            outcome=outcome,
            status=self.status,
            retry_after=self.retry_after,
            should_retry=self.should_retry,
            unsent=self.unsent,
        )

    def reply_under(self, policy: Policy, method: str) -> Reply:
        """What a worker or a guard makes of it. An outcome that the status does not imply stays."""
        given = self.reply()
        if not self.status or self.outcome != outcome_of(self.status):
            return given
        body = self.body if isinstance(self.body, str) else json.dumps(self.body)
        asked, sent = Asked(method), body.encode(errors="replace")
        found = reply_to(self.status, self.headers or {}, EPOCH, policy, asked, sent)
        stated = given.model_dump(exclude={"outcome"}, exclude_defaults=True)
        return found.model_copy(update=stated)


class Phase(Answer):
    """From `at` seconds until the next phase, every request gets this reply."""

    at: Seconds = 0


class Turn(Answer):
    """The reply to one submission, and what happens before the next."""

    times: int = Field(default=1, ge=1)
    then: Trigger | None = None
    """Ask for the job again, `wait` seconds after the reply."""
    wait: Seconds = 0
    late: Seconds = 0
    """The worker is this many seconds late for whatever is due next."""


class Demand(Frozen):
    at: Seconds
    trigger: Trigger = "change"


class StormJob(Frozen):
    at: Seconds
    """When it is first asked for."""
    done: Seconds | None = None
    """When the real system got it done. From then on the server accepts this job."""
    recovers: Seconds | None = None
    """For a job that the real system gave up: from when the server would have accepted it."""

    @property
    def accepted_from(self) -> float | None:
        return self.recovers if self.done is None else self.done


class Scenario(Frozen):
    """One job, first asked for at second 0, or the `jobs` of a storm.

    Give `phases` (by time) or `turns` (in order).
    """

    format: Literal[1] = 1
    url: Annotated[str, AfterValidator(lambda url: mask(url))] = "https://job.example/"
    method: Annotated[str, AfterValidator(str.upper)] = "POST"
    """What a redirect means depends on it."""
    note: str = ""
    duration: Seconds = DAY
    """Submissions at second `duration` still count."""
    observed: int | None = Field(default=None, ge=0)
    """How many submissions the real system made."""
    jitter: bool = True
    phases: tuple[Phase, ...] = ()
    turns: tuple[Turn, ...] = ()
    """The run ends with the last turn."""
    demands: tuple[Demand, ...] = ()
    """Requests for the job after the first."""
    successes: tuple[Seconds, ...] = ()
    """When the real system got each demand done, starting with the first: the cost baseline."""
    jobs: tuple[StormJob, ...] = ()

    @model_validator(mode="after")
    def _one_kind_of_server(self) -> Self:
        if bool(self.phases) == bool(self.turns):
            raise ValueError("give either `phases` or `turns`")
        if self.jobs and (self.turns or self.demands or self.successes):
            raise ValueError("a storm's `jobs` go with `phases`, and no `demands` or `successes`")
        if len(self.jobs) > MOST_JOBS:
            raise ValueError(f"a scenario holds at most {MOST_JOBS:,} `jobs`")
        if sum(turn.times for turn in self.turns) > MOST_SUBMISSIONS:
            raise ValueError(
                f"the `times` of the turns add up to more than {MOST_SUBMISSIONS:,} replies; "
                "for a reply that goes on and on, write it in `phases`"
            )
        return self

    def alone(self, job: StormJob, number: int = 0) -> "Scenario":
        """One job of a storm as a scenario of its own, with times counted from its start."""
        server, accepted = Server(self), job.accepted_from
        phases = [
            phase.model_copy(update={"at": max(0.0, phase.at - job.at)})
            for phase in server.phases[server.index_at(job.at) :]
            if accepted is None or phase.at < accepted
        ]
        successes = () if job.done is None else (max(0.0, job.done - job.at),)
        if accepted is not None:
            phases.append(Phase(at=max(0.0, accepted - job.at), outcome=Outcome.OK))
        return Scenario(
            url=f"https://job.example/{number}",  # jitter is drawn from the job's identity
            duration=max(0.0, self.duration - job.at),
            method=self.method,
            jitter=self.jitter,
            phases=tuple(phases),
            successes=successes,
        )


class Server:
    """Looks up a scenario's answers. The simulator and the stand-in server both ask it."""

    def __init__(self, scenario: Scenario) -> None:
        self.phases = sorted(scenario.phases, key=lambda phase: phase.at)
        self._turns = scenario.turns
        self._starts = [phase.at for phase in self.phases]
        self._ends = list(accumulate(turn.times for turn in scenario.turns))

    def index_at(self, at: float) -> int:
        return max(0, bisect_right(self._starts, at + _INSTANT) - 1)

    def turns_left(self, answered: int) -> int:
        return self._ends[-1] - answered

    def answer(self, answered: int, at: float) -> Phase | Turn:
        """The answer after `answered` earlier ones, at second `at`. The last turn repeats."""
        if self.phases:
            return self.phases[self.index_at(at)]
        return self._turns[min(bisect_right(self._ends, answered), len(self._turns) - 1)]
