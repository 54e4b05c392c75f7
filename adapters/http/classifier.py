"""Classifying a reply. None is ever ignored: what is not understood is `unexpected`."""

import asyncio
import math
import time
from contextlib import suppress
from dataclasses import dataclass, replace

import httpx

from retryledger.adapters.config.addresses import AddressRefused
from retryledger.adapters.config.hooks import call, described
from retryledger.adapters.config.kinds import Kind
from retryledger.adapters.http.client import Returned
from retryledger.adapters.http.content import block_page
from retryledger.adapters.http.prepared_kind import PreparedKind
from retryledger.adapters.http.redaction import scrubbed
from retryledger.adapters.http.request_builder import Outgoing, located
from retryledger.adapters.http.response_body import Unreadable
from retryledger.domain.errors import InvalidInput
from retryledger.domain.masking import without_quotes
from retryledger.domain.outcomes import Outcome
from retryledger.domain.policy import Policy
from retryledger.domain.replies import Asked, drops_request, has_content, meaning, needs_its_body
from retryledger.domain.text import storable
from retryledger.domain.time import spoken
from retryledger.domain.urls import route

_NOT_A_REPLY = (Outcome.UNKNOWN, Outcome.CLAIM_EXPIRED)


@dataclass(frozen=True)
class Verdict:
    """What a classifier returns when an outcome's name is not enough."""

    outcome: Outcome | str
    detail: str = ""
    """Goes into an event, less any name, address or number that it quotes from the reply."""
    ticket: str | None = None
    """With `pending`: what fills {ticket} in the kind's poll URL."""
    retry_after: float | None = None
    """Seconds, where the server says so in the body. Otherwise the header is used."""


def of_error(error: BaseException, policy: Policy) -> Verdict:
    if isinstance(error, TimeoutError):
        return Verdict(Outcome.TIMEOUT, f"no whole reply within {spoken(policy.request_timeout)}")
    if isinstance(error, InvalidInput | Unreadable):
        outcome = Outcome.BLOCKED if isinstance(error, AddressRefused) else Outcome.UNEXPECTED
        return Verdict(outcome, str(error))
    if isinstance(error, httpx.TimeoutException):
        return Verdict(Outcome.TIMEOUT, described(error))
    if isinstance(error, httpx.RemoteProtocolError):  # some parsers go on to quote the reply
        return Verdict(Outcome.CONNECTION, f"RemoteProtocolError: {str(error).partition(':')[0]}")
    broken = isinstance(error, httpx.TransportError | OSError)
    return Verdict(Outcome.CONNECTION if broken else Outcome.UNEXPECTED, described(error))


async def of_reply(
    prepared: PreparedKind, received: Returned, deadline: float, *, polling: bool
) -> Verdict:
    kind, status = prepared.kind, received.status
    classify = prepared.classify_poll if polling else prepared.classify
    reads_body = bool(classify or prepared.parse or kind.check_blocked)
    asked = prepared.asked(received.sent.method, polling=polling)
    verdict = _by_status(prepared, received, asked)
    if received.error and has_content(status):
        flaw = of_error(received.error, prepared.policy)
        if reads_body or needs_its_body(status, asked, flaw.outcome):
            return flaw
        return Verdict(Outcome.DEGRADED, flaw.detail) if verdict.outcome == "ok" else verdict
    if not reads_body or (status == 304 and kind.conditional):
        return verdict
    try:
        async with asyncio.timeout(deadline - time.monotonic()):
            return await _by_content(prepared, received, verdict, polling)
    except TimeoutError as error:
        return of_error(error, prepared.policy) if 200 <= status < 300 else verdict


def _by_status(prepared: PreparedKind, received: Returned, asked: Asked) -> Verdict:
    """The domain's reading of the status, with the ticket or the words that go with it."""
    sent, status, location = received.sent, received.status, received.headers.get("location")
    outcome = meaning(status, prepared.policy, asked, received.body)
    if outcome == Outcome.PENDING and not asked.polling:
        with suppress(InvalidInput):
            if location is not None:
                return Verdict(outcome, ticket=str(located(sent.url, location)))
        return Verdict(Outcome.DEGRADED, "accepted, but with no Location to poll")
    if outcome == Outcome.HTTP_429 and status == 200:
        return Verdict(outcome, "the GraphQL API has throttled it")
    if outcome == Outcome.UNEXPECTED and status == 304:
        return Verdict(outcome, "only a 2xx status is a success")
    if outcome == Outcome.UNEXPECTED and 300 <= status < 400 and location:
        return Verdict(outcome, _not_followed(prepared.kind, sent, status, location))
    return Verdict(outcome)


def _not_followed(kind: Kind, sent: Outgoing, status: int, location: str) -> str:
    """It goes into an event, so it gives the target without its query and ids."""
    try:
        where = storable(route(str(located(sent.url, location))), 140)
    except InvalidInput as error:
        return f"a redirect that cannot be followed: {error}"
    if drops_request(sent.method, status):
        return (
            f"redirected to {where}, which follow_redirects would reach only with a GET; "
            "send the job there, or set redirect_is_success"
        )
    if kind.follow_redirects:
        return f"redirected to {where}, in a reply that could not be read"
    return f"redirected to {where}; send the job there, or set follow_redirects"


async def _by_content(
    prepared: PreparedKind, received: Returned, by_status: Verdict, polling: bool
) -> Verdict:
    response = _decoded(received)
    has_body = has_content(response.status_code)
    if classify := prepared.classify_poll if polling else prepared.classify:
        try:
            if (said := await call(classify, response)) is not None:
                verdict = _checked(said, polling, prepared.kind.poll is not None)
                detail = _own_words(str(verdict.detail), response, keep_plain=True)
                return replace(verdict, detail=detail)
        except Exception as error:
            # An error page or an empty body breaks most classifiers, yet the status is plain.
            if has_body:
                why = _own_words(described(error), response)
                return Verdict(Outcome.UNEXPECTED, f"the classifier failed: {why}")
    if prepared.kind.check_blocked and (wall := await asyncio.to_thread(block_page, response)):
        return Verdict(Outcome.BLOCKED, wall)
    if prepared.parse and has_body and by_status.outcome == Outcome.OK:
        try:
            await prepared.parse(response)
        except Exception as error:
            ours = prepared.kind.parse in ("json", "xml")  # their messages give only a position
            why = described(error) if ours else _own_words(described(error), response)
            return Verdict(Outcome.PARSING, why)
    return by_status


def _own_words(text: str, response: httpx.Response, *, keep_plain: bool = False) -> str:
    """Text from a reply belongs with the reply, where `forget` can erase it."""
    if not text:
        return text
    reply = " ".join([*response.headers.values(), response.text])
    return without_quotes(scrubbed(text), reply, keep_plain=keep_plain)


def _checked(said: object, polling: bool, can_poll: bool) -> Verdict:
    verdict = said if isinstance(said, Verdict) else Verdict(str(said))
    # The message must not quote it, since it may be part of the reply.
    if verdict.outcome not in list(Outcome) or verdict.outcome in _NOT_A_REPLY:
        raise ValueError("what it returned is not the outcome of a reply")
    pollable = polling or (verdict.ticket is not None and can_poll)
    if verdict.outcome == Outcome.PENDING and not pollable:
        raise ValueError("`pending` needs a ticket, and a `poll` setting on the kind")
    if verdict.retry_after is not None and not 0 <= verdict.retry_after < math.inf:
        raise ValueError("`retry_after` must be a number of seconds, and not negative")
    return verdict


def _decoded(received: Returned) -> httpx.Response:
    response = received.response
    assert response
    stale = (b"content-encoding", b"content-length", b"transfer-encoding")
    headers = [(name, value) for name, value in response.headers.raw if name.lower() not in stale]
    return httpx.Response(
        response.status_code, headers=headers, content=received.body, request=response.request
    )
