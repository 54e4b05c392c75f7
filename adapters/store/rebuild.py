"""Projecting every event again: to repair the projections, or to check them."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from eventsourcing.persistence import Notification

from retryledger.adapters.logger import log
from retryledger.adapters.store import salvage
from retryledger.adapters.store.backends.base import PREFIX, Session
from retryledger.adapters.store.blobs import damaged_blobs
from retryledger.adapters.store.event_store import DamagedEvent, event_of, stored_events
from retryledger.adapters.store.queries import views
from retryledger.adapters.store.salvage import Damage
from retryledger.adapters.store.snapshots import read_jobs
from retryledger.adapters.store.unit_of_work import write_own
from retryledger.domain.errors import IllegalMove
from retryledger.domain.handler_run import HandlerRun
from retryledger.domain.job import Job
from retryledger.projections import read_models
from retryledger.projections.projector import Changes
from retryledger.projections.snapshot import EVENTS_TO_FOLD, load
from retryledger.projections.tables import Row, Table

_BATCH_BYTES = 2 * 2**20

Saved = tuple[dict[str, Job], dict[str, HandlerRun]]


@dataclass(frozen=True)
class Findings:
    differences: dict[str, int]
    """For each projection that differs from a rebuild, how many rows do."""
    damaged: list[Damage]

    def counts(self) -> dict[str, int]:
        """A damaged snapshot is not counted apart, since it is one of the rows that differ."""
        parts = (damage.part for damage in self.damaged if damage.part != "snapshot")
        return self.differences | Counter(f"damaged_{part}s" for part in parts)


def rebuild(session: Session, *, recreate: bool = False) -> int:
    """Replace the projections, and return how many events there are."""
    session.execute("SAVEPOINT rebuild")
    _empty(session, recreate)
    count, damaged = _project(session)
    if damaged:
        # The old snapshots are now all that is known of these jobs, so fetch them and start over.
        session.execute("ROLLBACK TO SAVEPOINT rebuild")
        saved = _save(session, list(damaged))
        _empty(session, recreate)
        _project(session)
        _put_back(session, list(damaged), saved)
    session.execute("RELEASE SAVEPOINT rebuild")
    for id, cause in damaged.items():
        log("warning", "store", "rebuild", job=id, decision="damaged", reason=cause)
    return count


def verify(session: Session) -> dict[str, int]:
    return examine(session).counts()


def examine(session: Session) -> Findings:
    """Rebuild into temporary tables, which hide the real ones of the same names, and compare."""
    present = session.tables()
    for table in read_models.ALL:
        session.create(table, temporary=True)
    _, causes = _project(session)
    _put_back(session, list(causes), _save(session, list(causes)))
    found = Findings({}, [Damage(id, "event", cause) for id, cause in causes.items()])
    for table in read_models.ALL:
        exists = PREFIX + table.name in present
        rows = _differing(table, session.schema if exists else None)
        if wrong := session.value(f"SELECT count(*) FROM ({rows}) d"):
            found.differences[table.name] = wrong
            if "snapshot" in table.types and exists:
                cause = f"its row in {table.name} is not what its events give"
                ids = (id for (id,) in session.execute(rows) if id not in causes)
                found.damaged.extend(Damage(id, "snapshot", cause) for id in ids)
        session.execute(f"DROP TABLE {PREFIX}{table.name}")
    if f"{PREFIX}jobs" in present:
        found.damaged.extend(damaged_blobs(session))
    return found


def _differing(table: Table, schema: str | None) -> str:
    """The query for the keys of the rows that a rebuild would change."""
    # A purge may leave or delete a total that it has brought to zero. Either means the same.
    totals = [f"{name} <> 0" for name in table.sums if not table.stream_column]
    matters = " OR ".join(totals) or "1 = 1"
    columns = ", ".join(f'"{name}"' for name in table.types if name not in table.unverified)
    stored, rebuilt = (
        f"SELECT {columns} FROM {where}{PREFIX}{table.name} WHERE {matters}"
        for where in (f"{schema}.", "")
    )
    if schema is None:
        return rebuilt
    return (
        f"SELECT {table.key} FROM ({stored} EXCEPT {rebuilt}) a "
        f"UNION SELECT {table.key} FROM ({rebuilt} EXCEPT {stored}) b"
    )


def _empty(session: Session, recreate: bool) -> None:
    present = session.tables()
    drops = recreate or any(PREFIX + table.name not in present for table in read_models.ALL)
    if drops:
        views.detach(session)
    for table in read_models.ALL:
        name = PREFIX + table.name
        if name in present and not recreate:
            session.execute(f"DELETE FROM {name}")  # unlike DROP, it leaves readers their snapshot
        else:
            session.execute(f"DROP TABLE IF EXISTS {name}")
            session.create(table)
    if drops or not views.exist(session):
        views.create(session)


def _project(session: Session) -> tuple[int, dict[str, str]]:
    """Returns the number of events, and what is first wrong with each stream that is damaged."""
    count = size = 0
    batch = []
    damaged: dict[str, str] = {}
    for stored in stored_events(session):
        batch.append(stored)
        count += 1
        size += len(stored.state) if isinstance(stored.state, bytes) else 0
        if size >= _BATCH_BYTES:
            _project_batch(session, batch, damaged)
            batch, size = [], 0
    _project_batch(session, batch, damaged)
    return count, damaged


def _project_batch(
    session: Session, batch: Sequence[Notification], damaged: dict[str, str]
) -> None:
    known = {str(stored.originator_id) for stored in batch if stored.originator_version > 1}
    jobs, runs = _snapshots(session, list(known))
    changes = Changes()
    for stored in batch:
        id = str(stored.originator_id)
        try:
            changes.apply(id, event_of(stored), jobs, runs)
        except DamagedEvent as error:
            damaged.setdefault(id, error.cause)
        except IllegalMove as error:
            damaged.setdefault(id, f"event {stored.originator_version} does not fit: {error}")
    write_own(session, changes)()


def _snapshots(session: Session, ids: list[str]) -> Saved:
    jobs, runs = _rows(session, PREFIX, ids)
    return (
        {id: job for id, job in read_jobs(session, jobs).items() if job},
        {id: run for id, snapshot in runs if (run := load(HandlerRun, id, snapshot))},
    )


def _rows(session: Session, prefix: str, ids: list[str]) -> tuple[list[Row], list[Row]]:
    jobs, runs = (
        session.later(f"SELECT id, snapshot FROM {prefix}{table} WHERE id = ANY(?)", ids)
        for table in ("jobs", "handler_runs")
    )
    return jobs(), runs()


def _save(session: Session, ids: list[str]) -> Saved:
    """What the present rows have that can stand in for these damaged streams."""

    def job_of(id: str, snapshot: str) -> Job | None:
        if snapshot in EVENTS_TO_FOLD:
            return salvage.job_from_events(session, id)
        return load(Job, id, snapshot)

    if not {f"{PREFIX}jobs", f"{PREFIX}handler_runs"} <= session.tables():
        return {}, {}
    jobs, runs = _rows(session, f"{session.schema}.{PREFIX}", ids)
    last = salvage.versions(session, ids)
    return (
        {id: job for id, data in jobs if (job := job_of(id, data)) and job.version == last[id]},
        {id: r for id, data in runs if (r := load(HandlerRun, id, data)) and r.version == last[id]},
    )


def _put_back(session: Session, ids: list[str], saved: Saved) -> None:
    """Replace the rows of damaged streams, which the events have left at some earlier state."""
    jobs, runs = saved
    earlier, _ = _snapshots(session, ids)
    changes = Changes()
    for id, version in salvage.versions(session, ids).items():
        if job := jobs.get(id) or salvage.job_from_events(session, id):
            changes.replace_job(job, earlier[id].state if id in earlier else None)
        elif run := runs.get(id) or salvage.run_from_events(session, id):
            changes.runs[id] = run
        else:  # so that the next import appends after the damaged event
            session.execute("UPDATE rl_observed SET version = ? WHERE id = ?", version, id)
    write_own(session, changes)()
