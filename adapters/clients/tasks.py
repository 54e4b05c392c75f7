"""What a guard needs to know of asyncio: which task waits for this one, and until when."""

import asyncio
import sys
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable
from functools import cache, wraps
from itertools import count
from queue import SimpleQueue
from types import FrameType
from typing import Any

Task = asyncio.Task[Any]

_timers: deque[tuple[int, int, weakref.ref[asyncio.TimerHandle]]] = deque(maxlen=1_000)
"""The latest timers, each with a number and the id of the task that set it."""
_numbers = count()


def current() -> Task | None:
    try:
        return asyncio.current_task()
    except RuntimeError:  # no event loop is running
        return None


def chain() -> list[Task]:
    """This task, the one that waits for it alone, and so on. A loop may make each try a task.

    In a pool's thread, it starts with the task that waits for the thread's work.
    """
    found, task = [], current() or _waiter_of_work()
    while task and task not in found:
        found.append(task)
        task = _waiter_of(task)
    return found


def is_main(task: Task) -> bool:
    """Whether its thread waits for it, in `asyncio.run`."""
    return any(getattr(it, "__name__", "") == "_run_until_complete_cb" for it in _callbacks(task))


def thread_of(task: Task) -> int:
    """uvloop does not tell, so from another thread the task's id stands in for it."""
    return threading.get_ident() if current() else getattr(task.get_loop(), "_thread_id", id(task))


def time_limits() -> dict[int, float]:
    """The timers of the chain's tasks: the number of each, and the seconds that it has left.

    An event loop has no public list of its timers, so they are noted from the first such call on.
    """
    if not (tasks := chain()):
        return {}
    loop, ours = tasks[0].get_loop(), set(map(id, tasks))
    _note_timers(type(loop))  # type: ignore[arg-type]
    timers = ((number, timer()) for number, owner, timer in list(_timers) if owner in ours)
    left = {number: it.when() - loop.time() for number, it in timers if it and not it.cancelled()}
    return {number: seconds for number, seconds in left.items() if seconds > 0}


def sleep_unless_needed(seconds: float) -> None:
    """A pool's thread wakes once other work waits for it, so that one caller holds no other."""
    given = getattr(threading.current_thread(), "_args", ())
    queues, end = [it for it in given if isinstance(it, SimpleQueue)], time.monotonic() + seconds
    while (left := end - time.monotonic()) > 0 and all(queue.empty() for queue in queues):
        time.sleep(min(left, 0.005))


@cache
def _note_timers(loop: Any) -> None:
    def noting(set_timer: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(set_timer)
        def noted(*args: Any, **options: Any) -> Any:
            timer = set_timer(*args, **options)
            if hasattr(timer, "when"):  # uvloop makes no timer of what is already due
                _timers.append((next(_numbers), id(current()), weakref.ref(timer)))
            return timer

        return noted

    loop.call_at, loop.call_later = noting(loop.call_at), noting(loop.call_later)


def _waiter_of_work() -> Task | None:
    """`to_thread` and `run_in_executor` tie a future of asyncio's to that of the work."""
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_code.co_qualname != "_WorkItem.run":
        frame = frame.f_back
    work = frame and getattr(frame.f_locals.get("self"), "future", None)
    for callback in getattr(work, "_done_callbacks", ()):
        if getattr(callback, "__module__", None) == "asyncio.futures":
            known = (cell.cell_contents for cell in callback.__closure__ or ())
            return next((_waiter_of(it) for it in known if isinstance(it, asyncio.Future)), None)
    return None


def _waiter_of(future: asyncio.Future[Any], *inner: object) -> Task | None:
    """`wait_for`, `wait`, `gather` and `shield` each put a future of their own in between."""
    for callback in _callbacks(future):
        if isinstance(task := getattr(callback, "__self__", None), asyncio.Task):
            return task
        known = getattr(callback, "args", [])
        if getattr(callback, "__module__", None) == "asyncio.tasks":
            known = [cell.cell_contents for cell in callback.__closure__ or ()]
        if any(type(each) is int and each > 1 for each in known):  # how many tasks it waits for
            return None
        for each in known:
            if isinstance(each, asyncio.Future) and each not in (future, *inner):
                return _waiter_of(each, future, *inner)
    return None


def _callbacks(future: asyncio.Future[Any]) -> list[Any]:
    """asyncio has no public list of them. Without one, each task is a caller of its own."""
    return [callback for callback, _ in getattr(future, "_callbacks", None) or ()]
