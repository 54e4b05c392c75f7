"""Users' own code, named in the configuration or passed in."""

import asyncio
import inspect
import pkgutil
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextvars import copy_context
from pathlib import Path
from typing import Any

from retryledger.adapters.config.kinds import Hook
from retryledger.domain.errors import InvalidInput


def load_hook(hook: Hook, code_dir: Path | None) -> Callable[..., Any]:
    if not isinstance(hook, str):
        return hook
    if code_dir and str(code_dir) not in sys.path:
        sys.path.insert(0, str(code_dir))
    try:
        found: Callable[..., Any] = pkgutil.resolve_name(hook)
    except Exception as error:
        raise InvalidInput(f"cannot load {hook!r}: {described(error)}") from None
    if not callable(found):
        raise InvalidInput(f'{hook!r} is not a function; write "module:function"')
    return found


async def call(hook: Callable[..., Any], argument: object) -> Any:
    """Await a coroutine function; run any other on a thread, where it cannot block the loop."""
    if inspect.iscoroutinefunction(hook):
        return await hook(argument)
    future: Future[Any] = Future()

    def run() -> None:
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(hook(argument))
            except BaseException as error:  # even sys.exit() is only this hook's failure
                fit = isinstance(error, Exception) and not isinstance(error, StopIteration)
                future.set_exception(error if fit else RuntimeError(described(error)))

    # A daemon, not a pool: one that hangs must hold up neither the others nor the exit.
    threading.Thread(target=copy_context().run, args=[run], daemon=True).start()
    result = await asyncio.wrap_future(future)
    return await result if inspect.isawaitable(result) else result


def described(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}" if str(error) else type(error).__name__
