"""Getting back the lines that Docker, Kubernetes or an export wrapped in records of their own."""

import polars as pl

from retryledger.adapters.logs.files.source import COLOUR
from retryledger.adapters.logs.frames import TEXT, column_or_null, exploded, place_of, split
from retryledger.adapters.logs.tally import Tally

_DOCKER_PIECE = 16_384


def inner_lines(
    wrapped: pl.DataFrame, tally: Tally, *, last: bool
) -> tuple[pl.DataFrame, pl.DataFrame]:
    """The whole lines in wrappers' entries, and the pieces that await the next block."""
    stamp = pl.coalesce(column_or_null(wrapped, "time"), column_or_null(wrapped, "stamp"))
    wrapped = wrapped.with_columns(stamp=stamp).drop_nulls("text")
    waiting = wrapped.clear()
    if _has_pieces(wrapped):
        wrapped, waiting = _joined(wrapped, last=last)
    texts = wrapped["text"].str.replace_all(COLOUR, "").str.strip_chars_end()
    lines = place_of(wrapped).with_columns(texts)
    if texts.str.contains("\n", literal=True).any():
        lines = exploded(lines, texts.str.replace_all("\r\n", "\n").str.split("\n"))
        tally.lines += lines.height - wrapped.height
    return lines, waiting


def _has_pieces(wrapped: pl.DataFrame) -> bool:
    if "partial" not in wrapped.columns or not wrapped["partial"].count():
        return False
    # Docker marks a last piece by its newline, but some shippers strip that from every line.
    stripped = wrapped["partial"].eq_missing("maybe").all()
    return not stripped or (wrapped["text"].str.len_bytes() >= _DOCKER_PIECE).all()


def _joined(pieces: pl.DataFrame, *, last: bool) -> tuple[pl.DataFrame, pl.DataFrame]:
    """Each stream's pieces are joined apart, since its lines interleave with the other's."""
    partial = pl.col("partial").is_not_null()
    pieces = pieces.with_columns(column_or_null(pieces, "pair"))
    pieces = pieces.with_columns(whole=(~partial).shift(fill_value=False).cum_sum().over("pair"))
    waiting, pieces = split(pieces, partial.all().over("pair", "whole") & pl.lit(not last))
    lines = pieces.group_by("pair", "whole", maintain_order=True).agg(
        pl.col(place_of(pieces).columns).first(), TEXT.str.join("")
    )
    return lines, waiting.drop("whole")
