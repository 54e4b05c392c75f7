"""The store's statements and parameters, in the forms that reach PostgreSQL most cheaply."""

from collections.abc import Iterable, Iterator, Sequence
from functools import cache, lru_cache
from itertools import chain, zip_longest
from typing import Any

from pydantic_core import to_json

from retryledger.adapters.store.backends.base import on_conflict
from retryledger.projections.projector import Row
from retryledger.projections.read_models import Table

# Of one parameter. PostgreSQL refuses a jsonb value past 256 MB, and a message past 1 GB.
_MOST_BYTES = 16 * 2**20


@lru_cache(maxsize=512)
def translated(sql: str) -> bytes:
    return sql.replace("%", "%%").replace("?", "%s").encode()


def adapted(params: Sequence[Any]) -> list[Any]:
    return [_array(param) if isinstance(param, list) else param for param in params]


def _array(texts: list[str]) -> str:
    """An array's text form, which psycopg takes several times as long to write."""
    quoted = (text.replace("\\", "\\\\").replace('"', '\\"') for text in texts)
    return '{"' + '","'.join(quoted) + '"}' if texts else "{}"


def upserts(
    writes: Iterable[tuple[Table, Sequence[Row]]], prefix: str
) -> Iterator[tuple[bytes, list[Any]]]:
    """One statement for all the tables, and further ones only for rows that do not fit in it."""
    for together in zip_longest(*(_pieces(table, rows) for table, rows in writes if rows)):
        tables, params = zip(*filter(None, together), strict=True)
        yield _joined(tables, prefix), list(chain.from_iterable(params))


def _as_json(rows: Sequence[Row]) -> Iterator[str]:
    """Far cheaper to send than a statement for each row. The pieces keep the rows' order."""
    data = to_json(rows)
    if len(data) <= _MOST_BYTES or len(rows) == 1:
        yield data.decode()
        return
    step = max(1, len(rows) // (len(data) // _MOST_BYTES + 1))
    for start in range(0, len(rows), step):
        yield from _as_json(rows[start : start + step])


def _pieces(table: Table, rows: Sequence[Row]) -> Iterator[tuple[Table, list[Any]]]:
    if "blob" not in table.types.values():
        yield from ((table, [piece]) for piece in _as_json(rows))
        return
    blob, start, size = list(table.types.values()).index("blob"), 0, 0
    for end, row in enumerate(rows, 1):
        size += len(row[blob])
        if size >= _MOST_BYTES or end == len(rows):
            # One array for each column, since JSON has no bytes.
            yield table, list(map(list, zip(*rows[start:end], strict=True)))
            start, size = end, 0


@cache
def _joined(tables: tuple[Table, ...], prefix: str) -> bytes:
    parts = (f"w{number} AS ({_upsert(table, prefix)})" for number, table in enumerate(tables))
    return f"WITH {', '.join(parts)} SELECT".encode()


def _upsert(table: Table, prefix: str) -> str:
    casts = {"text": "::text", "int": "::bigint", "real": "::float8", "blob": "::bytea"}
    if "blob" in table.types.values():
        arrays = (f"%b{casts[kind]}[]" for kind in table.types.values())
        source = f"SELECT * FROM unnest({', '.join(arrays)})"
    else:
        types = (casts[kind.rstrip("+")] for kind in table.types.values())
        columns = ", ".join(f"(r->>{index}){to}" for index, to in enumerate(types))
        source = f"SELECT {columns} FROM jsonb_array_elements(%s::jsonb) r"
    return f"INSERT INTO {prefix}{table.name} AS t ({table.columns}) {source} {on_conflict(table)}"
