"""What the store needs from one connection, whichever database is behind it.

SQL is written once, with `?` for a parameter. A list of text is passed as in PostgreSQL, to
`= ANY(?)` or `<> ALL(?)`.
"""

import math
import os
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any, ClassVar, Literal, NamedTuple, Protocol

from retryledger.adapters.store.backends import forks
from retryledger.projections.tables import Row, Table

PREFIX = "rl_"

Mode = Literal["read", "write", "exclusive", "create"]
"""A reader sees one snapshot and blocks nobody. An exclusive writer has the ledger to itself."""


def never() -> bool:
    return False


class TimeLimit(NamedTuple):
    """When to stop waiting for the database, besides when it falls silent."""

    deadline: float = math.inf
    """By `time.monotonic`."""
    give_up: Callable[[], bool] = never
    """It is asked between tries, and during a wait that has become long."""

    def left(self) -> float:
        return max(0.0, self.deadline - time.monotonic())


NO_LIMIT = TimeLimit()


class ErrorMeaning(NamedTuple):
    """What a database's error means."""

    outlook: Literal["conflict", "passing", "lasting", "permanent"]
    """A lasting fault needs an operator or a failover. A permanent one needs another request."""
    cause: str


CONFLICT = ErrorMeaning(
    "conflict", "another writer got there first; if it keeps happening, run `retryledger verify`"
)


class Session(forks.Watcher, ABC):
    DIALECT: ClassVar[str]
    FOR_UPDATE: ClassVar[str] = ""
    """Ends a SELECT, to lock its rows."""
    SKIP_LOCKED: ClassVar[str] = ""
    """The same, but it leaves out the rows that another writer has."""

    schema: str
    """As SQL spells it."""

    def __init__(self) -> None:
        self.pid = os.getpid()
        self.limit = NO_LIMIT
        self.parallel = False
        """Other writers may be at work during this transaction."""
        self.fork_wait = 1.0
        """For how many seconds a fork waits for the transaction to end, if it has to wait."""
        self.closed_by_fork = False
        forks.watch(self)

    @abstractmethod
    def begin(self, mode: Mode) -> None: ...

    @abstractmethod
    def now(self) -> datetime:
        """The store's time, from after the latest lock."""

    @abstractmethod
    def later(self, sql: str, *params: Any) -> Callable[[], list[Row]]:
        """Send the statement no later than with the next. Call the result for its rows."""

    @abstractmethod
    def execute(self, sql: str, *params: Any) -> list[Row]: ...

    @abstractmethod
    def stream(self, sql: str, *params: Any, large: bool = False) -> Iterator[Row]:
        """Like `execute`, in constant memory. Fewer rows are fetched at once if they are large."""

    @abstractmethod
    def upsert(self, table: Table, rows: Sequence[Row]) -> None:
        """Insert the rows, or update those with the same key. No key may come twice."""

    def upsert_all(self, writes: Iterable[tuple[Table, Sequence[Row]]]) -> None:
        for table, rows in writes:
            if rows:
                self.upsert(table, rows)

    def value(self, sql: str, *params: Any) -> Any:
        rows = self.execute(sql, *params)
        return rows[0][0] if rows else None

    def lock(self, space: str, names: list[str], *, wait: bool) -> set[str]:
        """Hold names until the commit, and return those that are held. A lone writer has all."""
        return set(names)

    def take_turn(self) -> None:
        """Let no other writer commit between what follows and our commit. Nothing may be read."""

    def commit(self) -> None:
        self.execute("COMMIT")

    def was_refused(self) -> bool:
        """Whether the database has said that this transaction failed, so that it is in no doubt."""
        return False

    @abstractmethod
    def recover(self, error: BaseException) -> bool:
        """Roll back after the error, and say whether the session can be used again."""

    @abstractmethod
    def close(self) -> None: ...

    @abstractmethod
    def tables(self) -> set[str]:
        """The names of all tables in the file or schema, ours or not."""

    def create(self, table: Table, *, temporary: bool = False) -> None:
        name = PREFIX + table.name
        self.later(f"CREATE {'TEMPORARY ' * temporary}TABLE {name} {self.definition(table)}")
        for number, index in enumerate(table.indexes, 1):
            self.later(f"CREATE INDEX {name}_{number} ON {name} {index}")

    @abstractmethod
    def definition(self, table: Table) -> str:
        """What follows the table's name in CREATE TABLE."""

    @abstractmethod
    def create_events_table(self) -> None: ...

    @abstractmethod
    def last_position(self) -> int:
        """The highest position that was ever given out, even if its event has been purged."""

    @abstractmethod
    def skip_to(self, position: int) -> None:
        """Give later events positions above this one."""

    def prepare(self) -> None:
        """Get ready for use, if not yet done. It may change the file, so that must be a ledger."""

    def scrub(self) -> bool:
        """Leave as little of deleted rows on disk as we can. False if a reader was in the way."""
        return True


class Backend(Protocol):
    name: str
    """Safe to show: it holds no password."""
    path: Path | None
    """The file, if it is SQLite on disk."""
    schema: str | None
    """The schema, if it is PostgreSQL."""
    in_memory: bool
    """If so, there can be only one session."""
    may_share: bool
    """Whether a ledger may be created beside tables that are not ours."""
    poll_interval: float
    """How long an idle worker may go without looking."""

    def connect(self, *, create: bool, limit: TimeLimit) -> Session: ...

    def diagnose(self, error: BaseException) -> ErrorMeaning | None:
        """None if it is not the database's error."""

    def listen(self, wake: Callable[[], None]) -> Callable[[], None]:
        """Call `wake` when another process appends, if that can be known. Returns how to stop."""


def by_size(table: Table, rows: Sequence[Row], most: int) -> Iterator[Sequence[Row]]:
    """The rows in pieces, each of which ends once its one column of bytes has reached `most`."""
    column, start, size = list(table.types.values()).index("bytea"), 0, 0
    for end, row in enumerate(rows, 1):
        size += len(row[column])
        if size >= most or end == len(rows):
            yield rows[start:end]
            start, size = end, 0


def on_conflict(table: Table) -> str:
    if not table.key:
        return ""
    updates = (
        f'"{name}" = {f"t.{name} + " if name in table.sums else ""}excluded."{name}"'
        for name in table.types
        if name not in table.key.split(", ")
    )
    return f"ON CONFLICT ({table.key}) DO UPDATE SET {', '.join(updates)}"
