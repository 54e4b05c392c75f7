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
from retryledger.domain.urls import route
from retryledger.guarding import counts, process_hooks
from retryledger.guarding.batch import Batch, Warned, idle_jobs
from retryledger.guarding.call import Call, Stop
from retryledger.guarding.counts import Counts, Tally
from retryledger.guarding.memory import MOST_KNOWN, Known, StandIn
from retryledger.guarding.waiting import Wait

T = TypeVar("T")
Answer = Future[Refusal | Try | None]
"""None means that the store is down."""

# In seconds: the thread's round, the longest that a count waits, and the pauses between others.
TICK, _COUNTS_EVERY, _WARN_EVERY, _CLEAR_EVERY, _TRY_AGAIN = 0.5, 10.0, 60.0, 60.0, 2.0
# Counts are stored early once they have this many calls each, so that they cost few bytes a call.
_CALLS_A_ROW = 25
MOST_WAITING = 50_000
_PER_COMMIT = 200
_MOST_STOPS = 1_000
_TRANSACTION_TIMEOUT = 5.0
# A commit may become visible this long after the time that it bears.
_LATEST_COMMIT = 2 * _TRANSACTION_TIMEOUT
# How long a silent store may keep a reader waiting, a program from ending, and one in an outage.
_FLUSH_TIMEOUT, _PATIENCE_AT_THE_END, _LAST_CHANCE = 10.0, 3.0, 0.5
_VERBS = {"slowed": "slow", "backoff": "hold", "retry_after": "hold"}


class Recorder:
    """open_store: called on the thread, since opening a store may block."""

    def __init__(
        self, config: Config, open_store: Callable[[], Store], clock: Clock | None
    ) -> None:
        self.config = config
        self.known = Known()
        self.mode: Mode = "enforce"
        """The ledger's."""
        self.policies: dict[str, Policy] = {}
        """Those of the kinds that are guarded in this process."""
        self.sweeps: list[Callable[[], None]] = []
        """Called at each round, to let go of what is old."""
        self.after_close: Callable[[], None] | None = None
        self._open_store = open_store
        self._clock = clock
        self._offset = 0.0
        self._secret: bytes | None = None
        self._heard_at: datetime | None = None
        self.start_afresh()
        process_hooks.watch(self)

    def start_afresh(self) -> None:
        """Also run in a forked child, which has no thread and must not store its parent's calls."""
        self.is_ready = False
        """Whether calls may go by what is `known`, with no wait for a first look at the store."""
        self.is_down = False
        self.is_stale = False
        """This process has written since the last look, perhaps to pause a job."""
        self.known.lock = threading.Lock()
        self.stand_in = StandIn(self.config, self.known, self.now)
        self._lock = threading.RLock()  # a signal's handler may make a call, or end the process
        self._wake: SimpleQueue[None] = SimpleQueue()  # unlike an Event, it is reentrant
        self._thread: threading.Thread | None = None
        self._started_at = self._heard_from = 0.0
        self._first_read: Future[None] = _pending()
        self._stopping = self._is_awaited = False
        self._asking: deque[tuple[Call, Answer]] = deque()
        self._ended: deque[Call] = deque()
        self._warned: deque[Warned] = deque()
        self._flushes: deque[Future[None]] = deque()
        self._stops: dict[Stop, Tally] = {}
        self._warned_at: dict[Stop, float] = {}
        self._loops: dict[str, tuple[float, Job | None]] = {}
        self._counts = Counts()
        self._unstored: list[Call] = []
        self._dropped = self._lately = 0
        self._due = dict.fromkeys(("tick", "counts", "clear", "again"), 0.0)

    # For callers

    def time(self) -> float:
        """The store's time, which on PostgreSQL is another machine's."""
        return utc(self._clock()).timestamp() if self._clock else time.time() + self._offset

    def now(self) -> datetime:
        return datetime.fromtimestamp(self.time(), UTC)

    def start(self) -> None:
        if self._thread is None:
            self._rouse()

    def first_read(self, limit: float) -> Wait:
        """A new process has to hear of holds before its first call, but waits only this once."""
        self.start()
        left = self._started_at + limit - time.monotonic()
        self.is_ready = self.is_ready or left <= 0
        return Wait(max(left, 0), self._first_read, True)

    def ask(self, call: Call) -> Answer:
        answer: Answer = _pending()
        self._asking.append((call, answer))
        self._rouse()
        return answer

    def add(self, call: Call) -> None:
        """Have a call that has ended stored with the next batch."""
        if len(self._ended) < MOST_WAITING or call.recorded:
            self._ended.append(call)
        else:
            self._dropped += 1
        if self._thread is None:
            self._rouse()

    def add_now(self, call: Call) -> Future[bool]:
        call.recorded = recorded = _pending()
        self.add(call)
        self._is_awaited = True
        self._rouse()
        return recorded

    def withdraw(self, call: Call) -> None:
        """Give back whatever the store may still grant to a call that will not be made."""
        call.gave_up, call.reply = True, NOT_SENT
        self.add_now(call)

    def count(self, stop: Stop, *, succeeded: bool = False) -> None:
        self._add_stop(stop, Tally(self.now(), 1, succeeded))

    def warn(self, stop: Stop, id: str, call: Call, why: str) -> None:
        """Once a minute for each line, route and reason."""
        like, now = stop._replace(url=route(stop.url)), time.monotonic()
        if like in self._warned_at and now - self._warned_at[like] < _WARN_EVERY:
            return
        if len(self._warned_at) >= _MOST_STOPS:
            self._warned_at = {}
        self._warned_at[like] = now
        self._warned.append(Warned(id, stop, call.policy))
        self._is_awaited = True
        self._rouse()
        verb = _VERBS.get(stop.reason, "refuse")
        log(
            "warning",
            "guard",
            "call",
            job=id,
            decision=verb if stop.enforced else f"would {verb}",
            reason=why,
            site=stop.site,
            url=counts.stored_url(self._secret, stop.url),
            kind=stop.kind,
            lift=f"retryledger retry {id}",
        )

    def loop_job(self, id: str) -> Job | None:
        """The job of a loop that is being slowed, as of the last round."""
        _, job = self._loops.get(id, (0, None))
        self._loops[id] = time.monotonic(), job
        return job

    def mark_down(self, cause: str) -> None:
        if not self.is_down:
            self.is_down = self.is_ready = True
            log("warning", "guard", "store", decision="go on in memory", reason=cause)

    def flush(self, timeout: float = _FLUSH_TIMEOUT) -> None:
        """Wait until everything so far is stored, or the store has been silent for this long."""
        if self._thread or self._has_work():
            if self._first_read.done() or not self._thread:
                self._heard_from = time.monotonic()
            done: Future[None] = _pending()
            self._flushes.append(done)
            self._rouse()
            while self._thread and wait([done], self._heard_from + timeout - time.monotonic())[1]:
                if time.monotonic() >= self._heard_from + timeout:
                    self.mark_down(f"it took more than {timeout:g} s to take the last calls")
                    break

    def close(self) -> None:
        """A later call starts the thread again."""
        self.flush(_LAST_CHANCE if self.is_down else _PATIENCE_AT_THE_END)
        thread = self._thread
        self.stop_soon()
        if thread and not self.is_down:
            thread.join(TICK)  # it goes on if another thread is still making calls
            if self.after_close and not thread.is_alive():
                self.after_close()
        if self.is_down and (calls := len(self._ended) + len(self._unstored) + self._counts.calls):
            why = "the store is down"
            log("warning", "guard", "close", decision="not stored", reason=why, calls=calls)

    def stop_soon(self) -> None:
        self._stopping = True
        self._wake.put(None)

    def _has_work(self) -> bool:
        return bool(self._ended or self._unstored or self._counts.calls or self._stops)

    def _add_stop(self, stop: Stop, more: Tally) -> None:
        with self._lock:
            if stop not in self._stops and len(self._stops) >= _MOST_STOPS:
                stop = stop._replace(url="/".join(stop.url.split("/", 3)[:3]) + "/*")
            tally = self._stops.setdefault(stop, Tally(more.first_at))
            tally.calls += more.calls
            tally.succeeded += more.succeeded

    def _rouse(self) -> None:
        with self._lock:
            self._stopping = False
            self._wake.put(None)
            if self._thread is None:
                self._start_thread()

    def _start_thread(self) -> None:
        thread = threading.Thread(target=self._run, name="retryledger-guard", daemon=True)
        self._started_at = self._heard_from = time.monotonic()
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
                self._wake.get(timeout=TICK)
                while True:
                    self._wake.get_nowait()
            self._round()
            with self._lock:
                if self._stopping and not (self._asking or self._flushes or self._is_awaited):
                    self._thread, self.is_ready, self._first_read = None, False, _pending()
                    self._due["tick"] = 0
                    return

    def _round(self) -> None:
        flushes, asking = _take(self._flushes), _take(self._asking)
        is_last = bool(flushes) or self._stopping
        self._is_awaited = False
        is_tick = self._has_come("tick", TICK * 0.9) or is_last
        if is_tick:
            for sweep in list(self.sweeps):
                sweep()
        self._sort(_take(self._ended))
        answers: dict[Call, Refusal | Try] = {}
        if not self.is_down or is_last or self._has_come("again", _TRY_AGAIN):
            try:
                answers = self._use_store([c for c, _ in asking if not c.gave_up], is_tick, is_last)
            except Exception as error:  # whatever it is, the program's calls have to go on
                self.mark_down(str(error) if isinstance(error, RetryLedgerError) else repr(error))
                if not isinstance(error, StoreError):  # the same calls would only fail again
                    self._drop_all()
        _tell(self._unstored, False)
        for call, answer in asking:
            if isinstance(tried := answers.get(call), Try):
                call.stored = tried
            answer.set_result(answers.get(call))
        self.is_ready = True
        for done in (*flushes, self._first_read):
            if not done.done():
                done.set_result(None)

    def _sort(self, ended: list[Call]) -> None:
        """A call that no job or limit has to hear of needs only to be counted."""
        self._lately += len(ended)
        known = self.known.jobs
        for call in ended:
            is_plain = not (call.stored or call.recorded or call.remembered or call.id in known)
            if is_plain and counts.is_routine(call) and len(self._counts.rows) < MOST_WAITING:
                self._counts.add(call)
            elif len(self._unstored) < MOST_WAITING or call.recorded:
                self._unstored.append(call)
            else:
                self._dropped += 1

    def _use_store(
        self, asking: list[Call], is_tick: bool, is_last: bool
    ) -> dict[Call, Refusal | Try]:
        """Replies are stored first, since they may change the answers."""
        started, store = time.monotonic(), self._open_store()
        if self._on_write not in store.listeners:
            store.listeners.append(self._on_write)
        has_written = bool(self._unstored)
        while self._unstored or self._warned:
            self._store_replies(store)
        if is_last or (is_tick and self._are_counts_due()):
            has_written |= self._store_counts(store)
        answers = self._look(store, asking, is_tick) if asking or is_tick else {}
        limit = min((policy.store_timeout for policy in list(self.policies.values())), default=1)
        # Only a write shows that it is back, since a locked or full store can still be read.
        if self.is_down and has_written and time.monotonic() - started < limit:
            self.is_down = False
            self.stand_in.close()
            log("warning", "guard", "store", decision="use it again", reason="it answers")
        if dropped := self._dropped:
            self._dropped, why = 0, "the store could not take them"
            log("warning", "guard", "store", decision="not stored", reason=why, calls=dropped)
        return answers

    def _are_counts_due(self) -> bool:
        is_quiet, self._lately = not self._lately, 0
        is_dense = self._counts.calls >= _CALLS_A_ROW * len(self._counts.rows) > 0
        return self._has_come("counts", _COUNTS_EVERY) or is_quiet or is_dense

    def _store_replies(self, store: Store) -> None:
        calls, warned = self._unstored[:_PER_COMMIT], list(self._warned)

        def write(transaction: Transaction) -> tuple[Batch, list[Call]]:
            batch = Batch(transaction, self.config)
            batch.load(calls, (each.id for each in warned))
            jobless = [call for call in calls if not batch.leave(call, call.stored)]
            for each in warned:
                batch.name(each)
            batch.save()
            sent = [call for call in jobless if call.reply and not call.reply.unsent]
            failed = (counts.sighting(call) for call in sent if not counts.is_routine(call))
            counts.store(transaction, failed, {})
            return batch, list(filter(counts.is_routine, sent))

        batch, routine = self._write(store, write)
        self._heard_from = time.monotonic()
        del self._unstored[: len(calls)]
        _take(self._warned, len(warned))
        self.known.learn(batch.jobs)
        for call in routine:
            self._counts.add(call)
        _tell(calls, True)

    def _store_counts(self, store: Store) -> bool:
        """Returns whether there were any."""
        with self._lock:
            stops, self._stops = self._stops, {}
        if not (stops or self._counts.calls):
            return False
        try:
            self._write(store, lambda t: counts.store(t, self._counts.sightings(), stops))
        except StoreError:
            for each in stops.items():
                self._add_stop(*each)
            raise
        self._counts.clear()
        return True

    def _look(self, store: Store, asking: list[Call], is_tick: bool) -> dict[Call, Refusal | Try]:
        """Most questions need no write, and neither does hearing of other processes."""
        must_clear = is_tick and self._has_come("clear", _CLEAR_EVERY)

        def read(transaction: Transaction) -> tuple[Batch, list[tuple[str, Policy]]]:
            if is_tick:
                self.is_stale = False
                self._hear(transaction)
            idle = idle_jobs(transaction, dict(self.policies)) if must_clear else []
            return self._answer(transaction, asking, may_write=False), idle

        batch, idle = store.read(read, timeout=_TRANSACTION_TIMEOUT, give_up=lambda: self.is_down)
        self.known.learn(batch.jobs)
        answers = batch.answers
        if left := [call for call in asking if call not in answers]:
            batch = self._write(store, lambda t: self._answer(t, left, may_write=True))
            self.known.learn(batch.jobs)
            answers |= batch.answers
        elif idle:
            self._write(store, lambda t: self._finish(t, idle))
        return answers

    def _answer(self, transaction: Transaction, calls: list[Call], *, may_write: bool) -> Batch:
        batch = Batch(transaction, self.config)
        batch.load([call for call in calls if may_write or not call.is_limited])
        for call in calls:
            if may_write or not call.is_limited:
                batch.answer(call, may_write=may_write)
        if may_write:
            batch.save()
        return batch

    def _finish(self, transaction: Transaction, idle: list[tuple[str, Policy]]) -> None:
        batch = Batch(transaction, self.config)
        batch.load([], (id for id, _ in idle))
        batch.finish(idle)

    def _hear(self, transaction: Transaction) -> None:
        session, now = transaction.session, transaction.now
        self._offset = now.timestamp() - time.time()
        self.mode, self._secret = guard_state.mode(session), transaction.secret
        since = self._heard_at and after(min(self._heard_at, now), -_LATEST_COMMIT)
        self.known.hear(guard_state.news(session, since, MOST_KNOWN))
        self._heard_at = now
        loops = self._loops.copy()
        jobs = transaction.jobs(loops)
        for id, (used_at, _) in loops.items():
            if time.monotonic() - used_at < _WARN_EVERY:
                self._loops[id] = used_at, jobs.get(id)
            else:
                del self._loops[id]

    def _write(self, store: Store, work: Callable[[Transaction], T]) -> T:
        return store.write(
            work,
            timeout=_TRANSACTION_TIMEOUT,
            give_up=lambda: self.is_down,
        )

    def _on_write(self) -> None:
        self.is_stale |= threading.current_thread() is not self._thread

    def _drop_all(self) -> None:
        self._dropped += len(self._unstored) + self._counts.calls
        _tell(self._unstored, False)
        self._unstored = []
        self._counts.clear()
        self._warned.clear()

    def _has_come(self, name: str, interval: float) -> bool:
        has_come = time.monotonic() >= self._due[name]
        if has_come:
            self._due[name] = time.monotonic() + interval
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
