"""What a command returns."""

from dataclasses import dataclass
from datetime import datetime
from typing import Any, Literal

from retryledger.domain import events as ev
from retryledger.domain.errors import IllegalMove
from retryledger.domain.events import Event
from retryledger.domain.evolve import evolve
from retryledger.domain.job import Job
from retryledger.domain.machine import state_after
from retryledger.domain.time import after, utc

Status = Literal[
    # asking for a job
    "queued",
    "merged",
    "throttled",
    "refused",
    # claiming it
    "claimed",
    "polling",
    # recording a reply
    "succeeded",
    "accepted",
    "retry_scheduled",
    "deferred",
    "circuit_opened",
    "exhausted",
    "failed",
    "ignored",
    # anything
    "applied",
    "skipped",
]

# More than the clocks of machines differ by when they are right.
CLOCK_SLACK = 60.0

_STATUSES: dict[type[Event], Status] = {
    ev.Requeued: "queued",
    ev.Claimed: "claimed",
    ev.Accepted: "accepted",
    ev.PollStarted: "polling",
    ev.Polled: "polling",
    ev.Succeeded: "succeeded",
    ev.RetryScheduled: "retry_scheduled",
    ev.LateReply: "ignored",
    ev.Rejected: "failed",
}


def status_of(event: Event) -> Status:
    """The decision that an event records."""
    if isinstance(event, ev.Deferred):
        return "circuit_opened" if event.hold == "circuit" else "deferred"
    if isinstance(event, ev.Failed):
        return "exhausted" if event.ending == "exhausted" else "failed"
    return _STATUSES.get(type(event), "applied")


@dataclass(frozen=True)
class Step:
    """Store `events` together, or not at all. `job` is what they fold to."""

    job: Job
    events: tuple[Event, ...]
    status: Status
    reason: str = ""


class Draft:
    """A command's events so far, folded as they are added."""

    def __init__(self, job: Job, now: datetime) -> None:
        self.job = job
        self.now = utc(now)
        self.events: list[Event] = []

    def may(self, event_type: type[Event], **fields: Any) -> bool:
        """Whether the machine would let this event happen to the job now."""
        return state_after(self.job, self._next(event_type, fields)) is not None

    def offer(self, event_type: type[Event], **fields: Any) -> bool:
        """Add the event if the machine allows it, and say whether it did."""
        try:
            self.add(event_type, **fields)
        except IllegalMove:
            return False
        return True

    def add(self, event_type: type[Event], **fields: Any) -> None:
        event = self._next(event_type, fields)
        self.job = evolve(self.job, event)
        self.events.append(event)

    def rewind(self) -> None:
        """Move the job's times back, if they were written by a clock that was ahead."""
        if self.job.updated_at > self.now and self.job.updated_at > after(self.now, CLOCK_SLACK):
            self.add(ev.Rewound)

    def done(self, status: Status, reason: str = "") -> Step:
        return Step(self.job, tuple(self.events), status, reason)

    def _next(self, event_type: type[Event], fields: dict[str, Any]) -> Event:
        return event_type(version=self.job.version + 1, at=self.now, **fields)
