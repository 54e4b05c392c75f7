"""Finding whole streams of events, and deleting them with all that was projected from them."""

from collections.abc import Collection
from datetime import datetime

from retryledger.adapters.store import salvage
from retryledger.adapters.store.backends.base import PREFIX, Session
from retryledger.adapters.store.blobs import as_bytes
from retryledger.adapters.store.queries.jobs import Where
from retryledger.adapters.store.snapshots import write_changes
from retryledger.domain.events import Changed, Created, Requeued
from retryledger.domain.states import State
from retryledger.domain.time import DAY, from_micros
from retryledger.projections import read_models
from retryledger.projections.footprint import OF_ONE_STREAM, Footprint
from retryledger.projections.projector import Changes, Row

_DAY = int(DAY) * 1_000_000
# A commit that a reader did not see may have begun, and dated its events, this much earlier.
_LONGEST_COMMIT = 3600 * 1_000_000


def job_ids(session: Session, where: Where) -> list[str]:
    """By URL, so that one commit rewrites the daily counts of few URLs."""
    sql = f"SELECT id FROM rl_jobs {where} ORDER BY url_key || ''"
    return [id for (id,) in session.execute(sql, *where.params)]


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


def daily_counts(session: Session, ids: list[str]) -> list[Row]:
    """The streams' submissions, counted by kind, URL, tag, day and outcome.

    The tag is the job's, even if it came later, so that purging the tag finds all of them.
    """
    tag = "(SELECT tag FROM rl_jobs WHERE id = job_id)"
    return session.execute(
        f"SELECT kind, url, {tag}, at - (at % {_DAY} + {_DAY}) % {_DAY}, outcome, count(*) "
        "FROM rl_submissions WHERE job_id = ANY(?) GROUP BY 1, 2, 3, 4, 5",
        ids,
    )


def delete_streams(session: Session, ids: list[str], footprint: Footprint) -> None:
    session.execute("DELETE FROM rl_events WHERE originator_id = ANY(?)", ids)
    session.execute("DELETE FROM rl_blobs WHERE job_id = ANY(?)", ids)
    for table in OF_ONE_STREAM:
        owner = table.key.split(", ")[0]
        session.execute(f"DELETE FROM {PREFIX}{table.name} WHERE {owner} = ANY(?)", ids)
    urls = footprint.url_keys()
    counted = "SELECT count(*) FROM rl_url_counts WHERE url_key = ANY(?) AND submissions > 0"
    before = session.value(counted, urls)
    session.upsert_all(footprint.negated())
    session.upsert(read_models.COUNTERS, [("urls", "", "", session.value(counted, urls) - before)])
    # Emptied rows would still name a URL or a host.
    session.execute("DELETE FROM rl_url_counts WHERE url_key = ANY(?) AND submissions = 0", urls)
    session.execute("DELETE FROM rl_kinds WHERE jobs = 0")
    due_times = Changes()
    due_times.lanes = footprint.lanes
    write_changes(session, due_times)


def unused_lanes(session: Session) -> list[tuple[str, str]]:
    """This reads every job, so do not ask under the write lock."""
    return session.execute("SELECT kind, host FROM rl_lanes EXCEPT SELECT kind, host FROM rl_jobs")


def delete_lanes(session: Session, lanes: list[tuple[str, str]], unused_at: int) -> None:
    """Delete those that are still unused."""
    taken = session.execute(
        "SELECT DISTINCT kind, host FROM rl_jobs WHERE state = ANY(?) AND updated_at >= ?",
        *([state.value for state in State], unused_at - _LONGEST_COMMIT),
    )
    unused = set(lanes) - set(taken)
    for kind in {kind for kind, _ in unused}:
        hosts = [host for of_kind, host in unused if of_kind == kind]
        session.execute("DELETE FROM rl_lanes WHERE kind = ? AND host = ANY(?)", kind, hosts)


def lane_hosts(session: Session) -> set[str]:
    return {host for (host,) in session.execute("SELECT DISTINCT host FROM rl_lanes")}


def delete_limits(session: Session, hosts: Collection[str], endpoints: Collection[str]) -> None:
    """Delete what workers and guards remember of these hosts and endpoints."""
    session.execute("DELETE FROM rl_gates WHERE name = ANY(?)", list(hosts))
    session.execute("DELETE FROM rl_guard_limits WHERE url_key = ANY(?)", list(endpoints))


def uncounted(session: Session, url_keys: Collection[str]) -> set[str]:
    """Those of the URLs that have no submission left."""
    sql = "SELECT url_key FROM rl_url_counts WHERE url_key = ANY(?)"
    return set(url_keys) - {key for (key,) in session.execute(sql, list(url_keys))}
