"""Which jobs loop. The definition lives here once, for logs and for the store."""

from collections.abc import Iterator
from itertools import compress, islice
from typing import NamedTuple

import polars as pl

from retryledger.domain.time import DAY
from retryledger.projections.loops.frames import FAILED, SUCCEEDED, rows_of
from retryledger.projections.loops.thresholds import Thresholds as Thresholds
from retryledger.projections.loops.thresholds import job_keys
from retryledger.projections.submission import Submission

SECOND = 1_000_000

_AT = pl.col("at")
# An unknown method is neither a read nor a write: the comparison gives null.
_WROTE = SUCCEEDED & ~pl.col("method").is_in(["GET", "HEAD"])


class Looping(NamedTuple):
    """One job of one client that loops. Everything is in time order."""

    frame: pl.DataFrame
    rows: list[Submission]
    run: list[Submission]
    """The longest run of failures that is a loop. Empty if only its successes loop."""
    repeats: list[Submission]
    """The successes that are a loop. Empty if only its failures loop."""


def find_loops(frame: pl.DataFrame, thresholds: Thresholds) -> Iterator[Looping]:
    suspects = _grouped(_suspects(frame, thresholds), thresholds).with_row_index()
    marked = suspects.with_columns(
        run=pl.col("index").is_in(_failure_runs(suspects, thresholds)["index"].implode()),
        repeat=pl.col("index").is_in(
            _repeated(suspects.filter(_WROTE), thresholds)["index"].implode()
        ),
    ).filter((pl.col("run") | pl.col("repeat")).any().over("group"))
    plain, start = marked.select(Submission._fields), 0
    in_run, in_repeats = marked["run"].to_list(), marked["repeat"].to_list()
    for rows in _each_group(marked):
        end = start + len(rows)
        yield Looping(
            plain.slice(start, len(rows)),
            rows,
            list(compress(rows, in_run[start:end])),
            list(compress(rows, in_repeats[start:end])),
        )
        start = end


def each_job(frame: pl.DataFrame, thresholds: Thresholds) -> Iterator[list[Submission]]:
    """The rows of every job, split by client as loops are, each in time order."""
    return _each_group(_grouped(frame, thresholds))


def repeats_without_method(frame: pl.DataFrame, thresholds: Thresholds) -> int:
    """How many jobs would loop on their successes if their unnamed method were a write."""
    if not frame["method"].has_nulls():
        return 0
    rows = _grouped(frame.filter(SUCCEEDED & pl.col("method").is_null()), thresholds)
    return _repeated(rows, thresholds)["group"].n_unique()


def _suspects(frame: pl.DataFrame, thresholds: Thresholds) -> pl.DataFrame:
    """Counting is far cheaper than sorting, and clears nearly every job."""
    fewest_failures = min(thresholds.failures, thresholds.daily_failures + 1)
    suspects = (
        frame.lazy()
        .filter(FAILED | _WROTE)
        .group_by(job_keys(thresholds))
        .agg(failed=FAILED.sum(), wrote=_WROTE.sum())
        .filter(
            (pl.col("failed") >= fewest_failures) | (pl.col("wrote") > thresholds.daily_successes)
        )
        .collect()
    )
    return (
        frame.lazy()
        .filter(pl.col("job").is_in(suspects["job"].implode()))
        .join(
            suspects.lazy(), job_keys(thresholds), "semi", nulls_equal=True, maintain_order="left"
        )
        .collect()
    )


def _grouped(frame: pl.DataFrame, thresholds: Thresholds) -> pl.DataFrame:
    codes = [pl.col(key).to_physical() for key in job_keys(thresholds)]
    ordered = frame.sort(*codes, "at", maintain_order=True)
    return ordered.with_columns(group=pl.struct(codes).rle_id())


def _failure_runs(rows: pl.DataFrame, thresholds: Thresholds) -> pl.DataFrame:
    # An unknown outcome neither extends a run nor ends it.
    failures = (
        rows.filter(FAILED | SUCCEEDED)
        .with_columns(run=pl.struct("group", FAILED).rle_id())
        .filter(FAILED)
        .with_columns(gap=pl.when(_same("run", 1)).then(_AT.diff()))
    )
    gap, limit = pl.col("gap"), thresholds.gap * SECOND
    # The shortest stretch is judged too, so that a slow tail cannot hide a burst.
    stretch = min(thresholds.failures - 1, failures.height + 1)
    looping = (
        failures.with_columns(
            burst=gap.rolling_median(stretch) < limit,
            crowded=_within_a_day("run", thresholds.daily_failures),
        )
        .group_by("group", "run")
        .agg(
            length=pl.len(),
            loops=((pl.len() >= thresholds.failures) & (gap.median() < limit))
            | pl.col("burst").any()
            | pl.col("crowded").any(),
        )
        .filter("loops")
    )
    longest = looping.sort("length", "run", descending=[True, False]).unique("group", keep="first")
    return failures.filter(pl.col("run").is_in(longest["run"].implode()))


def _repeated(successes: pl.DataFrame, thresholds: Thresholds) -> pl.DataFrame:
    # Payloads that are known to differ are different work, however many there are.
    payload = pl.col("payload").to_physical()
    same_work = successes.sort("group", payload, maintain_order=True).with_columns(
        work=pl.struct("group", payload).rle_id()
    )
    crowded = same_work.filter(_within_a_day("work", thresholds.daily_successes))
    return same_work.filter(pl.col("work").is_in(crowded["work"].unique().implode()))


def _same(column: str, back: int) -> pl.Expr:
    return pl.col(column) == pl.col(column).shift(back)


def _within_a_day(column: str, allowed: int) -> pl.Expr:
    """True on a row that is one more than `allowed` in a half-open window of 24 h."""
    return _same(column, allowed) & (_AT - _AT.shift(allowed) < DAY * SECOND)


def _each_group(grouped: pl.DataFrame) -> Iterator[list[Submission]]:
    # One pass for all groups: a query for each would cost more than the rows do.
    rows = rows_of(grouped)
    return (list(islice(rows, length)) for length in grouped["group"].unique_counts())
