"""SQLite: one machine and any number of processes, whose writers take turns."""

import math
import os
import shutil
import sqlite3
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from functools import lru_cache
from itertools import chain
from pathlib import Path
from typing import Any

from pydantic_core import to_json

from retryledger.adapters.store.backends import forks, sqlite_locks
from retryledger.adapters.store.backends.base import (
    CONFLICT,
    PREFIX,
    ErrorMeaning,
    Mode,
    Session,
    TimeLimit,
    by_size,
    on_conflict,
)
from retryledger.domain.errors import StoreError
from retryledger.projections.tables import Row, Table

_MEMORY = ":memory:"

_BUSY_TIMEOUT = 1.0  # short, since Store retries with jitter and can then notice a shutdown
_PAGE = 4096
_MOST_LOG_PAGES = 8192  # the longer the log, the less often busy pages are copied out of it
_TYPES = {"text": "TEXT", "bigint": "INTEGER", "double precision": "REAL", "bytea": "BLOB"}
_SHARED = "?shared=true"
_PASSING = {
    sqlite3.SQLITE_BUSY,
    sqlite3.SQLITE_LOCKED,
    sqlite3.SQLITE_IOERR,
    sqlite3.SQLITE_PROTOCOL,
}


class SQLiteBackend:
    poll_interval = 0.2
    schema: str | None = None

    def __init__(self, db: str) -> None:
        self.name = db.removesuffix(_SHARED)
        self.may_share = db != self.name
        self.in_memory = self.name == _MEMORY
        self.path = None if self.in_memory else Path(os.path.realpath(Path(self.name).expanduser()))

    def connect(self, *, create: bool, limit: TimeLimit) -> Session:
        if path := self.path:
            if path.is_dir():
                raise StoreError(f"{self.name} is a folder, not a ledger")
            if not create and not path.exists():
                raise StoreError(f"there is no ledger at {self.name}")
            if not path.parent.is_dir():
                raise StoreError(f"cannot create {self.name}: its folder does not exist")
            if path.exists() and path.stat().st_size == 1:
                # SQLite takes a file of one byte for an empty database, and would overwrite it.
                raise StoreError(
                    f"{self.name}: it is not a retryledger ledger; nothing was changed"
                )
        with forks.LOCK:
            if path and create:
                # It holds credentials. SQLite gives the -wal and -shm files the same mode, and
                # explains any failure better when it tries the file itself.
                with suppress(OSError):
                    os.close(os.open(path, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o600))
            return SQLiteSession(path, create=create)

    def diagnose(self, error: BaseException) -> ErrorMeaning | None:
        code = _result_code(error)
        if code is None:
            return None
        if code == sqlite3.SQLITE_NOTADB:
            return ErrorMeaning("permanent", "it is not a retryledger ledger; nothing was changed")
        if code == sqlite3.SQLITE_CONSTRAINT:
            return CONFLICT
        if code == sqlite3.SQLITE_FULL:
            return ErrorMeaning(
                "passing", "; ".join([str(error), *getattr(error, "__notes__", ())])
            )
        if code == sqlite3.SQLITE_CANTOPEN and self._is_accessible():
            return ErrorMeaning("passing", f"{error}; the process may have too many files open")
        return ErrorMeaning("passing" if code in _PASSING else "permanent", str(error))

    def listen(self, wake: Callable[[], None]) -> Callable[[], None]:
        return lambda: None

    def _is_accessible(self) -> bool:
        places = (self.path, self.path.parent) if self.path else ()
        return all(os.access(place, os.R_OK | os.W_OK) for place in places)


class SQLiteSession(Session):
    DIALECT = "sqlite"

    schema = "main"
    _open = _prepared = False

    def __init__(self, path: Path | None, *, create: bool) -> None:
        self._connection = sqlite3.connect(
            f"{path.as_uri()}?mode={'rwc' if create else 'rw'}" if path else _MEMORY,
            uri=True,
            timeout=_BUSY_TIMEOUT,
            isolation_level=None,
            check_same_thread=False,
            cached_statements=256,
        )
        self._path, self._inode = path, _inode(path)
        self._in_use = threading.RLock()
        """Held during each call into SQLite, so that a fork never lands in the middle of one."""
        self._streams: set[sqlite3.Cursor] = set()
        self._settings: dict[str, int] = {}
        self._thread = threading.get_ident()
        super().__init__()
        self._open = True

    def prepare(self) -> None:
        if self._prepared:
            return
        self._limit_waits()
        has_log = self.value("PRAGMA journal_mode = WAL") == "wal"
        # FULL: a claim must outlast a power cut, or its request would go uncounted.
        for setting in ("synchronous = FULL", "secure_delete = ON", "cache_size = -64000"):
            self.execute(f"PRAGMA {setting}")
        shared = any(not name.startswith(PREFIX) for name in self.tables())
        with forks.LOCK:
            if self._path and has_log and self._open:
                sqlite_locks.hold(self._path, self, shared=shared)
        self._prepared = True

    def begin(self, mode: Mode) -> None:
        write = mode != "read"
        with forks.LOCK:  # a fork that is waiting for transactions to end goes first
            self._thread = threading.get_ident()
        self._limit_waits()
        if write and self._path:
            if _inode(self._path) != self._inode:  # SQLite would go on committing to the old file
                raise StoreError(f"{self._path} was deleted or replaced while it was open")
            self._limit_log(self._path)
        self.execute("BEGIN IMMEDIATE" if write else "BEGIN")

    def now(self) -> datetime:
        return datetime.now(UTC)

    def later(self, sql: str, *params: Any) -> Callable[[], list[Row]]:
        rows = self.execute(sql, *params)
        return lambda: rows

    def _limit_waits(self) -> None:
        self._set("busy_timeout", int(1000 * min(_BUSY_TIMEOUT, self.limit.left())))

    def _limit_log(self, path: Path) -> None:
        """A log that filled its volume could never be emptied, so it gets a quarter of the rest."""
        room = max(16, shutil.disk_usage(path.parent).free // 4 // _PAGE)
        pages = min(_MOST_LOG_PAGES, 1 << room.bit_length() - 1)
        self._set("wal_autocheckpoint", pages)
        self._set("journal_size_limit", 2 * pages * _PAGE)

    def _set(self, name: str, value: int) -> None:
        if self._settings.get(name) != value:
            self.execute(f"PRAGMA {name} = {value}")
            self._settings[name] = value

    def execute(self, sql: str, *params: Any) -> list[Row]:
        with self._in_use:
            try:
                return self._run(sql, params).fetchall()
            except sqlite3.OperationalError as error:
                if _result_code(error) is not None or not sql.startswith("SELECT"):
                    raise
            # Damage has left text that is not UTF-8, which must not fail the whole query.
            self._connection.text_factory = lambda data: data.decode(errors="replace")
            try:
                return self._run(sql, params).fetchall()
            finally:
                self._connection.text_factory = str

    def stream(self, sql: str, *params: Any, large: bool = False) -> Iterator[Row]:
        with self._in_use:
            cursor = self._run(sql, params)
            self._streams.add(cursor)
        try:
            while rows := self._more(cursor, 1 if large else 500):
                yield from rows
        finally:
            with self._in_use:
                self._end_streams({cursor})

    def _more(self, cursor: sqlite3.Cursor, count: int) -> list[Row]:
        with self._in_use:
            return cursor.fetchmany(count)

    def _end_streams(self, cursors: set[sqlite3.Cursor]) -> None:
        for cursor in cursors & self._streams:
            self._streams.remove(cursor)
            cursor.close()

    def _run(self, sql: str, params: Sequence[Any]) -> sqlite3.Cursor:
        if "ANY(?)" in sql or "ALL(?)" in sql:  # SQLite has no arrays, so lists go as JSON
            among = "IN (SELECT value FROM json_each(?))"
            sql = sql.replace("= ANY(?)", among).replace("<> ALL(?)", f"NOT {among}")
            params = [to_json(p).decode() if isinstance(p, list) else p for p in params]
        return self._connection.execute(sql, params)

    def upsert(self, table: Table, rows: Sequence[Row]) -> None:
        # SQLite copies all of a statement's values, and payloads and results may be large.
        for piece in by_size(table, rows, 2**20) if table.secret else [rows]:
            for size, values in _chunks(piece):
                with self._in_use:
                    self._connection.execute(_upsert(table, size), values)

    def definition(self, table: Table) -> str:
        columns = ", ".join(f'"{name}" {_TYPES[kind]}' for name, kind in table.types.items())
        if table.serial:
            return f"({columns}, {table.serial} INTEGER PRIMARY KEY, UNIQUE ({table.key}))"
        return f"({columns}, PRIMARY KEY ({table.key})){'' if table.wide else ' WITHOUT ROWID'}"

    def tables(self) -> set[str]:
        rows = self.execute("SELECT tbl_name FROM sqlite_master")
        return {name for (name,) in rows if not name.startswith("sqlite_")}

    def create_events_table(self) -> None:
        # The recorder's own table would reuse the positions of purged events, and VACUUM could
        # renumber it.
        self.execute(
            "CREATE TABLE rl_events (originator_id TEXT NOT NULL, "
            "originator_version INTEGER NOT NULL, topic TEXT NOT NULL, state BLOB NOT NULL, "
            "rowid INTEGER PRIMARY KEY AUTOINCREMENT, UNIQUE (originator_id, originator_version))"
        )

    def last_position(self) -> int:
        return self.value("SELECT seq FROM sqlite_sequence WHERE name = 'rl_events'") or 0

    def skip_to(self, position: int) -> None:
        self.execute("DELETE FROM sqlite_sequence WHERE name = 'rl_events'")
        self.execute("INSERT INTO sqlite_sequence VALUES ('rl_events', ?)", position)

    def scrub(self) -> bool:
        self.prepare()
        self._limit_waits()
        return not self.value("PRAGMA wal_checkpoint(TRUNCATE)")

    def recover(self, error: BaseException) -> bool:
        with self._in_use, suppress(sqlite3.Error, OSError):
            self._end_streams(self._streams)
            self._connection.rollback()
            if _result_code(error) == sqlite3.SQLITE_FULL and self._path:
                error.add_note(self._room_needed(self._path))
                self.scrub()  # the room that the log takes may be all that is missing
            return _result_code(error) in (None, sqlite3.SQLITE_BUSY)
        return False

    def _room_needed(self, path: Path) -> str:
        """The file has to grow by the log's new pages before the log can be emptied."""
        size = self.value("PRAGMA page_count") * self.value("PRAGMA page_size")
        needed = math.ceil(max(0, size - path.stat().st_size) / 10**6) + 1
        return f"free at least {needed} MB on the volume that holds {path.parent}"

    def close(self) -> None:
        if self._path and self.pid != os.getpid():
            forks.INHERITED.append(self)
            return
        with forks.LOCK, self._in_use:
            self._open = False
            self._end_streams(self._streams)  # an open cursor would keep the file open
            sqlite_locks.release(self)
            self._connection.close()
            sqlite_locks.close_unused()

    def before_fork(self) -> None:
        """Close the connection, because a child would inherit SQLite's belief that it holds locks.

        A transaction that does not end in time is rolled back, and the store runs it again.
        """
        if self._path is None:
            self._in_use.acquire()
            return
        give_up = time.monotonic() + self.fork_wait * (self._thread != threading.get_ident())
        while self._open and self.pid == os.getpid():
            with self._in_use:
                if not self._connection.in_transaction or time.monotonic() >= give_up:
                    self.closed_by_fork = True
                    self.close()
                    return
            time.sleep(0.001)

    def after_fork(self, *, in_child: bool) -> None:
        if self._path is None:
            if in_child and self._open:  # the thread that began a transaction does not exist here
                self._connection.rollback()
            with suppress(RuntimeError):
                self._in_use.release()

    def __del__(self) -> None:
        # A ledger that was never closed should still leave one file behind, not three.
        if self._open and forks.LOCK.acquire(blocking=False):
            try:
                self.close()
            finally:
                forks.LOCK.release()


def _result_code(error: BaseException) -> int | None:
    """SQLite's primary result code, if the error is SQLite's own."""
    code = getattr(error, "sqlite_errorcode", None) if isinstance(error, sqlite3.Error) else None
    return None if code is None else code & 0xFF


def _inode(path: Path | None) -> int | None:
    try:
        return path.stat().st_ino if path else None
    except FileNotFoundError:
        return None


def _chunks(rows: Sequence[Row]) -> Iterator[tuple[int, list[Any]]]:
    """Many rows to a statement, since each statement has to win the interpreter lock back.

    Sizes are powers of two so that few statements need compiling. None is bound as NaN, which
    SQLite stores as NULL, because Python searches for an adapter each time that it meets None.
    """
    start, null = 0, math.nan
    while start < len(rows):
        size = min(256, 1 << (len(rows) - start).bit_length() - 1)
        values = chain.from_iterable(rows[start : start + size])
        yield size, [null if value is None else value for value in values]
        start += size


@lru_cache(maxsize=512)
def _upsert(table: Table, size: int) -> str:
    values = ",".join([f"({','.join('?' * len(table.types))})"] * size)
    # An error ends the whole transaction, so OR FAIL spares SQLite a journal for each statement.
    return (
        f"INSERT OR FAIL INTO {PREFIX}{table.name} AS t ({table.columns}) "
        f"VALUES {values} {on_conflict(table)}"
    )
