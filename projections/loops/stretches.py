"""Finding the stretches of a frame that pass the thresholds. Judging them comes later."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import Any

import polars as pl

from retryledger.domain.outcomes import Outcome
from retryledger.domain.time import DAY
from retryledger.projections.loops import traffic
from retryledger.projections.loops.frames import FAILED, REDIRECTED, SUCCEEDED, TIMED, TOLD_WAIT
from retryledger.projections.loops.thresholds import (
    READS,
    Thresholds,
    fewest_failures,
    job_keys,
)
from retryledger.projections.submission import CALL, SECOND, Submission

_AT, _GAP = pl.col("at"), pl.col("gap")
_BETWEEN = pl.col("between").slice(1)
"""The successes between each failure of a spell and the one before."""
_DAY = int(DAY) * SECOND
_WROTE = SUCCEEDED & ~pl.col("method").is_in(READS).fill_null(False)
_IDENTITY = pl.coalesce("work", "payload")
_SAMPLE = 2000


class Rows:
    """Submissions in time order. A column becomes Python values only when it is asked for."""

    def __init__(self, frame: pl.DataFrame) -> None:
        self.frame = frame
        self._commonest: dict[str, Any] = {}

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
        return [(later - at) / SECOND for at, later in pairwise(self.frame["at"].to_list())]

    @cached_property
    def blur(self) -> float:
        """How far off a gap can be: a second, if the times are in whole seconds."""
        return 0.0 if any(at % SECOND for at in self.sample("at")) else 1.0

    def more_than(self, count: int, seconds: float) -> bool:
        """Whether more than so many of them come within so many seconds."""
        return (self.frame["at"].diff(min(count, len(self))) < seconds * SECOND).any()

    def has(self, column: str) -> bool:
        values = self.frame.get_column(column, default=None)
        return values is not None and values.null_count() < len(self)

    @cached_property
    def retried(self) -> bool:
        """Whether the log itself says that these are retries."""
        return self.has("attempt") or self.has("wait")

    @cached_property
    def program(self) -> bool:
        """Whether a person is known not to be behind each one."""
        if self.has("message"):
            return self.retried
        return self.retried or traffic.is_program(self.first, self.commonest("agent"))

    @cached_property
    def told_waits(self) -> list[float | None]:
        """For each row, how long the server is known to have asked the client to wait."""
        if not (self.has("retry_after") or self.has("wait")):
            return [None] * len(self)
        return self.frame.select(TOLD_WAIT).to_series().to_list()

    def sample(self, column: str) -> list[Any]:
        """A column's values, thinned evenly if there are very many."""
        values = self.frame[column]
        if len(values) > _SAMPLE:
            values = values.gather_every(len(values) // _SAMPLE + 1)
        return values.to_list()

    def commonest(self, column: str) -> Any:
        if column not in self._commonest:
            counts = Counter(filter(None, self.sample(column))) if self.has(column) else None
            self._commonest[column] = counts.most_common(1)[0][0] if counts else None
        return self._commonest[column]

    def cause(self) -> str | None:
        """Why the rows failed, in the log's words if it has any."""
        found = self.commonest("cause") or self.commonest("status") or self.commonest("outcome")
        if found == Outcome.UNEXPECTED:
            return None
        return f"status {found}" if isinstance(found, int) else found

    def where(self, column: str) -> "Rows":
        keep = self.frame[column]
        return self if keep.all() else Rows(self.frame.filter(keep))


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
        .group_by(keys)
        .agg(lost=FAILED.sum(), wrote=_WROTE.sum())
        .filter(
            (pl.col("lost") >= fewest_failures(thresholds))
            | (pl.col("wrote") > thresholds.daily_successes)
        )
        .select(keys)
        .collect()
    )
    return rows_matching(frame, suspects).with_columns(
        failed=FAILED,
        succeeded=SUCCEEDED,
        row=pl.int_range(pl.len(), dtype=pl.UInt32),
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
        "status",
        # A redirect says nothing of how the request that it leads to went.
        succeeded=pl.col("succeeded") & ~REDIRECTED,
        wrote=_WROTE,
        timed=TIMED,
        place=pl.int_range(pl.len(), dtype=pl.UInt32),
    )
    groups = slim.group_by("group").agg(pl.min("place"), pl.len())
    places = {group: (start, length) for group, start, length in groups.iter_rows()}
    found = [
        *_repeats(slim, thresholds).with_columns(among=0, repeats=True).iter_rows(),
        *_failing(slim, thresholds, identified).with_columns(repeats=False).iter_rows(),
    ]
    covered = -1
    for group, first, last, among, repeats in sorted(found):
        # One piece of work that is resent whatever the reply is one loop, failures and all.
        if identified and last < covered:
            continue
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
        failures.filter(pl.len().over("spell") >= 2 * fewest_failures(thresholds))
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
    challenges = pl.col("status").is_in([401, 407]).any()  # one comes before each success
    return (exact | rough) & share & ~challenges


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
