"""What a worker asks of the store: what is due, what is in flight, and who holds the lease."""

from collections.abc import Collection, Generator, Iterator, Sequence
from typing import NamedTuple

from pydantic import TypeAdapter

from retryledger.adapters.store.backends.base import Session
from retryledger.adapters.store.tables import GATES, LEASES
from retryledger.domain.commands.enqueue import DEFAULT_KIND
from retryledger.domain.hosts import Gate
from retryledger.domain.time import to_micros

_GATE = TypeAdapter(Gate)


class KindDue(NamedTuple):
    name: str
    configured: bool
    send_at: int | None


class Unfinished(NamedTuple):
    kind: str
    host: str
    hold: str | None
    send_at: int | None


def kinds(session: Session) -> list[KindDue]:
    rows = session.execute(
        "SELECT name, configured, (SELECT min(send_at) FROM rl_lanes WHERE kind = name) "
        "FROM rl_kinds"
    )
    return [KindDue(name, bool(n) and name != DEFAULT_KIND, at) for name, n, at in rows]


def lanes(session: Session, kind: str, page: int) -> Iterator[tuple[str, int]]:
    """The kind's hosts that have anything to send, with the first due time of each."""
    sql = (
        "SELECT host, send_at FROM rl_lanes WHERE kind = ? AND send_at IS NOT NULL ORDER BY send_at"
    )
    return _paged(session, sql, [kind], page)


def due_in_lane(
    session: Session, kind: str, host: str, by: int, page: int
) -> Iterator[tuple[str, int]]:
    sql = (
        "SELECT id, send_at FROM rl_jobs WHERE kind = ? AND host = ? AND send_at <= ? "
        "ORDER BY send_at"
    )
    return _paged(session, sql, [kind, host, by], page)


def _paged(
    session: Session, sql: str, params: Sequence[object], page: int
) -> Iterator[tuple[str, int]]:
    """Read as far as the caller does. Ties have no fixed order, so each read starts over."""
    seen: set[str] = set()
    while True:
        rows = session.execute(f"{sql} LIMIT ?", *params, page)
        yield from ((name, at) for name, at in rows if name not in seen)
        if len(rows) < page:
            return
        seen.update(name for name, _ in rows)
        page *= 4


def to_tend(session: Session, foreign: list[str], now: int, limit: int) -> list[tuple[str, int]]:
    """The jobs that time has made work for, and then the next that it will."""
    sql = (
        "SELECT id, tend_at FROM rl_jobs WHERE tend_at {} ? AND kind NOT IN (?*) "
        "ORDER BY tend_at LIMIT ?"
    )
    return session.execute(
        f"SELECT * FROM ({sql.format('<=')}) a UNION ALL SELECT * FROM ({sql.format('>')}) b",
        *(now, foreign, limit, now, foreign, 1),
    )


def handlers_waiting(session: Session, foreign: list[str], limit: int) -> list[tuple[str, int]]:
    return session.execute(
        "SELECT id, due_at FROM rl_handler_runs WHERE due_at IS NOT NULL AND kind NOT IN (?*) "
        "ORDER BY due_at LIMIT ?",
        *(foreign, limit),
    )


def in_flight(session: Session) -> list[tuple[str, str, int]]:
    """Requests that are out, from all workers: kind, host and how many."""
    return session.execute(
        "SELECT kind, host, count(*) FROM rl_jobs WHERE state = 'submitting' AND send_at IS NULL "
        "GROUP BY kind, host"
    )


def unfinished(session: Session) -> Generator[Unfinished]:
    for row in session.stream(
        "SELECT kind, host, hold, send_at FROM rl_jobs "
        "WHERE state IN ('queued', 'submitting', 'deferred')"
    ):
        yield Unfinished(*row)


def pending_follow_ups(session: Session) -> int:
    """Finished jobs that a follow-up or a recurrence will send again."""
    sql = "SELECT count(*) FROM rl_jobs WHERE tend_at IS NOT NULL AND state || '' <> 'submitting'"
    return int(session.value(sql))


def resting(session: Session, kind: str, after_id: str, limit: int) -> list[str]:
    """Finished jobs of a kind that have nothing pending, in id order."""
    rows = session.execute(
        "SELECT id FROM rl_jobs WHERE id > ? AND kind = ? AND send_at IS NULL AND tend_at IS NULL "
        "ORDER BY id LIMIT ?",
        *(after_id, kind, limit),
    )
    return [id for (id,) in rows]


def load_gates(session: Session) -> dict[str, Gate]:
    rows = session.execute("SELECT name, snapshot FROM rl_gates")
    return {name: _GATE.validate_json(snapshot) for name, snapshot in rows}


def save_gates(session: Session, gates: Collection[Gate]) -> None:
    rows = [
        (g.name, to_micros(g.open_until) if g.opened_at else None, _GATE.dump_json(g).decode())
        for g in gates
    ]
    session.upsert(GATES, rows)


def hold_lease(session: Session, name: str, token: str, now: int, expires_at: int) -> bool:
    """Take the lease if it is free or has expired, or refresh it if it is ours."""
    sql = "SELECT 1 FROM rl_leases WHERE name = ? AND token <> ? AND expires_at > ?"
    if session.value(sql, name, token, now):
        return False
    session.upsert(LEASES, [(name, token, expires_at)])
    return True


def release_lease(session: Session, name: str, token: str) -> None:
    session.execute("DELETE FROM rl_leases WHERE name = ? AND token = ?", name, token)
