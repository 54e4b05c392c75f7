"""How a table is declared, and how a projection fills its tables from events."""

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

from retryledger.domain.events import Event
from retryledger.domain.job import Job
from retryledger.domain.urls import digest

Row = tuple[Any, ...]
Statement = tuple[str, tuple[Any, ...]]
"""SQL with `?` for each parameter, and the parameters."""


@dataclass(frozen=True, eq=False)
class Table:
    """The table `rl_<name>`. Times in it are microseconds since 1970."""

    name: str
    definition: str
    """Its columns in SQL. The types are text, bigint, double precision and bytea."""
    key: str
    indexes: tuple[str, ...] = ()
    sums: tuple[str, ...] = ()
    """The last columns, if a write adds to them rather than replacing them."""
    serial: str | None = None
    """A further column, in which the database numbers the rows as they are inserted."""
    unverified: tuple[str, ...] = ()
    """Columns that change with no event, so that a rebuild may well give other values."""
    fixed: tuple[str, ...] = ()
    """Columns that an update leaves alone."""
    wide: bool = False
    """Its rows may run to hundreds of bytes, so SQLite does best to keep them out of the key."""

    @cached_property
    def types(self) -> dict[str, str]:
        columns = (c.split(None, 1) for c in re.sub("--.*", "", self.definition).split(","))
        return {name.strip('"'): kind.strip() for name, kind in columns}

    @cached_property
    def columns(self) -> str:
        return ", ".join(f'"{name}"' for name in self.types)

    @cached_property
    def stream_column(self) -> str | None:
        """The column that names the stream to which a row belongs. None if rows are shared."""
        first = self.key.split(", ")[0]
        return first if first in ("id", "job_id") else None


class Projection:
    """The rows that one batch of events writes to some tables.

    Live writes, rebuilds, checks and purges all use it, so they cannot disagree. For a purge to
    take a stream's rows away again, each table must either have a `stream_column` or hold sums.
    """

    tables: ClassVar[tuple[Table, ...]] = ()

    def __init__(self) -> None:
        self.counters: Counter[tuple[str, str, str]] = Counter()
        """What to add to `rl_counters`, by metric, kind and label."""

    def job_event(self, before: Job | None, event: Event, job: Job) -> None:
        """`job` is what the event made of `before`."""

    def other_event(self, stream: str, event: Event) -> None:
        """An event that is neither a job's nor a handler run's."""

    def rows(self) -> Iterable[tuple[Table, list[Row]]]:
        """To insert, or to replace those with the same key. No key may come twice."""
        return ()

    def statements(self) -> Iterable[Statement]:
        """To run after all rows and events are written, while no other writer can commit.

        `{position}` in them stands for the column of `rl_events` that holds positions.
        """
        return ()


def url_key(url: str) -> str:
    """The URL, shortened to what every database can index."""
    return url if len(url) <= 400 else url[:400] + digest(url)
