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
from contextlib import suppress
from datetime import UTC, datetime
from queue import Empty, SimpleQueue
from typing import Any, TypeVar

from retryledger.adapters.clients.replies import NOT_SENT
from retryledger.adapters.config.settings import Config
from retryledger.adapters.logger import log
from retryledger.adapters.store import guard_state
from retryledger.adapters.store.store import Clock, Store
from retryledger.adapters.store.unit_of_work import Transaction
from retryledger.domain.commands.guard import Refusal, Try
from retryledger.domain.errors import RetryLedgerError, StoreError
from retryledger.domain.guard import Mode
from retryledger.domain.job import Job
from retryledger.domain.policy import Policy
from retryledger.domain.time import after, utc
from retryledger.guarding import batch, process_hooks
from retryledger.guarding.backlog import Backlog, take
from retryledger.guarding.call import Call
from retryledger.guarding.memory import MOST_KNOWN, Known, StandIn

T = TypeVar("T")
Answer = Future[Refusal | Try | None]
"""None means that the store is down."""

# Seconds between looks at the store, between tries at one that is down, and between clearings.
_TICK, _TRY_AGAIN, _CLEAR_EVERY = 0.5, 2.0, 60.0
_TRANSACTION_TIMEOUT = 5.0
# A commit may become visible this long after the time that it bears.
_LATEST_COMMIT = 2 * _TRANSACTION_TIMEOUT
# How long a silent store may keep a reader waiting, a program from ending, and one in an outage.
_FLUSH_TIMEOUT, _PATIENCE_AT_THE_END, _LAST_CHANCE = 10.0, 3.0, 0.5


class Recorder:
    """open_store: called on the thread, since opening a store may block."""

    def __init__(
        self, config: Config, open_store: Callable[[], Store], clock: Clock | None
    ) -> None:
        self.config = config
        self.known = Known()
        self.mode: Mode = "enforce"
        """The ledger's."""
        self.secret: bytes | None = None
        self.policies: dict[str, Policy] = {}
        """Those of the kinds that are guarded in this process."""
        self.sweeps: list[Callable[[], None]] = []
        """Called at each tick, to let go of what is old."""
        self.after_close: Callable[[], None] | None = None
        self._open_store = open_store
        self._clock = clock
        self._offset = 0.0
        self._heard_at: datetime | None = None
        self.start_afresh()
        process_hooks.watch(self)

    def start_afresh(self) -> None:
        """Also run in a forked child, which has no thread and must not store its parent's calls."""
        self._reported_unstored = 0
        self.is_ready = False
        """Whether calls may go by what is `known`, with no wait for a first look at the store."""
        self.is_down = False
        self.known.lock = threading.Lock()
        self.backlog = Backlog(self.config, self.known)
        self.stand_in = StandIn(self.config, self.known, self.now)
        self._lock = threading.RLock()  # a signal's handler may make a call, or end the process
        self._wake: SimpleQueue[None] = SimpleQueue()  # unlike an Event, it is reentrant
        self._thread: threading.Thread | None = None
        self._stopping = False
        self._asking: deque[tuple[Call, Answer]] = deque()
        self._flushes: deque[Future[None]] = deque()
        self._loops: dict[str, tuple[float, Job | None]] = {}
        self._due = dict.fromkeys((_TICK, _TRY_AGAIN, _CLEAR_EVERY), 0.0)

    # For callers

    def time(self) -> float:
        """The store's time, which on PostgreSQL is another machine's."""
        return utc(self._clock()).timestamp() if self._clock else time.time() + self._offset

    def now(self) -> datetime:
        return datetime.fromtimestamp(self.time(), UTC)

    def catch_up(self) -> Future[None]:
        """Have everything so far stored, and the news of other processes read."""
        done: Future[None] = _pending()
        self._flushes.append(done)
        self.rouse()
        return done

    def ask(self, call: Call) -> Answer:
        answer: Answer = _pending()
        self._asking.append((call, answer))
        self.rouse()
        return answer

    def add(self, call: Call) -> None:
        """Have a call that has ended stored with the next batch."""
        self.backlog.add(call)
        if self._thread is None:
            self.rouse()

    def add_now(self, call: Call) -> Future[None]:
        call.recorded = recorded = _pending()
        self.backlog.add(call)
        self.rouse()
        return recorded

    def withdraw(self, call: Call) -> None:
        """Give back whatever the store may still grant to a call that will not be made."""
        call.gave_up, call.reply = True, NOT_SENT
        self.add_now(call)

    def loop_job(self, id: str) -> Job | None:
        """The job of a loop that is being slowed, as of the last look."""
        _, job = self._loops.get(id, (0, None))
        self._loops[id] = time.monotonic(), job
        return job

    def mark_down(self, cause: str) -> None:
        if not self.is_down:
            self.is_down = self.is_ready = True
            log("warning", "guard", "store", decision="go on in memory", reason=cause)

    def flush(self, timeout: float = _FLUSH_TIMEOUT) -> None:
        """Wait until everything so far is stored, or the store has been silent for this long."""
        if self._thread or self.backlog.size():
            done, left = self.catch_up(), self.backlog.size()
            while self._thread and wait([done], timeout).not_done:
                if left <= (left := self.backlog.size()):
                    return self.mark_down(f"it took more than {timeout:g} s to take the last calls")
        return None

    def close(self) -> None:
        """A later call starts the thread again."""
        self.flush(_LAST_CHANCE if self.is_down else _PATIENCE_AT_THE_END)
        thread = self._thread
        self.stop_soon()
        if thread and not self.is_down:
            thread.join(_TICK)  # it goes on if another thread is still making calls
            if self.after_close and not thread.is_alive():
                self.after_close()
        # It is closed again when the process exits.
        if self.is_down and (calls := self.backlog.size()) > self._reported_unstored:
            why, self._reported_unstored = "the store is down", calls
            log("warning", "guard", "close", decision="not stored", reason=why, calls=calls)

    def stop_soon(self) -> None:
        self._stopping = True
        self._wake.put(None)

    def rouse(self) -> None:
        with self._lock:
            self._stopping = False
            self._wake.put(None)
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
            with suppress(Empty):
                self._wake.get(timeout=_TICK)
                while True:
                    self._wake.get_nowait()
            self._round()
            with self._lock:
                if self._stopping and self._wake.empty():
                    self._thread, self.is_ready = None, False
                    return

    def _round(self) -> None:
        flushes, asking = take(self._flushes), take(self._asking)
        is_flush = bool(flushes) or self._stopping
        is_tick = self._has_come(_TICK) or is_flush
        for sweep in list(self.sweeps) if is_tick else ():
            sweep()
        self.backlog.sort()
        answers: dict[Call, Refusal | Try] = {}
        if not self.is_down or is_flush or self._has_come(_TRY_AGAIN):
            try:
                self._store_backlog(is_tick, is_flush)  # first, since it may change the answers
                answers = self._look([call for call, _ in asking if not call.gave_up], is_tick)
            except Exception as error:  # whatever it is, the program's calls have to go on
                self.mark_down(str(error) if isinstance(error, RetryLedgerError) else repr(error))
                if not isinstance(error, StoreError):  # the same calls would only fail again
                    self.backlog.drop()
        self.backlog.release_callers()
        for call, answer in asking:
            if isinstance(tried := answers.get(call), Try):
                call.stored = tried
            answer.set_result(answers.get(call))
        for done in flushes:
            done.set_result(None)

    def _store_backlog(self, is_tick: bool, is_flush: bool) -> None:
        started = time.monotonic()
        has_written = self.backlog.store_replies(self._write)
        if is_flush or (is_tick and self.backlog.are_counts_due()):
            has_written |= self.backlog.store_counts(self._write)
        limit = min((policy.store_timeout for policy in list(self.policies.values())), default=1)
        # Only a write shows that it is back, since a locked or full store can still be read.
        if self.is_down and has_written and time.monotonic() - started < limit:
            self.is_down = False
            self.stand_in.close()
            log("warning", "guard", "store", decision="use it again", reason="it answers")

    def _look(self, asking: list[Call], is_tick: bool) -> dict[Call, Refusal | Try]:
        """Most questions need no write, and neither does hearing of other processes."""
        if is_tick:
            self._read(self._hear)
        answers: dict[Call, Refusal | Try] = {}
        for run in (self._read, self._write):
            if left := [call for call in asking if call not in answers]:
                done = run(lambda transaction: batch.answer(transaction, self.config, left))
                self.known.learn(done.jobs)
                answers |= done.answers
        if is_tick and self._has_come(_CLEAR_EVERY):
            policies = dict(self.policies)
            if idle := self._read(lambda transaction: batch.idle_jobs(transaction, policies)):
                self._write(lambda transaction: batch.finish(transaction, idle))
        return answers

    def _hear(self, transaction: Transaction) -> None:
        session, now = transaction.session, transaction.now
        self._offset = now.timestamp() - time.time()
        self.mode, self.secret = guard_state.mode(session), transaction.secret
        since = self._heard_at and after(min(self._heard_at, now), -_LATEST_COMMIT)
        self.known.hear(guard_state.news(session, since, MOST_KNOWN))
        self._heard_at = now
        loops = self._loops.copy()
        jobs = transaction.jobs(loops)
        for id, (used_at, _) in loops.items():
            if time.monotonic() - used_at < _CLEAR_EVERY:
                self._loops[id] = used_at, jobs.get(id)
            else:
                del self._loops[id]

    def _read(self, work: Callable[[Transaction], T]) -> T:
        store = self._open_store()
        return store.read(work, timeout=_TRANSACTION_TIMEOUT, give_up=lambda: self.is_down)

    def _write(self, work: Callable[[Transaction], T]) -> T:
        store = self._open_store()
        return store.write(work, timeout=_TRANSACTION_TIMEOUT, give_up=lambda: self.is_down)

    def _has_come(self, interval: float) -> bool:
        has_come = time.monotonic() >= self._due[interval]
        if has_come:
            self._due[interval] = time.monotonic() + interval
        return has_come


def _pending() -> Future[Any]:
    future: Future[Any] = Future()
    future.set_running_or_notify_cancel()  # so that a waiter which is cancelled cannot cancel it
    return future
