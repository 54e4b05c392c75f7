"""What the dashboard and the metrics read. Times are microseconds since 1970."""

import json
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from retryledger.adapters.store.backends.base import Session
from retryledger.adapters.store.event_store import as_bytes
from retryledger.adapters.store.queries.jobs import NO_ROW, Condition, Where
from retryledger.adapters.store.snapshots import jobs_of
from retryledger.domain.job import Job
from retryledger.projections.tables import url_key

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
    resends: int
    calls: int
    site: str | None
    user: str | None


class Refusal(NamedTuple):
    """The calls from one line that guards slowed or stopped for one reason."""

    reason: str
    enforced: bool
    site: str | None
    url: str
    """One of their URLs."""
    calls: int
    succeeded: int
    last: int


def containing(texts: Iterable[str]) -> tuple[str, tuple[str, ...]]:
    """The condition that a row's URL holds any of the texts, in either case."""
    return _like([f"%{_literal(text)}%" for text in texts])


def url_on(host: str | None) -> Condition:
    """The condition that a row's URL is on the host. No port in its name means any."""
    if host is None:
        return "", None
    name = _literal(re.sub(r":(80|443)$", "", host))
    starts = ("http://", "https://", "http%://%@")
    sql, patterns = _like([f"{start}{name}{end}%" for start in starts for end in "/:"])
    return f"({sql})", patterns


def _like(patterns: list[str]) -> tuple[str, tuple[str, ...]]:
    return " OR ".join(["lower(url_key) LIKE ? ESCAPE '!'"] * len(patterns)), tuple(patterns)


def _literal(text: str) -> str:
    return re.sub("[!%_]", r"!\g<0>", text.lower())


def knows_url(session: Session, url: str) -> bool:
    sql = "SELECT 1 FROM {} WHERE url_key = ? LIMIT 1"
    return any(session.value(sql.format(t), url_key(url)) for t in ("rl_jobs", "rl_observed"))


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


def logs(session: Session) -> list[Log]:
    """The imported logs, the latest first."""
    rows = session.execute(
        "SELECT source, min(at), max(at), sum(calls), sum(calls * failed) FROM rl_submissions "
        "WHERE imported = 1 GROUP BY source ORDER BY 3 DESC, 1"
    )
    return [Log(name, first, last, int(n), int(failed)) for name, first, last, n, failed in rows]


def refusals(session: Session, where: Where) -> list[Refusal]:
    rows = session.execute(
        "SELECT reason, enforced, site, min(url), sum(calls), sum(succeeded), max(at) "
        f"FROM rl_refusals {where} GROUP BY 1, 2, 3 ORDER BY 5 DESC, 1, 4 LIMIT 20",
        *where.params,
    )
    return [
        Refusal(reason, bool(enforced), site, url, int(calls), int(succeeded), at)
        for reason, enforced, site, url, calls, succeeded, at in rows
    ]


def commands(
    session: Session, types: Iterable[str], after: int, upto: int
) -> Iterator[tuple[str, int, str]]:
    """The job, position and operator of each event of these types that has an operator."""
    topics = [f"{name}.v%" for name in types]
    rows = session.stream(
        f"SELECT originator_id, {session.POSITION}, state FROM rl_events "
        f"WHERE {session.POSITION} > ? AND {session.POSITION} <= ? "
        f"AND ({' OR '.join(['topic LIKE ?'] * len(topics))}) ORDER BY 2",
        *(after, upto, *topics),
    )
    return ((id, at, by) for id, at, data in rows if (by := json.loads(as_bytes(data)).get("by")))


def count_attempts(session: Session, job_id: str) -> int:
    return int(session.value("SELECT count(*) FROM rl_submissions WHERE job_id = ?", job_id))


def attempts(session: Session, job_id: str, limit: int, offset: int) -> list[Attempt]:
    """The latest first."""
    columns = ", ".join(f'"{name}"' for name in Attempt._fields)
    sql = (
        f"SELECT {columns} FROM rl_submissions WHERE job_id = ? "
        "ORDER BY at DESC, seq DESC LIMIT ? OFFSET ?"
    )
    return list(map(Attempt._make, session.execute(sql, job_id, limit, offset)))


def count_job_circuits(session: Session, now: int) -> int:
    return int(session.value(f"SELECT count(*) {_OPEN_CIRCUIT}", now))


def job_circuits(session: Session, now: int, limit: int, offset: int = 0) -> list[Job]:
    sql = f"SELECT id, snapshot {_OPEN_CIRCUIT} ORDER BY updated_at DESC, id LIMIT ? OFFSET ?"
    return jobs_of(session, session.execute(sql, now, limit, offset))


def activity(session: Session, where: Where, start: int, step: int) -> list[tuple[int, str, int]]:
    """How many submissions had each outcome in each `step` from `start`."""
    sql = f"SELECT (at - ?) / ?, outcome, sum(calls) FROM rl_submissions {where} GROUP BY 1, 2"
    rows = session.execute(sql, start, step, *where.params)
    return [(index, outcome, int(calls)) for index, outcome, calls in rows if calls]


def repeating(
    session: Session, where: Where, column: str, failures: int, submissions: int
) -> list[tuple[str, int]]:
    """The values with so many failures, or over so many submissions, the most failures first.

    Each comes with its number of rows.
    """
    # `|| ''` keeps the planner on the time index, off a walk through all history in job order.
    sql = (
        f"SELECT {column} || '', count(*) FROM rl_submissions {where} GROUP BY 1 "
        "HAVING sum(failed) >= ? OR sum(calls) > ? ORDER BY sum(failed) DESC, 2 DESC, 1"
    )
    return session.execute(sql, *where.params, failures, submissions)
