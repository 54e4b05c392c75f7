"""One guarded call, from its caller to the store."""

from concurrent.futures import Future
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import lru_cache

from retryledger.domain.commands.guard import Try
from retryledger.domain.guard import Subject
from retryledger.domain.outcomes import Reply
from retryledger.domain.policy import Policy
from retryledger.domain.urls import digest, host_of


@dataclass(slots=True, eq=False)
class Call:
    """Its fields are plain values, and the rest is worked out later, off a healthy call's path."""

    id: str
    kind: str
    method: str | None
    url: str
    """Not yet masked."""
    key: str | None
    policy: Policy
    started: float
    """A Unix time, by the store's clock."""
    is_identified: bool = True
    """Whether calls with the same id are known to be the same work."""
    is_paced: bool = False
    """Its host has a rate, which workers share."""
    is_sdk_retry: bool = False

    stored: Try | None = None
    """How the store let it go, if the store was asked."""
    remembered: Try | None = None
    """How the rules in memory let it go, if they decided in the store's place."""
    gave_up: bool = False
    """Its caller no longer waits for the store's answer."""
    would_be_refused: bool = False
    """Only an observing guard lets such a call go, and it then changes no wait."""

    reply: Reply | None = None
    elapsed: float = 0.0
    recorded: Future[bool] | None = None
    """Set if its caller waits for the reply to be stored. False means that the store is down."""

    @property
    def subject(self) -> Subject:
        return Subject(self.id, self.kind, self.method, self.url, self.key)

    @property
    def sent_at(self) -> datetime:
        return datetime.fromtimestamp(self.started, UTC)

    @property
    def duration(self) -> float:
        return round(max(self.elapsed, 0.0), 6)  # the clock may have been put back

    @property
    def endpoint(self) -> str:
        return self.url.partition("?")[0]

    @property
    def circuit_id(self) -> str:
        return _circuit_id(self.kind, self.method, self.endpoint)

    @property
    def traffic_id(self) -> str:
        return _traffic_id(self.kind, "/".join(self.url.split("/", 3)[:3]))

    def timed_reply(self) -> Reply:
        assert self.reply
        return self.reply.model_copy(update={"duration": self.duration})

    def unasked(self) -> Try:
        return Try(self.sent_at, self.method)


@lru_cache(maxsize=1024)
def _circuit_id(kind: str, method: str | None, endpoint: str) -> str:
    return digest("endpoint", kind, method or "", endpoint)


@lru_cache(maxsize=1024)
def _traffic_id(kind: str, origin: str) -> str:
    return digest("host", kind, host_of(origin, with_default_port=True))
