"""The thread that does all of a ledger's guards' work in the store.

Callers never touch the store. They hand this thread a call and, if they need an answer, wait a
limited time for it. So a store that hangs cannot hang them, and the calls of many threads and
tasks share one commit.
"""

import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, wait
from datetime import UTC, datetime
from typing import Any, TypeVar

from retryledger.adapters.config.settings import Config
from retryledger.adapters.logger import log
from retryledger.adapters.store import guard_state
from retryledger.adapters.store.store import Clock
from retryledger.adapters.store.unit_of_work import Transaction
from retryledger.domain.commands.guard import Refusal, Try
from retryledger.domain.errors import StoreError, StoreUnavailable
from retryledger.domain.policy import Policy
from retryledger.domain.time import to_micros, utc
from retryledger.guarding import process_hooks
from retryledger.guarding.batch import Batch
from retryledger.guarding.call import Call
from retryledger.guarding.memory import MOST_FAILING, MOST_KEPT, Memory
from retryledger.guarding.sightings import Refused, Tally
from retryledger.services.context import Context

T = TypeVar("T")
Answer = Future[Refusal | Try | None]
"""None means that the store is down."""

# Seconds between the stores of healthy calls, of refusals, and between clearings of idle state.
CALLS_EVERY, REFUSALS_EVERY, CLEAR_EVERY = 0.5, 10.0, 60.0
MOST_WAITING = 50_000
_PER_COMMIT = 2_000
_MOST_TALLIES = 1_000
_TRANSACTION_TIMEOUT = 5.0
_FLUSH_TIMEOUT = 10.0
# A program that ends during an outage gives the store one short last chance.
_LAST_CHANCE = 2.0


class Recorder:
    """open_context: called on the thread, since opening a store may block."""

    def __init__(
        self, config: Config, open_context: Callable[[], Context], clock: Clock | None
    ) -> None:
        self.config = config
        self.memory = Memory(config)
        self.policies: dict[str, Policy] = {}
        """Those of the kinds that are guarded in this process."""
        self._open_context = open_context
        self._clock = clock
        self._offset = 0.0
        self.start_afresh()
        process_hooks.watch(self)

    def start_afresh(self) -> None:
        """Also run in a forked child, which has no thread and must not store its parent's calls."""
        self.is_current = False
        """Whether `memory` is being kept up to date with the store."""
        self.is_down = False
        self.memory.lock = threading.Lock()
        self._lock = threading.Lock()
        self._wake = threading.Event()
        self._thread: threading.Thread | None = None
        self._stopping = False
        self._asking: deque[tuple[Call, Answer]] = deque()
        self._ended: deque[Call] = deque()
        self._flushes: deque[Future[None]] = deque()
        self._refused: dict[Refused, Tally] = {}
        self._is_awaited = False
        self._in_hand = self._dropped = 0
        self._heard_at: int | None = None
        self._due = dict.fromkeys((CALLS_EVERY, REFUSALS_EVERY, CLEAR_EVERY), 0.0)

    # For callers

    def time(self) -> float:
        """The store's time, which on PostgreSQL is another machine's."""
        return utc(self._clock()).timestamp() if self._clock else time.time() + self._offset

    def now(self) -> datetime:
        return datetime.fromtimestamp(self.time(), UTC)

    def ask(self, call: Call) -> Answer:
        answer: Answer = _pending()
        self._asking.append((call, answer))
        self._rouse()
        return answer

    def add(self, call: Call) -> None:
        """Have a call that has ended stored with the next batch."""
        waiting = len(self._ended)
        if waiting >= MOST_WAITING and call.stored is None and call.recorded is None:
            self._dropped += 1
            return
        self._ended.append(call)
        if waiting == _PER_COMMIT or self._thread is None:
            self._rouse()

    def add_now(self, call: Call) -> Future[bool]:
        call.recorded = recorded = _pending()
        self.add(call)
        self._is_awaited = True
        self._rouse()
        return recorded

    def count(self, refused: Refused, tally: Tally) -> None:
        with self._lock:
            if refused not in self._refused and len(self._refused) >= _MOST_TALLIES:
                # Past this many URLs, only the host is told apart.
                refused = refused._replace(url="/".join(refused.url.split("/", 3)[:3]) + "/")
                if refused not in self._refused and len(self._refused) >= 2 * _MOST_TALLIES:
                    return
            first_at, calls = self._refused.get(refused, (tally.first_at, 0))
            self._refused[refused] = Tally(first_at, calls + tally.calls)

    def mark_down(self, cause: str) -> None:
        if not self.is_down:
            self.is_down = True
            log("warning", "guard", "store", decision="go on in memory", reason=cause)

    def flush(self, timeout: float = _FLUSH_TIMEOUT) -> None:
        """Wait until everything so far is stored, or has failed to be."""
        if self._ended or self._refused or self._thread:
            done: Future[None] = _pending()
            self._flushes.append(done)
            self._rouse()
            if self._thread and wait([done], timeout).not_done:
                self.mark_down(f"it took more than {timeout:g} s to take the last calls")

    def close(self) -> None:
        """A later call starts the thread again."""
        self.flush(_LAST_CHANCE if self.is_down else _FLUSH_TIMEOUT)
        thread = self._thread
        self.stop_soon()
        if thread:
            thread.join(CALLS_EVERY)  # it goes on if another thread is still making calls
        if self.is_down and (calls := len(self._ended) + self._in_hand):
            why = "the store is down"
            log("warning", "guard", "close", decision="not stored", reason=why, calls=calls)

    def stop_soon(self) -> None:
        self._stopping = True
        self._wake.set()

    def _rouse(self) -> None:
        with self._lock:
            self._stopping = False
            self._wake.set()
            if self._thread is None:
                self._start_thread()

    def _start_thread(self) -> None:
        thread = threading.Thread(target=self._run, name="retryledger-guard", daemon=True)
        try:
            thread.start()
        except RuntimeError as error:  # the interpreter is ending, or has too many threads
            self.mark_down(str(error))
            self._asking.clear()
        else:
            self._thread = thread
            process_hooks.close_at_exit()

    # On the thread

    def _run(self) -> None:
        while True:
            self._wake.wait(CALLS_EVERY)
            self._wake.clear()
            self._work()
            with self._lock:
                if self._stopping and not (self._asking or self._flushes or self._is_awaited):
                    self._thread, self.is_current = None, False
                    return

    def _work(self) -> None:
        flushes = _take(self._flushes)
        is_last = bool(flushes) or self._stopping
        is_awaited, self._is_awaited = self._is_awaited, False
        is_due = self._has_come(CALLS_EVERY) or len(self._ended) >= _PER_COMMIT
        left = len(self._ended) if is_last or is_awaited or is_due else 0
        refused: dict[Refused, Tally] = {}
        if is_last or self._has_come(REFUSALS_EVERY):
            with self._lock:
                refused, self._refused = self._refused, {}
        while True:
            ended = _take(self._ended, min(left, _PER_COMMIT))
            left -= len(ended)
            asking = [] if left else _take(self._asking)  # earlier replies may change the answers
            self._in_hand = len(ended)
            is_stored = self._try_batch(ended, refused, asking)
            self._in_hand = 0
            if not is_stored or not left:
                break
            refused = {}
        for done in flushes:
            done.set_result(None)

    def _try_batch(
        self, ended: list[Call], refused: dict[Refused, Tally], asking: list[tuple[Call, Answer]]
    ) -> bool:
        started = time.monotonic()
        calls = [call for call, _ in asking if not call.gave_up]
        try:
            answers = self._store_batch(ended, refused, calls)
        except Exception as error:  # whatever it is, the program's calls have to go on
            self.mark_down(str(error) if isinstance(error, StoreError) else repr(error))
            self._put_back(ended, refused, keep=isinstance(error, StoreUnavailable))
            for _, answer in (*asking, *_take(self._asking)):
                answer.set_result(None)
            return False
        self.is_current = True
        limit = min((policy.store_timeout for policy in list(self.policies.values())), default=1)
        # Only a write shows that it is back, since a locked or full store can still be read.
        if self.is_down and (ended or refused) and time.monotonic() - started < limit:
            self.is_down = False
            log("warning", "guard", "store", decision="use it again", reason="it answers")
        _tell(ended, True)
        for call, answer in asking:
            if isinstance(tried := answers.get(call), Try):
                call.stored = tried
            answer.set_result(answers.get(call))
        self._report(refused)
        return True

    def _store_batch(
        self, ended: list[Call], refused: dict[Refused, Tally], asking: list[Call]
    ) -> dict[Call, Refusal | Try]:
        store, policies = self._open_context().store, dict(self.policies)
        must_clear = self._has_come(CLEAR_EVERY)
        answers: dict[Call, Refusal | Try] = {}

        def read(transaction: Transaction) -> tuple[Batch, bool]:
            batch = self._begin(transaction)
            for call in asking:
                batch.answer(call, may_write=False)
            return batch, must_clear and batch.has_idle_state(policies)

        def write(transaction: Transaction) -> Batch:
            batch = self._begin(transaction)
            batch.record(ended, refused)
            for call in asking:
                if call not in answers:
                    batch.answer(call, may_write=True)
            batch.save()
            if must_clear:
                batch.clear_idle_state(policies)
            return batch

        if not ended and not refused:  # a refusal needs no write, and neither does an idle look
            batch, must_clear = store.read(read, timeout=_TRANSACTION_TIMEOUT)
            self.memory.learn(batch.standings)
            answers |= batch.answers
        if ended or refused or must_clear or len(answers) < len(asking):
            batch = store.write(write, timeout=_TRANSACTION_TIMEOUT)
            self.memory.learn(batch.standings)
            answers |= batch.answers
        return answers

    def _begin(self, transaction: Transaction) -> Batch:
        """Catch up with other processes."""
        session, since = transaction.session, self._heard_at
        self._offset = transaction.now.timestamp() - time.time()
        self.memory.hear(
            guard_state.job_news(session, since, MOST_FAILING),
            guard_state.circuit_news(session, since, MOST_KEPT),
        )
        self._heard_at = guard_state.latest_change(session, to_micros(transaction.now))
        return Batch(transaction, self.config, self.memory)

    def _put_back(self, ended: list[Call], refused: dict[Refused, Tally], *, keep: bool) -> None:
        _tell([*ended, *list(self._ended)], False)
        if keep:
            self._ended.extendleft(reversed(ended))
            for each in refused.items():
                self.count(*each)
        else:
            self._dropped += len(ended)

    def _report(self, refused: dict[Refused, Tally]) -> None:
        for (kind, url, reason, enforced), (_, calls) in refused.items():
            decision = "refused" if enforced else "would refuse"
            more: dict[str, Any] = {"kind": kind, "url": url, "calls": calls}
            log("warning", "guard", "call", decision=decision, reason=reason, **more)
        if dropped := self._dropped:
            self._dropped = 0
            why = "the store could not take them"
            log("warning", "guard", "store", decision="not stored", reason=why, calls=dropped)

    def _has_come(self, interval: float) -> bool:
        has_come = time.monotonic() >= self._due[interval]
        if has_come:
            self._due[interval] = time.monotonic() + interval
        return has_come


def _pending() -> Future[Any]:
    future: Future[Any] = Future()
    future.set_running_or_notify_cancel()  # so that a waiter which is cancelled cannot cancel it
    return future


def _take(queue: deque[T], count: int | None = None) -> list[T]:
    return [queue.popleft() for _ in range(len(queue) if count is None else count)]


def _tell(ended: list[Call], is_stored: bool) -> None:
    for call in ended:
        if call.recorded and not call.recorded.done():
            call.recorded.set_result(is_stored)
