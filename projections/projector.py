"""Events in, rows out. Live writes, rebuilds, checks and purges all use it, and so agree."""

from collections import Counter, defaultdict
from collections.abc import Iterator

from retryledger.domain import events as ev
from retryledger.domain.evolve import RULES, evolve
from retryledger.domain.handler_run import HandlerRun, evolve_run
from retryledger.domain.job import Episode, Job
from retryledger.domain.text import printable
from retryledger.domain.time import to_micros
from retryledger.domain.urls import host_of
from retryledger.projections import queue, snapshot
from retryledger.projections.read_models import COUNTERS, EPISODES, HANDLER_RUNS, JOBS, KINDS, LINES
from retryledger.projections.tables import Row, Statement, Table, url_key
from retryledger.projections.traffic import Traffic

JOB_EVENTS = frozenset({ev.Created, *RULES})
HANDLER_EVENTS = (ev.HandlerScheduled, ev.HandlerStarted, ev.HandlerFinished)

# Most events change only these. SQLite writes an index again if an update names its column.
_PROGRESS = JOBS.only(
    *("id", "state", "hold", "send_at", "tend_at", "updated_at", "priority", "waits"),
    *("reason", "submissions", "last_outcome", "last_status", "snapshot"),
)


class Changes:
    """The rows that a batch of events writes, merged so that each is written once."""

    def __init__(self) -> None:
        self.runs: dict[str, HandlerRun] = {}
        self._jobs: dict[str, Job] = {}
        self._stored: dict[str, Job | None] = {}
        """Each of those jobs as its row has it, or None if the whole row is to be written."""
        self._counters: Counter[tuple[str, str, str]] = Counter()
        self._kinds: defaultdict[str, list[int]] = defaultdict(lambda: [0, 0])
        self._episodes: dict[tuple[str, int], Row] = {}
        self._traffic = Traffic()
        self._lines = queue.Lines()

    def apply(
        self, stream: str, event: ev.Event, jobs: dict[str, Job], runs: dict[str, HandlerRun]
    ) -> None:
        """Project any event. `jobs` and `runs` hold each as it was before, and are updated."""
        if type(event) in JOB_EVENTS:
            before = jobs.get(stream)
            jobs[stream] = evolve(before, event)
            self.job_event(before, event, jobs[stream])
        elif isinstance(event, HANDLER_EVENTS):
            runs[stream] = self.run_event(runs.get(stream), event)
        elif isinstance(event, ev.Purged):
            self._counters.update({(m, kind, label): n for m, kind, label, n in event.counters})
        else:
            self._traffic.other_event(stream, event)

    def job_event(self, before: Job | None, event: ev.Event, job: Job) -> None:
        """`job` is what the event made of `before`."""
        self._jobs[job.id] = job
        self._stored.setdefault(job.id, before)
        self._count(job, before.state if before else None)
        if job.ordering_key is not None or (before and before.ordering_key is not None):
            self._lines.job_event(before, event, job)
        if before is None:
            self._kinds[job.kind][1] += type(event) is ev.Created and event.configured
            return
        self._traffic.job_event(before, event, job)
        if (last := before.episode) and not (job.episode and job.episode.number == last.number):
            self._episodes[job.id, last.number] = _episode_row(job.id, last)
        if type(event) is ev.Deferred:
            self._counters["deferrals", job.kind, event.hold] += 1

    def replace_job(self, job: Job, counted_as: str | None) -> None:
        """Write a damaged job's row with no event. The totals have it in that state, or in none."""
        self._jobs[job.id], self._stored[job.id] = job, None
        self._count(job, counted_as)

    def run_event(self, before: HandlerRun | None, event: ev.Event) -> HandlerRun:
        run = evolve_run(before, event)
        self.runs[run.id] = run
        if isinstance(event, ev.HandlerFinished):
            self._counters["handlers", run.origin.kind, event.status] += 1
        return run

    def rows(self) -> Iterator[tuple[Table, list[Row]]]:
        """To insert, or to replace those with the same key."""
        whole, progress = [], []
        for id, job in self._jobs.items():
            if (stored := self._stored[id]) and _has_same_names(stored, job):
                progress.append(_progress(job))
            else:
                whole.append(_progress(job) + _names(job))
        yield JOBS, whole
        yield _PROGRESS, progress
        yield KINDS, [(name, *counts) for name, counts in self._kinds.items()]
        yield EPISODES, list(self._episodes.values())
        yield HANDLER_RUNS, [_run_row(run) for run in self.runs.values()]
        yield LINES, self._lines.rows()
        yield from self._traffic.rows()
        counters = self._counters.copy()
        counters.update(self._traffic.counters)
        yield COUNTERS, [(m, kind, str(label), n) for (m, kind, label), n in counters.items()]

    def statements(self) -> Iterator[Statement]:
        """To run after all rows and events are written, while no other writer can commit."""
        yield from self._traffic.statements()
        yield from self._lines.statements()

    def _count(self, job: Job, counted_as: str | None) -> None:
        if counted_as is None:
            self._kinds[job.kind][0] += 1
        elif counted_as == job.state:
            return
        else:
            self._counters["jobs", job.kind, counted_as] -= 1
        self._counters["jobs", job.kind, job.state] += 1


def _progress(job: Job) -> Row:
    # Workers find jobs by these two times, and a guarded job is never theirs to send.
    send_at, tend_at = (None, None) if job.guarded else (job.send_at, job.tend_at)
    reply = job.last_reply
    return (
        job.id,
        str(job.state),
        "paused" if job.paused else job.hold,
        send_at and to_micros(send_at),
        tend_at and to_micros(tend_at),
        to_micros(job.updated_at),
        job.priority,
        send_at and queue.waits(job),
        printable(job.reason) if job.reason else None,
        job.submissions,
        reply and str(reply.outcome),
        reply and reply.status,
        snapshot.dump_job(job),
    )


def _names(job: Job) -> Row:
    """The rest of a job's row."""
    short = url_key(job.url)
    host = host_of(_sent_to(job), with_default_port=True)
    long_url = None if short == job.url else job.url
    key = job.key and printable(job.key)  # PostgreSQL refuses a NUL
    return job.kind, short, long_url, host, key, job.tag, int(job.guarded)


def _has_same_names(before: Job, job: Job) -> bool:
    return before.url == job.url and before.tag == job.tag and _sent_to(before) == _sent_to(job)


def _sent_to(job: Job) -> str:
    return job.claim.url if job.claim else job.url


def _episode_row(job_id: str, episode: Episode) -> Row:
    return (
        job_id,
        episode.number,
        to_micros(episode.started_at),
        episode.submissions,
        episode.failures,
        episode.ended_at and to_micros(episode.ended_at),
        episode.ending,
    )


def _run_row(run: HandlerRun) -> Row:
    due_at = run.due_at and to_micros(run.due_at)
    return run.id, run.origin.job_id, run.origin.kind, due_at, snapshot.dump(run)
