"""An httpx transport over aiohttp's connections: httpx's own pool slows as requests in flight grow.

The ready-made httpx-aiohttp does not fit. It lets aiohttp resend a GET or PUT, raises on a reason
phrase that is not UTF-8, and cannot send a URL with a password in it.
"""

from collections.abc import AsyncIterator
from functools import lru_cache
from ssl import SSLContext

import aiohttp
import httpx
from aiohttp.abc import AbstractResolver
from yarl import URL

from retryledger.adapters.http.connections import Connector, current_wire
from retryledger.adapters.http.wire import Wire

# Shorter than the common five seconds of servers, so that few requests meet a closing connection.
_KEEP_ALIVE = 4
_LONGEST_HEADER = 65_536


class Transport(httpx.AsyncBaseTransport):
    def __init__(self, tls: SSLContext, resolver: AbstractResolver) -> None:
        self._pooled = _session(
            Connector(ssl=tls, resolver=resolver, keepalive_timeout=_KEEP_ALIVE)
        )
        self._fresh = _session(Connector(ssl=tls, resolver=resolver, force_close=True))

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        trace = request.extensions.get("trace")
        wire = trace if isinstance(trace, Wire) else None
        current_wire.set(wire)
        url = request.url  # httpx has already turned its password into a header
        response = await (self._fresh if wire and wire.fresh else self._pooled).request(
            request.method,
            _aiohttp_url(url.scheme, url.netloc, url.raw_path),
            headers=[(name.decode(), value.decode()) for name, value in request.headers.raw],
            data=await request.aread() or None,
            allow_redirects=False,
        )
        return httpx.Response(response.status, headers=response.raw_headers, stream=_Body(response))

    async def aclose(self) -> None:
        await self._pooled.close()
        await self._fresh.close()


def _session(connector: Connector) -> aiohttp.ClientSession:
    return aiohttp.ClientSession(
        connector=connector,
        timeout=aiohttp.ClientTimeout(),  # none: the sender has one deadline for everything
        cookie_jar=aiohttp.DummyCookieJar(),
        middlewares=[_send_once],
        auto_decompress=False,
        max_field_size=_LONGEST_HEADER,
    )


@lru_cache(maxsize=256)
def _aiohttp_url(scheme: str, authority: bytes, target: bytes) -> URL:
    path, _, query = target.decode().partition("?")
    return URL.build(
        scheme=scheme, authority=authority.decode(), path=path, query_string=query, encoded=True
    )


class _Body(httpx.AsyncByteStream):
    def __init__(self, response: aiohttp.ClientResponse) -> None:
        self._response = response

    async def __aiter__(self) -> AsyncIterator[bytes]:
        while chunk := await self._response.content.readany():
            yield chunk

    async def aclose(self) -> None:
        self._response.release()  # which closes the connection if the body was left unread


async def _send_once(
    request: aiohttp.ClientRequest, handler: aiohttp.ClientHandlerType
) -> aiohttp.ClientResponse:
    """aiohttp sends a GET or PUT again when it sees these errors. One claim is one request."""
    try:
        return await handler(request)
    except (aiohttp.ClientOSError, aiohttp.ServerDisconnectedError) as error:
        # A disconnection's message may be a dump of the headers that had arrived.
        cause = str(error) if isinstance(error, OSError) else "Server disconnected"
        raise httpx.NetworkError(cause) from error
