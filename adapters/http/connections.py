"""aiohttp's pool of connections, with a limit on the idle ones and a view of what each receives."""

import asyncio
import sys
from functools import partial
from typing import Any

import aiohttp
from aiohttp.client_proto import ResponseHandler
from aiohttp.connector import Connection

from retryledger.adapters.http.wire import Wire

_MOST_IDLE = 1024
_NO_TIMEOUT = aiohttp.ClientTimeout()  # the sender has one deadline for everything


class _Protocol(ResponseHandler):
    wire: Wire | None = None
    used = False

    def data_received(self, data: bytes) -> None:
        if self.wire and data:
            self.wire.hear(data)
        super().data_received(data)


class Pool(aiohttp.TCPConnector):
    """aiohttp alone keeps a connection open to every host, until the descriptors run out."""

    def __init__(self, **options: Any) -> None:
        super().__init__(limit=0, **options)
        protocol: type[ResponseHandler] = _Protocol
        self._factory = partial(protocol, loop=asyncio.get_running_loop())
        self._idle: dict[_Protocol, None] = {}  # oldest first
        self._most_idle = _idle_limit()

    async def take(self, origin: aiohttp.ClientRequest, wire: Wire | None) -> Connection:
        connection = await self.connect(origin, [], _NO_TIMEOUT)
        protocol = connection.protocol
        assert isinstance(protocol, _Protocol)
        self._idle.pop(protocol, None)
        if wire:
            wire.writing(reused=protocol.used)
        protocol.wire, protocol.used = wire, True
        return connection

    def give_back(self, connection: Connection, *, reusable: bool) -> None:
        protocol, transport = connection.protocol, connection.transport
        if not isinstance(protocol, _Protocol):
            return  # it has been given back already
        protocol.wire = None
        if transport and (not reusable or transport.get_write_buffer_size()):
            transport.abort()  # the server replied, or time ran out, before all of it was written
            connection.close()
            return
        connection.release()
        if protocol.is_connected():
            self._idle[protocol] = None
            self.close_idle(keep=self._most_idle)

    def close_idle(self, keep: int = 0) -> None:
        while len(self._idle) > keep:
            oldest = next(iter(self._idle))
            del self._idle[oldest]
            if oldest.transport:  # a polite TLS close would hold the descriptor for a while yet
                oldest.transport.abort()


def _idle_limit() -> int:
    """A quarter of the process's descriptors. The rest are for requests and for the program."""
    if sys.platform == "win32":
        return _MOST_IDLE // 8
    import resource

    limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return _MOST_IDLE if limit == resource.RLIM_INFINITY else min(limit // 4, _MOST_IDLE)
