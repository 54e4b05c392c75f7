"""Loops in the lines of a log that are no requests."""

import polars as pl

LINES = pl.Schema(
    {
        "at": pl.Int64(),
        "level": pl.String(),
        "message": pl.String(),
        "continuation": pl.String(),
        "source": pl.Categorical(),
        "line": pl.UInt32(),
    }
)
"""The lines that no format took. `continuation` is the untimed lines that follow one."""


def may_be_trouble(text: pl.Expr) -> pl.Expr:
    """A quick first test, which lets a reader drop most lines before it reads their times."""
    return text.str.contains("(?i)err|fail|warn|retry|exception|time[d ]*out|refused|reconnect")
