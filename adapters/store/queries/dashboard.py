"""What the dashboard and the metrics read. Times are microseconds since 1970.

Rows that only a template reads are dictionaries, by the names of their columns.
"""

import json
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from retryledger.adapters.store.backends.base import Session
from retryledger.adapters.store.event_store import as_bytes
from retryledger.adapters.store.queries.audit import Record, records, total
from retryledger.adapters.store.queries.jobs import NO_ROW, Condition, Where
from retryledger.adapters.store.queries.submissions import COLUMNS
from retryledger.adapters.store.snapshots import jobs_of
from retryledger.domain.job import Job
from retryledger.projections.tables import url_key

# The state comes first so that its index spares every job that is not deferred.
_OPEN_CIRCUIT = "FROM rl_jobs WHERE state = 'deferred' AND hold = 'circuit' AND send_at > ?"


class Recorded(NamedTuple):
    """Submissions that belong to no job: those of a log, or a day's healthy calls of a guard."""

    id: str
    url: str
    kind: str
    submissions: int
    exact: bool
    """It is just what was searched for."""
    imported: bool


def containing(texts: Iterable[str]) -> Condition:
    """The condition that a row's URL holds any of the texts, in either case."""
    return _like([f"%{_literal(text)}%" for text in texts])


def url_on(host: str) -> Condition:
    """The condition that a row's URL is on the host. No port in its name means any."""
    name = _literal(re.sub(r":(80|443)$", "", host))
    starts = ("http://", "https://", "http%://%@")
    return _like([f"{start}{name}{end}%" for start in starts for end in "/:"])


def _like(patterns: list[str]) -> Condition:
    sql = " OR ".join(["lower(url_key) LIKE ? ESCAPE '!'"] * len(patterns))
    return f"({sql})", tuple(patterns)


def _literal(text: str) -> str:
    return re.sub("[!%_]", r"!\g<0>", text.lower())


def knows_url(session: Session, url: str) -> bool:
    sql = "SELECT 1 FROM {} WHERE url_key = ? LIMIT 1"
    return any(session.value(sql.format(t), url_key(url)) for t in ("rl_jobs", "rl_observed"))


def observed(
    session: Session, where: Where, limit: int, offset: int = 0, exact: Condition | None = None
) -> list[Recorded]:
    """Those that meet the condition `exact`, and then the most submitted."""
    first, order = exact or NO_ROW, "ORDER BY exact DESC, n DESC, id"
    rows = session.execute(
        "SELECT *, (SELECT imported FROM rl_submissions WHERE job_id = id LIMIT 1) FROM ("
        f"  SELECT id, min(url_key) AS url, min(kind) AS kind, {total('sightings')} AS n, "
        f"  max(CASE WHEN {first[0]} THEN 1 ELSE 0 END) AS exact FROM rl_observed {where} "
        f"  GROUP BY id HAVING sum(sightings) > 0 {order} LIMIT ? OFFSET ?) o {order}",
        *(*Where(first).params, *where.params, limit, offset),
    )
    return list(map(Recorded._make, rows))


def count_observed(session: Session, where: Where) -> int:
    streams = f"SELECT id FROM rl_observed {where} GROUP BY id HAVING sum(sightings) > 0"
    return int(session.value(f"SELECT count(*) FROM ({streams}) o", *where.params))


def tallies(session: Session, where: Where, column: str, order: str, limit: int) -> list[Record]:
    """The submissions under each value of a column, which is their `name`."""
    columns = {
        "name": f"{column} || ''",  # or SQLite would walk all history in the order of its jobs
        "submissions": total("calls"),
        "failures": total("calls * failed"),
        "first": "min(at)",
        "last": "max(at)",
    }
    rest = f"FROM rl_submissions {where} GROUP BY 1 ORDER BY {order}, 1 LIMIT ?"
    return records(session, columns, rest, *where.params, limit)


def refusals(session: Session, where: Where) -> list[Record]:
    """The calls that guards slowed or stopped, for each reason and line, with one of their URLs."""
    columns = {name: name for name in ("reason", "enforced", "site")}
    columns |= {"url": "min(url)", "last": "max(at)"}
    columns |= {name: total(name) for name in ("calls", "succeeded")}
    rest = f"FROM rl_refusals {where} GROUP BY 1, 2, 3 ORDER BY calls DESC, 1, 4 LIMIT 20"
    return records(session, columns, rest, *where.params)


def commands(
    session: Session, types: Iterable[str], after: int, upto: int
) -> Iterator[tuple[str, int, str]]:
    """The job, position and operator of each event of these types that has an operator."""
    topics = [f"{name}.v%" for name in types]
    rows = session.stream(
        "SELECT originator_id, rowid, state FROM rl_events "
        "WHERE rowid > ? AND rowid <= ? "
        f"AND ({' OR '.join(['topic LIKE ?'] * len(topics))}) ORDER BY 2",
        *(after, upto, *topics),
    )
    return ((id, at, by) for id, at, data in rows if (by := json.loads(as_bytes(data)).get("by")))


def count_attempts(session: Session, where: Where) -> int:
    return int(session.value(f"SELECT count(*) FROM rl_submissions {where}", *where.params))


def attempts(session: Session, where: Where, limit: int, offset: int = 0) -> list[Record]:
    """The latest first."""
    rest = f"FROM rl_submissions {where} ORDER BY at DESC, seq DESC LIMIT ? OFFSET ?"
    columns = COLUMNS | {"at": "at", "calls": "calls"}
    return records(session, columns, rest, *where.params, limit, offset)


def count_job_circuits(session: Session, now: int) -> int:
    return int(session.value(f"SELECT count(*) {_OPEN_CIRCUIT}", now))


def job_circuits(session: Session, now: int, limit: int, offset: int = 0) -> list[Job]:
    sql = f"SELECT id, snapshot {_OPEN_CIRCUIT} ORDER BY updated_at DESC, id LIMIT ? OFFSET ?"
    return jobs_of(session, session.execute(sql, now, limit, offset))


def activity(session: Session, where: Where, start: int, step: int) -> list[tuple[int, str, int]]:
    """How many submissions had each outcome in each `step` from `start`."""
    sql = f"SELECT (at - ?) / ?, outcome, {total('calls')} FROM rl_submissions {where}"
    return session.execute(f"{sql} GROUP BY 1, 2 HAVING sum(calls) > 0", start, step, *where.params)


def repeating(
    session: Session, where: Where, column: str, failures: int, submissions: int
) -> list[tuple[str, int]]:
    """The values with so many failures, or over so many submissions, the most failures first.

    Each comes with its number of rows.
    """
    sql = (
        f"SELECT {column} || '', count(*) FROM rl_submissions {where} GROUP BY 1 "
        "HAVING sum(failed) >= ? OR sum(calls) > ? ORDER BY sum(failed) DESC, 2 DESC, 1"
    )
    return session.execute(sql, *where.params, failures, submissions)
