"""PostgreSQL: workers on many machines, all on the database's clock."""

import re
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from functools import cached_property
from itertools import count
from typing import Any, ClassVar, cast
from urllib.parse import unquote

import psycopg
from eventsourcing.persistence import StoredEvent
from eventsourcing.postgres import PostgresApplicationRecorder, PostgresDatastore
from psycopg import errors
from psycopg.conninfo import conninfo_to_dict
from psycopg.rows import DictRow, dict_row, tuple_row
from psycopg.sql import SQL, Composed, Identifier

from retryledger.adapters.store.backends import postgres_sql
from retryledger.adapters.store.backends.base import CONFLICT, EVENTS, PREFIX, Session
from retryledger.domain.errors import InvalidInput
from retryledger.projections.projector import Row
from retryledger.projections.read_models import Table

_LOCK_TIMEOUT = 2
_SETUP_LOCK = 0x726C6564  # "rled"
_PASSING = (
    psycopg.OperationalError,  # connections, lock timeouts, deadlocks, a full disk
    psycopg.InterfaceError,
    errors.IdleInTransactionSessionTimeout,
    errors.ReadOnlySqlTransaction,  # the old primary, after a failover
)
# Notice a dead peer in about half a minute, unless the URL says otherwise.
_CONNECTION_DEFAULTS = {
    "application_name": "retryledger",
    "client_encoding": "utf8",
    "connect_timeout": "10",
    "keepalives_idle": "15",
    "keepalives_interval": "5",
    "keepalives_count": "3",
    "tcp_user_timeout": "30000",
}


class PostgresBackend:
    shared = False
    poll_interval = 5.0  # only in case a notification is lost

    def __init__(self, url: str) -> None:
        base, _, query = url.partition("?")
        options = query.split("&") if query else []
        schemas = [unquote(option[7:]) for option in options if option.startswith("schema=")]
        self._schema = schemas[-1] if schemas else "public"
        if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]{0,62}", self._schema):
            raise InvalidInput("a schema's name is up to 63 letters, digits and underscores")
        rest = "&".join(option for option in options if not option.startswith("schema="))
        try:
            given = conninfo_to_dict(f"{base}?{rest}" if rest else base)
        except psycopg.Error:  # libpq's message would quote the URL, password and all
            given = None
        # An unescaped / or @ in a password makes libpq read part of it as the host or database.
        if given is None or any("@" in str(given.get(p, "")) for p in ("host", "port", "dbname")):
            raise InvalidInput(
                "the PostgreSQL URL cannot be read; check its options, and percent-encode any of "
                "@ / ? % and spaces in the password"
            )
        self._params: dict[str, Any] = _CONNECTION_DEFAULTS | given
        port = f":{given['port']}" if given.get("port") else ""
        self.name = f"postgresql://{given.get('host', '')}{port}/{given.get('dbname', '')}"
        self.name += f"?schema={self._schema}" if schemas else ""

    def connect(self, *, create: bool) -> Session:
        return PostgresSession(self._connection(), self._schema)

    def _connection(self) -> psycopg.Connection[DictRow]:
        return psycopg.connect(autocommit=True, row_factory=dict_row, **self._params)

    def diagnose(self, error: BaseException) -> tuple[bool, str] | None:
        if not isinstance(error, psycopg.Error):
            return None
        if isinstance(error, errors.UniqueViolation):
            return True, CONFLICT
        return isinstance(error, _PASSING), str(error).partition("\n")[0]

    def listen(self, wake: Callable[[], None]) -> Callable[[], None]:
        stopped = threading.Event()

        def run() -> None:
            while not stopped.is_set():
                with suppress(psycopg.Error), self._connection() as connection:
                    connection.execute(f"LISTEN {EVENTS}")  # the recorder notifies on each append
                    wake()  # for whatever came while nobody listened
                    while not stopped.is_set():
                        for _ in connection.notifies(timeout=0.5):
                            wake()
                stopped.wait(0.5)

        threading.Thread(target=run, name="retryledger-listen", daemon=True).start()
        return stopped.set


class _Joined(PostgresDatastore):
    """Runs the recorder in our transaction, so that events and projections commit together.

    psycopg's errors pass through untranslated, which also keeps the recorder from retrying
    inside a transaction that is already lost.
    """

    def __init__(self, connection: psycopg.Connection[DictRow], schema: str) -> None:
        super().__init__(
            *("", "", "", "", ""),  # its own pool is never opened
            schema=schema,
            originator_id_type="text",
            lock_timeout=_LOCK_TIMEOUT,
            enable_db_functions=True,  # one statement for an append; `begin` has taken the lock
        )
        self._connection = connection

    @contextmanager
    def get_connection(self) -> Iterator[psycopg.Connection[DictRow]]:
        yield self._connection

    def register_type_adapters(self) -> None:
        """None are needed: `_Recorder` sends no records."""


class _Recorder(PostgresApplicationRecorder):
    def insert_events(self, stored_events: Sequence[StoredEvent], **_: Any) -> None:
        """Its own function, given the events as JSON. Nobody here needs the rows' ids.

        psycopg would quote an array of records field by field, in Python.
        """
        rows = [
            (e.originator_id, e.originator_version, e.topic, e.state.hex()) for e in stored_events
        ]
        with self.datastore.get_connection() as connection:
            for piece in postgres_sql.as_json(rows):
                connection.execute(self._statement, [piece], prepare=True)

    @cached_property
    def _statement(self) -> Composed:
        return SQL(
            "SELECT count(*) FROM {}(ARRAY("
            "SELECT ROW(r->>0, (r->>1)::bigint, r->>2, decode(r->>3, 'hex'))::{} "
            "FROM jsonb_array_elements(%s::jsonb) r))"
        ).format(
            Identifier(self.datastore.schema, self.pg_function_name_insert_events),
            Identifier(self.datastore.schema, self.stored_event_type_name),
        )


class PostgresSession(Session):
    DIALECT = "postgres"
    TYPES: ClassVar = {
        "text": 'text COLLATE "C"',  # the same order as SQLite, and cheaper to index
        "int": "bigint",
        "real": "double precision",
        "blob": "bytea",
    }

    recorder: PostgresApplicationRecorder

    def __init__(self, connection: psycopg.Connection[DictRow], schema: str) -> None:
        self._connection = connection
        self._schema = schema
        self._cursor = connection.cursor(row_factory=tuple_row)
        self._streams = count()
        self._cursor.execute(f'SET search_path = "{schema}"; SET jit = off; SET timezone = UTC')
        self.recorder = _Recorder(_Joined(connection, schema), events_table_name=EVENTS)

    def prepare(self) -> None:
        """Its settings were made on connecting."""

    def begin(self, *, write: bool, locked: bool = True) -> datetime:
        if not write:
            start = "BEGIN ISOLATION LEVEL REPEATABLE READ"
        elif not locked:
            start = f"BEGIN; SELECT pg_advisory_xact_lock({_SETUP_LOCK})"
        else:
            start = (
                "BEGIN ISOLATION LEVEL READ COMMITTED; "
                f"SET LOCAL lock_timeout = '{_LOCK_TIMEOUT}s'; "
                # A frozen worker must not keep the lock from all the others.
                "SET LOCAL idle_in_transaction_session_timeout = '30s'; "
                # Plans made while the tables were small would go on scanning them.
                "SET LOCAL enable_seqscan = off; SET LOCAL enable_bitmapscan = off; "
                # Not the events table, as the recorder would: that waits for its every vacuum.
                "LOCK TABLE rl_meta IN EXCLUSIVE MODE"
            )
        self._cursor.execute(f"{start}; SELECT clock_timestamp()", prepare=False)
        while self._cursor.nextset():
            pass
        return cast(datetime, self._cursor.fetchall()[0][0]).astimezone(UTC)

    def execute(self, sql: str, *params: Any) -> list[Row]:
        self._cursor.execute(postgres_sql.translated(sql), postgres_sql.adapted(params))
        return self._cursor.fetchall() if self._cursor.rownumber is not None else []

    def stream(self, sql: str, *params: Any) -> Iterator[Row]:
        name = f"stream_{next(self._streams)}"
        with self._connection.cursor(name, row_factory=tuple_row) as cursor:
            cursor.itersize = 100 if "rl_blobs" in sql else 2000
            yield from cursor.execute(postgres_sql.translated(sql), postgres_sql.adapted(params))

    def upsert(self, table: Table, rows: Sequence[Row], prefix: str = PREFIX) -> None:
        self.upsert_all([(table, rows)], prefix)

    def upsert_all(
        self, writes: Iterable[tuple[Table, Sequence[Row]]], prefix: str = PREFIX
    ) -> None:
        """Together, since other writers wait out every round trip."""
        for sql, params in postgres_sql.upserts(writes, prefix):
            self._cursor.execute(sql, params)

    def tables(self) -> set[str]:
        # A schema may be shared with an application, so only our own prefix matters.
        sql = "SELECT tablename FROM pg_tables WHERE schemaname = ? AND starts_with(tablename, ?)"
        return {row[0] for row in self.execute(sql, self._schema, PREFIX)}

    def create_events_table(self) -> None:
        # IF NOT EXISTS would need the right to create schemas even where this one exists.
        if not self.value("SELECT 1 FROM pg_namespace WHERE nspname = ?", self._schema):
            self.execute(f'CREATE SCHEMA "{self._schema}"')
        self.recorder.create_table()

    def scrub(self) -> None:
        """Deleted rows go with the server's own vacuum."""

    def close(self) -> None:
        self._connection.close()
