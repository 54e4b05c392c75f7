"""A clock for a client's threads. It runs at the real rate, and skips ahead while they sleep."""

import math
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

_IDLE_SLEEPS = 100
"""A background thread that sleeps this often with no request made is a timer, like a heartbeat."""
_DEAF = 20
"""A bare `except:` in a loop swallows Stopped, and this often is no accident."""


class Stopped(BaseException):
    """Raised in a client that the run has finished with. Retry libraries let it through."""


class CallingThread(threading.Thread):
    """A thread in which the run calls the client."""

    told_to_stop = 0


@dataclass(eq=False)
class Sleep:
    deadline: float
    has_news: Callable[[], object]
    """Whether something else that ends it has come, though its thread has not yet seen that."""
    over: threading.Event = field(default_factory=threading.Event)


class SkippingClock:
    """The client's threads are those that start after `begin`."""

    def __init__(self, on_skip: Callable[[float], None]) -> None:
        self.skipped = 0.0
        self.stopped = False
        self.at_horizon = False
        self._on_skip = on_skip
        self._real_time = time.monotonic
        self._horizon: Callable[[], float] = self.now
        self._lock = threading.RLock()
        self._outsiders: set[threading.Thread] = set()
        self._sleeps: dict[threading.Thread, Sleep] = {}
        self._idle: Counter[threading.Thread] = Counter()
        self._last_request = self.now()

    def begin(self, horizon: Callable[[], float]) -> None:
        """`horizon` gives the time beyond which nothing is skipped."""
        self._horizon, self._outsiders = horizon, set(threading.enumerate())

    def now(self) -> float:
        return self._real_time() + self.skipped

    def note_request(self) -> float:
        """The time of a request that has just arrived."""
        self._idle, self._last_request = Counter(), self.now()
        return self._last_request

    def in_client(self) -> bool:
        return threading.current_thread() not in self._outsiders

    def threads(self) -> set[threading.Thread]:
        return set(threading.enumerate()) - self._outsiders

    def will_wake(self) -> bool:
        """Whether a thread sleeps that may then send a request."""
        with self._lock:
            return not all(map(self._is_background, self._sleeps))

    def sleep(self, seconds: float) -> None:
        with self.sleeping(seconds) as sleep:
            sleep.over.wait(min(sleep.deadline - self.now(), threading.TIMEOUT_MAX))

    @contextmanager
    def sleeping(self, seconds: float, has_news: Callable[[], object] = bool) -> Iterator[Sleep]:
        """The calling thread has nothing to do until the Sleep is over, or it has news."""
        thread = threading.current_thread()
        self.check()
        with self._lock:
            self._idle[thread] += 1
            if self._is_timer(thread):  # ten ticks a second would be a million skips a day
                seconds = max(seconds, (self.now() - self._last_request) / 20)
            sleep = self._sleeps[thread] = Sleep(self.now() + seconds, has_news)
            if self.stopped:
                sleep.over.set()
            self.skip_if_all_sleep()
        try:
            yield sleep
        finally:
            with self._lock:
                del self._sleeps[thread]
        self.check()

    def check(self) -> None:
        if self.stopped and self.in_client():
            if isinstance(thread := threading.current_thread(), CallingThread):
                thread.told_to_stop += 1
                if thread.told_to_stop > _DEAF:
                    threading.Event().wait()
            raise Stopped

    def stop(self) -> None:
        """End the client's threads, but let a library's background threads go on in real time."""
        with self._lock:
            self._outsiders.update(filter(self._is_background, self._sleeps))
            self.stopped = True
            for sleep in self._sleeps.values():
                sleep.over.set()

    def skip_if_all_sleep(self) -> None:
        with self._lock:
            if self.threads() <= self._sleeps.keys():
                self.skip()

    def skip(self) -> None:
        """Jump to the end of the shortest sleep."""
        with self._lock:
            sleeps = self._sleeps.values()
            target = min((sleep.deadline for sleep in sleeps), default=math.inf)
            if math.isinf(target) or any(each.over.is_set() or each.has_news() for each in sleeps):
                return
            horizon = self._horizon()
            if (step := min(target, horizon) - self.now()) > 0:
                self.skipped += step
                self._on_skip(step)
            self.at_horizon = target > horizon
            for sleep in sleeps:
                if sleep.deadline <= min(target, horizon):
                    sleep.over.set()

    def _is_timer(self, thread: threading.Thread) -> bool:
        return self._idle[thread] > _IDLE_SLEEPS and not isinstance(thread, CallingThread)

    def _is_background(self, thread: threading.Thread) -> bool:
        for_ever = math.isinf(self._sleeps[thread].deadline)
        return self._is_timer(thread) or (for_ever and not isinstance(thread, CallingThread))
