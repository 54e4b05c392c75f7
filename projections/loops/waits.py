"""How long a server is known to have asked a client to wait."""

import polars as pl

from retryledger.projections.loops.stretches import Rows
from retryledger.projections.submission import CALL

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


def told_waits(rows: Rows) -> list[float | None]:
    """For each row, how long the server is known to have asked the client to wait."""
    if not (rows.has("retry_after") or rows.has("wait")):
        return [None] * len(rows)
    return rows.frame.select(TOLD_WAIT).to_series().to_list()
