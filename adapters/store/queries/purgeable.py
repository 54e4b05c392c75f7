"""Finding the streams of events that a purge may mean, and what they counted."""

from collections.abc import Iterator, Sequence
from datetime import datetime
from typing import NamedTuple

from retryledger.adapters.store import salvage
from retryledger.adapters.store.backends.base import Session
from retryledger.adapters.store.event_store import as_bytes
from retryledger.adapters.store.queries.jobs import Where
from retryledger.domain.events import Changed, Created, Event, Observed, Requeued
from retryledger.domain.time import from_micros, to_micros


class PurgedSubmission(NamedTuple):
    """A submission, as much of it as a day's counts keep."""

    stream: str
    at: int
    kind: str
    url: str
    method: str | None
    client: str | None
    outcome: str
    imported: int
    calls: int | None
    """How many like requests the row stands for, if not one."""
    polls: int | None
    redirects: int | None
    resends: int | None
    unreached: int | None


_SENT = f"SELECT job_id, {', '.join(PurgedSubmission._fields[1:])} FROM rl_submissions"


def moved_jobs(session: Session) -> dict[str, set[str]]:
    """The jobs that have moved, by each URL that they have had. This scans all the events."""
    moves = session.stream(
        "SELECT originator_id, state FROM rl_events "
        "WHERE substr(topic, 1, 8) IN ('requeued', 'changed.')"
    )
    found: dict[str, set[str]] = {}
    for id in {id for id, data in moves if b'"url":' in as_bytes(data)}:
        for event in salvage.sound_events(session, id):
            if isinstance(event, Created | Requeued | Changed) and event.url:
                found.setdefault(event.url, set()).add(id)
    return found


def observed(session: Session, where: Where) -> list[tuple[str, str, int]]:
    """The streams of imported or guarded requests, with each URL and its number of requests."""
    sql = f"SELECT id, url_key, sightings FROM rl_observed {where} ORDER BY url_key, id"
    return session.execute(sql, *where.params)


def last_seen(session: Session, ids: list[str]) -> dict[str, datetime]:
    """For each such stream, the time of its latest request or refusal."""
    rows = session.execute(
        "SELECT id, max(at) FROM ("
        "  SELECT job_id AS id, at FROM rl_submissions WHERE job_id = ANY(?)"
        "  UNION ALL SELECT id, at FROM rl_refusals WHERE id = ANY(?)"
        ") seen GROUP BY id",
        *(ids, ids),
    )
    return {id: from_micros(at) for id, at in rows}


def days(session: Session, where: Where) -> list[tuple[str, str, datetime]]:
    """The streams of daily counts, each with its URL and day."""
    rows = session.execute(f"SELECT DISTINCT id, url, day FROM rl_daily {where}", *where.params)
    return [(id, url, from_micros(day)) for id, url, day in rows]


def handler_runs(session: Session, job_ids: list[str]) -> list[tuple[str, str, int | None]]:
    """The id, job and due time of each."""
    sql = "SELECT id, job_id, due_at FROM rl_handler_runs WHERE job_id = ANY(?)"
    return session.execute(sql, job_ids)


def event_count(session: Session, ids: list[str]) -> int:
    return int(session.value("SELECT count(*) FROM rl_events WHERE originator_id = ANY(?)", ids))


def straddling(session: Session, ids: list[str], moment: datetime) -> list[str]:
    """Those of the streams that have imported requests both before the moment and since."""
    rows = session.execute(
        "SELECT job_id FROM rl_submissions WHERE job_id = ANY(?) AND imported = 1 "
        "GROUP BY job_id HAVING min(at) < ? AND max(at) >= ?",
        *(ids, to_micros(moment), to_micros(moment)),
    )
    return [id for (id,) in rows]


def last_retraction(session: Session, id: str) -> int:
    sql = "SELECT max(originator_version) FROM rl_events WHERE originator_id = ? AND topic LIKE ?"
    return int(session.value(sql, id, "retracted.%") or 0)


def sent(session: Session, ids: list[str]) -> Iterator[PurgedSubmission]:
    return map(PurgedSubmission._make, session.stream(f"{_SENT} WHERE job_id = ANY(?)", ids))


def sent_in(session: Session, id: str, first: Sequence[Event]) -> Iterator[PurgedSubmission]:
    where = rows_of(id, first)
    return map(PurgedSubmission._make, session.stream(f"{_SENT} {where}", *where.params))


def rows_of(id: str, first: Sequence[Event]) -> Where:
    """The submissions that the first events of an imported stream hold."""
    observed = [event for event in first if isinstance(event, Observed)]
    latest = max(seen.at for event in observed for seen in event.sightings)
    end = max(event.first + len(event.sightings) for event in observed)
    return Where(("job_id = ?", id), ("at <= ?", to_micros(latest)), ("seq < ?", end))
