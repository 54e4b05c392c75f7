"""Everything that can happen, as frozen facts.

The names of the classes, their fields and their defaults are the stored format: see `codec` before
changing one. Events are never rewritten, so they hold masked URLs and references, never bodies.
"""

import re
from datetime import datetime
from typing import Any, ClassVar, Literal

from retryledger.domain.identity import DEFAULT_KIND
from retryledger.domain.job import Ending, Hold, State
from retryledger.domain.outcomes import Reply, Words
from retryledger.domain.settings import Frozen

RefusalReason = Literal[
    "backoff", "retry_after", "budget", "paused", "circuit", "retries", "rate", "slowed"
]
HandlerStatus = Literal["applied", "skipped", "failed"]


class Event(Frozen):
    type: ClassVar[str]
    """The name of its class, as in `retry_scheduled`."""
    version: int
    """Its place in the aggregate's history, from 1. This orders events; `at` does not."""
    at: datetime

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        cls.type = re.sub("(?<=.)(?=[A-Z])", "_", cls.__name__).lower()


# Asking for a job


class Created(Event):
    job_id: str
    kind: str = DEFAULT_KIND
    url: str
    key: str | None = None
    payload: str | None = None
    depth: int = 0
    configured: bool = False
    """Its kind had settings, so a worker that lacks them must leave the job alone."""
    tag: str | None = None
    salt: str | None = None
    """Part of its idempotency keys, so that no other job with this id ever has the same ones."""
    guarded: bool = False
    """Its owner's own client sends it, under a guard. No worker ever does."""
    from_schedule: bool = False
    """It follows up a recurring job, directly or not, so it gets no schedule of its own."""
    once: bool = False
    """It stands for one happening, so asking for it again does not change its idempotency key."""
    priority: int = 0
    ordering_key: str | None = None
    trace: str | None = None
    """The W3C `traceparent` of whoever asked, here and in the other events that have it."""
    site: str | None = None
    """The `file.py:line` that made a guarded call, here and in the other events that have it."""


class Requeued(Event):
    trigger: Literal["explicit", "change", "auto", "schedule"]
    due_at: datetime
    payload: str | None = None
    url: str | None = None
    """Set when a job with an explicit key moves to another URL."""
    depth: int = 0
    forced: bool = False
    by: Words | None = None
    """Who or what gave an operator's command, here and in the other events that have it."""
    trace: str | None = None


class Changed(Event):
    """A change arrived that cannot be sent yet. It is now the pending follow-up."""

    due_at: datetime | None = None
    """None if it only goes with the next run that the job's cron brings."""
    payload: str | None = None
    url: str | None = None
    depth: int = 0
    trace: str | None = None


class Placed(Event):
    """The job now has this priority, and goes to the end of this key's line."""

    priority: int = 0
    ordering_key: str | None = None


class Refused(Event):
    """Someone is still asking for a job that may not run. It is noted at most once a day."""


class Rewound(Event):
    """The clock had been ahead and was put right, so the job's times move back with it."""


class Scheduled(Event):
    """The caller named a time before which the job must not be sent, or withdrew it."""

    start_at: datetime | None = None
    by_cron: bool = False
    """It was not the caller, but the job's cron, that named the time."""


class Tagged(Event):
    """A job that had no tag was asked for again with one."""

    tag: str


class FollowUpPostponed(Event):
    due_at: datetime


class Rescheduled(Event):
    """The kind gained or lost its `every` after the job had finished."""

    recur_at: datetime | None = None


# Sending


class Claimed(Event):
    """One request may leave. It is stored before it does."""

    token: str
    expires_at: datetime
    method: str | None = None
    budget: int | None = None
    forced: bool = False
    max_attempts: int | None = None
    endpoint: str | None = None
    """Where the request goes, masked, if its kind sends it somewhere other than its URL."""
    site: str | None = None


class Reclaimed(Event):
    """The job takes up its lapsed claim again, instead of making a new submission."""

    poll_deadline: datetime | None = None
    """Set when polling is resumed. Otherwise the claim's reply has come after all."""
    by: Words | None = None


class Accepted(Event):
    """The server has begun the work, so the claim goes on as polling."""

    reply: Reply
    poll_at: datetime
    deadline: datetime


class PollStarted(Event):
    token: str
    expires_at: datetime


class Polled(Event):
    """A poll that settled nothing."""

    reply: Reply
    poll_at: datetime


class Succeeded(Event):
    reply: Reply
    recur_at: datetime | None = None


class RetryScheduled(Event):
    reply: Reply
    reason: str
    due_at: datetime
    counted: bool = True
    """Whether the failure used an attempt."""
    new_key: bool = False
    """The next attempt gets a new idempotency key, since the work under this one is dead."""


class Deferred(Event):
    """The job is held. With a `reply`, that also ends its claim."""

    hold: Hold
    reason: str
    due_at: datetime
    reply: Reply | None = None
    new_key: bool = False
    budget: int | None = None
    """The budget that was used up."""


class Failed(Event):
    ending: Ending
    reason: str
    reply: Reply
    not_before: datetime | None = None
    """The server's last Retry-After, which outlives the job's giving up."""
    recur_at: datetime | None = None


class LateReply(Event):
    """A reply for a claim that had already expired or been cancelled. It changes nothing."""

    token: str
    reply: Reply


class Rejected(Event):
    """The job cannot be sent as it is stored, so it fails without a request."""

    reason: Words


# An operator's commands


class Cancelled(Event):
    by: Words | None = None


class PauseRequested(Event):
    """The job will pause once its claim ends."""

    by: Words | None = None


class Paused(Event):
    by: Words | None = None


class Resumed(Event):
    state: State
    by: Words | None = None


class Hit(Event):
    """Its result was used."""


class Forgotten(Event):
    """The job's payloads and results were erased."""


# A job that its owner's own client sends, under a guard


class Joined(Event):
    """Another caller sends the same request while the job's claim is out."""

    method: str | None = None
    budget: int | None = None
    site: str | None = None


class Reported(Event):
    """The reply to a request that holds no claim: a first try, or one that joined a claim."""

    sent_at: datetime
    reply: Reply
    method: str | None = None
    joined: int | None = None
    """The version of the Joined event that has already counted the request."""
    late: bool = False
    """Its claim had ended, so the request and an outcome for it are already counted."""
    counted: bool = False
    """Whether it is a failure that lengthens the wait."""
    reason: str = ""
    due_at: datetime | None = None
    not_before: datetime | None = None
    budget: int | None = None
    site: str | None = None


class Slowed(Event):
    """Its caller keeps coming straight back, so the guard spaces out its tries."""

    site: str | None = None
    enforced: bool = True


class Abandoned(Event):
    """Its caller has stopped trying, so its episode is over."""


# One run of one completion handler


class HandlerScheduled(Event):
    job_id: str
    job_version: int
    kind: str
    handler: str
    payload: str | None = None
    result: str | None = None
    depth: int = 0


class HandlerStarted(Event):
    expires_at: datetime


class SkippedItem(Frozen):
    item: Words
    reason: Words


class HandlerFinished(Event):
    status: HandlerStatus
    reason: Words = ""
    retry_at: datetime | None = None
    done: tuple[str, ...] = ()
    """Digests of the items that need no further try."""
    skipped: tuple[SkippedItem, ...] = ()


# What a log showed


class Sighting(Frozen):
    """One request as a log showed it."""

    at: datetime
    url: str
    outcome: str
    method: str | None = None
    status: int | None = None
    client: str | None = None
    duration: float | None = None
    retry_after: float | None = None
    payload: str | None = None
    source: str | None = None
    line: int | None = None
    agent: str | None = None
    referer: str | None = None
    cause: str | None = None
    work: str | None = None
    attempt: int | None = None
    wait: float | None = None
    user: str | None = None
    site: str | None = None
    calls: int = 1
    """How many like calls it stands for."""
    span: float | None = None
    """Seconds from the first of them to the last."""


class Refusals(Frozen):
    """Calls to one URL that a guard refused for one reason, within a few seconds of `at`."""

    at: datetime
    url: str
    reason: RefusalReason
    count: int
    enforced: bool = True
    """False if the guard only observed: the calls went, and are among the sightings too."""
    succeeded: int = 0
    """Of calls that an observing guard let go, how many then succeeded."""
    site: str | None = None


class Observed(Event):
    """Submissions of one job by a foreign system, which never obeyed our machine."""

    kind: str
    job: str
    label: str = ""
    first: int
    """The number of the first sighting, which is higher than that of any before it."""
    sightings: tuple[Sighting, ...]
    files: tuple[tuple[str, str], ...] = ()
    """Each source's name and fingerprint, which tells a rotated log from its namesakes."""
    guarded: bool = False
    """A guard saw these calls, which needed no claim. They come from no log."""
    refusals: tuple[Refusals, ...] = ()


class Retracted(Event):
    """Sightings of one job that a wrong import stored, and that no longer count."""

    kind: str
    sightings: tuple[tuple[int, datetime, str, str], ...]
    """The number, time, URL and outcome of each."""
    calls: int = 1
    """How many submissions each stood for: 0 for a log's messages."""


# What purged histories leave behind. Each of these is the only event of its stream, and the next
# purge replaces it with one that adds its own counts.


class DayPurged(Event):
    """How many of one URL's submissions on one day were purged by age."""

    day: datetime
    """Its start, in UTC."""
    kind: str
    url: str
    tag: str | None = None
    outcomes: tuple[tuple[str, int], ...]
    further: tuple[tuple[str, int, int, int], ...] = ()
    """For each outcome that had any: its polls, redirects and resends."""
    unreached: tuple[tuple[str, int], ...] = ()
    """For each outcome that had any: the requests for which no connection could be made."""
    marks: str = ""
    """Short checksums of the imported requests among them, so that importing their log again
    adds nothing."""


class Purged(Event):
    """What purged histories had added to the metrics, which must never count down."""

    counters: tuple[tuple[str, str, str, int], ...]
    """The metric, kind, label and value of each."""


TYPES: dict[str, type[Event]] = {each.type: each for each in Event.__subclasses__()}
