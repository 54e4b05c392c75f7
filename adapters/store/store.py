"""The store: sessions, transactions, and the one place where contention is retried."""

import os
import re
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from datetime import datetime
from typing import Any, TypeVar

from eventsourcing.persistence import StoredEvent
from tenacity import RetryCallState, Retrying, retry_if_exception_type, wait_random_exponential

from retryledger.adapters.logger import log
from retryledger.adapters.store import migrations
from retryledger.adapters.store.backends.base import Backend, Session
from retryledger.adapters.store.backends.sqlite import SQLiteBackend
from retryledger.adapters.store.unit_of_work import Transaction
from retryledger.domain.errors import InvalidInput, StoreError, StoreUnavailable
from retryledger.domain.time import utc

T = TypeVar("T")
Clock = Callable[[], datetime]

PATIENCE = 30.0
_IDLE_SESSIONS = 4
_WAIT = wait_random_exponential(multiplier=0.01, max=1)


def backend_for(db: str) -> Backend:
    if db.startswith(("postgresql://", "postgres://")):
        try:
            from retryledger.adapters.store.backends.postgres import PostgresBackend
        except ImportError:
            raise StoreError("PostgreSQL needs retryledger's `postgres` extra") from None
        return PostgresBackend(db)
    if not db.strip() or re.search(r"://|\bpassword\s*=", db):
        raise InvalidInput("the database must be a SQLite path or a postgresql:// URL")
    return SQLiteBackend(db)


class Store:
    """Safe to share between threads."""

    def __init__(self, db: str, *, create: bool = True, clock: Clock | None = None) -> None:
        self.backend = backend_for(db)
        self.listeners: list[Callable[[], None]] = []
        """Called after this process appends events."""
        self._clock = clock
        self._turn = threading.Lock() if self.backend.shared else nullcontext()
        self._pid = os.getpid()
        self._inherited: list[Session] = []
        with self._diagnosed():  # not retried: a wrong address should fail at once
            self._idle = [self.backend.connect(create=create)]
        try:
            self._retrying(lambda: self._open(create), PATIENCE)
        except BaseException:
            self.close()
            raise

    def read(
        self,
        work: Callable[[Transaction], T],
        patience: float = PATIENCE,
        *,
        give_up: Callable[[], bool] = lambda: False,
    ) -> T:
        """Run `work` on one snapshot. It may be run again."""

        def attempt() -> T:
            with self._transaction(write=False) as transaction:
                return work(transaction)

        return self._retrying(attempt, patience, give_up)

    def write(
        self,
        work: Callable[[Transaction], T],
        patience: float = PATIENCE,
        *,
        give_up: Callable[[], bool] = lambda: False,
        quiet: Callable[[], None] | None = None,
    ) -> T:
        """Run `work` and commit once. It may be run again, so it must change nothing else.

        `quiet` is the caller's own listener, which need not hear of this.
        """
        in_doubt: list[tuple[StoredEvent, T]] = []

        def attempt() -> T:
            with self._transaction(write=True) as transaction:
                # A connection can drop after the server has committed.
                for last, earlier in in_doubt:
                    if _is_stored(transaction.session, last):
                        return earlier
                result = work(transaction)
                transaction.flush()
                if transaction.last_stored:
                    in_doubt[:] = [(transaction.last_stored, result)]
                return result

        result = self._retrying(attempt, patience, give_up)
        if in_doubt:
            for listener in list(self.listeners):
                if listener is not quiet:
                    listener()
        return result

    def scrub(self) -> None:
        with self._diagnosed(), self._session() as session:
            session.scrub()

    def close(self) -> None:
        while self._idle:
            self._idle.pop().close()

    def _open(self, create: bool) -> None:
        name = self.backend.name
        with self._session(prepared=False) as session:
            session.begin(write=False)
            state = migrations.inspect(session, name)
            session.commit()
            if state == "empty" and not create and not self.backend.shared:
                raise StoreError(f"there is no ledger at {name}")
            if state != "current":
                session.prepare()
                session.begin(write=True, locked=state == "older")
                migrations.set_up(session, name)
                session.commit()
            session.prepare()

    @contextmanager
    def _transaction(self, *, write: bool) -> Iterator[Transaction]:
        with self._session() as session:
            now = session.begin(write=write)
            yield Transaction(session, utc(self._clock()) if self._clock else now)
            session.commit()

    @contextmanager
    def _session(self, *, prepared: bool = True) -> Iterator[Session]:
        with self._turn:
            session = self._take(prepared)
            try:
                yield session
            except BaseException:
                if self.backend.shared:
                    with suppress(Exception):  # there may be no transaction left
                        session.execute("ROLLBACK")
                    self._idle.append(session)
                else:
                    session.close()  # which rolls back, whatever state it is in
                raise
            if len(self._idle) < _IDLE_SESSIONS:
                self._idle.append(session)
            else:
                session.close()

    def _take(self, prepared: bool) -> Session:
        if self._pid != os.getpid() and not self.backend.shared:
            # After a fork the parent's connections must be neither used nor closed.
            self._inherited, self._idle, self._pid = self._idle, [], os.getpid()
        with suppress(IndexError):
            return self._idle.pop()
        if self.backend.shared:
            raise StoreError("the in-memory ledger is closed")
        session = self.backend.connect(create=False)
        if prepared:
            session.prepare()
        return session

    @contextmanager
    def _diagnosed(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            found = self.backend.diagnose(error)
            if found is None:
                raise
            passing, cause = found
            kind = StoreUnavailable if passing else StoreError
            raise kind(f"{self.backend.name}: {cause}") from None

    def _retrying(
        self, attempt: Callable[[], T], patience: float, give_up: Callable[[], bool] = lambda: False
    ) -> T:
        def diagnosed() -> T:
            with self._diagnosed():
                return attempt()

        def spent(state: RetryCallState) -> bool:
            return (state.seconds_since_start or 0) >= patience or give_up()

        return Retrying(
            retry=retry_if_exception_type(StoreUnavailable),
            wait=_WAIT,
            stop=spent,
            before_sleep=_report,
            reraise=True,
        )(diagnosed)


def _report(state: RetryCallState) -> None:
    number = state.attempt_number
    if state.outcome and (number & (number - 1) == 0 or number % 64 == 0):  # ever more rarely
        reason: Any = state.outcome.exception()
        log("warning", "store", "contention", decision="retry", reason=str(reason), tries=number)


def _is_stored(session: Session, event: StoredEvent) -> bool:
    version = event.originator_version
    found = session.recorder.select_events(event.originator_id, gt=version - 1, lte=version)
    return bool(found) and found[0].state == event.state
