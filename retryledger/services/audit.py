"""What was sent: by the worker, and by the systems whose logs were imported."""

from dataclasses import dataclass
from datetime import datetime
from typing import TYPE_CHECKING, Literal, get_args

from retryledger.adapters.store.backends.base import Session
from retryledger.adapters.store.queries import jobs
from retryledger.domain.errors import InvalidInput
from retryledger.domain.time import to_micros, utc
from retryledger.projections.submission import repeat_share

if TYPE_CHECKING:
    import polars as pl

Grouping = Literal["url", "job", "host", "kind"]


@dataclass(frozen=True)
class Group:
    """The fields that do not single out the group are None."""

    url: str | None
    submissions: int
    failures: int
    job: str | None = None
    host: str | None = None
    kind: str | None = None


@dataclass(frozen=True)
class Audit:
    submissions: int
    urls: int
    repeat_share: float
    top: tuple[Group, ...]
    imported: int
    """Of the submissions, those that came from logs."""
    forced: int
    """Of the submissions, those that were free to pass the budget and a Retry-After."""
    polls: int
    redirects: int


def period(since: datetime | None, until: datetime | None) -> jobs.Where:
    start, end = (None if at is None else to_micros(utc(at)) for at in (since, until))
    if start is not None and end is not None and end < start:
        raise InvalidInput("`until` is earlier than `since`")
    return jobs.between(start, end)


def audit(session: Session, where: jobs.Where, by: Grouping, top: int) -> Audit:
    if by not in get_args(Grouping):
        raise InvalidInput(f"cannot group by {by!r}; choose from {', '.join(get_args(Grouping))}")
    if top < 0:
        raise InvalidInput("`top` cannot be negative")
    top = min(top, jobs.ALL)
    submissions, urls, *rest = jobs.totals(session, where)
    groups = (
        Group(submissions=count, failures=int(failures), **{"url": url, "kind": kind, by: name})
        for name, count, failures, url, kind in jobs.busiest(session, where, by, top)
    )
    return Audit(submissions, urls, repeat_share(submissions, urls), tuple(groups), *rest)


def frame(session: Session, where: jobs.Where) -> "pl.DataFrame":
    """The submissions in the shape that a log's have, for the same loop detection."""
    from retryledger.projections.loops.frames import frame_of  # Polars is slow to load

    return frame_of(jobs.submissions(session, where))
