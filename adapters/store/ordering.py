"""The lines that jobs with an ordering key wait in. `projections/queue.py` keeps them."""

from collections.abc import Collection
from typing import NamedTuple

from retryledger.adapters.store.backends.base import Session
from retryledger.projections.queue import first_in, moved_up


class Line(NamedTuple):
    ordering_key: str
    head: str
    """The id of the job that the others wait for."""
    waiting: int


def ahead(session: Session, ids: Collection[str]) -> dict[str, str]:
    """For each of the jobs that is in a line but not first, the id of the job that is."""
    sql = f"SELECT job, {first_in('l.ordering_key')} FROM rl_lines l WHERE job = ANY(?)"
    return {id: first for id, first in session.execute(sql, list(ids)) if first != id}


def ahead_of(session: Session, id: str) -> str | None:
    return ahead(session, [id]).get(id)


def as_asked_for(session: Session, ids: Collection[str]) -> list[str]:
    """The jobs in the order in which callers gave them their places, even if they have finished."""
    sql = (
        "SELECT originator_id, max(rowid) FROM rl_events WHERE originator_id = ANY(?) "
        "AND (originator_version = 1 OR topic LIKE ?) GROUP BY 1"
    )
    places: dict[str, int] = dict(session.execute(sql, list(ids), "placed.v%"))
    return sorted(ids, key=lambda id: places.get(id, 0))


def blocked(session: Session, limit: int) -> list[Line]:
    """The longest of the lines in which any job waits for another."""
    rows = session.execute(
        f"SELECT ordering_key, {first_in('l.ordering_key')}, count(*) - 1 FROM rl_lines l "
        "GROUP BY ordering_key HAVING count(*) > 1 ORDER BY 3 DESC, 1 LIMIT ?",
        limit,
    )
    return [Line(*row) for row in rows]


def remove(session: Session, ids: Collection[str]) -> None:
    """For jobs that are being deleted, in a transaction that has the ledger to itself."""
    sql = "SELECT job, ordering_key FROM rl_lines WHERE job = ANY(?)"
    lines: dict[str, str] = dict(session.execute(sql, list(ids)))
    for sql, params in moved_up(lines, set(lines.values())):
        session.execute(sql, *params)
