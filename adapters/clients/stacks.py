"""Who is making a call: which line of the program, and whether from within a loop.

A server's thread that serves one visitor after another fails as regularly as a loop does. The
stacks of two of its calls tell them apart: the deepest frame that is alive in both is the one that
repeats.
"""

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

from retryledger.adapters.clients import tasks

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
_BETWEEN = (_Role.CLIENT, _Role.GUARD, _Role.LIBRARY)
"""What lies between a program's line and its request."""
_roles: dict[str, _Role] = {}


class LoopingFrame(NamedTuple):
    height: int
    """How many frames lie outside it. Of two nested loops, the outer has fewer."""
    site: str | None
    is_async: bool = False


def caller() -> Hashable:
    """What makes one call at a time: a thread, an asyncio task, or a Celery task's retries."""
    if retried := _celery_task():
        return retried
    chain = tasks.chain()
    if chain and not tasks.is_main(chain[-1]):
        return id(chain[-1])
    # A loop may call `asyncio.run` for each try.
    return tasks.thread_of(chain[-1]) if chain else threading.get_ident()


def site() -> str | None:
    """The program's own `file.py:line` that makes the call. Every healthy call pays for this."""
    frame: FrameType | None = sys._getframe(4)  # those below are the guard's own
    while frame and (role := _roles.get(frame.f_code.co_filename) or _role(frame)) in _BETWEEN:
        frame = frame.f_back
    if frame and role is _Role.PROGRAM:
        return _line(frame)
    return OUR_WORKER if frame and role is _Role.WORKER else _site(stack())


def stack() -> Stack:
    """This thread's frames, with those of the tasks that wait for this one in their place.

    It holds each frame's variables too, so it should be kept only briefly.
    """
    frames: Stack = []
    waiters = tasks.chain()[1 if tasks.current() else 0 :]
    frame: FrameType | None = sys._getframe(1)
    while frame:
        role = _role(frame)
        if waiters and role is _Role.RUNTIME and not frame.f_code.co_flags & CO_COROUTINE:
            while waiters:  # this is the event loop that runs the task, or the pool
                frames += _suspended(waiters.pop(0).get_coro())
        # Our own frames would hold the stack in turn, and so keep it until a garbage collection.
        if role is not _Role.GUARD:
            frames.append(frame)
        frame = frame.f_back
    return frames


def loop_between(before: Stack, now: Stack) -> LoopingFrame | None:
    """The loop that made both calls. When in doubt, there is none."""
    if _celery_task():
        return LoopingFrame(0, _site(now))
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
    is_async = bool(now[depth].f_code.co_flags & CO_COROUTINE)
    return LoopingFrame(
        len(now) - depth, _site(now if role is _Role.CLIENT else now[depth:]), is_async
    )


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


def _suspended(coroutine: Any) -> Iterator[FrameType]:
    if frame := getattr(coroutine, "cr_frame", None):
        yield from _suspended(coroutine.cr_await)
        yield frame


def _celery_task() -> str | None:
    """The id of the running task, if it is a retry."""
    task = getattr(sys.modules.get("celery"), "current_task", None)
    return task.request.id if task and task.request.retries else None
