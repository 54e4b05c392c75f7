"""One transaction: jobs are loaded, events appended, and everything written together."""

from collections.abc import Collection, Iterable
from datetime import datetime
from typing import Any, NamedTuple, cast

from retryledger.adapters.store.backends.base import Session
from retryledger.adapters.store.event_mapper import Entry
from retryledger.adapters.store.snapshots import load_jobs, load_runs, write_changes
from retryledger.adapters.store.tables import BLOBS
from retryledger.domain.commands.step import Step
from retryledger.domain.events import Event, HandlerScheduled
from retryledger.domain.handler_run import HandlerRun, run_id
from retryledger.domain.job import Job
from retryledger.domain.time import to_micros
from retryledger.projections.projector import Changes, Row

_PAGE = 2000
_LARGE_BLOB = 65_536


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
        self._writing = writing
        self.journal: list[Appended] = []
        """The job events of this transaction, in order."""
        self.last_stored: Entry | None = None
        self._jobs: dict[str, Job] = {}
        self._runs: dict[str, HandlerRun] = {}
        self._stored: list[Entry] = []
        self._blobs: dict[tuple[str, str], Row] = {}
        self._changes = Changes()

    def jobs(self, ids: Collection[str]) -> dict[str, Job]:
        """Those of the jobs that exist, as this transaction has left them so far."""
        self._jobs |= load_jobs(self.session, {id for id in ids if id not in self._jobs})
        return {id: self._jobs[id] for id in ids if id in self._jobs}

    def job(self, id: str) -> Job | None:
        return self._jobs.get(id) or self.jobs([id]).get(id)

    def adopt(self, jobs: dict[str, Job]) -> None:
        """Take jobs that the caller knows to be current, to save loading them."""
        self._jobs = jobs | self._jobs

    def runs(self, ids: Collection[str]) -> dict[str, HandlerRun]:
        self._runs |= load_runs(self.session, {id for id in ids if id not in self._runs})
        return {id: self._runs[id] for id in ids if id in self._runs}

    def events(
        self, id: str, *, after: int | None = None, upto: int | None = None
    ) -> Iterable[Event]:
        """Raises StoreError on reaching an event that is damaged."""
        while True:
            count = 0
            for entry in self.session.events.get(id, gt=after, lte=upto, limit=_PAGE):
                yield cast(Entry, entry).event
                after, count = entry.originator_version, count + 1
            if count < _PAGE:
                return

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
            "SELECT job_id, ref, data FROM rl_blobs WHERE job_id IN (?*) AND ref || '' IN (?*)",
            [job_id for job_id, _ in pairs],
            list({ref for _, ref in pairs}),
        )
        found = {(job_id, ref): bytes(data) for job_id, ref, data in rows}
        return found | {pair: self._blobs[pair][-1] for pair in pairs if pair in self._blobs}

    def blob(self, job_id: str, ref: str | None) -> bytes | None:
        data = self.session.value(
            "SELECT data FROM rl_blobs WHERE job_id = ? AND ref = ?", job_id, ref
        )
        return None if data is None else bytes(data)

    def flush(self) -> None:
        """Write what is buffered, so that queries see it. The commit comes later."""
        if self._stored:
            for start in range(0, len(self._stored), _PAGE):
                self.session.events.put(cast(Any, self._stored[start : start + _PAGE]))
            write_changes(self.session, self._changes)
            self.last_stored = self._stored[-1]
            self._stored, self._changes = [], Changes()
        # The driver copies all that one statement binds, so each large blob gets its own.
        rows = self._blobs.values()
        self.session.upsert(BLOBS, [row for row in rows if len(row[-1]) <= _LARGE_BLOB])
        for row in rows:
            if len(row[-1]) > _LARGE_BLOB:
                self.session.upsert(BLOBS, [row])
        self._blobs = {}

    def _store(self, id: str, event: Event) -> None:
        self._stored.append(Entry(id, event.version, event))
