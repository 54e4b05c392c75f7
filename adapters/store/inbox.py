"""The inbox: requests that callers stored in their own transactions, until they become events.

A caller only inserts, so it holds no lock of the ledger's. Whoever applies a row deletes it in the
same commit. There is no cursor, so a row whose transaction commits late is never missed. Rows for
one job, or with one ordering key, are applied in the order in which they were made.
"""

from collections.abc import Callable, Collection, Iterable
from typing import NamedTuple

from retryledger.adapters.store.backends.base import Session
from retryledger.adapters.store.tables import INBOX

_EVER = 2**62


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
    line: str | None


def has_rows(session: Session, kinds: Collection[str] | None) -> bool:
    where, params = _for_kinds(kinds)
    return bool(session.execute(f"SELECT 1 FROM rl_inbox {where} ORDER BY at, id LIMIT 1", *params))


def named(session: Session) -> list[tuple[str, str, str, str | None, str | None, str | None]]:
    """Each row's job id, kind, URL and tag, and the URL and tag that its job has so far."""
    return session.execute(
        "SELECT i.job_id, i.kind, i.url, i.tag, j.url_key, j.tag "
        "FROM rl_inbox i LEFT JOIN rl_jobs j ON j.id = i.job_id"
    )


def oldest(
    session: Session, kinds: Collection[str] | None, limit: int, *, wait: bool
) -> tuple[list[InboxRow], list[InboxRow]]:
    """The oldest rows and those that they must follow: ours, and those that other writers have."""
    where, params = _for_kinds(kinds)
    lock = session.FOR_UPDATE if wait else session.SKIP_LOCKED
    sql = f"SELECT {INBOX.columns} FROM rl_inbox {where} ORDER BY at, id LIMIT ?{lock}"
    return _with_earlier(session, _rows(session.execute(sql, *params, limit)), wait)


def ahead_of(
    session: Session, job_ids: list[str], lines: list[str]
) -> Callable[[], list[InboxRow]]:
    """Call the result for the rows that a request for these jobs, or in these lines, follows."""
    found = _related(session, job_ids, lines, [], _EVER, session.FOR_UPDATE)
    return lambda: _with_earlier(session, found(), wait=True)[0]


def in_turn(ours: list[InboxRow], others: list[InboxRow], busy: Collection[str]) -> list[InboxRow]:
    """Those of our rows that follow no row that is in other hands, or whose job is."""
    jobs, lines, ready = set(busy), set[str | None](), []
    theirs = {row.id for row in others}
    for row in sorted(ours + others, key=_age):
        if row.id in theirs or row.job_id in jobs or (row.line and row.line in lines):
            jobs.add(row.job_id)
            lines.add(row.line)
        else:
            ready.append(row)
    return ready


def delete(session: Session, rows: list[InboxRow]) -> None:
    session.later("DELETE FROM rl_inbox WHERE id = ANY(?)", [row.id for row in rows])


def _with_earlier(
    session: Session, rows: list[InboxRow], wait: bool
) -> tuple[list[InboxRow], list[InboxRow]]:
    ours, others, new = list(rows), list[InboxRow](), rows
    while new:
        job_ids, lines = [row.job_id for row in new], [row.line for row in new if row.line]
        known, until = [row.id for row in ours + others], max(row.at for row in new)
        lock = session.FOR_UPDATE if wait else session.SKIP_LOCKED
        got = _related(session, job_ids, lines, known, until, lock)
        every = got if wait else _related(session, job_ids, lines, known, until, "")
        last = max(map(_age, new))
        new = [row for row in got() if _age(row) < last]
        held = {row.id for row in got()}
        ours, others = ours + new, others + [row for row in every() if row.id not in held]
    return sorted(ours, key=_age), others


def _related(
    session: Session, job_ids: list[str], lines: list[str], known: list[str], until: int, lock: str
) -> Callable[[], list[InboxRow]]:
    rows = session.later(
        f"SELECT {INBOX.columns} FROM rl_inbox WHERE id IN ("
        "  SELECT id FROM rl_inbox WHERE job_id = ANY(?)"
        "  UNION ALL SELECT id FROM rl_inbox WHERE line = ANY(?)"
        f") AND id <> ALL(?) AND at <= ? ORDER BY at, id{lock}",
        *(job_ids, lines, known, until),
    )
    return lambda: _rows(rows())


def _rows(rows: Iterable[tuple[object, ...]]) -> list[InboxRow]:
    return list(map(InboxRow._make, rows))


def _age(row: InboxRow) -> tuple[int, str]:
    return row.at, row.id


def _for_kinds(kinds: Collection[str] | None) -> tuple[str, tuple[list[str], ...]]:
    """As with jobs, a kind that has settings is left to a process that has them.

    None stands for every kind.
    """
    return ("", ()) if kinds is None else ("WHERE configured = 0 OR kind = ANY(?)", (list(kinds),))
