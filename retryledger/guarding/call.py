"""One guarded call, from its caller to the store."""

from collections.abc import Hashable
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import NamedTuple

from retryledger.adapters.clients.intercepted import Intercepted
from retryledger.domain.commands.guard import Refusal, Try
from retryledger.domain.events import RefusalReason
from retryledger.domain.guard import Aims, is_routine, request_id
from retryledger.domain.outcomes import Reply
from retryledger.domain.policy import Policy


class Stop(NamedTuple):
    """What slowed, held and refused calls are counted by. The URL is not yet masked."""

    kind: str
    url: str
    site: str | None
    reason: RefusalReason
    enforced: bool


@dataclass(slots=True, eq=False)
class Call:
    """A healthy call fills in little of this."""

    kind: str
    method: str | None
    """An attempt has none."""
    url: str
    """Not yet masked."""
    site: str | None
    policy: Policy
    is_limited: bool
    """The user has set a limit on its host or its URL."""
    started: float
    """A Unix time, by the store's clock."""
    intercepted: Intercepted | None = None
    """Let go when the call ends, since the call then waits in memory."""
    ignores_body: bool = False
    id: str | None = None
    """That of its job. Most healthy calls never need one, and a streamed upload has none."""
    key: str | None = None
    """A digest of the user's key."""

    caller: Hashable = None
    follows_a_failure: bool = False
    is_retry: bool = False
    """Its caller has come straight back to what has just failed."""
    is_jobless: bool = False
    """Its failure says nothing about this one request, and is left out of any job."""
    is_ignored: bool = False
    """Guards turned out to be off."""
    answer: Refusal | Try | None = None
    """The store's, if it was asked."""
    gave_up: bool = False
    """Its caller no longer waits for that answer."""
    remembered: Try | None = None
    """How the stand-in let it go, if that decided in the store's place."""
    refusal: Refusal | None = None
    """Why it is not to be sent."""
    would_stop: Stop | None = None
    """An observing guard has let it go all the same."""

    reply: Reply | None = None
    redirect: tuple[str | None, str] | None = None
    """The method and URL that the reply leads to."""
    elapsed: float = 0.0

    def identify(self) -> str | None:
        intercepted = self.intercepted
        if self.id is None and intercepted:
            body, headers = b"" if self.ignores_body else intercepted.body(), intercepted.headers()
            if self.ignores_body:
                headers = [pair for pair in headers if not pair[0].lower().startswith("content-")]
            if proxy := intercepted.proxy():  # to its server, each proxy is another client
                headers.append(("via", str(proxy)))
            if body is not None:
                self.id = request_id(self.kind, intercepted.method, self.url, headers, body)
        return self.id

    def aims(self) -> Aims:
        if self.key or self.intercepted is None:
            return Aims(self.id, self.id, self.id)
        return Aims.of(self.method, self.url, self.intercepted.body())

    @property
    def is_routine(self) -> bool:
        return self.reply is not None and is_routine(self.reply, is_retry=self.is_retry)

    @property
    def tried(self) -> Try:
        """How it left."""
        if isinstance(self.answer, Try):
            return self.answer
        return Try(datetime.fromtimestamp(self.started, UTC), self.method, self.site)
