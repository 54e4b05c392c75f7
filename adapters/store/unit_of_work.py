"""One transaction: jobs are loaded, events appended, and everything written together.

A writer locks each job and handler run that it loads. Of two that create the same one, the second
to commit fails on the version of its event and is run again.
"""

from collections.abc import Callable, Collection, Iterable, Iterator
from datetime import datetime
from functools import partial
from typing import Any, NamedTuple, TypeVar

from retryledger.adapters.store import event_store, salvage
from retryledger.adapters.store.backends.base import Session
from retryledger.adapters.store.event_store import StreamEvent, as_bytes
from retryledger.adapters.store.snapshots import first_events_later, read_jobs
from retryledger.adapters.store.tables import BLOBS
from retryledger.domain.commands.step import Step
from retryledger.domain.events import Event, HandlerScheduled
from retryledger.domain.evolve import evolve
from retryledger.domain.handler_run import HandlerRun, run_id
from retryledger.domain.job import Job
from retryledger.domain.time import to_micros, utc
from retryledger.projections.projector import Changes
from retryledger.projections.snapshot import dump_job, load
from retryledger.projections.tables import Row

R = TypeVar("R")
T = TypeVar("T", Job, HandlerRun)

# A new job has one blob. An old one may have thousands, so only its first is looked at.
_FIRST_PAYLOADS = (
    "SELECT job_id, ref, data FROM unnest(?::text[]) id, "
    "LATERAL (SELECT * FROM rl_blobs WHERE job_id = id LIMIT 1) first WHERE role = 'payload'"
)


class Appended(NamedTuple):
    before: Job | None
    event: Event
    job: Job


class Transaction:
    def __init__(
        self,
        session: Session,
        clock: Callable[[], datetime] | None,
        secret: bytes,
        *,
        writing: bool,
    ) -> None:
        self.session = session
        self.secret = secret
        self.writing = writing
        self.trust_snapshots = True
        """False after a version conflict, which a snapshot that lags its events would cause."""
        self.journal: list[Appended] = []
        """The job events of this transaction, in order."""
        self.busy: set[str] = set()
        """The jobs and runs that were asked for without waiting, and that another writer has."""
        self._clock = clock
        self._now: datetime | None = None
        self._jobs: dict[str, Job] = {}
        self._runs: dict[str, HandlerRun] = {}
        self._blobs: dict[tuple[str, str], Row] = {}
        self._payloads: Callable[[], list[Row]] = list
        self._changes: Changes | None = None
        self._projected = 0
        """How much of the journal has been turned into rows."""
        self._unwritten: list[StreamEvent] = []
        self._last: StreamEvent | None = None
        self._shared_writes: list[Callable[[], object]] = []
        self._at_commit: list[Callable[[], object]] = []

    @property
    def now(self) -> datetime:
        """The store's time. It moves on whenever this transaction has waited for a lock."""
        if self._now is None:
            stored = self.session.now()
            self._now = utc(self._clock()) if self._clock else stored
        return self._now

    def lock(self, space: str, names: Iterable[str]) -> None:
        """Wait for these names, and hold them until the commit. Read what they guard afterwards."""
        self._lock(space, list(names), wait=True)

    def try_lock(self, space: str, names: Iterable[str]) -> set[str]:
        """Hold those of the names that are free, and return them."""
        return self._lock(space, list(names), wait=False)

    def at_commit(self, sql: str, *params: Any) -> None:
        """Run a statement after the events are written, while no other writer can commit."""
        self._at_commit.append(partial(self.session.later, sql, *params))

    def expect(self, number: int, sql: str, *params: Any) -> None:
        """Run the transaction again if, at its commit, the query gives another number."""
        if self.session.parallel:  # plain SQL has no better way to raise an error
            self.at_commit(f"SELECT 1 / (({sql}) = ?)::int", *params, number)

    def jobs(
        self, ids: Collection[str], *, wait: bool = True, known: Iterable[Job] = ()
    ) -> dict[str, Job]:
        """Those of the jobs that exist, as this transaction has left them so far.

        A job that the caller has `known` from an earlier commit is read again only if it changed.
        """
        return self.jobs_later(ids, wait=wait, known=known)()

    def jobs_later(
        self, ids: Collection[str], *, wait: bool = True, known: Iterable[Job] = ()
    ) -> Callable[[], dict[str, Job]]:
        """Like `jobs`, but the query shares a round trip with the next."""
        session, held, earlier = self.session, self._jobs, {job.id: job for job in known}
        wanted = list({id for id in ids if id not in held})
        taken = self._take("rl_jobs", "id, snapshot, updated_at", wanted, wait)
        # Only to save a round trip. Otherwise they are read once it is clear which are needed.
        unknown = [id for id in wanted if id not in earlier] if session.parallel else []
        first_events = first_events_later(session, unknown)

        def loaded() -> dict[str, Job]:
            found: dict[str, Job | None] = {}
            unread = []
            for id, snapshot, updated_at in taken():
                job = earlier.get(id)
                if job and to_micros(job.updated_at) == updated_at and dump_job(job) == snapshot:
                    found[id] = job
                elif id not in held:
                    unread.append((id, snapshot))
            found |= read_jobs(session, unread, first_events())
            self._hold(held, "rl_jobs", wanted, found, salvage.mend_job)
            return {id: held[id] for id in ids if id in held}

        return loaded

    def job(self, id: str) -> Job | None:
        return self._jobs.get(id) or self.jobs([id]).get(id)

    def runs(self, ids: Collection[str], *, wait: bool = True) -> dict[str, HandlerRun]:
        held, wanted = self._runs, list({id for id in ids if id not in self._runs})
        rows = self._take("rl_handler_runs", "id, snapshot", wanted, wait)()
        found = {id: load(HandlerRun, id, snapshot) for id, snapshot in rows}
        self._hold(held, "rl_handler_runs", wanted, found, salvage.mend_run)
        return {id: held[id] for id in ids if id in held}

    def replay(self, id: str, fold: Callable[[Iterator[Event]], R]) -> R | None:
        """What `fold` makes of all a stream's stored events. Raises StoreError on a damaged one."""
        return event_store.replay(self.session, id, fold)

    def events(
        self, id: str, *, after: int | None = None, upto: int | None = None
    ) -> Iterator[Event]:
        """Raises StoreError on reaching an event that is damaged."""
        yield from event_store.events_of(self.session, id, after, upto)
        for stream, version, event in self._unwritten:
            if stream == id and (after or 0) < version and (upto is None or version <= upto):
                yield event

    def append(self, step: Step) -> Step:
        if events := step.events:
            id, last = step.job.id, events[-1]
            before = self.job(id) if events[0].version > 1 else None
            for event in events:
                job = step.job if event is last else evolve(before, event)
                self.journal.append(Appended(before, event, job))
                self._unwritten.append(StreamEvent(id, event.version, event))
                before = job
            self._jobs[id] = job
        return step

    def schedule(self, event: HandlerScheduled) -> None:
        self.append_to_run(run_id(event), event)

    def append_to_run(self, id: str, event: Event) -> HandlerRun:
        self._runs[id] = self._changed().run_event(self._runs.get(id), event)
        self._unwritten.append(StreamEvent(id, event.version, event))
        return self._runs[id]

    def observe(self, id: str, event: Event) -> None:
        """Append to a stream that is neither a job nor a handler's run."""
        self._changed().apply(id, event, {}, {})
        self._unwritten.append(StreamEvent(id, event.version, event))

    def put_blob(self, job_id: str, ref: str, role: str, data: bytes) -> None:
        self._blobs[job_id, ref] = (job_id, ref, role, to_micros(self.now), data)

    def expect_payloads(self, job_ids: list[str]) -> None:
        """Fetch the payloads of those that are new with the next query, so `blobs` need not ask."""
        if self.session.parallel and job_ids:
            self._payloads = self.session.later(_FIRST_PAYLOADS, job_ids)

    def blobs(self, wanted: Collection[tuple[str, str | None]]) -> dict[tuple[str, str], bytes]:
        """By job id and reference. Those that were erased are missing."""
        pairs = {(job_id, ref) for job_id, ref in wanted if ref}
        found = {row[:2]: row[2] for row in self._payloads() if row[:2] in pairs}
        found |= {pair: self._blobs[pair][-1] for pair in pairs & self._blobs.keys()}
        if lacking := pairs - found.keys():
            rows = self.session.execute(
                "SELECT job_id, ref, data FROM rl_blobs "
                "WHERE job_id = ANY(?) AND job_id || ref = ANY(?)",
                [job_id for job_id, _ in lacking],
                [job_id + ref for job_id, ref in lacking],
            )
            found |= {(job_id, ref): data for job_id, ref, data in rows}
        return {pair: as_bytes(data) for pair, data in found.items()}

    def blob(self, job_id: str, ref: str | None) -> bytes | None:
        return self.blobs([(job_id, ref)]).get((job_id, ref or ""))

    def flush(self) -> None:
        """Write the rows of this transaction's own streams, so that its queries see them.

        Beside other writers, events and shared rows such as counters wait for the commit.
        """
        # Sorted, so that two writers of the same new jobs do not deadlock.
        self.session.upsert(BLOBS, [row for _, row in sorted(self._blobs.items())])
        self._blobs = {}
        # In one loop here, which is quicker than projecting each amid the caller's other work.
        for before, event, job in self.journal[self._projected :]:
            self._changed().job_event(before, event, job)
        self._projected = len(self.journal)
        if self._changes:
            self._shared_writes.append(write_own(self.session, self._changes))
            self._changes = None
        if not self.session.parallel:
            self._write_shared()

    def finish(self) -> StreamEvent | None:
        """Write all that is left, ready for the commit, and return the last event."""
        self.flush()
        self.session.take_turn()
        self._write_shared()
        for write in self._at_commit:
            write()
        return self._last

    def _write_shared(self) -> None:
        if self._unwritten:
            event_store.append(self.session, self._unwritten)
            self._last, self._unwritten = self._unwritten[-1], []
        while self._shared_writes:
            self._shared_writes.pop(0)()

    def _changed(self) -> Changes:
        if self._changes is None:
            self._changes = Changes()
        return self._changes

    def _lock(self, space: str, names: list[str], *, wait: bool) -> set[str]:
        if not (self.session.parallel and names):
            return set(names)
        self._now = None
        return self.session.lock(space, names, wait=wait)

    def _take(
        self, table: str, columns: str, ids: list[str], wait: bool
    ) -> Callable[[], list[Row]]:
        """Ask for these rows. A writer locks them, or else notes those that are `busy`."""
        session, sql = self.session, f"SELECT {columns} FROM {table} WHERE id = ANY(?)"
        if not (ids and session.parallel):
            return session.later(sql, ids) if ids else list
        if wait:
            self._now = None
            return session.later(f"{sql} ORDER BY id{session.FOR_UPDATE}", ids)
        rows = session.later(sql + session.SKIP_LOCKED, ids)

        def taken() -> list[Row]:
            if skipped := list(set(ids).difference(row[0] for row in rows())):
                existing = session.execute(f"SELECT id FROM {table} WHERE id = ANY(?)", skipped)
                self.busy.update(id for (id,) in existing)
            return rows()

        return taken

    def _hold(
        self,
        held: dict[str, T],
        table: str,
        wanted: list[str],
        found: dict[str, T | None],
        mend: Callable[[Session, str, Changes | None], T | None],
    ) -> None:
        """Keep what was found, and make anew from its events whatever is damaged."""
        self.busy.difference_update(found)
        if wanted and not self.trust_snapshots:
            found |= dict.fromkeys(salvage.lagging(self.session, table, wanted, found))
        for id, one in found.items():
            if one is None and id not in held:
                one = mend(self.session, id, self._changed() if self.writing else None)
            if one:
                held.setdefault(id, one)


def write_own(session: Session, changes: Changes) -> Callable[[], None]:
    """Write the rows that belong to one stream each. Call the result for those that are shared."""
    rows = list(changes.rows())
    session.upsert_all(write for write in rows if write[0].stream_column)

    def write_shared() -> None:
        session.upsert_all(write for write in rows if not write[0].stream_column)
        for sql, params in changes.statements():
            session.later(sql, *params)

    return write_shared
