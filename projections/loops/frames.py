"""Submissions as columns: the same rows as `Submission`, in a form that holds millions."""

from collections.abc import Iterable, Iterator
from itertools import islice

import polars as pl

from retryledger.domain.outcomes import FAILURES, SUCCESSES, Outcome
from retryledger.domain.replies import REDIRECTS
from retryledger.projections.loops.thresholds import READS
from retryledger.projections.submission import CALL, Submission

OUTCOME = pl.Enum([outcome.value for outcome in Outcome])
SCHEMA = pl.Schema(
    {
        "at": pl.Int64(),
        "job": pl.Categorical(),
        "url": pl.Categorical(),
        "kind": pl.Categorical(),
        "method": pl.Categorical(),
        "outcome": OUTCOME,
        "status": pl.Int16(),
        "client": pl.Categorical(),
        "duration": pl.Float64(),
        "retry_after": pl.Float64(),
        "payload": pl.Categorical(),
        "source": pl.Categorical(),
        "line": pl.UInt32(),
        "agent": pl.Categorical(),
        "referer": pl.Categorical(),
        "cause": pl.Categorical(),
        "work": pl.Categorical(),
        "attempt": pl.Int32(),
        "wait": pl.Float64(),
        "user": pl.Categorical(),
        "site": pl.Categorical(),
        "calls": pl.UInt32(),
        "span": pl.Float64(),
    }
)
FAILED = pl.col("outcome").is_in(sorted(outcome.value for outcome in FAILURES))
SUCCEEDED = pl.col("outcome").is_in(sorted(outcome.value for outcome in SUCCESSES))
REDIRECTED = pl.col("status").is_in(sorted(REDIRECTS)).fill_null(False)
GOES_ROUND = pl.lit(Outcome.UNEXPECTED.value, OUTCOME)
"""The outcome of a redirect that is part of a loop."""
_WAIT = pl.col("wait")
TOLD_WAIT = pl.coalesce(
    "retry_after",
    # An SDK adds jitter to a wait of its own, so a round one is the server's Retry-After.
    # A retry decorator's waits are round too, but its lines name the exception that it caught.
    pl.when(
        pl.col("status").is_in([429, 503, 529]),
        pl.col("work").cast(pl.String).str.starts_with(CALL),
        pl.col("cause").is_null(),
        _WAIT.round(3) == _WAIT,
    ).then(_WAIT),
)
"""How long the server is known to have asked the client to wait."""
TIMED = (pl.col("at") != 0) | pl.col("source").is_null()
"""A log with no times gives its rows the time 0."""
CALLS = pl.col("calls").fill_null(1)
GUARDED = pl.col("site").is_not_null()
NAMELESS = pl.col("work").is_null()
WRITES = ~pl.col("method").is_in(READS).fill_null(False)
IDENTITY = pl.coalesce("work", "payload")

_SLICE = 50_000


def frame_of(rows: Iterable[Submission]) -> pl.DataFrame:
    """Gather rows, holding only a slice of them as Python objects at a time."""
    remaining = iter(rows)
    parts = [pl.DataFrame(schema=SCHEMA)]
    while batch := list(islice(remaining, _SLICE)):
        columns = dict(zip(Submission._fields, zip(*batch, strict=True), strict=True))
        parts.append(pl.DataFrame(columns, schema=SCHEMA))
    return pl.concat(parts)


def rows_of(frame: pl.DataFrame) -> Iterator[Submission]:
    for start in range(0, frame.height, _SLICE):
        part = frame.slice(start, _SLICE)
        columns = (part.get_column(name).to_list() for name in Submission._fields)
        yield from map(Submission._make, zip(*columns, strict=True))


def rows_by_job(frame: pl.DataFrame) -> Iterator[Submission]:
    """Every row, grouped by (kind, job) and in time order within each."""
    # Sorting an index instead of the frame saves a second copy of every column.
    keys = [pl.col("kind").to_physical(), pl.col("job").to_physical(), pl.col("at")]
    order = frame.select(pl.arg_sort_by(keys, maintain_order=True)).to_series()
    for start in range(0, frame.height, _SLICE):
        yield from rows_of(frame[order.slice(start, _SLICE)])


def numbered(frame: pl.DataFrame, keys: list[str]) -> pl.DataFrame:
    """Sort by the keys and then by time, and number each `group`."""
    codes = [pl.col(key).to_physical() for key in keys if frame[key].n_unique() > 1]
    if codes or not frame["at"].is_sorted():
        frame = frame.sort(*codes, "at", maintain_order=True)
    return frame.with_columns(group=pl.struct(codes).rle_id() if codes else pl.lit(0, pl.UInt32))


def rows_matching(frame: pl.DataFrame, wanted: pl.DataFrame) -> pl.DataFrame:
    """The rows whose job, and other keys, are among `wanted`."""
    # The job alone is a quicker test, and the rows are not copied again if it was enough.
    found = frame.filter(pl.col("job").is_in(wanted["job"].unique().implode()))
    keys = found.select(wanted.columns).with_row_index()
    kept = keys.join(wanted, wanted.columns, "semi", nulls_equal=True, maintain_order="left")
    return found if kept.height == found.height else found[kept["index"]]
