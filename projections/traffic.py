"""What was sent, as tables: each submission, and the totals by URL and by day."""

from collections import defaultdict
from collections.abc import Iterator
from functools import lru_cache
from operator import attrgetter
from typing import Any, get_args

from retryledger.domain import events as ev
from retryledger.domain.job import Claim, Job
from retryledger.domain.outcomes import FAILURES, Outcome, Reply
from retryledger.domain.time import to_micros
from retryledger.domain.urls import host_of
from retryledger.projections.submission import Submission
from retryledger.projections.tables import Projection, Row, Statement, Table, url_key


def _column(name: str) -> str:
    annotation = Submission.__annotations__[name]
    held = next(iter(get_args(annotation)), annotation)
    types: dict[object, str] = {str: "text", int: "bigint", float: "double precision"}
    return f'"{name}" {types[held]}'


DETAILS = tuple(f'"{name}"' for name in Submission._fields[2:])
"""The columns that a stored submission shares with a logged one, apart from its time and job.

They are quoted because PostgreSQL takes a bare `user` for the name of the current role.
"""
PURGED = "purged"
"""The label under which the `submissions` counter holds those that are only counts now."""

SUBMISSIONS = Table(
    "submissions",
    f"""
    job_id text,
    at bigint,
    seq bigint,
    host text,      -- of the job's URL
    endpoint text,  -- the host that the request went to, if its kind sent it elsewhere
    tag text,       -- the job's tag at the time
    failed bigint,
    imported bigint,
    forced bigint,
    polls bigint,
    redirects bigint,
    {", ".join(map(_column, Submission._fields[2:]))}
    """,
    key="job_id, at, seq",
    indexes=("(at)",),
)
# What remains of submissions that were purged by age.
DAILY = Table(
    "daily",
    """
    id text,
    day bigint,  -- a midnight in UTC
    kind text,
    url text,
    host text,
    tag text,
    outcome text,
    submissions bigint
    """,
    key="id, day, outcome",
    sums=("submissions",),
)
URL_COUNTS = Table(
    "url_counts",
    "url_key text, url text, submissions bigint, failures bigint",
    key="url_key",
    indexes=("(submissions DESC, url_key)",),
    sums=("submissions", "failures"),
)
# The streams of imported and guarded requests.
OBSERVED = Table(
    "observed",
    "id text, url_key text, kind text, version bigint, sightings bigint",
    key="id, url_key",
    indexes=("(url_key)",),
    sums=("sightings",),
)
# Calls that guards refused, counted in batches.
REFUSALS = Table(
    "refusals",
    """
    id text,
    version bigint,
    number bigint,
    at bigint,
    kind text,
    url text,
    host text,
    reason text,
    enforced bigint,  -- 0 if the guard only observed, so that the calls went
    calls bigint
    """,
    key="id, version, number",
    indexes=("(at)",),
)

_NO_REPLY_YET = Reply(outcome=Outcome.UNKNOWN)
_STILL_PENDING = Reply(outcome=Outcome.PENDING)
# A sighting has every detail but the kind, which is its event's.
_AFTER_KIND = attrgetter(*Submission._fields[4:])
# Distinct URLs are a running total, since counting the rows would make every audit scan. A URL is
# new if all its submissions are those that were just added, and gone if it has none left.
_COUNT_URLS = (
    "INSERT INTO rl_counters AS t SELECT 'urls', '', '', ? * count(*) FROM rl_url_counts "
    "WHERE url_key = ANY(?) AND submissions + 0 = ? "
    "ON CONFLICT (metric, kind, label) DO UPDATE SET value = t.value + excluded.value"
)


class Traffic(Projection):
    tables = (SUBMISSIONS, DAILY, URL_COUNTS, OBSERVED, REFUSALS)

    def __init__(self) -> None:
        super().__init__()
        self.urls: defaultdict[str, list[int]] = defaultdict(lambda: [0, 0])
        self._daily: list[Row] = []
        self._submissions: dict[tuple[str, int], Row] = {}
        self._observed: dict[tuple[str, str], list[Any]] = {}
        self._refusals: list[Row] = []
        self._gone: list[tuple[str, int, int]] = []
        """The keys of imported submissions that were taken back."""

    def job_event(self, before: Job | None, event: ev.Event, job: Job) -> None:
        if job.guarded and isinstance(event, ev.Joined | ev.Reported):
            self._unclaimed_event(event, job)
        elif before and not isinstance(event, ev.LateReply):
            self._claim_event(before, event, job)

    def other_event(self, stream: str, event: ev.Event) -> None:
        if isinstance(event, ev.Observed):
            self._seen(stream, event)
        elif isinstance(event, ev.Retracted):
            self._retracted(stream, event)
        elif isinstance(event, ev.DayPurged):
            self._day_purged(stream, event)

    def rows(self) -> Iterator[tuple[Table, list[Row]]]:
        yield SUBMISSIONS, list(self._submissions.values())
        yield DAILY, self._daily
        yield URL_COUNTS, [(url_key(url), url, *n) for url, n in self.urls.items() if any(n)]
        yield OBSERVED, [tuple(row) for row in self._observed.values()]
        yield REFUSALS, self._refusals

    def statements(self) -> Iterator[Statement]:
        for key in self._gone:
            yield "DELETE FROM rl_submissions WHERE job_id = ? AND at = ? AND seq = ?", key
        by_added = defaultdict(list)
        for url, (added, _) in self.urls.items():
            if added:
                by_added[max(0, added)].append(url_key(url))
        for added, urls in by_added.items():
            yield _COUNT_URLS, (1 if added else -1, urls, added)
        if fewer := by_added.get(0):
            yield (
                "DELETE FROM rl_url_counts WHERE url_key = ANY(?) AND submissions + 0 = 0",
                (fewer,),
            )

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

    def _seen(self, job_id: str, event: ev.Observed) -> None:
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
            self._gone.append((job_id, to_micros(at), seq))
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
            self.counters["submissions", kind, PURGED] += count


def _by_url(event: ev.Observed) -> dict[str, list[tuple[int, ev.Sighting]]]:
    """The sightings, each with its place in the job's whole history."""
    groups = defaultdict(list)
    for numbered in enumerate(event.sightings, event.first):
        groups[numbered[1].url].append(numbered)
    return groups


@lru_cache(maxsize=4096)
def _host(url: str) -> str:
    return host_of(url)
