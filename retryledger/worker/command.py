"""The worker of the `work` command, which owns its process and so may start a second.

Python runs one thread at a time, and HTTP is half of a busy worker's load. So once one core is not
enough, the requests go to a courier.
"""

import asyncio
import os
import socket
import sys
import time
from contextlib import suppress
from itertools import count

from retryledger.adapters.config.settings import Config
from retryledger.adapters.http.orders import Answer, Order
from retryledger.adapters.http.sender import Sender
from retryledger.adapters.logger import log
from retryledger.domain.outcomes import Outcome, Reply
from retryledger.services.context import Context
from retryledger.worker import courier
from retryledger.worker.runner import Worker

# A courier is started once the worker has used this share of a core for this many seconds.
BUSY_SHARE, BUSY_FOR = 0.6, 0.1


class CommandWorker(Worker):
    def _sender(self, context: Context) -> Sender:
        if sys.platform != "win32" and _has_second_core():
            return _SenderWithCourier(context.config)
        return super()._sender(context)

    def _batch_size(self) -> int:
        sender, size = self._setup.sender, super()._batch_size()
        if isinstance(sender, _SenderWithCourier) and sender.has_courier:
            # Half of what one host may have, so that one batch is sent while the other is stored.
            return min(size, max(1, self._concurrency * 15 // 32))
        return size


class _SenderWithCourier(Sender):
    """A request that runs the user's code, or joins a trace, is always made in this process."""

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self._own_kinds = {name for name in config.kinds if _runs_code(config, name)}
        plain = {name: kind for name, kind in config.kinds.items() if name not in self._own_kinds}
        self._config = config.model_copy(update={"kinds": plain})
        self._since: tuple[float, float] | None = None
        self._task: asyncio.Task[None] | None = None
        self._link: courier.Link | None = None
        self._numbers = count()
        self._awaited: dict[int, asyncio.Future[Answer]] = {}

    @property
    def has_courier(self) -> bool:
        return self._link is not None

    async def send(self, order: Order) -> Answer:
        if order.kind in self._own_kinds or (order.job and order.job.trace):
            return await super().send(order)
        if self._link is None:
            if self._task is None and self._is_busy():
                self._task = asyncio.create_task(self._employ())
            return await super().send(order)
        number = next(self._numbers)
        self._awaited[number] = asyncio.get_running_loop().create_future()
        self._link.put((number, order))
        return await self._awaited[number]

    async def close(self) -> None:
        if self._task:
            self._task.cancel()
            await asyncio.wait([self._task])
        await super().close()

    def _is_busy(self) -> bool:
        now, used = time.monotonic(), time.process_time()
        began, used_before = self._since = self._since or (now, used)
        if now < began + BUSY_FOR:
            return False
        self._since = None
        return used - used_before >= BUSY_SHARE * (now - began)

    async def _employ(self) -> None:
        try:
            await self._run_courier()
            cause = "it has ended"
        except OSError as error:
            cause = f"it cannot be started: {error.strerror}"
        self._link = None
        while self._awaited:
            lost = Reply(outcome=Outcome.CONNECTION, detail="the process that sent it has ended")
            self._give(next(iter(self._awaited)), Answer(lost))
        reason = f"going on without a second process, since {cause}"
        log("warning", "worker", "run", decision="no_courier", reason=reason)

    async def _run_courier(self) -> None:
        ours, theirs = socket.socketpair()
        with ours:
            with theirs:
                process = await asyncio.create_subprocess_exec(
                    *(sys.executable, "-P", "-m", courier.__name__),
                    stdin=theirs.fileno(),
                    env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
                )
            link = courier.Link(*await asyncio.open_connection(sock=ours))
            try:
                link.put(self._config)
                async for message in link.messages():
                    if message is None:  # it is ready
                        self._link = link
                        reason = f"it is busy, so process {process.pid} now makes its requests"
                        log("info", "worker", "run", decision="courier", reason=reason)
                    else:
                        self._give(*message)
            finally:
                link.close()
                with suppress(ProcessLookupError):
                    process.kill()
                await process.wait()

    def _give(self, number: int, answer: Answer) -> None:
        if not (awaited := self._awaited.pop(number)).cancelled():
            awaited.set_result(answer)


def _has_second_core() -> bool:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return (cores or 1) > 1


def _runs_code(config: Config, name: str) -> bool:
    kind = config.kinds[name]
    named = (kind.auth, kind.sign, kind.parse, kind.classify, kind.classify_poll)
    return any(callable(hook) or (isinstance(hook, str) and ":" in hook) for hook in named)
