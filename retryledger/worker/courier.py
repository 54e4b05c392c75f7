"""The courier: a second process that makes the requests of a busy `work` command.

It gets claims that are already stored and gives back replies, so it needs no store and decides
nothing. It ends as soon as its worker does, however that happens.
"""

import asyncio
import gc
import os
import pickle
import signal
import socket
import sys
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import Any

from retryledger.adapters.http.orders import Order
from retryledger.adapters.http.sender import Sender
from retryledger.worker import event_loop


class Link:
    """Messages over a socket. Those put in one turn of the event loop travel together."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer = reader, writer
        self._waiting: list[object] = []

    def put(self, message: object) -> None:
        if not self._waiting:
            asyncio.get_running_loop().call_soon(self._write)
        self._waiting.append(message)

    async def messages(self) -> AsyncIterator[Any]:
        with suppress(asyncio.IncompleteReadError, ConnectionError):
            while True:
                size = int.from_bytes(await self._reader.readexactly(8))
                for message in pickle.loads(await self._reader.readexactly(size)):
                    yield message

    def close(self) -> None:
        self._writer.close()

    def _write(self) -> None:
        data, self._waiting = pickle.dumps(self._waiting), []
        if not self._writer.is_closing():
            self._writer.writelines((len(data).to_bytes(8), data))


async def _serve() -> None:
    link = Link(*await asyncio.open_connection(sock=socket.socket(fileno=sys.stdin.fileno())))
    messages = link.messages()
    if (config := await anext(messages, None)) is None:
        return
    sender = Sender(config)
    sender.load()
    gc.freeze()
    link.put(None)

    async def carry(number: int, order: Order) -> None:
        link.put((number, await sender.send(order)))

    async with asyncio.TaskGroup() as requests:
        async for message in messages:
            requests.create_task(carry(*message))
        os._exit(0)  # its worker is gone, and nobody could store the replies


if __name__ == "__main__":
    # A signal to the whole group must leave it to finish what is in flight, as its worker does.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    gc.set_threshold(50_000)
    event_loop.run(_serve())
