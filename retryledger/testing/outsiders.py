"""The threads that were running before the client was, such as a ledger's writer.

A client may hand one of them a task and wait for it with a timeout. Skipping to that timeout
while the task is being done would fail the client for no reason.
"""

import threading
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any

from retryledger.testing.timeline import Timeline, current_frames, real_time

_PATIENCE = 2.0  # real seconds

_Place = tuple[CodeType, int]


class Outsiders:
    def __init__(self, timeline: Timeline) -> None:
        self._timeline = timeline
        ours = {*timeline.threads, threading.current_thread()}
        self._idents = [
            thread.ident
            for thread in threading.enumerate()
            if thread.ident and thread not in ours and thread.name != "stand-in"
        ]
        self._resting: set[_Place] = set()
        self._take_as_resting()

    def wait(self, glance: Callable[[], Any], timeout: float) -> Any:
        """Keep calling `glance` in real time while one of them is busy, and return its result."""
        until = real_time() + min(timeout, _PATIENCE)
        with self._timeline.working():
            while self._idents and any(map(self._is_busy, self._frames())):
                if seen := glance():
                    return seen
                if real_time() > until:
                    self._take_as_resting()
                    break
        return None

    def _take_as_resting(self) -> None:
        """Where they are now is where they wait, as in a read that nothing answers."""
        self._resting.update((frame.f_code, frame.f_lasti) for frame in self._frames())

    def _frames(self) -> list[FrameType]:
        frames = current_frames()
        return [frames[ident] for ident in self._idents if ident in frames]

    def _is_busy(self, frame: FrameType) -> bool:
        if frame.f_code is threading.Condition.wait.__code__:
            names = frame.f_locals
            # One that has been notified is busy, though it may not have woken yet.
            return names.get("waiter") not in names["self"]._waiters
        return (frame.f_code, frame.f_lasti) not in self._resting
