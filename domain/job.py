"""A job as its events leave it. Nothing here depends on a policy or the time."""

from dataclasses import dataclass
from datetime import datetime
from enum import StrEnum
from typing import Literal

from retryledger.domain.outcomes import Reply
from retryledger.domain.time import DAY, after


class State(StrEnum):
    """machine.py has the moves between these."""

    QUEUED = "queued"  # it waits for its turn, perhaps until a backoff ends
    SUBMITTING = "submitting"  # its request is out, or was accepted and is being polled
    DEFERRED = "deferred"  # it is held without using an attempt
    SUCCEEDED = "succeeded"  # it is done, perhaps with warnings
    FAILED = "failed"  # it was given up or cancelled


WAITING = frozenset({State.QUEUED, State.DEFERRED})
FINISHED = frozenset({State.SUCCEEDED, State.FAILED})

Hold = Literal["retry_after", "budget", "circuit", "backoff"]
Ending = Literal["exhausted", "permanent", "put_off"]
"""The ways in which a reply gives a job up."""
EpisodeEnding = Literal[Ending, "succeeded", "circuit", "requeued", "cancelled", "abandoned"]


@dataclass(frozen=True, kw_only=True)
class Claim:
    """The right to make one submission, and the polling that may follow it."""

    version: int
    at: datetime
    url: str
    token: str | None
    """Whose reply counts. None between polls."""
    due_at: datetime
    """When the token expires or, between polls, when the next poll is due."""
    endpoint: str | None = None
    """Where the request goes, if not to `url`."""
    payload: str | None = None
    method: str | None = None
    forced: bool = False
    poll_deadline: datetime | None = None
    """Set once the server has accepted the job."""
    ticket: str | None = None
    """A reference to what the server's acceptance said to poll."""
    site: str | None = None
    polls: int = 0
    placed: int | None = None
    """The version of the latest event, during the claim, that sent the job to its line's end."""


@dataclass(frozen=True, kw_only=True)
class Episode:
    """One run of attempts, from its first claim to success, giving up or a requeue."""

    number: int
    started_at: datetime
    submissions: int = 0
    failures: int = 0
    ended_at: datetime | None = None
    ending: EpisodeEnding | None = None


@dataclass(frozen=True, kw_only=True)
class Job:
    id: str
    kind: str
    url: str
    """Normalised, with secrets masked."""
    key: str | None = None
    tag: str | None = None
    guarded: bool = False
    """Its owner's own client sends it, under a guard. No worker ever does."""
    site: str | None = None
    """The `file.py:line` of the latest guarded call."""
    salt: str | None = None
    once: bool = False
    priority: int = 0
    """Among jobs that are due, a higher one goes first."""
    ordering_key: str | None = None
    """Jobs that share one go one at a time, in the order in which they were asked for."""
    trace: str | None = None
    """The W3C `traceparent` of the latest request for it."""
    state: State
    version: int
    updated_at: datetime
    """The latest time that any of its events has, unless the clock was put back since."""
    requeued_at: datetime
    due_at: datetime
    """The latest due time chosen. See `run_at` for what comes next."""
    waits: bool = False
    """Whether `due_at` lay ahead when it was chosen."""
    start_at: datetime | None = None
    """The caller asked that the next request not leave before this."""
    by_cron: bool = False
    """`start_at` is the time of a cron's first run."""
    hold: Hold | None = None
    reason: str = ""
    """Why the latest decision was taken."""

    payload: str | None = None
    result: str | None = None
    """A reference to the body of the latest success."""
    last_reply: Reply | None = None
    generation: int = 1
    """It rises whenever the job needs a new idempotency key."""
    depth: int = 0
    """How many follow-up jobs lie between a caller and this one."""
    from_schedule: bool = False
    """It follows up a recurring job, and no caller has asked for it. If it recurred too, each run
    would add more runs for ever."""

    claim: Claim | None = None
    lapsed: Claim | None = None
    """The latest claim, if it ended with the server's verdict unknown: it expired, or a poll was
    turned away. Until the job is sent again, it can be taken up where it stopped."""
    episode: Episode | None = None
    submissions: int = 0
    failures: int = 0
    """Counted failures since the latest success, requeue or circuit."""
    lifetime: int = 0
    """Counted failures and automatic requeues since the latest reset."""
    recent: tuple[datetime, ...] = ()
    """The latest claims, oldest first: as many as the budget needs."""
    unsent: int = 0
    """Claims in a row that ended by no fault of the server's, and so used no attempt."""
    budget: int | None = None
    """The budget that was last applied to the job."""
    max_attempts: int | None = None
    """The cap at its latest claim. None if there was none, or if the claim did not record it."""

    not_before: datetime | None = None
    """The server's Retry-After. It outlives requeues, unless they are forced."""
    put_off: int = 0
    """Retry-Afters in a row."""
    put_off_since: datetime | None = None

    follow_up_at: datetime | None = None
    """The earliest that the pending change can fire, or None if there is none."""
    follow_up_carried: bool = False
    """The request that is out carries the pending change."""
    recur_at: datetime | None = None
    forced: bool = False
    """Its next request goes whatever the budget or a Retry-After says."""
    cancelled: bool = False
    pausing: bool = False
    """It pauses once its claim ends."""
    paused_from: State | None = None
    hits: int = 0
    refused_at: datetime | None = None
    """When a request for it was last refused, to within a day."""

    @property
    def paused(self) -> bool:
        return self.paused_from is not None

    @property
    def follow_up(self) -> bool:
        return self.follow_up_at is not None

    @property
    def idempotency_key(self) -> str:
        salt = f"-{self.salt}" if self.salt else ""
        return f"{self.id}{salt}-{self.generation}"

    @property
    def at_rest(self) -> bool:
        """It is finished, and nothing will send it again unless someone asks."""
        return self.state in FINISHED and self.tend_at is None

    @property
    def awaits_cron(self) -> bool:
        """Nothing has happened to it yet at or after the time of its cron's first run."""
        return self.by_cron and self.start_at is not None and self.start_at > self.updated_at

    @property
    def in_line(self) -> bool:
        """Whether it owes a request that later jobs with its ordering key have to wait for.

        A pending change is such a request. A schedule's run is not, until its time has come.
        """
        if self.ordering_key is None or self.guarded or self.awaits_cron:
            return False
        return self.follow_up or (self.paused_from or self.state) not in FINISHED

    @property
    def send_at(self) -> datetime | None:
        """When a submission or a poll is due."""
        if self.claim:
            return None if self.claim.token else self.claim.due_at
        if self.state not in WAITING or self.paused_from:
            return None
        return max(self.due_at, self.start_at) if self.start_at else self.due_at

    @property
    def waits_until(self) -> datetime | None:
        """`send_at`, or None if the job was asked to go at once, whatever the clock then said."""
        return self.send_at if self.waits or self.start_at or self.claim else None

    def is_due(self, now: datetime) -> bool:
        """Whether a submission or a poll may leave."""
        return self.send_at is not None and (self.waits_until or now) <= now

    @property
    def tend_at(self) -> datetime | None:
        """When `advance` has work: an expiry, a follow-up, a recurrence or a line to join."""
        if self.claim:
            return self.claim.due_at if self.claim.token else None
        if self.state in FINISHED:
            return min(filter(None, (self.follow_up_at, self.recur_at)), default=None)
        return self.send_at if self.ordering_key and self.awaits_cron else None

    @property
    def run_at(self) -> datetime | None:
        """When the next request is expected, if one is."""
        return self.send_at if self.claim else self.send_at or self.tend_at

    def budget_used(self, now: datetime) -> int:
        """Submissions in the 24 hours before `now`, counted as far as the budget reaches."""
        start = after(now, -DAY)
        return sum(at > start for at in self.recent)
