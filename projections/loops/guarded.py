"""A guard's rows as a log would have them."""

from collections.abc import Sequence

import polars as pl

from retryledger.projections.loops.frames import (
    CALLS,
    FAILED,
    GOES_ROUND,
    GUARDED,
    NAMELESS,
    REDIRECTED,
)
from retryledger.projections.submission import SECOND

_SLOWING_IS_STORED = 15 * SECOND  # in batches, each under the time of its first call

Slowings = Sequence[tuple[str, int]]
"""The sites that guards have slowed, and when."""


def as_guarded(frame: pl.DataFrame, slowings: Slowings) -> pl.DataFrame:
    """With `slowed` on the tries of the loops that a guard saw.

    Its `work` is a digest of the request, so a new one is a new payload and not a new task. A count
    of the very same request becomes that many rows. Its `wait` is not one that the caller chose.
    """
    if not frame["site"].count():
        return frame
    count = pl.when(NAMELESS, pl.col("slowed").is_null()).then(1).otherwise(CALLS)
    step = pl.col("span").fill_null(0) * SECOND / (CALLS - 1).clip(1)
    return (
        _with_slowed(frame, slowings)
        .with_columns(nth=pl.int_ranges(count, dtype=pl.UInt32))
        .explode("nth")
        .with_columns(
            at=pl.col("at") + (pl.col("nth") * step).cast(pl.Int64),
            payload=pl.when(GUARDED).then("work").otherwise("payload"),
            work=pl.when(~GUARDED).then("work"),
            wait=pl.when(~GUARDED).then("wait"),
            calls=CALLS // count,
        )
        .drop("nth")
    )


def _with_slowed(frame: pl.DataFrame, slowings: Slowings) -> pl.DataFrame:
    """A line that is slowed although nothing fails is going round redirects."""
    if not slowings:
        return frame.with_columns(slowed=pl.lit(None, pl.Boolean))
    times = pl.DataFrame(slowings, {"site": pl.Categorical(), "at": pl.Int64()}, orient="row")
    near = frame.sort("at", maintain_order=True).join_asof(
        times.sort("at").with_columns(slowed=True),
        on="at",
        by="site",
        strategy="nearest",
        tolerance=_SLOWING_IS_STORED,
        check_sortedness=False,
    )
    circles = pl.col("slowed") & REDIRECTED & ~FAILED.any().over("site", "slowed")
    return near.with_columns(
        slowed=pl.when(FAILED | circles).then("slowed"),
        outcome=pl.when(circles).then(GOES_ROUND).otherwise("outcome"),
    )
