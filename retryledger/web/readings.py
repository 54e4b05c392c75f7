"""A cache of slow reads of the store, refreshed in the background so that pages stay quick."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from concurrent.futures import Future, wait
from time import monotonic
from typing import Any, Generic, TypeVar

T = TypeVar("T")

_WAIT = 1.0
_REST = 10  # times as long as a slow reading took, so that onlookers cannot keep the store busy
_MOST_KEPT, _MOST_AT_ONCE = 24, 3


class Readings:
    """A Watch for each of the things that were most recently looked at."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._room = threading.Semaphore(_MOST_AT_ONCE)
        self._watches: OrderedDict[Hashable, Watch[Any]] = OrderedDict()

    def look(self, key: Hashable, read: Callable[[], T]) -> tuple[T | None, bool]:
        def when_there_is_room() -> T:
            with self._room:
                return read()

        with self._lock:
            watch: Watch[T] = self._watches.setdefault(key, Watch(when_there_is_room))
            self._watches.move_to_end(key)
            if len(self._watches) > _MOST_KEPT:
                self._watches.popitem(last=False)
        return watch.look()


class Watch(Generic[T]):
    """Keeps pages quick however long the store takes to read.

    A quick reading is made afresh for each page. A slow one goes on in the background, shared by
    all who ask, and pages show the one before it meanwhile.
    """

    def __init__(self, read: Callable[[], T], patience: float = _WAIT) -> None:
        self._read = read
        self._patience = patience
        self._lock = threading.Lock()
        self._reading: Future[T] | None = None
        self._last: T | None = None
        self._took = self._ended = 0.0

    def look(self) -> tuple[T | None, bool]:
        """The latest reading, if there has been one, and whether a newer is on its way."""
        with self._lock:
            slow = self._last is not None and self._took > self._patience
            if self._reading is None:
                if slow and monotonic() - self._ended < self._took * _REST:
                    return self._last, False
                self._reading = Future()
                threading.Thread(
                    target=self._run, args=[self._reading], name="retryledger-watch", daemon=True
                ).start()
            reading = self._reading
        if wait([reading], 0 if slow else self._patience).done:
            return reading.result(), False
        return self._last, True

    def _run(self, reading: Future[T]) -> None:
        started = monotonic()
        try:
            found = self._read()
        except Exception as error:
            with self._lock:
                # With nothing to fall back on, the next page waits and so meets the error.
                self._reading = self._last = None
            reading.set_exception(error)
            return
        with self._lock:
            self._ended = monotonic()
            self._reading, self._last, self._took = None, found, self._ended - started
        reading.set_result(found)
