"""Classifying a reply. None is ever ignored: what is not understood is `unexpected`."""

import asyncio
import math
import time
from dataclasses import dataclass
from pathlib import Path

import aiohttp
import httpx

from retryledger.adapters.config.hooks import call, described, load_hook
from retryledger.adapters.config.kinds import LOCATION, Kind
from retryledger.adapters.http import redirects
from retryledger.adapters.http.address_guard import Refused
from retryledger.adapters.http.block_pages import block_page
from retryledger.adapters.http.client import Received
from retryledger.adapters.http.parsers import parser
from retryledger.adapters.http.response_body import Unreadable
from retryledger.domain.errors import InvalidInput
from retryledger.domain.outcomes import Outcome, outcome_of
from retryledger.domain.policy import Policy
from retryledger.domain.rate_limits import is_throttled
from retryledger.domain.time import spoken

_NOT_A_REPLY = (Outcome.UNKNOWN, Outcome.CLAIM_EXPIRED)
_NO_BODY = (204, 205)


@dataclass(frozen=True)
class Verdict:
    """What a classifier returns when an outcome's name is not enough."""

    outcome: Outcome | str
    detail: str = ""
    """Goes into an event, which `forget` does not erase. Never quote the reply's body in it."""
    ticket: str | None = None
    """With `pending`: what fills {ticket} in the kind's poll URL."""
    retry_after: float | None = None
    """Seconds, where the server says so in the body. Otherwise the header is used."""


class Judge:
    def __init__(self, kind: Kind, policy: Policy, code_dir: Path | None) -> None:
        self._kind = kind
        self._policy = policy
        self._parse = None if kind.parse is None else parser(kind.parse, code_dir)
        self._classify, self._classify_poll = (
            None if hook is None else load_hook(hook, code_dir)
            for hook in (kind.classify, kind.classify_poll or kind.classify)
        )

    def accepts(self, received: Received, *, polling: bool) -> bool:
        """Whether the reply is a redirect that says that the work is done."""
        if self._policy.only_2xx and not self._kind.redirect_is_success:
            return False
        return redirects.accepts(self._kind, received.sent.method, received.status, polling=polling)

    def of_error(self, error: BaseException) -> Verdict:
        if isinstance(error, TimeoutError):
            limit = spoken(self._policy.request_timeout)
            return Verdict(Outcome.TIMEOUT, f"no whole reply within {limit}")
        if isinstance(error, InvalidInput | Unreadable):
            outcome = Outcome.BLOCKED if isinstance(error, Refused) else Outcome.UNEXPECTED
            return Verdict(outcome, str(error))
        if isinstance(error, httpx.TimeoutException):
            return Verdict(Outcome.TIMEOUT, described(error))
        broken = isinstance(error, httpx.TransportError | aiohttp.ClientError | OSError)
        return Verdict(Outcome.CONNECTION if broken else Outcome.UNEXPECTED, described(error))

    async def of_reply(self, received: Received, deadline: float, *, polling: bool) -> Verdict:
        classify = self._classify_poll if polling else self._classify
        reads_body = bool(classify or self._parse or self._kind.check_blocked)
        verdict = self._by_status(received, polling)
        if received.error and 200 <= received.status < 300 and received.status not in _NO_BODY:
            flaw = self.of_error(received.error)
            if reads_body or self._is_for_its_body(received, flaw, polling):
                return flaw
            return Verdict(Outcome.DEGRADED, flaw.detail) if verdict.outcome == "ok" else verdict
        if not reads_body or (received.status == 304 and self._kind.conditional):
            return verdict
        try:
            async with asyncio.timeout(deadline - time.monotonic()):
                return await self._by_content(received, verdict, polling)
        except TimeoutError as error:
            return self.of_error(error) if 200 <= received.status < 300 else verdict

    def _is_for_its_body(self, received: Received, flaw: Verdict, polling: bool) -> bool:
        """A GET is made to fetch a body, and making it again repeats no work."""
        if polling:  # any other failure of a poll would submit the job again
            return flaw.outcome != Outcome.UNEXPECTED
        return received.sent.method == "GET" and received.status != 202

    def _by_status(self, received: Received, polling: bool) -> Verdict:
        status = received.status
        if status == 202 and polling:
            return Verdict(Outcome.PENDING)
        if status == 202 and self._kind.poll == LOCATION:
            try:
                url = redirects.target(received.sent.url, received.headers["location"])
            except (KeyError, InvalidInput):
                return Verdict(Outcome.DEGRADED, "accepted, but with no Location to poll")
            return Verdict(Outcome.PENDING, ticket=str(url))
        if 300 <= status < 400:
            if self.accepts(received, polling=polling):
                return Verdict(Outcome.OK)
            if self._policy.only_2xx and status == 304:
                return Verdict(Outcome.UNEXPECTED, "only a 2xx status is a success")
            if status != 304 and (location := received.headers.get("location")):
                detail = redirects.not_followed(self._kind, received.sent, status, location)
                return Verdict(Outcome.UNEXPECTED, detail)
        # A webhook's receiver has accepted it with any 2xx, whatever the body says.
        reads_hints = self._policy.server_hints and not self._policy.only_2xx
        if reads_hints and is_throttled(status, received.body):
            return Verdict(Outcome.HTTP_429, "the GraphQL API has throttled it")
        return Verdict(outcome_of(status))

    async def _by_content(self, received: Received, by_status: Verdict, polling: bool) -> Verdict:
        response = _decoded(received)
        has_body = response.is_success and response.status_code not in _NO_BODY
        if classify := self._classify_poll if polling else self._classify:
            try:
                said = await call(classify, response)
                if said is not None:
                    return self._checked(said, polling)
            except Exception as error:
                # An error page or an empty body breaks most classifiers, yet the status is plain.
                if has_body:
                    return Verdict(Outcome.UNEXPECTED, f"the classifier failed: {described(error)}")
        walled = self._kind.check_blocked and response.status_code in (200, 202, 403, 503)
        if walled and (wall := await asyncio.to_thread(block_page, response)):
            return Verdict(Outcome.BLOCKED, wall)
        if self._parse and has_body and by_status.outcome == Outcome.OK:
            try:
                await self._parse(response)
            except Exception as error:
                return Verdict(Outcome.PARSING, described(error))
        return by_status

    def _checked(self, said: object, polling: bool) -> Verdict:
        verdict = said if isinstance(said, Verdict) else Verdict(str(said))
        # The message must not quote it, since it may be part of the reply.
        if verdict.outcome not in list(Outcome) or verdict.outcome in _NOT_A_REPLY:
            raise ValueError("what it returned is not the outcome of a reply")
        pollable = polling or (verdict.ticket is not None and self._kind.poll)
        if verdict.outcome == Outcome.PENDING and not pollable:
            raise ValueError("`pending` needs a ticket, and a `poll` setting on the kind")
        if verdict.retry_after is not None and not 0 <= verdict.retry_after < math.inf:
            raise ValueError("`retry_after` must be a number of seconds, and not negative")
        return verdict


def _decoded(received: Received) -> httpx.Response:
    response = received.response
    assert response
    stale = (b"content-encoding", b"content-length", b"transfer-encoding")
    headers = [(name, value) for name, value in response.headers.raw if name.lower() not in stale]
    return httpx.Response(
        response.status_code, headers=headers, content=received.body, request=response.request
    )
