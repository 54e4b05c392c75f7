"""What can be saved of a job or a handler run when its snapshot or its events are damaged.

Each of the two stands in for the other, though a job on its first try has only its events. If
neither serves, the job is given up: its readable events may well say "queued" when it has in fact
been sent, so it must not simply go on.
"""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from typing import NamedTuple, TypeVar

from retryledger.adapters.logger import log
from retryledger.adapters.store.backends.base import Session
from retryledger.adapters.store.event_store import DamagedEvent, events_of, replay
from retryledger.domain.errors import IllegalMove
from retryledger.domain.events import TYPES, Created, Event
from retryledger.domain.evolve import RULES, altered, evolve
from retryledger.domain.handler_run import HandlerRun, evolve_run
from retryledger.domain.identity import DEFAULT_KIND
from retryledger.domain.job import Job, State
from retryledger.domain.time import EPOCH
from retryledger.projections.footprint import Footprint
from retryledger.projections.projector import Changes
from retryledger.projections.snapshot import EVENTS_TO_FOLD

T = TypeVar("T")

_JOB_TYPES = {name for name, found in TYPES.items() if found is Created or found in RULES}
_NOWHERE = "http://unknown.invalid/"


class Damage(NamedTuple):
    id: str
    """The job, or another stream of events."""
    part: str
    """One of event, snapshot, payload and result."""
    cause: str


def versions(session: Session, ids: Collection[str]) -> dict[str, int]:
    """The latest version of each of the streams that exist."""
    rows = session.execute(
        "SELECT originator_id, max(originator_version) FROM rl_events "
        "WHERE originator_id = ANY(?) GROUP BY originator_id",
        list(ids),
    )
    return dict(rows)


def job_from_events(session: Session, id: str) -> Job | None:
    """None if the stream is not a job's."""
    job, cause = _folded(session, id, evolve)
    if cause is None:
        return job
    named = _named_by_row(session, id)
    if not (job or named or _has_job_events(session, id)):
        return None
    version = versions(session, [id])[id]
    succeeded = named is not None and (named.state, named.version) == (State.SUCCEEDED, version)
    doubt = "" if succeeded else ", so it may or may not have been sent"
    return altered(
        job or named or _stand_in(id),
        state=State.SUCCEEDED if succeeded else State.FAILED,
        reason=f"its stored history is damaged ({cause}){doubt}",
        cancelled=not succeeded,  # so that only someone who names it can send it again
        version=version,
        generation=version,  # above any that the lost events can have used in a key
        **dict.fromkeys(("claim", "hold", "paused_from", "follow_up_at", "recur_at", "episode")),
        pausing=False,
    )


def run_from_events(session: Session, id: str) -> HandlerRun | None:
    run, cause = _folded(session, id, evolve_run)
    if run and cause:
        return altered(run, status="failed", due_at=None, version=versions(session, [id])[id])
    return run


def lagging(
    session: Session, table: str, ids: list[str], found: Mapping[str, Job | HandlerRun | None]
) -> list[str]:
    """The streams that have no row, or one that was `found` at another version than they have."""
    rows = session.execute(
        "SELECT originator_id, max(originator_version), count(id) FROM rl_events "
        f"LEFT JOIN {table} ON id = originator_id WHERE originator_id = ANY(?) GROUP BY 1",
        ids,
    )
    return [
        id
        for id, version, has_row in rows
        if not has_row or ((one := found.get(id)) and one.version != version)
    ]


def mend_job(session: Session, id: str, changes: Changes | None) -> Job | None:
    """A writer, which has `changes`, also replaces the job's row, so that it is met only once."""
    job = job_from_events(session, id)
    if changes is None:
        return job
    state = session.value("SELECT state FROM rl_jobs WHERE id = ?", id)
    if job:
        changes.replace_job(job, counted_as=state if state in list(State) else job.state)
    else:
        session.later("DELETE FROM rl_jobs WHERE id = ?", id)
    if job or state:
        _report(id)
    return job


def mend_run(session: Session, id: str, changes: Changes | None) -> HandlerRun | None:
    run = run_from_events(session, id)
    if changes is None:
        return run
    if run:
        changes.runs[id] = run
    else:
        session.later("UPDATE rl_handler_runs SET due_at = NULL WHERE id = ?", id)
    _report(run.origin.job_id if run else id)
    return run


def footprint_of(session: Session, ids: Collection[str]) -> tuple[Footprint, bool]:
    """What these streams added to the totals, and whether all their events could be counted."""
    try:
        return Footprint((id, e) for id in ids for e in events_of(session, id)), True
    except (DamagedEvent, IllegalMove):
        return Footprint((id, e) for id in ids for e in sound_events(session, id)), False


def sound_events(session: Session, id: str) -> Iterator[Event]:
    """A stream's events, up to the first that is damaged."""
    jobs: dict[str, Job] = {}
    runs: dict[str, HandlerRun] = {}
    with suppress(DamagedEvent, IllegalMove):
        for event in events_of(session, id):
            Changes().apply(id, event, jobs, runs)
            yield event


def _folded(
    session: Session, id: str, fold: Callable[[T | None, Event], T]
) -> tuple[T | None, str | None]:
    """The state as far as the events lead, and why they lead no further."""

    def as_far_as_sound(events: Iterator[Event]) -> tuple[T | None, str | None]:
        state = None
        try:
            for event in events:
                state = fold(state, event)
        except DamagedEvent as error:
            return state, error.cause
        except IllegalMove as error:
            return state, str(error)
        return state, None

    return replay(session, id, as_far_as_sound) or (None, None)


def _report(job_id: str) -> None:
    reason = "it could not be read, and is now what its events tell; run `retryledger verify`"
    log("warning", "store", "load", job=job_id, decision="damaged", reason=reason)


def _has_job_events(session: Session, id: str) -> bool:
    topics = session.execute("SELECT DISTINCT topic FROM rl_events WHERE originator_id = ?", id)
    return any(str(topic).rpartition(".v")[0] in _JOB_TYPES for (topic,) in topics)


def _named_by_row(session: Session, id: str) -> Job | None:
    """As much of a job as its row tells. The version is known only for a first try."""
    sql = (
        "SELECT kind, coalesce(long_url, url_key), key, tag, state, snapshot "
        f"FROM {session.schema}.rl_jobs WHERE id = ?"
    )
    if not (rows := "rl_jobs" in session.tables() and session.execute(sql, id)):
        return None
    kind, url, key, tag, state, snapshot = rows[0]
    version = EVENTS_TO_FOLD.get(snapshot, 0)
    return altered(
        _stand_in(id), kind=kind, url=url, key=key, tag=tag, state=state, version=version
    )


def _stand_in(id: str) -> Job:
    """A job whose first event is lost still needs a row, or nobody could see or purge it."""
    return Job(
        id=id,
        kind=DEFAULT_KIND,
        url=_NOWHERE + id,
        state=State.FAILED,
        version=0,
        updated_at=EPOCH,
        requeued_at=EPOCH,
        due_at=EPOCH,
    )
