"""What the dashboard and the metrics read. Times are microseconds since 1970."""

from typing import NamedTuple

from retryledger.adapters.store.backends.base import Session
from retryledger.adapters.store.queries.jobs import Where
from retryledger.adapters.store.snapshots import jobs_of
from retryledger.domain.job import Job
from retryledger.projections.submission import Submission

# The state comes first so that its index spares every job that is not deferred.
_OPEN_CIRCUIT = "FROM rl_jobs WHERE state = 'deferred' AND hold = 'circuit' AND send_at > ?"
_WROTE = "outcome IN ('ok', 'degraded') AND method NOT IN ('GET', 'HEAD')"


class UrlRow(NamedTuple):
    url_key: str
    url: str
    submissions: int
    failures: int


class Imported(NamedTuple):
    """A job that is known only from imported logs."""

    id: str
    url: str
    kind: str
    submissions: int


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


def containing(text: str) -> tuple[str, str]:
    """The condition that a row's URL holds `text`, in either case. URLs are stored in ASCII."""
    literal = text.lower().replace("!", "!!").replace("%", "!%").replace("_", "!_")
    return "lower(url_key) LIKE ? ESCAPE '!'", f"%{literal}%"


def busiest_urls(session: Session, limit: int, offset: int = 0) -> list[UrlRow]:
    sql = (
        "SELECT url_key, url, submissions, failures FROM rl_url_counts "
        "ORDER BY submissions DESC, url_key LIMIT ? OFFSET ?"
    )
    return list(map(UrlRow._make, session.execute(sql, limit, offset)))


def imported_jobs(session: Session, where: Where, limit: int, offset: int = 0) -> list[Imported]:
    sql = (
        f"SELECT id, min(url_key), min(kind), sum(sightings) FROM rl_observed {where} "
        "GROUP BY id HAVING sum(sightings) > 0 ORDER BY 4 DESC, id LIMIT ? OFFSET ?"
    )
    rows = session.execute(sql, *where.params, limit, offset)
    return [Imported(id, url, kind, int(count)) for id, url, kind, count in rows]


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


def activity(session: Session, where: Where, start: int, step: int) -> list[tuple[int, str, int]]:
    """How many submissions had each outcome in each `step` from `start`."""
    sql = f"SELECT (at - ?) / ?, outcome, count(*) FROM rl_submissions {where} GROUP BY 1, 2"
    return session.execute(sql, start, step, *where.params)


def suspects(session: Session, where: Where, failures: int, writes: int) -> list[str]:
    """The jobs with that many failures or successful writes, the most failures first."""
    wrote = f"sum(CASE WHEN {_WROTE} THEN 1 ELSE 0 END)"
    # `|| ''` keeps the planner on the time index, off a walk through all history in job order.
    sql = (
        f"SELECT job_id || '' FROM rl_submissions {where} GROUP BY 1 "
        f"HAVING sum(failed) >= ? OR {wrote} >= ? ORDER BY sum(failed) DESC, {wrote} DESC, 1"
    )
    return [id for (id,) in session.execute(sql, *where.params, failures, writes)]


def latest_submissions(session: Session, where: Where, limit: int) -> list[Submission]:
    """One job's last `limit` submissions, in time order."""
    columns = ", ".join("job_id" if name == "job" else name for name in Submission._fields)
    sql = f"SELECT {columns} FROM rl_submissions {where} ORDER BY at DESC, seq DESC LIMIT ?"
    return list(map(Submission._make, reversed(session.execute(sql, *where.params, limit))))
