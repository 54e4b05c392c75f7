"""Sending one request and reading its reply. Every request leaves through `Client.fetch`."""

import asyncio
import socket
import ssl
import time
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cache
from typing import Any, Literal

import aiohttp
import httpx
from aiohttp.abc import AbstractResolver, ResolveResult

from retryledger.adapters.config.hooks import is_cancellation
from retryledger.adapters.config.kinds import Kind
from retryledger.adapters.http import redaction
from retryledger.adapters.http.address_guard import Guard
from retryledger.adapters.http.aiohttp_transport import Transport
from retryledger.adapters.http.request_builder import Outgoing
from retryledger.adapters.http.response_body import Body
from retryledger.adapters.http.wire import Wire
from retryledger.domain.urls import secrets_in

_OFFERED = {"accept-encoding": "gzip, deflate"}
_PLAIN_HEADERS = {"user-agent": "retryledger", "accept": "*/*", **_OFFERED}
_NO_TIMEOUTS = httpx.Timeout(None).as_dict()
_SPENT = httpx.ByteStream(b"")
_SPARE_DESCRIPTORS = 8


@dataclass(repr=False)
class Received:
    """What came of one request: a response, an error, or a status and then an error."""

    sent: Outgoing
    response: httpx.Response | None
    headers: dict[str, str]
    """The response's, by lower-case name. Each look-up in httpx's own is a scan."""
    body: bytes = b""
    error: BaseException | None = None
    unsent: Literal["local", "stale"] | None = None

    @property
    def status(self) -> int:
        return self.response.status_code if self.response else 0


class Client:
    """The user's httpx client, or else ours. Make it on the event loop that will use it."""

    def __init__(
        self, given: httpx.AsyncClient | None, guard: Guard, resolver: AbstractResolver | None
    ) -> None:
        self._given = given
        self._guard = guard
        self._resolver = GuardedResolver(guard, resolver or aiohttp.ThreadedResolver())
        self._httpx = given or _Cookieless(
            transport=Transport(tls_context(), self._resolver), trust_env=False, timeout=None
        )
        redaction.filter_httpx_log()

    async def close(self) -> None:
        if self._given is None:
            await self._httpx.aclose()

    async def fetch(self, outgoing: Outgoing, kind: Kind, deadline: float) -> Received:
        """`deadline` is by time.monotonic(). No redirect is followed, and no failure is raised."""
        wire, body = Wire(self._guard, fresh=outgoing.fresh), Body(kind.max_reply_bytes)
        received = Received(outgoing, None, {})
        host, request = outgoing.url.raw_host.decode(), self._request(outgoing, wire)
        auth = (kind.auth or httpx.USE_CLIENT_DEFAULT) if outgoing.trusted else None
        redaction.learn(secrets_in(str(request.url)))
        try:
            async with asyncio.timeout(deadline - time.monotonic()):
                self._guard.check(host)
                if self._given and self._guard.public_only:
                    # Its pool may hold a connection that we never saw open.
                    await self._resolver.resolve(host, outgoing.url.port or 0, socket.AF_UNSPEC)
                received.response = response = await self._httpx.send(
                    request, stream=True, auth=auth, follow_redirects=False
                )
                try:
                    received.headers = headers = _by_name(response)
                    if response.status_code == 408 and wire.may_be_stale():
                        received.unsent = "stale"  # some servers say this as they close it
                    if not (kind.follow_redirects and response.has_redirect_location):
                        await body.read(response, headers.get("content-encoding", ""))
                finally:
                    await response.aclose()
                    # httpx's stream refers back to its response, a cycle that is slow to collect.
                    response.stream = _SPENT
        except BaseException as error:  # `auth` and event hooks are the user's code
            if is_cancellation(error):
                raise
            received.error = error.with_traceback(None)  # whose frames would keep the body alive
            received.response = received.response or wire.head(request)
            if received.response:
                received.headers = _by_name(received.response)
            else:
                received.unsent = wire.unsent(error, host)
        if self._given or kind.auth or outgoing.url.userinfo:
            redaction.learn(redaction.credentials_in(request.headers))
        received.body = body.data
        return received

    def _request(self, outgoing: Outgoing, wire: Wire) -> httpx.Request:
        method, url, content = outgoing.method, outgoing.url, outgoing.content
        extensions = {"timeout": _NO_TIMEOUTS, "trace": wire}
        if self._given and outgoing.trusted:  # with the client's headers, cookies and parameters
            headers = _OFFERED | outgoing.headers
            request = self._given.build_request(
                method, url, headers=headers, content=content, extensions=extensions
            )
        else:
            headers = {"host": url.netloc.decode(), **_PLAIN_HEADERS, **outgoing.headers}
            if content or method in ("POST", "PUT", "PATCH"):
                headers["content-length"] = str(len(content or b""))
                headers.setdefault("content-type", "application/octet-stream")
            # Given `content`, httpx would work these headers out at three times the cost.
            stream = httpx.ByteStream(content or b"")
            request = httpx.Request(
                method, url, headers=headers, stream=stream, extensions=extensions
            )
            request.read()  # so that `auth` and event hooks can see the body
        if self._given and outgoing.fresh:
            # Its pool cannot be bypassed, but this way no connection is left to go stale.
            request.headers["connection"] = "close"
        if outgoing.cookies:
            _add_cookies(request, outgoing.cookies)
        return request


def _add_cookies(request: httpx.Request, cookies: httpx.Cookies) -> None:
    own = request.headers.pop("cookie", "")
    request.headers.encoding = "utf-8"  # a server's cookie may not be ASCII
    cookies.set_cookie_header(request)
    pairs = filter(None, map(str.strip, f"{own};{request.headers.get('cookie', '')}".split(";")))
    if merged := {pair.partition("=")[0]: pair for pair in pairs}:
        request.headers["cookie"] = "; ".join(merged.values())


def _by_name(response: httpx.Response) -> dict[str, str]:
    return dict(response.headers.items())


@cache
def tls_context() -> ssl.SSLContext:
    """Slow the first time: call it off the event loop."""
    return httpx.create_ssl_context()


class GuardedResolver(AbstractResolver):
    """The connector dials only what this returns, so a name cannot change after its check."""

    def __init__(self, guard: Guard, inner: AbstractResolver) -> None:
        self._guard = guard
        self._inner = inner

    async def resolve(
        self, host: str, port: int = 0, family: socket.AddressFamily = socket.AF_INET
    ) -> list[ResolveResult]:
        try:
            found = await self._inner.resolve(host, port, family)
        except socket.gaierror:
            # The C library may call a name unknown when it had no descriptor to look it up with.
            # If so, this raises the true error.
            with ExitStack() as spare:
                for _ in range(_SPARE_DESCRIPTORS):
                    spare.enter_context(socket.socket())
            raise
        for address in found:
            self._guard.check(address["host"])
        return found

    async def close(self) -> None:
        await self._inner.close()


class _NoCookies(httpx.Cookies):
    def extract_cookies(self, response: httpx.Response) -> None:
        """One job's cookies must not travel with another's request."""


class _Cookieless(httpx.AsyncClient):
    cookies: Any = _NoCookies()
