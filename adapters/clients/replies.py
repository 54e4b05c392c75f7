"""A client's response or exception, as a Reply. No text of either is kept: it may be personal."""

import traceback
from collections.abc import Iterator, Mapping
from datetime import datetime

from retryledger.domain.errors import NotDue
from retryledger.domain.outcomes import Outcome, Reply
from retryledger.domain.policy import Policy
from retryledger.domain.replies import reply_to

SUCCESS = Reply(outcome=Outcome.OK)
NOT_SENT = Reply(outcome=Outcome.UNKNOWN, unsent="local")
CANCELLED = Reply(outcome=Outcome.TIMEOUT, detail="CancelledError")
"""Its caller stopped waiting, as `asyncio.timeout` makes it do."""

# By name, since every client has classes of its own.
_NEVER_LEFT = {"PoolTimeout", "EmptyPoolError", "UnsupportedProtocol", "LocalProtocolError"}
_NOT_CONNECTED = {
    "ConnectError",
    "ConnectTimeout",
    "ConnectTimeoutError",
    "ClientConnectorError",
    "ConnectionTimeoutError",
    "ConnectionRefusedError",
    "gaierror",
}
# Where aiohttp and httpcore wait for a free connection. Neither has an error of its own for it.
_POOL_WAITS = {"_wait_for_available_connection", "wait_for_connection"}
_ERRORS = (
    ("NewConnectionError", Outcome.CONNECTION),  # urllib3 derives it from its ConnectTimeoutError
    ("Timeout", Outcome.TIMEOUT),
    *((name, Outcome.CONNECTION) for name in ("Connect", "Transport", "Protocol", "SSL", "Proxy")),
    ("OSError", Outcome.CONNECTION),
)


def of_error(error: BaseException) -> Reply:
    """Its `detail` is the error's name, from which a hook can make the same error again."""
    name = type(error).__name__
    if isinstance(error, NotDue) or _never_left(error):
        return NOT_SENT
    if not isinstance(error, Exception):
        is_cancelled = name.startswith("Cancelled")
        return CANCELLED if is_cancelled else Reply(outcome=Outcome.UNKNOWN, detail=name)
    if name == "URLError" and isinstance(reason := getattr(error, "reason", None), Exception):
        error, name = reason, f"{name}: {type(reason).__name__}"
    names = [each.__name__ for each in type(error).__mro__]
    found = (outcome for part, outcome in _ERRORS if any(part in each for each in names))
    connected = not any(_is_any(each, _NOT_CONNECTED) for each in _chain(error))
    return Reply(outcome=next(found, Outcome.UNEXPECTED), detail=name, connected=connected)


def of_any_error(error: BaseException, now: datetime, policy: Policy) -> Reply:
    """For an `attempt`, whose error may carry the HTTP response that caused it."""
    response = getattr(error, "response", error)
    if isinstance(response, Mapping):  # botocore
        metadata = response.get("ResponseMetadata", {})
        status, headers = metadata.get("HTTPStatusCode"), metadata.get("HTTPHeaders")
    else:
        status = getattr(response, "status_code", None) or getattr(response, "status", None)
        headers = getattr(response, "headers", None)
    if isinstance(status, int) and 400 <= status < 600:
        known = headers if headers is not None and hasattr(headers, "items") else {}
        reply = reply_to(status, {name: str(value) for name, value in known.items()}, now, policy)
        return reply.model_copy(update={"detail": type(error).__name__})
    return of_error(error)


def _never_left(error: BaseException) -> bool:
    frames = (frame for each in _chain(error) for frame, _ in traceback.walk_tb(each.__traceback__))
    return _is_any(error, _NEVER_LEFT) or any(f.f_code.co_name in _POOL_WAITS for f in frames)


def _is_any(error: BaseException, names: set[str]) -> bool:
    return any(each.__name__ in names for each in type(error).__mro__)


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    """The error and its causes, as deep as any client wraps them."""
    for _ in range(3):
        if error is not None:
            yield error
            error = error.__cause__
