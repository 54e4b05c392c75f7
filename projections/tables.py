"""How a table is declared. The store makes its DDL, upserts and checks from the declaration."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal, Self

from retryledger.domain.urls import digest

Row = tuple[Any, ...]
Statement = tuple[str, tuple[Any, ...]]
"""SQL with `?` for each parameter, and the parameters."""

ColumnType = Literal["text", "bigint", "double precision", "bytea"]
TEXT: ColumnType = "text"
INTEGER: ColumnType = "bigint"
REAL: ColumnType = "double precision"
BYTES: ColumnType = "bytea"
TIME = INTEGER
"""Microseconds since 1970."""


@dataclass(frozen=True, eq=False)
class Table:
    """The table `rl_<name>`."""

    name: str
    types: dict[str, ColumnType]
    """Its columns, in the order in which a row gives them."""
    key: str
    indexes: tuple[str, ...] = ()
    sums: tuple[str, ...] = ()
    """The last columns, if a write adds to them rather than replacing them."""
    serial: str | None = None
    """A further column, in which the database numbers the rows as they are inserted."""
    unverified: tuple[str, ...] = ()
    """Columns that change with no event, so that a rebuild may well give other values."""
    wide: bool = False
    """Its rows may run to hundreds of bytes, so SQLite does best to keep them out of the key."""
    secret: bool = False
    """Its rows must not stand in a statement, which a server may show or log."""

    @cached_property
    def columns(self) -> str:
        return ", ".join(f'"{name}"' for name in self.types)

    @cached_property
    def stream_column(self) -> str | None:
        """The column that names the stream to which a row belongs. None if rows are shared."""
        first = self.key.split(", ")[0]
        return first if first in ("id", "job_id") else None

    def only(self, *names: str) -> Self:
        """The same table, for writes that give these columns and leave the others as they are."""
        return replace(self, types={name: self.types[name] for name in names})


def url_key(url: str) -> str:
    """The URL, shortened to what every database can index."""
    return url if len(url) <= 400 else url[:400] + digest(url)
