"""The store: transactions, and the one place where contention is retried."""

import errno
import math
import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import datetime
from typing import Any, TypeVar

from tenacity import RetryCallState, Retrying, retry_if_exception_type, wait_random_exponential

from retryledger.adapters.logger import log
from retryledger.adapters.store import migrations, purge_leftovers
from retryledger.adapters.store.backends.base import CONFLICT, Backend, Diagnosis, Session
from retryledger.adapters.store.backends.sqlite import SQLiteBackend
from retryledger.adapters.store.event_mapper import Entry
from retryledger.adapters.store.session_pool import SessionPool
from retryledger.adapters.store.unit_of_work import Transaction
from retryledger.domain.errors import InvalidInput, StoreError, StoreUnavailable
from retryledger.domain.time import utc

T = TypeVar("T")
Clock = Callable[[], datetime]

PATIENCE = 30.0
_WAIT = wait_random_exponential(multiplier=0.01, max=1)
# libpq's other way to give an address, `host=x dbname=y`, and the like from ADO.NET.
_KEYWORDS = re.compile(
    r"(^|[\s;])(host|hostaddr|port|dbname|user|service|server|database)\s*=|\bpassword\s*=", re.I
)
_OUT_OF_DESCRIPTORS = (errno.EMFILE, errno.ENFILE)


def backend_for(db: str) -> Backend:
    if db.startswith(("postgresql://", "postgres://")):
        try:
            from retryledger.adapters.store.backends.postgres import PostgresBackend
        except ImportError:
            raise StoreError("PostgreSQL needs retryledger's `postgres` extra") from None
        return PostgresBackend(db)
    if _KEYWORDS.search(db) and "://" not in db and not db.startswith(("/", "./")):
        raise InvalidInput(
            "the database looks like PostgreSQL keywords; it must be a SQLite path or a "
            "postgresql:// URL, such as postgresql://user@host/dbname"
        )
    if not db.strip() or "\0" in db or re.search(r"://|^(postgres(ql)?|sqlite3?|jdbc|file):", db):
        raise InvalidInput("the database must be a SQLite path or a postgresql:// URL")
    if re.search(r"\?(shared?|schema)\b(?!=true$)|\?(share|schema)=true$", db):
        raise InvalidInput("the only option that a SQLite path takes is ?shared=true")
    return SQLiteBackend(db)


class Store:
    """Safe to share between threads, and to use on both sides of a fork.

    A call retries for `patience` seconds, but lets its last try finish. With a `timeout`, it also
    stops waiting for a lock, a connection or an answer once that many seconds have passed.
    """

    def __init__(
        self,
        db: str,
        *,
        create: bool = True,
        clock: Clock | None = None,
        timeout: float | None = None,
    ) -> None:
        self.backend = backend_for(db)
        self.listeners: list[Callable[[], None]] = []
        """Called after this process appends events."""
        self._clock = clock
        self._has_written = False
        deadline = _deadline(timeout)
        with self._diagnosed():  # not retried: a wrong address should fail at once
            self._pool = SessionPool(self.backend, create=create, deadline=deadline)
        try:
            self._retrying(
                lambda: self._pool.run(lambda s: self._open(s, create), deadline, prepare=False),
                PATIENCE,
                deadline,
            )
        except BaseException:
            self.close()
            raise

    def read(
        self,
        work: Callable[[Transaction], T],
        patience: float = PATIENCE,
        *,
        timeout: float | None = None,
        give_up: Callable[[], bool] = lambda: False,
    ) -> T:
        """Run `work` on one snapshot. It may be run again."""

        def attempt(session: Session) -> T:
            result = work(self._begin(session, write=False))
            session.commit()
            return result

        deadline = _deadline(timeout)
        return self._retrying(
            lambda: self._pool.run(attempt, deadline), patience, deadline, give_up
        )

    def write(
        self,
        work: Callable[[Transaction], T],
        patience: float = PATIENCE,
        *,
        timeout: float | None = None,
        give_up: Callable[[], bool] = lambda: False,
        quiet: Callable[[], None] | None = None,
        exclusive: bool = False,
    ) -> T:
        """Run `work` and commit once. It may be run again, so it must change nothing else.

        `quiet` is the caller's own listener, which need not hear of this.
        """
        # A connection can drop after the server has committed. The last event tells if it did.
        in_doubt: list[tuple[Entry, T]] = []
        conflicted = False

        def attempt(session: Session) -> T:
            nonlocal conflicted
            transaction = self._begin(session, write=True)
            for last, earlier in in_doubt:
                if _is_stored(session, last):
                    session.commit()
                    return earlier
            in_doubt.clear()
            transaction.trust_snapshots = not conflicted
            try:
                result = work(transaction)
                transaction.flush()
            except Exception as error:
                conflicted |= self.backend.diagnose(error) == CONFLICT
                raise
            if transaction.last_stored:
                in_doubt.append((transaction.last_stored, result))
            session.commit()
            return result

        deadline = _deadline(timeout)
        try:
            result = self._retrying(
                lambda: self._pool.run(attempt, deadline), patience, deadline, give_up
            )
        except StoreError as error:
            if in_doubt and self.backend.schema:
                raise type(error)(f"{error}; the write may have been stored") from None
            raise
        if in_doubt:
            self._has_written = True
            for listener in list(self.listeners):
                if listener is not quiet:
                    listener()
        return result

    def scrub(self) -> None:
        with self._diagnosed():
            self._pool.run(lambda session: session.scrub())

    def erase_leftovers(self) -> None:
        """More than `scrub`, and slower: for when one subject's data has to be gone."""
        if self.backend.path:
            with self._diagnosed():
                self._pool.run(purge_leftovers.erase)

    def close(self) -> None:
        self._pool.close()

    def _open(self, session: Session, create: bool) -> None:
        session.begin(write=False)
        state = migrations.inspect(session, self.backend)
        session.commit()
        if state == "empty" and not create and not self.backend.in_memory:
            raise StoreError(f"there is no ledger at {self.backend.name}")
        session.prepare()
        if state != "current":
            session.begin(write=True, locked=state == "older")
            session.limit(math.inf)  # or a long migration would start again at every opening
            migrations.set_up(session, self.backend)
            session.commit()

    def _begin(self, session: Session, *, write: bool) -> Transaction:
        now = session.begin(write=write)
        return Transaction(session, utc(self._clock()) if self._clock else now, writing=write)

    @contextmanager
    def _diagnosed(self, *, outlast: bool = False) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            found = self.backend.diagnose(error)
            if isinstance(error, OSError) and error.errno in _OUT_OF_DESCRIPTORS:
                found = Diagnosis("passing", "the process has too many files open")
            if found is None:
                raise
            final = found.outlook == "permanent" or (found.outlook == "lasting" and not outlast)
            kind = StoreError if final else StoreUnavailable
            raise kind(f"{self.backend.name}: {found.cause}") from None

    def _retrying(
        self,
        attempt: Callable[[], T],
        patience: float,
        deadline: float,
        give_up: Callable[[], bool] = lambda: False,
    ) -> T:
        stop_at = deadline if deadline < math.inf else time.monotonic() + patience
        # A try that has no time left would only hide the cause behind "no answer".
        margin = 0.1 * min(1, deadline - time.monotonic()) if deadline < math.inf else 0

        def diagnosed() -> T:
            # A worker that was running sits out a failover, since it may hold replies.
            with self._diagnosed(outlast=stop_at == math.inf and self._has_written):
                return attempt()

        try:  # setting up the retries costs a twentieth of an enqueue, and few calls need them
            return diagnosed()
        except StoreUnavailable as error:
            failures = [error]

        def again() -> T:
            if failures:
                raise failures.pop()
            return diagnosed()

        def wait(state: RetryCallState) -> float:
            return min(_WAIT(state), max(0, deadline - time.monotonic()) / 2)

        return Retrying(
            retry=retry_if_exception_type(StoreUnavailable),
            wait=wait,
            stop=lambda _: time.monotonic() >= stop_at - margin or give_up(),
            before_sleep=_report,
            reraise=True,
        )(again)


def _deadline(timeout: float | None) -> float:
    return math.inf if timeout is None else time.monotonic() + timeout


def _report(state: RetryCallState) -> None:
    number = state.attempt_number
    if state.outcome and (number & (number - 1) == 0 or number % 64 == 0):  # ever more rarely
        reason: Any = state.outcome.exception()
        log("warning", "store", "contention", decision="retry", reason=str(reason), tries=number)


def _is_stored(session: Session, entry: Entry) -> bool:
    id, version, _ = entry
    found = session.recorder.select_events(id, gt=version - 1, lte=version)
    return bool(found) and found[0].state == session.events.mapper.to_stored_event(entry).state
