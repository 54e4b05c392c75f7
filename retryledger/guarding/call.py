"""One guarded call, from its caller to the store."""

from concurrent.futures import Future
from dataclasses import dataclass
from datetime import datetime
from functools import lru_cache

from retryledger.domain.commands.guard import Try
from retryledger.domain.guard import Subject
from retryledger.domain.outcomes import Reply
from retryledger.domain.policy import Policy
from retryledger.domain.urls import digest, host_of


@dataclass(slots=True, eq=False)
class Call:
    subject: Subject
    """Its URL is not masked yet, since a healthy call has no time for that."""
    policy: Policy
    sent_at: datetime
    is_identified: bool = True
    """Whether calls with the same id are known to be the same work."""
    is_paced: bool = False
    """Its host has a rate, which workers share."""
    is_sdk_retry: bool = False

    stored: Try | None = None
    """How the store let it go, if the store was asked."""
    remembered: Try | None = None
    """How memory let it go, in the store's place."""
    gave_up: bool = False
    """Its caller no longer waits for the store's answer."""
    would_be_refused: bool = False
    """Only an observing guard lets such a call go, and it then changes no wait."""

    reply: Reply | None = None
    duration: float = 0.0
    recorded: Future[bool] | None = None
    """Set if its caller waits for the reply to be stored. False means that the store is down."""

    @property
    def endpoint(self) -> str:
        return self.subject.url.partition("?")[0]

    @property
    def circuit_id(self) -> str:
        return _circuit_id(self.subject.kind, self.subject.method, self.endpoint)

    @property
    def traffic_id(self) -> str:
        return _traffic_id(self.subject.kind, "/".join(self.endpoint.split("/", 3)[:3]))

    def timed_reply(self) -> Reply:
        assert self.reply
        return self.reply.model_copy(update={"duration": self.duration})

    def unasked(self) -> Try:
        return Try(self.sent_at, self.subject.method)


@lru_cache(maxsize=1024)
def _circuit_id(kind: str, method: str | None, endpoint: str) -> str:
    return digest("endpoint", kind, method or "", endpoint)


@lru_cache(maxsize=1024)
def _traffic_id(kind: str, origin: str) -> str:
    return digest("host", kind, host_of(origin, with_default_port=True))
