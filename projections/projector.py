"""Events in, rows out. Live appends and rebuilds both go through here."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import replace
from datetime import datetime

from retryledger.domain import events as ev
from retryledger.domain.evolve import RULES, evolve
from retryledger.domain.handler_run import HandlerRun, evolve_run
from retryledger.domain.job import Job
from retryledger.domain.time import to_micros
from retryledger.domain.urls import host_of
from retryledger.projections import queue, read_models
from retryledger.projections.snapshot import dump_job, dump_run
from retryledger.projections.tables import Row, Statement, Table, url_key

JOB_EVENTS = frozenset({ev.Created, *RULES})
HANDLER_EVENTS = (ev.HandlerScheduled, ev.HandlerStarted, ev.HandlerFinished)

# SQLite writes an index again if an update so much as names its column. Leaving these
# alone spares an eighth of what a worker writes.
_JOBS_IN_PLACE = replace(read_models.JOBS, fixed=("kind", "url_key", "tag"))


class Changes:
    """The rows that a batch of events writes, merged so that each is written once."""

    def __init__(self) -> None:
        self.jobs: dict[str, Job] = {}
        self.runs: dict[str, HandlerRun] = {}
        self._moved: set[str] = set()
        self._counters: Counter[tuple[str, str, str]] = Counter()
        self._kinds: defaultdict[str, list[int]] = defaultdict(lambda: [0, 0])
        self._episodes: dict[tuple[str, int], Row] = {}
        self._others = [projection() for projection in read_models.PROJECTIONS]

    def apply(
        self, stream: str, event: ev.Event, jobs: dict[str, Job], runs: dict[str, HandlerRun]
    ) -> None:
        """Project any event. `jobs` and `runs` hold each as it was before, and are updated."""
        if type(event) in JOB_EVENTS:
            jobs[stream] = self.job_event(jobs.get(stream), event)
        elif isinstance(event, HANDLER_EVENTS):
            runs[stream] = self.run_event(runs.get(stream), event)
        elif isinstance(event, ev.Purged):
            self._counters.update({(m, kind, label): n for m, kind, label, n in event.counters})
        else:
            for projection in self._others:
                projection.other_event(stream, event)

    def job_replaced(self, before: Job | None, job: Job) -> None:
        """Write a job's row with no event, as is needed when its history is damaged."""
        self.jobs[job.id] = job
        if before is None:
            self._kinds[job.kind][0] += 1
            self._counters["jobs", job.kind, job.state] += 1
            return
        if before.url != job.url or before.tag != job.tag:
            self._moved.add(job.id)
        if before.state != job.state:
            self._counters["jobs", job.kind, before.state] -= 1
            self._counters["jobs", job.kind, job.state] += 1

    def job_event(self, before: Job | None, event: ev.Event, job: Job | None = None) -> Job:
        """`job` is the job after the event, if the caller has folded it already."""
        job = job or evolve(before, event)
        self.job_replaced(before, job)
        for projection in self._others:
            projection.job_event(before, event, job)
        if before is None:
            self._kinds[job.kind][1] += isinstance(event, ev.Created) and event.configured
            return job
        # The latest episode is in the job's snapshot.
        if (e := before.episode) and not (job.episode and job.episode.number == e.number):
            self._episodes[job.id, e.number] = (
                *(job.id, e.number, to_micros(e.started_at), e.submissions, e.failures),
                *(_micros(e.ended_at), e.ending),
            )
        if type(event) is ev.Deferred:
            self._counters["deferrals", job.kind, event.hold] += 1
        return job

    def run_event(self, before: HandlerRun | None, event: ev.Event) -> HandlerRun:
        run = evolve_run(before, event)
        self.runs[run.id] = run
        if isinstance(event, ev.HandlerFinished):
            self._counters["handlers", run.origin.kind, event.status] += 1
        return run

    def rows(self) -> Iterator[tuple[Table, list[Row]]]:
        yield _JOBS_IN_PLACE, [_job_row(job) for job in self.jobs.values()]
        yield read_models.JOBS, [_job_row(self.jobs[id]) for id in self._moved]
        yield read_models.KINDS, [(name, *counts) for name, counts in self._kinds.items()]
        yield read_models.EPISODES, list(self._episodes.values())
        yield read_models.HANDLER_RUNS, [_run_row(run) for run in self.runs.values()]
        counters = self._counters.copy()
        for projection in self._others:
            yield from projection.rows()
            counters.update(projection.counters)
        yield read_models.COUNTERS, [(m, k, str(label), n) for (m, k, label), n in counters.items()]

    def statements(self) -> Iterator[Statement]:
        for projection in self._others:
            yield from projection.statements()


def _job_row(job: Job) -> Row:
    # Workers find jobs by these two times, and a guarded job is never theirs to send.
    send_at, tend_at = (None, None) if job.guarded else (job.send_at, job.tend_at)
    return (
        job.id,
        job.kind,
        url_key(job.url),
        host_of(job.claim.url if job.claim else job.url, with_default_port=True),
        job.state.value,
        "paused" if job.paused else job.hold,
        send_at and to_micros(send_at),
        tend_at and to_micros(tend_at),
        to_micros(job.updated_at),
        job.tag,
        int(job.guarded),
        job.priority,
        send_at and queue.waits(job),
        dump_job(job),
    )


def _run_row(run: HandlerRun) -> Row:
    return run.id, run.origin.job_id, run.origin.kind, _micros(run.due_at), dump_run(run)


def _micros(moment: datetime | None) -> int | None:
    return None if moment is None else to_micros(moment)
