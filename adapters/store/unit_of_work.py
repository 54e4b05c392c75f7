"""One transaction: jobs are loaded, events appended, and everything written together."""

from collections.abc import Collection, Iterable
from datetime import datetime
from typing import Any, NamedTuple, cast

from pydantic import TypeAdapter

from retryledger.adapters.logger import log
from retryledger.adapters.store import salvage
from retryledger.adapters.store.backends.base import Session
from retryledger.adapters.store.blobs import as_bytes
from retryledger.adapters.store.event_mapper import PAGE, Entry, events_of
from retryledger.adapters.store.snapshots import T, load, write_changes
from retryledger.adapters.store.tables import BLOBS
from retryledger.domain.commands.step import Step
from retryledger.domain.events import Event, HandlerScheduled
from retryledger.domain.evolve import altered
from retryledger.domain.handler_run import HandlerRun, run_id
from retryledger.domain.job import Job
from retryledger.domain.states import State
from retryledger.domain.time import to_micros
from retryledger.projections.projector import JOB_SNAPSHOT, RUN_SNAPSHOT, Changes, Row

_LARGE_BLOB = 65_536
_STATES = {state.value: state for state in State}


class Appended(NamedTuple):
    before: Job | None
    event: Event
    job: Job


class Transaction:
    def __init__(self, session: Session, now: datetime, *, writing: bool) -> None:
        self.session = session
        self.now = now
        self.trust_snapshots = True
        """False after a version conflict, which a snapshot that lags its events would cause."""
        self.writing = writing
        self.journal: list[Appended] = []
        """The job events of this transaction, in order."""
        self.last_stored: Entry | None = None
        self._jobs: dict[str, Job] = {}
        self._runs: dict[str, HandlerRun] = {}
        self._stored: list[Entry] = []
        self._blobs: dict[tuple[str, str], Row] = {}
        self._changes = Changes()
        self._at_commit: list[tuple[str, tuple[Any, ...]]] = []
        self.busy: set[str] = set()

    def lock(self, space: str, names: Iterable[str]) -> None:
        """Wait for these names, and hold them until the commit."""

    def try_lock(self, space: str, names: Iterable[str]) -> set[str]:
        """Hold those of the names that are free, and return them."""
        return set(names)

    def at_commit(self, sql: str, *params: Any) -> None:
        self._at_commit.append((sql, params))

    def expect(self, count: int, sql: str, *params: Any) -> None:
        """Run the transaction again if, at its commit, the query gives another count."""

    def jobs(self, ids: Collection[str], *, wait: bool = True) -> dict[str, Job]:
        """Those of the jobs that exist, as this transaction has left them so far."""
        if wanted := {id for id in ids if id not in self._jobs}:
            for id, job in self._load(JOB_SNAPSHOT, "rl_jobs", wanted).items():
                if found := job or self._mend_job(id):
                    self._jobs[id] = found
        return {id: self._jobs[id] for id in ids if id in self._jobs}

    def job(self, id: str) -> Job | None:
        return self._jobs.get(id) or self.jobs([id]).get(id)

    def adopt(self, jobs: dict[str, Job]) -> None:
        """Take jobs that the caller knows to be current, to save loading them."""
        if self.trust_snapshots:
            self._jobs = jobs | self._jobs

    def runs(self, ids: Collection[str], *, wait: bool = True) -> dict[str, HandlerRun]:
        if wanted := {id for id in ids if id not in self._runs}:
            for id, run in self._load(RUN_SNAPSHOT, "rl_handler_runs", wanted).items():
                if found := run or self._mend_run(id):
                    self._runs[id] = found
        return {id: self._runs[id] for id in ids if id in self._runs}

    def events(
        self, id: str, *, after: int | None = None, upto: int | None = None
    ) -> Iterable[Event]:
        """Raises StoreError on reaching an event that is damaged."""
        return events_of(self.session.events, id, after, upto)

    def append(self, step: Step) -> Step:
        id, last = step.job.id, step.events[-1] if step.events else None
        for event in step.events:
            before = self.job(id) if event.version > 1 else None
            self._jobs[id] = self._changes.job_event(
                before, event, step.job if event is last else None
            )
            self.journal.append(Appended(before, event, self._jobs[id]))
            self._store(id, event)
        return step

    def schedule(self, event: HandlerScheduled) -> None:
        self.append_to_run(run_id(event), event)

    def append_to_run(self, id: str, event: Event) -> HandlerRun:
        self._runs[id] = self._changes.run_event(self._runs.get(id), event)
        self._store(id, event)
        return self._runs[id]

    def observe(self, id: str, event: Event) -> None:
        """Append to a stream that is neither a job nor a handler's run."""
        self._changes.apply(id, event, {}, {})
        self._store(id, event)

    def put_blob(self, job_id: str, ref: str, role: str, data: bytes) -> None:
        self._blobs[job_id, ref] = (job_id, ref, role, to_micros(self.now), data)

    def blobs(self, wanted: Collection[tuple[str, str | None]]) -> dict[tuple[str, str], bytes]:
        """By job id and reference. Those that were erased are missing."""
        pairs = {(job_id, ref) for job_id, ref in wanted if ref}
        if not pairs:
            return {}
        # With one list to probe the key by, the other only filters; `|| ''` keeps it so.
        rows = self.session.execute(
            "SELECT job_id, ref, data FROM rl_blobs WHERE job_id = ANY(?) AND ref || '' = ANY(?)",
            [job_id for job_id, _ in pairs],
            list({ref for _, ref in pairs}),
        )
        found = {(job_id, ref): as_bytes(data) for job_id, ref, data in rows}
        return found | {pair: self._blobs[pair][-1] for pair in pairs if pair in self._blobs}

    def blob(self, job_id: str, ref: str | None) -> bytes | None:
        data = self.session.value(
            "SELECT data FROM rl_blobs WHERE job_id = ? AND ref = ?", job_id, ref
        )
        return None if data is None else as_bytes(data)

    def flush(self) -> None:
        """Write what is buffered, so that queries see it. The commit comes later."""
        if self._stored or self._changes.lanes or self._changes.runs:
            write_changes(self.session, self._changes, also=self._write_events_and_small_blobs)
            self.last_stored = self._stored[-1] if self._stored else self.last_stored
            self._stored, self._changes = [], Changes()
        else:
            self._write_events_and_small_blobs()
        # The driver copies all that it has yet to send, so each large blob goes by itself.
        for row in self._blobs.values():
            if len(row[-1]) > _LARGE_BLOB:
                self.session.upsert(BLOBS, [row])
        self._blobs = {}
        while self._at_commit:
            sql, params = self._at_commit.pop(0)
            self.session.execute(sql, *params)

    def _write_events_and_small_blobs(self) -> None:
        for start in range(0, len(self._stored), PAGE):
            self.session.events.put(cast(Any, self._stored[start : start + PAGE]))
        rows = self._blobs.values()
        self.session.upsert(BLOBS, [row for row in rows if len(row[-1]) <= _LARGE_BLOB])

    def _load(self, adapter: TypeAdapter[T], table: str, ids: set[str]) -> dict[str, T | None]:
        """None stands for a snapshot that is damaged."""
        found = load(self.session, adapter, table, ids)
        if not self.trust_snapshots:
            for id, version in salvage.versions(self.session, ids).items():
                if getattr(found.get(id), "version", None) != version:
                    found[id] = None
        return found

    def _mend_job(self, id: str) -> Job | None:
        job = salvage.job_from_events(self.session, id)
        if not self.writing:
            return job
        rows = self.session.execute("SELECT kind, host, state FROM rl_jobs WHERE id = ?", id)
        if job is None and not rows:
            return None
        before = None
        for kind, host, state in rows:
            self._changes.lanes.add((kind, host))
            before = job and altered(job, kind=kind, state=_STATES.get(state, job.state))
        if job:
            self._changes.job_replaced(before, job)
        else:
            self.session.execute("DELETE FROM rl_jobs WHERE id = ?", id)
        _report(id, mended=job is not None)
        return job

    def _mend_run(self, id: str) -> HandlerRun | None:
        run = salvage.run_from_events(self.session, id)
        if self.writing:
            if run:
                self._changes.runs[id] = run
            else:
                self.session.execute("UPDATE rl_handler_runs SET due_at = NULL WHERE id = ?", id)
            _report(run.origin.job_id if run else id, mended=run is not None)
        return run

    def _store(self, id: str, event: Event) -> None:
        self._stored.append(Entry(id, event.version, event))


def _report(job_id: str, *, mended: bool) -> None:
    outcome = "was made again from its events" if mended else "has no events to make it from"
    reason = f"a snapshot was damaged, and {outcome}; run `retryledger verify`"
    log("warning", "store", "load", job=job_id, decision="damaged", reason=reason)
