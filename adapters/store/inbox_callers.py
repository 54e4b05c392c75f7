"""A caller's own connection, whichever library made it, reduced to one call.

Nothing here commits, rolls back or changes a setting, and a driver's errors reach the caller
unchanged. None of these libraries is imported unless the caller has imported it.
"""

import secrets
import sqlite3
import sys
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from typing import Any

from retryledger.domain.errors import InvalidInput

Values = Mapping[str, object]
Rows = Sequence[Sequence[Any]]


@dataclass(frozen=True)
class Dialect:
    database: str
    """Which database it is, such as postgresql or sqlite."""
    mark: str
    """How its statements spell the parameter whose name fills the braces."""


@dataclass(frozen=True)
class Caller(Dialect):
    run: Callable[[str, Values], Rows]
    """It prepares nothing: a pooler would leave that on a connection which the caller loses."""


@dataclass(frozen=True)
class AsyncCaller(Dialect):
    run: Callable[[str, Values], Awaitable[Rows]]


def caller_of(connection: Any) -> Caller:
    if is_async(connection):
        raise InvalidInput("an async connection needs an AsyncLedger, with `enqueue` awaited")
    if isinstance(connection, sqlite3.Connection):
        return Caller("sqlite", ":{}", partial(_on_cursor, partial(_plain_cursor, connection)))
    if _is(connection, "psycopg", "Connection"):
        from psycopg import Cursor, rows

        # Our own, since the connection's may want other placeholders or give other rows.
        cursor = partial(Cursor, connection, row_factory=rows.tuple_row)
        return Caller("postgresql", "%({})s", partial(_on_cursor, cursor, prepare=False))
    if _is_django(connection):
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


async def async_caller_of(connection: Any) -> AsyncCaller:
    if _is(connection, "psycopg", "AsyncConnection"):
        return AsyncCaller("postgresql", "%({})s", partial(_on_async_psycopg, connection))
    if not _is(connection, "sqlalchemy.ext.asyncio", "AsyncConnection"):
        connection = await connection.connection()
    return AsyncCaller(connection.dialect.name, ":{}", partial(connection.run_sync, _on_sqlalchemy))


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
