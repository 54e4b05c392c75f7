"""What guards have seen and not yet stored. Any thread adds to it, and the recorder's stores it."""

import time
from collections import deque
from collections.abc import Callable
from datetime import datetime
from typing import Any, TypeVar

from retryledger.adapters.config.settings import Config
from retryledger.adapters.logger import log
from retryledger.adapters.store.unit_of_work import Transaction
from retryledger.guarding import counts
from retryledger.guarding.batch import Batch, Warned
from retryledger.guarding.call import Call, Stop
from retryledger.guarding.memory import Known

T = TypeVar("T")
Write = Callable[[Callable[[Transaction], Any]], Any]

MOST_WAITING = 50_000
_PER_COMMIT = 200
# Counts wait up to this many seconds to have this many calls each, so that a call costs few bytes.
_COUNTS_WAIT, _CALLS_A_ROW = 10.0, 25


class Backlog:
    def __init__(self, config: Config, known: Known) -> None:
        self.warned: deque[Warned] = deque()
        self.stopped: deque[tuple[Stop, datetime, bool]] = deque(maxlen=MOST_WAITING)
        """Each call that was slowed, held or refused, and whether it then succeeded."""
        self._config = config
        self._known = known
        self._ended: deque[Call] = deque()
        self._replies: list[Call] = []
        self._counts = counts.Counts()
        self._dropped = self._lately = 0
        self._counted_at = time.monotonic()

    def add(self, call: Call) -> None:
        if len(self._ended) < MOST_WAITING or call.recorded:
            self._ended.append(call)
        else:
            self._dropped += 1

    def size(self) -> int:
        return len(self._ended) + len(self._replies) + self._counts.calls

    def sort(self) -> None:
        """A call that no job or limit has to hear of needs only to be counted."""
        self._lately += len(self._ended) + len(self.stopped)
        for stop in take(self.stopped):
            self._counts.add_stop(*stop)
        for call in take(self._ended):
            is_news = call.stored or call.recorded or call.id in self._known.jobs
            if not is_news and call.is_routine and len(self._counts.rows) < MOST_WAITING:
                self._counts.add(call)
            elif len(self._replies) < MOST_WAITING or call.recorded:
                self._replies.append(call)
            else:
                self._dropped += 1

    def store_replies(self, write: Write) -> bool:
        """Returns whether there were any."""
        has_any = bool(self._replies or self.warned)
        while self._replies or self.warned:
            calls, warned = self._replies[:_PER_COMMIT], list(self.warned)
            batch, routine = write(lambda t: self._record(t, calls, warned))  # noqa: B023
            self._known.learn(batch.jobs)
            for call in routine:
                self._counts.add(call)
            del self._replies[: len(calls)]
            take(self.warned, len(warned))
            _release(calls)
        return has_any

    def are_counts_due(self) -> bool:
        is_quiet, self._lately = not self._lately, 0
        is_dense = self._counts.calls >= _CALLS_A_ROW * len(self._counts.rows) > 0
        return is_quiet or is_dense or time.monotonic() - self._counted_at >= _COUNTS_WAIT

    def store_counts(self, write: Write) -> bool:
        """Returns whether there were any."""
        if has_any := bool(self._counts.rows or self._counts.stops):
            write(lambda t: counts.store(t, self._counts.sightings(), self._counts.stops))
            self._counts.clear()
        self._counted_at = time.monotonic()
        if dropped := self._dropped:
            self._dropped, why = 0, "the store could not take them"
            log("warning", "guard", "store", decision="not stored", reason=why, calls=dropped)
        return has_any

    def release_callers(self) -> None:
        """Nobody need wait for a reply that the store has just failed to take."""
        _release(self._replies)

    def drop(self) -> None:
        self.release_callers()
        self._dropped += len(self._replies) + self._counts.calls
        self._replies = []
        self._counts.clear()
        self.warned.clear()

    def _record(
        self, transaction: Transaction, calls: list[Call], warned: list[Warned]
    ) -> tuple[Batch, list[Call]]:
        """Returns the calls that turn out to need only a count."""
        batch = Batch(transaction, self._config, calls, [each.id for each in warned])
        jobless = [call for call in calls if not batch.leave(call, call.stored)]
        for each in warned:
            batch.name(each)
        batch.save()
        sent = [call for call in jobless if call.reply and not call.reply.unsent]
        failed = (counts.sighting(call) for call in sent if not call.is_routine)
        counts.store(transaction, failed, {})
        return batch, [call for call in sent if call.is_routine]


def take(queue: deque[T], count: int | None = None) -> list[T]:
    return [queue.popleft() for _ in range(len(queue) if count is None else count)]


def _release(calls: list[Call]) -> None:
    for call in calls:
        if call.recorded and not call.recorded.done():
            call.recorded.set_result(None)
