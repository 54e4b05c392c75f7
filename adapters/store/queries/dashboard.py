"""What the dashboard and the metrics read. Times are microseconds since 1970."""

import re
from collections.abc import Iterable
from typing import NamedTuple

from retryledger.adapters.store.backends.base import Session
from retryledger.adapters.store.queries.jobs import NO_ROW, Condition, Where
from retryledger.adapters.store.snapshots import jobs_of
from retryledger.domain.job import Job
from retryledger.projections.loops.thresholds import Thresholds, suspects_sql
from retryledger.projections.read_models import DETAILS
from retryledger.projections.submission import Submission

# The state comes first so that its index spares every job that is not deferred.
_OPEN_CIRCUIT = "FROM rl_jobs WHERE state = 'deferred' AND hold = 'circuit' AND send_at > ?"


class UrlRow(NamedTuple):
    url_key: str
    url: str
    submissions: int
    failures: int


class Observed(NamedTuple):
    """Submissions that belong to no job: those of a log, or a day's healthy calls of a guard."""

    id: str
    url: str
    kind: str
    submissions: int
    imported: bool


class Log(NamedTuple):
    source: str | None
    first: int
    last: int
    submissions: int
    failures: int


class Attempt(NamedTuple):
    at: int
    method: str | None
    outcome: str
    status: int | None
    duration: float | None
    retry_after: float | None
    forced: int
    polls: int
    redirects: int
    client: str | None
    source: str | None
    line: int | None
    cause: str | None
    endpoint: str | None


def containing(texts: Iterable[str]) -> tuple[str, tuple[str, ...]]:
    """The condition that a row's URL holds any of the texts, in either case."""
    literals = (re.sub("[!%_]", r"!\g<0>", text.lower()) for text in texts)
    patterns = tuple(f"%{literal}%" for literal in literals)
    return " OR ".join(["lower(url_key) LIKE ? ESCAPE '!'"] * len(patterns)), patterns


def busiest_urls(session: Session, limit: int, offset: int = 0) -> list[UrlRow]:
    sql = (
        "SELECT url_key, url, submissions, failures FROM rl_url_counts "
        "ORDER BY submissions DESC, url_key LIMIT ? OFFSET ?"
    )
    return list(map(UrlRow._make, session.execute(sql, limit, offset)))


def observed(
    session: Session, where: Where, limit: int, offset: int = 0, first: Condition = NO_ROW
) -> list[Observed]:
    """Those that meet the condition `first`, and then the most submitted."""
    rows = session.execute(
        "SELECT id, url, kind, n, (SELECT imported FROM rl_submissions WHERE job_id = id LIMIT 1) "
        "FROM (SELECT id, min(url_key) AS url, min(kind) AS kind, sum(sightings) AS n, "
        f"  min(CASE WHEN {first[0]} THEN 0 ELSE 1 END) AS place FROM rl_observed {where} "
        "   GROUP BY id HAVING sum(sightings) > 0 ORDER BY place, n DESC, id LIMIT ? OFFSET ?"
        ") o ORDER BY place, n DESC, id",
        *(*Where(first).params, *where.params, limit, offset),
    )
    return [Observed(id, url, kind, int(n), bool(logged)) for id, url, kind, n, logged in rows]


def count_observed(session: Session, where: Where) -> int:
    streams = f"SELECT id FROM rl_observed {where} GROUP BY id HAVING sum(sightings) > 0"
    return int(session.value(f"SELECT count(*) FROM ({streams}) o", *where.params))


def count_imported(session: Session, where: Where) -> int:
    sql = f"SELECT sum(imported) FROM rl_submissions {where}"
    return int(session.value(sql, *where.params) or 0)


def logs(session: Session) -> list[Log]:
    """The imported logs, the latest first."""
    rows = session.execute(
        "SELECT source, min(at), max(at), count(*), sum(failed) FROM rl_submissions "
        "WHERE imported = 1 GROUP BY source ORDER BY 3 DESC, 1"
    )
    return [Log(source, first, last, n, int(failed)) for source, first, last, n, failed in rows]


def refusals(session: Session, where: Where) -> list[tuple[str, bool, int, int]]:
    """For each reason, whether it was enforced, how many calls it met, and when it last did."""
    rows = session.execute(
        f"SELECT reason, enforced, sum(calls), max(at) FROM rl_refusals {where} "
        "GROUP BY 1, 2 ORDER BY 3 DESC, 1",
        *where.params,
    )
    return [(reason, bool(enforced), int(calls), at) for reason, enforced, calls, at in rows]


def attempts(session: Session, job_id: str, limit: int, offset: int) -> list[Attempt]:
    """The latest first."""
    sql = (
        f"SELECT {', '.join(Attempt._fields)} FROM rl_submissions WHERE job_id = ? "
        "ORDER BY at DESC, seq DESC LIMIT ? OFFSET ?"
    )
    return list(map(Attempt._make, session.execute(sql, job_id, limit, offset)))


def count_job_circuits(session: Session, now: int) -> int:
    return int(session.value(f"SELECT count(*) {_OPEN_CIRCUIT}", now))


def job_circuits(session: Session, now: int, limit: int, offset: int = 0) -> list[Job]:
    sql = f"SELECT id, snapshot {_OPEN_CIRCUIT} ORDER BY updated_at DESC, id LIMIT ? OFFSET ?"
    return jobs_of(session, session.execute(sql, now, limit, offset))


def count_host_circuits(session: Session, now: int) -> int:
    return int(session.value("SELECT count(*) FROM rl_gates WHERE open_until > ?", now))


def latest_submission(session: Session, where: Where) -> int | None:
    sql = f"SELECT at FROM rl_submissions {where} ORDER BY at DESC LIMIT 1"
    latest: int | None = session.value(sql, *where.params)
    return latest


def first_submission(session: Session, where: Where) -> int | None:
    sql = f"SELECT at FROM rl_submissions {where} ORDER BY at LIMIT 1"
    first: int | None = session.value(sql, *where.params)
    return first


def activity(session: Session, where: Where, start: int, step: int) -> list[tuple[int, str, int]]:
    """How many submissions had each outcome in each `step` from `start`."""
    sql = f"SELECT (at - ?) / ?, outcome, count(*) FROM rl_submissions {where} GROUP BY 1, 2"
    return session.execute(sql, start, step, *where.params)


def has_more_than(session: Session, where: Where, rows: int) -> bool:
    sql = f"SELECT 1 FROM rl_submissions {where} LIMIT 1 OFFSET ?"
    return bool(session.value(sql, *where.params, rows))


def suspects(session: Session, where: Where, thresholds: Thresholds) -> list[tuple[str, int]]:
    """The jobs that may be in a loop or a storm, each with its size, the most failures first."""
    # `|| ''` keeps the planner on the time index, off a walk through all history in job order.
    sql = (
        f"SELECT job_id || '', count(*) FROM rl_submissions {where} GROUP BY 1 "
        f"HAVING {suspects_sql(thresholds, storms=True)} ORDER BY sum(failed) DESC, 2 DESC, 1"
    )
    return session.execute(sql, *where.params)


def latest_submissions(session: Session, where: Where, limit: int) -> list[Submission]:
    """One job's last `limit` submissions, in time order."""
    columns = f"at, job_id, {', '.join(DETAILS)}"
    sql = f"SELECT {columns} FROM rl_submissions {where} ORDER BY at DESC, seq DESC LIMIT ?"
    return list(map(Submission._make, reversed(session.execute(sql, *where.params, limit))))
