"""Puts a Timeline behind time.sleep and the monotonic clocks, wherever they are referred to.

Code keeps references of its own: `from time import sleep`, `def wait(now=time.monotonic)`,
`Retrying(sleep=time.sleep)`, `partial(time.sleep, 60)`, a class's attribute. The garbage collector
knows who holds one.
"""

import gc
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from types import CellType, FunctionType, MemberDescriptorType
from typing import Any

from retryledger.testing.timeline import Timeline

_NAMES = ("sleep", "monotonic", "monotonic_ns", "perf_counter", "perf_counter_ns")


class _Replacement:
    """The same object serves every run, since a client may keep it beyond its own."""

    __slots__ = ("__name__", "original")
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
        # A tuple of defaults is changed through its function, and a class's dictionary through it.
        inner = [each for each in holders if type(each) is tuple or _is_of_a_class(each)]
        holders += gc.get_referrers(*inner)
        for holder in holders:
            for assign, old, new in _references(holder):
                undo.callback(assign, old)
                assign(new)
        del holders, inner
        yield


def _references(holder: Any) -> Iterator[tuple[Callable[[Any], None], Any, Any]]:
    """For each reference that can be changed: how to, what it is, and what it should be."""
    old: Any
    if isinstance(holder, FunctionType):
        if old := holder.__defaults__:
            yield partial(setattr, holder, "__defaults__"), old, tuple(map(_replaced, old))
    elif isinstance(holder, CellType):
        old = holder.cell_contents
        yield partial(setattr, holder, "cell_contents"), old, _replaced(old)
    elif type(holder) is staticmethod:
        old = holder.__func__
        yield partial(staticmethod.__init__, holder), old, _replaced(old)
    elif type(holder) is partial:
        old = (holder.func, holder.args, holder.keywords, vars(holder))
        yield holder.__setstate__, old, (_replaced(holder.func), *old[1:])  # type: ignore[attr-defined]
    elif not isinstance(holder, _Replacement):
        for assign, old in _attributes(holder):
            if id(old) in _REPLACEMENTS:
                yield assign, old, _replaced(old)


def _attributes(holder: Any) -> Iterator[tuple[Callable[[Any], None], Any]]:
    """Of a class, a dictionary or an object: how to set each, and its value."""
    if isinstance(holder, type):
        for name, value in list(vars(holder).items()):
            yield partial(type.__setattr__, holder, name), value
        return
    names = holder if type(holder) is dict else {}
    with suppress(AttributeError):
        names = object.__getattribute__(holder, "__dict__")
    # A class caches its attributes, so its dictionary must not be changed behind its back.
    if type(names) is dict and not _is_of_a_class(names):
        for name, value in list(names.items()):
            yield partial(names.__setitem__, name), value
    for kind in type(holder).__mro__:
        for slot in vars(kind).values() if "__slots__" in vars(kind) else ():
            if isinstance(slot, MemberDescriptorType):
                with suppress(AttributeError):  # it is not set
                    yield partial(slot.__set__, holder), slot.__get__(holder)


def _is_of_a_class(holder: object) -> bool:
    return type(holder) is dict and "__module__" in holder


def _replaced(value: object) -> object:
    return _REPLACEMENTS.get(id(value), value)
