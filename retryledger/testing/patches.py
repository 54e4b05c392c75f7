"""Puts a SkippingClock behind a client's sleeps, its clock, and its waits for the stand-in.

Every replacement behaves as the original does in a thread that is not the client's.
"""

import math
import selectors
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any
from unittest.mock import patch

from retryledger.adapters.stand_in import StandIn
from retryledger.testing.skipping_clock import SkippingClock, Stopped

_GLANCE = 0.001  # real seconds between looks at a socket
_FOR_OTHER_SERVERS = 0.05  # real seconds that an event loop gives them before it skips ahead
_FOR_EVER = 1e12  # seconds, for a reply that the stand-in holds back

_Function = Callable[..., Any]


@contextmanager
def patched(clock: SkippingClock, stand_in: StandIn) -> Iterator[None]:
    with ExitStack() as undo:

        def replace(owner: object, name: str, replacement: _Function) -> None:
            original = getattr(owner, name)

            def call(*args: Any, **kwargs: Any) -> Any:
                if running and clock.in_client():
                    return replacement(original, *args, **kwargs)
                return original(*args, **kwargs)

            undo.enter_context(patch.object(owner, name, call))

        running = True  # a client may keep a replacement beyond its run
        on_the_clock: dict[int, _Function] = {
            id(time.sleep): lambda sleep, span: clock.sleep(span) if span > 0 else sleep(span),
            id(time.monotonic): lambda read: read() + clock.skipped,
            id(time.perf_counter): lambda read: read() + clock.skipped,
            id(time.monotonic_ns): lambda read: read() + int(clock.skipped * 10**9),
            id(time.perf_counter_ns): lambda read: read() + int(clock.skipped * 10**9),
        }
        for module in _modules():
            for name, value in list(getattr(module, "__dict__", {}).items()):
                if id(value) in on_the_clock:
                    replace(module, name, on_the_clock[id(value)])
        replace(selectors.DefaultSelector, "select", partial(_select, clock, stand_in))
        replace(socket.socket, "recv", partial(_receive, clock, stand_in))
        replace(socket.socket, "recv_into", partial(_receive, clock, stand_in))
        replace(threading, "excepthook", _report_unless_stopped)
        try:
            yield
        finally:
            running = False


def _modules() -> list[object]:
    """`time`, and those that may say `from time import sleep`.

    The rest of the standard library times its locks and queues, whose waits stay real.
    """
    loaded = list(sys.modules.items())
    return [time, *(m for n, m in loaded if n.partition(".")[0] not in sys.stdlib_module_names)]


def _report_unless_stopped(report: _Function, failure: threading.ExceptHookArgs) -> None:
    if failure.exc_type is not Stopped:
        report(failure)


def _receive(
    clock: SkippingClock,
    stand_in: StandIn,
    receive: _Function,
    sock: socket.socket,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Waiting for a reply that the stand-in holds back is sleeping until the socket's timeout."""
    port, timeout = None, sock.gettimeout()
    with suppress(OSError):
        if timeout != 0 and sock.getpeername() == stand_in.address:
            port = sock.getsockname()[1]
    if port:
        stand_in.catch_up()
        clock.check()
        if port in stand_in.hanging:
            clock.sleep(_FOR_EVER if timeout is None else timeout)
            raise TimeoutError("timed out")
    return receive(sock, *args, **kwargs)


def _select(
    clock: SkippingClock,
    stand_in: StandIn,
    select: _Function,
    selector: selectors.BaseSelector,
    timeout: float | None = None,
) -> Any:
    """Where an event loop sleeps. It sees for itself which of its timers are then due."""
    if timeout is not None and timeout <= 0:
        return select(selector, 0)
    stand_in.catch_up()
    # An event loop always watches one socket of its own, by which other threads wake it.
    others = len(selector.get_map()) - 1 > stand_in.connections
    if timeout is None:
        timeout = _FOR_EVER if stand_in.hanging else math.inf
    if events := select(selector, min(timeout, _FOR_OTHER_SERVERS if others else _GLANCE)):
        return events
    with clock.sleeping(timeout, lambda: select(selector, 0)) as sleep:
        while not (events or sleep.over.is_set() or clock.now() >= sleep.deadline):
            events = select(selector, _GLANCE)
    return events
