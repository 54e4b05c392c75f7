"""A guard around any call, as a context manager or a decorator."""

import functools
import inspect
import threading
from collections.abc import Callable
from typing import Any, TypeVar, cast

from retryledger.adapters.clients import replies, tasks
from retryledger.adapters.clients.held import without_traceback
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
    """Entering it raises a NotDue if the call may not be made yet. Any exception is a failure.

    One Attempt may be entered by many threads and tasks at once.
    """

    def __init__(self, checker: Checker, key: Key, owner: object) -> None:
        self._checker = checker
        self._key = key
        self._owner = owner
        self._entered: list[tuple[object, Call | None]] = []

    def __enter__(self) -> None:
        call, waits = self._call()
        waiting.run(waits)
        self._begin(call)

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        waiting.run(self._after(error))

    async def __aenter__(self) -> None:
        call, waits = self._call()
        await waiting.run_async(waits)
        self._begin(call)

    async def __aexit__(self, _: object, error: BaseException | None, __: object) -> None:
        await waiting.run_async(self._after(error))

    def __call__(self, function: F) -> F:
        """A `key` that is a function is given the arguments of each call."""
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise InvalidInput("a generator fails only when it is read; use `with` inside it")

        def attempt(args: Any, options: Any) -> Attempt:
            key = self._key(*args, **options) if callable(self._key) else self._key
            return Attempt(self._checker, key, self._owner)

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

    def _call(self) -> tuple[Call | None, Waits | None]:
        if callable(self._key):
            raise InvalidInput("a key can be a function only when `attempt` is a decorator")
        name = self._checker.kind
        if (call := self._checker.begin(None, f"attempt://{name.replace(':', '.')}/")) is None:
            return None, None
        call.id = keyed_id(name, "" if self._key is None else str(self._key))
        call.key = None if self._key is None else call.id
        return call, self._checker.before(call)

    def _begin(self, call: Call | None) -> None:
        if call and call.refusal:
            held = self._checker.held(call)
            self._checker.refuse(call)
            if held.last and isinstance(held.sample, Exception):
                raise held.as_error(held.sample)
            raise held.not_due
        self._entered.append((_caller(), call))

    def _after(self, error: BaseException | None) -> Waits | None:
        # A framework may leave on another thread or task than it entered on.
        caller, entered, checker = _caller(), self._entered[::-1], self._checker
        entry = next((each for each in entered if each[0] == caller), entered[0])
        self._entered.remove(entry)
        if (call := entry[1]) is None:
            return None
        if error is None or isinstance(error, _NotStarted):
            return checker.after(call, replies.NOT_SENT if error else replies.SUCCESS)
        reply = replies.of_any_error(error, checker.recorder.now(), call.policy)
        waits = checker.after(call, reply)
        if isinstance(error, Exception) and (failing := checker.failing.get(call.id)):
            failing.sample = without_traceback(error)
        return waits


def _caller() -> object:
    return tasks.current() or threading.get_ident()
