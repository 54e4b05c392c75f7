"""A claim on its way out, and the answer that comes back."""

from dataclasses import dataclass
from datetime import datetime
from typing import NamedTuple

from retryledger.adapters.payloads import Payload, Result
from retryledger.domain.job import Job
from retryledger.domain.outcomes import Reply


@dataclass(frozen=True, repr=False)
class Order:
    """A stored claim, ready to be sent."""

    job_id: str
    kind: str
    token: str
    idempotency_key: str
    payload: Payload | None
    ticket: str | None
    """What to poll; None for a submission."""
    claimed_at: datetime
    started: float
    """time.monotonic() at the claim. The deadline counts from here, not from the send."""
    job: Job | None = None
    """As the claim left it."""
    last_result: Result | None = None
    """The job's result so far, if its kind is conditional. The body is not needed."""


class Answer(NamedTuple):
    reply: Reply
    blob: bytes | None = None
    """What `reply.result` refers to, unless that is already stored."""
