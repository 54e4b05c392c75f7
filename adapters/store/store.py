"""The store: transactions, and the one place where contention is retried."""

import errno
import math
import random
import re
import secrets
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import datetime
from itertools import count
from typing import Generic, TypeVar

from retryledger.adapters.logger import log
from retryledger.adapters.store import migrations, tables
from retryledger.adapters.store.backends.base import (
    CONFLICT,
    NO_LIMIT,
    Backend,
    ErrorMeaning,
    Mode,
    Session,
    TimeLimit,
    never,
)
from retryledger.adapters.store.backends.sqlite import SQLiteBackend
from retryledger.adapters.store.event_store import StreamEvent, is_stored
from retryledger.adapters.store.session_pool import SessionPool
from retryledger.adapters.store.unit_of_work import Transaction
from retryledger.domain.errors import InvalidInput, StoreError, StoreUnavailable

T = TypeVar("T")
Clock = Callable[[], datetime]

PATIENCE = 30.0
_QUIET_CONFLICTS = 4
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
        self.secret = b""
        """The key for the digests in masked URLs."""
        self.clock = clock
        self._has_written = False
        limit = TimeLimit(_deadline(timeout))
        with self._diagnosed():  # not retried: a wrong address should fail at once
            self._pool = SessionPool(self.backend, create=create, limit=limit)
        try:
            self._run(lambda session: self._open(session, create), PATIENCE, limit)
        except BaseException:
            self.close()
            raise

    def read(
        self,
        work: Callable[[Transaction], T],
        patience: float = PATIENCE,
        *,
        timeout: float | None = None,
        give_up: Callable[[], bool] = never,
    ) -> T:
        """Run `work` on one snapshot. It may be run again."""

        def attempt(session: Session) -> T:
            session.prepare()
            session.begin("read")
            result = work(Transaction(session, self.clock, self.secret, writing=False))
            session.commit()
            return result

        return self._run(attempt, patience, TimeLimit(_deadline(timeout), give_up))

    def write(
        self,
        work: Callable[[Transaction], T],
        patience: float = PATIENCE,
        *,
        timeout: float | None = None,
        give_up: Callable[[], bool] = never,
        quiet: Callable[[], None] | None = None,
        exclusive: bool = False,
    ) -> T:
        """Run `work` and commit once. It may be run again, so it must change nothing else.

        An `exclusive` write has the whole ledger to itself. `quiet` is the caller's own listener,
        which need not hear of this.
        """
        write = _Write(self, work, "exclusive" if exclusive else "write")
        try:
            result = self._run(write.attempt, patience, TimeLimit(_deadline(timeout), give_up))
        except StoreError as error:
            if write.sent and self.backend.schema:
                raise type(error)(f"{error}; the write may have been stored") from None
            raise
        if write.sent:
            self._has_written = True
            for listener in list(self.listeners):
                if listener is not quiet:
                    listener()
        return result

    def scrub(self) -> bool:
        """Leave as little of deleted rows on disk as we can. False if a reader was in the way."""
        with self._diagnosed():
            return self._pool.run(lambda session: session.scrub())

    def close(self) -> None:
        self._pool.close()

    def _open(self, session: Session, create: bool) -> None:
        session.begin("read")
        state = migrations.inspect(session, self.backend)
        if state == "current":
            self.secret = tables.secret(session)
        session.commit()
        if state == "empty" and not create and not self.backend.in_memory:
            raise StoreError(f"there is no ledger at {self.backend.name}")
        session.prepare()
        if state != "current":
            session.begin("exclusive" if state == "older" else "create")
            session.limit = NO_LIMIT  # or a long migration would start again at every opening
            migrations.set_up(session, self.backend)
            self.secret = tables.secret(session)
            session.commit()

    @contextmanager
    def _diagnosed(self, *, outlast: bool = False) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            found = self.backend.diagnose(error)
            if isinstance(error, OSError) and error.errno in _OUT_OF_DESCRIPTORS:
                found = ErrorMeaning("passing", "the process has too many files open")
            if found is None:
                raise
            final = found.outlook == "permanent" or (found.outlook == "lasting" and not outlast)
            kind = StoreError if final else StoreUnavailable
            raise kind(f"{self.backend.name}: {found.cause}") from None

    def _run(self, attempt: Callable[[Session], T], patience: float, limit: TimeLimit) -> T:
        """Try until it succeeds, or fails for good, or the time is up."""
        if limit.deadline < math.inf:
            # A try that has no time left would only hide the cause behind "no answer".
            stop_at = limit.deadline - 0.1 * min(1, limit.left())
        else:
            stop_at = time.monotonic() + patience
        for tries in count(1):
            try:
                # A worker that was running sits out a failover, since it may hold replies.
                with self._diagnosed(outlast=stop_at == math.inf and self._has_written):
                    return self._pool.run(attempt, limit)
            except StoreUnavailable as error:
                if time.monotonic() >= stop_at or limit.give_up():
                    raise
                _report(str(error), tries)
            longest = min(1, 0.01 * 2 ** min(tries - 1, 7))
            time.sleep(min(random.uniform(0, longest), limit.left() / 2))
        raise AssertionError


class _Write(Generic[T]):
    """The tries at one write, of which at most one takes effect."""

    def __init__(self, store: Store, work: Callable[[Transaction], T], mode: Mode) -> None:
        self._store, self._work, self._mode = store, work, mode
        self._name = secrets.token_hex(8)
        self._conflicted = False
        self.sent: tuple[StreamEvent, T] | None = None
        """The last event and the result of a try that has committed, or may have."""

    def attempt(self, session: Session) -> T:
        session.prepare()
        session.begin(self._mode)
        transaction = Transaction(session, self._store.clock, self._store.secret, writing=True)
        # A connection can drop while its commit is on the way. Once that try has let go of this
        # lock, its last event tells whether it was stored.
        transaction.lock("write", [self._name])
        if self.sent and is_stored(session, self.sent[0]):
            session.commit()
            return self.sent[1]
        self.sent = None
        transaction.trust_snapshots = not self._conflicted
        try:
            result = self._work(transaction)
            if last := transaction.finish():
                self.sent = last, result
            secret = tables.secret(session) if self._mode == "exclusive" else None
            session.commit()
        except Exception as error:
            self._conflicted |= self._store.backend.diagnose(error) == CONFLICT
            if session.was_refused():
                self.sent = None
            raise
        self._store.secret = secret or self._store.secret  # an import brings its own
        return result


def _deadline(timeout: float | None) -> float:
    return math.inf if timeout is None else time.monotonic() + timeout


def _report(reason: str, tries: int) -> None:
    if reason.endswith(CONFLICT.cause) and tries < _QUIET_CONFLICTS:
        return  # it is how parallel writers of one new job settle who was first
    if tries & (tries - 1) == 0 or tries % 64 == 0:  # ever more rarely
        log("warning", "store", "contention", decision="retry", reason=reason, tries=tries)
