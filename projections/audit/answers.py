"""What an audit finds. The fields are those of the command's JSON."""

from dataclasses import dataclass
from datetime import date, datetime


@dataclass(frozen=True)
class Group:
    """One row of an audit. The fields that it was not grouped by are None.

    A job also has its `url` and `kind`, and a host has its `endpoint` if its kinds sent its
    requests to one other host.
    """

    url: str | None
    submissions: int
    failures: int
    job: str | None = None
    host: str | None = None
    """The host of the job's URL."""
    kind: str | None = None
    endpoint: str | None = None
    """The host that the requests went to."""
    client: str | None = None
    outcome: str | None = None
    status: int | None = None
    tag: str | None = None
    route: str | None = None
    prefix: str | None = None
    method: str | None = None
    status_class: str | None = None
    user: str | None = None
    site: str | None = None
    day: date | None = None
    hour: datetime | None = None
    requests: int = 0
    """What a server would count of it."""
    urls: int = 1
    repeat_share: float = 0.0
    """The share of its submissions that were not the group's first of their URL."""
    refused: int = 0
    """Calls that a guard refused. They were not sent, so they are not among the submissions."""
    before: int | None = None
    """In a comparison, its submissions before the moment."""
    after: int | None = None


@dataclass(frozen=True)
class OverQuota:
    url: str
    peak: int
    """The most submissions that any one window held."""
    first: datetime
    """The first submission that was one too many."""
    last: datetime
    """The latest submission that was one too many."""


@dataclass(frozen=True)
class Period:
    """One side of a comparison."""

    since: datetime
    until: datetime
    submissions: int
    failures: int
    urls: int
    repeat_share: float
    per_hour: float | None
    """Submissions an hour, since the two sides are seldom equally long. None if it is empty."""
    top: tuple[Group, ...]


@dataclass(frozen=True)
class Audit:
    submissions: int
    urls: int
    repeat_share: float
    top: tuple[Group, ...]
    """The most submitted first."""
    imported: int
    """Of the submissions, those that came from logs."""
    forced: int
    """Of the submissions, those that were free to pass the budget and a Retry-After."""
    polls: int
    redirects: int
    resends: int
    """Further requests that auth flows made, as Digest does after its challenge."""
    requests: int
    """What a server would count: the submissions, polls, hops and resends, less `unreached`."""
    unreached: int
    """Submissions that ended because no connection could be made."""
    unanswered: int
    """Submissions that timed out or lost their connection, and so may not have arrived."""
    groups: int = 0
    """How many groups there are, of which `top` has the largest."""
    purged: int = 0
    """Of the submissions, those that remain only as daily counts."""
    folded: int = 0
    """Of the submissions, those that a guard counted under their route and not their URL."""
    refused: int = 0
    """Calls that a guard refused. They were not sent, so they are not among the submissions."""
    slowed: int = 0
    """Calls that a guard delayed. They were sent."""
    would_refuse: int = 0
    """Calls that a guard in observe mode let go, but would have refused."""
    would_refuse_succeeded: int = 0
    would_slow: int = 0
    notes: tuple[str, ...] = ()
    """What the answer leaves out, and why."""
    over_quota: tuple[OverQuota, ...] | None = None
    """Every URL that broke the quota, the highest peak first. None if no quota was given."""
    before: Period | None = None
    after: Period | None = None
