"""Pairing the claims in our own workers' logs with their results."""

from collections.abc import Iterator, Sequence
from typing import TypeVar

import polars as pl

_Owner = TypeVar("_Owner")
_PAIR = ["job", "claim"]
_REPLY = ["outcome", "status", "duration", "retry_after"]


def settle(held: Sequence[tuple[_Owner, pl.DataFrame]]) -> Iterator[tuple[_Owner, pl.DataFrame]]:
    """Each frame's claims, with the last result for each from any of the frames."""
    if not held:
        return
    stage = pl.col("stage")
    results = (
        pl.concat(frame.filter(stage == "result") for _, frame in held)
        # As text, 12:00:00Z would sort after 12:00:00.5Z.
        .sort(pl.col("time").str.strip_suffix("Z"), maintain_order=True)
        .unique(_PAIR, keep="last")
        .select(_PAIR + _REPLY)
    )
    claims = pl.concat(
        frame.filter(stage == "claim").drop(_REPLY).with_columns(part=index)
        for index, (_, frame) in enumerate(held)
    )
    settled = claims.join(results, _PAIR, "left", maintain_order="left")
    for (index,), part in settled.partition_by("part", as_dict=True).items():
        yield held[index][0], part
