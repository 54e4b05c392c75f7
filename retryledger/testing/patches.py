"""Redirects a client's waits on sockets, event loops and other threads to a Timeline.

Every replacement behaves as the original does in a thread that is not the client's.
"""

import math
import selectors
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any
from unittest.mock import patch
from weakref import WeakSet

from retryledger.adapters.stand_in import StandIn
from retryledger.testing.certificates import lazy_certificates
from retryledger.testing.outsiders import Outsiders
from retryledger.testing.time_patches import time_functions
from retryledger.testing.timeline import FOR_EVER, Stopped, Timeline, Wait, real_time

_GLANCE = 0.001  # real seconds between looks at a socket
# Real seconds that an event loop gives a reply to arrive, before its timers are skipped to.
_FOR_THE_STAND_IN = 2.0
_FOR_OTHERS = 0.05

_AnyCall = Callable[..., Any]


@contextmanager
def patched(timeline: Timeline, stand_in: StandIn) -> Iterator[None]:
    timeline.adopt_idle_pools()
    outsiders = Outsiders(timeline)
    sockets = _Sockets(timeline, stand_in, outsiders)
    methods: list[tuple[type, str, _AnyCall]] = [
        (threading.Thread, "start", partial(_start, timeline)),
        (selectors.DefaultSelector, "select", sockets.select),
        *((socket.socket, name, sockets.receive) for name in ("recv", "recv_into")),
        *((socket.socket, name, sockets.send) for name in ("send", "sendall", "sendmsg")),
    ]
    with ExitStack() as undo:
        for owner, name, replacement in methods:
            if original := getattr(owner, name, None):
                wrapper = _for_client(timeline, original, partial(replacement, original))
                undo.enter_context(patch.object(owner, name, wrapper))
        # Events, queues and futures all wait on a lock that Condition.wait gets from here.
        new_lock = partial(_WaitersLock, timeline, outsiders)
        locks = _for_client(timeline, threading.Lock, new_lock)
        undo.enter_context(patch.object(threading, "_allocate_lock", locks))
        hook = partial(_unless_stopped, threading.excepthook)
        undo.enter_context(patch.object(threading, "excepthook", hook))
        undo.enter_context(time_functions(timeline))
        undo.enter_context(lazy_certificates(timeline.in_client))
        yield


def _for_client(timeline: Timeline, original: _AnyCall, replacement: _AnyCall) -> _AnyCall:
    def call(*args: Any, **kwargs: Any) -> Any:
        return (replacement if timeline.in_client() else original)(*args, **kwargs)

    return call


def _start(timeline: Timeline, start: _AnyCall, thread: threading.Thread) -> None:
    timeline.adopt(thread)
    start(thread)


def _unless_stopped(report: _AnyCall, failure: threading.ExceptHookArgs) -> None:
    if failure.exc_type is not Stopped:
        report(failure)


class _WaitersLock:
    """The lock on which one thread waits to be notified. Its timeout is on the Timeline."""

    def __init__(self, timeline: Timeline, outsiders: Outsiders) -> None:
        self._timeline, self._outsiders, self._lock = timeline, outsiders, threading.Lock()
        self._wait: Wait | None = None

    def acquire(self, blocking: bool = True, timeout: float = -1) -> bool:
        if self._lock.acquire(False):
            return True
        timeline = self._timeline
        if not blocking or (timeline.stopped and timeout < 0):  # cleaning up may need to wait
            return self._lock.acquire(blocking)
        deadline = math.inf if timeout < 0 else timeline.now() + timeout
        if timeout > 0 and self._outsiders.wait(lambda: self._lock.acquire(True, _GLANCE), timeout):
            return True
        with timeline.waiting(deadline, lambda: not self._lock.locked()) as self._wait:
            if self._lock.locked():
                self._wait.block()
        if timeline.in_client():
            return self._lock.acquire(False)
        return self._lock.acquire(True, -1 if timeout < 0 else max(0, deadline - timeline.now()))

    def release(self) -> None:
        self._lock.release()
        if self._wait:
            self._timeline.end_wait(self._wait)


class _Sockets:
    """Tells a reply that is on its way, which takes real time, from one that will never come."""

    def __init__(self, timeline: Timeline, stand_in: StandIn, outsiders: Outsiders) -> None:
        self._timeline, self._stand_in, self._outsiders = timeline, stand_in, outsiders
        self._ours: WeakSet[socket.socket] = WeakSet()
        self._expecting: WeakSet[socket.socket] = WeakSet()
        self._lock = threading.Lock()

    def send(self, send: _AnyCall, sock: socket.socket, *args: Any) -> Any:
        if self._to_stand_in(sock):
            self._timeline.made_request()
            with self._lock:
                self._ours.add(sock)
                self._expecting.add(sock)
        return send(sock, *args)

    def receive(self, receive: _AnyCall, sock: socket.socket, *args: Any, **kwargs: Any) -> Any:
        timeline, timeout = self._timeline, sock.gettimeout()
        with self._lock:
            self._expecting.discard(sock)
        if timeout == 0 or not self._to_stand_in(sock):
            return receive(sock, *args, **kwargs)
        deadline = timeline.now() + (FOR_EVER if timeout is None else timeout)
        patience = real_time() + _FOR_THE_STAND_IN
        sock.settimeout(_GLANCE)
        try:
            with timeline.working():
                while not self._hangs(sock) and (
                    real_time() < patience or timeline.now() < deadline
                ):
                    with suppress(TimeoutError):
                        return receive(sock, *args, **kwargs)
                    timeline.check()
        finally:
            with suppress(OSError):
                sock.settimeout(timeout)
        timeline.sleep(deadline - timeline.now())
        raise TimeoutError("timed out")

    def select(
        self, select: _AnyCall, selector: selectors.BaseSelector, timeout: float | None = None
    ) -> Any:
        """Where an event loop waits. It sees for itself which of its timers are then due."""
        timeline, since = self._timeline, real_time()
        if (events := select(selector, 0)) or (timeout is not None and timeout <= 0):
            return events
        timeline.check()
        deadline = math.inf if timeout is None else timeline.now() + timeout
        patience, hanging = self._expected(selector)
        while real_time() - since < patience:
            with timeline.working():
                if events := select(selector, _GLANCE):
                    return events
            timeline.check()
            patience, hanging = self._expected(selector)
        if timeout and (news := self._outsiders.wait(lambda: select(selector, _GLANCE), timeout)):
            return news
        if hanging:
            deadline = min(deadline, timeline.now() + FOR_EVER)
        with timeline.waiting(deadline, lambda: select(selector, 0)) as wait:
            while not wait.over and not (events := select(selector, _GLANCE)):
                pass
        return events

    def _expected(self, selector: selectors.BaseSelector) -> tuple[float, bool]:
        """How long a reply may really take, and whether the stand-in is holding one back."""
        watched = dict(selector.get_map())
        with self._lock:
            ours = {sock.fileno() for sock in self._ours}
            hangs = [self._hangs(sock) for sock in self._expecting if sock.fileno() in watched]
        if not all(hangs) or any(key.events & selectors.EVENT_WRITE for key in watched.values()):
            return _FOR_THE_STAND_IN, False
        # An event loop always watches one socket of its own, by which other threads wake it.
        return _FOR_OTHERS if len(watched.keys() - ours) > 1 else 0.0, bool(hangs)

    def _to_stand_in(self, sock: socket.socket) -> bool:
        try:
            return bool(sock.getpeername() == self._stand_in.address)
        except OSError:
            return False

    def _hangs(self, sock: socket.socket) -> bool:
        return sock.getsockname()[1] in self._stand_in.hanging
