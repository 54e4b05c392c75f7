"""The courier: a second process that makes the requests of the `work` command.

Python runs one thread at a time, and HTTP is half of a worker's load. The courier gets claims that
are already stored and gives back replies, so it needs no store and decides nothing. It ends as soon
as its worker does, however that happens.
"""

import asyncio
import gc
import os
import pickle
import signal
import socket
import sys
import threading
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import count
from typing import Any

from retryledger.adapters import tracing
from retryledger.adapters.config.kinds import Kind
from retryledger.adapters.config.settings import Config
from retryledger.adapters.http.orders import FullReply, Order
from retryledger.adapters.http.sender import Sender
from retryledger.adapters.logger import log
from retryledger.domain.outcomes import Outcome, Reply
from retryledger.worker import event_loop

_READY = "ready"
_MOST_BYTES = 2**20
_M_MMAP_THRESHOLD = -3  # from mallopt(3)

_Ended = asyncio.Queue[tuple[int, asyncio.Future[FullReply]]]


def best_sender(config: Config) -> Sender:
    """The user's own code and tracer expect one process, and a fork is safe only on Linux."""
    shared = any(map(_runs_code, config.kinds.values())) or tracing.in_use()
    if sys.platform == "linux" and threading.active_count() == 1 and not shared:
        with suppress(OSError):  # there is no room for another process
            return _ByCourier(config)
    return Sender(config)


def _runs_code(kind: Kind) -> bool:
    return bool(
        kind.classify
        or kind.classify_poll
        or isinstance(kind.auth, str)
        or kind.parse not in (None, "json", "xml")
        or ":" in str(kind.sign)
        or any(not isinstance(handler, Mapping) or "find" in handler for handler in kind.handlers)
    )


class _ByCourier(Sender):
    """The worker's end. If the courier is lost, it sends the requests itself."""

    is_apart = True

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self._socket, theirs = socket.socketpair()
        with theirs:
            self._pid = os.fork()
            if not self._pid:
                self._socket.close()
                _be_courier(config, theirs)
        self._link: _Link | None = None
        self._listening: asyncio.Task[None] | None = None
        self._numbers = count()
        self._awaited: dict[int, asyncio.Future[FullReply]] = {}

    async def load(self) -> None:
        if self._listening is None:
            link = await _Link.over(self._socket)
            self._link = link if await anext(link.messages(), None) == _READY else None
            self._listening = asyncio.create_task(self._listen(link))
        if self._link is None:
            await super().load()

    def send(self, orders: Sequence[Order]) -> list[asyncio.Future[FullReply]]:
        if self._link is None:
            return super().send(orders)
        loop, numbered = asyncio.get_running_loop(), {next(self._numbers): it for it in orders}
        if numbered:
            self._link.put(numbered)
        self._awaited |= {number: loop.create_future() for number in numbered}
        return [self._awaited[number] for number in numbered]

    async def close(self) -> None:
        if self._listening:
            self._listening.cancel()
        with suppress(ProcessLookupError, ChildProcessError):
            os.kill(self._pid, signal.SIGKILL)
            await asyncio.to_thread(os.waitpid, self._pid, 0)
        await super().close()

    async def _listen(self, link: "_Link") -> None:
        async for answers in link.messages():
            self._give(answers)
        self._link = None
        lost = Reply(outcome=Outcome.CONNECTION, detail="the process that sent it has ended")
        self._give(dict.fromkeys(self._awaited, FullReply(lost)))
        reason = "the second process has ended, so this one now makes its own requests"
        log("warning", "worker", "run", decision="no_courier", reason=reason)

    def _give(self, answers: dict[int, FullReply]) -> None:
        for number, answer in answers.items():
            if not (awaited := self._awaited.pop(number)).cancelled():
                awaited.set_result(answer)


def _be_courier(config: Config, connection: socket.socket) -> None:
    try:
        # A signal to the whole group must leave it to finish what is in flight, as its worker does.
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        _free_large_bodies_at_once()
        event_loop.run(_carry(Sender(config), connection))
    except Exception as error:
        log("error", "worker", "run", decision="courier_failed", error=error)
    finally:
        os._exit(1)


def _free_large_bodies_at_once() -> None:
    """Or glibc would keep a reply's memory here while the worker holds its own copy."""
    import ctypes

    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_MMAP_THRESHOLD, _MOST_BYTES)


async def _carry(sender: Sender, connection: socket.socket) -> None:
    link, ended = await _Link.over(connection), _Ended()
    await sender.load()
    gc.freeze()
    link.put(_READY)
    async with asyncio.TaskGroup() as tasks:
        tasks.create_task(_hand_back(ended, link))
        async for orders in link.messages():
            for number, answer in zip(orders, sender.send(list(orders.values())), strict=True):
                answer.add_done_callback(partial(_note, ended, number))
        os._exit(0)  # its worker is gone, and nobody could store the replies


def _note(ended: _Ended, number: int, answer: asyncio.Future[FullReply]) -> None:
    ended.put_nowait((number, answer))


async def _hand_back(ended: _Ended, link: "_Link") -> None:
    """Answers that are ready travel together, though large ones are not all copied at once."""
    while True:
        answers, size = dict[int, FullReply](), 0
        while not answers or (size < _MOST_BYTES and not ended.empty()):
            number, answer = await ended.get()
            answers[number] = answer.result()
            size += len(answers[number].blob or b"")
        link.put(answers)
        await link.drain()


class _Link:
    """Pickled messages over a socket."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer = reader, writer

    @classmethod
    async def over(cls, connection: socket.socket) -> "_Link":
        return cls(*await asyncio.open_connection(sock=connection))

    def put(self, message: object) -> None:
        data = pickle.dumps(message)
        if not self._writer.is_closing():
            self._writer.writelines((len(data).to_bytes(8), data))

    async def drain(self) -> None:
        with suppress(ConnectionError):
            await self._writer.drain()

    async def messages(self) -> AsyncIterator[Any]:
        with suppress(asyncio.IncompleteReadError, ConnectionError):
            while True:
                size = int.from_bytes(await self._reader.readexactly(8))
                yield pickle.loads(await self._reader.readexactly(size))
