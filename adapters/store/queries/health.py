"""What the pages by host and by kind read. Times are microseconds since 1970."""

from collections.abc import Iterator
from typing import NamedTuple

from retryledger.adapters.store.backends.base import Session
from retryledger.adapters.store.queries.audit import DESTINATION, one_of
from retryledger.adapters.store.queries.jobs import Where, among
from retryledger.domain.outcomes import FAILURES, SUCCESSES
from retryledger.projections.health import Cell, Subject

COLUMN: dict[Subject, str] = {"host": DESTINATION, "kind": "kind"}


class Failure(NamedTuple):
    """A job's latest failure, and how many it had."""

    job_id: str
    failures: int
    at: int
    url: str
    outcome: str
    status: int | None
    cause: str | None


class Site(NamedTuple):
    """The guarded calls of one line of a program."""

    site: str
    submissions: int
    failures: int
    last: int


def cells(session: Session, where: Where) -> list[Cell]:
    sql = (
        f"SELECT {DESTINATION}, kind, outcome, status, sum(calls), max(at) FROM rl_submissions "
        f"{where} GROUP BY 1, 2, 3, 4"
    )
    rows = session.execute(sql, *where.params)
    return [Cell._make((*key, int(n), at)) for *key, n, at in rows]


def endings(
    session: Session, subject: Subject, names: list[str], since: int | None, until: int | None
) -> Iterator[tuple[str, int, int, int]]:
    """The name, time, failure and calls of these hosts' or kinds' submissions, the latest first."""
    where = Where(
        ("at >= ?", since),
        ("at < ?", until),
        among(COLUMN[subject], names),
        (f"calls > 0 AND {one_of(SUCCESSES | FAILURES)}", ()),
    )
    sql = (
        f"SELECT {COLUMN[subject]}, at, failed, calls FROM rl_submissions {where} ORDER BY at DESC"
    )
    return session.stream(sql, *where.params)


def sites(session: Session, where: Where, limit: int) -> list[Site]:
    """Those with the most failures first. `where` must have a condition."""
    rows = session.execute(
        f"SELECT site, sum(calls), sum(calls * failed), max(at) FROM rl_submissions {where} "
        "AND site IS NOT NULL GROUP BY 1 ORDER BY 3 DESC, 2 DESC, 1 LIMIT ?",
        *(*where.params, limit),
    )
    return [Site(site, int(calls), int(failed), at) for site, calls, failed, at in rows]


def latest_failures(session: Session, where: Where, limit: int) -> list[Failure]:
    """`where` must have a condition."""
    jobs = session.execute(
        f"SELECT job_id || '', sum(calls), max(at) FROM rl_submissions {where} AND failed = 1 "
        "GROUP BY 1 ORDER BY 3 DESC, 1 LIMIT ?",
        *(*where.params, limit),
    )
    sql = (
        "SELECT url, outcome, status, cause FROM rl_submissions "
        "WHERE job_id = ? AND at = ? AND failed = 1 ORDER BY seq DESC LIMIT 1"
    )
    return [Failure(id, int(n), at, *session.execute(sql, id, at)[0]) for id, n, at in jobs]


def endpoints(session: Session) -> list[tuple[str, str]]:
    """Each kind whose requests went to an endpoint of its own, with that endpoint's host."""
    sql = "SELECT kind, label FROM rl_counters WHERE metric = 'endpoints' AND value > 0"
    return session.execute(sql)


def held_jobs(session: Session) -> list[tuple[str, str, str, int]]:
    """How many jobs of each kind and `host:port` each sort of hold keeps waiting."""
    return session.execute(
        "SELECT kind, host, hold, count(*) FROM rl_jobs "
        "WHERE state = 'deferred' AND hold IS NOT NULL GROUP BY 1, 2, 3"
    )
