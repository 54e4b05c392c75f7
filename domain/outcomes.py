"""What a submission came to, and how to read that from HTTP."""

from enum import StrEnum
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from retryledger.domain.settings import Frozen
from retryledger.domain.text import storable


class Outcome(StrEnum):
    OK = "ok"
    DEGRADED = "degraded"
    PENDING = "pending"  # accepted remotely, to be polled
    UNKNOWN = "unknown"  # a log did not say, or the request is still out
    TIMEOUT = "timeout"
    CONNECTION = "connection"
    HTTP_429 = "http_429"
    HTTP_5XX = "http_5xx"
    HTTP_4XX = "http_4xx"
    PARSING = "parsing"
    BLOCKED = "blocked"
    AUTHENTICATION = "authentication"
    UNEXPECTED = "unexpected"
    REMOTE_FAILED = "remote_failed"
    CLAIM_EXPIRED = "claim_expired"


SUCCESSES = frozenset({Outcome.OK, Outcome.DEGRADED})
FAILURES = frozenset(Outcome) - SUCCESSES - {Outcome.PENDING, Outcome.UNKNOWN}
TRANSIENT = frozenset({Outcome.TIMEOUT, Outcome.CONNECTION, Outcome.HTTP_429, Outcome.HTTP_5XX})
"""The failures that say that the server is in trouble, and nothing about the request."""

# Before validation, since pydantic refuses the lone surrogates that an error message may hold.
Words = Annotated[str, BeforeValidator(lambda text: storable(str(text)))]


class Reply(Frozen):
    """A classified reply, or the lack of one."""

    outcome: Outcome
    status: int | None = None
    retry_after: float | None = Field(default=None, ge=0, allow_inf_nan=False)
    duration: float | None = Field(default=None, ge=0, allow_inf_nan=False)
    redirects: int = 0
    resends: int = 0
    """Further requests that an auth flow made, as Digest does after its challenge."""
    detail: Words = ""
    result: str | None = None
    """Where the body is kept: a reference into the embedder's storage."""
    reset_after: float | None = Field(default=None, ge=0, allow_inf_nan=False)
    """Seconds until a used-up rate limit allows more, by any sign other than Retry-After."""
    should_retry: bool | None = None
    """The server's own word on whether another try could help."""
    unsent: Literal["local", "stale"] | None = None
    """The failure was not the server's. `local`: our machine could not send the request at all.
    `stale`: it was written to a kept-alive connection that the server had closed."""

    left: bool = True
    """False if the request was refused or could not be made, so that nothing left this machine."""

    connected: bool = True
    """False if no connection could be made, so that the server never saw the request."""

    def brief(self) -> str:
        """The status and detail, where there are any."""
        status = f"status {self.status}" if self.status else ""
        return f"{status}, {self.detail}" if status and self.detail else status or self.detail

    def __str__(self) -> str:
        brief = self.brief()
        return f"{self.outcome} ({brief})" if brief else str(self.outcome)


def outcome_of(status: int) -> Outcome:
    """The default class of a reply that our own worker received."""
    if 200 <= status < 300 or status == 304:
        return Outcome.OK
    if status == 429:
        return Outcome.HTTP_429
    if status in (401, 403):
        return Outcome.AUTHENTICATION
    return {4: Outcome.HTTP_4XX, 5: Outcome.HTTP_5XX}.get(status // 100, Outcome.UNEXPECTED)


def logged_outcome_of(status: int | None) -> Outcome:
    """The class of a status in someone else's log, where a redirect was probably followed."""
    if not status:
        return Outcome.UNKNOWN
    if status // 100 in (1, 3):
        return Outcome.OK
    return Outcome.TIMEOUT if status == 499 else outcome_of(status)
