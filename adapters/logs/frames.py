"""What the steps of reading share about their frames.

Every row carries `line`, its line in the file, and `seq`, which also orders the rows that came from
one line. Text that was unwrapped from a record carries that record's time as `stamp`, and what it
said beside the text as `level`, `stack` and `details`.
"""

from collections.abc import Callable, Iterable
from typing import Any, get_args

import polars as pl

from retryledger.adapters.logs.formats.schema import Role

TEXT = pl.col("text")
PLACE = ("line", "seq", "stamp", "level", "stack", "details")
ROLE = pl.Enum(get_args(Role))
MARKS = ("retry", "fallback", "final", "counts_alone", "fails_alone")
"""Columns that are true for the entries of a rule with that option, and otherwise null."""
KNOWN = pl.col("outcome") != "unknown"
SEQ_PER_LINE = 1 << 24


def with_seq(lines: pl.DataFrame) -> pl.DataFrame:
    return lines.with_columns(seq=pl.col("line").cast(pl.Int64) * SEQ_PER_LINE)


def exploded(rows: pl.DataFrame, texts: pl.Series) -> pl.DataFrame:
    """A row for each item of each row's list in `texts`."""
    rows = rows.with_columns(text=texts).explode("text").drop_nulls("text")
    return rows.with_columns(pl.col("seq") + pl.int_range(pl.len()).over("seq"))


def place_of(rows: pl.DataFrame) -> pl.DataFrame:
    return rows.select(name for name in PLACE if name in rows.columns)


def column_or_null(rows: pl.DataFrame, name: str, dtype: Any = pl.String) -> pl.Expr:
    """Frames have only the columns that their log gave, since logs can be very long."""
    return pl.col(name) if name in rows.columns else pl.lit(None, dtype).alias(name)


def stacked(parts: Iterable[pl.DataFrame]) -> pl.DataFrame:
    return pl.concat(parts, how="diagonal", rechunk=False)


def in_order(parts: Iterable[pl.DataFrame]) -> pl.DataFrame:
    rows = stacked(parts)
    return rows if rows["seq"].is_sorted() else rows.sort("seq", maintain_order=True)


def among(column: str, values: pl.Series) -> pl.Expr:
    return pl.col(column).is_in(values.implode())


def split(rows: pl.DataFrame, by: pl.Expr | pl.Series) -> tuple[pl.DataFrame, pl.DataFrame]:
    """The rows for which `by` is true, and the others. Nothing is copied if all are alike."""
    mask = (by if isinstance(by, pl.Series) else rows.with_columns(_by=by)["_by"]).fill_null(False)
    if mask.all():
        return rows, rows.clear()
    return (rows.filter(mask), rows.filter(~mask)) if mask.any() else (rows.clear(), rows)


def nulls(count: int, dtype: Any) -> pl.Series:
    return pl.repeat(None, count, dtype=dtype, eager=True)


def once_each(values: pl.Series, read: Callable[[pl.Series], pl.Series | pl.Expr]) -> pl.Series:
    """Apply a function of a column to the distinct values alone, and spread its results."""
    distinct = values.drop_nulls().unique()
    results = pl.select(read(distinct)).to_series()
    return values.replace_strict(distinct, results, default=None, return_dtype=results.dtype)


def per_value(values: pl.Series, read: Callable[[Any], object], dtype: pl.DataType) -> pl.Series:
    """The same for a function of one value."""
    return once_each(values, lambda distinct: pl.Series([*map(read, distinct)], dtype=dtype))
