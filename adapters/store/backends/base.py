"""What the store needs from one connection, whichever database is behind it.

SQL is written once, with `?` for a parameter and `IN (?*)` for a list of text.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import datetime
from typing import Any, ClassVar, Protocol

from eventsourcing.persistence import ApplicationRecorder

from retryledger.projections.projector import Row
from retryledger.projections.read_models import Table

PREFIX = "rl_"
EVENTS = f"{PREFIX}events"
CONFLICT = "a version conflict; if it keeps happening, run `retryledger verify`"


class Session(ABC):
    DIALECT: ClassVar[str]
    TYPES: ClassVar[dict[str, str]]

    recorder: ApplicationRecorder
    """eventsourcing's recorder, joined to this session's transaction."""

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
        """The tables that would be in a ledger's way or part of one."""

    @abstractmethod
    def create_events_table(self) -> None: ...

    @abstractmethod
    def close(self) -> None: ...

    @abstractmethod
    def prepare(self) -> None:
        """Get ready for use. Called outside a transaction, once it is known to be a ledger."""

    @abstractmethod
    def scrub(self) -> None:
        """Leave as little of deleted rows on disk as the database allows."""

    def upsert_all(
        self, writes: Iterable[tuple[Table, Sequence[Row]]], prefix: str = PREFIX
    ) -> None:
        """No row may be written twice."""
        for table, rows in writes:
            self.upsert(table, rows, prefix)

    def commit(self) -> None:
        self.execute("COMMIT")

    def value(self, sql: str, *params: Any) -> Any:
        rows = self.execute(sql, *params)
        return rows[0][0] if rows else None

    def create(self, table: Table, prefix: str = PREFIX, *, temporary: bool = False) -> None:
        name = prefix + table.name
        columns = ", ".join(f"{n} {self.TYPES[t.rstrip('+')]}" for n, t in table.types.items())
        self.execute(
            f"CREATE {'TEMPORARY ' * temporary}TABLE {name} ({columns}, PRIMARY KEY ({table.key}))"
            + self.table_options(table)
        )
        for number, index in enumerate(table.indexes, 1):
            self.execute(f"CREATE INDEX {name}_{number} ON {name} {index}")

    def table_options(self, table: Table) -> str:
        return ""


class Backend(Protocol):
    name: str
    """Safe to show: it holds no password."""
    shared: bool
    """Whether there can be only one session, as in memory."""
    poll_interval: float
    """How long an idle worker may go without looking."""

    def connect(self, *, create: bool) -> Session: ...

    def diagnose(self, error: BaseException) -> tuple[bool, str] | None:
        """For a database's own error: whether it may pass, and what to tell the user."""

    def listen(self, wake: Callable[[], None]) -> Callable[[], None]:
        """Call `wake` when another process appends, if that can be known. Returns how to stop."""


def on_conflict(table: Table) -> str:
    keys = table.key.split(", ")
    updates = (
        f"{name} = {f't.{name} + ' if kind.endswith('+') else ''}excluded.{name}"
        for name, kind in table.types.items()
        if name not in (*keys, *table.fixed)
    )
    return f"ON CONFLICT ({table.key}) DO UPDATE SET {', '.join(updates)}"
