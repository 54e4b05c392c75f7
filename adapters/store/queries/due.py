"""What a worker asks of the store: what is due, and what is in flight.

`rl_lanes` has the first due time of each kind and host. A job's `tend_at` is when its claim
expires, or when its follow-up or recurrence falls due. Other writers wait out every round trip
that a worker makes under the write lock, so these queries ask for many things at once.
"""

from collections.abc import Generator, Iterator, Mapping, Sequence
from datetime import datetime
from typing import NamedTuple

from retryledger.adapters.store.backends.base import Session
from retryledger.domain.commands.enqueue import DEFAULT_KIND
from retryledger.domain.job import Job
from retryledger.domain.time import to_micros

Due = tuple[str, int]
"""A name, and when it is due."""

_MOST_IN_A_UNION = 64
# SQLite lets a damaged time be text, which it sorts after every number.
_IS_TIME = f"< {2**62}"
_KINDS = (
    f"name, (SELECT min(send_at) FROM rl_lanes WHERE kind = name AND send_at {_IS_TIME}), "
    "configured FROM rl_kinds"
)
_TO_ADVANCE = (
    "SELECT 1, id, tend_at, 0 FROM (SELECT id, tend_at FROM rl_jobs "
    "WHERE tend_at {} AND kind <> ALL(?) ORDER BY tend_at LIMIT ?) j"
)
_OVERVIEW = " UNION ALL ".join(
    (
        f"SELECT 0, {_KINDS}",
        _TO_ADVANCE.format("<= ?"),
        _TO_ADVANCE.format(f"> ? AND tend_at {_IS_TIME}"),
        "SELECT 2, id, due_at, 0 FROM (SELECT id, due_at FROM rl_handler_runs "
        f"WHERE due_at {_IS_TIME} AND kind <> ALL(?) ORDER BY due_at LIMIT ?) r",
        "SELECT 3, name, 0, 0 FROM (SELECT name FROM rl_gates LIMIT 1) g",
        "SELECT 4, id, 0, 0 FROM (SELECT id FROM rl_inbox ORDER BY at, id LIMIT 1) i",
    )
)


class KindDue(NamedTuple):
    name: str
    configured: bool
    send_at: int | None


class Overview(NamedTuple):
    kinds: list[KindDue]
    to_advance: list[Due]
    """The jobs whose `tend_at` has come, and the one whose `tend_at` is next."""
    runs: list[Due]
    """The first handler runs, due or not."""
    host_states: bool
    """Whether any host has a stored state."""
    inbox: bool
    """Whether the inbox has any rows."""


class Unfinished(NamedTuple):
    id: str
    kind: str
    host: str
    hold: str | None
    send_at: int | None
    scheduled: bool


def kinds(session: Session) -> list[KindDue]:
    return [_kind(*row) for row in session.execute(f"SELECT {_KINDS}")]


def _kind(name: str, send_at: int | None, configured: int) -> KindDue:
    return KindDue(name, bool(configured) and name != DEFAULT_KIND, send_at)


def overview(session: Session, skipped: list[str], now: int, jobs: int, runs: int) -> Overview:
    """At most `jobs` jobs and `runs` handler runs, of all kinds but those in `skipped`."""
    rows = session.execute(_OVERVIEW, now, skipped, jobs, now, skipped, 1, skipped, runs)
    return Overview(
        [_kind(*row[1:]) for row in rows if row[0] == 0],
        [(id, at) for part, id, at, _ in rows if part == 1],
        [(id, at) for part, id, at, _ in rows if part == 2],
        any(row[0] == 3 for row in rows),
        any(row[0] == 4 for row in rows),
    )


def hosts_by_kind(session: Session, kinds: Sequence[str], page: int) -> list[Iterator[Due]]:
    """For each kind, its hosts that have anything to send, with the first due time of each."""
    sql = (
        f"SELECT host, send_at FROM rl_lanes WHERE kind = ? AND send_at {_IS_TIME} ORDER BY send_at"
    )
    return _readers(session, sql, [(kind,) for kind in kinds], page, len(kinds))


def jobs_by_host(
    session: Session, queues: Sequence[tuple[str, str]], by: int, page: int, *, read_ahead: int
) -> list[Iterator[Due]]:
    """For each kind and host, its due jobs, oldest first."""
    sql = (
        "SELECT id, send_at FROM rl_jobs WHERE kind = ? AND host = ? AND send_at <= ? "
        "ORDER BY send_at"
    )
    return _readers(session, sql, [(*queue, by) for queue in queues], page, read_ahead)


def _readers(
    session: Session, sql: str, each: Sequence[Sequence[object]], page: int, read_ahead: int
) -> list[Iterator[Due]]:
    """One query with many sets of parameters. The first `read_ahead` get their first page now."""
    first: list[list[Due]] = [[] for _ in each[:read_ahead]]
    for start in range(0, len(first), _MOST_IN_A_UNION):
        chunk = each[start : min(len(first), start + _MOST_IN_A_UNION)]
        if len(chunk) == 1:
            first[start] = session.execute(f"{sql} LIMIT ?", *chunk[0], page)
            continue
        parts = (f"SELECT {n}, * FROM ({sql} LIMIT ?) q" for n in range(len(chunk)))
        params = (value for given in chunk for value in (*given, page))
        for n, name, at in session.execute(f"{' UNION ALL '.join(parts)} ORDER BY 3", *params):
            first[start + n].append((name, at))
    return [
        _paged(session, sql, params, page, first[n] if n < len(first) else None)
        for n, params in enumerate(each)
    ]


def _paged(
    session: Session, sql: str, params: Sequence[object], page: int, rows: list[Due] | None
) -> Iterator[Due]:
    """Read as far as the caller does. Ties have no fixed order, so each read starts over."""
    seen: set[str] = set()
    while True:
        if rows is None:
            rows = session.execute(f"{sql} LIMIT ?", *params, page)
        yield from [row for row in rows if row[0] not in seen] if seen else rows
        if len(rows) < page:
            return
        seen.update(name for name, _ in rows)
        page, rows = page * 4, None


def unchanged(session: Session, claimed: Mapping[str, Job]) -> dict[str, Job]:
    """Those of the jobs that still exist and have had no event since their claim.

    An event in the same microsecond would be missed here, and show as a version conflict. A job
    that was purged and made again then would not, so its salt tells it apart.
    """
    sql = "SELECT id, updated_at, snapshot FROM rl_jobs WHERE id = ANY(?)"
    rows = session.execute(sql, list(claimed)) if claimed else []
    return {
        id: job
        for id, at, snapshot in rows
        if at == to_micros((job := claimed[id]).updated_at) and (job.salt or "") in str(snapshot)
    }


def in_flight(session: Session, claimed_by: int) -> list[tuple[str, str, int]]:
    """Requests that are out, from all workers: kind, host and how many."""
    return session.execute(
        "SELECT kind, host, count(*) FROM rl_jobs WHERE state = 'submitting' AND send_at IS NULL "
        "AND tend_at + 0 IS NOT NULL AND updated_at <= ? GROUP BY kind, host",
        claimed_by,
    )


def unfinished(session: Session) -> Generator[Unfinished]:
    for row in session.stream(
        "SELECT id, kind, host, hold, send_at + 0, coalesce(send_at, tend_at) IS NOT NULL "
        "FROM rl_jobs WHERE state IN ('queued', 'submitting', 'deferred') AND guarded = 0"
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


def reschedule(
    session: Session, job_id: str, send_at: datetime | None, tend_at: datetime | None
) -> None:
    """Correct a damaged row's due times, with no event. A rebuild sets them afresh."""
    times = (at and to_micros(at) for at in (send_at, tend_at))
    session.execute("UPDATE rl_jobs SET send_at = ?, tend_at = ? WHERE id = ?", *times, job_id)
    session.execute(
        "UPDATE rl_lanes AS l SET send_at = (SELECT min(send_at) FROM rl_jobs j "
        "WHERE j.kind = l.kind AND j.host = l.host AND j.send_at IS NOT NULL) "
        "WHERE (kind, host) IN (SELECT kind, host FROM rl_jobs WHERE id = ?)",
        job_id,
    )


def reschedule_run(session: Session, run_id: str, due_at: datetime | None) -> None:
    sql = "UPDATE rl_handler_runs SET due_at = ? WHERE id = ?"
    session.execute(sql, due_at and to_micros(due_at), run_id)
