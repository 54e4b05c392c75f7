"""Reading jobs, with their counters, episodes, handler runs and submissions."""

from collections.abc import Iterable, Sequence
from typing import Any

from retryledger.adapters.store.backends.base import Session
from retryledger.adapters.store.snapshots import jobs_of, runs_of
from retryledger.domain.handler_run import HandlerRun
from retryledger.domain.job import Episode, Job, State
from retryledger.domain.time import from_micros
from retryledger.projections.tables import url_key

ALL = 2**62
"""More rows than any table has. A LIMIT or OFFSET past 64 bits is an error in both databases."""
# These are expressions, so that the planner takes the filter's index rather than the order's.
LATEST_FIRST = "ORDER BY updated_at + 0 DESC, id"
BY_URL = "ORDER BY url_key || ''"

Condition = tuple[str, Any]
"""SQL and its parameter, or a tuple of them if it has several."""
NO_ROW: Condition = ("1 = 0", ())


class Where:
    """Conditions with their parameters. One whose value is None is left out."""

    def __init__(self, *conditions: Condition) -> None:
        given = [(sql, value) for sql, value in conditions if value is not None]
        self.params = [p for _, v in given for p in (v if isinstance(v, tuple) else [v])]
        self._sql = " AND ".join(sql for sql, _ in given)

    @property
    def condition(self) -> Condition:
        """All of them as one, to go among further conditions."""
        return self._sql, tuple(self.params) if self._sql else None

    def __str__(self) -> str:
        return f"WHERE {self._sql}" if self._sql else ""


def among(column: str, values: Sequence[str] | None) -> Condition:
    """The column has one of the values. One value is compared plainly, which plans better."""
    if values is not None and len(values) == 1:
        return f"{column} = ?", values[0]
    return f"{column} = ANY(?)", None if values is None else list(values)


def either(*conditions: tuple[str, list[str]]) -> Condition:
    """Any of the conditions, each on a list. With only empty lists, no row meets it."""
    given = [(sql, values) for sql, values in conditions if values]
    if not given:
        return NO_ROW
    return f"({' OR '.join(sql for sql, _ in given)})", tuple(values for _, values in given)


def named(ids: list[str], urls: Iterable[str]) -> Condition:
    """The row has one of these ids or one of these URLs."""
    return either(("id = ANY(?)", ids), ("url_key = ANY(?)", list(map(url_key, urls))))


def counters(session: Session, metric: str) -> list[tuple[str, str, int]]:
    """A running total by kind and label. projections/projector.py has the metrics."""
    return session.execute("SELECT kind, label, value FROM rl_counters WHERE metric = ?", metric)


def state_counts(session: Session, where: Where | None = None) -> dict[str, int]:
    counts = dict.fromkeys((state.value for state in State), 0)
    if where and str(where):
        sql = f"SELECT state, count(*) FROM rl_jobs {where} GROUP BY state"
        return counts | dict(session.execute(sql, *where.params))
    for _, state, count in counters(session, "jobs"):
        counts[state] += count
    return counts


def on_hosts(names: Iterable[str]) -> Condition:
    """The job's URL is on one of these hosts. A name with no port stands for every port."""
    # The column holds `host:port`, so with a colon more, a match is the start of it.
    starts = [f"{name}:" for name in names]
    sql = " OR ".join(f"substr(host || ':', 1, {len(start)}) = ?" for start in starts)
    return (f"({sql})", tuple(starts)) if starts else NO_ROW


def list_jobs(
    session: Session, where: Where, limit: int, offset: int = 0, first: Condition | None = None
) -> list[Job]:
    """Those that meet the condition `first`; then by state, and the most recently active first."""
    lead = f"CASE WHEN {first[0]} THEN 0 ELSE 1 END, " if first else ""
    rows = session.execute(
        f"SELECT id, snapshot FROM rl_jobs {where} "
        f"ORDER BY {lead}state, updated_at DESC, id LIMIT ? OFFSET ?",
        *(*where.params, *(Where(first).params if first else ()), limit, offset),
    )
    return jobs_of(session, rows)


def job_ids(session: Session, where: Where, order: str = "", limit: int = ALL) -> list[str]:
    sql = f"SELECT id FROM rl_jobs {where} {order} LIMIT ?"
    return [id for (id,) in session.execute(sql, *where.params, limit)]


def ids_starting(session: Session, start: str, limit: int) -> list[str]:
    """Those of jobs, and of the recorded requests that lists show beside them."""
    rows = session.execute(
        "SELECT DISTINCT originator_id FROM rl_events WHERE originator_id BETWEEN ? AND ? LIMIT ?",
        *(start.ljust(32, "0"), start.ljust(32, "f"), limit),
    )
    return [id for (id,) in rows]


def kind_names(session: Session) -> list[str]:
    return [name for (name,) in session.execute("SELECT name FROM rl_kinds ORDER BY name")]


def handler_runs(session: Session, job_id: str) -> list[HandlerRun]:
    rows = session.execute("SELECT id, snapshot FROM rl_handler_runs WHERE job_id = ?", job_id)
    return runs_of(session, rows)


def jobs_of_runs(session: Session, run_ids: list[str]) -> dict[str, str]:
    return dict(
        session.execute("SELECT id, job_id FROM rl_handler_runs WHERE id = ANY(?)", run_ids)
    )


def episodes(session: Session, job: Job, limit: int) -> list[Episode]:
    """The latest, oldest first. The newest of all is in the job itself."""
    newest = [job.episode] if job.episode else []
    rows = session.execute(
        "SELECT number, started_at, submissions, failures, ended_at, ending FROM rl_episodes "
        "WHERE job_id = ? AND number < ? ORDER BY number DESC LIMIT ?",
        *(job.id, job.episode.number if job.episode else ALL, limit - len(newest)),
    )
    return [
        Episode(
            number=number,
            started_at=from_micros(started_at),
            submissions=submissions,
            failures=failures,
            ended_at=from_micros(ended_at),
            ending=ending,
        )
        for number, started_at, submissions, failures, ended_at, ending in reversed(rows)
    ] + newest
