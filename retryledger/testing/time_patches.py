"""Puts a Timeline behind time.sleep and the monotonic clocks, wherever they are referred to.

Code keeps references of its own: `from time import sleep`, `def wait(now=time.monotonic)`,
`Retrying(sleep=time.sleep)`. The garbage collector knows who holds one.
"""

import gc
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from types import CellType, FunctionType
from typing import Any

from retryledger.testing.timeline import Timeline

_NAMES = ("sleep", "monotonic", "monotonic_ns", "perf_counter", "perf_counter_ns")


class _Replacement:
    """The same object serves every run, since a client may keep it beyond its own."""

    __slots__ = ("__name__", "original")  # with no dictionary, its own reference is left alone
    timeline: Timeline | None = None

    def __init__(self, name: str) -> None:
        self.__name__, self.original = name, getattr(time, name)

    def __call__(self, *args: float) -> Any:
        timeline = self.timeline
        if timeline is None or not timeline.in_client():
            return self.original(*args)
        if self.__name__.endswith("_ns"):
            return self.original() + int(timeline.skipped * 10**9)
        if self.__name__ != "sleep":
            return self.original() + timeline.skipped
        (seconds,) = args
        if not seconds > 0:
            self.original(seconds)  # which refuses what is not a length of time
        return timeline.sleep(seconds)


_REPLACEMENTS = {id(each.original): each for each in map(_Replacement, _NAMES)}


@contextmanager
def time_functions(timeline: Timeline) -> Iterator[None]:
    with ExitStack() as undo:
        _Replacement.timeline = timeline
        undo.callback(setattr, _Replacement, "timeline", None)
        holders = gc.get_referrers(*(each.original for each in _REPLACEMENTS.values()))
        holders += gc.get_referrers(*(each for each in holders if type(each) is tuple))
        for holder in holders:
            for assign, old, new in _references(holder):
                undo.callback(assign, old)
                assign(new)
        del holders
        yield


def _references(holder: Any) -> Iterator[tuple[Callable[[Any], None], Any, Any]]:
    """For each reference that can be changed: how to, what it is, and what it should be."""
    if isinstance(holder, FunctionType):
        if old := holder.__defaults__:
            yield partial(setattr, holder, "__defaults__"), old, tuple(map(_replaced, old))
    elif isinstance(holder, CellType):
        old = holder.cell_contents
        yield partial(setattr, holder, "cell_contents"), old, _replaced(old)
    else:
        names = holder if type(holder) is dict else {}
        with suppress(AttributeError):
            names = object.__getattribute__(holder, "__dict__")
        # A class caches its attributes, so its dictionary must not be changed behind its back.
        if type(names) is dict and "__module__" not in names:
            for name, old in list(names.items()):
                if id(old) in _REPLACEMENTS:
                    yield partial(names.__setitem__, name), old, _replaced(old)


def _replaced(value: object) -> object:
    return _REPLACEMENTS.get(id(value), value)
