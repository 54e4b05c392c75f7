"""Counts over a whole frame, which need no times and no verdict."""

from dataclasses import dataclass
from datetime import datetime

import polars as pl

from retryledger.domain.text import plural
from retryledger.domain.time import from_micros
from retryledger.projections.loops.frames import CALLS, FAILED, TIMED
from retryledger.projections.submission import URL_PATTERN, repeat_share

_MOST_CAUSES = 5


@dataclass(frozen=True)
class UrlCount:
    url: str
    """Or the name of a job that has no URL."""
    submissions: int
    failures: int


@dataclass(frozen=True)
class CauseCount:
    cause: str
    failures: int


@dataclass(frozen=True)
class Totals:
    submissions: int
    failures: int
    urls: int
    """Distinct URLs, and names of jobs that have none."""
    names: int
    """Of `urls`, those that are names."""
    jobs: int
    """As `urls`, but each piece of work that the log tells apart counts by itself."""
    first: datetime | None
    last: datetime | None
    top: tuple[UrlCount, ...]
    causes: tuple[CauseCount, ...]

    @property
    def repeat_share(self) -> float:
        return repeat_share(self.submissions, self.jobs)

    @property
    def noun(self) -> str:
        """What `top` lists."""
        return "URL" if not self.names else "name" if self.names == self.urls else "URL or name"

    def subjects(self) -> str:
        """Such as "7 URLs", or "440 jobs under 3 names"."""
        counts = ((self.urls - self.names, "URL"), (self.names, "job name"))
        places = " and ".join(plural(count, noun) for count, noun in counts if count) or "0 URLs"
        if self.jobs == self.urls:
            return places
        return f"{plural(self.jobs, 'job')} ({places})"


def totals_of(frame: pl.DataFrame, top: int) -> Totals:
    rows = frame.lazy()
    counts = (
        rows.group_by("url").agg(submissions=CALLS.sum(), failures=(FAILED * CALLS).sum()).collect()
    )
    text = pl.col("url").cast(pl.String)
    ranked = counts.top_k(min(top, counts.height), by=["submissions", text], reverse=[False, True])
    ranked = ranked.sort("submissions", text, descending=[True, False])
    first, last = rows.filter(TIMED).select(first=pl.min("at"), last=pl.max("at")).collect().row(0)
    identified = frame["work"].null_count() < frame.height
    return Totals(
        submissions=int(counts["submissions"].sum()),
        failures=int(counts["failures"].sum()),
        urls=counts.height,
        names=counts.select((~text.str.contains(URL_PATTERN)).sum()).item(),
        jobs=frame.n_unique(["url", "work"]) if identified else counts.height,
        first=None if first is None else from_micros(first),
        last=None if last is None else from_micros(last),
        top=tuple(UrlCount(*row) for row in ranked.iter_rows()),
        causes=_causes(rows),
    )


def _causes(rows: pl.LazyFrame) -> tuple[CauseCount, ...]:
    cause = pl.coalesce(
        pl.col("cause").cast(pl.String),
        pl.format("status {}", "status"),
        pl.col("outcome").cast(pl.String).replace("unexpected", "none is logged"),
    )
    commonest = (
        rows.filter(FAILED)
        .group_by("cause", "status", "outcome")
        .agg(len=CALLS.sum())
        .group_by(cause)
        .agg(pl.sum("len"))
        .sort("len", "cause", descending=[True, False])
        .head(_MOST_CAUSES)
    )
    return tuple(CauseCount(*row) for row in commonest.collect().iter_rows())
