"""A caller's own connection, whichever library made it, reduced to the two calls that we make.

Nothing here commits, rolls back or changes a setting, and a driver's errors reach the caller
unchanged. None of these libraries is imported unless the caller has imported it.
"""

import sqlite3
import sys
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from typing import Any

from retryledger.domain.errors import InvalidInput

Values = Sequence[Mapping[str, object]]


@dataclass(frozen=True)
class Dialect:
    database: str
    """Which database it is, such as postgresql or sqlite."""
    mark: str
    """How its statements spell the parameter whose name fills the braces."""


@dataclass(frozen=True)
class Caller(Dialect):
    first_row: Callable[[str], Sequence[Any]]
    run_each: Callable[[str, Values], object]


@dataclass(frozen=True)
class AsyncCaller(Dialect):
    first_row: Callable[[str], Awaitable[Sequence[Any]]]
    run_each: Callable[[str, Values], Awaitable[object]]


def caller_of(connection: Any) -> Caller:
    if is_async(connection):
        raise InvalidInput("an async connection needs an AsyncLedger, with `enqueue` awaited")
    if isinstance(connection, sqlite3.Connection):
        return _by_cursors("sqlite", ":{}", partial(_plain_cursor, connection))
    if _is(connection, "psycopg", "Connection"):
        return _psycopg_caller(connection)
    if _is_django(connection):
        return _by_cursors(connection.vendor, "%({})s", connection.cursor)
    if _is(connection, "sqlalchemy.orm", "Session", "scoped_session"):
        connection = connection.connection()
    if _is(connection, "sqlalchemy", "Connection"):
        from sqlalchemy import text

        return Caller(
            connection.dialect.name,
            ":{}",
            lambda sql: connection.execute(text(sql)).all()[0],
            lambda sql, values: connection.execute(text(sql), values).close(),
        )
    raise InvalidInput(
        "`connection` must be a psycopg 3 or sqlite3 connection, a SQLAlchemy connection or "
        f"session, or Django's connection, and this is a {type(connection).__module__}."
        f"{type(connection).__name__}"
    )


def _psycopg_caller(connection: Any) -> Caller:
    """The cursor is our own, since the connection's may want other placeholders or give other rows.

    Nothing is prepared, as `executemany` would: behind a pooler, the statement would be left on a
    server connection that the caller then loses.
    """
    from psycopg import Cursor, rows

    cursor = partial(Cursor, connection, row_factory=rows.tuple_row)

    def first_row(sql: str) -> Sequence[Any]:
        with cursor() as opened:
            return tuple(opened.execute(sql.encode(), prepare=False).fetchall()[0])

    def run_each(sql: str, values: Values) -> None:
        with cursor() as opened, connection.pipeline():
            for row in values:
                opened.execute(sql.encode(), row, prepare=False)

    return Caller("postgresql", "%({})s", first_row, run_each)


def _async_psycopg_caller(connection: Any) -> AsyncCaller:
    from psycopg import AsyncCursor, rows

    cursor = partial(AsyncCursor, connection, row_factory=rows.tuple_row)

    async def first_row(sql: str) -> Sequence[Any]:
        async with cursor() as opened:
            await opened.execute(sql.encode(), prepare=False)
            return tuple((await opened.fetchall())[0])

    async def run_each(sql: str, values: Values) -> None:
        async with cursor() as opened, connection.pipeline():
            for row in values:
                await opened.execute(sql.encode(), row, prepare=False)

    return AsyncCaller("postgresql", "%({})s", first_row, run_each)


async def async_caller_of(connection: Any) -> AsyncCaller:
    if _is(connection, "psycopg", "AsyncConnection"):
        return _async_psycopg_caller(connection)
    if not _is(connection, "sqlalchemy.ext.asyncio", "AsyncConnection"):
        connection = await connection.connection()
    inner = caller_of(connection.sync_connection)
    return AsyncCaller(
        inner.database,
        inner.mark,
        lambda sql: connection.run_sync(lambda _: inner.first_row(sql)),
        lambda sql, values: connection.run_sync(lambda _: inner.run_each(sql, values)),
    )


def is_async(connection: object) -> bool:
    return _is(connection, "psycopg", "AsyncConnection") or _is(
        connection,
        "sqlalchemy.ext.asyncio",
        *("AsyncConnection", "AsyncSession", "async_scoped_session"),
    )


def _is_django(connection: object) -> bool:
    return _is(connection, "django.utils.connection", "ConnectionProxy") or _is(
        connection, "django.db.backends.base.base", "BaseDatabaseWrapper"
    )


def _is(value: object, module: str, *classes: str) -> bool:
    loaded = sys.modules.get(module)
    return loaded is not None and isinstance(value, tuple(getattr(loaded, c) for c in classes))


def _plain_cursor(connection: sqlite3.Connection) -> sqlite3.Cursor:
    cursor = connection.cursor()
    cursor.row_factory = None
    return cursor


def _by_cursors(database: str, mark: str, cursor: Callable[[], Any]) -> Caller:
    def first_row(sql: str) -> Sequence[Any]:
        with closing(cursor()) as opened:
            opened.execute(sql)
            return tuple(opened.fetchall()[0])

    def run_each(sql: str, values: Values) -> None:
        with closing(cursor()) as opened:
            opened.executemany(sql, values)

    return Caller(database, mark, first_row, run_each)
