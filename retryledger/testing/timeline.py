"""A clock for a client's threads, which skips ahead whenever all of them are waiting.

It runs at the real rate, plus the time skipped. A thread that would wait registers a `Wait`.
Once no thread has anything left to do, the clock jumps to the earliest deadline. The module
`patches` sends the standard library's ways of waiting here.
"""

import gc
import math
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from types import FrameType

# Patching does not reach into a tuple. These are taken before any test can replace them.
_REAL = (time.monotonic, time.sleep)

# A thread that is blocked where we cannot see, as on a plain lock, has no more to do after this.
_STUCK = 0.25
# A thread that has woken this often, and never made a request, is a background timer.
_IDLE_WAKES = 50
# A bare `except:` in a loop swallows Stopped, and this often is no accident.
_DEAF = 200

FOR_EVER = 1e12
"""The length of a wait that nothing will end, as for a reply that the stand-in holds back."""

_collecting = threading.Lock()


def real_time() -> float:
    return _REAL[0]()


def current_frames() -> dict[int, FrameType]:
    """Where each thread is. In Python 3.11, a collection during this can deadlock the process."""
    with _collecting:
        enabled = gc.isenabled()
        gc.disable()
        try:
            return sys._current_frames()
        finally:
            if enabled:
                gc.enable()


class Stopped(BaseException):
    """Raised in a client that the run has finished with. Retry libraries let it through."""


@dataclass(eq=False)
class Wait:
    deadline: float
    has_news: Callable[[], object] | None = None
    """Whether what it waits for has come, though its thread has not yet seen that."""
    over: bool = False
    _bell: threading.Lock = field(default_factory=threading.Lock)

    def __post_init__(self) -> None:
        self._bell.acquire()

    def end(self) -> None:
        if not self.over:
            self.over = True
            self._bell.release()

    def block(self) -> None:
        self._bell.acquire()


class Timeline:
    def __init__(self, on_skip: Callable[[float], None], horizon: Callable[[], float]) -> None:
        """`horizon` gives the time beyond which the clock is not to skip."""
        self.skipped = 0.0
        self.stopped = False
        self.at_horizon = False
        self.threads: set[threading.Thread] = set()
        self._on_skip, self._horizon = on_skip, horizon
        self._lock = threading.RLock()
        self._waits: dict[threading.Thread, Wait] = {}
        self._working: set[threading.Thread] = set()
        self._wakes: Counter[threading.Thread] = Counter()
        self._told: Counter[threading.Thread] = Counter()
        self._requesters: set[threading.Thread] = set()
        self._last_request = self.now()
        self._places: object = None
        self._still_since = 0.0

    def now(self) -> float:
        return real_time() + self.skipped

    def in_client(self) -> bool:
        return threading.current_thread() in self.threads

    def adopt(self, thread: threading.Thread) -> None:
        with self._lock:
            self.threads.add(thread)

    def adopt_idle_pools(self) -> None:
        """A pool that an earlier test started may run this client's work."""
        frames = current_frames()
        for thread in threading.enumerate():
            if (frame := frames.get(thread.ident or 0)) and _is_idle_worker(frame):
                self.adopt(thread)

    def sleep(self, seconds: float) -> None:
        with self.waiting(self.now() + seconds) as wait:
            wait.block()
        if not self.in_client():
            _REAL[1](max(0.0, wait.deadline - self.now()))

    @contextmanager
    def waiting(
        self, deadline: float, has_news: Callable[[], object] | None = None
    ) -> Iterator[Wait]:
        """The calling thread has nothing to do until the Wait is over, or it has news."""
        thread, wait = threading.current_thread(), Wait(deadline, has_news)
        with self._lock:
            if self.stopped:
                wait.end()
            self._waits[thread] = wait
            self._wakes[thread] += 1
            if len(self._waits) == len(self.threads):
                self._skip()
        try:
            yield wait
        finally:
            with self._lock:
                del self._waits[thread]
        self.check()

    @contextmanager
    def working(self) -> Iterator[None]:
        """The calling thread expects the stand-in's reply, however long that really takes."""
        thread = threading.current_thread()
        self._working.add(thread)
        try:
            yield
        finally:
            self._working.discard(thread)

    def made_request(self) -> None:
        self._requesters.add(threading.current_thread())
        self._last_request = self.now()

    def end_wait(self, wait: Wait) -> None:
        with self._lock:
            wait.end()

    def check(self) -> None:
        """Raise Stopped if the run is over."""
        if self.stopped and self.in_client():
            thread = threading.current_thread()
            self._told[thread] += 1
            # A pool's thread takes one for each task, and Python waits for it at exit.
            if self._told[thread] > _DEAF and thread.daemon and not _in_a_pool(thread):
                with self._lock:
                    self.threads.discard(thread)
                Wait(math.inf).block()
            raise Stopped

    def stop(self, caller: threading.Thread) -> None:
        """End the client's threads, but let a library's background threads go on in real time."""
        with self._lock:
            self.threads -= set(filter(self._is_background, self._waits)) - {caller}
            self.stopped = True
            for wait in self._waits.values():
                wait.end()

    def look(self) -> bool:
        """Skip if the threads that are not waiting here are at rest too. Call it often.

        Says whether any thread could still send a request of its own accord.
        """
        with self._lock:
            self._end_due()
            self.threads &= {*threading.enumerate(), *(t for t in self.threads if not t.ident)}
            frames = current_frames()
            others = [frames.get(t.ident or 0) for t in self.threads if t not in self._waits]
            places = (self.skipped, [frame and (id(frame), frame.f_lasti) for frame in others])
            if places != self._places or self._working:
                self._places, self._still_since = places, real_time()
            elif all(map(_at_rest, others)) or real_time() - self._still_since > _STUCK:
                self._skip()
            return not all(frame and _is_idle_worker(frame) for frame in others) or any(
                not self._is_ticker(thread) and (wait.over or not self._is_background(thread))
                for thread, wait in self._waits.items()
            )

    def _is_ticker(self, thread: threading.Thread) -> bool:
        return self._wakes[thread] > _IDLE_WAKES and thread not in self._requesters

    def _is_background(self, thread: threading.Thread) -> bool:
        return self._is_ticker(thread) or math.isinf(self._waits[thread].deadline)

    def _skip(self) -> None:
        waits = self._waits
        if not waits or any(w.over or (w.has_news and w.has_news()) for w in waits.values()):
            return
        # A timer that ticks every 0.1 s would make a day take a million skips. It may be late
        # by a share of the time since the last request.
        late = self.now() + max(1.0, (self.now() - self._last_request) / 10)
        target = min(
            max(wait.deadline, late) if self._is_ticker(thread) else wait.deadline
            for thread, wait in waits.items()
        )
        if math.isinf(target):
            return  # only something outside can end these waits
        horizon = self._horizon()
        if (step := min(target, horizon) - self.now()) > 0:
            self.skipped += step
            self._on_skip(step)
        if target > horizon:
            self.at_horizon = True
        else:
            self._end_due(target)

    def _end_due(self, until: float = 0) -> None:
        until = max(until, self.now())
        for wait in self._waits.values():
            if wait.deadline <= until:
                wait.end()


def _in_a_pool(thread: threading.Thread) -> bool:
    return getattr(getattr(thread, "_target", None), "__name__", "") == "_worker"


def _is_idle_worker(frame: FrameType) -> bool:
    """A thread of a ThreadPoolExecutor, with no task in hand and none in its queue."""
    if (frame.f_globals.get("__name__"), frame.f_code.co_name) != (
        "concurrent.futures.thread",
        "_worker",
    ):
        return False
    with suppress(KeyError):
        return bool(frame.f_locals["work_queue"].empty())
    return False


def _at_rest(frame: FrameType | None) -> bool:
    if frame is None:
        return False
    joining = frame.f_code.co_name in ("join", "_wait_for_tstate_lock")
    return (joining and frame.f_globals is vars(threading)) or _is_idle_worker(frame)
