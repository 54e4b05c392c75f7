"""The inbox: requests that callers stored in their own transactions, until they become events.

A caller only inserts, so it never holds the ledger's write lock. Whoever applies a row deletes it
in the same commit. There is no cursor, so a row whose transaction commits late is never missed.
"""

from collections.abc import Collection
from typing import NamedTuple

from retryledger.adapters.store.backends.base import Session
from retryledger.adapters.store.tables import INBOX


class InboxRow(NamedTuple):
    """The columns before `request` are enough to name the job, should the rest be damaged."""

    id: str
    at: int
    job_id: str
    kind: str
    configured: int
    url: str
    tag: str | None
    request: str
    payload: bytes


def has_rows(session: Session, kinds: Collection[str] | None) -> bool:
    where, params = _for_kinds(kinds)
    return bool(session.execute(f"SELECT 1 FROM rl_inbox {where} ORDER BY at, id LIMIT 1", *params))


def oldest(session: Session, kinds: Collection[str] | None, limit: int) -> list[InboxRow]:
    where, params = _for_kinds(kinds)
    sql = f"SELECT {INBOX.columns} FROM rl_inbox {where} ORDER BY at, id LIMIT ?"
    return [InboxRow(*row) for row in session.execute(sql, *params, limit)]


def for_jobs(session: Session, job_ids: list[str]) -> list[InboxRow]:
    sql = f"SELECT {INBOX.columns} FROM rl_inbox WHERE job_id = ANY(?) ORDER BY at, id"
    return [InboxRow(*row) for row in session.execute(sql, job_ids)]


def delete(session: Session, rows: list[InboxRow]) -> None:
    session.execute("DELETE FROM rl_inbox WHERE id = ANY(?)", [row.id for row in rows])


def _for_kinds(kinds: Collection[str] | None) -> tuple[str, tuple[list[str], ...]]:
    """As with jobs, a kind that has settings is left to a process that has them.

    None stands for every kind.
    """
    return ("", ()) if kinds is None else ("WHERE configured = 0 OR kind = ANY(?)", (list(kinds),))
