"""Slow reads of the store go on in the background, so that pages stay quick."""

import threading
from collections.abc import Callable, Hashable
from concurrent.futures import Future, wait
from time import monotonic
from typing import Generic, NamedTuple, TypeVar

T = TypeVar("T")

_PATIENCE = 1.0
_REST = 10  # times as long as a slow reading took, so that onlookers cannot keep the store busy


class Slow(NamedTuple):
    """A value of a page that may take long to read: `read(transaction, *arguments)`."""

    read: Callable[..., object]
    arguments: tuple[Hashable, ...] = ()


class BackgroundReading(Generic[T]):
    """Keeps pages quick however long the store takes to read.

    A quick reading is made afresh for each page. A slow one goes on in the background, shared by
    all who ask, and pages show the one before it meanwhile.
    """

    def __init__(self, read: Callable[[], T]) -> None:
        self._read = read
        self._lock = threading.Lock()
        self._reading: Future[T] | None = None
        self._last: T | None = None
        self._took = self._ended = 0.0

    def look(self) -> tuple[T | None, bool]:
        """The latest reading, if there has been one, and whether a newer is on its way."""
        with self._lock:
            slow = self._took > _PATIENCE
            if self._reading is None:
                if slow and monotonic() - self._ended < self._took * _REST:
                    return self._last, False
                self._reading = Future()
                threading.Thread(
                    target=self._run, args=[self._reading], name="retryledger-watch", daemon=True
                ).start()
            reading = self._reading
        if wait([reading], 0 if slow else _PATIENCE).done:
            return reading.result(), False
        return self._last, True

    def _run(self, reading: Future[T]) -> None:
        started = monotonic()
        try:
            found = self._read()
        except Exception as error:
            with self._lock:
                # With nothing to fall back on, the next page waits and so meets the error.
                self._reading, self._last, self._took = None, None, 0.0
            reading.set_exception(error)
            return
        with self._lock:
            self._ended = monotonic()
            self._reading, self._last, self._took = None, found, self._ended - started
        reading.set_result(found)
