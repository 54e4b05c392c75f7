"""An httpx transport over aiohttp's session: httpx's own pool slows as requests in flight grow.

The ready-made httpx-aiohttp will not do. It lets the session send a GET or a PUT again by itself,
whereas one claim is one request.
"""

import asyncio
import re
import socket
import sys
from collections.abc import AsyncIterator
from contextvars import ContextVar
from functools import lru_cache
from io import BytesIO
from ssl import SSLContext
from typing import Any

import aiohttp
import httpx
from aiohttp.connector import Connection
from aiohttp.http import HttpProcessingError
from yarl import URL

from retryledger.adapters.http.wire import Wire

# Shorter than the common five seconds of servers, so that few requests meet a closing connection.
_KEEP_ALIVE = 4
_LONGEST_HEADER = 65_536
_LARGE_BODY = 2**20  # aiohttp wants one that is larger as a stream
_MOST_IDLE = 1024
_FRAMING = (b"content-length", b"transfer-encoding")

# aiohttp tells a socket factory nothing of the request that it connects for.
_wire: ContextVar[Wire | None] = ContextVar("retryledger_wire", default=None)


class Transport(httpx.AsyncBaseTransport):
    """It reports to the Wire that a request has as its `trace` extension."""

    def __init__(self, tls: SSLContext) -> None:
        self._pooled = self._session(tls, keepalive_timeout=_KEEP_ALIVE)
        self._fresh = self._session(tls, force_close=True)
        self._sockets: list[socket.socket] = []
        self._in_flight = 0
        self._most_idle = _idle_limit()

    def _session(self, tls: SSLContext, **pooling: Any) -> aiohttp.ClientSession:
        resolver = aiohttp.ThreadedResolver()
        return aiohttp.ClientSession(
            connector=_Connector(
                limit=0, ssl=tls, resolver=resolver, socket_factory=self._socket, **pooling
            ),
            cookie_jar=aiohttp.DummyCookieJar(),
            timeout=aiohttp.ClientTimeout(),  # the attempt has one deadline for everything
            auto_decompress=False,
            max_field_size=_LONGEST_HEADER,
            middlewares=(_only_once,),
        )

    def _socket(self, address: aiohttp.AddrInfoType) -> socket.socket:
        """Every connection begins here, with the very address that it is about to dial."""
        family, type, protocol, _, peer = address
        if wire := _wire.get():
            wire.dialling(str(peer[0]))
        self._sockets.append(socket.socket(family, type, protocol))
        return self._sockets[-1]

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        trace = request.extensions.get("trace")
        wire = trace if isinstance(trace, Wire) else None
        _wire.set(wire)
        headers = [
            (name.decode(), value.decode(errors="replace"))
            for name, value in request.headers.raw
            if name.lower() not in _FRAMING  # `auth` or a hook may have changed the body
        ]
        if self._has_enough_idle():
            headers.append(("connection", "close"))
        session = self._fresh if wire and wire.fresh else self._pooled
        url, content = request.url, await request.aread()
        if wire:
            wire.asking()
        self._in_flight += 1
        try:
            response = await session.request(
                request.method,
                _url(url.scheme, url.netloc, url.raw_path),
                headers=headers,
                data=BytesIO(content) if len(content) > _LARGE_BODY else content or None,
                allow_redirects=False,
            )
        finally:
            self._in_flight -= 1
        if wire:
            wire.head = response.status, response.raw_headers
        return httpx.Response(response.status, headers=response.raw_headers, stream=_Body(response))

    def _has_enough_idle(self) -> bool:
        """aiohttp alone keeps a connection open to every host, until the descriptors run out."""
        if len(self._sockets) - self._in_flight >= self._most_idle:
            self._sockets = [each for each in self._sockets if each.fileno() != -1]
        return len(self._sockets) - self._in_flight >= self._most_idle

    async def aclose(self) -> None:
        await self._pooled.close()
        await self._fresh.close()


class _Connector(aiohttp.TCPConnector):
    async def connect(self, *request: Any, **options: Any) -> Connection:
        connection = await super().connect(*request, **options)
        if transport := connection.transport:
            protocol = transport.get_protocol()
            tap = protocol if isinstance(protocol, _Tap) else _Tap(protocol)
            tap.wire = _wire.get()
            if tap is not protocol:
                transport.set_protocol(tap)
        return connection


class _Tap(asyncio.Protocol):
    """Shows the Wire how a reply begins, since aiohttp gives no status for one that it rejects."""

    wire: Wire | None = None

    def __init__(self, protocol: Any) -> None:
        self._protocol = protocol

    def data_received(self, data: bytes) -> None:
        if self.wire:
            self.wire.hear(data)
        self._protocol.data_received(data)

    def eof_received(self) -> Any:
        return self._protocol.eof_received()

    def connection_lost(self, error: Exception | None) -> None:
        self._protocol.connection_lost(error)

    def pause_writing(self) -> None:
        self._protocol.pause_writing()

    def resume_writing(self) -> None:
        self._protocol.resume_writing()


async def _only_once(
    request: aiohttp.ClientRequest, send: aiohttp.ClientHandlerType
) -> aiohttp.ClientResponse:
    """The session sends again after some errors of its own, so it is shown httpx's instead."""
    try:
        return await send(request)
    except aiohttp.ClientConnectorError as error:
        raise httpx.ConnectError(re.sub(r" ssl:(<.*?>|\w+)", "", str(error))) from error
    # The messages of the next two quote the reply, which must stay out of events.
    except aiohttp.ClientResponseError as error:
        raise httpx.RemoteProtocolError("the reply is not valid HTTP") from error
    except aiohttp.ServerDisconnectedError as error:
        raise httpx.ReadError("Server disconnected") from error
    except (aiohttp.ClientError, OSError) as error:
        raise httpx.NetworkError(str(error)) from error
    except ValueError as error:
        if type(error) is not ValueError:  # an address that was refused
            raise
        raise httpx.LocalProtocolError("a header holds a character that HTTP forbids") from error


@lru_cache(maxsize=256)
def _url(scheme: str, authority: bytes, target: bytes) -> URL:
    return URL(f"{scheme}://{authority.decode()}{target.decode()}", encoded=True)


class _Body(httpx.AsyncByteStream):
    def __init__(self, response: aiohttp.ClientResponse) -> None:
        self._response = response

    async def __aiter__(self) -> AsyncIterator[bytes]:
        content = self._response.content
        try:
            while not content.at_eof():
                yield await content.readany()
        except (aiohttp.ClientError, HttpProcessingError) as error:
            raise httpx.ReadError("the reply's body is cut short or malformed") from error

    async def aclose(self) -> None:
        self._response.close()  # one that was read to its end has given its connection back


def _idle_limit() -> int:
    """A quarter of the process's descriptors. The rest are for requests and for the program."""
    if sys.platform == "win32":
        return _MOST_IDLE // 8
    import resource

    limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return _MOST_IDLE if limit == resource.RLIM_INFINITY else min(limit // 4, _MOST_IDLE)
