"""Users' own code, named in the configuration or passed in."""

import asyncio
import inspect
import pkgutil
import sys
import threading
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from contextvars import ContextVar, copy_context
from pathlib import Path
from typing import Any

from retryledger.adapters.config.kinds import Hook
from retryledger.domain.errors import InvalidInput

_in_hook = ContextVar("retryledger_in_hook", default=False)


def load_hook(hook: Hook, code_dir: Path | None) -> Callable[..., Any]:
    if not isinstance(hook, str):
        return hook
    if code_dir and str(code_dir) not in sys.path:
        sys.path.insert(0, str(code_dir))
    try:
        found: Callable[..., Any] = pkgutil.resolve_name(hook)
    except (Exception, SystemExit) as error:
        raise InvalidInput(f"cannot load {hook!r}: {described(error)}") from None
    if not callable(found):
        raise InvalidInput(f'{hook!r} is not a function; write "module:function"')
    return found


async def call(hook: Callable[..., Any], argument: object) -> Any:
    """Await a coroutine function; run any other on a thread, where it cannot block the loop.

    Whatever the hook does, sys.exit() included, this raises only an ordinary Exception, or the
    caller's own cancellation.
    """
    is_async = inspect.iscoroutinefunction(hook)
    result = hook(argument) if is_async else await _on_thread(hook, argument)
    return await _in_task(result) if inspect.isawaitable(result) else result


async def _on_thread(hook: Callable[..., Any], argument: object) -> Any:
    future: Future[tuple[Any, Exception | None]] = Future()

    def run() -> None:
        if future.set_running_or_notify_cancel():
            try:
                future.set_result((hook(argument), None))
            except BaseException as error:
                future.set_result((None, _ordinary(error)))

    # A daemon, not a pool: one that hangs must hold up neither the others nor the exit.
    threading.Thread(target=copy_context().run, args=[run], daemon=True).start()
    return _unpacked(*await asyncio.wrap_future(future))


async def _in_task(awaitable: Awaitable[Any]) -> Any:
    """In a task of its own, a hook can neither cancel its caller nor outstay a deadline."""

    async def run() -> tuple[Any, Exception | None]:
        _in_hook.set(True)
        try:
            return await awaitable, None
        except GeneratorExit:
            raise
        except BaseException as error:
            return None, _ordinary(error)

    task = asyncio.create_task(run())
    try:
        with _exits_contained():
            await asyncio.wait([task])
    finally:
        task.cancel()
    if task.cancelled():
        raise _ordinary(asyncio.CancelledError())
    return _unpacked(*task.result())


class _TaskFactory:
    """asyncio ends the whole loop when any task raises SystemExit, even one that is awaited.

    This makes that an ordinary error in the tasks that hooks start, and leaves all others alone.
    """

    def __init__(self, earlier: Callable[..., Any] | None) -> None:
        self.earlier = earlier
        self.hooks = 0

    def __call__(self, loop: asyncio.AbstractEventLoop, work: Any, **options: Any) -> Any:
        given = work
        if _in_hook.get() and inspect.iscoroutine(given):
            work = _without_exit(given)
        if self.earlier:
            task = self.earlier(loop, work, **options)
        else:
            task = asyncio.Task(work, loop=loop, **options)
        if work is not given:  # a task that is cancelled before it starts never awaits it
            task.add_done_callback(lambda _: given.close())
        return task


async def _without_exit(work: Coroutine[Any, Any, Any]) -> Any:
    try:
        return await work
    except SystemExit as error:
        raise _ordinary(error) from None


@contextmanager
def _exits_contained() -> Iterator[None]:
    """The loop may be the application's, so it has our factory only while hooks are running."""
    loop = asyncio.get_running_loop()
    found: Any = loop.get_task_factory()
    factory = found if isinstance(found, _TaskFactory) else _TaskFactory(found)
    loop.set_task_factory(factory)
    factory.hooks += 1
    try:
        yield
    finally:
        factory.hooks -= 1
        if not factory.hooks and loop.get_task_factory() is factory:
            loop.set_task_factory(factory.earlier)


def _unpacked(result: Any, error: Exception | None) -> Any:
    if error is not None:
        raise error
    return result


def _ordinary(error: BaseException) -> Exception:
    if isinstance(error, Exception) and not isinstance(error, StopIteration):
        return error
    return RuntimeError(described(error))


def is_cancellation(error: BaseException) -> bool:
    """Whether the running task is being stopped, as opposed to code in it having failed."""
    if isinstance(error, asyncio.CancelledError):
        task = asyncio.current_task()
        return task is None or task.cancelling() > 0
    return isinstance(error, GeneratorExit | KeyboardInterrupt)


def described(error: BaseException) -> str:
    with suppress(Exception):  # even its __str__ may be broken
        if message := str(error):
            return f"{type(error).__name__}: {message}"
    return type(error).__name__
