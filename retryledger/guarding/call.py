"""One guarded call, from its caller to the store."""

import math
from concurrent.futures import Future
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cache
from typing import Any, NamedTuple, cast

from retryledger.adapters.clients.exchange import Exchange
from retryledger.domain.commands.guard import Refusal, Try
from retryledger.domain.errors import NotDue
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
    url: str
    """Not yet masked."""
    site: str | None
    policy: Policy
    started: float
    """A Unix time, by the store's clock."""
    exchange: Exchange | None = None
    """Let go when the call ends, since the call then waits in memory. An attempt has none."""
    ignores_body: bool = False
    id: str | None = None
    """That of its job. Most healthy calls never need one, and a streamed upload has none."""
    key: str | None = None
    """A digest of the user's key."""
    is_limited: bool = False
    """The user has set a limit on its host or its URL."""

    is_retry: bool = False
    """Its caller has come straight back to what has just failed."""
    is_jobless: bool = False
    """Its failure says nothing about this one request, and is left out of any job."""
    is_frequent: bool = False
    """Its URL is called often enough to be counted by itself."""
    work: str | None = None
    """The id that a healthy call shares with the other calls to its URL, if they are all alike."""

    stored: Try | None = None
    """How the store let it go, if the store was asked."""
    remembered: Try | None = None
    """How the stand-in let it go, if that decided in the store's place."""
    gave_up: bool = False
    """Its caller no longer waits for the store's answer."""
    refusal: Refusal | None = None
    would_stop: Stop | None = None
    """Only an observing guard lets such a call go at once."""

    reply: Reply | None = None
    redirect: tuple[str | None, str] | None = None
    """The method and URL that the reply leads to."""
    elapsed: float = 0.0
    recorded: Future[None] | None = None
    """Set if its reply is to be stored at once."""

    def identify(self) -> str | None:
        self.id = self.id or self.request_id()
        return self.id

    def request_id(self) -> str | None:
        exchange = self.exchange
        if exchange is None or (body := b"" if self.ignores_body else exchange.body()) is None:
            return None
        headers = exchange.headers()
        if self.ignores_body:
            headers = [pair for pair in headers if not pair[0].lower().startswith("content-")]
        return request_id(self.kind, exchange.method, self.url, headers, body)

    def aims(self) -> Aims:
        if self.key or self.exchange is None:
            return Aims(self.id, self.id, self.id)
        return Aims.of(self.method, self.url, self.exchange.body())

    @property
    def is_routine(self) -> bool:
        return self.reply is not None and is_routine(self.reply, is_retry=self.is_retry)

    @property
    def is_refused(self) -> bool:
        return self.refusal is not None and self.would_stop is None

    @property
    def sent_at(self) -> datetime:
        return datetime.fromtimestamp(self.started, UTC)

    @property
    def duration(self) -> float:
        return round(max(self.elapsed, 0.0), 6)  # the clock may have been put back

    def timed_reply(self) -> Reply:
        assert self.reply
        return self.reply.model_copy(update={"duration": self.duration})

    def unasked(self) -> Try:
        return Try(self.sent_at, self.method, self.site)


class Held(NamedTuple):
    """A call that was not sent, in the forms that its program can be given."""

    not_due: NotDue
    seconds: float
    sample: object
    """The request's latest response or error, if this process has it."""

    @property
    def retry_after(self) -> str:
        return str(max(1, math.ceil(self.seconds)))

    def as_error(self, error: Exception) -> Exception:
        # urllib's errors have a `reason` of their own, which programs look at.
        return _also_not_due(type(error), error.args, vars(self.not_due) | vars(error))


def without_traceback(error: Exception) -> Exception:
    """A copy that can be kept, since it holds none of the program's frames."""
    return _made(type(error), error.args, vars(error))


def _also_not_due(own: type[Exception], args: tuple[Any, ...], fields: dict[str, Any]) -> Exception:
    return _made(_with_not_due(cast(Any, own)), args, fields)


def _made(kind: type[Exception], args: tuple[Any, ...], fields: dict[str, Any]) -> Exception:
    """This goes round the constructor, whose arguments may be any."""
    error = kind.__new__(kind, *args)
    if isinstance(error, OSError):
        OSError.__init__(error, *args)
    error.args = args
    vars(error).update(fields)
    return error


@cache
def _with_not_due(own: Any) -> Any:
    if issubclass(own, NotDue):
        return own
    members = {
        "__module__": own.__module__,
        "__init__": own.__init__,
        "__str__": own.__str__,
        "__reduce__": lambda self: (_also_not_due, (own, self.args, vars(self))),
    }
    return type(own.__name__, (NotDue,) if own is Exception else (own, NotDue), members)
