"""The tables that events are projected into. Each can be dropped and rebuilt from the events.

Raise VERSION whenever a table, or the rule that fills it, changes: a store with older
projections rebuilds them when it is opened. So that a purge can take a stream's rows away again,
each table either has a `stream_column` or holds sums.
"""

from retryledger.projections import queue
from retryledger.projections.tables import INTEGER, REAL, TEXT, TIME, Table

VERSION = 4

JOBS = Table(
    "jobs",
    {
        "id": TEXT,
        "state": TEXT,
        "hold": TEXT,
        "send_at": TIME,  # when a submission or a poll is due
        "tend_at": TIME,  # when its claim expires, or a follow-up or a recurrence falls due
        "updated_at": TIME,
        "priority": INTEGER,
        "waits": TEXT,  # for its time or its turn: see queue.py
        "reason": TEXT,
        "submissions": INTEGER,
        "last_outcome": TEXT,
        "last_status": INTEGER,
        "snapshot": TEXT,  # see snapshot.py
        "kind": TEXT,
        "url_key": TEXT,
        "long_url": TEXT,  # if url_key is not all of it
        "host": TEXT,
        "key": TEXT,
        "tag": TEXT,
        "guarded": INTEGER,
    },
    key="id",
    serial="seq",
    unverified=("waits",),
    indexes=(
        *queue.JOB_INDEXES,
        "(tend_at) WHERE tend_at IS NOT NULL",
        "(state, updated_at DESC)",
        "(url_key)",
        "(tag) WHERE tag IS NOT NULL",
        "(updated_at) WHERE guarded = 1",
        "(updated_at) WHERE guarded = 1 AND state <> 'succeeded' AND state <> 'failed'",
    ),
)
# The unfinished jobs that have an ordering key.
LINES = Table(
    "lines",
    {
        "job": TEXT,
        "ordering_key": TEXT,
        "version": INTEGER,  # of the event with which it joined the line
        "place": INTEGER,  # that event's position
        "called": INTEGER,  # 1 if it is first in line and no worker has yet ended its wait
    },
    key="job",
    indexes=("(ordering_key, place)", "(place) WHERE called = 1"),
    unverified=("called",),
)
# All but each job's latest, which is in the job itself.
EPISODES = Table(
    "episodes",
    {
        "job_id": TEXT,
        "number": INTEGER,
        "started_at": TIME,
        "submissions": INTEGER,
        "failures": INTEGER,
        "ended_at": TIME,
        "ending": TEXT,
    },
    key="job_id, number",
)
HANDLER_RUNS = Table(
    "handler_runs",
    {"id": TEXT, "job_id": TEXT, "kind": TEXT, "due_at": TIME, "snapshot": TEXT},
    key="id",
    indexes=("(due_at) WHERE due_at IS NOT NULL", "(job_id)"),
    wide=True,
)
KINDS = Table(
    "kinds",
    {"name": TEXT, "jobs": INTEGER, "configured": INTEGER},
    key="name",
    sums=("jobs", "configured"),
)
COUNTERS = Table(
    "counters",
    {"metric": TEXT, "kind": TEXT, "label": TEXT, "value": INTEGER},
    key="metric, kind, label",
    sums=("value",),
)

# The requests that a submission led to, and those of all these that got no connection.
_FURTHER = dict.fromkeys(("polls", "redirects", "resends", "unreached"), INTEGER)

SUBMISSIONS = Table(
    "submissions",
    {
        "job_id": TEXT,
        "at": TIME,
        "seq": INTEGER,
        "host": TEXT,  # of the job's URL
        "endpoint": TEXT,  # the host that the request went to, if its kind sent it elsewhere
        "route": TEXT,  # if it differs from the URL
        "tag": TEXT,  # the job's tag at the time
        "failed": INTEGER,
        "imported": INTEGER,
        "forced": INTEGER,
        # The fields of a Submission, in its order.
        "url": TEXT,
        "kind": TEXT,
        "method": TEXT,
        "outcome": TEXT,
        "status": INTEGER,
        "client": TEXT,
        "duration": REAL,
        "retry_after": REAL,
        "payload": TEXT,
        "source": TEXT,
        "line": INTEGER,
        "agent": TEXT,
        "referer": TEXT,
        "cause": TEXT,
        "work": TEXT,
        "attempt": INTEGER,
        "wait": REAL,
        "user": TEXT,
        "site": TEXT,
        "calls": INTEGER,
        "span": REAL,
        **_FURTHER,
    },
    key="job_id, at, seq",
    indexes=("(at)",),
    sums=tuple(_FURTHER),
)
# What remains of submissions that were purged by age.
DAILY = Table(
    "daily",
    {
        "id": TEXT,
        "day": TIME,  # a midnight in UTC
        "kind": TEXT,
        "url": TEXT,
        "host": TEXT,
        "route": TEXT,
        "tag": TEXT,
        "outcome": TEXT,
        "submissions": INTEGER,
        **_FURTHER,
    },
    key="id, day, outcome",
    sums=("submissions", *_FURTHER),
)
URL_COUNTS = Table(
    "url_counts",
    {"url_key": TEXT, "url": TEXT, "submissions": INTEGER, "failures": INTEGER, "further": INTEGER},
    key="url_key",
    indexes=("(submissions DESC, url_key)",),
    sums=("submissions", "failures", "further"),
)
# The streams of imported and guarded requests.
OBSERVED = Table(
    "observed",
    {"id": TEXT, "url_key": TEXT, "kind": TEXT, "version": INTEGER, "sightings": INTEGER},
    key="id, url_key",
    indexes=("(url_key)",),
    sums=("sightings",),
)
# Calls that guards slowed, held or refused, counted in batches.
REFUSALS = Table(
    "refusals",
    {
        "id": TEXT,
        "version": INTEGER,
        "number": INTEGER,
        "at": TIME,
        "kind": TEXT,
        "url": TEXT,
        "host": TEXT,
        "route": TEXT,
        "site": TEXT,
        "reason": TEXT,
        "enforced": INTEGER,  # 0 if the guard only observed, so that the calls went
        "calls": INTEGER,
        "succeeded": INTEGER,  # of those that went
    },
    key="id, version, number",
    indexes=("(at)",),
)

ALL = (
    *(JOBS, KINDS, EPISODES, COUNTERS, HANDLER_RUNS),
    *(SUBMISSIONS, DAILY, URL_COUNTS, OBSERVED, REFUSALS, LINES),
)
