"""Finding whole streams of events, and deleting them with all that was projected from them."""

from collections.abc import Collection
from datetime import datetime

from retryledger.adapters.store.backends.base import PREFIX, Session
from retryledger.adapters.store.queries.jobs import Where
from retryledger.adapters.store.snapshots import write_changes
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


def observed(session: Session, where: Where) -> list[tuple[str, str, int]]:
    """The streams of imported or guarded requests, with each URL and its number of requests."""
    sql = f"SELECT id, url_key, sightings FROM rl_observed {where} ORDER BY url_key, id"
    return session.execute(sql, *where.params)


def last_seen(session: Session, ids: list[str]) -> dict[str, datetime]:
    """For each such stream, the time of its latest request or refusal."""
    rows = session.execute(
        "SELECT id, max(at) FROM ("
        "  SELECT job_id AS id, at FROM rl_submissions WHERE job_id IN (?*)"
        "  UNION ALL SELECT id, at FROM rl_refusals WHERE id IN (?*)"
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
    sql = "SELECT id, job_id, due_at FROM rl_handler_runs WHERE job_id IN (?*)"
    return session.execute(sql, job_ids)


def versions(session: Session, ids: Collection[str]) -> dict[str, int]:
    """The latest version of each of the streams that exist."""
    rows = session.execute(
        "SELECT originator_id, max(originator_version) FROM rl_events "
        "WHERE originator_id IN (?*) GROUP BY originator_id",
        list(ids),
    )
    return dict(rows)


def daily_counts(session: Session, ids: list[str]) -> list[Row]:
    """The streams' submissions, counted by kind, URL, tag, day and outcome."""
    return session.execute(
        f"SELECT kind, url, tag, at - (at % {_DAY} + {_DAY}) % {_DAY}, outcome, count(*) "
        "FROM rl_submissions WHERE job_id IN (?*) GROUP BY 1, 2, 3, 4, 5",
        ids,
    )


def delete_streams(session: Session, ids: list[str], footprint: Footprint) -> None:
    session.execute("DELETE FROM rl_events WHERE originator_id IN (?*)", ids)
    session.execute("DELETE FROM rl_blobs WHERE job_id IN (?*)", ids)
    for table in OF_ONE_STREAM:
        owner = table.key.split(", ")[0]
        session.execute(f"DELETE FROM {PREFIX}{table.name} WHERE {owner} IN (?*)", ids)
    urls = footprint.url_keys()
    counted = "SELECT count(*) FROM rl_url_counts WHERE url_key IN (?*) AND submissions > 0"
    before = session.value(counted, urls)
    session.upsert_all(footprint.negated())
    session.upsert(read_models.COUNTERS, [("urls", "", "", session.value(counted, urls) - before)])
    # Emptied rows would still name a URL or a host.
    session.execute("DELETE FROM rl_url_counts WHERE url_key IN (?*) AND submissions = 0", urls)
    session.execute("DELETE FROM rl_kinds WHERE jobs = 0")
    due_times = Changes()
    due_times.lanes = footprint.lanes
    write_changes(session, due_times)


def unused_lanes(session: Session) -> list[tuple[str, str]]:
    """This reads every job, so do not ask under the write lock."""
    return session.execute("SELECT kind, host FROM rl_lanes EXCEPT SELECT kind, host FROM rl_jobs")


def delete_lanes(session: Session, lanes: list[tuple[str, str]], unused_at: int) -> set[str]:
    """Delete those that are still unused, and return the hosts that are left with no lane."""
    taken = session.execute(
        "SELECT DISTINCT kind, host FROM rl_jobs WHERE state IN (?*) AND updated_at >= ?",
        *([state.value for state in State], unused_at - _LONGEST_COMMIT),
    )
    unused = set(lanes) - set(taken)
    for kind in {kind for kind, _ in unused}:
        hosts = [host for of_kind, host in unused if of_kind == kind]
        session.execute("DELETE FROM rl_lanes WHERE kind = ? AND host IN (?*)", kind, hosts)
    left = session.execute("SELECT DISTINCT host FROM rl_lanes")
    return {host for _, host in unused} - {host for (host,) in left}


def delete_limits(session: Session, hosts: Collection[str], url_keys: Collection[str]) -> None:
    """Delete what workers and guards remember of these hosts, which have a port, and URLs."""
    names = [*hosts, *(host.rpartition(":")[0] for host in hosts)]
    session.execute("DELETE FROM rl_gates WHERE name IN (?*)", names)
    endpoints = [key.partition("?")[0] for key in url_keys]
    session.execute("DELETE FROM rl_guard_limits WHERE url_key IN (?*)", [*names, *endpoints])


def uncounted(session: Session, url_keys: Collection[str]) -> set[str]:
    """Those of the URLs that have no submission left."""
    sql = "SELECT url_key FROM rl_url_counts WHERE url_key IN (?*)"
    return set(url_keys) - {key for (key,) in session.execute(sql, list(url_keys))}
