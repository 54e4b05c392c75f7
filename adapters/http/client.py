"""Sending one request and reading its reply. Every request leaves through `Client.fetch`."""

import asyncio
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any, Literal
from urllib.parse import quote

import httpx

from retryledger.adapters.config.addresses import Addresses, AddressRefused
from retryledger.adapters.config.hooks import is_cancellation
from retryledger.adapters.config.kinds import Kind
from retryledger.adapters.http import redaction
from retryledger.adapters.http.request_builder import Outgoing
from retryledger.adapters.http.response_body import Body
from retryledger.adapters.http.wire import Wire
from retryledger.domain.masking import secrets_in

_OFFERED = {"accept-encoding": "gzip, deflate"}
_PLAIN_HEADERS = {"user-agent": "retryledger", "accept": "*/*", **_OFFERED}
_NO_TIMEOUTS = httpx.Timeout(None).as_dict()
_SPENT = httpx.ByteStream(b"")


@dataclass(repr=False)
class Returned:
    """What came of one request: a response, an error, or a status and then an error."""

    sent: Outgoing
    response: httpx.Response | None = None
    headers: dict[str, str] = field(default_factory=dict)
    """The response's, by lower-case name. Each look-up in httpx's own is a scan."""
    body: bytes = b""
    error: BaseException | None = None
    unsent: Literal["local", "stale"] | None = None
    resends: int = 0
    left: bool = True

    @property
    def status(self) -> int:
        return self.response.status_code if self.response else 0

    def take(self, response: httpx.Response) -> None:
        self.response, self.headers = response, dict(response.headers.items())
        if not self.headers.get("location", "").isascii():
            # Bytes that are not UTF-8 have to be asked for as the very same bytes.
            raw = next(value for name, value in response.headers.raw if name.lower() == b"location")
            try:
                self.headers["location"] = raw.decode()
            except UnicodeDecodeError:
                self.headers["location"] = quote(raw, safe=bytes(range(32, 127)))


class OfflineClient(httpx.AsyncClient):
    """One whose transport reaches no network, so that no name needs looking up for it."""


class Client:
    """The user's httpx client, or else ours. Make it on the event loop that will use it."""

    def __init__(self, given: httpx.AsyncClient | None, addresses: Addresses) -> None:
        self._given = given
        self._addresses = addresses
        self._httpx = given or _Cookieless(
            transport=default_transport()(), trust_env=False, timeout=None
        )
        redaction.filter_httpx_log()

    async def close(self) -> None:
        if self._given is None:
            await self._httpx.aclose()

    async def fetch(self, outgoing: Outgoing, kind: Kind, deadline: float) -> Returned:
        """`deadline` is by time.monotonic(). No redirect is followed, and no failure is raised."""
        received = Returned(outgoing)
        wire = Wire(self._addresses, outgoing.url.raw_host.decode(), fresh=outgoing.fresh)
        request, body = self._request(outgoing, wire), Body(kind.max_reply_bytes)
        auth = (outgoing.auth or httpx.USE_CLIENT_DEFAULT) if outgoing.trusted else None
        redaction.learn(secrets_in(str(request.url)))
        try:
            async with asyncio.timeout(deadline - time.monotonic()):
                await self._check(wire.host)
                response = await self._httpx.send(
                    request, stream=True, auth=auth, follow_redirects=False
                )
                try:
                    received.take(response)
                    if response.status_code == 408 and wire.may_be_stale():
                        received.unsent = "stale"  # some servers say this as they close it
                    if not (kind.follow_redirects and response.has_redirect_location):
                        await body.read(response, received.headers.get("content-encoding", ""))
                finally:
                    await response.aclose()
                    # httpx's stream refers back to its response, a cycle that is slow to collect.
                    response.stream = _SPENT
        except BaseException as error:  # `auth` and event hooks are the user's code
            if is_cancellation(error):
                raise
            self._note_failure(received, error, wire, request)
        if self._given or outgoing.auth or outgoing.url.userinfo:
            redaction.learn(redaction.credentials_in(request.headers))
        received.body, received.resends = body.data, max(wire.requests - 1, 0)
        return received

    def _note_failure(
        self, received: Returned, error: BaseException, wire: Wire, request: httpx.Request
    ) -> None:
        # A traceback's frames would keep the body alive.
        received.error = (wire.refused or error).with_traceback(None)
        if response := received.response or wire.response(request):
            received.take(response)
            return
        received.unsent = wire.unsent(error)
        kept_back = isinstance(received.error, AddressRefused | httpx.LocalProtocolError)
        unasked = not (self._given or wire.requests)  # its auth flow failed
        received.left = not (kept_back or unasked or received.unsent == "local")

    async def _check(self, host: str) -> None:
        self._addresses.check(host)
        # The user's client may hold a connection that we never saw open, or go by a proxy.
        unseen = self._given and not isinstance(self._given, OfflineClient)
        if not (unseen and self._addresses.public_only):
            return
        with suppress(socket.gaierror):  # a proxy may know names that this machine does not
            for *_, peer in await asyncio.get_running_loop().getaddrinfo(host, None):
                self._addresses.check(str(peer[0]))

    def _request(self, outgoing: Outgoing, wire: Wire) -> httpx.Request:
        method, url, content = outgoing.method, outgoing.url, outgoing.content
        extensions = {"timeout": _NO_TIMEOUTS, "trace": wire}
        if self._given and outgoing.trusted:  # with the client's headers, cookies and parameters
            headers = _OFFERED | outgoing.headers
            request = self._given.build_request(
                method, url, headers=headers, content=content, extensions=extensions
            )
        else:
            headers = _PLAIN_HEADERS | outgoing.headers
            request = httpx.Request(
                method, url, headers=headers, content=content, extensions=extensions
            )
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


@cache
def default_transport() -> Callable[[], httpx.AsyncBaseTransport]:
    """Slow the first time: call it off the event loop."""
    from retryledger.adapters.http.aiohttp_transport import Transport

    return partial(Transport, httpx.create_ssl_context())


class _NoCookies(httpx.Cookies):
    def extract_cookies(self, response: httpx.Response) -> None:
        """One job's cookies must not travel with another's request."""


class _Cookieless(httpx.AsyncClient):
    cookies: Any = _NoCookies()
