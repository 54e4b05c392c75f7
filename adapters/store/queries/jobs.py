"""Reading the projections."""

from collections.abc import Iterator
from typing import Any

from retryledger.adapters.store.backends.base import Session
from retryledger.adapters.store.snapshots import job_of
from retryledger.domain.handler_run import HandlerRun
from retryledger.domain.job import Episode, Job
from retryledger.domain.machine import State
from retryledger.domain.time import from_micros
from retryledger.domain.urls import host_matches
from retryledger.projections.projector import RUN_SNAPSHOT, Row
from retryledger.projections.read_models import DETAILS
from retryledger.projections.submission import Submission

ALL = 2**62
"""More rows than any table has. A LIMIT or OFFSET past 64 bits is an error in both databases."""

_GROUPS = {"url": "url", "job": "job_id", "host": "host", "kind": "kind"}


class Where:
    """Conditions with their parameters. One whose value is None is left out."""

    def __init__(self, *conditions: tuple[str, Any]) -> None:
        given = [(sql, value) for sql, value in conditions if value is not None]
        self.params = [value for _, value in given]
        self._sql = " AND ".join(sql for sql, _ in given)

    def __str__(self) -> str:
        return f"WHERE {self._sql}" if self._sql else ""


def between(since: int | None, until: int | None, *more: tuple[str, Any]) -> Where:
    return Where(("at >= ?", since), ("at < ?", until), *more)


def counters(session: Session, metric: str) -> list[tuple[str, str, int]]:
    """A running total by kind and label. projections/projector.py has the metrics."""
    return session.execute("SELECT kind, label, value FROM rl_counters WHERE metric = ?", metric)


def state_counts(session: Session, where: Where | None = None) -> dict[str, int]:
    counts = dict.fromkeys((state.value for state in State), 0)
    if where and where.params:
        sql = f"SELECT state, count(*) FROM rl_jobs {where} GROUP BY state"
        return counts | dict(session.execute(sql, *where.params))
    for _, state, count in counters(session, "jobs"):
        counts[state] += count
    return counts


def job_filter(
    session: Session, state: str | None, kind: str | None, host: str | None, *more: tuple[str, Any]
) -> Where:
    hosts = None
    if host is not None:
        known = session.execute("SELECT DISTINCT host FROM rl_lanes")
        hosts = [name for (name,) in known if host_matches(host, name)]
    # `|| ''` keeps a planner without statistics from preferring these to a URL's index.
    weak = " || ''" if any(value for _, value in more) else ""
    return Where(
        (f"state{weak} = ?", state), (f"kind{weak} = ?", kind), ("host IN (?*)", hosts), *more
    )


def list_jobs(session: Session, where: Where, limit: int, offset: int = 0) -> list[Job]:
    """By state, and the most recently active first."""
    sql = (
        f"SELECT snapshot FROM rl_jobs {where} ORDER BY state, updated_at DESC, id LIMIT ? OFFSET ?"
    )
    return [job_of(data) for (data,) in session.execute(sql, *where.params, limit, offset)]


def job_ids(session: Session, where: Where) -> list[str]:
    return [id for (id,) in session.execute(f"SELECT id FROM rl_jobs {where}", *where.params)]


def latest_jobs(session: Session, where: Where, limit: int) -> list[Job]:
    sql = f"SELECT snapshot FROM rl_jobs {where} ORDER BY updated_at + 0 DESC, id LIMIT ?"
    return [job_of(data) for (data,) in session.execute(sql, *where.params, limit)]


def kind_names(session: Session) -> list[str]:
    return [name for (name,) in session.execute("SELECT name FROM rl_kinds ORDER BY name")]


def handler_runs(session: Session, job_id: str) -> list[HandlerRun]:
    rows = session.execute("SELECT snapshot FROM rl_handler_runs WHERE job_id = ?", job_id)
    return [RUN_SNAPSHOT.validate_json(snapshot) for (snapshot,) in rows]


def episodes(session: Session, job: Job, limit: int) -> list[Episode]:
    """The latest, oldest first. Only those that have ended are in the table."""
    unended = [job.episode] if job.episode and not job.episode.ending else []
    rows = session.execute(
        "SELECT number, started_at, submissions, failures, ended_at, ending FROM rl_episodes "
        "WHERE job_id = ? ORDER BY number DESC LIMIT ?",
        *(job.id, limit - len(unended)),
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
    ] + unended


def totals(session: Session, where: Where) -> Row:
    """Submissions, distinct URLs, and of those imported and forced; then polls and redirects."""
    if where.params:
        sums = ", ".join(
            f"coalesce(sum({c}), 0)" for c in ("imported", "forced", "polls", "redirects")
        )
        sql = f"SELECT count(*), count(DISTINCT url), {sums} FROM rl_submissions {where}"
        return tuple(map(int, session.execute(sql, *where.params)[0]))
    rows = session.execute("SELECT metric, label, value FROM rl_counters")

    def total(metric: str, label: str | None = None) -> int:
        return sum(n for m, found, n in rows if m == metric and label in (None, found))

    return (
        *(total("submissions"), total("urls")),
        *(total("submissions", "imported"), total("submissions", "forced")),
        *(total("polls"), total("redirects")),
    )


def busiest(session: Session, where: Where, by: str, top: int) -> list[Row]:
    """The group's name, submissions and failures; then its URL and kind, if it has just one."""
    if by == "url" and not where.params:
        return session.execute(
            "SELECT url, submissions, failures, url, NULL FROM rl_url_counts "
            "ORDER BY submissions DESC, url_key LIMIT ?",
            top,
        )
    url, kind = (
        ("min(url)" if by in ("url", "job") else "NULL"),
        "min(kind)" if by == "job" else "NULL",
    )
    return session.execute(
        f"SELECT {_GROUPS[by]}, count(*), sum(failed), {url}, {kind} FROM rl_submissions {where} "
        "GROUP BY 1 ORDER BY 2 DESC, 1 LIMIT ?",
        *(*where.params, top),
    )


def submissions(session: Session, where: Where) -> Iterator[Submission]:
    sql = f"SELECT at, job_id, {', '.join(DETAILS)} FROM rl_submissions {where}"
    return map(Submission._make, session.stream(f"{sql} ORDER BY job_id, at, seq", *where.params))
