"""Inserting into the inbox through a caller's connection, once that is known to reach it."""

import asyncio
import os
from collections.abc import Callable, Iterator, Sequence
from datetime import UTC, datetime
from typing import Any

from retryledger.adapters.store.inbox import InboxRow
from retryledger.adapters.store.inbox_callers import Dialect, Values, async_caller_of, caller_of
from retryledger.adapters.store.store import Store
from retryledger.domain.errors import InvalidInput
from retryledger.domain.time import from_micros, utc

RowsAt = Callable[[datetime], Sequence[InboxRow]]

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


class InboxWriter:
    """An insert asks `rows_at` for the rows, giving it the store's time, and returns that time."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._server: tuple[str, int] | None = None

    def insert(self, connection: object, rows_at: RowsAt, limit: float | None) -> datetime:
        caller = caller_of(connection)
        now = self._checked_time(caller.run(self._question(caller), {})[0], limit)
        for statement in self._statements(caller, rows_at(now)):
            caller.run(*statement)
        return now

    async def insert_async(
        self, connection: object, rows_at: RowsAt, limit: float | None
    ) -> datetime:
        caller = await async_caller_of(connection)
        answer = (await caller.run(self._question(caller), {}))[0]
        now = await asyncio.to_thread(self._checked_time, answer, limit)
        for statement in self._statements(caller, rows_at(now)):
            await caller.run(*statement)
        return now

    def _question(self, caller: Dialect) -> str:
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
        self, caller: Dialect, rows: Sequence[InboxRow]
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
