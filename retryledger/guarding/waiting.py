"""Waiting, written once for threads and for tasks.

A guard's procedures are generators that yield what they have to wait for.
"""

import asyncio
import concurrent.futures
import time
from collections.abc import Generator
from contextlib import closing
from typing import Any, NamedTuple

from retryledger.adapters.clients import tasks


class WaitFor(NamedTuple):
    seconds: float
    unless: concurrent.futures.Future[Any] | None = None
    """The wait ends early once this is done."""
    is_optional: bool = False
    is_for_a_task: bool = False
    """A thread that waits has only been lent for one try."""


# A task's time limit covers the guard's waits too, so it spends little on those it can do without.
_OPTIONAL_IN_A_TASK = 0.2

Waits = Generator[WaitFor, None, None]


def run(waits: Waits | None) -> None:
    if waits is None:
        return
    with closing(waits):
        for wait in waits:
            _block(wait)


async def run_async(waits: Waits | None) -> None:
    if waits is None:
        return
    with closing(waits):
        for wait in waits:
            if wait.is_optional:
                wait = wait._replace(seconds=min(wait.seconds, _OPTIONAL_IN_A_TASK))
            if tasks.current() is None:
                import anyio.to_thread  # httpx runs on trio too, and brings anyio with it

                await anyio.to_thread.run_sync(_block, wait, abandon_on_cancel=True)
            elif wait.unless is None:
                await asyncio.sleep(wait.seconds)
            else:
                done = asyncio.wrap_future(wait.unless)
                try:
                    await asyncio.wait([done], timeout=wait.seconds)
                finally:
                    done.cancel()


def _block(wait: WaitFor) -> None:
    if wait.is_for_a_task:
        tasks.sleep_unless_needed(wait.seconds)
    elif wait.unless is None:
        time.sleep(wait.seconds)
    else:
        concurrent.futures.wait([wait.unless], wait.seconds)
