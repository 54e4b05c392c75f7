"""Inserting into the inbox through a caller's own connection, whichever library made it.

Nothing here commits, rolls back or changes a setting, and a driver's errors reach the caller
unchanged. None of these libraries is imported unless the caller has imported it.
"""

import os
import secrets
import sqlite3
import sys
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial
from typing import Any, Generic, TypeVar

from retryledger.adapters.store.inbox import InboxRow
from retryledger.adapters.store.store import Store
from retryledger.domain.errors import InvalidInput
from retryledger.domain.time import from_micros, utc

T = TypeVar("T")
Values = Mapping[str, object]
Rows = Sequence[Sequence[Any]]
Prepare = Callable[[datetime], tuple[Sequence[InboxRow], T]]
"""Given the store's time, it makes the rows to insert and what the insert is to return."""

_ROWS_AT_ONCE = 50

# A server's start time tells it from every other, even from one restored from its backup. This
# names no table, since an error would cost the caller its whole transaction.
_ASK_POSTGRESQL = (
    "SELECT CAST(current_database() AS text), "
    "CAST(extract(epoch FROM pg_postmaster_start_time()) * 1000000 AS bigint), "
    "CAST(extract(epoch FROM clock_timestamp()) * 1000000 AS bigint)"
)
# A pragma starts no read, which could keep the caller's transaction from writing afterwards.
_ASK_SQLITE = "PRAGMA database_list"


@dataclass(frozen=True)
class Caller(Generic[T]):
    database: str
    """Which database it is, such as postgresql or sqlite."""
    mark: str
    """How its statements spell the parameter whose name fills the braces."""
    run: Callable[[str, Values], T]
    """It prepares nothing: a pooler would leave that on a connection which the caller loses."""


class InboxWriter:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._server: tuple[str, int] | None = None

    def insert(self, connection: object, prepare: Prepare[T], limit: float | None) -> T:
        caller = _caller(connection)
        [answer, *_] = caller.run(self._question(caller), {})
        rows, result = prepare(self._checked_time(answer, limit))
        for statement in self._statements(caller, rows):
            caller.run(*statement)
        return result

    async def insert_async(self, connection: object, prepare: Prepare[T], limit: float | None) -> T:
        import asyncio  # slow to load, and most commands need none of it

        caller = await _async_caller(connection)
        [answer, *_] = await caller.run(self._question(caller), {})
        rows, result = prepare(await asyncio.to_thread(self._checked_time, answer, limit))
        for statement in self._statements(caller, rows):
            await caller.run(*statement)
        return result

    def _question(self, caller: Caller[Any]) -> str:
        on_server = self._store.backend.schema is not None
        if caller.database != ("postgresql" if on_server else "sqlite"):
            raise self._elsewhere(f"a {caller.database} database")
        return _ASK_POSTGRESQL if on_server else _ASK_SQLITE

    def _checked_time(self, answer: Sequence[Any], timeout: float | None) -> datetime:
        if self._store.backend.schema is None:
            self._check_file(os.fsdecode(answer[2]))
            now = datetime.now(UTC)
        else:
            self._check_server((answer[0], answer[1]), timeout)
            now = from_micros(answer[2])
        return utc(self._store.clock()) if self._store.clock else now

    def _check_file(self, theirs: str) -> None:
        ours = self._store.backend.path
        if not (ours and os.path.exists(theirs) and ours.samefile(theirs)):
            raise self._elsewhere(theirs or "a database in memory")

    def _check_server(self, theirs: tuple[str, int], timeout: float | None) -> None:
        if theirs == self._server:
            return
        # This is the first call, or our server has restarted, or it is another database.
        ours = self._store.read(lambda t: t.session.execute(_ASK_POSTGRESQL), timeout=timeout)[0]
        self._server = ours[0], ours[1]
        if theirs != self._server:
            server = "the same" if theirs[1] == ours[1] else "another"
            raise self._elsewhere(f"the database {theirs[0]} on {server} server")

    def _statements(
        self, caller: Caller[Any], rows: Sequence[InboxRow]
    ) -> Iterator[tuple[str, Values]]:
        schema, columns = self._store.backend.schema or "main", InboxRow._fields
        insert = f'INSERT INTO "{schema}".rl_inbox ({", ".join(columns)}) VALUES '
        for start in range(0, len(rows), _ROWS_AT_ONCE):
            named = [
                {f"{column}_{number}": value for column, value in row._asdict().items()}
                for number, row in enumerate(rows[start : start + _ROWS_AT_ONCE])
            ]
            marks = (f"({', '.join(map(caller.mark.format, row))})" for row in named)
            yield insert + ", ".join(marks), {k: v for row in named for k, v in row.items()}

    def _elsewhere(self, theirs: str) -> InvalidInput:
        return InvalidInput(
            f"the connection is to {theirs}, but the ledger is in {self._store.backend.name}; "
            "a job can join a transaction only in the database that holds the ledger"
        )


def _caller(connection: Any) -> Caller[Rows]:
    if is_async(connection):
        raise InvalidInput("an async connection needs an AsyncLedger, with `enqueue` awaited")
    if isinstance(connection, sqlite3.Connection):
        return Caller("sqlite", ":{}", partial(_on_cursor, partial(_plain_cursor, connection)))
    if _is(connection, "psycopg", "Connection"):
        from psycopg import Cursor, rows

        # Our own, since the connection's may want other placeholders or give other rows.
        cursor = partial(Cursor, connection, row_factory=rows.tuple_row)
        return Caller("postgresql", "%({})s", partial(_on_cursor, cursor, prepare=False))
    is_proxy = _is(connection, "django.utils.connection", "ConnectionProxy")
    if is_proxy or _is(connection, "django.db.backends.base.base", "BaseDatabaseWrapper"):
        return Caller(connection.vendor, "%({})s", partial(_on_cursor, connection.cursor))
    if _is(connection, "sqlalchemy.orm", "Session", "scoped_session"):
        connection = connection.connection()
    if _is(connection, "sqlalchemy", "Connection"):
        return Caller(connection.dialect.name, ":{}", partial(_on_sqlalchemy, connection))
    raise InvalidInput(
        "`connection` must be a psycopg 3 or sqlite3 connection, a SQLAlchemy connection or "
        f"session, or Django's connection, and this is a {type(connection).__module__}."
        f"{type(connection).__name__}"
    )


async def _async_caller(connection: Any) -> Caller[Awaitable[Rows]]:
    if _is(connection, "psycopg", "AsyncConnection"):
        return Caller("postgresql", "%({})s", partial(_on_async_psycopg, connection))
    if not _is(connection, "sqlalchemy.ext.asyncio", "AsyncConnection"):
        connection = await connection.connection()
    return Caller(connection.dialect.name, ":{}", partial(connection.run_sync, _on_sqlalchemy))


def is_async(connection: object) -> bool:
    names = ("AsyncConnection", "AsyncSession", "async_scoped_session")
    return _is(connection, "psycopg", names[0]) or _is(connection, "sqlalchemy.ext.asyncio", *names)


def _is(value: object, module: str, *classes: str) -> bool:
    loaded = sys.modules.get(module)
    return loaded is not None and isinstance(value, tuple(getattr(loaded, c) for c in classes))


def _plain_cursor(connection: sqlite3.Connection) -> sqlite3.Cursor:
    cursor = connection.cursor()
    cursor.row_factory = None
    return cursor


def _on_cursor(cursor: Callable[[], Any], sql: str, values: Values, **options: bool) -> Rows:
    with closing(cursor()) as opened:
        opened.execute(sql, values or (), **options)
        return list(opened.fetchall()) if opened.description else []


async def _on_async_psycopg(connection: Any, sql: str, values: Values) -> Rows:
    from psycopg import AsyncCursor, rows

    async with AsyncCursor(connection, row_factory=rows.tuple_row) as cursor:
        await cursor.execute(sql.encode(), values, prepare=False)
        return await cursor.fetchall() if cursor.description else []


def _on_sqlalchemy(connection: Any, sql: str, values: Values) -> Rows:
    from sqlalchemy import text

    # It has no way to tell psycopg not to prepare a statement that repeats, so none does.
    once = text(f"{sql} /* {secrets.token_hex(8)} */")
    result = connection.execute(once, values, execution_options={"compiled_cache": None})
    return list(result) if result.returns_rows else []
