"""Finding the stretches of a frame that pass the thresholds. Judging them comes later."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import polars as pl

from retryledger.domain.time import DAY
from retryledger.projections.loops import traffic
from retryledger.projections.loops.frames import (
    FAILED,
    GUARDED,
    IDENTITY,
    REDIRECTED,
    SUCCEEDED,
    TIMED,
    WRITES,
    numbered,
    rows_matching,
)
from retryledger.projections.loops.rows import Rows
from retryledger.projections.loops.thresholds import READS, Thresholds
from retryledger.projections.submission import CALL, SECOND

_AT, _GAP = pl.col("at"), pl.col("gap")
_BETWEEN = pl.col("between").slice(1)
"""The successes between each failure of a spell and the one before."""
_DAY = int(DAY) * SECOND
_RESENT = SUCCEEDED & (WRITES | (GUARDED & pl.col("payload").is_not_null()))
"""Reads that succeed are no loop. But a guard lets them all go, so its user is told of them."""


@dataclass(frozen=True)
class Stretch:
    """A stretch of failures, or of repeated successes, of one job and client."""

    job: pl.DataFrame
    """Every row that the stretch was picked from, in time order, with `failed` and `succeeded`."""
    start: int
    stop: int
    """Its place in `job`."""
    repeats: bool
    """Its successes pass the thresholds. Otherwise it begins and ends with a failure."""
    identified: bool
    """All its rows have one logged `work` or one payload."""
    among: int = 0
    """The healthy calls to its URL meanwhile, which are left out of `job`."""

    @cached_property
    def rows(self) -> Rows:
        return Rows(self.job.slice(self.start, self.stop - self.start))

    @cached_property
    def failures(self) -> Rows:
        return self.rows.where("failed")

    @cached_property
    def successes(self) -> Rows:
        return self.rows.where("succeeded")

    def narrowed(self, first: int, last: int) -> "Stretch":
        """From one of its failures to another."""
        if (first, last) == (0, len(self.failures) - 1):
            return self
        places = self.rows.frame["failed"].arg_true()
        return replace(self, start=self.start + places[first], stop=self.start + places[last] + 1)

    def successes_before(self, rows: int) -> Rows:
        """Those among so many rows of the job before the stretch."""
        return Rows(self.job.slice(0, self.start).tail(rows)).where("succeeded")

    @property
    def named(self) -> bool:
        """Whether its id, its payload or the URL itself says what the work is."""
        return self.identified or traffic.names_a_page(self.rows.first.url)

    @property
    def work(self) -> str | None:
        """The id that the log gives its work. A call that a reader paired up has none."""
        work = self.rows.first.work if self.identified else None
        return None if work is None or work.startswith(CALL) else work


def find_stretches(frame: pl.DataFrame, thresholds: Thresholds) -> Iterator[Stretch]:
    """First those of a single piece of work, and then those of a job as a whole."""
    rows = _suspects(frame, thresholds)
    # A CORS preflight that succeeds must not end the run of the POST that fails.
    keys = [*thresholds.keys, "method"]
    if 0 < rows["method"].null_count() < rows.height:
        usual = pl.col("method").drop_nulls().first().over("kind", "job")
        rows = rows.with_columns(pl.col("method").fill_null(usual))
    if rows["work"].count() or rows["payload"].count():
        rows = rows.with_columns(row=pl.int_range(pl.len()), identity=IDENTITY)
        enough = min(thresholds.fewest, thresholds.daily_successes + 1)
        alone = pl.col("identity").is_not_null() & (pl.len().over("identity") >= enough)
        own = list(_stretches(rows.filter(alone), [*keys, "identity"], thresholds))
        if own:
            taken = pl.concat(stretch.rows.frame["row"] for stretch in own)
            rows = rows.filter(~pl.col("row").is_in(taken.implode()))
        yield from own
    yield from _stretches(rows, keys, thresholds)


def _suspects(frame: pl.DataFrame, thresholds: Thresholds) -> pl.DataFrame:
    """Counting is far cheaper than sorting, and clears nearly every job."""
    counts = frame.lazy().filter(FAILED | _RESENT).group_by(thresholds.keys)
    suspects = counts.agg(lost=FAILED.sum(), won=SUCCEEDED.sum()).filter(
        (pl.col("lost") >= thresholds.fewest) | (pl.col("won") > thresholds.daily_successes)
    )
    rows = rows_matching(frame, suspects.select(thresholds.keys).collect())
    return rows.with_columns(failed=FAILED, succeeded=SUCCEEDED)


def _stretches(rows: pl.DataFrame, keys: list[str], thresholds: Thresholds) -> Iterator[Stretch]:
    if rows.is_empty():
        return
    rows, identified = numbered(rows, keys), "identity" in keys
    slim = rows.select(
        "group",
        "at",
        "failed",
        "status",
        # A redirect says nothing of how the request that it leads to went.
        succeeded=pl.col("succeeded") & ~REDIRECTED,
        resent=_RESENT & TIMED,
    ).with_row_index("place")
    groups = slim.group_by("group").agg(pl.min("place"), pl.len())
    places = {group: (start, length) for group, start, length in groups.iter_rows()}
    found = [
        *_repeats(slim, thresholds).with_columns(among=0, repeats=True).iter_rows(),
        *_failing(slim, thresholds, identified).with_columns(repeats=False).iter_rows(),
    ]
    covered = -1
    for group, first, last, among, repeats in sorted(found):
        # One piece of work that is resent whatever the reply is one loop, failures and all.
        if last < covered:
            continue
        if identified and rows["method"][first] not in READS:
            covered = last
        if among:
            own = rows.slice(first, last - first + 1).filter("failed")
            yield Stretch(own, 0, own.height, repeats, identified, among)
        else:
            start, length = places[group]
            job = rows.slice(start, length)
            yield Stretch(job, first - start, last - start + 1, repeats, identified)


def _failing(rows: pl.DataFrame, thresholds: Thresholds, identified: bool) -> pl.DataFrame:
    """The stretches of failures that pass the thresholds. An unknown outcome plays no part."""
    failures = (
        rows.filter(pl.col("failed") | pl.col("succeeded"))
        .with_columns(wins=pl.col("succeeded").cum_sum(), step=_AT.diff())
        .filter("failed")
        .with_columns(
            gap=pl.when(_same("group", 1)).then(_AT.diff()),
            between=pl.when(_same("group", 1)).then(pl.col("wins").diff()).otherwise(0),
        )
    )
    # A silent day ends a stretch, unless an id shows that the work is the same.
    begins = _GAP.is_null() if identified else _GAP.is_null() | (_GAP > _DAY)
    failures = _through_successes(failures.with_columns(begins=begins), thresholds)
    limit = thresholds.gap * SECOND
    # The shortest stretch is judged too, so that a slow tail cannot hide a burst.
    window = min(thresholds.failures - 1, failures.height + 1)
    return (
        failures.with_columns(
            run=pl.col("begins").cum_sum(), gap=pl.when(~pl.col("begins")).then(_GAP)
        )
        .with_columns(
            burst=_GAP.rolling_median(window) < limit,
            crowded=_within_a_day("run", thresholds.daily_failures),
        )
        .group_by("group", "run")
        .agg(
            first=pl.min("place"),
            last=pl.max("place"),
            among=pl.first("among"),
            passes=((pl.len() >= thresholds.failures) & (_GAP.median() < limit))
            | pl.col("burst").any()
            | pl.col("crowded").any(),
        )
        .filter("passes")
        .select("group", "first", "last", "among")
    )


def _through_successes(failures: pl.DataFrame, thresholds: Thresholds) -> pl.DataFrame:
    """Begin a new stretch after each success, except where the failures go on regardless.

    They do if they outnumber the successes, or if they keep a beat of their own. In the second
    case the successes are other work at the same URL, and `among` counts them.
    """
    begins, after_success = pl.col("begins"), pl.col("between") > 0
    if not failures.select(after_success.any()).item():
        return failures.with_columns(among=0)
    usual = _GAP.rolling_quantile(0.8, "higher", 15, min_samples=1, center=True).over("group")
    recovered = after_success & (3 * usual + SECOND < _GAP)
    failures = failures.with_columns(spell=(begins | recovered).cum_sum())

    lost, won = pl.len(), _BETWEEN.sum()
    # Two clients that fight over one thing each win about as often as they lose.
    conflict = (pl.col("status") == 409).mean() > 0.5
    outnumber = (lost >= 1.5 * won) | (conflict & (lost >= 0.5 * won))
    beat = _own_beat()
    spells = (
        failures.filter(pl.len().over("spell") >= 2 * thresholds.fewest)
        .group_by("spell")
        .agg(
            among=pl.when(beat & (won > lost / 10))
            .then(won)
            .when(outnumber.fill_null(False))
            .then(0)
        )
    )
    return failures.join(spells, "spell", "left", maintain_order="left").with_columns(
        begins=begins | ~_same("spell", 1) | (after_success & pl.col("among").is_null()),
        among=pl.col("among").fill_null(0),
    )


def _own_beat() -> pl.Expr:
    """Whether a spell's failures keep time, and not merely step with the successes among them."""

    def alike(values: pl.Expr, usual: pl.Expr, slack: float) -> pl.Expr:
        return ((values - usual).abs() <= slack * usual).mean()

    lost, won, gaps, eights = pl.len(), _BETWEEN.sum(), _GAP.slice(1), _AT.diff(8).slice(8)
    exact = (alike(gaps, gaps.median(), 0.15) >= 0.7) & (gaps.median() > 0)
    # Jitter, and a clock in whole seconds, even out over several gaps. So does every nth call.
    rough = (lost >= 40) & (alike(eights, eights.median(), 0.15) >= 0.9) & (eights.median() > 0)
    rough &= alike(_BETWEEN, _BETWEEN.median(), 0) < 0.8
    # Where every tenth call of a steady stream fails, the beat is the stream's.
    in_step = alike(pl.col("step").slice(1), gaps.sum() / (lost - 1 + won), 0.25) >= 0.8
    share = pl.when(in_step).then((lost - won).abs() <= 0.1 * lost).otherwise(lost >= won / 20)
    return (exact | rough) & share


def _repeats(rows: pl.DataFrame, thresholds: Thresholds) -> pl.DataFrame:
    """From the first to the last success that is in a day with too many."""
    allowed = min(thresholds.daily_successes, rows.height)
    return (
        rows.filter("resent")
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
