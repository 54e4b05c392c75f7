"""Signs that a log's clock is broken, so that its gaps should not be believed."""

from collections.abc import Iterator
from typing import NamedTuple

import polars as pl

from retryledger.projections.loops.frames import TIMED
from retryledger.projections.submission import SECOND, UNDATED_BEFORE

_FEWEST = 8  # fewer rows than this can look like anything by chance
_GLANCE = 1000
_HOUR = 3600 * SECOND
_SQUEEZED = "so gaps under an hour mean nothing"

_AT = pl.col("at")
_TIME = _AT.cast(pl.Datetime("us")).dt


class ClockFault(NamedTuple):
    source: str
    words: str
    hides_rhythm: bool
    """The fault squeezes an hour's requests into one minute, where they would look like a loop."""


def clock_faults(frame: pl.DataFrame) -> list[ClockFault]:
    logged = frame.select("source", "at").filter(TIMED).drop_nulls()
    sources = logged.partition_by("source", as_dict=True, include_key=False)
    return [
        ClockFault(str(name), words, _SQUEEZED in words)
        for (name,), times in sources.items()
        for words in _faults(times)
    ]


def _faults(times: pl.DataFrame) -> Iterator[str]:
    def always(test: pl.Expr) -> bool:
        # A healthy log fails within its first rows, which spares a pass over millions.
        return all(part.select(test.all()).item() for part in (times.head(_GLANCE), times))

    def distinct(value: pl.Expr) -> int:
        return int(times.select(value.n_unique()).item())

    # Times with no date are all placed in the 1970s, and their reader says so.
    if times.select((_AT.min() < UNDATED_BEFORE) & (_AT.max() >= UNDATED_BEFORE)).item():
        yield "some times are in 1970, so the clock was unset or they count from something else"
    if times.height < _FEWEST:
        return
    if always(_AT.first() == _AT):
        yield "every submission has the same time, so the gaps between them mean nothing"
    # An hourly schedule also keeps to one minute, but not with the seconds all over it.
    elif always(_TIME.minute() == _TIME.month()):
        if distinct(_AT // _HOUR) > 1 and distinct(_TIME.second()) >= _FEWEST:
            yield (
                "the clock looks broken: the minutes field always equals the month (a time format "
                f"with the month where the minutes belong), {_SQUEEZED}"
            )
    elif always(_TIME.minute() == _TIME.minute().first()):
        if distinct(_AT // _HOUR) > 2 and distinct(_TIME.second()) >= 30:
            yield f"the clock looks broken: the minutes field never changes, {_SQUEEZED}"
    elif always(_TIME.hour().is_between(1, 12)):
        wraps = (_TIME.hour().diff() == -11) & (_TIME.date() == _TIME.date().shift())
        if times.select(wraps.any() & ((_AT.diff() < 0).mean() < 0.1)).item():
            yield (
                "the clock looks broken: it goes from 12 back to 1 with no AM or PM, "
                "so mornings and afternoons are mixed up"
            )
