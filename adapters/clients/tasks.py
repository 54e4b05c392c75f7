"""What a guard needs to know of asyncio: which task waits for this one, and until when."""

import asyncio
import weakref
from collections import deque
from collections.abc import Callable
from functools import cache, wraps
from itertools import count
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
    """This task, the one that waits for it alone, and so on. A loop may make each try a task."""
    found, task = [], current()
    while task and task not in found:
        found.append(task)
        task = _waiter_of(task)
    return found


def is_main(task: Task) -> bool:
    """Whether its thread waits for it, in `asyncio.run`."""
    return any(getattr(it, "__name__", "") == "_run_until_complete_cb" for it in _callbacks(task))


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
