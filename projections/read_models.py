"""The tables that events are projected into. Each can be dropped and rebuilt from the events.

Raise VERSION whenever a table, or the rule that fills it, changes: a store with older
projections rebuilds them when it is opened. Times are microseconds since 1970.

A purge takes a stream's rows away again, so each table must be of one of two sorts. Either its key
starts with the stream's id (`id` or `job_id`), or it holds sums in `+` columns.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import get_args

from retryledger.domain.urls import digest
from retryledger.projections.submission import Submission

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
    "updated_at:int tag:text guarded:int snapshot:text",
    key="id",
    indexes=(
        "(kind, host, send_at) WHERE send_at IS NOT NULL",
        "(tend_at) WHERE tend_at IS NOT NULL",
        "(state, updated_at DESC)",
        "(url_key)",
        "(tag) WHERE tag IS NOT NULL",
        "(updated_at) WHERE guarded = 1",
        "(updated_at) WHERE guarded = 1 AND state <> 'succeeded' AND state <> 'failed'",
    ),
)
JOBS_IN_PLACE = replace(JOBS, fixed=("kind", "url_key"))
# A lane is the jobs of one kind and host. Its first due time is how a worker finds one job
# behind a million others.
LANES = Table("lanes", "kind:text host:text send_at:int", "kind, host", ("(kind, send_at)",))
KINDS = Table("kinds", "name:text jobs:int+ configured:int+", key="name")


def _column(name: str, annotation: object) -> str:
    held = next(iter(get_args(annotation)), annotation)
    types: dict[object, str] = {str: "text", int: "int", float: "real"}
    return f"{name}:{types[held]}"


DETAILS = Submission._fields[2:]
"""What a stored submission shares with a logged one, apart from its time and its job."""
# `host` is that of the job's URL. `endpoint` is the host that the request went to, if its kind
# sent it elsewhere. `tag` is the job's tag at the time.
SUBMISSIONS = Table(
    "submissions",
    "job_id:text at:int seq:int host:text endpoint:text tag:text failed:int imported:int "
    "forced:int polls:int redirects:int "
    + " ".join(_column(name, Submission.__annotations__[name]) for name in DETAILS),
    key="job_id, at, seq",
    indexes=("(at)",),
)
PURGED = "purged"
"""The label under which the `submissions` counter holds those that are only counts now."""
# What remains of submissions that were purged by age. `day` is a UTC midnight.
DAILY = Table(
    "daily",
    "id:text day:int kind:text url:text host:text tag:text outcome:text submissions:int+",
    key="id, day, outcome",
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
# Calls that guards refused, counted in batches. Those not `enforced` were observed, and went.
REFUSALS = Table(
    "refusals",
    "id:text version:int number:int at:int kind:text url:text host:text reason:text enforced:int "
    "calls:int",
    key="id, version, number",
    indexes=("(at)",),
)

ALL = (
    JOBS,
    LANES,
    KINDS,
    SUBMISSIONS,
    DAILY,
    URL_COUNTS,
    EPISODES,
    COUNTERS,
    HANDLER_RUNS,
    OBSERVED,
    REFUSALS,
)


def url_key(url: str) -> str:
    """The URL, shortened to what every database can index."""
    return url if len(url) <= 400 else url[:400] + digest(url)
