"""Replaced by `adapters/store/limits.py`."""

from collections.abc import Collection

from retryledger.adapters.store import limits
from retryledger.adapters.store.backends.base import Session
from retryledger.domain.hosts import HostState


def host_states(session: Session, names: Collection[str] | None = None) -> dict[str, HostState]:
    rows = dict(session.execute("SELECT id, name FROM rl_limits WHERE scope = 'host'"))
    return {
        name: HostState(name, it.next_at, it.held_until, it.failures, it.opened_at, it.open_until)
        for id, it in limits.load(session, rows).items()
        if (name := rows[id]) and (names is None or name in names)
    }
