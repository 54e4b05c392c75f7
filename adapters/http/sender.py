"""One claim, one request: under one deadline, and with an answer whatever goes wrong."""

import asyncio
import time
from collections.abc import Awaitable
from dataclasses import dataclass
from datetime import datetime
from typing import Literal, NamedTuple

import httpx
from aiohttp.abc import AbstractResolver

from retryledger.adapters.config.hooks import described
from retryledger.adapters.config.kinds import LOCATION
from retryledger.adapters.config.settings import Config
from retryledger.adapters.http import kept_reply, redaction, redirects, request_builder
from retryledger.adapters.http.address_guard import Guard
from retryledger.adapters.http.classifier import Verdict
from retryledger.adapters.http.client import Client, Received, tls_context
from retryledger.adapters.http.redaction import scrubbed
from retryledger.adapters.http.request_builder import Outgoing
from retryledger.adapters.http.route import Route
from retryledger.adapters.http.signing import Signer, signature_headers
from retryledger.adapters.payloads import Payload, Result
from retryledger.domain.errors import InvalidInput
from retryledger.domain.job import Job
from retryledger.domain.outcomes import FAILURES, Outcome, Reply
from retryledger.domain.rate_limits import signals
from retryledger.domain.time import after


@dataclass(frozen=True, repr=False)
class Order:
    """A stored claim, ready to be sent."""

    job_id: str
    kind: str
    token: str
    idempotency_key: str
    payload: Payload | None
    ticket: str | None
    """What to poll; None for a submission."""
    claimed_at: datetime
    started: float
    """time.monotonic() at the claim. The deadline counts from here, not from the send."""
    job: Job | None = None
    """As the claim left it."""
    last_result: Result | None = None
    """The job's result so far, if its kind is conditional. The body is not needed."""


class Answer(NamedTuple):
    reply: Reply
    blob: bytes | None = None
    """What `reply.result` refers to, unless that is already stored."""


class Sender:
    def __init__(self, config: Config, client: httpx.AsyncClient | None = None) -> None:
        """Imports hooks and loads certificates: build it off the event loop."""
        if not isinstance(client, httpx.AsyncClient | None):
            raise InvalidInput("the client must be an httpx.AsyncClient")
        self._given = client
        self._guard = Guard(config.public_only, config.allow_link_local)
        self._plain = Route(config, None, self._guard)
        self._routes = {}
        for name in config.kinds:
            try:
                self._routes[name] = Route(config, name, self._guard)
            except InvalidInput as error:
                raise InvalidInput(f"kinds.{name}: {error}") from None
        if client is None:
            tls_context()

    def route(self, kind: str) -> Route:
        return self._routes.get(kind, self._plain)

    def open(self, resolver: AbstractResolver | None = None) -> None:
        self._client = Client(self._given, self._guard, resolver)

    async def close(self) -> None:
        await self._client.close()

    async def send(self, order: Order) -> Answer:
        return await _Attempt(self._client, self.route(order.kind), order).run()


def _keep_in_step() -> Awaitable[None]:
    """Let the other requests of the batch come this far before any goes on.

    One short step for each of them in turn stays in the processor's cache, which a whole request
    does not. With the transport's grouped writes, that saves a busy worker a tenth of its time.
    """
    return asyncio.sleep(0)


class _Attempt:
    """The request that one claim allows, with the redirects that follow from it."""

    def __init__(self, client: Client, route: Route, order: Order) -> None:
        self._client = client
        self._route = route
        self._order = order
        self._judge = route.judge
        self._polling = order.ticket is not None
        self._began = self._ended = time.monotonic()
        self._deadline = order.started + route.policy.request_timeout
        self._redirects = 0
        self._resends = order.job.unsent if order.job else 0

    async def run(self) -> Answer:
        redaction.current.set(self._route.secrets)
        try:
            outgoing = self._first_request()
            await _keep_in_step()
            self._began = self._ended = time.monotonic()
            if self._began >= self._deadline:  # by now another worker may have been given the job
                why = "the worker was held up past the request's deadline"
                return self._answer(Verdict(Outcome.TIMEOUT, why), unsent="local")
            signer = None if self._polling else self._route.signer
            if signer and (refusal := await self._sign(signer, outgoing)):
                return refusal
            return await self._follow(outgoing)
        except Exception as error:
            return self._answer(self._judge.of_error(error))

    def _first_request(self) -> Outgoing:
        order, kind = self._order, self._route.kind
        if order.payload is None:
            raise InvalidInput("its payload was erased; enqueue it again")
        redaction.learn(redaction.of_job(order.payload))
        if order.ticket is None:
            outgoing = request_builder.submission(kind, order.payload, order.idempotency_key)
        else:
            outgoing = request_builder.poll(kind, order.payload, order.ticket)
        # A kept-alive connection may turn out to be closed. Risk one only while that is free.
        outgoing.fresh = self._resends > 0 or self._route.policy.free_resends == 0
        return outgoing

    async def _sign(self, signer: Signer, outgoing: Outgoing) -> Answer | None:
        """Add the signature, or else give the answer for a request that cannot be sent."""
        try:
            async with asyncio.timeout(self._deadline - time.monotonic()):
                keys = await signer.keys(self._order.job)
        except Exception as error:
            # A passing fault costs nothing, but a job whose secret is gone has to end.
            free = self._resends < self._route.policy.free_resends
            unsigned = Verdict(Outcome.UNEXPECTED, f"`sign` failed: {described(error)}")
            return self._answer(unsigned, unsent="local" if free else None)
        # A job that is made once is one event, even if an operator has it sent again.
        key = self._order.idempotency_key
        id = f"{key.rpartition('-')[0]}-1" if self._route.kind.once else key
        id = outgoing.headers.get("webhook-id", id)
        outgoing.headers |= signature_headers(keys, id, self._now(), outgoing.content or b"")
        return None

    async def _follow(self, outgoing: Outgoing) -> Answer:
        kind = self._route.kind
        acceptance = None  # the redirect, if any, which said that the work is done
        while True:
            received = await self._fetch(outgoing)
            response = received.response
            if not (kind.follow_redirects and response and response.has_redirect_location):
                break
            if acceptance is None and self._judge.accepts(received, polling=self._polling):
                acceptance = received
            elif redirects.drops_request(outgoing.method, response.status_code):
                break
            try:
                if self._redirects == redirects.MOST_REDIRECTS:
                    raise InvalidInput("too many redirects")
                outgoing = redirects.following(kind, outgoing, response)
            except Exception as error:
                return self._unreached(acceptance, self._judge.of_error(error), received)
            outgoing.fresh |= acceptance is not None  # this request will get no second try
            self._redirects += 1

        if acceptance and (received.error or not 200 <= received.status < 300):
            flaw = received.error and self._judge.of_error(received.error).detail
            failure = Verdict(Outcome.UNEXPECTED, flaw or f"status {received.status}")
            return self._unreached(acceptance, failure, received)
        if received.response is None:
            assert received.error
            # After a redirect the server has seen a request, so only a bounded resend is free.
            unsent = received.unsent and ("stale" if self._redirects else received.unsent)
            return self._answer(self._judge.of_error(received.error), unsent=unsent)
        if acceptance and received.status == 202 and kind.poll == LOCATION:
            received.headers.setdefault("location", str(outgoing.url))
        verdict = await self._judge.of_reply(received, self._deadline, polling=self._polling)
        return self._answer(verdict, received, received.unsent)

    async def _fetch(self, outgoing: Outgoing) -> Received:
        if (last := self._order.last_result) and not self._polling:
            outgoing = kept_reply.unless_unchanged(outgoing, last, self._route.secrets)
        received = await self._client.fetch(outgoing, self._route.kind, self._deadline)
        self._ended = time.monotonic()
        await _keep_in_step()
        return received

    def _unreached(self, acceptance: Received | None, failure: Verdict, last: Received) -> Answer:
        """The end of a chain was not reached. Work that was accepted is still not sent again."""
        if acceptance is None:
            return self._answer(failure, last)
        detail = f"accepted, but its result could not be fetched: {failure.detail}"
        return self._answer(Verdict(Outcome.DEGRADED, detail), acceptance)

    def _answer(
        self,
        verdict: Verdict,
        received: Received | None = None,
        unsent: Literal["local", "stale"] | None = None,
    ) -> Answer:
        outcome, status = Outcome(verdict.outcome), received.status if received else None
        refused = outcome == Outcome.HTTP_429 and self._route.policy.server_hints
        body = received.body if received and refused else b""
        said = signals(status or 0, received.headers if received else {}, self._now(), body)
        result, blob = self._kept(outcome, verdict, received) if received else (None, None)
        reply = Reply(
            outcome=outcome,
            status=status,
            retry_after=said.retry_after if verdict.retry_after is None else verdict.retry_after,
            reset_after=said.reset_after,
            should_retry=said.should_retry,
            duration=round(self._ended - self._began, 6),
            redirects=self._redirects,
            detail=scrubbed(str(verdict.detail)),
            result=result,
            unsent=unsent,
        )
        return Answer(reply, blob)

    def _kept(
        self, outcome: Outcome, verdict: Verdict, received: Received
    ) -> tuple[str | None, bytes | None]:
        """The reference that the reply carries, and what to store under it."""
        token, job = self._order.token, self._order.job
        if outcome == Outcome.PENDING:
            ticket = str(verdict.ticket).encode(errors="replace")
            return (None, None) if self._polling else (token, ticket)
        if outcome in FAILURES:
            return token, kept_reply.of_failure(received)
        if received.status == 304 and job and job.result:
            return job.result, None
        return token, kept_reply.of_success(received, self._route.secrets)

    def _now(self) -> datetime:
        """By the ledger's clock, which may not be the machine's."""
        return after(self._order.claimed_at, time.monotonic() - self._order.started)
