"""What the store needs from one connection, whichever database is behind it.

SQL is written once, with `?` for a parameter. A list of text is passed as in PostgreSQL, to
`= ANY(?)` or `<> ALL(?)`.
"""

import math
import os
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from datetime import datetime
from pathlib import Path
from typing import Any, ClassVar, Literal, NamedTuple, Protocol

from eventsourcing.persistence import ApplicationRecorder, EventStore

from retryledger.adapters.store.backends import forks
from retryledger.projections.projector import Row
from retryledger.projections.read_models import Table

PREFIX = "rl_"
EVENTS = f"{PREFIX}events"


class Diagnosis(NamedTuple):
    """What a database's error means."""

    outlook: Literal["conflict", "passing", "lasting", "permanent"]
    """A lasting fault needs an operator or a failover. A permanent one needs another request."""
    cause: str


CONFLICT = Diagnosis(
    "conflict", "a version conflict; if it keeps happening, run `retryledger verify`"
)


class Session(ABC):
    DIALECT: ClassVar[str]
    TYPES: ClassVar[dict[str, str]]
    SKIP_LOCKED: ClassVar[str] = ""
    """Ends a SELECT, to lock its rows and leave out those that another writer has."""
    schema = "main"
    POSITION: ClassVar[str]
    """The column of rl_events that numbers all events in the order of their commits."""

    events: EventStore[str]
    """Appends and reads the events of a stream, in this session's transaction."""
    recorder: ApplicationRecorder
    """Reads all streams together, by position."""

    def __init__(self) -> None:
        self.pid = os.getpid()
        self.deadline = math.inf
        self.fork_wait = 1.0
        """For how many seconds a fork waits for the transaction to end, if it has to wait."""
        self.closed_by_fork = False
        forks.watch(self)

    @abstractmethod
    def begin(self, *, write: bool, locked: bool = True) -> datetime:
        """Start a transaction and return the store's time.

        Writers take turns, so each sees all earlier commits and events commit in their order.
        Readers see one snapshot and block nobody. `locked=False` is for creating the tables.
        """

    @abstractmethod
    def execute(self, sql: str, *params: Any) -> list[Row]: ...

    @abstractmethod
    def stream(self, sql: str, *params: Any) -> Iterator[Row]:
        """Like `execute`, in constant memory."""

    @abstractmethod
    def upsert(self, table: Table, rows: Sequence[Row], prefix: str = PREFIX) -> None: ...

    @abstractmethod
    def tables(self) -> set[str]:
        """The names of all tables in the file or schema, ours or not."""

    @abstractmethod
    def create_events_table(self) -> None: ...

    @abstractmethod
    def upgrade_events_table(self) -> None:
        """Bring format 1's table, which eventsourcing made, to what `create_events_table` makes."""

    @abstractmethod
    def last_position(self) -> int:
        """The highest position that was ever given out, even if its event has been purged."""

    @abstractmethod
    def skip_to(self, position: int) -> None:
        """Give later events positions above this one."""

    @abstractmethod
    def recover(self, error: BaseException) -> bool:
        """Roll back after the error, and say whether the session can be used again."""

    @abstractmethod
    def close(self) -> None: ...

    @abstractmethod
    def prepare(self) -> None:
        """Get ready for use. Called outside a transaction, once it is known to be a ledger."""

    @abstractmethod
    def scrub(self) -> None:
        """Leave as little of deleted rows on disk as the database allows."""

    @abstractmethod
    def before_fork(self) -> None: ...

    @abstractmethod
    def after_fork(self, *, in_child: bool) -> None: ...

    def limit(self, deadline: float) -> None:
        """Stop waiting for the database at this time, by `time.monotonic`."""
        self.deadline = deadline

    def time_left(self) -> float:
        return max(0.0, self.deadline - time.monotonic())

    def upsert_all(
        self, writes: Iterable[tuple[Table, Sequence[Row]]], prefix: str = PREFIX
    ) -> None:
        """No row may be written twice."""
        for table, rows in writes:
            self.upsert(table, rows, prefix)

    def unawaited(self) -> AbstractContextManager[object]:
        """A block of writes that the database may carry out while the next is being made.

        Nothing may be read in it. Its end waits for them all, and raises the first error.
        """
        return nullcontext()

    def commit(self) -> None:
        self.execute("COMMIT")

    def value(self, sql: str, *params: Any) -> Any:
        rows = self.execute(sql, *params)
        return rows[0][0] if rows else None

    def later(self, sql: str, *params: Any) -> Callable[[], list[Row]]:
        """Send the statement with the next one. Call the result for its rows."""
        rows = self.execute(sql, *params)
        return lambda: rows

    def create(self, table: Table, *, temporary: bool = False) -> None:
        name, key = PREFIX + table.name, f"PRIMARY KEY ({table.key})"
        columns = ", ".join(f'"{n}" {self.TYPES[t]}' for n, t in table.types.items())
        if table.serial:
            key = f"{table.serial} {self.TYPES['serial']}, UNIQUE ({table.key})"
            if self.DIALECT == "postgres":
                key = key.replace("UNIQUE", "PRIMARY KEY")
        self.execute(
            f"CREATE {'TEMPORARY ' * temporary}TABLE {name} ({columns}, {key})"
            + self.table_options(table)
        )
        for number, index in enumerate(table.indexes, 1):
            self.execute(f"CREATE INDEX {name}_{number} ON {name} {index}")

    def table_options(self, table: Table) -> str:
        return ""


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

    @property
    def poll_interval(self) -> float:
        """How long an idle worker may go without looking."""

    def connect(self, *, create: bool, deadline: float = math.inf) -> Session: ...

    def diagnose(self, error: BaseException) -> Diagnosis | None:
        """None if it is not the database's error."""

    def listen(self, wake: Callable[[], None]) -> Callable[[], None]:
        """Call `wake` when another process appends, if that can be known. Returns how to stop."""


def on_conflict(table: Table) -> str:
    keys = table.key.split(", ")
    updates = (
        f'"{name}" = {f"t.{name} + " if name in table.sums else ""}excluded."{name}"'
        for name in table.types
        if name not in keys
    )
    return f"ON CONFLICT ({table.key}) DO UPDATE SET {', '.join(updates)}"
