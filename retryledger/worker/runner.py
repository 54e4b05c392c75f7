"""The worker that a program runs for itself: starting it, stopping it, and asking how it is."""

import asyncio
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, Self

from retryledger.adapters.config.hooks import described
from retryledger.adapters.logger import log
from retryledger.domain.errors import InvalidInput
from retryledger.domain.text import plural
from retryledger.domain.time import spoken
from retryledger.services.context import AnyLedger
from retryledger.worker.setup import opened
from retryledger.worker.shift import Shift
from retryledger.worker.work_report import WorkReport as WorkReport

STALLED_AFTER = 15.0
"""For how many seconds one call to the store may last before the worker counts as unhealthy."""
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


class Worker:
    """Sends due jobs. Any number of workers, in any processes, may share a ledger.

    `await worker.run()` runs it; `async with worker:` runs it in the background of the block and
    stops it gracefully at the end.

    concurrency: the most requests in flight. A host or a tag gets more than a third of them only
        while it answers, and more than half only if no other has had work lately.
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
        self._ledger = ledger
        self._concurrency = concurrency
        self._exclusive = exclusive
        self._on_error = on_error
        self._shift: Shift | None = None
        self._stop_asked = False
        self._ending = WorkerHealth("stopped", "it has not been started")

    async def run(self, *, drain: bool = False, once: bool = False) -> WorkReport:
        """Work until `stop`; or until nothing is left to wait for; or on what is due now."""
        if drain and once:
            raise InvalidInput("choose `drain` or `once`, not both")
        return await self._run(await self._start(drain=drain, once=once))

    async def __aenter__(self) -> Self:
        running = self._run(await self._start(drain=False, once=False))
        self._background = asyncio.create_task(running, name="retryledger-worker")
        return self

    async def __aexit__(self, *_: object) -> None:
        if shift := self._shift:
            shift.stop()
        if not (shift and shift.is_inherited()):
            await self._background

    def stop(self) -> None:
        """Claim nothing more, store what is in flight, then let `run` return. From any thread."""
        self._stop_asked = True
        if shift := self._shift:
            shift.stop()

    def health(self) -> WorkerHealth:
        """Whether it is able to send. This reads only memory, so any thread may ask often."""
        if (shift := self._shift) is None:
            return self._ending
        if shift.is_inherited():
            return WorkerHealth("stopped", "it runs in the process that this one was forked from")
        if (waited := shift.contact.waited()) >= STALLED_AFTER:
            reason = f"the store has been locked, full or out of reach for {spoken(waited)}"
            return WorkerHealth("stalled", reason)
        if (pace := shift.flight.pace).faults >= _MOST_LOCAL_FAULTS:
            return WorkerHealth("stalled", f"this machine cannot send requests: {pace.cause}")
        if shift.lease and not shift.lease.held:
            return WorkerHealth("standing_by", "it is waiting for the runner lease")
        return WorkerHealth("running", f"{plural(shift.flight.out, 'request')} in flight")

    async def _start(self, *, drain: bool, once: bool) -> Shift:
        store, setup = await opened(self._ledger)
        shift = Shift(
            store, setup, self._concurrency, drain=drain, once=once, exclusive=self._exclusive
        )
        await shift.prepare()
        if self._shift and self._shift.is_inherited():
            raise InvalidInput(
                "this worker runs in the parent process; make a new one after a fork"
            )
        if self._shift:
            raise InvalidInput("this worker is already running")
        self._shift = shift
        if self._stop_asked:
            shift.stop()
        return shift

    async def _run(self, shift: Shift) -> WorkReport:
        try:
            report = await shift.run()
        except BaseException as error:
            if not shift.is_inherited():
                await self._end_by(error)
            raise
        self._end(WorkerHealth("stopped", "it has finished"))
        return report

    def _end(self, ending: WorkerHealth) -> None:
        self._ending, self._shift, self._stop_asked = ending, None, False

    async def _end_by(self, error: BaseException) -> None:
        if not isinstance(error, Exception):
            return self._end(WorkerHealth("stopped", "it was cancelled"))
        self._end(WorkerHealth("dead", described(error), error))
        try:
            if self._on_error and inspect.isawaitable(result := self._on_error(error)):
                await result
        except Exception as failure:
            reason = described(failure)
            log("error", "worker", "on_error", decision="failed", reason=reason, error=failure)
