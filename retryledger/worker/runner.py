"""The worker's loop."""

import asyncio
import inspect
import math
import os
import time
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
from retryledger.domain.text import plural
from retryledger.domain.time import spoken, to_micros
from retryledger.services import host_limits, inbox
from retryledger.services.context import AnyLedger, context_of
from retryledger.services.host_limits import HostLimiter
from retryledger.worker.batch import Batch, write_batch
from retryledger.worker.health import WorkerHealth
from retryledger.worker.in_flight import MOST_PER_BATCH, Flight
from retryledger.worker.lease import Lease
from retryledger.worker.scheduler import Capacity, Plan, Planner
from retryledger.worker.setup import set_up, start_schedules
from retryledger.worker.work_report import WorkReport as WorkReport
from retryledger.worker.work_report import left_over, log_batch, log_neglected, tally

T = TypeVar("T")

# All in seconds.
STOP_GRACE = 10.0
"""How long a stopping worker goes on trying to store its results in a store that fails."""
STALLED_AFTER = 15.0
"""How long one call to the store may take before the worker counts as unhealthy."""
_FORGET_EVERY = 600.0
# After a batch, replies are usually moments away, and storing them plans the next one for free.
_WAIT_PER_REQUEST = 0.003
_GATHER = 0.001

_MOST_GATHERS = 10
_MOST_LOCAL_FAULTS = 5


class Look(NamedTuple):
    """What a worker finds when it reads the store without writing."""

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
    on_error: called, or awaited, with the exception as soon as one ends the worker. `run` and the
        end of the block still raise it.
    """

    def __init__(
        self,
        ledger: AnyLedger,
        *,
        concurrency: int = 64,
        exclusive: bool = False,
        on_error: Callable[[Exception], object] | None = None,
    ) -> None:
        if concurrency < 1:
            raise InvalidInput("the concurrency must be at least 1")
        if not (on_error is None or callable(on_error)):
            raise InvalidInput("on_error must be a function of the exception")
        self._given = ledger
        self._concurrency = concurrency
        self._lease = Lease() if exclusive else None
        self._on_error = on_error
        self._stopping = self._aborted = self._drain = False
        self._pid: int | None = None
        """The process in which it is running, if it is."""
        self._ending = WorkerHealth("stopped", "it has not been started")
        self._stop_asked_at = 0.0
        self._in_store_since: float | None = None
        self._cutoff: int | None = None
        self._wake: Callable[[], None] = lambda: None

    def stop(self) -> None:
        """Claim nothing more, store what is in flight, then let `run` return. From any thread."""
        if not self._stopping:
            self._stop_asked_at, self._stopping = time.monotonic(), True
        self._wake()

    def health(self) -> WorkerHealth:
        """Whether it is able to send. This reads only memory, so any thread may ask often."""
        if self._pid is None:
            return self._ending
        if self._is_inherited():
            return WorkerHealth("stopped", "it runs in the process that this one was forked from")
        since, pace = self._in_store_since, self._flight.pace
        if since is not None and (waited := time.monotonic() - since) >= STALLED_AFTER:
            reason = f"the store has been locked, full or out of reach for {spoken(waited)}"
            return WorkerHealth("stalled", reason)
        if pace.faults >= _MOST_LOCAL_FAULTS:
            return WorkerHealth("stalled", f"this machine cannot send requests: {pace.cause}")
        if self._lease and not self._lease.held:
            return WorkerHealth("standing_by", "it is waiting for the runner lease")
        return WorkerHealth("running", f"{plural(self._flight.out, 'request')} in flight")

    async def __aenter__(self) -> Self:
        await self._prepare()
        self._background = asyncio.create_task(self._run(), name="retryledger-worker")
        return self

    async def __aexit__(self, *_: object) -> None:
        if not self._is_inherited():
            self.stop()
            await self._background

    async def run(self, *, drain: bool = False, once: bool = False) -> WorkReport:
        """Work until `stop`; or until nothing is left to wait for; or on what is due now."""
        if drain and once:
            raise InvalidInput("choose `drain` or `once`, not both")
        await self._prepare(drain=drain, once=once)
        return await self._run()

    def _is_inherited(self) -> bool:
        """After a fork, its claims, sockets and lease are still the parent's."""
        return self._pid not in (None, os.getpid())

    async def _prepare(self, *, drain: bool = False, once: bool = False) -> None:
        if self._is_inherited():
            raise InvalidInput(
                "this worker runs in the parent process; make a new one after a fork"
            )
        if self._pid:
            raise InvalidInput("this worker is already running")
        context = await asyncio.to_thread(context_of, self._given)
        self._store, self._drain, self._cutoff = context.store, drain, None
        self._setup = await asyncio.to_thread(set_up, context.config, context.client)
        if once:
            await asyncio.to_thread(inbox.catch_up, self._store, context.config)
            self._cutoff = await asyncio.to_thread(self._store.read, lambda t: to_micros(t.now))
        self._inbox_has_rows, self._forget_at = False, 0.0
        await self._before_first_batch()
        self._woken, self._planner, self._report = asyncio.Event(), Planner(), WorkReport()
        self._flight = Flight(self._setup, self._concurrency, self._woken)
        self._neglected: set[str] = set()
        self._pid, self._aborted = os.getpid(), False

    async def _before_first_batch(self) -> None:
        await asyncio.to_thread(start_schedules, self._store, self._setup.config)

    async def _run(self) -> WorkReport:
        self._ending = WorkerHealth("stopped", "it was cancelled")
        try:
            await self._work()
        except Exception as error:
            if self._is_inherited():
                raise
            self._pid, self._ending = None, WorkerHealth("dead", described(error), error)
            await self._report_death(error)
            raise
        finally:
            if not self._is_inherited():
                self._pid, self._stopping = None, False
        self._ending = WorkerHealth("stopped", "it has finished")
        return self._report

    async def _report_death(self, error: Exception) -> None:
        log("error", "worker", "run", decision="stopped", reason=described(error), error=error)
        try:
            if self._on_error and inspect.isawaitable(result := self._on_error(error)):
                await result
        except Exception as failure:
            reason = described(failure)
            log("error", "worker", "on_error", decision="failed", reason=reason, error=failure)

    async def _work(self) -> None:
        loop = asyncio.get_running_loop()

        def wake() -> None:
            if not self._is_inherited():
                with suppress(RuntimeError):  # the loop has closed
                    loop.call_soon_threadsafe(self._woken.set)

        self._wake = wake
        self._thread = ThreadPoolExecutor(1, "retryledger-store")
        self._setup.sender.open()
        self._store.listeners.append(wake)
        stop_listening = self._store.backend.listen(wake)
        self._announce()
        try:
            await self._loop()
        finally:
            if not self._is_inherited():
                self._aborted = True
                stop_listening()
                self._store.listeners.remove(wake)
                await self._wind_up()

    def _announce(self) -> None:
        most = plural(self._concurrency, "request")
        reason = f"up to {most} at once, on {self._store.backend.name}"
        log("info", "worker", "run", decision="started", reason=reason)

    async def _loop(self) -> None:
        flight, lease = self._flight, self._lease
        while not (self._stopping and flight.is_empty()):
            self._woken.clear()
            flight.check()
            storing = flight.has_results()
            try:
                if storing or (lease and lease.is_due()):
                    await self._gather_replies()
                    await self._write()
                elif self._stopping:
                    await self._sleep(1)
                elif lease and not lease.held:
                    if (self._drain or self._cutoff) and flight.is_empty():
                        self._report.lease_held_elsewhere = True
                        return
                    await self._sleep(1)
                elif await self._look_and_act():
                    return
            except StoreUnavailable as error:
                if not self._stopping:
                    raise
                if storing:
                    lost = plural(len(flight.sent) + len(flight.handled) + flight.out, "result")
                    raise StoreUnavailable(
                        f"stopped without storing {lost}, whose claims will expire: {error}"
                    ) from None
                if not flight.is_empty():
                    await self._sleep(1)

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
        self._note(plan)
        if left is not None:
            self._report.left = left
            return True
        if plan.has_work():
            await self._write()
        else:
            await self._wait(plan)
        return False

    def _look(self, transaction: Transaction, capacity: Capacity, idle: bool) -> Look:
        hosts = self._setup.hosts(transaction)
        plan = self._plan(transaction, hosts, capacity)
        if plan.inbox and self._cutoff is None and inbox.waiting(transaction, hosts.config):
            plan.upkeep = True
        if idle and not plan.has_work() and (self._drain or (self._cutoff and not plan.queueing)):
            return Look(plan, left_over(transaction, hosts, plan, only_if_drained=self._drain))
        return Look(plan)

    def _plan(self, transaction: Transaction, hosts: HostLimiter, capacity: Capacity) -> Plan:
        return self._planner.plan(transaction, hosts, capacity)

    def _note(self, plan: Plan) -> None:
        self._flight.pace.saw_time(plan.now)
        self._inbox_has_rows = plan.inbox
        for kind in plan.neglected:
            if kind not in self._neglected:
                self._neglected.add(kind)
                log_neglected(kind, self._setup.config)

    async def _write(self) -> None:
        flight, began = self._flight, time.monotonic()
        sent, handled = list(flight.sent), list(flight.handled)
        capacity, patience = flight.capacity(self._cutoff), self._patience()
        read_inbox = self._inbox_has_rows and self._cutoff is None and not self._stopping
        forget = began >= self._forget_at

        def plan(transaction: Transaction, hosts: HostLimiter) -> Plan | None:
            # Asked under the write lock, which may have been a long time coming.
            leased = self._lease is None or self._lease.hold(transaction)
            if self._stopping or self._aborted or not leased:
                return None
            return self._plan(transaction, hosts, capacity)

        def write(transaction: Transaction) -> Batch:
            batch = write_batch(
                transaction, self._setup, sent, handled, plan, read_inbox=read_inbox
            )
            if forget:
                host_limits.forget_idle(transaction, self._setup.config)
            return batch

        def give_up() -> bool:
            if not (self._stopping and (sent or handled)):
                return self._stopping or self._aborted
            return self._aborted or time.monotonic() > max(began, self._stop_asked_at) + STOP_GRACE

        def commit() -> Batch:
            batch = self._store.write(write, patience, give_up=give_up, quiet=self._wake)
            del flight.sent[: len(sent)], flight.handled[: len(handled)]
            log_batch(batch)
            tally(self._report, batch)
            return batch

        batch = await self._off_loop(commit)
        sent.clear()  # the bodies of the replies may be large
        if forget:
            self._forget_at = began + _FORGET_EVERY
        if batch.plan:
            self._note(batch.plan)
        flight.launch(batch)
        if 0 < len(batch.orders) < MOST_PER_BATCH:
            await self._await_replies(min(_WAIT_PER_REQUEST * len(batch.orders), 0.1))

    async def _await_replies(self, seconds: float) -> None:
        """On PostgreSQL its own commit wakes it, and looking then would make the plan twice."""
        flight, until = self._flight, time.monotonic() + seconds
        while not (flight.has_results() or self._stopping) and time.monotonic() < until:
            self._woken.clear()
            await self._sleep(until - time.monotonic())
            if not flight.is_full():
                return

    async def _gather_replies(self) -> None:
        """While replies keep arriving, wait briefly so that they share one commit."""
        flight = self._flight
        for _ in range(_MOST_GATHERS):
            if not flight.out or len(flight.sent) >= MOST_PER_BATCH:
                return
            out = flight.out
            await asyncio.sleep(0)  # requests that were only just launched leave first
            await asyncio.sleep(_GATHER)
            if flight.out == out:
                return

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
        self._in_store_since = time.monotonic()
        try:
            return await asyncio.get_running_loop().run_in_executor(self._thread, work)
        finally:
            self._in_store_since = None

    async def _wind_up(self) -> None:
        try:
            await self._flight.abandon()
            await self._off_loop(lambda: None)  # a cancelled batch may still be committing
            with suppress(StoreError):
                if self._flight.has_results():
                    await self._write()
                if lease := self._lease:
                    await self._off_loop(lambda: self._store.write(lease.release, patience=2))
                    self._lease = Lease()
        finally:
            self._thread.shutdown(wait=False)
            await self._setup.sender.close()
