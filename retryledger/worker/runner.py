"""The worker's loop."""

import asyncio
import inspect
import math
import os
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Literal, NamedTuple, Self, TypeVar

from retryledger.adapters.config.hooks import described
from retryledger.adapters.http.sender import Sender
from retryledger.adapters.logger import log
from retryledger.adapters.store import limits
from retryledger.adapters.store.store import PATIENCE
from retryledger.adapters.store.unit_of_work import Transaction
from retryledger.domain.errors import InvalidInput, StoreError, StoreUnavailable
from retryledger.domain.policy import grown
from retryledger.domain.text import plural
from retryledger.domain.time import spoken, to_micros
from retryledger.services.context import AnyLedger, Context, context_of
from retryledger.services.enqueueing import inbox
from retryledger.services.limiter import Limiter
from retryledger.worker.batch import Batch, InHand, Writer
from retryledger.worker.in_flight import Flight
from retryledger.worker.peers import Contact, Lease
from retryledger.worker.scheduler import Capacity, Plan, Planner, Planning
from retryledger.worker.setup import set_up, start_schedules
from retryledger.worker.work_report import WorkReport as WorkReport
from retryledger.worker.work_report import left_over, log_batch, log_neglected, tally

T = TypeVar("T")

# All in seconds.
STOP_GRACE = 10.0
"""How long a stopping worker goes on trying to store its results in a store that fails."""
STALLED_AFTER = 15.0
"""How long one call to the store may take before the worker counts as unhealthy."""
_TIDY_EVERY = 600.0
_FIRST_STEP_BACK, _LONGEST_STEP_BACK = 0.005, 0.25
_WAIT_PER_REQUEST = 0.003
_GATHER = 0.004

_MOST_PER_BATCH = 100  # claimed slots stand idle until their batch commits
_MOST_GATHERS = 10
_MOST_LOCAL_FAULTS = 5


@dataclass(frozen=True)
class WorkerHealth:
    """True when the worker is healthy, so `if not worker.health():` reads as it should."""

    state: Literal["running", "standing_by", "stalled", "stopped", "dead"]
    reason: str
    error: BaseException | None = None
    """What ended a worker that is dead."""

    @property
    def healthy(self) -> bool:
        return self.state in ("running", "standing_by")

    def __bool__(self) -> bool:
        return self.healthy


class Look(NamedTuple):
    """What a worker finds when it reads the store without writing."""

    plan: Plan
    left: dict[str, int] | None = None
    """Set when the run is over."""


class Worker:
    """Sends due jobs. Any number of workers, in any processes, may share a ledger.

    `await worker.run()` runs it; `async with worker:` runs it in the background of the block and
    stops it gracefully at the end.

    concurrency: the most requests in flight. A host or a tag gets more than a third of them only
        while it answers.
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
        self._contact = Contact()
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
        pace = self._flight.pace
        if (waited := self._contact.waited()) >= STALLED_AFTER:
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
        self._setup = await asyncio.to_thread(lambda: set_up(context.config, self._sender(context)))
        if once:
            await asyncio.to_thread(inbox.catch_up, self._store, context.config)
            self._cutoff = await asyncio.to_thread(self._store.read, lambda t: to_micros(t.now))
        self._can_send = self._has_more = False
        if not (drain or once):  # those may well find nothing to send
            await self._load_sender()
        self._inbox_has_rows, self._tidy_at = False, 0.0
        self._fruitless, self._fruitless_since = 0, 0.0
        await self._before_first_batch()
        self._woken, self._planner, self._report = asyncio.Event(), Planner(), WorkReport()
        self._flight = Flight(self._setup, self._concurrency, self._woken)
        self._neglected: set[str] = set()
        self._pid, self._aborted = os.getpid(), False

    def _sender(self, context: Context) -> Sender:
        return Sender(context.config, context.client)

    def _batch_size(self) -> int:
        """Requests that leave together come back together, and the next batch is as large."""
        return _MOST_PER_BATCH

    def _capacity(self) -> Capacity:
        return self._flight.capacity(self._batch_size(), self._cutoff)

    async def _load_sender(self) -> None:
        if not self._can_send:
            await asyncio.to_thread(self._setup.sender.load)
            self._can_send = True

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
                if storing or self._has_more or (lease and lease.is_due()):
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
        look = partial(self._look, capacity=self._capacity(), idle=idle)

        def give_up() -> bool:
            self._contact.try_failed()
            return self._stopping or self._aborted

        read = partial(self._store.read, look, self._patience(), give_up=give_up)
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
        limiter = self._setup.limiter(transaction)
        plan = self._start_plan(transaction, limiter, capacity)()
        if plan.inbox and self._cutoff is None and inbox.waiting(transaction, limiter.config):
            plan.upkeep = True
        if idle and not plan.has_work() and (self._drain or (self._cutoff and not plan.queueing)):
            return Look(plan, left_over(transaction, limiter, plan, only_if_drained=self._drain))
        return Look(plan)

    def _start_plan(
        self, transaction: Transaction, limiter: Limiter, capacity: Capacity
    ) -> Planning:
        return self._planner.start(transaction, limiter, capacity)

    def _note(self, plan: Plan) -> None:
        self._flight.pace.saw_time(plan.now)
        self._inbox_has_rows = plan.inbox
        for kind in plan.neglected:
            if kind not in self._neglected:
                self._neglected.add(kind)
                log_neglected(kind, self._setup.config)

    async def _write(self) -> None:
        self._has_more = False
        await self._load_sender()
        flight, began = self._flight, time.monotonic()
        in_hand, capacity = flight.in_hand(), self._capacity()
        patience, storing = self._patience(), flight.has_results()
        write = partial(
            self._write_batch, in_hand=in_hand, capacity=capacity, tidy=began >= self._tidy_at
        )

        def give_up() -> bool:
            self._contact.try_failed()
            if not (self._stopping and storing):
                return self._stopping or self._aborted
            return self._aborted or self._is_out_of_grace(began)

        def commit() -> Batch:
            batch = self._store.write(write, patience, give_up=give_up, quiet=self._wake)
            flight.stored(in_hand, batch)
            log_batch(batch)
            tally(self._report, batch)
            return batch

        batch = await self._off_loop(commit)
        in_hand.sent.clear()  # the bodies of the replies may be large
        if began >= self._tidy_at:
            self._tidy_at = began + _TIDY_EVERY
        if batch.plan:
            self._note(batch.plan)
        flight.launch(batch)
        if batch.is_thwarted():
            await self._stand_back(began)
        else:
            self._fruitless = 0
        self._has_more = 0 < len(batch.orders) == capacity.most < capacity.free
        if batch.orders and not self._has_more:
            await self._await_replies(min(_WAIT_PER_REQUEST * len(batch.orders), 0.1))

    def _write_batch(
        self, transaction: Transaction, in_hand: InHand, capacity: Capacity, tidy: bool
    ) -> Batch:
        writer = Writer(transaction, self._setup, in_hand)
        # Asked only now, since this transaction may have been a long time coming.
        leased = self._lease is None or self._lease.hold(transaction)
        claiming = leased and not (self._stopping or self._aborted)
        if claiming and self._inbox_has_rows and self._cutoff is None:
            inbox.apply(transaction, self._setup.config)
            transaction.flush()
        finish_plan = self._start_plan(transaction, writer.limiter, capacity) if claiming else None
        writer.store_results()
        if finish_plan:
            writer.carry_out(finish_plan(), may_expire=self._contact.may_expire())
        if tidy:
            transaction.at_commit(*limits.forget_idle(transaction.session, transaction.now))
        return writer.finish()

    def _is_out_of_grace(self, since: float) -> bool:
        return time.monotonic() > max(since, self._stop_asked_at) + STOP_GRACE

    async def _stand_back(self, began: float) -> None:
        """Wait ever longer while another writer has in hand all that there is to do."""
        self._fruitless += 1
        if self._fruitless == 1:
            self._fruitless_since = began
        elif self._stopping and self._is_out_of_grace(self._fruitless_since):
            raise StoreUnavailable("another writer has not let go of their jobs")
        elif not self._aborted:
            self._woken.clear()
            await self._sleep(grown(_FIRST_STEP_BACK, 2, self._fruitless - 2, _LONGEST_STEP_BACK))

    async def _await_replies(self, seconds: float) -> None:
        """Replies are usually moments away, and storing them plans the next batch for free."""
        self._woken.clear()
        if not (self._flight.has_results() or self._stopping):
            await self._sleep(seconds)

    async def _gather_replies(self) -> None:
        """While replies keep arriving, wait briefly so that they share one commit."""
        flight, enough = self._flight, self._batch_size()
        for _ in range(0 if self._has_more else _MOST_GATHERS):
            out = flight.out
            await flight.gather(enough, _GATHER)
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
        with self._contact.call():
            return await asyncio.get_running_loop().run_in_executor(self._thread, work)

    async def _wind_up(self) -> None:
        try:
            await self._flight.abandon()
            await self._off_loop(lambda: None)  # a cancelled batch may still be committing
            with suppress(StoreError):
                if self._flight.has_results():
                    await self._write()
                if (lease := self._lease) and not self._contact.is_troubled():
                    await self._off_loop(lambda: self._store.write(lease.release, patience=2))
                    self._lease = Lease()
        finally:
            self._thread.shutdown(wait=False)
            await self._setup.sender.close()
