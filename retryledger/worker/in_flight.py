"""The requests and handlers that a worker has under way, and those that have come back."""

import asyncio
import time
from collections.abc import Callable
from typing import Any

from retryledger.adapters.http.orders import FullReply, Order
from retryledger.adapters.logger import log
from retryledger.domain.outcomes import Outcome, Reply
from retryledger.domain.policy import grown
from retryledger.domain.time import after, spoken, to_micros
from retryledger.worker.batch import Answered, Batch, InHand, Outbound
from retryledger.worker.handler_runner import Handled, handle
from retryledger.worker.scheduler import Capacity
from retryledger.worker.setup import Setup
from retryledger.worker.turns import Turns

_HANDLERS_AT_ONCE = 8
_FIRST_PAUSE, _LONGEST_PAUSE = 0.1, 30.0  # seconds


class Flight:
    """`wake` is called whenever something comes back."""

    def __init__(self, setup: Setup, concurrency: int, wake: Callable[[], None]) -> None:
        self.pace = Pace(concurrency)
        self._setup = setup
        self._wake = wake
        self._hosts, self._tags = Turns(), Turns()
        self._requests: dict[asyncio.Future[FullReply], Outbound] = {}
        self._handlers: dict[asyncio.Future[Handled], str] = {}
        self._sent: list[Answered] = []
        self._handled: list[Handled] = []
        self.in_hand = InHand([], [], ())
        """The results that were taken to the store. A commit removes those that it has stored."""
        self._fault: BaseException | None = None

    @property
    def out(self) -> int:
        """How many requests have no reply yet."""
        return len(self._requests)

    @property
    def arrived(self) -> int:
        """How many replies have not yet been taken to the store."""
        return len(self._sent)

    def has_results(self) -> bool:
        return bool(self._sent or self._handled or self.in_hand.has_results())

    def is_empty(self) -> bool:
        return not (self._requests or self._handlers or self.has_results())

    def check(self) -> None:
        """Sending and handling contain their own errors, so one that escapes is a bug to show."""
        if self._fault:
            raise self._fault

    def capacity(self, batch_size: int, cutoff: int | None) -> Capacity:
        self._hosts.forget_old()
        self._tags.forget_old()
        free, handlers = max(0, self.pace.limit - self.out), _HANDLERS_AT_ONCE - len(self._handlers)
        most, paused_until = min(free, batch_size), self.pace.paused_until
        return Capacity(free, most, self._hosts, self._tags, handlers, cutoff, paused_until)

    def launch(self, batch: Batch) -> None:
        answers = self._setup.sender.send([outbound.order for outbound in batch.orders])
        for outbound, answer in zip(batch.orders, answers, strict=True):
            self._hosts.started(outbound.host)
            self._tags.started(outbound.job.tag or "")
            self._requests[answer] = outbound
            answer.add_done_callback(self._request_ended)
        for started in batch.started:
            origin = started.run.origin
            handler = self._setup.handlers.get(origin.kind, {}).get(origin.handler)
            secrets = self._setup.sender.prepared(origin.kind).secrets
            task = asyncio.create_task(handle(started, handler, secrets))
            self._handlers[task] = started.run.id
            task.add_done_callback(self._handler_ended)

    def take_results(self) -> InHand:
        for outbound, answer in self._sent:
            answered = answer.reply.outcome != Outcome.TIMEOUT
            self._hosts.ended(outbound.host, answered=answered)
            self._tags.ended(outbound.job.tag or "", answered=answered)
        sent, handled, _ = self.in_hand
        self.in_hand = InHand(sent + self._sent, handled + self._handled, self.own())
        self._sent, self._handled = [], []
        return self.in_hand

    async def abandon(self) -> None:
        """Drop what is still out. Its claims will expire, and count as failures."""
        under_way: list[asyncio.Future[Any]] = [*self._requests, *self._handlers]
        for future in under_way:
            future.cancel()
        await asyncio.gather(*under_way, return_exceptions=True)

    def own(self) -> set[str]:
        return {
            *(outbound.job.id for outbound in self._requests.values()),
            *(outbound.job.id for outbound, _ in self.in_hand.sent + self._sent),
            *(handled.run.id for handled in self.in_hand.handled + self._handled),
            *self._handlers.values(),
        }

    def _request_ended(self, future: asyncio.Future[FullReply]) -> None:
        if self._has_result(future):
            outbound, answer = self._requests[future], future.result()
            self._sent.append(Answered(outbound, answer))
            self.pace.answered(outbound.order, answer.reply, self.out)
        del self._requests[future]

    def _handler_ended(self, future: asyncio.Future[Handled]) -> None:
        if self._has_result(future):
            self._handled.append(future.result())
        del self._handlers[future]

    def _has_result(self, future: asyncio.Future[Any]) -> bool:
        self._wake()
        if future.cancelled():
            return False
        self._fault = self._fault or future.exception()
        return future.exception() is None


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
