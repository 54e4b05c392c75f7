"""An httpx transport over aiohttp's connections: httpx's own pool slows as requests in flight grow.

aiohttp does the look-ups, TLS, pooling and parsing. Its ClientSession is left out, and with it the
ready-made httpx-aiohttp. A session repeats httpx's work on each request, which nearly doubles the
cost, and it sends a GET or PUT again by itself, whereas one claim is one request.
"""

import asyncio
import re
from collections.abc import AsyncIterator
from functools import lru_cache
from ssl import SSLContext

import aiohttp
import httpx
from aiohttp.abc import AbstractResolver
from aiohttp.connector import Connection
from aiohttp.http import HttpProcessingError
from yarl import URL

from retryledger.adapters.http.connections import Pool
from retryledger.adapters.http.wire import Wire

# Shorter than the common five seconds of servers, so that few requests meet a closing connection.
_KEEP_ALIVE = 4
_LONGEST_HEADER = 65_536
_FRAMING = (b"content-length", b"transfer-encoding")
_WITH_BODY = ("POST", "PUT", "PATCH")
_LEGAL_HEAD = re.compile(rb"[!-~]+ [!-~]+ HTTP/1\.1\r\n(?:[!-9;-~]+: [^\0\r\n]*\r\n)*\r\n")


class Transport(httpx.AsyncBaseTransport):
    def __init__(self, tls: SSLContext, resolver: AbstractResolver) -> None:
        self._pooled = Pool(ssl=tls, resolver=resolver, keepalive_timeout=_KEEP_ALIVE)
        self._fresh = Pool(ssl=tls, resolver=resolver, force_close=True)
        self._origin = lru_cache(maxsize=1024)(_origin)

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        trace = request.extensions.get("trace")
        wire = trace if isinstance(trace, Wire) else None
        pool = self._fresh if wire and wire.fresh else self._pooled
        url, content = request.url, await request.aread()
        head = _head(request, len(content))
        try:
            connection = await pool.take(self._origin(url.scheme, url.netloc), wire)
        except OSError as error:
            if wire and wire.unsent(error, url.host):
                self._pooled.close_idle()
            raise
        try:
            status, headers, body = await _exchange(connection, request.method, head, content)
        except BaseException:
            pool.give_back(connection, reusable=False)
            raise
        return httpx.Response(status, headers=headers, stream=_Body(body, pool, connection))

    async def aclose(self) -> None:
        await self._pooled.close()
        await self._fresh.close()


def _origin(scheme: str, authority: bytes) -> aiohttp.ClientRequest:
    """The pool takes a request to say where to connect."""
    url = URL.build(scheme=scheme, authority=authority.decode(), encoded=True)
    return aiohttp.ClientRequest("GET", url, loop=asyncio.get_running_loop())


def _head(request: httpx.Request, length: int) -> bytes:
    """The length is always the body's own, whatever `auth` or a hook has done to the body."""
    lines = [
        b"%b: %b\r\n" % pair for pair in request.headers.raw if pair[0].lower() not in _FRAMING
    ]
    if length or request.method in _WITH_BODY:
        lines.append(b"Content-Length: %d\r\n" % length)
    start = b"%b %b HTTP/1.1\r\n" % (request.method.encode(), request.url.raw_path)
    head = b"".join([start, *lines, b"\r\n"])
    if head.count(b"\n") != len(lines) + 2 or not _LEGAL_HEAD.fullmatch(head):
        raise httpx.LocalProtocolError("a header or the method holds a character that HTTP forbids")
    return head


async def _exchange(
    connection: Connection, method: str, head: bytes, content: bytes
) -> tuple[int, tuple[tuple[bytes, bytes], ...], aiohttp.StreamReader]:
    # A batch's requests are then written one straight after another, and wake their server once.
    await asyncio.sleep(0)
    protocol, transport = connection.protocol, connection.transport
    if protocol is None or transport is None or transport.is_closing():
        raise httpx.WriteError("Server disconnected")
    protocol.set_response_params(
        skip_payload=method == "HEAD",
        read_until_eof=True,
        auto_decompress=False,
        max_field_size=_LONGEST_HEADER,
    )
    transport.writelines([head, content] if content else [head])
    try:
        while True:
            message, body = await protocol.read()
            if not 100 <= message.code < 200 or message.code == 101:  # the others are interim
                return message.code, message.raw_headers, body
    # These two errors' messages quote the reply, which must stay out of events.
    except HttpProcessingError as error:
        raise httpx.RemoteProtocolError("the reply is not valid HTTP") from error
    except aiohttp.ServerDisconnectedError as error:
        raise httpx.ReadError("Server disconnected") from error


class _Body(httpx.AsyncByteStream):
    def __init__(self, reader: aiohttp.StreamReader, pool: Pool, connection: Connection) -> None:
        self._reader = reader
        self._pool = pool
        self._connection = connection

    async def __aiter__(self) -> AsyncIterator[bytes]:
        try:
            while not self._reader.at_eof():
                yield await self._reader.readany()
        except (aiohttp.ClientError, HttpProcessingError) as error:
            raise httpx.ReadError("the reply's body is cut short or malformed") from error

    async def aclose(self) -> None:
        self._pool.give_back(self._connection, reusable=self._reader.is_eof())
