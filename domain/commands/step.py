"""What a command returns, and the draft in which it is put together."""

from datetime import datetime
from typing import Any, Literal, NamedTuple

from retryledger.domain import events as ev
from retryledger.domain.errors import IllegalMove
from retryledger.domain.events import Event
from retryledger.domain.evolve import evolve
from retryledger.domain.job import Job
from retryledger.domain.time import after, utc

Status = (
    Literal["queued", "merged", "throttled", "refused"]  # of asking for a job
    | Literal["claimed", "polling", "deferred"]  # of claiming it
    | Literal["succeeded", "accepted", "retry_scheduled", "ignored"]  # of recording a reply
    | Literal["circuit_opened", "exhausted", "failed"]  # of a reply that ends its attempts
    | Literal["applied", "skipped"]  # of anything
)

# More than the clocks of machines differ by when they are right.
_CLOCKS_DIFFER = 60.0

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
    if type(event) is ev.Deferred:
        return "circuit_opened" if event.hold == "circuit" else "deferred"
    if type(event) is ev.Failed:
        return "exhausted" if event.ending == "exhausted" else "failed"
    return _STATUSES.get(type(event), "applied")


class Step(NamedTuple):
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

    def add(self, event_type: type[Event], **fields: Any) -> None:
        fields["version"], fields["at"] = self.job.version + 1, self.now
        event = event_type.model_validate(fields)
        self.job = evolve(self.job, event)
        self.events.append(event)

    def offer(self, event_type: type[Event], **fields: Any) -> bool:
        """Add the event if the machine allows it, and say whether it did."""
        try:
            self.add(event_type, **fields)
        except IllegalMove:
            return False
        return True

    def rewind(self) -> bool:
        """Move the job's times back if a clock that was ahead wrote them, and say if it did."""
        latest = self.job.updated_at
        is_ahead = latest > self.now and latest > after(self.now, _CLOCKS_DIFFER)
        return is_ahead and self.offer(ev.Rewound)

    def done(self, status: Status, reason: str = "") -> Step:
        return Step(self.job, tuple(self.events), status, reason)
