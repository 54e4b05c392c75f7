"""aiohttp's pool of connections, with a limit on the idle ones and a view of what each receives."""

import asyncio
import sys
from contextvars import ContextVar
from functools import partial
from typing import Any

import aiohttp
from aiohttp.client_proto import ResponseHandler
from aiohttp.connector import Connection

from retryledger.adapters.http.wire import Wire

_MOST_IDLE = 1024

# The request that this task is making. aiohttp has no way to pass it to a connector.
current_wire: ContextVar[Wire | None] = ContextVar("retryledger_wire", default=None)


class _Protocol(ResponseHandler):
    wire: Wire | None = None
    used = False

    def data_received(self, data: bytes) -> None:
        if self.wire:
            self.wire.hear(data)
        super().data_received(data)


class Connector(aiohttp.TCPConnector):
    """aiohttp alone keeps a connection open to every host, until the descriptors run out."""

    def __init__(self, **options: Any) -> None:
        super().__init__(limit=0, **options)
        self._factory = partial(_Protocol, loop=asyncio.get_running_loop())
        self._idle: dict[_Protocol, None] = {}  # oldest first
        self._most_idle = _idle_limit()

    async def connect(self, *args: Any, **options: Any) -> Connection:
        try:
            connection = await super().connect(*args, **options)
        except aiohttp.ClientConnectorError as error:
            if (wire := current_wire.get()) and wire.unsent(error, error.host):
                self._close_idle(keep=0)
            raise
        protocol = connection.protocol
        assert isinstance(protocol, _Protocol)
        self._idle.pop(protocol, None)
        protocol.wire = current_wire.get()
        if protocol.wire:
            protocol.wire.writing(reused=protocol.used)
        protocol.used = True
        connection.add_callback(partial(self._released, protocol))
        return connection

    def _released(self, protocol: _Protocol) -> None:
        protocol.wire = None
        if not (self.force_close or protocol.should_close):
            self._close_idle(keep=self._most_idle - 1)
            self._idle[protocol] = None

    def _close_idle(self, keep: int) -> None:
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
    return _MOST_IDLE if limit == resource.RLIM_INFINITY else max(1, min(limit // 4, _MOST_IDLE))
