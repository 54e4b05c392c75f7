"""A client's response or exception, as a Reply. No text of either is kept: it may be personal."""

from collections.abc import Mapping
from datetime import UTC, datetime
from functools import cache
from typing import Any

from retryledger.domain.errors import NotDue
from retryledger.domain.outcomes import Outcome, Reply, logged_outcome_of
from retryledger.domain.rate_limits import signals

SUCCESS = Reply(outcome=Outcome.OK)
NOT_SENT = Reply(outcome=Outcome.UNKNOWN, unsent="local")

_HANDSHAKES = ("digest", "negotiate", "ntlm")
# By name, since every client has classes of its own. The first that fits decides.
_NEVER_LEFT = {"PoolTimeout", "EmptyPoolError", "UnsupportedProtocol"}
_ERRORS = (
    ("NewConnectionError", Outcome.CONNECTION),  # urllib3 derives it from its ConnectTimeoutError
    ("Timeout", Outcome.TIMEOUT),
    *((name, Outcome.CONNECTION) for name in ("Connect", "Transport", "Protocol", "SSL", "Proxy")),
    ("OSError", Outcome.CONNECTION),
)


def of_response(status: int, headers: Mapping[str, Any], sent: Mapping[str, Any]) -> Reply:
    """`sent` are the request's headers. Neither set is read unless the status is an error."""
    if status < 400:
        return _plain(status)
    lower = {name.lower(): str(value) for name, value in headers.items()}
    asks_for_handshake = lower.get("www-authenticate", "").lower().startswith(_HANDSHAKES)
    if status == 401 and asks_for_handshake and "authorization" not in sent:
        return Reply(outcome=Outcome.OK, status=status)
    found = signals(status, lower, datetime.now(UTC))
    if exact := lower.get("retry-after-ms"):  # the SDKs that know this header obey only it
        found = found._replace(
            retry_after=signals(status, {"retry-after-ms": exact}, datetime.now(UTC)).reset_after
        )
    return Reply(outcome=logged_outcome_of(status), status=status, **found._asdict())


def of_error(error: BaseException) -> Reply:
    name = type(error).__name__
    if not isinstance(error, Exception):  # a cancellation says nothing about the server
        return Reply(outcome=Outcome.UNKNOWN, detail=name)
    names = [each.__name__ for each in type(error).__mro__]
    if _NEVER_LEFT.intersection(names):
        return NOT_SENT
    found = (outcome for part, outcome in _ERRORS if any(part in each for each in names))
    return Reply(outcome=next(found, Outcome.UNEXPECTED), detail=name)


def of_any_error(error: BaseException) -> Reply:
    """For an `attempt`, whose error may carry the HTTP response that caused it."""
    if isinstance(error, NotDue):  # from a guard further in
        wait = max(0.0, (error.run_at - datetime.now(UTC)).total_seconds())
        return Reply(outcome=Outcome.UNEXPECTED, retry_after=wait, detail="NotDue")
    response = getattr(error, "response", error)
    if isinstance(response, Mapping):  # botocore
        metadata = response.get("ResponseMetadata", {})
        status, headers = metadata.get("HTTPStatusCode"), metadata.get("HTTPHeaders")
    else:
        status = getattr(response, "status_code", None) or getattr(response, "status", None)
        headers = getattr(response, "headers", None)
    if isinstance(status, int) and 400 <= status < 600:
        known = headers if headers is not None and hasattr(headers, "items") else {}
        reply = of_response(status, known, {"authorization": ""})
        return reply.model_copy(update={"detail": type(error).__name__})
    return of_error(error)


@cache
def _plain(status: int) -> Reply:
    return Reply(outcome=Outcome.OK, status=status)
