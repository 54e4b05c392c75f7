"""One claim, one request: under one deadline, and with an answer whatever goes wrong."""

import asyncio
import time
from collections.abc import Awaitable
from datetime import datetime
from typing import Literal

import httpx

from retryledger.adapters import tracing
from retryledger.adapters.config.hooks import described
from retryledger.adapters.config.kinds import LOCATION
from retryledger.adapters.http import classifier, kept_reply, redaction, request_builder
from retryledger.adapters.http.classifier import Verdict
from retryledger.adapters.http.client import Client, Returned
from retryledger.adapters.http.credentials import signature_headers
from retryledger.adapters.http.orders import FullReply, Order
from retryledger.adapters.http.prepared_kind import PreparedKind
from retryledger.adapters.http.redaction import scrubbed
from retryledger.adapters.http.request_builder import Outgoing
from retryledger.domain import replies
from retryledger.domain.errors import InvalidInput
from retryledger.domain.outcomes import FAILURES, Outcome, Reply
from retryledger.domain.time import after

_MOST_REDIRECTS = 20  # as in browsers


def _keep_in_step() -> Awaitable[None]:
    """Let the other requests of the batch come this far before any goes on.

    One short step for each of them in turn stays in the processor's cache, which a whole request
    does not. That saves a tenth of the time that sending takes.
    """
    return asyncio.sleep(0)


class Delivery:
    """The request that one claim allows, with the redirects that follow from it."""

    def __init__(self, client: Client, prepared: PreparedKind, order: Order) -> None:
        self._client = client
        self._prepared = prepared
        self._kind, self._policy = prepared.kind, prepared.policy
        self._order = order
        self._polling = order.ticket is not None
        self._began = self._ended = time.monotonic()
        self._deadline = order.started + self._policy.request_timeout
        self._connected = True
        self._hops = self._requests = self._resends = 0

    async def run(self) -> FullReply:
        redaction.current.set(self._prepared.secrets)
        job, trace = self._order.job, self._order.trace
        headers = {"traceparent": trace} if trace else {}
        if not (trace and job and tracing.in_use()):
            return await self._run(headers)
        with tracing.attempt_span(job, headers) as span:
            answer = await self._run(headers)
            tracing.record(span, answer.reply)
        return answer

    async def _run(self, trace_headers: dict[str, str]) -> FullReply:
        try:
            outgoing = self._first_request()
            outgoing.headers |= trace_headers
            await _keep_in_step()
            self._began = self._ended = time.monotonic()
            if self._began >= self._deadline:  # by now another worker may have been given the job
                why = "the worker was held up past the request's deadline"
                return self._answer(Verdict(Outcome.TIMEOUT, why), unsent="local")
            vouched = self._prepared.signer or self._prepared.login
            if vouched and (refusal := await self._vouch(outgoing)):
                return refusal
            return await self._follow(outgoing)
        except Exception as error:
            return self._answer(self._of_error(error))

    def _first_request(self) -> Outgoing:
        order = self._order
        if order.payload is None:
            raise InvalidInput("its payload was erased; enqueue it again")
        redaction.learn(redaction.of_job(order.payload))
        if order.ticket is None:
            outgoing = request_builder.submission(self._kind, order.payload, order.idempotency_key)
        else:
            outgoing = request_builder.poll(self._kind, order.payload, order.ticket)
        # A kept-alive connection may turn out to be closed. Risk one only while that is free.
        outgoing.fresh = self._order.unsent > 0 or self._policy.free_resends == 0
        return outgoing

    async def _vouch(self, outgoing: Outgoing) -> FullReply | None:
        """Add the login and the signature, or else answer for a request that cannot be sent."""
        signer, login, job = self._prepared.signer, self._prepared.login, self._order.job
        setting, keys = "auth", None
        try:
            async with asyncio.timeout(self._deadline - time.monotonic()):
                if login and outgoing.trusted:
                    outgoing.auth = await login.of(job)
                if signer and not self._polling:
                    setting = "sign"
                    keys = await signer.keys(job)
        except Exception as error:
            # A passing fault costs nothing, but a job whose secret is gone has to end.
            free = self._order.unsent < self._policy.free_resends
            failed = Verdict(Outcome.UNEXPECTED, f"`{setting}` failed: {described(error)}")
            return self._answer(failed, unsent="local" if free else None)
        if keys:
            # A job that is made once is one event, even if an operator has it sent again.
            key = self._order.idempotency_key
            id = f"{key.rpartition('-')[0]}-1" if self._kind.once else key
            id = outgoing.headers.get("webhook-id", id)
            outgoing.headers |= signature_headers(keys, id, self._now(), outgoing.content or b"")
        return None

    def _of_error(self, error: BaseException) -> Verdict:
        return classifier.of_error(error, self._policy)

    async def _follow(self, outgoing: Outgoing) -> FullReply:
        kind = self._kind
        acceptance = None  # the redirect, if any, which said that the work is done
        while True:
            received = await self._fetch(outgoing)
            response = received.response
            if not (kind.follow_redirects and response and response.has_redirect_location):
                break
            asked = self._prepared.asked(outgoing.method, polling=self._polling)
            if acceptance is None and replies.accepts(received.status, self._policy, asked):
                acceptance = received
            elif replies.drops_request(outgoing.method, response.status_code):
                break
            try:
                if self._hops == _MOST_REDIRECTS:
                    raise InvalidInput("too many redirects")
                outgoing = request_builder.redirected(
                    kind, received.sent, response, received.headers["location"]
                )
            except Exception as error:
                return self._unreached(acceptance, self._of_error(error), received)
            outgoing.fresh |= acceptance is not None  # this request will get no second try
            self._hops += 1

        if acceptance and (received.error or not 200 <= received.status < 300):
            flaw = received.error and self._of_error(received.error).detail
            failure = Verdict(Outcome.UNEXPECTED, flaw or f"status {received.status}")
            return self._unreached(acceptance, failure, received)
        if received.response is None:
            assert received.error
            # After a redirect the server has seen a request, so only a bounded resend is free.
            unsent = received.unsent and ("stale" if self._hops else received.unsent)
            return self._answer(self._of_error(received.error), unsent=unsent)
        if acceptance and received.status == 202 and kind.poll == LOCATION:
            received.headers.setdefault("location", str(outgoing.url))
        verdict = await classifier.of_reply(
            self._prepared, received, self._deadline, polling=self._polling
        )
        return self._answer(verdict, received, received.unsent)

    async def _fetch(self, outgoing: Outgoing) -> Returned:
        if (last := self._order.last_result) and not self._polling:
            outgoing = kept_reply.unless_unchanged(outgoing, last, self._prepared.secrets)
        received = await self._client.fetch(outgoing, self._kind, self._deadline)
        self._ended = time.monotonic()
        await _keep_in_step()
        self._requests += received.left
        self._connected = not isinstance(received.error, httpx.ConnectError | httpx.ConnectTimeout)
        self._resends += received.resends
        return received

    def _unreached(
        self, acceptance: Returned | None, failure: Verdict, last: Returned
    ) -> FullReply:
        """The end of a chain was not reached. Work that was accepted is still not sent again."""
        if acceptance is None:
            return self._answer(failure, last)
        detail = f"accepted, but its result could not be fetched: {failure.detail}"
        return self._answer(Verdict(Outcome.DEGRADED, detail), acceptance)

    def _answer(
        self,
        verdict: Verdict,
        received: Returned | None = None,
        unsent: Literal["local", "stale"] | None = None,
    ) -> FullReply:
        outcome, status = Outcome(verdict.outcome), received.status if received else None
        headers, body = (received.headers, received.body) if received else ({}, b"")
        said = replies.hints(outcome, status or 0, headers, self._now(), self._policy, body)
        result, blob = self._kept(outcome, verdict, received) if received else (None, None)
        reply = Reply(
            outcome=outcome,
            status=status,
            retry_after=said.retry_after if verdict.retry_after is None else verdict.retry_after,
            reset_after=said.reset_after,
            should_retry=said.should_retry,
            duration=round(self._ended - self._began, 6),
            redirects=max(self._requests - 1, 0),
            resends=self._resends,
            detail=scrubbed(str(verdict.detail)),
            result=result,
            unsent=unsent,
            left=self._requests > 0,
            connected=self._connected,
        )
        return FullReply(reply, blob)

    def _kept(
        self, outcome: Outcome, verdict: Verdict, received: Returned
    ) -> tuple[str | None, bytes | None]:
        """The reference that the reply carries, and what to store under it."""
        # The token begins with the claim's version, which is enough to tell a job's replies apart.
        ref, earlier = self._order.token.partition("-")[0], self._order.result
        if outcome == Outcome.PENDING:
            ticket = str(verdict.ticket).encode(errors="replace")
            return (None, None) if self._polling else (ref, ticket)
        if outcome in FAILURES:
            return ref, kept_reply.of_failure(received)
        if received.status == 304 and earlier:
            return earlier, None
        return ref, kept_reply.of_success(received, self._prepared.secrets)

    def _now(self) -> datetime:
        """By the ledger's clock, which may not be the machine's."""
        return after(self._order.claimed_at, time.monotonic() - self._order.started)
