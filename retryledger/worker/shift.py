"""A shift: one worker from its start to its stop.

A busy worker only writes: each commit stores the replies that have come back and claims the next
jobs. An idle one only reads, until it sees something to do. All calls to the store are made on one
thread, one at a time, while the requests go on in the event loop.
"""

import asyncio
import math
import os
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import TypeVar

from retryledger.adapters.config.hooks import described
from retryledger.adapters.logger import log
from retryledger.adapters.store import limits
from retryledger.adapters.store.store import PATIENCE, Store
from retryledger.adapters.store.unit_of_work import Transaction
from retryledger.domain.errors import StoreError, StoreUnavailable
from retryledger.domain.policy import grown
from retryledger.domain.text import plural
from retryledger.domain.time import to_micros
from retryledger.services.enqueueing import inbox
from retryledger.services.limiter import Limiter
from retryledger.worker.batch import Batch, InHand, Writer
from retryledger.worker.in_flight import Flight
from retryledger.worker.peers import Contact, Lease
from retryledger.worker.scheduler import Capacity, Plan, Planner
from retryledger.worker.setup import Setup, start_schedules
from retryledger.worker.work_report import Left, WorkReport, left_over, log_batch, tally

T = TypeVar("T")

# All in seconds.
STOP_GRACE = 10.0
"""How long a stopping worker goes on trying to store its results in a store that fails."""
_TIDY_EVERY = 600.0
_FIRST_STEP_BACK, _LONGEST_STEP_BACK = 0.005, 0.25
_WAIT_PER_REQUEST, _LONGEST_WAIT_FOR_REPLY = 0.003, 0.1
_SHORTEST_GAP, _LONGEST_GATHER = 0.004, 0.04
_SLOW_COMMIT = 0.04

_SMALLEST_BATCH, _LARGEST_BATCH = 30, 100  # claimed slots stand idle until their batch commits


class Shift:
    """`prepare` it, and then `run` it once."""

    def __init__(
        self,
        store: Store,
        setup: Setup,
        concurrency: int,
        *,
        drain: bool = False,
        once: bool = False,
        exclusive: bool = False,
    ) -> None:
        self._store, self._setup = store, setup
        self._concurrency, self._drain, self._once = concurrency, drain, once
        self._pid, self._events = os.getpid(), asyncio.get_running_loop()
        self._thread = ThreadPoolExecutor(1, "retryledger-store")
        self._woken = asyncio.Event()
        self._listener = self._wake  # one object, by which the store knows whom not to wake
        self.flight = Flight(setup, concurrency, self._woken.set)
        self.contact = Contact()
        self.lease = Lease() if exclusive else None
        self._planner = Planner()
        self._report = WorkReport()
        self._cutoff: int | None = None
        """With `once`, the time at which it started."""
        self._stopping = self._aborted = self._has_more = self._inbox_has_rows = False
        self._last_commit = math.inf
        """How many seconds it took."""
        self._stop_asked_at = self._tidy_at = self._thwarted_since = 0.0
        self._thwarted = 0

    async def prepare(self) -> None:
        store, config = self._store, self._setup.config
        if self._once:
            await asyncio.to_thread(inbox.catch_up, store, config)
            self._cutoff = await asyncio.to_thread(store.read, lambda t: to_micros(t.now))
        elif not self._drain:  # those two may well find nothing to send
            await self._setup.sender.load()
        await asyncio.to_thread(start_schedules, store, config)

    async def run(self) -> WorkReport:
        self._announce()
        try:
            await self._work()
        except Exception as error:
            if not self.is_inherited():
                reason = described(error)
                log("error", "worker", "run", decision="stopped", reason=reason, error=error)
            raise
        return self._report

    def stop(self) -> None:
        """Claim nothing more, and end once all that is in flight is stored. From any thread."""
        if not self._stopping:
            self._stop_asked_at, self._stopping = time.monotonic(), True
        self._wake()

    def is_inherited(self) -> bool:
        """After a fork, its claims, sockets and lease are still the parent's."""
        return self._pid != os.getpid()

    def _wake(self) -> None:
        if not self.is_inherited():
            with suppress(RuntimeError):  # the event loop has closed
                self._events.call_soon_threadsafe(self._woken.set)

    def _announce(self) -> None:
        most = plural(self._concurrency, "request")
        reason = f"up to {most} at once, on {self._store.backend.name}"
        log("info", "worker", "run", decision="started", reason=reason)

    async def _work(self) -> None:
        self._store.listeners.append(self._listener)
        stop_listening = self._store.backend.listen(self._listener)
        try:
            while not (self._stopping and self.flight.is_empty()):
                await self._step_or_give_up()
        finally:
            if not self.is_inherited():
                self._aborted = True
                stop_listening()
                self._store.listeners.remove(self._listener)
                await self._wind_up()

    async def _step_or_give_up(self) -> None:
        try:
            await self._step()
        except StoreUnavailable as error:
            if not self._stopping:
                raise
            if self.flight.in_hand.has_results():
                lost = plural(len(self.flight.own()), "result")
                raise StoreUnavailable(
                    f"stopped without storing {lost}, whose claims will expire: {error}"
                ) from None
            if not self.flight.is_empty():
                await self._sleep(1)

    async def _step(self) -> None:
        flight, lease = self.flight, self.lease
        self._woken.clear()
        flight.check()
        if flight.has_results() or self._has_more or (lease and lease.is_due()):
            await self._gather_replies()
            await self._write()
        elif self._stopping:
            await self._sleep(1)
        elif lease and not lease.held:
            if (self._drain or self._once) and flight.is_empty():
                self._report.lease_held_elsewhere = True
                self.stop()
            await self._sleep(1)
        else:
            await self._look()

    async def _look(self) -> None:
        """Read what there is to do, and then do it, wait for it, or end the run."""
        idle, capacity = self.flight.is_empty(), self._capacity()

        def read(transaction: Transaction) -> tuple[Plan, Left | None]:
            limiter = self._setup.limiter(transaction)
            plan = self._start_plan(transaction, limiter, capacity)()
            if plan.inbox and not self._once and inbox.waiting(transaction, limiter.config):
                plan.upkeep = True
            may_end = idle and not plan.has_work()
            return plan, self._left_if_over(transaction, limiter, plan) if may_end else None

        give_up = partial(self._gives_up, None)
        plan, left = await self._call(
            partial(self._store.read, read, self._patience(), give_up=give_up)
        )
        self._note(plan)
        if left is not None:
            self._report.left = left
            self.stop()
        elif plan.has_work():
            await self._write()
        else:
            await self._wait(plan, idle)

    def _start_plan(
        self, transaction: Transaction, limiter: Limiter, capacity: Capacity
    ) -> Callable[[], Plan]:
        return self._planner.start(transaction, limiter, capacity)

    def _left_if_over(self, transaction: Transaction, limiter: Limiter, plan: Plan) -> Left | None:
        """Asked when nothing is in flight or due. None means that the run goes on."""
        if self._drain or (self._once and not plan.queueing):
            return left_over(transaction, limiter, plan, only_if_drained=self._drain)
        return None

    async def _wait(self, plan: Plan, idle: bool) -> None:
        until_next = math.inf if plan.next_at is None else (plan.next_at - plan.now) / 1e6
        await self._sleep(min(self._store.backend.poll_interval, until_next))

    async def _write(self) -> None:
        self._has_more = False
        await self._setup.sender.load()
        flight, began = self.flight, time.monotonic()
        in_hand, capacity = flight.take_results(), self._capacity()
        batch = await self._call(partial(self._commit, in_hand, capacity, self._patience()))
        self._last_commit = time.monotonic() - began
        flight.launch(batch)
        if self._setup.sender.is_apart:  # this thread is then idle while the store's is not
            self._events.call_soon(log_batch, batch)
        if batch.plan:
            self._note(batch.plan)
        if batch.is_thwarted():
            await self._stand_back(began)
        else:
            self._thwarted = 0
        # A few slots that are left over can wait for the next replies.
        self._has_more = 0 < len(batch.orders) == capacity.most <= capacity.free / 2
        if batch.orders and not (self._has_more or self._stopping or flight.has_results()):
            # Replies are usually moments away, and storing them plans the next batch for free.
            self._woken.clear()
            await self._sleep(min(_WAIT_PER_REQUEST * len(batch.orders), _LONGEST_WAIT_FOR_REPLY))

    def _commit(self, in_hand: InHand, capacity: Capacity, patience: float) -> Batch:
        """All on the store's thread, so that it is finished even if the run is cancelled."""
        began = time.monotonic()
        batch = self._store.write(
            partial(self._make_batch, in_hand, capacity, began >= self._tidy_at),
            patience,
            give_up=partial(self._gives_up, began if in_hand.has_results() else None),
            quiet=self._listener,
        )
        in_hand.sent[:], in_hand.handled[:] = batch.kept_sent, batch.kept_handled
        if began >= self._tidy_at:
            self._tidy_at = began + _TIDY_EVERY
        if not self._setup.sender.is_apart:  # a slow log must not hold up the requests
            log_batch(batch)
        tally(self._report, batch)
        return batch

    def _make_batch(
        self, in_hand: InHand, capacity: Capacity, tidy: bool, transaction: Transaction
    ) -> Batch:
        writer = Writer(transaction, self._setup, in_hand)
        # Asked only now, since this transaction may have been a long time coming.
        leased = self.lease is None or self.lease.hold(transaction)
        claiming = leased and not (self._stopping or self._aborted)
        if claiming and self._inbox_has_rows and not self._once:
            inbox.apply(transaction, self._setup.config)
            transaction.flush()
        finish_plan = self._start_plan(transaction, writer.limiter, capacity) if claiming else None
        writer.store_results()
        if finish_plan:
            writer.carry_out(finish_plan(), may_expire=self.contact.may_expire())
        if tidy:
            transaction.at_commit(*limits.forget_idle(transaction.session, transaction.now))
        return writer.finish()

    def _capacity(self) -> Capacity:
        return self.flight.capacity(self._batch_size(), self._cutoff)

    def _batch_size(self) -> int:
        """With half of one host's slots in a batch, a courier sends one while the other is stored.

        That takes twice the commits, so it does not pay where the store is slow or far away.
        """
        half = min(max(self._concurrency * 15 // 32, _SMALLEST_BATCH), _LARGEST_BATCH)
        pays = self._setup.sender.is_apart and self._last_commit < _SLOW_COMMIT
        return half if pays else _LARGEST_BATCH

    def _note(self, plan: Plan) -> None:
        self.flight.pace.saw_time(plan.now)
        self._inbox_has_rows = plan.inbox

    async def _gather_replies(self) -> None:
        """While replies keep arriving, wait so that they share one commit.

        It is worth waiting for the next about as long as a commit of its own would take.
        """
        flight, until = self.flight, time.monotonic() + _LONGEST_GATHER
        enough, gap = (
            self._batch_size(),
            min(max(self._last_commit, _SHORTEST_GAP), _LONGEST_GATHER),
        )
        while (out := flight.out) and flight.arrived < enough and not self._has_more:
            self._woken.clear()
            await self._sleep(gap)
            if flight.out == out or time.monotonic() > until:
                return

    async def _stand_back(self, began: float) -> None:
        """Wait ever longer while another writer has in hand all that there is to do."""
        self._thwarted += 1
        if self._thwarted == 1:
            self._thwarted_since = began
        elif self._is_out_of_grace(self._thwarted_since):
            raise StoreUnavailable("another writer has not let go of their jobs")
        elif not self._aborted:
            self._woken.clear()
            await self._sleep(grown(_FIRST_STEP_BACK, 2, self._thwarted - 2, _LONGEST_STEP_BACK))

    def _patience(self) -> float:
        """Results are held for as long as it takes, since dropping one would mean a resend.

        Only a cron run with nothing to lose gives up, or such runs would pile up in an outage.
        """
        return PATIENCE if self._once and self.flight.is_empty() else math.inf

    def _gives_up(self, storing_since: float | None) -> bool:
        """The store asks this whenever a try has failed or has gone unanswered."""
        self.contact.try_failed()
        if self._aborted or storing_since is None:
            return self._aborted or self._stopping
        return self._is_out_of_grace(storing_since)

    def _is_out_of_grace(self, since: float) -> bool:
        return self._stopping and time.monotonic() > max(since, self._stop_asked_at) + STOP_GRACE

    async def _sleep(self, seconds: float) -> None:
        """It ends early on a result, a change in the store, or `stop`."""
        timer = self._events.call_later(seconds, self._woken.set)
        try:
            await self._woken.wait()
        finally:
            timer.cancel()

    async def _call(self, work: Callable[[], T]) -> T:
        with self.contact.call():
            return await self._events.run_in_executor(self._thread, work)

    async def _wind_up(self) -> None:
        try:
            await self.flight.abandon()
            await self._call(lambda: None)  # a cancelled batch may still be committing
            with suppress(StoreError):
                if self.flight.has_results():
                    await self._write()
                if (lease := self.lease) and lease.held:
                    await self._call(lambda: self._store.write(lease.release, timeout=2))
        finally:
            self._thread.shutdown(wait=False)
            await self._setup.sender.close()
