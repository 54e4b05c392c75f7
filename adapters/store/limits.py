"""The table of limits: where each host, URL and endpoint stands, and who has the runner lease."""

from collections.abc import Collection, Iterable
from contextlib import suppress
from datetime import datetime
from functools import cache
from typing import NamedTuple

from pydantic import TypeAdapter, ValidationError

from retryledger.adapters.logger import log
from retryledger.adapters.store.backends.base import Session
from retryledger.adapters.store.tables import LIMITS
from retryledger.domain.limits import NO_LIMITS, Limit, Scope, endpoint_of, of_host
from retryledger.domain.standing import Standing
from retryledger.domain.time import from_micros, to_micros
from retryledger.projections.tables import url_key

LEASE = "lease"


class Shut(NamedTuple):
    """An open circuit, or a server's request to stay away."""

    scope: Scope
    kind: str | None
    name: str
    until: datetime
    failures: int
    circuit: bool


@cache
def _stored_form() -> TypeAdapter[Standing]:
    return TypeAdapter(Standing)


def load(session: Session, ids: Collection[str]) -> dict[str, Standing]:
    """Those of the limits that have a row. One that is damaged starts afresh."""
    found = {}
    sql = "SELECT id, name, snapshot FROM rl_limits WHERE id = ANY(?)"
    for id, name, snapshot in session.execute(sql, list(ids)) if ids else ():
        try:
            found[id] = _stored_form().validate_json(snapshot)
        except ValidationError:
            reason = "its stored state is damaged, so its limits start afresh"
            log("warning", "host", "limits", decision="reset", reason=reason, host=name)
    return found


def save(session: Session, changed: Iterable[tuple[Limit, Standing]]) -> None:
    rows = []
    for limit, standing in changed:
        shut_until = to_micros(max(standing.held_until, standing.open_until)) or None
        name = None if limit.scope == "url" else url_key(limit.name)
        idle_at = to_micros(standing.idle_at(limit.rules))
        snapshot = _stored_form().dump_json(standing, exclude_defaults=True).decode()
        rows.append((limit.id, limit.scope, limit.kind, name, shut_until, idle_at, snapshot))
    session.upsert(LIMITS, rows)


def shut(session: Session, now: datetime) -> list[Shut]:
    """It needs no configuration, so it is right in a process that lacks the workers'."""
    sql = (
        "SELECT id, scope, kind, name, shut_until FROM rl_limits "
        "WHERE shut_until > ? AND name IS NOT NULL ORDER BY name"
    )
    rows = session.execute(sql, to_micros(now))
    standings = load(session, [row[0] for row in rows])
    return [
        Shut(scope, kind, name, from_micros(until), it.failures, it.open_until > now)
        for id, scope, kind, name, until in rows
        if (it := standings.get(id))
    ]


def endpoints(session: Session, kind: str, endpoint: str) -> list[str]:
    """The ids of an endpoint's circuits, of which each method has its own."""
    sql = "SELECT id FROM rl_limits WHERE shut_until IS NOT NULL AND kind = ? AND name = ?"
    return [id for (id,) in session.execute(sql, kind, url_key(endpoint))]


def forget_idle(session: Session, now: datetime) -> tuple[str, int]:
    """The statement for it. A wildcard makes a row for every host, and most are soon of no use."""
    idle = f"SELECT id FROM rl_limits WHERE idle_at <= ?{session.SKIP_LOCKED}"
    return f"DELETE FROM rl_limits WHERE id IN ({idle})", to_micros(now)


def forget(
    session: Session, now: datetime, hosts: Collection[str] = (), urls: Collection[str] = ()
) -> None:
    """After a purge. A limit that still runs on these hosts or URLs goes on without its name."""
    session.execute(*forget_idle(session, now))
    names = [name for host in hosts for name in (host, host.rpartition(":")[0])]
    names += [url_key(endpoint_of(url)) for url in urls]
    session.execute("UPDATE rl_limits SET name = NULL WHERE name = ANY(?)", names)


def submissions_to(
    session: Session, urls: Collection[str], since: int, until: int
) -> list[tuple[str, str, int]]:
    """The kind, URL and time of each submission by the jobs that have these URLs, oldest first."""
    return session.execute(
        "SELECT s.kind, s.url, s.at FROM rl_jobs j CROSS JOIN rl_submissions s "
        "WHERE j.url_key = ANY(?) AND s.job_id = j.id AND s.at + 0 > ? AND s.at + 0 <= ? "
        "ORDER BY s.at + 0",
        *([url_key(url) for url in urls], since, until),
    )


def lease_is_taken(session: Session, token: str, now: int, expires_at: int) -> bool:
    """By another. One that would outlast two fresh ones was dated by a clock that was wrong."""
    sql = "SELECT 1 FROM rl_limits WHERE id = ? AND snapshot <> ? AND idle_at BETWEEN ? AND ?"
    return bool(session.value(sql, LEASE, token, now + 1, 2 * expires_at - now))


def hold_lease(session: Session, token: str, expires_at: int) -> None:
    session.upsert(LIMITS, [(LEASE, LEASE, None, None, None, expires_at, token)])


def release_lease(session: Session, token: str) -> None:
    session.execute("DELETE FROM rl_limits WHERE id = ? AND snapshot = ?", LEASE, token)


def carry_over(session: Session) -> None:
    """Move in what formats 1 and 2 kept in several tables, so that an upgrade lifts no limit."""
    old = session.tables()
    if "rl_gates" in old:
        for name, snapshot in session.execute("SELECT name, snapshot FROM rl_gates"):
            with suppress(ValidationError):
                save(session, [(of_host(name, NO_LIMITS), _stored_form().validate_json(snapshot))])
    if "rl_url_budgets" in old:
        session.execute(
            "INSERT INTO rl_limits (id, scope, idle_at, snapshot) "
            "SELECT name, 'url', idle_at, snapshot FROM rl_url_budgets"
        )
