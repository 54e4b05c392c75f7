"""The worker's loop."""

import asyncio
import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import NamedTuple, Self, TypeVar

from retryledger.adapters.config.hooks import described
from retryledger.adapters.logger import log
from retryledger.adapters.store.store import PATIENCE
from retryledger.adapters.store.unit_of_work import Transaction
from retryledger.domain.errors import InvalidInput, StoreError, StoreUnavailable
from retryledger.domain.time import to_micros
from retryledger.services.context import AnyLedger, context_of
from retryledger.worker import scheduler
from retryledger.worker.batch import Turn, take_turn
from retryledger.worker.host_limits import Gates
from retryledger.worker.in_flight import MOST_PER_TURN, Flight
from retryledger.worker.lease import Lease
from retryledger.worker.scheduler import Capacity, Plan
from retryledger.worker.setup import set_desk, start_schedules
from retryledger.worker.work_report import WorkReport as WorkReport
from retryledger.worker.work_report import left_over, log_turn, tally

T = TypeVar("T")

# After a turn, replies are usually moments away, and storing them plans the next turn for free.
_BREATH = 0.003  # seconds for each request


class Look(NamedTuple):
    plan: Plan
    left: dict[str, int] | None = None
    """Set when the run is over."""


class Worker:
    """Sends due jobs. Any number of workers, in any processes, may share a ledger.

    `await worker.run()` runs it; `async with worker:` runs it in the background of the block and
    stops it gracefully at the end.

    concurrency: the most requests in flight. About one slot in 16 is kept for hosts that have
        nothing in flight, so that a hanging host cannot take them all.
    exclusive: work only while holding the ledger's runner lease.
    """

    def __init__(
        self, ledger: AnyLedger, *, concurrency: int = 64, exclusive: bool = False
    ) -> None:
        if concurrency < 1:
            raise InvalidInput("the concurrency must be at least 1")
        self._given = ledger
        self._concurrency = concurrency
        self._lease = Lease() if exclusive else None
        self._stopping = self._aborted = self._running = self._drain = False
        self._cutoff: int | None = None
        self._wake: Callable[[], None] = lambda: None

    def stop(self) -> None:
        """Claim nothing more, store what is in flight, then let `run` return. From any thread."""
        self._stopping = True
        self._wake()

    async def __aenter__(self) -> Self:
        await self._prepare()
        self._background = asyncio.create_task(self._run())
        return self

    async def __aexit__(self, *_: object) -> None:
        self.stop()
        await self._background

    async def run(self, *, drain: bool = False, once: bool = False) -> WorkReport:
        """Work until `stop`; or until nothing is left to wait for; or on what is due now."""
        if drain and once:
            raise InvalidInput("choose `drain` or `once`, not both")
        await self._prepare(drain=drain, once=once)
        return await self._run()

    async def _prepare(self, *, drain: bool = False, once: bool = False) -> None:
        if self._running:
            raise InvalidInput("this worker is already running")
        context = await asyncio.to_thread(context_of, self._given)
        self._store, self._drain, self._cutoff = context.store, drain, None
        self._desk = await asyncio.to_thread(set_desk, context.config, context.client)
        if once:
            self._cutoff = await asyncio.to_thread(self._store.read, lambda t: to_micros(t.now))
        await self._before_first_turn()
        self._running, self._aborted = True, False

    async def _before_first_turn(self) -> None:
        await asyncio.to_thread(start_schedules, self._store, self._desk.config)

    async def _run(self) -> WorkReport:
        loop, self._woken = asyncio.get_running_loop(), asyncio.Event()

        def wake() -> None:
            with suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(self._woken.set)

        self._wake, self._report = wake, WorkReport()
        self._flight = Flight(self._desk, self._concurrency, self._woken)
        self._thread = ThreadPoolExecutor(1, "retryledger-store")
        self._desk.sender.open()
        self._store.listeners.append(wake)
        stop_listening = self._store.backend.listen(wake)
        self._announce()
        try:
            await self._loop()
        except Exception as error:
            log("error", "worker", "run", decision="stopped", reason=described(error))
            raise
        finally:
            self._aborted = True
            stop_listening()
            self._store.listeners.remove(wake)
            await self._wind_up()
        return self._report

    def _announce(self) -> None:
        reason = f"up to {self._concurrency} requests at once, on {self._store.backend.name}"
        log("info", "worker", "run", decision="started", reason=reason)

    async def _loop(self) -> None:
        flight, lease = self._flight, self._lease
        while not (self._stopping and flight.is_empty()):
            self._woken.clear()
            try:
                if flight.sent or flight.handled or (lease and lease.is_due()):
                    await self._turn()
                elif self._stopping:
                    await self._sleep(1)
                elif lease and not lease.held:
                    if (self._drain or self._cutoff) and flight.is_empty():
                        self._report.lease_held_elsewhere = True
                        return
                    await self._sleep(1)
                elif await self._look_and_act():
                    return
            except StoreUnavailable:
                if not self._stopping:
                    raise

    def _patience(self) -> float:
        """Results are held for as long as it takes, since dropping one would mean a resend.

        Only a cron run with nothing to lose gives up, or such runs would pile up in an outage.
        """
        return PATIENCE if self._cutoff and self._flight.is_empty() else math.inf

    async def _look_and_act(self) -> bool:
        idle = self._flight.is_empty()
        look = partial(self._look, capacity=self._flight.capacity(self._cutoff), idle=idle)
        read = partial(
            self._store.read,
            look,
            self._patience(),
            give_up=lambda: self._stopping or self._aborted,
        )
        plan, left = await self._off_loop(read)
        if left is not None:
            self._report.left = left
            return True
        if plan.has_work():
            await self._turn()
        else:
            await self._wait(plan)
        return False

    def _look(self, transaction: Transaction, capacity: Capacity, idle: bool) -> Look:
        gates = self._desk.gates(transaction)
        plan = self._plan(transaction, gates, capacity)
        if idle and not plan.has_work() and (self._drain or (self._cutoff and not plan.queueing)):
            return Look(
                plan, left_over(transaction, gates, plan.foreign, only_if_drained=self._drain)
            )
        return Look(plan)

    def _plan(self, transaction: Transaction, gates: Gates, capacity: Capacity) -> Plan:
        return scheduler.plan(transaction, gates, capacity)

    async def _turn(self) -> None:
        flight = self._flight
        sent, handled = list(flight.sent), list(flight.handled)
        capacity, patience = flight.capacity(self._cutoff), self._patience()

        def plan(transaction: Transaction, gates: Gates) -> Plan | None:
            # Asked under the write lock, which may have been a long time coming.
            leased = self._lease is None or self._lease.hold(transaction)
            if self._stopping or self._aborted or not leased:
                return None
            return self._plan(transaction, gates, capacity)

        def commit() -> Turn:
            turn = self._store.write(
                lambda transaction: take_turn(transaction, self._desk, sent, handled, plan),
                patience,
                give_up=lambda: self._aborted or (self._stopping and not (sent or handled)),
                quiet=self._wake,
            )
            del flight.sent[: len(sent)], flight.handled[: len(handled)]
            log_turn(turn)
            tally(self._report, turn)
            return turn

        turn = await self._off_loop(commit)
        flight.launch(turn)
        if 0 < len(turn.orders) < MOST_PER_TURN:
            await self._sleep(min(_BREATH * len(turn.orders), 0.1))

    async def _wait(self, plan: Plan) -> None:
        wait = self._store.backend.poll_interval
        if plan.next_at is not None:
            wait = min(wait, (plan.next_at - plan.now) / 1e6)
        await self._sleep(wait)

    async def _sleep(self, seconds: float) -> None:
        timer = asyncio.get_running_loop().call_later(seconds, self._woken.set)
        try:
            await self._woken.wait()
        finally:
            timer.cancel()

    async def _off_loop(self, work: Callable[[], T]) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._thread, work)

    async def _wind_up(self) -> None:
        try:
            await self._flight.abandon()
            await self._off_loop(lambda: None)  # a cancelled turn may still be committing
            with suppress(StoreError):
                if self._flight.sent or self._flight.handled:
                    await self._turn()
                if lease := self._lease:
                    await self._off_loop(lambda: self._store.write(lease.release, patience=2))
                    self._lease = Lease()
        finally:
            self._thread.shutdown(wait=False)
            self._running = self._stopping = False
            await self._desk.sender.close()
