"""The one eraser: it deletes rows, and then the copies of them that SQLite keeps in its files."""

from collections.abc import Collection, Sequence
from datetime import datetime
from functools import partial

from retryledger.adapters.logger import log
from retryledger.adapters.store import limits, ordering
from retryledger.adapters.store.backends.base import PREFIX, Session
from retryledger.adapters.store.queries.purgeable import rows_of
from retryledger.adapters.store.store import Store
from retryledger.adapters.store.tables import META
from retryledger.adapters.store.unit_of_work import Transaction
from retryledger.domain.errors import StoreError
from retryledger.domain.events import Event
from retryledger.domain.urls import host_of
from retryledger.projections import read_models
from retryledger.projections.footprint import OF_ONE_STREAM, Footprint
from retryledger.projections.traffic import Traffic

_STALE = "stale:"
_CHECKPOINT_TRIES = 5


def delete_blobs(session: Session, job_id: str, refs: list[str]) -> None:
    session.execute("DELETE FROM rl_blobs WHERE job_id = ? AND ref = ANY(?)", job_id, refs)
    _note_stale(session, "rl_blobs", "rl_inbox")  # a payload may have come through the inbox


def delete_streams(session: Session, ids: list[str], footprint: Footprint) -> None:
    """Delete these streams of events, with all that was projected from them."""
    ordering.remove(session, ids)
    session.execute("DELETE FROM rl_events WHERE originator_id = ANY(?)", ids)
    session.execute("DELETE FROM rl_blobs WHERE job_id = ANY(?)", ids)
    for table in OF_ONE_STREAM:
        rows = f"{PREFIX}{table.name} WHERE {table.stream_column} = ANY(?)"
        session.execute(f"DELETE FROM {rows}", ids)
    _subtract(session, footprint)


def delete_first_events(
    session: Session, id: str, first: Sequence[Event], footprint: Footprint
) -> None:
    """Delete the start of a stream of imported requests, whose events stand each by itself."""
    rows, last = rows_of(id, first), first[-1].version
    session.execute(f"DELETE FROM rl_submissions {rows}", *rows.params)
    session.execute(
        "DELETE FROM rl_events WHERE originator_id = ? AND originator_version <= ?", id, last
    )
    session.execute("DELETE FROM rl_observed WHERE id = ? AND version <= ?", id, last)
    traffic = Traffic()
    for event in first:
        traffic.other_event(id, event)
    fewer = "UPDATE rl_observed SET sightings = sightings - ? WHERE id = ? AND url_key = ?"
    for _, url_key, *_, sightings in dict(traffic.rows())[read_models.OBSERVED]:
        session.execute(fewer, sightings, id, url_key)
    _subtract(session, footprint)


def _subtract(session: Session, footprint: Footprint) -> None:
    urls = footprint.url_keys()
    counted = "SELECT count(*) FROM rl_url_counts WHERE url_key = ANY(?) AND submissions > 0"
    before = session.value(counted, urls)
    session.upsert_all(footprint.negated())
    session.upsert(read_models.COUNTERS, [("urls", "", "", session.value(counted, urls) - before)])
    # Emptied rows would still name a URL or a host.
    session.execute("DELETE FROM rl_url_counts WHERE url_key = ANY(?) AND submissions = 0", urls)
    session.execute("DELETE FROM rl_kinds WHERE jobs = 0")
    _note_stale(session)


def forget_limits(
    session: Session, now: datetime, urls: Collection[str], kept: Collection[str]
) -> None:
    """Limits go on running, but no longer name those of the URLs and their hosts that are gone.

    The hosts that are `kept` are in the configuration, and so personal to nobody.
    """
    counted = "SELECT url_key FROM rl_url_counts WHERE url_key = ANY(?)"
    gone = set(urls).difference(key for (key,) in session.execute(counted, list(urls)))
    hosts = {host_of(url, with_default_port=True) for url in gone if host_of(url) not in kept}
    in_use = "SELECT DISTINCT host FROM rl_jobs WHERE host = ANY(?)"
    hosts.difference_update(
        host for (host,) in (session.execute(in_use, list(hosts)) if hosts else ())
    )
    limits.forget(session, now, hosts, gone)
    _note_stale(session, "rl_limits", "rl_pauses")


def leave_no_copies(store: Store) -> None:
    """Clear SQLite's files of what has been deleted, now or by a call that was interrupted."""
    if not store.backend.path:
        return
    noted = "SELECT name FROM rl_meta WHERE name LIKE ?"
    try:
        for (note,) in store.read(lambda t: t.session.execute(noted, f"{_STALE}%")):
            store.write(partial(_rewrite, table=note.removeprefix(_STALE)))
    except StoreError as error:
        done = "the rows are deleted, but the file may hold pieces of them until you repeat this"
        raise type(error)(f"{done}: {error}") from None
    if not any(store.scrub() for _ in range(_CHECKPOINT_TRIES)):
        why = "a transaction is open, so deleted rows stay in the -wal file until you repeat this"
        log("warning", "store", "erase", decision="incomplete", reason=why)


def _note_stale(session: Session, *tables: str) -> None:
    """Note that these tables, or else all of ours, may hold pieces of deleted rows.

    It is part of the commit that deletes, so the next erasure finishes one that was interrupted.
    """
    if session.DIALECT == "sqlite":
        ours = {name for name in tables or session.tables() if name.startswith(PREFIX)}
        session.upsert(META, [(_STALE + name, 1) for name in ours - {"rl_meta"}])


def _rewrite(transaction: Transaction, table: str) -> None:
    """Move a SQLite table and its indexes to clean pages.

    secure_delete zeroes a row where it lies, but not where it lay before its page was split.
    Emptying a table zeroes all its pages. VACUUM would do too, but it holds the lock for the whole
    file at once, and may renumber the rows of an application that shares it.
    """
    session = transaction.session
    if session.value("SELECT 1 FROM sqlite_master WHERE type = 'table' AND name = ?", table):
        session.execute(f"CREATE TEMP TABLE rl_kept AS SELECT * FROM main.{table}")
        session.execute(f"DELETE FROM main.{table}")
        session.execute(f"INSERT INTO main.{table} SELECT * FROM temp.rl_kept")
        session.execute("DROP TABLE temp.rl_kept")
    session.execute("DELETE FROM rl_meta WHERE name = ?", _STALE + table)
