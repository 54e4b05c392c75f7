"""A claim on its way out, and the answer that comes back."""

from datetime import datetime
from typing import NamedTuple

from retryledger.adapters.payloads import Payload, Result
from retryledger.domain.job import Job
from retryledger.domain.outcomes import Reply


class Order(NamedTuple):
    """A stored claim, ready to be sent."""

    kind: str
    token: str
    idempotency_key: str
    payload: Payload | None
    ticket: str | None
    """What to poll; None for a submission."""
    claimed_at: datetime
    started: float
    """time.monotonic() at the claim. The deadline counts from here, not from the send."""
    unsent: int = 0
    """See Job.unsent."""
    trace: str | None = None
    result: str | None = None
    """The reference of the job's result so far."""
    last_result: Result | None = None
    """That result without its body, if the kind is conditional."""
    job: Job | None = None
    """As the claim left it, for the user's hooks and tracer."""


class FullReply(NamedTuple):
    reply: Reply
    blob: bytes | None = None
    """What `reply.result` refers to, unless that is already stored."""
