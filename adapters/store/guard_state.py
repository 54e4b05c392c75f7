"""What guards ask of the store: their mode, and which requests are failing."""

from collections.abc import Collection
from datetime import datetime

from retryledger.adapters.store.backends.base import Session
from retryledger.adapters.store.tables import META
from retryledger.adapters.store.unit_of_work import Transaction
from retryledger.domain.guard import MODES, Mode
from retryledger.domain.time import after, to_micros

# Spelt as in the partial index of rl_jobs, which a planner uses only then.
_OPEN = "guarded = 1 AND state <> 'succeeded' AND state <> 'failed'"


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


def news(session: Session, since: datetime | None, limit: int) -> list[tuple[str, str | None]]:
    """The guarded jobs that have changed, oldest first, or with no `since` all unfinished ones.

    Each comes with what holds it: "" if nothing does, and None if it is finished.
    """
    rows = session.execute(
        "SELECT id, CASE WHEN state IN ('succeeded', 'failed') THEN NULL "
        "WHEN state = 'submitting' THEN state ELSE coalesce(hold, '') END "
        f"FROM rl_jobs WHERE {'guarded = 1' if since else _OPEN} AND updated_at >= ? "
        "ORDER BY updated_at DESC LIMIT ?",
        *(to_micros(since) if since else 0, limit),
    )
    return rows[::-1]


def idle_jobs(kind: str, seconds: float, transaction: Transaction) -> list[str]:
    """Some of the kind's unfinished jobs that have not changed for this long."""
    rows = transaction.session.execute(
        f"SELECT id FROM rl_jobs WHERE {_OPEN} AND updated_at <= ? AND kind || '' = ? "
        "AND coalesce(hold, '') <> 'paused' ORDER BY updated_at LIMIT 500",
        *(to_micros(after(transaction.now, -seconds)), kind),
    )
    return [id for (id,) in rows]


def observed_so_far(transaction: Transaction, ids: Collection[str]) -> dict[str, tuple[int, int]]:
    """Lock these streams of sightings. Returns the version of each, and how many calls it holds."""
    if not ids:
        return {}
    transaction.lock("stream", ids)
    sql = "SELECT id, max(version), sum(sightings) FROM rl_observed WHERE id = ANY(?) GROUP BY id"
    rows = transaction.session.execute(sql, list(ids))
    return {id: (version, int(count)) for id, version, count in rows}
