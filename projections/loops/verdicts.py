"""What an analysis concludes. The fields are those of the commands' JSON."""

from dataclasses import dataclass
from datetime import datetime
from enum import StrEnum
from typing import Literal, NamedTuple

Ending = Literal["recovered", "stopped", "ongoing"]
Confidence = Literal["high", "medium", "low"]

ASSUMPTIONS = (
    "The policy runs on a virtual clock, from a loop's first submission to its last, or to the "
    "end of the log if it recovered.",
    "A request gets the latest outcome that was logged for the job at or before it.",
    "The first submission is the demand. One after a failure is the old system's retry, and one "
    "after a success is a new change.",
)


class Remedy(NamedTuple):
    setting: str
    remedy: str


STOP_AT_THE_HOST = Remedy(
    "circuit_failures",
    "stop sending to a host that keeps failing, with one circuit or retry budget for all its jobs",
)
"""What helps when the requests are, or may be, many pieces of work."""

LIMIT_SUCCESSES = Remedy(
    "budget, with count_successes = true", "limit how often the same request may be sent"
)
"""What helps when a guarded program repeats a call that succeeds."""


class Pattern(StrEnum):
    """Most specific first, which is the order they are reported in."""

    NESTED_RETRIES = "nested_retries"
    IGNORED_RATE_LIMIT = "ignored_rate_limit"
    OVERLAPPING_SENDS = "overlapping_sends"
    NO_BACKOFF = "no_backoff"
    NO_CAP = "no_cap"
    RESUBMISSION_AFTER_SUCCESS = "resubmission_after_success"
    # In these a failure does not cause the next try, so no retry setting helps.
    COMPETING_POLLERS = "competing_pollers"
    REDIRECT_LOOP = "redirect_loop"
    MISSING_ROUTE = "missing_route"
    BAD_CREDENTIALS = "bad_credentials"
    FAILING_SCHEDULE = "failing_schedule"


class Excuse(StrEnum):
    """Why a job that passed the thresholds is not called a loop."""

    BACKED_OFF = "backed_off"
    WAITED_AS_TOLD = "waited_as_told"
    MISSING_ASSET = "missing_asset"
    PAGE_VIEWS = "page_views"
    NO_RHYTHM = "no_rhythm"
    DIFFERENT_WORK = "different_work"
    UNKNOWN_WORK = "unknown_work"
    REPEATED_SUCCESS = "repeated_success"
    NO_CLOCK = "no_clock"


@dataclass(frozen=True)
class Finding:
    """One pattern, inferred from outcomes and timing: a log does not show the client's code."""

    pattern: Pattern
    evidence: str
    setting: str | None
    """The setting that would stop it, if one would."""
    remedy: str
    source: str | None
    lines: tuple[int, ...]
    """The first lines of `source` that show it."""


@dataclass(frozen=True, kw_only=True)
class Estimate:
    """What a client's retry settings seem to be.

    With nesting, `first_wait`, `growth` and `longest_wait` are the outer layer's.
    """

    attempts: int
    gave_up: bool
    """It stopped by itself, so `attempts` is its cap. Otherwise the cap is at least that."""
    first_wait: float
    """Seconds."""
    growth: float
    """How many times longer each wait is than the one before. 1 is a steady wait."""
    longest_wait: float | None
    """Where a growing wait was seen to level off."""
    nesting: int
    """The tries that an inner layer makes for each outer one. 1 if no second layer shows."""
    inner_wait: float | None
    """The inner layer's first wait."""
    confidence: Confidence
    basis: str
    """The reason for the confidence."""
    summary: str

    def __str__(self) -> str:
        return f"{self.summary} ({self.confidence} confidence: {self.basis})"


@dataclass(frozen=True, kw_only=True)
class Repetition:
    """A job that repeated enough to pass the thresholds."""

    url: str
    """Or the name of a job that has no URL, or a message that names none."""
    job: str
    kind: str
    client: str | None
    agent: str | None
    """The commonest User-Agent."""
    work: str | None
    """The task id or idempotency key that was repeated."""
    submissions: int
    """A loop's include the success that ended it, if that came in step with the rest."""
    failures: int
    cause: str | None
    """The commonest exception or message, or else status or outcome, if any is logged."""
    message: str | None = None
    """The line that repeats, masked, if it was found in messages and not in requests."""
    site: str | None = None
    """The `file.py:line` that makes the call, where a guard saw it."""


@dataclass(frozen=True, kw_only=True)
class Loop(Repetition):
    """One stretch in which a machine repeated one piece of work."""

    pattern: Pattern
    """The most specific of `findings`."""
    suspected: bool
    """The timing is a loop's, but the log cannot show that each request was the same work."""
    consecutive_failures: int
    """The longest run of failures with no success between them."""
    first: datetime
    last: datetime
    findings: tuple[Finding, ...]
    simulated: int | None = None
    """What the policy would have sent. This and the next four are None if none was simulated."""
    pending: bool | None = None
    given_up: int | None = None
    delayed: int | None = None
    delay: float | None = None
    identified: bool
    """The requests can be taken as one piece of work, so a policy can be run against them."""
    method: str | None
    rhythm: str
    """What shows that a machine did it, such as "every 1 min"."""
    ending: Ending
    estimate: Estimate | None = None
    """The retry settings that the client seems to have. Only the largest loops get one."""
    group: int = 0
    """Near-identical loops share a number: the position of the largest of them, from 1."""
    change: str
    """What to change, in words: the cause first, and then the remedies of `findings`."""
    over_at: datetime
    """When it can be taken to be over, if nothing more is sent."""

    @property
    def retries(self) -> bool:
        """Whether a retry setting is the cure, and so worth simulating."""
        return any(finding.setting for finding in self.findings)


@dataclass(frozen=True, kw_only=True)
class Storm:
    """Many jobs at one host, each retried in the same stretch of time."""

    host: str | None
    """None for a queue's tasks, and where a server logs only paths."""
    kind: str
    url: str
    """The most submitted route, with its ids folded, or the task's name."""
    jobs: int
    submissions: int
    failures: int
    amplification: float
    """Submissions for each job."""
    first: datetime
    last: datetime
    clients: int
    """How many addresses took part, or 0 if none is logged."""
    client: str | None
    """The busiest of them."""
    agent: str | None
    cause: str | None
    setting: str
    remedy: str


@dataclass(frozen=True, kw_only=True)
class SetAside(Repetition):
    """A job that repeated enough to pass the thresholds, and why it is not called a loop."""

    reason: str
    code: Excuse
    first: datetime | None
    last: datetime | None
    change: str | None = None
    """What would put an end to it, where the log shows that."""


@dataclass(frozen=True)
class Unexplained:
    """Lines that look like trouble, and that are in no loop."""

    message: str
    """One of them, masked."""
    lines: int
    source: str
    line: int


@dataclass(frozen=True, kw_only=True)
class WhatIf:
    """What the policy saves and what it costs, summed over `jobs` jobs."""

    policy: str
    scope: str
    """`loops` or `all`."""
    jobs: int
    observed: int
    simulated: int
    given_up: int
    """Demands that succeeded in the log, but that the policy gave up on."""
    delayed: int
    """Demands that it got done later than the log did, or left waiting."""
    delay: float
    """The longest such delay, in seconds."""
    pending: int
    """Jobs with work still waiting at the end."""
    assumptions: tuple[str, ...] = ASSUMPTIONS
    left_out: int = 0
    """Submissions in the scope that were not simulated, because their identity is unknown."""
