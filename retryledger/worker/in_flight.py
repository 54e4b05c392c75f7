"""The requests and handlers that a worker has under way, and those that have come back."""

import asyncio
from collections import Counter
from collections.abc import Coroutine
from typing import Any

from retryledger.adapters.http.sender import Order
from retryledger.worker.batch import Desk, Sent, Turn
from retryledger.worker.handler_runner import Handled, Started, handle
from retryledger.worker.scheduler import Capacity

_HANDLERS_AT_ONCE = 8
_HOSTS_REMEMBERED = 1000
# Claimed slots stand idle until their turn commits, and a large wave comes back as a large wave.
MOST_PER_TURN = 100


class Flight:
    def __init__(self, desk: Desk, concurrency: int, wake: asyncio.Event) -> None:
        self.sent: list[Sent] = []
        self.handled: list[Handled] = []
        self._desk = desk
        self._concurrency = concurrency
        self._wake = wake
        self._tasks: set[asyncio.Task[None]] = set()
        self._busy: Counter[str] = Counter()
        self._served: dict[str, int] = {}
        self._handlers = 0
        self._launched = 0

    def is_empty(self) -> bool:
        return not (self._busy or self._handlers or self.sent or self.handled)

    def capacity(self, cutoff: int | None) -> Capacity:
        free = self._concurrency - self._busy.total()
        reserved = min(max(1, self._concurrency // 16), 8) if self._concurrency > 1 else 0
        later = max(0, free - MOST_PER_TURN)
        return Capacity(
            free=free - later,
            reserved=max(0, reserved - later),
            busy=dict(self._busy),
            served=self._served,  # changed only between turns
            handlers=_HANDLERS_AT_ONCE - self._handlers,
            cutoff=cutoff,
        )

    def launch(self, turn: Turn) -> None:
        for order, host in turn.orders:
            self._busy[host] += 1
            self._launched += 1
            self._served.pop(host, None)
            self._served[host] = self._launched
            self._start(self._send(order, host))
        while len(self._served) > _HOSTS_REMEMBERED:
            del self._served[next(iter(self._served))]
        for started in turn.started:
            self._handlers += 1
            self._start(self._handle(started))

    async def abandon(self) -> None:
        """Drop what is still out. Its claims will expire, and count as failures."""
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def _start(self, work: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def _send(self, order: Order, host: str) -> None:
        try:
            answer = await self._desk.sender.send(order)
            self.sent.append(Sent(order, answer))
        finally:
            self._busy[host] -= 1
            if not self._busy[host]:
                del self._busy[host]
            self._wake.set()

    async def _handle(self, started: Started) -> None:
        origin = started.run.origin
        handler = self._desk.handlers.get(origin.kind, {}).get(origin.handler)
        try:
            handled = await handle(started, handler, self._desk.sender.route(origin.kind).secrets)
            self.handled.append(handled)
        finally:
            self._handlers -= 1
            self._wake.set()
