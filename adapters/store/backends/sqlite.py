"""SQLite: one machine, any number of processes."""

import sqlite3
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from datetime import UTC, datetime
from functools import cache
from itertools import chain
from pathlib import Path
from typing import Any, ClassVar

from eventsourcing.persistence import StoredEvent
from eventsourcing.sqlite import SQLiteApplicationRecorder, SQLiteCursor, SQLiteDatastore
from pydantic_core import to_json

from retryledger.adapters.store.backends.base import CONFLICT, EVENTS, PREFIX, Session, on_conflict
from retryledger.domain.errors import StoreError
from retryledger.projections.projector import Row
from retryledger.projections.read_models import Table

MEMORY = ":memory:"

_BUSY_TIMEOUT = 1.0  # short, since Store retries with jitter and can then notice a shutdown
_PASSING = {
    sqlite3.SQLITE_BUSY,
    sqlite3.SQLITE_LOCKED,
    sqlite3.SQLITE_FULL,
    sqlite3.SQLITE_IOERR,
    sqlite3.SQLITE_PROTOCOL,
}


class SQLiteBackend:
    poll_interval = 0.2

    def __init__(self, path: str) -> None:
        self.name = path
        self.shared = path == MEMORY
        self._path = Path(path).expanduser().absolute()

    def connect(self, *, create: bool) -> Session:
        if self.shared:
            return SQLiteSession(MEMORY)
        if self._path.is_dir():
            raise StoreError(f"{self.name} is a folder, not a ledger")
        if not create and not self._path.exists():
            raise StoreError(f"there is no ledger at {self.name}")
        if not self._path.parent.is_dir():
            raise StoreError(f"cannot create {self.name}: its folder does not exist")
        if self._path.exists() and self._path.stat().st_size == 1:
            # SQLite takes a file of one byte for an empty database, and would overwrite it.
            raise StoreError(f"{self.name}: it is not a retryledger ledger; nothing was changed")
        return SQLiteSession(f"{self._path.as_uri()}?mode={'rwc' if create else 'rw'}")

    def diagnose(self, error: BaseException) -> tuple[bool, str] | None:
        if not isinstance(error, sqlite3.DatabaseError) or not hasattr(error, "sqlite_errorcode"):
            return None
        code = error.sqlite_errorcode & 0xFF
        if code == sqlite3.SQLITE_NOTADB:
            return False, "it is not a retryledger ledger; nothing was changed"
        if code == sqlite3.SQLITE_CONSTRAINT:
            return True, CONFLICT
        return code in _PASSING, str(error)

    def listen(self, wake: Callable[[], None]) -> Callable[[], None]:
        return lambda: None


class _Joined(SQLiteDatastore):
    """Runs the recorder in our transaction, so that events and projections commit together."""

    def __init__(self, connection: sqlite3.Connection) -> None:
        super().__init__(MEMORY, originator_id_type="text")  # its own pool is never opened
        self._connection = connection

    @contextmanager
    def transaction(self, *, commit: bool) -> Iterator[SQLiteCursor]:
        with closing(self._connection.cursor()) as cursor:
            cursor.row_factory = sqlite3.Row
            yield SQLiteCursor(cursor)


class _Recorder(SQLiteApplicationRecorder):
    def _insert_events(
        self, c: SQLiteCursor, stored_events: Sequence[StoredEvent], **_: Any
    ) -> None:
        """Its own statement, with many rows at a time. Nobody here needs the rows' ids."""
        head, marks = self.insert_events_statement.replace("INSERT", "INSERT OR FAIL").split(
            "VALUES "
        )
        rows = [(e.originator_id, e.originator_version, e.topic, e.state) for e in stored_events]
        for size, values in _chunks(rows):
            c.execute(f"{head}VALUES {','.join([marks] * size)}", values)


class SQLiteSession(Session):
    DIALECT = "sqlite"
    TYPES: ClassVar = {"text": "TEXT", "int": "INTEGER", "real": "REAL", "blob": "BLOB"}

    recorder: SQLiteApplicationRecorder

    def __init__(self, uri: str) -> None:
        self._connection = sqlite3.connect(
            uri,
            uri=True,
            timeout=_BUSY_TIMEOUT,
            isolation_level=None,
            check_same_thread=False,
            cached_statements=256,
        )
        self.recorder = _Recorder(_Joined(self._connection), EVENTS)

    def prepare(self) -> None:
        # FULL: a claim must outlast a power cut, or its request would go uncounted.
        for setting in ("journal_mode = WAL", "synchronous = FULL", "secure_delete = ON"):
            self.execute(f"PRAGMA {setting}")
        self.execute("PRAGMA cache_size = -64000")
        self.execute("PRAGMA wal_autocheckpoint = 8000")  # busy pages are then copied less often

    def begin(self, *, write: bool, locked: bool = True) -> datetime:
        self.execute("BEGIN IMMEDIATE" if write else "BEGIN")
        return datetime.now(UTC)

    def execute(self, sql: str, *params: Any) -> list[Row]:
        return self._run(sql, params).fetchall()

    def stream(self, sql: str, *params: Any) -> Iterator[Row]:
        with closing(self._run(sql, params)) as cursor:
            yield from cursor

    def _run(self, sql: str, params: Sequence[Any]) -> sqlite3.Cursor:
        if "?*" in sql:
            sql = sql.replace("?*", "SELECT value FROM json_each(?)")
            params = [to_json(p).decode() if isinstance(p, list) else p for p in params]
        return self._connection.execute(sql, params)

    def upsert(self, table: Table, rows: Sequence[Row], prefix: str = PREFIX) -> None:
        for size, values in _chunks(rows):
            self._connection.execute(_upsert(table, prefix, size), values)

    def table_options(self, table: Table) -> str:
        wide = "snapshot" in table.types or "blob" in table.types.values()
        return "" if wide else " WITHOUT ROWID"

    def tables(self) -> set[str]:
        return {row[0] for row in self.execute("SELECT name FROM sqlite_master")}

    def create_events_table(self) -> None:
        self.recorder.create_table()

    def scrub(self) -> None:
        self.execute("PRAGMA wal_checkpoint(TRUNCATE)")

    def close(self) -> None:
        self._connection.close()


def _chunks(rows: Sequence[Row]) -> Iterator[tuple[int, list[Any]]]:
    """Many rows to a statement, since each statement has to win the interpreter lock back.

    Sizes are powers of two so that few statements need compiling.
    """
    start = 0
    while start < len(rows):
        size = min(256, 1 << (len(rows) - start).bit_length() - 1)
        yield size, list(chain.from_iterable(rows[start : start + size]))
        start += size


@cache
def _upsert(table: Table, prefix: str, size: int) -> str:
    values = ",".join([f"({','.join('?' * len(table.types))})"] * size)
    # An error ends the whole transaction, so OR FAIL spares SQLite a journal for each statement.
    return f"INSERT OR FAIL INTO {prefix}{table.name} AS t VALUES {values} {on_conflict(table)}"
