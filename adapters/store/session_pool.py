"""A store's sessions: opened when needed, lent to one thread at a time, and kept for reuse.

psycopg_pool would serve neither SQLite nor a forked child, which loses the threads that fill it.
"""

import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import TypeVar

from retryledger.adapters.store.backends import forks
from retryledger.adapters.store.backends.base import NO_LIMIT, Backend, Session, TimeLimit
from retryledger.domain.errors import StoreError, StoreUnavailable

T = TypeVar("T")

_MOST_IDLE = 8


class SessionPool(forks.Watcher):
    def __init__(self, backend: Backend, *, create: bool, limit: TimeLimit) -> None:
        self._backend = backend
        self._idle = [backend.connect(create=create, limit=limit)]
        self._memory = self._idle[0] if backend.in_memory else None
        self._memory_lock = threading.Lock()
        forks.watch(self)

    def run(self, work: Callable[[Session], T], limit: TimeLimit = NO_LIMIT) -> T:
        """Lend `work` a session. If a fork closes that, start again with another."""
        if self._backend.in_memory:
            with self._the_only_session(limit) as session:
                return work(session)
        began = time.monotonic()
        while True:
            session = self._take() or self._backend.connect(create=False, limit=limit)
            session.limit = limit
            # Forks wait ever longer for work that they have already cut short, so that it ends.
            session.fork_wait = max(1.0, 2 * (time.monotonic() - began))
            try:
                result = work(session)
            except BaseException as error:
                recovered = session.recover(error)
                if not recovered and not session.closed_by_fork:
                    self._close_idle()  # what cut this one off would cost each of them a try
                self._give_back(session, usable=recovered)
                if not (session.closed_by_fork and isinstance(error, Exception)):
                    raise
            else:
                self._give_back(session, usable=True)
                return result

    def close(self) -> None:
        self._memory = None
        self._close_idle()

    def _close_idle(self) -> None:
        with suppress(IndexError):
            while True:
                self._idle.pop().close()

    def after_fork(self, *, in_child: bool) -> None:
        if in_child:  # the thread that held it does not exist here
            self._memory_lock = threading.Lock()

    def _take(self) -> Session | None:
        with suppress(IndexError):
            # The process id tells of a fork that Python was never told about.
            while (session := self._idle.pop()).closed_by_fork or session.pid != os.getpid():
                session.close()
            return session
        return None

    def _give_back(self, session: Session, *, usable: bool) -> None:
        if usable and not session.closed_by_fork and len(self._idle) < _MOST_IDLE:
            self._idle.append(session)
        else:
            session.close()

    @contextmanager
    def _the_only_session(self, limit: TimeLimit) -> Iterator[Session]:
        lock, wait = self._memory_lock, limit.left()
        if not lock.acquire(timeout=min(wait, threading.TIMEOUT_MAX)):
            raise StoreUnavailable("the in-memory ledger was busy until the time limit")
        try:
            if (session := self._memory) is None:
                raise StoreError("the in-memory ledger is closed")
            try:
                yield session
            except BaseException as error:
                session.recover(error)
                raise
        finally:
            lock.release()
