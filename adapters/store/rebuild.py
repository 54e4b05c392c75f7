"""Projecting every event again: to repair the projections, or to check them."""

from collections.abc import Iterator, Sequence

from eventsourcing.persistence import StoredEvent

from retryledger.adapters.store.backends.base import PREFIX, Session
from retryledger.adapters.store.queries import views
from retryledger.adapters.store.snapshots import load_jobs, load_runs, write_changes
from retryledger.domain.codec import load_event
from retryledger.domain.errors import IllegalMove, StoreError
from retryledger.projections import read_models
from retryledger.projections.projector import Changes

_SCRATCH = "rl_check_"
_PAGE = 250
_BATCH_BYTES = 2 * 2**20


def stored_events(session: Session) -> Iterator[StoredEvent]:
    """Every event, in the order of their commits."""
    start = None
    while page := session.recorder.select_notifications(start, _PAGE):
        yield from page
        start = page[-1].id + 1


def rebuild(session: Session, *, recreate: bool = False) -> int:
    """Replace the projections, and return how many events went into them."""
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
    return _project(session, PREFIX)


def verify(session: Session) -> dict[str, int]:
    """For each table that is wrong, how many rows differ."""
    for table in read_models.ALL:
        session.create(table, _SCRATCH, temporary=True)
    _project(session, _SCRATCH)
    differences = {}
    present = session.tables()
    for table in read_models.ALL:
        ours, theirs = (f"SELECT {table.columns} FROM {p}{table.name}" for p in (PREFIX, _SCRATCH))
        if PREFIX + table.name not in present:
            differences[table.name] = session.value(f"SELECT count(*) FROM ({theirs}) d")
        elif wrong := session.value(
            f"SELECT count(*) FROM (SELECT {table.key} FROM ({ours} EXCEPT {theirs}) a "
            f"UNION SELECT {table.key} FROM ({theirs} EXCEPT {ours}) b) d"
        ):
            differences[table.name] = wrong
        session.execute(f"DROP TABLE {_SCRATCH}{table.name}")
    return differences


def _project(session: Session, prefix: str) -> int:
    count = size = 0
    batch = []
    for stored in stored_events(session):
        batch.append(stored)
        count += 1
        size += len(stored.state)
        if size >= _BATCH_BYTES:
            _project_batch(session, batch, prefix)
            batch, size = [], 0
    _project_batch(session, batch, prefix)
    return count


def _project_batch(session: Session, batch: Sequence[StoredEvent], prefix: str) -> None:
    known = {str(stored.originator_id) for stored in batch if stored.originator_version > 1}
    jobs, runs = load_jobs(session, known, prefix), load_runs(session, known, prefix)
    changes = Changes()
    for stored in batch:
        id, event = str(stored.originator_id), load_event(stored.topic, stored.state)
        try:
            changes.apply(id, event, jobs, runs)
        except IllegalMove as error:
            raise StoreError(f"the history of {id} is damaged: {error}") from None
    write_changes(session, changes, prefix)
