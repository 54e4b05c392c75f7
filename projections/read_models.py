"""The tables that events are projected into. Each can be dropped and rebuilt from the events.

Raise VERSION whenever a table, or the rule that fills it, changes: a store with older
projections rebuilds them when it is opened. Times are microseconds since 1970.
"""

from dataclasses import dataclass, replace
from functools import cached_property

from retryledger.domain.urls import digest

VERSION = 2


@dataclass(frozen=True)
class Table:
    name: str
    spec: str
    """Columns as `name:type`. A type that ends in `+` is added to, not replaced."""
    key: str
    indexes: tuple[str, ...] = ()
    fixed: tuple[str, ...] = ()
    """Columns that an update leaves alone, which spares their indexes."""

    @cached_property
    def types(self) -> dict[str, str]:
        return dict(column.split(":") for column in self.spec.split())

    @cached_property
    def columns(self) -> str:
        return ", ".join(self.types)


# `snapshot` is the folded job, so loading one costs the same however long its history is.
JOBS = Table(
    "jobs",
    "id:text kind:text url_key:text host:text state:text hold:text send_at:int tend_at:int "
    "updated_at:int tag:text snapshot:text",
    key="id",
    indexes=(
        "(kind, host, send_at) WHERE send_at IS NOT NULL",
        "(tend_at) WHERE tend_at IS NOT NULL",
        "(state, updated_at DESC)",
        "(url_key)",
        "(tag) WHERE tag IS NOT NULL",
    ),
)
JOBS_IN_PLACE = replace(JOBS, fixed=("kind", "url_key"))
# The first due time of each kind and host: how a worker finds one job behind a million others.
LANES = Table("lanes", "kind:text host:text send_at:int", "kind, host", ("(kind, send_at)",))
KINDS = Table("kinds", "name:text jobs:int+ configured:int+", key="name")
SUBMISSIONS = Table(
    "submissions",
    "job_id:text at:int seq:int url:text kind:text host:text method:text outcome:text status:int "
    "client:text duration:real retry_after:real payload:text source:text line:int failed:int "
    "imported:int forced:int polls:int redirects:int",
    key="job_id, at, seq",
    indexes=("(at)",),
)
URL_COUNTS = Table(
    "url_counts",
    "url_key:text url:text submissions:int+ failures:int+",
    key="url_key",
    indexes=("(submissions DESC, url_key)",),
)
EPISODES = Table(
    "episodes",
    "job_id:text number:int started_at:int submissions:int failures:int ended_at:int ending:text",
    key="job_id, number",
)
COUNTERS = Table("counters", "metric:text kind:text label:text value:int+", "metric, kind, label")
HANDLER_RUNS = Table(
    "handler_runs",
    "id:text job_id:text kind:text due_at:int snapshot:text",
    key="id",
    indexes=("(due_at) WHERE due_at IS NOT NULL", "(job_id)"),
)
OBSERVED = Table(
    "observed",
    "id:text url_key:text kind:text version:int sightings:int+",
    key="id, url_key",
    indexes=("(url_key)",),
)

ALL = (JOBS, LANES, KINDS, SUBMISSIONS, URL_COUNTS, EPISODES, COUNTERS, HANDLER_RUNS, OBSERVED)


def url_key(url: str) -> str:
    """The URL, shortened to what every database can index."""
    return url if len(url) <= 400 else url[:400] + digest(url)
