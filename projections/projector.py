"""Events in, rows out. Live appends and rebuilds both go through here."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from datetime import datetime
from functools import lru_cache
from operator import attrgetter
from typing import Any

from pydantic import TypeAdapter

from retryledger.domain import events as ev
from retryledger.domain.evolve import evolve
from retryledger.domain.handler_run import HandlerRun, evolve_run
from retryledger.domain.job import Claim, Job
from retryledger.domain.outcomes import FAILURES, Outcome, Reply
from retryledger.domain.time import to_micros
from retryledger.domain.urls import host_of
from retryledger.projections import read_models
from retryledger.projections.read_models import Table, url_key
from retryledger.projections.submission import Submission

Row = tuple[Any, ...]

JOB_SNAPSHOT = TypeAdapter(Job)
RUN_SNAPSHOT = TypeAdapter(HandlerRun)

HANDLER_EVENTS = (ev.HandlerScheduled, ev.HandlerStarted, ev.HandlerFinished)
_NO_REPLY_YET = Reply(outcome=Outcome.UNKNOWN)
_STILL_PENDING = Reply(outcome=Outcome.PENDING)
# A sighting has every detail but the kind, which is its event's.
_AFTER_KIND = attrgetter(*read_models.DETAILS[2:])


class Changes:
    """The rows that a batch of events writes, merged so that each is written once."""

    def __init__(self) -> None:
        self.jobs: dict[str, Job] = {}
        self.runs: dict[str, HandlerRun] = {}
        self.lanes: set[tuple[str, str]] = set()
        self.urls: defaultdict[str, list[int]] = defaultdict(lambda: [0, 0])
        self.counters: Counter[tuple[str, str, str]] = Counter()
        self.retracted: defaultdict[str, list[tuple[int, int]]] = defaultdict(list)
        """For each imported job, the time and number of the submissions to delete."""
        self._moved: set[str] = set()
        self._kinds: defaultdict[str, list[int]] = defaultdict(lambda: [0, 0])
        self._daily: list[Row] = []
        self._submissions: dict[tuple[str, int], Row] = {}
        self._episodes: dict[tuple[str, int], Row] = {}
        self._observed: dict[tuple[str, str], list[Any]] = {}
        self._refusals: list[Row] = []

    def apply(
        self, stream: str, event: ev.Event, jobs: dict[str, Job], runs: dict[str, HandlerRun]
    ) -> None:
        """Project any event. `jobs` and `runs` hold each as it was before, and are updated."""
        if isinstance(event, ev.Observed | ev.Retracted):
            self.observed(stream, event)
        elif isinstance(event, ev.DayPurged):
            self._day_purged(stream, event)
        elif isinstance(event, ev.Purged):
            self.counters.update({(m, kind, label): n for m, kind, label, n in event.counters})
        elif isinstance(event, HANDLER_EVENTS):
            runs[stream] = self.run_event(runs.get(stream), event)
        else:
            jobs[stream] = self.job_event(jobs.get(stream), event)

    def job_replaced(self, before: Job | None, job: Job) -> None:
        """Write a job's row with no event, as is needed when its history is damaged."""
        self.jobs[job.id] = job
        self._moved.add(job.id)
        self.counters["jobs", job.kind, job.state] += 1
        self.lanes.add((job.kind, _lane(job)))
        if before is None:
            self._kinds[job.kind][0] += 1
        else:
            self.counters["jobs", before.kind, before.state] -= 1
            self.lanes.add((before.kind, _lane(before)))

    def job_event(self, before: Job | None, event: ev.Event, job: Job | None = None) -> Job:
        """`job` is the job after the event, if the caller has folded it already."""
        job = job or evolve(before, event)
        self.jobs[job.id] = job
        if before is None or before.state != job.state:
            self.counters["jobs", job.kind, job.state] += 1
        self.lanes.add((job.kind, _lane(job)))
        if before is None:
            self._kinds[job.kind][0] += 1
            self._kinds[job.kind][1] += isinstance(event, ev.Created) and event.configured
            return job
        if before.url != job.url or (before.claim and before.claim.url != job.url):
            self.lanes.add((job.kind, _lane(before)))
            self._moved.add(job.id)
        if before.state != job.state:
            self.counters["jobs", job.kind, before.state] -= 1
        # An open episode is in the job's snapshot.
        if job.episode and job.episode.ending and not (before.episode and before.episode.ending):
            e = job.episode
            self._episodes[job.id, e.number] = (
                *(job.id, e.number, to_micros(e.started_at), e.submissions, e.failures),
                *(_micros(e.ended_at), e.ending),
            )
        if isinstance(event, ev.Deferred):
            self.counters["deferrals", job.kind, event.hold] += 1
        if job.guarded and isinstance(event, ev.Joined | ev.Reported):
            self._unclaimed_event(event, job)
        elif not isinstance(event, ev.LateReply):
            self._claim_event(before, event, job)
        return job

    def _unclaimed_event(self, event: ev.Joined | ev.Reported, job: Job) -> None:
        """A guarded job's request that has no claim of its own."""
        version, at, reply, wait = event.version, event.at, _NO_REPLY_YET, None
        if isinstance(event, ev.Reported):
            if event.late:
                return
            version, at, reply = event.joined or version, event.sent_at, event.reply
            wait = (event.due_at - event.at).total_seconds() if event.due_at else None
            self.urls[job.url][1] += reply.outcome in FAILURES
            self.counters["outcomes", job.kind, reply.outcome] += 1
        if version == event.version:
            self.urls[job.url][0] += 1
            self.counters["submissions", job.kind, "sent"] += 1
        sent = Claim(
            version=version, at=at, url=job.url, token=None, due_at=at, method=event.method
        )
        self._submission(job, sent, reply, wait)

    def _claim_event(self, before: Job, event: ev.Event, job: Job) -> None:
        reply: Reply | None = vars(event).get("reply")  # pydantic is slow to say that there is none
        if reply and reply.redirects:
            self.counters["redirects", job.kind, ""] += reply.redirects
        if job.claim and not before.claim:
            self.urls[job.url][0] += 1
            self.counters["submissions", job.kind, "forced" if job.claim.forced else "sent"] += 1
            if job.claim.endpoint:
                self.counters["endpoints", job.kind, _host(job.claim.endpoint)] += 1
            self._submission(job, job.claim, _NO_REPLY_YET)
        elif job.claim and isinstance(event, ev.Accepted | ev.PollStarted | ev.Polled):
            self.counters["polls", job.kind, ""] += isinstance(event, ev.PollStarted)
            self._submission(job, job.claim, _STILL_PENDING)
        elif before.claim and reply:
            self.urls[before.claim.url][1] += reply.outcome in FAILURES
            self.counters["outcomes", job.kind, reply.outcome] += 1
            retried = isinstance(event, ev.RetryScheduled | ev.Deferred)
            wait = (job.due_at - event.at).total_seconds() if retried else None
            self._submission(job, before.claim, reply, wait)

    def _submission(self, job: Job, held: Claim, reply: Reply, wait: float | None = None) -> None:
        failed = reply.outcome in FAILURES
        sent = Submission(
            at=to_micros(held.at),
            job=job.id,
            url=held.url,
            kind=job.kind,
            method=held.method,
            outcome=reply.outcome.value,
            status=reply.status,
            duration=reply.duration,
            retry_after=reply.retry_after,
            payload=held.payload,
            cause=(reply.detail or None) if failed else None,
            work=job.id,
            attempt=job.episode.submissions if job.episode else None,
            wait=wait,
        )
        self._submissions[job.id, held.version] = (
            job.id, sent.at, held.version, _host(held.url), held.endpoint and _host(held.endpoint),
            job.tag, int(failed), 0, int(held.forced), held.polls, held.redirects + reply.redirects,
            *sent[2:],
        )  # fmt: skip

    def run_event(self, before: HandlerRun | None, event: ev.Event) -> HandlerRun:
        run = evolve_run(before, event)
        self.runs[run.id] = run
        if isinstance(event, ev.HandlerFinished):
            self.counters["handlers", run.origin.kind, event.status] += 1
        return run

    def observed(self, job_id: str, event: ev.Observed | ev.Retracted) -> None:
        if isinstance(event, ev.Retracted):
            self._retracted(job_id, event)
            return
        kind, imported = event.kind, int(not event.guarded)
        self.counters["submissions", kind, "imported" if imported else "sent"] += len(
            event.sightings
        )
        if event.guarded:
            self.counters.update(("outcomes", kind, seen.outcome) for seen in event.sightings)
        for number, refused in enumerate(event.refusals):
            url, metric = refused.url, "refusals" if refused.enforced else "would_refuse"
            self.counters[metric, kind, refused.reason] += refused.count
            self._refusals.append((
                job_id, event.version, number, to_micros(refused.at), kind, url, _host(url),
                refused.reason, int(refused.enforced), refused.count,
            ))  # fmt: skip
            row = self._observed.setdefault((job_id, url), [job_id, url_key(url), kind, 0, 0])
            row[3] = event.version
        for url, group in _by_url(event).items():
            host, failures = _host(url), 0
            for seq, seen in group:
                failed = int(seen.outcome in FAILURES)
                failures += failed
                self._submissions[job_id, seq] = (
                    job_id, to_micros(seen.at), seq, host, None, None, failed, imported, 0, 0, 0,
                    url, kind, *_AFTER_KIND(seen),
                )  # fmt: skip
            self.urls[url][0] += len(group)
            self.urls[url][1] += failures
            row = self._observed.setdefault((job_id, url), [job_id, url_key(url), kind, 0, 0])
            row[3:] = event.version, row[4] + len(group)

    def _retracted(self, job_id: str, event: ev.Retracted) -> None:
        self.counters["submissions", event.kind, "imported"] -= len(event.sightings)
        for seq, at, url, outcome in event.sightings:
            self.retracted[job_id].append((to_micros(at), seq))
            self.urls[url][0] -= 1
            self.urls[url][1] -= outcome in FAILURES
            row = self._observed.setdefault((job_id, url), [job_id, url_key(url), event.kind, 0, 0])
            row[3:] = event.version, row[4] - 1

    def _day_purged(self, stream: str, event: ev.DayPurged) -> None:
        url, kind = event.url, event.kind
        for outcome, count in event.outcomes:
            day = to_micros(event.day)
            self._daily.append((stream, day, kind, url, _host(url), event.tag, outcome, count))
            self.urls[url][0] += count
            self.urls[url][1] += count * (outcome in FAILURES)
            self.counters["submissions", kind, read_models.PURGED] += count

    def rows(self) -> Iterator[tuple[Table, list[Row]]]:
        yield from self.job_rows()
        yield from self.other_rows()

    def job_rows(self) -> Iterator[tuple[Table, list[Row]]]:
        yield read_models.JOBS, [_job_row(self.jobs[id]) for id in self._moved]
        yield (
            read_models.JOBS_IN_PLACE,
            [_job_row(j) for j in self.jobs.values() if j.id not in self._moved],
        )

    def other_rows(self) -> Iterator[tuple[Table, list[Row]]]:
        yield (
            read_models.LANES,
            [(*lane, None) for lane in self.lanes],
        )  # the store fills in the time
        yield read_models.KINDS, [(name, *counts) for name, counts in self._kinds.items()]
        yield read_models.SUBMISSIONS, list(self._submissions.values())
        yield read_models.DAILY, self._daily
        yield read_models.URL_COUNTS, [(url_key(u), u, *n) for u, n in self.urls.items() if any(n)]
        yield read_models.EPISODES, list(self._episodes.values())
        yield (
            read_models.COUNTERS,
            [(m, k, str(label), n) for (m, k, label), n in self.counters.items()],
        )
        yield read_models.HANDLER_RUNS, [_run_row(run) for run in self.runs.values()]
        yield read_models.OBSERVED, [tuple(row) for row in self._observed.values()]
        yield read_models.REFUSALS, self._refusals


def _by_url(event: ev.Observed) -> dict[str, list[tuple[int, ev.Sighting]]]:
    """The sightings, each with its place in the job's whole history."""
    groups = defaultdict(list)
    for numbered in enumerate(event.sightings, event.first):
        groups[numbered[1].url].append(numbered)
    return groups


def _lane(job: Job) -> str:
    return _host_port(job.claim.url if job.claim else job.url)


def _job_row(job: Job) -> Row:
    # Workers find jobs by these two times, and a guarded job is never theirs to send.
    due = (None, None) if job.guarded else (_micros(job.send_at), _micros(job.tend_at))
    return (
        *(job.id, job.kind, url_key(job.url), _lane(job), job.state.value),
        *("paused" if job.paused else job.hold, *due),
        *(to_micros(job.updated_at), job.tag, int(job.guarded)),
        JOB_SNAPSHOT.serializer.to_json(job, exclude_defaults=True).decode(),
    )


def _run_row(run: HandlerRun) -> Row:
    snapshot = RUN_SNAPSHOT.dump_json(run, exclude_defaults=True).decode()
    return run.id, run.origin.job_id, run.origin.kind, _micros(run.due_at), snapshot


def _micros(moment: datetime | None) -> int | None:
    return None if moment is None else to_micros(moment)


@lru_cache(maxsize=4096)
def _host(url: str) -> str:
    return host_of(url)


@lru_cache(maxsize=4096)
def _host_port(url: str) -> str:
    return host_of(url, with_default_port=True)
