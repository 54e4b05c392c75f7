"""A guard around any call, as a context manager or a decorator."""

import functools
import inspect
import threading
from collections.abc import Callable
from typing import Any, TypeVar, cast

from retryledger.adapters.clients import replies
from retryledger.domain.errors import InvalidInput
from retryledger.domain.guard import keyed_id
from retryledger.guarding import waiting
from retryledger.guarding.call import Call
from retryledger.guarding.checker import Checker
from retryledger.guarding.client_guard import Key
from retryledger.guarding.waiting import Waits

F = TypeVar("F", bound=Callable[..., Any])


class _NotStarted(InvalidInput):
    """The call was never made, so it is not counted."""


class Attempt:
    """Entering it raises NotDue if the call may not be made yet. Any exception is a failure.

    One Attempt may be entered by many threads and tasks at once.
    """

    def __init__(self, checker: Checker, name: str, key: Key, owner: object) -> None:
        self._checker = checker
        self._name = name
        self._key = key
        self._owner = owner
        self._entered: list[tuple[object, Call]] = []

    def __enter__(self) -> None:
        call = self._call()
        if waits := self._checker.before(call):
            waiting.run(waits)
        self._push(call)

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if waits := self._after(error):
            waiting.run(waits)

    async def __aenter__(self) -> None:
        call = self._call()
        if waits := self._checker.before(call):
            await waiting.run_async(waits)
        self._push(call)

    async def __aexit__(self, _: object, error: BaseException | None, __: object) -> None:
        if waits := self._after(error):
            await waiting.run_async(waits)

    def __call__(self, function: F) -> F:
        """A `key` that is a function is given the arguments of each call."""
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise InvalidInput("a generator fails only when it is read; use `with` inside it")

        def attempt(args: Any, options: Any) -> Attempt:
            key = self._key(*args, **options) if callable(self._key) else self._key
            return Attempt(self._checker, self._name, key, self._owner)

        @functools.wraps(function)
        def guarded(*args: Any, **options: Any) -> Any:
            with attempt(args, options):
                result = function(*args, **options)
                if inspect.iscoroutine(result):
                    result.close()
                    raise _NotStarted(
                        "the function returns a coroutine, which fails only when it is awaited; "
                        "decorate an `async def` that awaits it, or use `async with`"
                    )
                return result

        @functools.wraps(function)
        async def guarded_async(*args: Any, **options: Any) -> Any:
            async with attempt(args, options):
                return await function(*args, **options)

        return cast(F, guarded_async if inspect.iscoroutinefunction(function) else guarded)

    def _call(self) -> Call:
        if callable(self._key):
            raise InvalidInput("a key can be a function only when `attempt` is a decorator")
        name, key = self._name, None if self._key is None else str(self._key)
        url = f"attempt://{name.replace(':', '.')}/"
        id, started = keyed_id(name, key or ""), self._checker.recorder.time()
        return Call(id, name, None, url, key, self._checker.policy, started, key is not None)

    def _push(self, call: Call) -> None:
        self._entered.append((_caller(), call))

    def _after(self, error: BaseException | None) -> Waits | None:
        # A framework may leave on another thread or task than it entered on.
        caller, entered = _caller(), self._entered[::-1]
        entry = next((each for each in entered if each[0] == caller), entered[0])
        self._entered.remove(entry)
        if isinstance(error, _NotStarted):
            return self._checker.after(entry[1], replies.NOT_SENT)
        reply = replies.SUCCESS if error is None else replies.of_any_error(error)
        return self._checker.after(entry[1], reply)


def _caller() -> object:
    return waiting.current_task() or threading.get_ident()
