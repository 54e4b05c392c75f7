"""The usual spellings of a length of time."""

import polars as pl

from retryledger.adapters.logs.frames import once_each
from retryledger.domain.time import DAY

UNITS = {
    "duration_ns": 1e-9,
    "duration_us": 1e-6,
    "duration_ms": 1e-3,
    "duration": 1.0,
    "duration_text": None,
}
"""The fields that give a duration, and the seconds in a bare number of each, if known."""
LONGEST = 3650 * DAY

_SUFFIXES = {
    "ns": 1e-9,
    "us": 1e-6,
    "μs": 1e-6,
    "ms": 1e-3,
    **dict.fromkeys(("s", "sec", "secs", "second", "seconds"), 1.0),
}
_SPELLED = r"^(?:([0-9]+)h)?(?:([0-9]+)m(?:in)?)?(?:([0-9.,]+(?:e[+-]?[0-9]{1,2})?)([a-zμ]*))??$"


def seconds(texts: pl.Series, unit: float | None) -> pl.Series:
    """Null where a text is not a duration. A number with no unit of its own is in `unit`."""
    found = texts.cast(pl.Float64, strict=False) * pl.Series([unit], dtype=pl.Float64)
    rows = (found.is_null() & texts.is_not_null()).arg_true()
    if len(rows):
        found = found.scatter(rows, once_each(texts[rows], lambda each: _spelled(each, unit)))
    value = pl.first()
    plausible = pl.when(value.is_between(0, LONGEST)).then(value.round(6))
    return found.to_frame().select(plausible).to_series()


def _spelled(texts: pl.Series, unit: float | None) -> pl.Series:
    texts = texts.str.normalize("NFKC").str.to_lowercase().str.replace_all("[ ']", "")
    parts = texts.str.extract_groups(_SPELLED).struct.unnest()
    hours, minutes, digits, suffix = map(pl.col, parts.columns)
    number = (
        pl.when(digits.str.contains(r"^[1-9][0-9]{0,2},[0-9]{3}$"))
        .then(None)  # 1,200 is 1.2 in half the world
        .when(digits.str.contains(r",.*[.,]"))
        .then(digits.str.replace_all(",", "", literal=True))
        .when(digits.str.contains(",", literal=True))
        .then(digits.str.replace_many([".", ","], ["", "."]))
        .otherwise(digits)
        .cast(pl.Float64, strict=False)
    )
    rest = number * suffix.replace_strict({**_SUFFIXES, "": unit}, default=None)
    whole = hours.cast(pl.Float64).fill_null(0) * 3600 + minutes.cast(pl.Float64).fill_null(0) * 60
    has_whole = hours.is_not_null() | minutes.is_not_null()
    return parts.select(
        pl.when(digits.is_null() & has_whole).then(whole).otherwise(whole + rest)
    ).to_series()
