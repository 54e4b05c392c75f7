"""What guards ask of the store: which requests are failing, and where endpoints and hosts stand."""

import re
from collections.abc import Collection, Iterable
from contextlib import suppress
from datetime import datetime
from typing import NamedTuple

from pydantic import TypeAdapter, ValidationError

from retryledger.adapters.store.backends.base import Session
from retryledger.adapters.store.tables import GUARD_LIMITS, META
from retryledger.adapters.store.unit_of_work import Transaction
from retryledger.domain.commands.enqueue import shown_url
from retryledger.domain.guard import MODES, Mode
from retryledger.domain.guard_limits import CLOSED, Circuit, Traffic
from retryledger.domain.job import Job
from retryledger.domain.time import to_micros
from retryledger.projections.read_models import url_key

_CIRCUIT = TypeAdapter(Circuit)
_TRAFFIC = TypeAdapter(Traffic)
# Spelt as in the partial index of rl_jobs, which a planner uses only then.
_OPEN = "guarded = 1 AND state <> 'succeeded' AND state <> 'failed'"


class Limit(NamedTuple):
    """A row to be written. Only a circuit has an endpoint."""

    id: str
    kind: str
    endpoint: str | None
    state: Circuit | Traffic
    expires_at: datetime


class OpenCircuit(NamedTuple):
    kind: str
    name: str
    """The endpoint's URL, masked."""
    due_at: datetime
    failures: int


def mode(session: Session) -> Mode:
    """What an operator has set for every guard on the ledger."""
    number = session.value("SELECT value FROM rl_meta WHERE name = 'guard_mode'")
    return dict(enumerate(MODES)).get(number, "enforce")


def set_mode(session: Session, mode: Mode) -> None:
    session.upsert(META, [("guard_mode", MODES.index(mode))])


def jobs_at(transaction: Transaction, site: str) -> list[str]:
    """The unfinished guarded jobs of a `file.py:line`. The file's folders may be left out."""
    ids = [id for (id,) in transaction.session.execute(f"SELECT id FROM rl_jobs WHERE {_OPEN}")]
    jobs = transaction.jobs(ids).values()
    return [job.id for job in jobs if f"/{job.site}".endswith(f"/{site}")]


def job_news(session: Session, since: int | None, limit: int) -> list[tuple[str, bool]]:
    """The guarded jobs that have changed, oldest first, and whether each is still unfinished.

    With no `since`, all that are unfinished.
    """
    rows = session.execute(
        f"SELECT id, state FROM rl_jobs WHERE {_OPEN if since is None else 'guarded = 1'} "
        "AND updated_at >= ? ORDER BY updated_at DESC LIMIT ?",
        *(since or 0, limit),
    )
    return [(id, state not in ("succeeded", "failed")) for id, state in reversed(rows)]


def circuit_news(session: Session, since: int | None, limit: int) -> list[tuple[str, Circuit]]:
    rows = session.execute(
        "SELECT id, snapshot FROM rl_guard_limits WHERE updated_at >= ? AND url_key IS NOT NULL "
        "ORDER BY updated_at DESC LIMIT ?",
        *(since or 0, limit),
    )
    return [(id, _circuit(snapshot)) for id, snapshot in reversed(rows)]


def latest_change(session: Session, now: int) -> int:
    """The time to read changes from next. Writers take turns, so no later commit is earlier."""
    [times] = session.execute(
        "SELECT (SELECT max(updated_at) FROM rl_jobs WHERE guarded = 1), "
        "(SELECT max(updated_at) FROM rl_guard_limits)"
    )
    return min(now, max(time or 0 for time in times))  # unless the clock has been put back


def idle_jobs(session: Session, kind: str, before: datetime, limit: int) -> list[str]:
    rows = session.execute(
        f"SELECT id FROM rl_jobs WHERE {_OPEN} AND updated_at <= ? AND kind || '' = ? "
        "AND coalesce(hold, '') <> 'paused' ORDER BY updated_at LIMIT ?",
        *(to_micros(before), kind, limit),
    )
    return [id for (id,) in rows]


def circuit(session: Session, id: str) -> Circuit:
    snapshot = session.value("SELECT snapshot FROM rl_guard_limits WHERE id = ?", id)
    return _circuit(snapshot) if snapshot else CLOSED


def traffic(session: Session, ids: Collection[str]) -> dict[str, Traffic]:
    found = dict.fromkeys(ids, Traffic())
    sql = "SELECT id, snapshot FROM rl_guard_limits WHERE id = ANY(?)"
    for id, snapshot in session.execute(sql, list(ids)) if ids else ():
        with suppress(ValidationError):  # a damaged count starts afresh
            found[id] = _TRAFFIC.validate_json(snapshot)
    return found


def open_circuits(session: Session, now: datetime) -> list[OpenCircuit]:
    """The endpoints that guards let only probes reach. Those long idle are left out."""
    rows = session.execute(
        "SELECT kind, url_key, snapshot FROM rl_guard_limits WHERE url_key IS NOT NULL "
        "AND expires_at > ? ORDER BY url_key",
        to_micros(now),
    )
    states = ((kind, name, _circuit(snapshot)) for kind, name, snapshot in rows)
    return [OpenCircuit(k, name, c.due_at, c.failures) for k, name, c in states if c.is_open]


def save(session: Session, limits: Iterable[Limit], now: datetime) -> None:
    rows = []
    for id, kind, endpoint, state, expires_at in limits:
        data = (
            _CIRCUIT.dump_json(state) if isinstance(state, Circuit) else _TRAFFIC.dump_json(state)
        )
        name = endpoint and endpoint_key(endpoint)
        rows.append((id, kind, name, to_micros(now), to_micros(expires_at), data.decode()))
    session.upsert(GUARD_LIMITS, rows)


def close_circuits(session: Session, job: Job, now: datetime) -> bool:
    """Close the circuits of the job's endpoint, and say whether any was open."""
    where, params = "WHERE url_key = ? AND kind = ?", (endpoint_key(job.url), job.kind)
    rows = session.execute(f"SELECT snapshot FROM rl_guard_limits {where}", *params)
    sql = f"UPDATE rl_guard_limits SET snapshot = '{{}}', updated_at = ? {where}"
    session.execute(sql, to_micros(now), *params)
    return any(_circuit(snapshot).is_open for (snapshot,) in rows)


def has_expired(session: Session, now: datetime) -> bool:
    sql = "SELECT 1 FROM rl_guard_limits WHERE expires_at < ? LIMIT 1"
    return bool(session.value(sql, to_micros(now)))


def forget_expired(session: Session, now: datetime) -> None:
    session.execute("DELETE FROM rl_guard_limits WHERE expires_at < ?", to_micros(now))


def observed_so_far(session: Session, ids: Collection[str]) -> dict[str, tuple[int, int]]:
    """The version of each stream of sightings, and how many it holds."""
    sql = "SELECT id, max(version), sum(sightings) FROM rl_observed WHERE id = ANY(?) GROUP BY id"
    rows = session.execute(sql, list(ids)) if ids else []
    return {id: (version, int(count)) for id, version, count in rows}


def _circuit(snapshot: str) -> Circuit:
    try:
        return _CIRCUIT.validate_json(snapshot)
    except ValidationError:
        return CLOSED


def endpoint_key(url: str) -> str:
    # A mask holds a digest of the whole URL, which differs with the query.
    return url_key(re.sub(r"\*\*\*[0-9a-f]{12}", "***", shown_url(url).partition("?")[0]))
