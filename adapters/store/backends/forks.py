"""Tells every open session when the process forks, since no database connection survives that."""

import os
import threading
from contextlib import suppress
from functools import partial
from weakref import WeakSet


class Watcher:
    def before_fork(self) -> None:
        """Called in the thread that forks."""

    def after_fork(self, *, in_child: bool) -> None:
        """Called in both processes."""


LOCK = threading.RLock()
"""Held throughout a fork. Whoever holds it can open or close a connection without one."""

INHERITED: list[object] = []
"""The parent's connections, kept so that the garbage collector never closes them here."""

_watchers: WeakSet[Watcher] = WeakSet()


def watch(watcher: Watcher) -> None:
    with LOCK:
        _watchers.add(watcher)


def _before() -> None:
    LOCK.acquire()
    for watcher in list(_watchers):
        watcher.before_fork()


def _after(*, in_child: bool) -> None:
    try:
        for watcher in list(_watchers):
            watcher.after_fork(in_child=in_child)
    finally:
        with suppress(RuntimeError):  # a server written in C may announce a fork only afterwards
            LOCK.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before,
        after_in_parent=partial(_after, in_child=False),
        after_in_child=partial(_after, in_child=True),
    )
