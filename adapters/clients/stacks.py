"""Who is making a call: which line of the program, and whether from within a loop.

A server's thread that serves one visitor after another fails as regularly as a loop does. The
stacks of two of its calls tell them apart: the deepest frame that is alive in both is the one that
repeats.
"""

import asyncio
import os
import re
import sys
import sysconfig
import threading
from collections.abc import Hashable, Iterator
from enum import Enum, auto
from functools import cache
from inspect import CO_COROUTINE
from types import FrameType
from typing import Any, NamedTuple

Stack = list[FrameType]
"""The deepest frame is first."""
OUR_WORKER = "retryledger's worker"
"""The site of a request that the worker sends, and counts itself."""


class _Role(Enum):
    PROGRAM = auto()
    CLIENT = auto()
    """It sends or retries for its caller."""
    SERVER = auto()
    """It runs one piece of work after another, each for someone else."""
    RUNTIME = auto()
    """The rest of the standard library, with its pools and event loops."""
    WORKER = auto()
    """Ours, which keeps its own count."""
    GUARD = auto()
    LIBRARY = auto()


_MODULES = {
    _Role.GUARD: r"retryledger\.(guarding|adapters\.clients)",
    _Role.WORKER: r"retryledger\.(worker|adapters\.http)",
    _Role.SERVER: (
        r"socketserver|http\.server|wsgiref|aiohttp\.web\w*|django\.core\.(handlers|servers)"
        r"|flask|werkzeug|starlette|uvicorn|gunicorn|hypercorn|waitress|cheroot|bottle|falcon"
        r"|tornado|twisted|gevent|eventlet|trio|anyio|joblib|billiard|s3transfer|apscheduler"
        r"|schedule|celery\.(worker|concurrency)|rq|dramatiq|huey|arq|procrastinate|pika|kombu"
    ),
    _Role.CLIENT: (
        r"retryledger|httpx2?|requests|urllib3?|aiohttp|botocore|boto3|openai|anthropic"
        r"|contextlib|tenacity|backoff|stamina"
    ),
}
_STANDARD = (sysconfig.get_path("stdlib") + os.sep, "<frozen ")
_COMMANDS = sysconfig.get_path("scripts")
_INSTALLED = re.compile(r"[/\\](site|dist)-packages[/\\]")
_TIME_LIMIT = re.compile(r"Timeout\w*\.|\._timeout|_release_waiter")
_BETWEEN = (_Role.CLIENT, _Role.GUARD, _Role.LIBRARY)
"""What lies between a program's line and its request."""
_roles: dict[str, _Role] = {}


class Loop(NamedTuple):
    height: int
    """How many frames lie outside it. Of two nested loops, the outer has fewer."""
    site: str | None


def caller() -> Hashable:
    """What makes one call at a time: a thread, an asyncio task, or a Celery task's retries."""
    if retried := _celery_task():
        return retried
    task = current_task()
    while task and (waiter := _waiter_of(task)):
        task = waiter
    # A loop may call `asyncio.run` for each try.
    names = (getattr(each, "__name__", "") for each in _callbacks(task)) if task else ()
    return id(task) if task and "_run_until_complete_cb" not in names else threading.get_ident()


def site() -> str | None:
    """The program's own `file.py:line` that makes the call. Every healthy call pays for this."""
    frame: FrameType | None = sys._getframe(1)
    while frame and _roles.get(frame.f_code.co_filename) in _BETWEEN:
        frame = frame.f_back
    if frame and _roles.get(frame.f_code.co_filename) is _Role.PROGRAM:
        return _line(frame)
    frames = stack()
    if next((role for role in map(_role, frames) if role not in _BETWEEN), None) is _Role.WORKER:
        return OUR_WORKER
    return _site(frames)


def stack() -> Stack:
    """It holds each frame's variables too, so it should be kept only briefly."""
    # Our own frames would hold the stack in turn, and so keep it until a garbage collection.
    return [f for f in _frames() if _role(f) is not _Role.GUARD]


def loop_between(before: Stack, now: Stack) -> Loop | None:
    """The loop that made both calls. When in doubt, there is none."""
    if _celery_task():
        return Loop(0, _site(now))
    alive = set(before)
    depth = next((n for n, frame in enumerate(now) if frame in alive), None)
    if depth is None:
        return None
    beneath, role = [_role(frame) for frame in now[:depth]], _role(now[depth])
    if role in (_Role.SERVER, _Role.RUNTIME) or _Role.SERVER in beneath:
        return None
    # A library that calls the program back may be a server that is not known here.
    if role is _Role.LIBRARY and _Role.PROGRAM in beneath:
        return None
    return Loop(len(now) - depth, _site(now if role is _Role.CLIENT else now[depth:]))


def deadlines(within: float) -> dict[float, float]:
    """The event loop's time limits that end soon: when each ends, and in how many seconds.

    asyncio has no public list of its timers. Without one, no limit is known.
    """
    loop = asyncio._get_running_loop()
    if loop is None:
        return {}
    now, timers = loop.time(), getattr(loop, "_scheduled", ())
    soon = (timer for timer in timers if timer.when() < now + within and not timer.cancelled())
    return {it.when(): it.when() - now for it in soon if _TIME_LIMIT.search(repr(it))}


def current_task() -> "asyncio.Task[Any] | None":
    loop = asyncio._get_running_loop()
    return asyncio.current_task(loop) if loop else None


def _site(frames: Stack) -> str | None:
    """A program that is itself installed has only the line of a library to show."""
    fallback = None
    for frame in frames:
        role = _role(frame)
        if role is _Role.PROGRAM:
            return _line(frame)
        if role is _Role.SERVER:
            break
        if role is _Role.LIBRARY:
            fallback = fallback or _line(frame)
    return fallback


def _role(frame: FrameType) -> _Role:
    path = frame.f_code.co_filename
    if path not in _roles:
        _roles[path] = _role_of(path, frame.f_globals)
    return _roles[path]


def _role_of(path: str, variables: dict[str, Any]) -> _Role:
    module, is_installed = str(variables.get("__name__")), _INSTALLED.search(path)
    is_standard = path.startswith(_STANDARD) and not is_installed
    # A known package may lie anywhere, as it does in a bundle or a Lambda layer.
    if is_installed or is_standard or variables.get("__package__"):
        for role, names in _MODULES.items():
            if re.match(rf"({names})(\.|$)", module):
                return role
    if is_installed:
        return _Role.CLIENT if re.search("retr(y|ies)", module) else _Role.LIBRARY
    is_launcher = os.path.dirname(path) == _COMMANDS and not path.endswith(".py")
    return _Role.RUNTIME if is_standard or is_launcher else _Role.PROGRAM


def _line(frame: FrameType) -> str:
    return f"{_shown(frame.f_code.co_filename)}:{frame.f_lineno}"


@cache
def _shown(path: str) -> str:
    """The path from where Python imports it, which is the same on every machine."""
    roots = (os.path.join(os.path.abspath(root), "") for root in sys.path)
    below = [path.removeprefix(root) for root in roots if path.startswith(root)]
    return min(below, key=len, default=os.path.basename(path)).replace(os.sep, "/")


def _frames() -> Iterator[FrameType]:
    """This thread's frames, with those of the tasks that wait for this one in their place."""
    task = current_task()
    frame: FrameType | None = sys._getframe()
    while frame:
        if task and _role(frame) is _Role.RUNTIME and not frame.f_code.co_flags & CO_COROUTINE:
            while task := _waiter_of(task):  # this is the event loop, which runs the task
                yield from _suspended(task.get_coro())
        yield frame
        frame = frame.f_back


def _suspended(coroutine: Any) -> Iterator[FrameType]:
    if frame := getattr(coroutine, "cr_frame", None):
        yield from _suspended(coroutine.cr_await)
        yield frame


def _waiter_of(future: "asyncio.Future[Any]") -> "asyncio.Task[Any] | None":
    """The task that awaits it alone. Before Python 3.12, `wait_for` runs each try as a new task."""
    for callback in _callbacks(future):
        if isinstance(task := getattr(callback, "__self__", None), asyncio.Task):
            return task
        for each in getattr(callback, "args", ()):
            if isinstance(each, asyncio.Future) and each is not future:
                return _waiter_of(each)
    return None


def _callbacks(future: "asyncio.Future[Any]") -> list[Any]:
    """asyncio has no public list of them. Without one, such tries count as separate callers."""
    return [callback for callback, _ in getattr(future, "_callbacks", None) or ()]


def _celery_task() -> str | None:
    """The id of the running task, if it is a retry."""
    task = getattr(sys.modules.get("celery"), "current_task", None)
    return task.request.id if task and task.request.retries else None
