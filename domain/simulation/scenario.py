"""A scenario: how a server behaved and when the work was asked for, with no policy in it."""

from typing import Annotated, Literal, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, model_validator

from retryledger.domain.commands.enqueue import Trigger
from retryledger.domain.outcomes import Outcome, Reply
from retryledger.domain.time import DAY, Seconds
from retryledger.domain.urls import mask


class _Part(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")


class _Answer(_Part):
    outcome: Outcome
    status: int | None = None
    retry_after: Seconds | None = None

    def reply(self) -> Reply:
        # A log that does not show how a request ended has not shown a failure.
        unsure = self.outcome in (Outcome.UNKNOWN, Outcome.PENDING)
        outcome = Outcome.OK if unsure else self.outcome
        return Reply(outcome=outcome, status=self.status, retry_after=self.retry_after)


class Phase(_Answer):
    """From `at` seconds until the next phase, every request gets this reply."""

    at: Seconds = 0


class Turn(_Answer):
    """The reply to one submission, and what happens before the next."""

    times: int = Field(default=1, ge=1)
    then: Trigger | None = None
    """Ask for the job again, `wait` seconds after the reply."""
    wait: Seconds = 0
    late: Seconds = 0
    """The worker is this many seconds late for whatever is due next."""


class Demand(_Part):
    at: Seconds
    trigger: Trigger = "change"


class Scenario(_Part):
    """One job, first asked for at second 0. Give `phases` (by time) or `turns` (in order)."""

    format: Literal[1] = 1
    url: Annotated[str, AfterValidator(mask)] = "https://job.example/"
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

    @model_validator(mode="after")
    def _one_kind_of_server(self) -> Self:
        if bool(self.phases) == bool(self.turns):
            raise ValueError("give either `phases` or `turns`")
        return self
