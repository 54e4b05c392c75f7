"""PostgreSQL: writers on many machines at once, all on the database's clock.

A writer locks only the jobs and names that it has in hand. What all writers share, such as
positions and counters, it changes in one last message that takes a lock and ends with COMMIT. The
server reads a message whole before it starts on it, so no client can freeze while it has that lock.

Every setting lasts for one transaction and nothing is prepared, so a pooler may give each
transaction to another connection.
"""

import hashlib
import math
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from functools import lru_cache
from itertools import count
from pathlib import Path
from typing import Any

import psycopg
from psycopg.pq import TransactionStatus
from psycopg.sql import Literal
from pydantic_core import to_json

from retryledger.adapters.store.backends import forks
from retryledger.adapters.store.backends.base import (
    PREFIX,
    ErrorMeaning,
    Mode,
    Session,
    TimeLimit,
    by_size,
    on_conflict,
)
from retryledger.adapters.store.backends.postgres_connection import (
    Address,
    Connection,
    diagnose,
    lost_a_race,
)
from retryledger.adapters.store.backends.postgres_upgrade import VACUUM
from retryledger.domain.errors import RetryLedgerError
from retryledger.domain.time import from_micros
from retryledger.projections.tables import Row, Table

# As a number, because psycopg reads a timestamp only in the ISO DateStyle.
_CLOCK = "CAST(extract(epoch FROM clock_timestamp()) * 1000000 AS bigint)"

_LOCK_WAIT = 1.0  # short, because whoever waits for one lock holds others meanwhile
_LONGEST_WRITE = 30.0
_WATCH_EVERY = 0.05
_SETUP_LOCK = 0x726C6564  # "rled"
_POSITIONS = "rl_events_rowid_seq"
# PostgreSQL refuses a jsonb value past 256 MB, and a message past 1 GB.
_MOST_BYTES = 16 * 2**20
# After how many seconds the server takes back what a frozen writer has in hand.
_FROZEN_AFTER = {"write": 10, "exclusive": 30}
_BEGIN: dict[Mode, tuple[str, ...]] = {
    "read": (),
    "create": (f"SELECT pg_advisory_xact_lock({_SETUP_LOCK})",),
    "write": (
        # A queue's statistics are always out of date, and only an index scan prunes dead entries.
        "SET LOCAL enable_seqscan = off",
        "SET LOCAL enable_bitmapscan = off",
        "LOCK TABLE rl_meta IN ROW EXCLUSIVE MODE",  # it conflicts only with an exclusive writer
    ),
    "exclusive": ("SET LOCAL enable_seqscan = off", "LOCK TABLE rl_meta IN EXCLUSIVE MODE"),
}


class PostgresBackend:
    path: Path | None = None
    in_memory = False
    may_share = True
    poll_interval = 1.0

    def __init__(self, url: str) -> None:
        self._address = Address(url)
        self.name = self._address.name
        self.schema: str | None = self._address.schema

    def connect(self, *, create: bool, limit: TimeLimit) -> Session:
        return PostgresSession(self._address.connect(limit), self._address.schema)

    def diagnose(self, error: BaseException) -> ErrorMeaning | None:
        return diagnose(error) if isinstance(error, psycopg.Error) else None

    def listen(self, wake: Callable[[], None]) -> Callable[[], None]:
        """By asking. NOTIFY would make commits queue across the server, and passes no pooler."""
        stopped = threading.Event()
        latest = (
            f'SELECT (SELECT max(rowid) FROM "{self.schema}".rl_events), '
            f'(SELECT max(id) FROM "{self.schema}".rl_inbox)'
        ).encode()

        def watch() -> None:
            seen = None
            while not stopped.is_set():
                with suppress(psycopg.Error, OSError), self._address.connect() as connection:
                    while not stopped.wait(_WATCH_EVERY):
                        if seen != (seen := connection.execute(latest).fetchone()):
                            wake()
                stopped.wait(0.5)

        threading.Thread(target=watch, name="retryledger-listen", daemon=True).start()
        return stopped.set


@dataclass
class _Queued:
    sql: bytes
    rows: list[Row] | None = None
    """None until it has been sent."""


class PostgresSession(Session):
    DIALECT = "postgres"
    FOR_UPDATE = " FOR UPDATE"
    SKIP_LOCKED = " FOR UPDATE SKIP LOCKED"

    def __init__(self, connection: Connection, schema: str) -> None:
        self._connection = connection
        self._cursor = connection.cursor()
        self._schema_name, self.schema = schema, f'"{schema}"'
        self._queue: list[_Queued] = []
        self._has_turn = False
        self._now: datetime | None = None
        self._stream_numbers = count()
        super().__init__()

    def begin(self, mode: Mode) -> None:
        self.parallel, self._has_turn, self._now = mode == "write", False, None
        self._connection.longest = _LONGEST_WRITE if self.parallel else math.inf
        # Just short of the caller's limit, so that the error says what was waited for.
        wait = max(1, int(1000 * min(_LOCK_WAIT, 0.9 * self.limit.left())))
        settings = {"search_path": self.schema, "jit": "off", "lock_timeout": wait}
        if seconds := _FROZEN_AFTER.get(mode):
            for name in ("idle_in_transaction_session_timeout", "tcp_user_timeout"):
                settings[name] = 1000 * seconds
        steps = (
            f"BEGIN ISOLATION LEVEL {'REPEATABLE READ' if mode == 'read' else 'READ COMMITTED'}",
            *(f"SET LOCAL {name} = {value}" for name, value in settings.items()),
            *_BEGIN[mode],
        )
        self._queue = [_Queued(step.encode()) for step in steps]
        if mode in ("exclusive", "create"):
            self._send()

    def now(self) -> datetime:
        if self._now is None:
            self._send()
        assert self._now
        return self._now

    def later(self, sql: str, *params: Any) -> Callable[[], list[Row]]:
        if sql.endswith(self.FOR_UPDATE):
            self._now = None
        self._queue.append(queued := _Queued(self._filled(sql, params)))

        def rows() -> list[Row]:
            if queued.rows is None:
                self._send()
            return queued.rows or []

        return rows

    def execute(self, sql: str, *params: Any) -> list[Row]:
        return self.later(sql, *params)()

    def stream(self, sql: str, *params: Any, large: bool = False) -> Iterator[Row]:
        name = f"stream_{next(self._stream_numbers)}"
        size = 100 if large else 2000
        self.later(f"DECLARE {name} NO SCROLL CURSOR FOR {sql}", *params)
        while True:
            yield from (rows := self.execute(f"FETCH {size} FROM {name}"))
            if len(rows) < size:
                self.later(f"CLOSE {name}")
                return

    def upsert(self, table: Table, rows: Sequence[Row]) -> None:
        if table.secret:
            self._upsert_as_parameters(table, rows)
            return
        for piece in _as_json(rows):
            self.later(_upsert(table), piece)
            if len(piece) > _MOST_BYTES / 4 and not self._has_turn:
                self._send()

    def lock(self, space: str, names: list[str], *, wait: bool) -> set[str]:
        keys = {name: self._key(space, name) for name in names}
        ordered = [str(key) for key in sorted(keys.values())]
        self._now = None
        if wait:
            self.later("SELECT count(pg_advisory_xact_lock(k)) FROM unnest(?::bigint[]) k", ordered)
            return set(names)
        sql = "SELECT k FROM unnest(?::bigint[]) k WHERE pg_try_advisory_xact_lock(k)"
        held = {key for (key,) in self.execute(sql, ordered)}
        return {name for name, key in keys.items() if key in held}

    def take_turn(self) -> None:
        if self.parallel:
            self._has_turn = True
            self.later("SET LOCAL lock_timeout = '10s'")  # those ahead are all at work
            self.later("SELECT pg_advisory_xact_lock(?)", self._key("commit", ""))

    def commit(self) -> None:
        self._has_turn = False
        self.execute("COMMIT")

    def was_refused(self) -> bool:
        return self._connection.info.transaction_status == TransactionStatus.INERROR

    def recover(self, error: BaseException) -> bool:
        self._queue = []
        if isinstance(error, RetryLedgerError) or lost_a_race(error):
            with suppress(psycopg.Error):
                self._connection.rollback()
                return True
        return False

    def close(self) -> None:
        if self.pid == os.getpid():
            self._connection.close()
        else:  # closing would say goodbye to the server on the parent's behalf
            forks.INHERITED.append(self)

    def tables(self) -> set[str]:
        sql = "SELECT tablename FROM pg_tables WHERE schemaname = ?"
        return {name for (name,) in self.execute(sql, self._schema_name)}

    def definition(self, table: Table) -> str:
        # The C collation is the order that SQLite has, and is cheaper to index.
        types = {"text": 'text COLLATE "C"'}
        columns = [f'"{name}" {types.get(kind, kind)}' for name, kind in table.types.items()]
        if table.serial:
            columns.append(f"{table.serial} bigint GENERATED BY DEFAULT AS IDENTITY")
        return f"({', '.join(columns)}, PRIMARY KEY ({table.key}))"

    def create_events_table(self) -> None:
        # IF NOT EXISTS would need the right to create schemas even where this one exists.
        if not self.value("SELECT 1 FROM pg_namespace WHERE nspname = ?", self._schema_name):
            self.later(f"CREATE SCHEMA {self.schema}")
        self.later(
            'CREATE TABLE rl_events (originator_id text COLLATE "C" NOT NULL, '
            "originator_version bigint NOT NULL, topic text NOT NULL, state bytea NOT NULL, "
            "rowid bigserial, PRIMARY KEY (originator_id, originator_version)) "
            f"WITH ({VACUUM})"
        )
        self.later("CREATE UNIQUE INDEX rl_events_1 ON rl_events (rowid)")

    def last_position(self) -> int:
        # To a role that may read only the tables, this view gives null rather than an error.
        sql = "SELECT last_value FROM pg_sequences WHERE schemaname = ? AND sequencename = ?"
        return self.value(sql, self._schema_name, _POSITIONS) or 0

    def skip_to(self, position: int) -> None:
        if position:
            self.execute(f"SELECT setval('{_POSITIONS}', ?)", position)

    def after_fork(self, *, in_child: bool) -> None:
        self.closed_by_fork |= in_child

    def _send(self) -> None:
        """Send all that is queued as one message."""
        assert not self._has_turn, "the lock on commits would be held across a round trip"
        clock = _Queued(f"SELECT {_CLOCK}".encode())
        queue, self._queue = self._queue + [clock] * (self._now is None), []
        cursor, self._connection.limit = self._cursor, self.limit
        cursor.execute(self._connection.mark + b"\n;".join([queued.sql for queued in queue]))
        for queued in queue:
            queued.rows = [] if cursor.rownumber is None else cursor.fetchall()
            cursor.nextset()
        if clock.rows:
            self._now = from_micros(clock.rows[0][0])

    def _filled(self, sql: str, params: Sequence[Any]) -> bytes:
        """A message of several statements takes no parameters, so psycopg quotes them here."""
        if not params:
            return sql.encode()
        first, *rest = sql.encode().split(b"?")
        values = (_array(p) if isinstance(p, list) else p for p in params)
        return first + b"".join(
            Literal(value).as_bytes(self._connection) + text
            for value, text in zip(values, rest, strict=True)
        )

    def _upsert_as_parameters(self, table: Table, rows: Sequence[Row]) -> None:
        """It takes a round trip of its own, but keeps the rows out of the server's log."""
        for piece in by_size(table, rows, _MOST_BYTES):
            if self._queue:
                self._send()
            columns = list(map(list, zip(*piece, strict=True)))
            self._cursor.execute(self._connection.mark + _upsert(table).encode(), columns)

    def _key(self, space: str, name: str) -> int:
        text = f"{self.schema} {space} {name}".encode(errors="replace")
        return int.from_bytes(hashlib.blake2b(text, digest_size=8).digest(), signed=True)


def _array(items: list[Any]) -> str:
    """An array's text form, which psycopg takes several times as long to write."""
    quoted = (str(item).replace("\\", "\\\\").replace('"', '\\"') for item in items)
    return '{"' + '","'.join(quoted) + '"}' if items else "{}"


def _as_json(rows: Sequence[Row]) -> Iterator[str]:
    """Far cheaper to send than a statement for each row. The pieces keep the rows' order."""
    if not rows:
        return
    data = to_json(rows, bytes_mode="hex")
    if len(data) <= _MOST_BYTES or len(rows) == 1:
        yield data.decode()
        return
    step = max(1, len(rows) // (len(data) // _MOST_BYTES + 1))
    for start in range(0, len(rows), step):
        yield from _as_json(rows[start : start + step])


@lru_cache(maxsize=64)
def _upsert(table: Table) -> str:
    types = list(table.types.values())
    if table.secret:
        source = f"SELECT * FROM unnest({', '.join(f'%b::{to}[]' for to in types)})"
    else:
        columns = ", ".join(
            f"decode(r->>{index}, 'hex')" if to == "bytea" else f"(r->>{index})::{to}"
            for index, to in enumerate(types)
        )
        source = f"SELECT {columns} FROM jsonb_array_elements(?) r"
    return f"INSERT INTO {PREFIX}{table.name} AS t ({table.columns}) {source} {on_conflict(table)}"
