"""One claim, one request: under one deadline, and with an answer whatever goes wrong."""

import asyncio
import socket
import time
from dataclasses import dataclass
from datetime import datetime
from typing import Any, NamedTuple

import aiohttp
import httpx
from aiohttp.abc import AbstractResolver

from retryledger.adapters.config import placeholders
from retryledger.adapters.config.hooks import described
from retryledger.adapters.config.kinds import LOCATION, Kind
from retryledger.adapters.config.settings import Config
from retryledger.adapters.http import redaction, request_builder
from retryledger.adapters.http.address_guard import Guard, Refused
from retryledger.adapters.http.aiohttp_transport import Transport
from retryledger.adapters.http.classifier import Judge, Verdict
from retryledger.adapters.http.client import GuardedResolver, default_client, tls_context
from retryledger.adapters.http.redaction import scrubbed
from retryledger.adapters.http.request_builder import PLAIN_HEADERS, Outgoing
from retryledger.adapters.http.response_body import Unreadable, read_body
from retryledger.adapters.payloads import Payload, Result, dump_result
from retryledger.domain.errors import InvalidInput
from retryledger.domain.outcomes import FAILURES, Outcome, Reply, parse_retry_after
from retryledger.domain.time import after, spoken
from retryledger.domain.urls import host_of, secrets_in

_MOST_REDIRECTS = 10
_KEPT_HEADERS = ("content-type", "etag", "last-modified", "link", "location")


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


class Answer(NamedTuple):
    reply: Reply
    blob: bytes | None = None
    """What `reply.result` refers to."""


class Route:
    """A kind made ready to send. Whatever is wrong with it shows here, before any claim."""

    def __init__(self, kind: Kind, config: Config, guard: Guard) -> None:
        self.kind = kind
        self.judge = Judge(kind, config.code_dir)
        used = placeholders.variables([kind.endpoint, kind.poll, kind.headers, kind.template])
        self.secrets = tuple(placeholders.environment(name) for name in sorted(used))
        if not (
            kind.auth is None or isinstance(kind.auth, httpx.Auth | tuple) or callable(kind.auth)
        ):
            raise InvalidInput(
                "`auth` must be an httpx.Auth, a function or a (user, password) pair"
            )
        probe = Payload("https://probe.example/")
        url = request_builder.submission(kind, probe, "probe").url
        self.host = host_of(str(url), with_default_port=True) if kind.endpoint else None
        """Where every request of the kind goes, unless each goes to its own URL."""
        if kind.poll not in (None, LOCATION):
            guard.check(request_builder.poll(kind, probe, "probe").url.host)
        guard.check(url.host)


class Sender:
    def __init__(self, config: Config, client: httpx.AsyncClient | None = None) -> None:
        """Imports hooks and loads certificates: build it off the event loop."""
        if not isinstance(client, httpx.AsyncClient | None):
            raise InvalidInput("the client must be an httpx.AsyncClient")
        self._config = config
        self._given = client
        self._guard = Guard(config.public_only, config.allow_link_local)
        self._plain = Route(Kind(), config, self._guard)
        self._routes = {}
        for name, kind in config.kinds.items():
            try:
                self._routes[name] = Route(kind, config, self._guard)
            except InvalidInput as error:
                raise InvalidInput(f"kinds.{name}: {error}") from None
        if client is None:
            tls_context()

    def route(self, kind: str) -> Route:
        return self._routes.get(kind, self._plain)

    def open(self, resolver: AbstractResolver | None = None) -> None:
        self._resolver = GuardedResolver(self._guard, resolver or aiohttp.ThreadedResolver())
        if self._given:
            self._client = self._given
        else:
            self._transport = Transport(tls_context(), self._resolver)
            self._client = default_client(self._transport)
        redaction.filter_httpx_log()

    async def close(self) -> None:
        if self._given is None:
            await self._client.aclose()

    async def send(self, order: Order) -> Answer:
        route = self.route(order.kind)
        timeout = self._config.policy_for(order.kind).request_timeout
        began = time.monotonic()
        redaction.current.set(route.secrets)
        try:
            # A worker that was frozen past its deadline must not send on waking.
            if (left := order.started + timeout - began) <= 0:
                raise TimeoutError
            async with asyncio.timeout(left):
                return await self._exchange(order, route, began)
        except TimeoutError:
            outcome, detail = Outcome.TIMEOUT, f"no whole reply within {spoken(timeout)}"
        except Exception as error:
            outcome = _class_of(error)
            detail = (
                str(error) if isinstance(error, InvalidInput | Unreadable) else described(error)
            )
        duration = round(time.monotonic() - began, 6)
        return Answer(Reply(outcome=outcome, detail=scrubbed(detail), duration=duration))

    async def _exchange(self, order: Order, route: Route, began: float) -> Answer:
        kind, polling = route.kind, order.ticket is not None
        if order.payload is None:
            raise InvalidInput("its payload was erased; enqueue it again")
        if order.ticket is None:
            outgoing = request_builder.submission(kind, order.payload, order.idempotency_key)
        else:
            outgoing = request_builder.poll(kind, order.payload, order.ticket)
        for redirects in range(_MOST_REDIRECTS + 1):
            response = await self._request(outgoing, kind)
            try:
                headers = dict(response.headers.items())  # each look-up in httpx's is a scan
                if not (kind.follow_redirects and response.has_redirect_location):
                    encoding = headers.get("content-encoding", "")
                    body = await read_body(response, encoding, kind.max_reply_bytes)
                    break
            except Unreadable:
                if response.status_code < 400:
                    raise
                body = b""  # an error's status and Retry-After count, whatever its page is like
                break
            finally:
                await response.aclose()
            status, location = response.status_code, response.headers["location"]
            if redirects == _MOST_REDIRECTS:
                detail = "too many redirects"
                return Answer(Reply(outcome=Outcome.UNEXPECTED, detail=detail, redirects=redirects))
            outgoing = request_builder.redirected(kind, outgoing, status, location)
        duration = round(time.monotonic() - began, 6)

        if route.judge.reads_body:
            verdict = await route.judge.by_content(_decoded(response, body), polling=polling)
        else:
            verdict = route.judge.by_status(response, polling=polling)
        retry_after = verdict.retry_after
        if retry_after is None and (header := headers.get("retry-after")):
            now = after(order.claimed_at, time.monotonic() - order.started)
            retry_after = parse_retry_after(header, now)
        blob = _blob(verdict, Result(response.status_code, headers, body), polling)
        reply = Reply(
            outcome=Outcome(verdict.outcome),
            status=response.status_code,
            retry_after=retry_after,
            duration=duration,
            redirects=redirects,
            detail=scrubbed(verdict.detail),
            result=None if blob is None else order.token,
        )
        return Answer(reply, blob)

    async def _request(self, outgoing: Outgoing, kind: Kind) -> httpx.Response:
        method, url = outgoing.method, outgoing.url
        host = url.raw_host.decode()
        self._guard.check(host)
        if self._given and outgoing.trusted:
            headers = {"accept-encoding": PLAIN_HEADERS["accept-encoding"]} | outgoing.headers
            request = self._client.build_request(
                method, url, headers=headers, content=outgoing.content, timeout=None
            )
        else:
            request = request_builder.bare_request(outgoing)
        if self._given:
            request.extensions["trace"] = self._check_peer
            if self._guard.public_only:  # its pool may hold a connection that we never saw open
                await self._resolver.resolve(host, url.port or 0, socket.AF_UNSPEC)
        auth = (kind.auth or httpx.USE_CLIENT_DEFAULT) if outgoing.trusted else None
        redaction.learn(secrets_in(str(request.url)))
        if not (self._given or kind.auth or kind.headers or url.userinfo):
            # With no credentials to apply, the client would add nothing but its overhead.
            response = await self._transport.handle_async_request(request)
            response.request = request
            return response
        try:
            return await self._client.send(request, stream=True, auth=auth, follow_redirects=False)
        finally:
            redaction.learn(request.headers.get("authorization", "").split()[-1:])

    async def _check_peer(self, event: str, info: dict[str, Any]) -> None:
        """On a user's client: check a new connection's address before anything is written."""
        if event == "connection.connect_tcp.complete":
            stream = info["return_value"]
            try:
                self._guard.check(stream.get_extra_info("server_addr")[0])
            except Refused:
                await stream.aclose()
                raise


def _class_of(error: Exception) -> Outcome:
    if isinstance(error, Refused):
        return Outcome.BLOCKED
    if isinstance(error, httpx.TimeoutException):
        return Outcome.TIMEOUT
    if isinstance(error, httpx.TransportError | aiohttp.ClientError | OSError):
        return Outcome.CONNECTION
    return Outcome.UNEXPECTED


def _decoded(response: httpx.Response, body: bytes) -> httpx.Response:
    stale = (b"content-encoding", b"content-length", b"transfer-encoding")
    headers = [(name, value) for name, value in response.headers.raw if name.lower() not in stale]
    return httpx.Response(
        response.status_code, headers=headers, content=body, request=response.request
    )


def _blob(verdict: Verdict, received: Result, polling: bool) -> bytes | None:
    failed, body = verdict.outcome in FAILURES, received.body
    if verdict.outcome == Outcome.PENDING:
        return None if polling else str(verdict.ticket).encode(errors="replace")
    if failed and not body:
        return None
    headers = {name: value for name, value in received.headers.items() if name in _KEPT_HEADERS}
    if failed:  # an error page often quotes the credentials that it rejected
        body = scrubbed(body.decode("latin-1")).encode("latin-1")
        headers = {name: scrubbed(value) for name, value in headers.items()}
    return dump_result(Result(received.status, headers, body))
