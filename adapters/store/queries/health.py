"""What the pages by host and by kind read. Times are microseconds since 1970."""

from collections.abc import Sequence
from typing import NamedTuple

from retryledger.adapters.store.backends.base import Session
from retryledger.adapters.store.queries.audit import DESTINATION, among, within
from retryledger.adapters.store.queries.jobs import Where
from retryledger.domain.outcomes import SUCCESSES
from retryledger.projections.audit.questions import Scope
from retryledger.projections.health import Cell, Health, Run, Subject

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


def cells(session: Session, where: Where) -> list[Cell]:
    sql = (
        f"SELECT {DESTINATION}, kind, outcome, status, count(*), max(at) FROM rl_submissions "
        f"{where} GROUP BY 1, 2, 3, 4"
    )
    return list(map(Cell._make, session.execute(sql, *where.params)))


def runs(
    session: Session, subject: Subject, failing: Sequence[Health], until: int
) -> dict[str, Run]:
    """Where a period holds no success, this looks back through all that came before it."""
    if not failing:
        return {}
    successes = [health.last_success for health in failing if health.last_success is not None]
    scope = Scope(since=min(successes) if len(successes) == len(failing) else None, until=until)
    column = COLUMN[subject]
    where = within(session, scope, (f"{column} = ANY(?)", [health.name for health in failing]))
    rows = session.execute(
        f"WITH successes AS (SELECT {column} AS name, max(at) AS success FROM rl_submissions "
        f"  {where} AND {among(SUCCESSES)} GROUP BY 1) "
        f"SELECT {column}, min(at), count(*), min(success) FROM rl_submissions "
        f"LEFT JOIN successes ON name = {column} "
        f"{where} AND failed = 1 AND (success IS NULL OR at > success) GROUP BY 1",
        *where.params * 2,
    )
    return {name: Run(*run) for name, *run in rows}


def latest_failures(session: Session, where: Where, limit: int) -> list[Failure]:
    """`where` must have a condition."""
    jobs = session.execute(
        f"SELECT job_id || '', count(*), max(at) FROM rl_submissions {where} AND failed = 1 "
        "GROUP BY 1 ORDER BY 3 DESC, 1 LIMIT ?",
        *(*where.params, limit),
    )
    sql = (
        "SELECT url, outcome, status, cause FROM rl_submissions "
        "WHERE job_id = ? AND at = ? AND failed = 1 ORDER BY seq DESC LIMIT 1"
    )
    return [Failure(id, n, at, *session.execute(sql, id, at)[0]) for id, n, at in jobs]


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
