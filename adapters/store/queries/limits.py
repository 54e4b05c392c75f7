"""Where each host, each URL and the runner lease stand. None of this is history."""

from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import replace

from pydantic import TypeAdapter, ValidationError

from retryledger.adapters.logger import log
from retryledger.adapters.store.backends.base import Session
from retryledger.adapters.store.tables import GATES, LEASES, URL_BUDGETS
from retryledger.domain.hosts import HostState
from retryledger.domain.time import to_micros
from retryledger.domain.url_budget import UrlBudget
from retryledger.projections.read_models import url_key

_HOST = TypeAdapter(HostState)
_BUDGET = TypeAdapter(UrlBudget)


def hold_lease(session: Session, name: str, token: str, now: int, expires_at: int) -> bool:
    """Take the lease if it is free or has expired, or refresh it if it is ours."""
    # One that would outlast two fresh ones was taken by a clock that has since been put back.
    sql = "SELECT 1 FROM rl_leases WHERE name = ? AND token <> ? AND expires_at BETWEEN ? AND ?"
    if session.value(sql, name, token, now + 1, 2 * expires_at - now):
        return False
    session.upsert(LEASES, [(name, token, expires_at)])
    return True


def release_lease(session: Session, name: str, token: str) -> None:
    session.execute("DELETE FROM rl_leases WHERE name = ? AND token = ?", name, token)


def host_states(session: Session, names: Collection[str] | None = None) -> dict[str, HostState]:
    """Those of the named hosts that have a state, or else all that have."""
    sql = "SELECT name, snapshot FROM rl_gates"
    if names is None:
        rows = session.execute(sql)
    else:
        rows = session.execute(f"{sql} WHERE name = ANY(?)", list(names))
    states = {}
    for name, snapshot in rows:
        try:
            states[name] = replace(_HOST.validate_json(snapshot), name=name)
        except ValidationError:
            reason = "its stored state is damaged, so its limits start afresh"
            log("warning", "host", "limits", decision="reset", reason=reason, host=name)
            states[name] = HostState(name)
    return states


def save_host_states(session: Session, states: Collection[HostState]) -> None:
    rows = [
        (
            state.name,
            to_micros(state.open_until) if state.opened_at else None,
            _HOST.dump_json(state, exclude_defaults=True).decode(),
        )
        for state in states
    ]
    session.upsert(GATES, rows)


def forget_hosts(session: Session, names: list[str]) -> None:
    if names:
        session.execute("DELETE FROM rl_gates WHERE name = ANY(?)", names)


def url_budgets(session: Session, names: list[str]) -> dict[str, UrlBudget]:
    """A damaged one is left out, to be counted again from the submissions."""
    budgets = {}
    sql = "SELECT name, snapshot FROM rl_url_budgets WHERE name = ANY(?)"
    for name, snapshot in session.execute(sql, names):
        with suppress(ValidationError):
            budgets[name] = _BUDGET.validate_json(snapshot)
    return budgets


def save_url_budgets(session: Session, budgets: Mapping[str, UrlBudget], idle_at: int) -> None:
    rows = [(n, idle_at, _BUDGET.dump_json(b).decode()) for n, b in budgets.items()]
    session.upsert(URL_BUDGETS, rows)


def forget_url_budgets(session: Session, now: int) -> None:
    session.execute("DELETE FROM rl_url_budgets WHERE idle_at <= ?", now)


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
