"""The requests and handlers that a worker has under way, and those that have come back."""

import asyncio
from collections import Counter
from collections.abc import Coroutine
from typing import Any

from retryledger.adapters.http.sender import Order
from retryledger.worker.batch import Batch, Sent
from retryledger.worker.handler_runner import Handled, Started, handle
from retryledger.worker.pace import Pace
from retryledger.worker.scheduler import Capacity
from retryledger.worker.setup import Setup

_HANDLERS_AT_ONCE = 8
_HOSTS_REMEMBERED = 1000
# Claimed slots stand idle until their batch commits, and requests that leave together come back
# together, which makes the next batch as large.
MOST_PER_BATCH = 100


class Flight:
    def __init__(self, setup: Setup, concurrency: int, wake: asyncio.Event) -> None:
        self.sent: list[Sent] = []
        self.handled: list[Handled] = []
        self.pace = Pace(concurrency)
        self.out = 0
        """Requests that have no reply yet."""
        self._setup = setup
        self._wake = wake
        self._tasks: set[asyncio.Task[None]] = set()
        self._fault: BaseException | None = None
        self._busy: Counter[str] = Counter()
        self._served: dict[str, int] = {}
        self._handlers = 0
        self._launched = 0

    def has_results(self) -> bool:
        return bool(self.sent or self.handled)

    def is_empty(self) -> bool:
        return not (self.out or self._handlers or self.has_results())

    def is_full(self) -> bool:
        return self.out >= self.pace.limit - self._reserved()

    def _reserved(self) -> int:
        return min(max(1, self.pace.limit // 16), 8) if self.pace.limit > 1 else 0

    def check(self) -> None:
        """Sending and handling contain their own errors, so one that escapes is a bug to show."""
        if self._fault:
            raise self._fault

    def capacity(self, cutoff: int | None) -> Capacity:
        free = max(0, self.pace.limit - self.out)
        later = max(0, free - MOST_PER_BATCH)
        return Capacity(
            free=free - later,
            reserved=max(0, self._reserved() - later),
            busy=dict(self._busy),
            served=self._served,  # changed only between batches
            handlers=_HANDLERS_AT_ONCE - self._handlers,
            cutoff=cutoff,
            paused_until=self.pace.paused_until,
        )

    def launch(self, batch: Batch) -> None:
        for order, host in batch.orders:
            self._busy[host] += 1
            self._launched += 1
            self._served.pop(host, None)
            self._served[host] = self._launched
            self._start(self._send(order, host))
        self.out += len(batch.orders)
        while len(self._served) > _HOSTS_REMEMBERED:
            del self._served[next(iter(self._served))]
        for started in batch.started:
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
            answer = await self._setup.sender.send(order)
            self.sent.append(Sent(order, host, answer))
            self.pace.answered(order, answer.reply, self.out)
        except Exception as error:
            self._fault = error
        finally:
            self.out -= 1
            self._busy[host] -= 1
            if not self._busy[host]:
                del self._busy[host]
            self._wake.set()

    async def _handle(self, started: Started) -> None:
        origin = started.run.origin
        handler = self._setup.handlers.get(origin.kind, {}).get(origin.handler)
        try:
            handled = await handle(started, handler, self._setup.sender.route(origin.kind).secrets)
            self.handled.append(handled)
        except Exception as error:
            self._fault = error
        finally:
            self._handlers -= 1
            self._wake.set()
