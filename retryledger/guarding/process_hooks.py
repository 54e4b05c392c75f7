"""Telling each recorder that its process has forked, or is about to end."""

import multiprocessing.util
import os
import sys
import weakref
from typing import NoReturn, Protocol


class Watched(Protocol):
    def start_afresh(self) -> None: ...

    def close(self) -> None: ...


_real_exit = os._exit
_watched: weakref.WeakSet[Watched] = weakref.WeakSet()
_exit_hooked_in: int | None = None


def watch(recorder: Watched) -> None:
    _watched.add(recorder)


def close_at_exit() -> None:
    global _exit_hooked_in
    if _exit_hooked_in == os.getpid():
        return
    _exit_hooked_in = os.getpid()
    # Unlike an atexit function, a finalizer also runs when a child of `multiprocessing` ends.
    multiprocessing.util.Finalize(None, _close_all, exitpriority=0)
    # Celery's children end by `os._exit`, which runs neither.
    if celery := sys.modules.get("celery.signals"):
        celery.worker_process_shutdown.connect(_close_all)


def close_at_os_exit() -> None:
    """That is how forking servers and queues end their children.

    It changes the whole process, so it is only for one that is guarded as a whole. SIGTERM is left
    alone, since a handler in Python would keep it from ending a program that is busy in C.
    """
    if os._exit is _real_exit:
        os._exit = _exit


def _exit(status: int) -> NoReturn:
    try:
        _close_all()
    finally:
        _real_exit(status)


def _close_all(**_: object) -> None:
    for recorder in list(_watched):
        recorder.close()


def _after_fork() -> None:
    for recorder in _watched:
        recorder.start_afresh()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
