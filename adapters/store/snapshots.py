"""Reading jobs and handler runs from their rows, each of which is an id and a snapshot."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress

from retryledger.adapters.store.backends.base import Session
from retryledger.adapters.store.event_store import DamagedEvent, decoded
from retryledger.adapters.store.salvage import job_from_events, run_from_events
from retryledger.domain.errors import IllegalMove
from retryledger.domain.evolve import fold
from retryledger.domain.handler_run import HandlerRun
from retryledger.domain.job import Job
from retryledger.projections.snapshot import EVENTS_TO_FOLD, load
from retryledger.projections.tables import Row

_FIRST_EVENTS = (
    "SELECT originator_id, originator_version, topic, state FROM rl_events "
    f"WHERE originator_id = ANY(?) AND originator_version <= {max(EVENTS_TO_FOLD.values())}"
)


def jobs_of(session: Session, rows: Sequence[Row]) -> list[Job]:
    """A job whose snapshot is damaged is made again from its events."""
    jobs = (job or job_from_events(session, id) for id, job in read_jobs(session, rows).items())
    return [job for job in jobs if job]


def runs_of(session: Session, rows: Iterable[Row]) -> list[HandlerRun]:
    runs = (load(HandlerRun, id, snapshot) or run_from_events(session, id) for id, snapshot in rows)
    return [run for run in runs if run]


def first_events_later(session: Session, ids: list[str]) -> Callable[[], list[Row]]:
    """All the events that a job on its first try can have, for many jobs in one query."""
    return session.later(_FIRST_EVENTS, ids) if ids else list


def read_jobs(
    session: Session, rows: Sequence[Row], first_events: Iterable[Row] = ()
) -> dict[str, Job | None]:
    """None for those that are damaged. The caller may have asked for some `first_events` ahead."""
    events = {event[:2]: event for event in first_events}
    lacking = [id for id, snapshot in rows if snapshot in EVENTS_TO_FOLD and (id, 1) not in events]
    events.update((event[:2], event) for event in first_events_later(session, lacking)())
    return {id: _job(id, snapshot, events) for id, snapshot in rows}


def _job(id: str, snapshot: str, events: dict[Row, Row]) -> Job | None:
    if snapshot not in EVENTS_TO_FOLD:
        return load(Job, id, snapshot)
    with suppress(DamagedEvent, IllegalMove, KeyError):
        return fold([decoded(*events[id, n + 1]) for n in range(EVENTS_TO_FOLD[snapshot])])
    return None
