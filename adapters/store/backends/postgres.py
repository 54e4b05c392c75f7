"""PostgreSQL: workers on many machines, all on the database's clock.

Every setting lasts for one transaction, so a pooler may give each to another connection.
"""

import math
import os
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, suppress
from datetime import datetime
from itertools import count
from pathlib import Path
from typing import Any, ClassVar

import psycopg
from eventsourcing.persistence import EventStore
from psycopg import errors
from psycopg.rows import tuple_row

from retryledger.adapters.store.backends import forks, postgres_events, postgres_sql
from retryledger.adapters.store.backends.base import EVENTS, PREFIX, Diagnosis, Session
from retryledger.adapters.store.backends.postgres_connection import Address, Connection, diagnose
from retryledger.adapters.store.event_mapper import MAPPER
from retryledger.domain.errors import RetryLedgerError
from retryledger.domain.time import from_micros
from retryledger.projections.projector import Row
from retryledger.projections.read_models import Table

_LOCK_TIMEOUT = 2
_SETUP_LOCK = 0x726C6564  # "rled"
_POSITIONS = f"{EVENTS}_notification_id_seq"
# As a number, because psycopg reads a timestamp only in the ISO DateStyle.
_NOW = "SELECT (extract(epoch FROM clock_timestamp()) * 1000000)::bigint"


class PostgresBackend:
    path: Path | None = None
    in_memory = False
    may_share = True

    def __init__(self, url: str) -> None:
        self._address = Address(url)
        self.name = self._address.name
        self.schema: str | None = self._address.schema
        self._pooled = False
        """A transaction pooler keeps neither prepared statements nor a LISTEN."""

    @property
    def poll_interval(self) -> float:
        return 0.25 if self._pooled else 5.0  # 5 s is only in case a notification is lost

    def connect(self, *, create: bool, deadline: float = math.inf) -> Session:
        connection = self._address.connect(deadline)
        connection.deadline = deadline
        try:
            self._pooled = self._pooled or connection.is_pooled()
        except BaseException:
            connection.close()
            raise
        if self._pooled:
            connection.prepare_threshold = None
        return PostgresSession(connection, self._address.schema)

    def diagnose(self, error: BaseException) -> Diagnosis | None:
        if isinstance(error, errors.DuplicatePreparedStatement | errors.InvalidSqlStatementName):
            self._pooled = True  # a pooler that was not recognised when connecting
            return Diagnosis("passing", "a connection pooler lost a prepared statement")
        return diagnose(error) if isinstance(error, psycopg.Error) else None

    def listen(self, wake: Callable[[], None]) -> Callable[[], None]:
        stopped = threading.Event()

        def run() -> None:
            while not stopped.is_set() and not self._pooled:
                with suppress(psycopg.Error, OSError), self._address.connect() as connection:
                    connection.execute(f"LISTEN {EVENTS}")  # every append notifies it
                    wake()  # for whatever came while nobody listened
                    while not stopped.is_set():
                        for _ in connection.notifies(timeout=0.5):
                            wake()
                stopped.wait(0.5)

        threading.Thread(target=run, name="retryledger-listen", daemon=True).start()
        return stopped.set


class PostgresSession(Session):
    DIALECT = "postgres"
    TYPES: ClassVar = {
        "text": 'text COLLATE "C"',  # the same order as SQLite, and cheaper to index
        "int": "bigint",
        "real": "double precision",
        "blob": "bytea",
    }
    POSITION = "notification_id"

    def __init__(self, connection: Connection, schema: str) -> None:
        self._connection = connection
        self._schema = schema
        self._cursor = connection.cursor(row_factory=tuple_row)
        self._stream_numbers = count()
        self._open_streams = 0
        appender, self.recorder = postgres_events.recorders(connection, schema)
        self.events = EventStore(MAPPER, appender)
        super().__init__()

    def prepare(self) -> None:
        """Each transaction makes its own settings."""

    def limit(self, deadline: float) -> None:
        self.deadline = self._connection.deadline = deadline

    def begin(self, *, write: bool, locked: bool = True) -> datetime:
        steps = [
            f"BEGIN ISOLATION LEVEL {'READ COMMITTED' if write else 'REPEATABLE READ'}",
            f'SET LOCAL search_path = "{self._schema}"',
            "SET LOCAL jit = off",
        ]
        if write and not locked:
            steps.append(f"SELECT pg_advisory_xact_lock({_SETUP_LOCK})")
        elif write:
            # Just short of the caller's limit, so that the error says what was waited for.
            wait = min(_LOCK_TIMEOUT, 0.9 * self.time_left())
            steps += [
                f"SET LOCAL lock_timeout = {max(1, int(1000 * wait))}",
                # A frozen worker must not keep the lock from all the others.
                "SET LOCAL idle_in_transaction_session_timeout = '30s'",
                # Plans made while the tables were small would go on scanning them.
                "SET LOCAL enable_seqscan = off",
                "SET LOCAL enable_bitmapscan = off",
                # Not the events table, whose lock would wait for its every vacuum.
                "LOCK TABLE rl_meta IN EXCLUSIVE MODE",
            ]
        self._cursor.execute("; ".join([*steps, _NOW]).encode(), prepare=False)
        while self._cursor.nextset():
            pass
        return from_micros(self._cursor.fetchall()[0][0])

    def execute(self, sql: str, *params: Any) -> list[Row]:
        self._cursor.execute(postgres_sql.translated(sql), postgres_sql.adapted(params))
        return self._cursor.fetchall() if self._cursor.rownumber is not None else []

    def stream(self, sql: str, *params: Any) -> Iterator[Row]:
        name = f"stream_{next(self._stream_numbers)}"
        self._open_streams += 1
        try:
            with self._connection.cursor(name, row_factory=tuple_row) as cursor:
                cursor.itersize = 100 if "rl_blobs" in sql else 2000
                yield from cursor.execute(
                    postgres_sql.translated(sql), postgres_sql.adapted(params)
                )
        finally:
            self._open_streams -= 1

    def upsert(self, table: Table, rows: Sequence[Row], prefix: str = PREFIX) -> None:
        self.upsert_all([(table, rows)], prefix)

    def upsert_all(
        self, writes: Iterable[tuple[Table, Sequence[Row]]], prefix: str = PREFIX
    ) -> None:
        """Write all the tables in one statement, which costs less than one for each."""
        for sql, params in postgres_sql.upserts(writes, prefix):
            self._cursor.execute(sql, params)

    def unawaited(self) -> AbstractContextManager[object]:
        return self._connection.pipelined()

    def tables(self) -> set[str]:
        sql = "SELECT tablename FROM pg_tables WHERE schemaname = ?"
        return {row[0] for row in self.execute(sql, self._schema)}

    def create_events_table(self) -> None:
        # IF NOT EXISTS would need the right to create schemas even where this one exists.
        if not self.value("SELECT 1 FROM pg_namespace WHERE nspname = ?", self._schema):
            self.execute(f'CREATE SCHEMA "{self._schema}"')
        postgres_events.create(self)

    def upgrade_events_table(self) -> None:
        postgres_events.upgrade(self)

    def last_position(self) -> int:
        # To a role that may read only the tables, this view gives null rather than an error.
        sql = "SELECT last_value FROM pg_sequences WHERE schemaname = ? AND sequencename = ?"
        return self.value(sql, self._schema, _POSITIONS) or 0

    def skip_to(self, position: int) -> None:
        if position:
            self.execute(f"SELECT setval('{_POSITIONS}', ?)", position)

    def scrub(self) -> None:
        """Deleted rows go with the server's own vacuum."""

    def recover(self, error: BaseException) -> bool:
        # A stream that is still open would close its cursor in some later transaction.
        if isinstance(error, RetryLedgerError) and not self._open_streams:
            with suppress(psycopg.Error):
                self._connection.rollback()
                return True
        return False

    def close(self) -> None:
        if self.pid == os.getpid():
            self._connection.close()
        else:  # closing would say goodbye to the server on the parent's behalf
            forks.INHERITED.append(self)

    def before_fork(self) -> None:
        """The connection looks after itself."""

    def after_fork(self, *, in_child: bool) -> None:
        self.closed_by_fork |= in_child
