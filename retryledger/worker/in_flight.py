"""The requests and handlers that a worker has under way, and those that have come back."""

import asyncio
import math
import time
from collections import Counter
from collections.abc import Coroutine
from contextlib import suppress
from typing import Any

from retryledger.adapters.http.orders import Order
from retryledger.adapters.logger import log
from retryledger.domain.outcomes import Outcome, Reply
from retryledger.domain.policy import grown
from retryledger.domain.time import after, spoken, to_micros
from retryledger.services.limiter import Subject
from retryledger.worker.batch import Batch, InHand, Sent
from retryledger.worker.handler_runner import Handled, Started, handle
from retryledger.worker.scheduler import Capacity, Usage
from retryledger.worker.setup import Setup

_HANDLERS_AT_ONCE = 8
_TURNS_REMEMBERED = 1000

# In seconds.
_ANSWER_REMEMBERED = 2.0
_FIRST_PAUSE = 0.1
_LONGEST_PAUSE = 30.0


class Flight:
    def __init__(self, setup: Setup, concurrency: int, wake: asyncio.Event) -> None:
        self.sent: list[Sent] = []
        self.handled: list[Handled] = []
        self.pace = Pace(concurrency)
        self.out = 0
        """Requests that have no reply yet."""
        self._setup = setup
        self._wake = wake
        self._tasks: dict[asyncio.Task[None], str] = {}
        """Each with the id of its job or handler run."""
        self._fault: BaseException | None = None
        self._hosts, self._tags = _Turns(), _Turns()
        self._handlers = 0
        self._gathered, self._enough = asyncio.Event(), 0

    def has_results(self) -> bool:
        return bool(self.sent or self.handled)

    def is_empty(self) -> bool:
        return not (self.out or self._handlers or self.has_results())

    async def gather(self, replies: int, seconds: float) -> None:
        """Wait until it holds this many replies or no request is out, but no longer than this."""
        if self.out and len(self.sent) < replies:
            self._enough = replies
            self._gathered.clear()
            await asyncio.sleep(0)  # requests that were only just launched leave first
            with suppress(TimeoutError):
                async with asyncio.timeout(seconds):
                    await self._gathered.wait()

    def check(self) -> None:
        """Sending and handling contain their own errors, so one that escapes is a bug to show."""
        if self._fault:
            raise self._fault

    def in_hand(self) -> InHand:
        results = [one.order.job_id for one in self.sent] + [one.run.id for one in self.handled]
        return InHand(list(self.sent), list(self.handled), {*results, *self._tasks.values()})

    def stored(self, in_hand: InHand, batch: Batch) -> None:
        """From the store's thread, so that it holds even if the worker is being cancelled."""
        self.sent[: len(in_hand.sent)] = batch.kept_sent
        self.handled[: len(in_hand.handled)] = batch.kept_handled

    def capacity(self, batch_size: int, cutoff: int | None) -> Capacity:
        free = max(0, self.pace.limit - self.out)
        return Capacity(
            free=free,
            most=min(free, batch_size),
            hosts=self._hosts.usage(),
            tags=self._tags.usage(),
            handlers=_HANDLERS_AT_ONCE - self._handlers,
            cutoff=cutoff,
            paused_until=self.pace.paused_until,
        )

    def launch(self, batch: Batch) -> None:
        for order, subject, host in batch.orders:
            tag = (order.job and order.job.tag) or ""
            self._hosts.started(host)
            self._tags.started(tag)
            self._start(order.job_id, self._send(order, subject, host, tag))
        self.out += len(batch.orders)
        for started in batch.started:
            self._handlers += 1
            self._start(started.run.id, self._handle(started))

    async def abandon(self) -> None:
        """Drop what is still out. Its claims will expire, and count as failures."""
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def _start(self, id: str, work: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(work)
        self._tasks[task] = id
        task.add_done_callback(self._tasks.pop)

    async def _send(self, order: Order, subject: Subject, host: str, tag: str) -> None:
        try:
            answer = await self._setup.sender.send(order)
            self.sent.append(Sent(order, subject, answer))
            self.pace.answered(order, answer.reply, self.out)
            answered = answer.reply.outcome != Outcome.TIMEOUT
            self._hosts.ended(host, answered)
            self._tags.ended(tag, answered)
        except Exception as error:
            self._fault = error
        finally:
            self.out -= 1
            if not self.out or len(self.sent) >= self._enough:
                self._gathered.set()
            self._wake.set()

    async def _handle(self, started: Started) -> None:
        origin = started.run.origin
        handler = self._setup.handlers.get(origin.kind, {}).get(origin.handler)
        try:
            handled = await handle(
                started, handler, self._setup.sender.prepared(origin.kind).secrets
            )
            self.handled.append(handled)
        except Exception as error:
            self._fault = error
        finally:
            self._handlers -= 1
            self._wake.set()


class _Turns:
    """Keeps the `Usage` of hosts, or of tags."""

    def __init__(self) -> None:
        self._busy: Counter[str] = Counter()
        self._served: dict[str, int] = {}
        self._answered_at: dict[str, float] = {}
        self._count = 0

    def started(self, name: str) -> None:
        self._busy[name] += 1
        self._count += 1
        self._served.pop(name, None)
        self._served[name] = self._count
        if len(self._served) > _TURNS_REMEMBERED:
            del self._served[next(iter(self._served))]

    def ended(self, name: str, answered: bool) -> None:
        self._busy[name] -= 1
        self._answered_at[name] = time.monotonic() if answered else -math.inf

    def usage(self) -> Usage:
        since = time.monotonic() - _ANSWER_REMEMBERED
        self._busy = +self._busy
        self._answered_at = {name: at for name, at in self._answered_at.items() if at > since}
        # `_served` changes only between batches, so the store's thread may read it.
        return Usage(dict(self._busy), self._served, set(self._answered_at))


class Pace:
    """Easing off when this machine cannot send: it is out of descriptors, ports or memory.

    A fault halves the requests in flight and pauses sending. Replies win the slots back.
    """

    def __init__(self, concurrency: int) -> None:
        self.paused_until = 0
        """By the store's clock, in microseconds."""
        self.faults = 0
        """How many times in a row it has eased off with no request getting out in between."""
        self.cause = ""
        self._most = concurrency
        self._limit = float(concurrency)
        self._eased_at = 0.0
        self._pause = 0.0

    @property
    def limit(self) -> int:
        return int(self._limit)

    def answered(self, order: Order, reply: Reply, in_flight: int) -> None:
        if reply.unsent != "local":
            self.faults = 0
            if self._limit < self._most:
                # Slowly, or the same shortage would be met again within a few batches.
                self._limit = min(self._most, self._limit + 1 / self._limit)
        elif order.started > self._eased_at:  # earlier requests met the same shortage
            self._eased_at, self.cause = time.monotonic(), reply.detail
            self._pause = grown(_FIRST_PAUSE, 2, self.faults, _LONGEST_PAUSE)
            self._limit = max(1, min(self._limit, in_flight) / 2)
            self.faults += 1
            self.paused_until = to_micros(
                after(order.claimed_at, (reply.duration or 0) + self._pause)
            )
            reason = (
                f"this machine could not send a request ({reply.detail}); pausing for "
                f"{spoken(self._pause)}, then up to {self.limit} at once"
            )
            log("warning", "worker", "run", decision="eased_off", reason=reason)

    def saw_time(self, now: int) -> None:
        """A clock that was put back must not lengthen the pause."""
        self.paused_until = min(self.paused_until, now + round(self._pause * 1e6))
