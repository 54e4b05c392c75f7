"""An httpx transport over aiohttp's connections: httpx's own pool slows as requests in flight grow.

The ready-made httpx-aiohttp does not fit. It lets aiohttp resend a GET or PUT, raises on a reason
phrase that is not UTF-8, and cannot send a URL with a password in it.
"""

from collections.abc import AsyncIterator
from ssl import SSLContext

import aiohttp
import httpx
from aiohttp.abc import AbstractResolver
from yarl import URL

# Shorter than the common five seconds of servers, since a request that meets a closing
# connection is not resent and would cost an attempt.
_KEEP_ALIVE = 4
_LONGEST_HEADER = 65_536


class Transport(httpx.AsyncBaseTransport):
    def __init__(self, tls: SSLContext, resolver: AbstractResolver) -> None:
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(
                ssl=tls, limit=0, keepalive_timeout=_KEEP_ALIVE, resolver=resolver
            ),
            timeout=aiohttp.ClientTimeout(),  # none: the sender has one deadline for everything
            cookie_jar=aiohttp.DummyCookieJar(),
            middlewares=[_send_once],
            auto_decompress=False,
            max_field_size=_LONGEST_HEADER,
        )

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        url = request.url  # httpx has already turned its password into a header
        path, _, query = url.raw_path.decode().partition("?")
        response = await self._session.request(
            request.method,
            URL.build(
                scheme=url.scheme,
                authority=url.netloc.decode(),
                path=path,
                query_string=query,
                encoded=True,
            ),
            headers=[(name.decode(), value.decode()) for name, value in request.headers.raw],
            data=_content(request) or None,
            allow_redirects=False,
        )
        return httpx.Response(response.status, headers=response.raw_headers, stream=_Body(response))

    async def aclose(self) -> None:
        await self._session.close()


def _content(request: httpx.Request) -> bytes:
    assert isinstance(request.stream, httpx.SyncByteStream)  # every body we send is in memory
    return b"".join(request.stream)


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
        raise httpx.NetworkError(str(error)) from error
