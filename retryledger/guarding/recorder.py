"""The thread that does all of a ledger's guards' work in the store.

Callers never touch the store. They leave this thread an errand and, if they need it done, wait a
limited time. So a store that hangs cannot hang them, and the calls of many threads and tasks share
one commit.
"""

import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from datetime import UTC, datetime
from functools import partial
from typing import TypeVar

from retryledger.adapters.config.settings import Config
from retryledger.adapters.logger import log
from retryledger.adapters.store import guard_state
from retryledger.adapters.store.store import Clock, Store
from retryledger.adapters.store.unit_of_work import Transaction
from retryledger.domain.commands.guard import catch_up
from retryledger.domain.errors import RetryLedgerError, StoreError
from retryledger.domain.guard import Mode
from retryledger.domain.policy import Policy
from retryledger.domain.time import after, utc
from retryledger.guarding import counts, process_hooks
from retryledger.guarding.batch import Errand, ErrandBatch
from retryledger.guarding.call import Call
from retryledger.guarding.memory import MOST_KNOWN, Known, MemoryLedger
from retryledger.guarding.runs import Run, Runs

T = TypeVar("T")

_PER_COMMIT = 200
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
        self.kinds: dict[str, tuple[Policy, Runs]] = {}
        """Those that are guarded in this process."""
        self.owns_store = False
        self._open_store = open_store
        self._clock = clock
        self._offset = 0.0
        self._heard_at: datetime | None = None
        self.start_afresh()
        process_hooks.watch(self)

    def start_afresh(self) -> None:
        """Also run in a forked child, which has no thread and must not store its parent's calls."""
        self.is_ready = False
        """Whether calls may go by what is `known`, with no wait for a first look at the store."""
        self.is_down = False
        self.known.lock = threading.RLock()
        self.counts = counts.Counts()
        self.stand_in = MemoryLedger(self.config, self.known, self.now)
        self._errands: list[Errand] = []
        self._unstored_at_close = 0
        self._waiters: queue.SimpleQueue[tuple[Future[None], bool]] = queue.SimpleQueue()
        self._lock = threading.RLock()  # a signal's handler may make a call, or end the process
        self._thread: threading.Thread | None = None
        self._stopping = False
        self._due = dict.fromkeys((_TICK, _TRY_AGAIN, _CLEAR_EVERY), 0.0)

    # For callers

    def time(self) -> float:
        """The store's time, which on PostgreSQL is another machine's."""
        return utc(self._clock()).timestamp() if self._clock else time.time() + self._offset

    def now(self) -> datetime:
        return datetime.fromtimestamp(self.time(), UTC)

    def add(self, call: Call) -> None:
        """Have a call that has ended stored before long."""
        is_news = call.answer or call.gave_up or call.id in self.known.jobs
        if call.is_routine and not is_news:
            self.counts.add(call)
        elif call.answer or len(self._errands) < counts.MOST_WAITING:
            self._errands.append((ErrandBatch.end, call))
        else:
            self.counts.dropped += 1
        if self._thread is None:
            self.wake()

    def do(self, errand: Errand) -> Future[None]:
        self._errands.append(errand)
        return self.wake()

    def wake(self, *, is_flush: bool = False) -> Future[None]:
        """Done once the errands so far are, or the store has failed.

        A flush also stores the counts, and reads the news of other processes.
        """
        done: Future[None] = Future()
        done.set_running_or_notify_cancel()  # so that a waiter which is cancelled cannot cancel it
        with self._lock:
            if self._thread is None:
                self._start_thread()
            self._waiters.put((done, is_flush))
        return done

    def mark_down(self, cause: str) -> None:
        if not self.is_down:
            self.is_down = self.is_ready = True
            log("warning", "guard", "store", decision="go on in memory", reason=cause)

    def flush(self, timeout: float = _FLUSH_TIMEOUT) -> None:
        """Wait until everything so far is stored, or the store has been silent for this long."""
        if self._thread or self._unstored():
            done, left = self.wake(is_flush=True), self._unstored()
            while self._thread and wait([done], timeout).not_done:
                if left <= (left := self._unstored()):
                    return self.mark_down(f"it took more than {timeout:g} s to take the last calls")
        return None

    def close(self) -> None:
        """A later call starts the thread again."""
        self.flush(_LAST_CHANCE if self.is_down else _PATIENCE_AT_THE_END)
        with self._lock:  # a thread that is still starting cannot be joined
            thread = self._thread
        self.stop_soon()
        if thread and not self.is_down:
            thread.join(_PATIENCE_AT_THE_END)
            if self.owns_store and not (self._thread or self.is_down):
                self._open_store().close()  # which leaves SQLite one file
        # It is closed again when the process exits.
        if self.is_down and (calls := self._unstored()) > self._unstored_at_close:
            why, self._unstored_at_close = "the store is down", calls
            log("warning", "guard", "close", decision="not stored", reason=why, calls=calls)

    def stop_soon(self) -> None:
        self._stopping = True
        self._waiters.put((Future(), True))

    def _unstored(self) -> int:
        return sum(errand is ErrandBatch.end for errand, _ in self._errands[:]) + self.counts.size()

    def _start_thread(self) -> None:
        """The queue is made with the thread, since gevent may have replaced both kinds by now."""
        self._stopping, self._waiters = False, queue.SimpleQueue()
        self._thread = threading.Thread(target=self._run, name="retryledger-guard", daemon=True)
        try:
            self._thread.start()
        except RuntimeError as error:  # the interpreter is ending, or has too many threads
            self._thread = None
            self.mark_down(str(error))
        else:
            process_hooks.close_at_exit()

    # On the thread

    def _run(self) -> None:
        while True:
            waiters: list[tuple[Future[None], bool]] = []
            with suppress(queue.Empty):
                while True:
                    waiters.append(self._waiters.get(timeout=0 if waiters else _TICK))
            self._round(is_flush=any(is_flush for _, is_flush in waiters))
            for done, _ in waiters:
                done.set_result(None)
            with self._lock:
                if self._stopping and self._waiters.empty():
                    self._thread, self.is_ready = None, False
                    return

    def _round(self, *, is_flush: bool) -> None:
        is_tick = self._has_come(_TICK) or is_flush
        kinds = list(self.kinds.values()) if is_tick else []
        runs = [run for _, each in kinds for run in each.sweep(self.time())]
        self.counts.add_up()
        was_down, started = self.is_down, time.monotonic()
        if was_down and not (is_flush or self._has_come(_TRY_AGAIN)):
            return
        try:
            # Only a write shows that it is back, since a locked or full store can still be read.
            for _ in range(0, len(self._errands) or was_down, _PER_COMMIT):
                self._run_errands(self._errands[:_PER_COMMIT])
            if is_flush or was_down or (is_tick and self.counts.are_due()):
                self._store_counts()
            if was_down:
                self._come_back(took=time.monotonic() - started)
            if is_tick:
                self._read(partial(self._hear, runs))
            if is_tick and self._has_come(_CLEAR_EVERY):
                self._end_idle_jobs()
        except Exception as error:  # whatever it is, the program's calls have to go on
            self.mark_down(str(error) if isinstance(error, RetryLedgerError) else repr(error))
            if not isinstance(error, StoreError):  # the same calls would only fail again
                dropped = self.counts.dropped + self._unstored()
                self._errands, self.counts = [], counts.Counts()
                self.counts.dropped = dropped

    def _run_errands(self, errands: list[Errand]) -> None:
        def commit(transaction: Transaction) -> ErrandBatch:
            batch = ErrandBatch(transaction, self.config, errands)
            failed = (call for call in batch.jobless if not call.is_routine)
            counts.store(transaction, map(counts.Sent.of, failed))
            return batch

        batch = self._write(commit)
        del self._errands[: len(errands)]
        self.known.learn(batch.jobs)
        for call, answer in batch.answers.items():
            call.answer = answer
        for call in batch.jobless:
            if call.is_routine:
                self.counts.add(call)

    def _come_back(self, took: float) -> None:
        if all(took < policy.store_timeout for policy, _ in list(self.kinds.values())):
            self.is_down = False
            self.stand_in.forget()
            log("warning", "guard", "store", decision="use it again", reason="it answers")

    def _store_counts(self) -> None:
        self.counts.add_up()
        self.counts.store(self._write)
        if dropped := self.counts.dropped:
            self.counts.dropped, why = 0, "the store could not take them"
            log("warning", "guard", "store", decision="not stored", reason=why, calls=dropped)

    def _hear(self, runs: list[Run], transaction: Transaction) -> None:
        session, now = transaction.session, transaction.now
        self._offset = now.timestamp() - time.time()
        self.mode, self.secret = guard_state.mode(session), transaction.secret
        since = self._heard_at and after(min(self._heard_at, now), -_LATEST_COMMIT)
        self.known.hear(guard_state.news(session, since, MOST_KNOWN))
        self._heard_at = now
        named = {run: name[0] for run in runs if (name := run.name)}
        jobs = transaction.jobs(set(named.values()))
        for run, id in named.items():
            run.job = jobs.get(id)

    def _end_idle_jobs(self) -> None:
        """Those whose callers have stopped trying."""

        def end(ids: list[str], policy: Policy, transaction: Transaction) -> None:
            for job in transaction.jobs(ids).values():
                transaction.append(catch_up(job, transaction.now, policy))

        for kind, (policy, _) in list(self.kinds.items()):
            if ids := self._read(partial(guard_state.idle_jobs, kind, policy.abandon_after)):
                self._write(partial(end, ids, policy))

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
