"""An event loop for callers that have none."""

import asyncio
import os
import sys
import threading
from collections.abc import Coroutine
from functools import cache
from typing import Any, TypeVar

from retryledger.domain.errors import InvalidInput

T = TypeVar("T")

_STARTING = threading.Lock()


def run(work: Coroutine[Any, Any, T], *, lasting: bool = False) -> T:
    """`lasting` uses one loop for every call: a user's client keeps connections between them."""
    if _in_a_loop():
        work.close()
        raise InvalidInput("this call would block the running event loop; use AsyncLedger")
    if not lasting:
        with asyncio.Runner(loop_factory=_new_loop) as runner:
            return runner.run(work)
    with _STARTING:
        loop = _lasting_loop(os.getpid())
    future = asyncio.run_coroutine_threadsafe(work, loop)
    try:
        return future.result()
    finally:
        future.cancel()  # on Ctrl-C


def _in_a_loop() -> bool:
    try:
        return asyncio.get_running_loop().is_running()
    except RuntimeError:
        return False


def _new_loop() -> asyncio.AbstractEventLoop:
    if sys.platform == "win32":
        return asyncio.new_event_loop()
    import uvloop

    return uvloop.new_event_loop()


@cache  # by process, since a fork leaves the thread behind
def _lasting_loop(pid: int) -> asyncio.AbstractEventLoop:
    loop = _new_loop()
    threading.Thread(target=loop.run_forever, name="retryledger-loop", daemon=True).start()
    return loop
