"""The tables that events are projected into. Each can be dropped and rebuilt from the events.

Raise VERSION whenever a table, or the rule that fills it, changes: a store with older
projections rebuilds them when it is opened.
"""

from retryledger.projections import queue
from retryledger.projections.tables import Projection, Table
from retryledger.projections.traffic import Traffic

VERSION = 3

JOBS = Table(
    "jobs",
    """
    id text,
    kind text,
    url_key text,
    host text,
    state text,
    hold text,
    send_at bigint,  -- when a submission or a poll is due
    tend_at bigint,  -- when its claim expires, or a follow-up or a recurrence falls due
    updated_at bigint,
    tag text,
    guarded bigint,
    priority bigint,
    waits text,      -- for its time or its turn: see queue.py
    snapshot text    -- the folded job, which loads as quickly however long its history is
    """,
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
KINDS = Table(
    "kinds", "name text, jobs bigint, configured bigint", key="name", sums=("jobs", "configured")
)
EPISODES = Table(
    "episodes",
    """
    job_id text,
    number bigint,
    started_at bigint,
    submissions bigint,
    failures bigint,
    ended_at bigint,
    ending text
    """,
    key="job_id, number",
)
COUNTERS = Table(
    "counters",
    "metric text, kind text, label text, value bigint",
    key="metric, kind, label",
    sums=("value",),
)
HANDLER_RUNS = Table(
    "handler_runs",
    "id text, job_id text, kind text, due_at bigint, snapshot text",
    key="id",
    indexes=("(due_at) WHERE due_at IS NOT NULL", "(job_id)"),
    wide=True,
)

PROJECTIONS: tuple[type[Projection], ...] = (Traffic, queue.Lines)

ALL = (
    *(JOBS, KINDS, EPISODES, COUNTERS, HANDLER_RUNS),
    *(table for projection in PROJECTIONS for table in projection.tables),
)
