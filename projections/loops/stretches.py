"""Finding the stretches of a frame that pass the thresholds. Judging them comes later."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any

import polars as pl

from retryledger.domain.outcomes import Outcome
from retryledger.domain.time import DAY
from retryledger.projections.loops.frames import FAILED, SUCCEEDED, TIMED
from retryledger.projections.loops.thresholds import (
    READS,
    Thresholds,
    fewest_failures,
    job_keys,
    suspects_sql,
)
from retryledger.projections.submission import CALL, SECOND, Submission

_AT = pl.col("at")
_DAY = int(DAY) * SECOND
_WROTE = SUCCEEDED & ~pl.col("method").is_in(READS).fill_null(False)
_IDENTITY = pl.coalesce("work", "payload")
_SAMPLE = 2000


class Rows:
    """Submissions in time order. A column becomes Python values only when it is asked for."""

    def __init__(self, frame: pl.DataFrame) -> None:
        self.frame = frame

    def __len__(self) -> int:
        return self.frame.height

    @cached_property
    def first(self) -> Submission:
        return Submission(*self.frame.row(0)[: len(Submission._fields)])

    @cached_property
    def start(self) -> int:
        return int(self.frame["at"][0])

    @cached_property
    def end(self) -> int:
        return int(self.frame["at"][-1])

    @property
    def seconds(self) -> float:
        return (self.end - self.start) / SECOND

    @cached_property
    def gaps(self) -> list[float]:
        """The seconds from each row to the next."""
        return [(later - at) / SECOND for at, later in pairwise(self.frame["at"])]

    @cached_property
    def blur(self) -> float:
        """How far off a gap can be: a second, if the times are in whole seconds."""
        return 0.0 if any(at % SECOND for at in self.sample("at")) else 1.0

    def has(self, column: str) -> bool:
        return self.frame[column].null_count() < len(self)

    def sample(self, column: str) -> list[Any]:
        """A column's values, thinned evenly if there are very many."""
        values = self.frame[column]
        if len(values) > _SAMPLE:
            values = values.gather_every(len(values) // _SAMPLE + 1)
        return values.to_list()

    def commonest(self, column: str) -> Any:
        counts = Counter(filter(None, self.sample(column))) if self.has(column) else None
        return counts.most_common(1)[0][0] if counts else None

    def cause(self) -> str | None:
        """Why the rows failed, in the log's words if it has any."""
        found = self.commonest("cause") or self.commonest("status") or self.commonest("outcome")
        if found == Outcome.UNEXPECTED:
            return None
        return f"status {found}" if isinstance(found, int) else found

    def between(self, start: int, end: int) -> "Rows":
        at = self.frame["at"]
        low, high = at.search_sorted(start, "left"), at.search_sorted(end, "right")
        return Rows(self.frame.slice(low, high - low))

    def where(self, column: str) -> "Rows":
        keep = self.frame[column]
        return self if keep.all() else Rows(self.frame.filter(keep))


@dataclass(frozen=True)
class Stretch:
    """A run of failures, or of repeated successes, of one job and client."""

    job: pl.DataFrame
    """Every row that the stretch was picked from, in time order, with `failed` and `succeeded`."""
    start: int
    stop: int
    """Its place in `job`."""
    repeats: bool
    """Its successes pass the thresholds. Otherwise it holds no success."""
    identified: bool
    """All its rows have one logged `work` or one payload."""

    @cached_property
    def rows(self) -> Rows:
        return Rows(self.job.slice(self.start, self.stop - self.start))

    @cached_property
    def failures(self) -> Rows:
        return self.rows.where("failed")

    @cached_property
    def successes(self) -> Rows:
        return self.rows.where("succeeded")

    @property
    def work(self) -> str | None:
        """The id that the log gives its work. A call that a reader paired up has none."""
        work = self.rows.first.work if self.identified else None
        return None if work is None or work.startswith(CALL) else work


def find_stretches(frame: pl.DataFrame, thresholds: Thresholds) -> Iterator[Stretch]:
    """First those of a single piece of work, and then those of a job as a whole."""
    keys = job_keys(thresholds)
    rows = _suspects(frame, thresholds)
    if rows.is_empty():
        return
    # A CORS preflight that succeeds must not end the run of the POST that fails.
    keys.append("method")
    if 0 < rows["method"].null_count() < rows.height:
        usual = pl.col("method").drop_nulls().first().over("kind", "job")
        rows = rows.with_columns(pl.col("method").fill_null(usual))
    if rows.select(_IDENTITY.is_not_null().any()).item():
        rows = rows.with_columns(identity=_IDENTITY)
        enough = min(fewest_failures(thresholds), thresholds.daily_successes + 1)
        alone = pl.col("identity").is_not_null() & (pl.len().over(*keys, "identity") >= enough)
        passing = []
        for stretch in _stretches(rows.filter(alone), [*keys, "identity"], thresholds):
            passing.append(stretch.rows.frame["row"])
            yield stretch
        if passing:
            rows = rows.filter(~pl.col("row").is_in(pl.concat(passing).implode()))
    yield from _stretches(rows, keys, thresholds)


def numbered(frame: pl.DataFrame, keys: list[str], name: str = "group") -> pl.DataFrame:
    """Sort by the keys and then by time, and number the groups."""
    varied = [key for key in keys if frame[key].n_unique() > 1]
    codes = [pl.col(key).to_physical() for key in varied]
    if codes or not frame["at"].is_sorted():
        frame = frame.sort(*codes, "at", maintain_order=True)
    number = pl.struct(codes).rle_id() if codes else pl.lit(0, pl.UInt32)
    return frame.with_columns(number.alias(name))


def rows_matching(frame: pl.DataFrame, wanted: pl.DataFrame) -> pl.DataFrame:
    """The rows whose job, and other keys, are among `wanted`."""
    found = frame.filter(pl.col("job").is_in(wanted["job"].unique().implode()))
    keep = (
        found.select(wanted.columns)
        .join(
            wanted.with_columns(keep=True),
            wanted.columns,
            "left",
            nulls_equal=True,
            maintain_order="left",
        )
        .get_column("keep")
    )
    return found.filter(keep) if keep.has_nulls() else found


def _suspects(frame: pl.DataFrame, thresholds: Thresholds) -> pl.DataFrame:
    """Counting is far cheaper than sorting, and clears nearly every job."""
    keys = job_keys(thresholds)
    suspects = (
        frame.lazy()
        .filter(FAILED | _WROTE)
        .with_columns(failed=FAILED.cast(pl.UInt8))
        .group_by(keys)
        .agg(suspect=pl.sql_expr(suspects_sql(thresholds)))
        .filter("suspect")
        .select(keys)
        .collect()
    )
    return rows_matching(frame, suspects).with_columns(
        failed=FAILED, succeeded=SUCCEEDED, row=pl.int_range(pl.len(), dtype=pl.UInt32)
    )


def _stretches(rows: pl.DataFrame, keys: list[str], thresholds: Thresholds) -> Iterator[Stretch]:
    if rows.is_empty():
        return
    rows = numbered(rows, keys)
    identified = "identity" in keys
    slim = rows.select(
        "group",
        "at",
        "failed",
        "succeeded",
        wrote=_WROTE,
        timed=TIMED,
        place=pl.int_range(pl.len(), dtype=pl.UInt32),
    )
    groups = slim.group_by("group").agg(pl.min("place"), pl.len())
    places = {group: (start, length) for group, start, length in groups.iter_rows()}
    found = [
        *((*each, True) for each in _repeats(slim, thresholds).iter_rows()),
        *((*each, False) for each in _failure_runs(slim, thresholds, identified).iter_rows()),
    ]
    covered = -1
    for group, first, last, repeats in sorted(found):
        # One piece of work that is resent whatever the reply is one loop, failures and all.
        if identified and last < covered:
            continue
        covered = last
        start, length = places[group]
        job = rows.slice(start, length)
        yield Stretch(job, first - start, last - start + 1, repeats, identified)


def _failure_runs(rows: pl.DataFrame, thresholds: Thresholds, identified: bool) -> pl.DataFrame:
    # An unknown outcome neither extends a run nor ends it. A silent day ends it, unless an id
    # shows that the work is the same.
    begins = ~_same("group", 1) | ~_same("failed", 1)
    if not identified:
        begins |= _AT.diff() > _DAY
    failures = (
        rows.filter(pl.col("failed") | pl.col("succeeded"))
        .with_columns(run=begins.fill_null(True).cum_sum())
        .filter("failed")
        .with_columns(gap=pl.when(_same("run", 1)).then(_AT.diff()))
    )
    gap, limit = pl.col("gap"), thresholds.gap * SECOND
    # The shortest stretch is judged too, so that a slow tail cannot hide a burst.
    window = min(thresholds.failures - 1, failures.height + 1)
    return (
        failures.with_columns(
            burst=gap.rolling_median(window) < limit,
            crowded=_within_a_day("run", thresholds.daily_failures),
        )
        .group_by("group", "run")
        .agg(
            first=pl.min("place"),
            last=pl.max("place"),
            passes=((pl.len() >= thresholds.failures) & (gap.median() < limit))
            | pl.col("burst").any()
            | pl.col("crowded").any(),
        )
        .filter("passes")
        .select("group", "first", "last")
    )


def _repeats(rows: pl.DataFrame, thresholds: Thresholds) -> pl.DataFrame:
    """From the first to the last success that is in a day with too many."""
    allowed = min(thresholds.daily_successes, rows.height)
    return (
        rows.filter("wrote", "timed")
        .with_columns(opens=pl.col("place").shift(allowed), crowded=_within_a_day("group", allowed))
        .filter("crowded")
        .group_by("group")
        .agg(first=pl.min("opens"), last=pl.max("place"))
    )


def _same(column: str, back: int) -> pl.Expr:
    return pl.col(column) == pl.col(column).shift(back)


def _within_a_day(column: str, allowed: int) -> pl.Expr:
    """True on a row that is one more than `allowed` in a half-open window of 24 h."""
    return _same(column, allowed) & (_AT - _AT.shift(allowed) < _DAY)
