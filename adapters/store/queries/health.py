"""What the pages by host and by kind read. Times are microseconds since 1970."""

from retryledger.adapters.store.backends.base import Session
from retryledger.adapters.store.queries.audit import one_of, total
from retryledger.adapters.store.queries.jobs import Where
from retryledger.adapters.store.queries.submissions import DESTINATION
from retryledger.domain.outcomes import FAILURES, SUCCESSES
from retryledger.projections.health import Cell, Subject
from retryledger.projections.tables import Row

COLUMN: dict[Subject, str] = {"host": DESTINATION, "kind": "kind"}


def cells(session: Session, subject: Subject, where: Where) -> list[Cell]:
    columns = f"{COLUMN[subject]}, outcome, status, {total('calls')}, max(at)"
    sql = f"SELECT {columns} FROM rl_submissions {where} GROUP BY 1, 2, 3"
    return list(map(Cell._make, session.execute(sql, *where.params)))


def endings(
    session: Session, subject: Subject, names: list[str], since: int | None, before: Row, limit: int
) -> list[Row]:
    """These hosts' or kinds' submissions that have ended, back in time from the key `before`.

    Each is its name, whether it failed, its calls and then its key, which begins with its time.
    """
    where = Where(
        ("at >= ?", since),
        ("(at, job_id, seq) < (?, ?, ?)", before),
        ("at <= ?", before[0]),  # for PostgreSQL, whose index has only the time
        (f"{COLUMN[subject]} = ANY(?)", names),
        (f"calls > 0 AND {one_of(SUCCESSES | FAILURES)}", ()),
    )
    return session.execute(
        f"SELECT {COLUMN[subject]}, failed, calls, at, job_id, seq FROM rl_submissions {where} "
        "ORDER BY at DESC, job_id DESC, seq DESC LIMIT ?",
        *(*where.params, limit),
    )


def held_jobs(session: Session) -> list[tuple[str, str, str, int]]:
    """How many jobs of each kind and `host:port` each sort of hold keeps waiting."""
    return session.execute(
        "SELECT kind, host, hold, count(*) FROM rl_jobs "
        "WHERE state = 'deferred' AND hold IS NOT NULL GROUP BY 1, 2, 3"
    )
