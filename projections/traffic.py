"""What was sent, as tables: each submission, and the totals by URL and by day."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from functools import lru_cache
from operator import attrgetter
from typing import Any

from retryledger.domain import events as ev
from retryledger.domain.job import Claim, Job
from retryledger.domain.outcomes import FAILURES, Outcome, Reply
from retryledger.domain.time import to_micros
from retryledger.domain.urls import ID, host_of, route
from retryledger.projections.read_models import DAILY, OBSERVED, REFUSALS, SUBMISSIONS, URL_COUNTS
from retryledger.projections.submission import Submission, is_url
from retryledger.projections.tables import Row, Statement, Table, url_key

_OWN_JOB = ""  # as a submission's `work`, which spares storing the job's id twice
DETAILS = tuple(
    f"CASE work WHEN '{_OWN_JOB}' THEN job_id ELSE work END" if name == "work" else f'"{name}"'
    for name in Submission._fields[2:]
)
"""The SQL for what a stored submission shares with a logged one, apart from its time and job.

Names are quoted because PostgreSQL takes a bare `user` for the name of the current role.
"""
PURGED = "purged"
"""The label under which the `submissions` counter holds those that are only counts now."""
AUDIT = "audit"
"""The counter that only audits read. Unlike the metrics' counters, it falls with a purge."""
UNANSWERED = frozenset({Outcome.TIMEOUT, Outcome.CONNECTION, Outcome.CLAIM_EXPIRED})
"""After these, nobody on our side can tell whether the request arrived."""
FURTHER = ("polls", "redirects", "resends")
"""The requests that a submission leads to, which a server counts like any other."""
SUMS = (*FURTHER, "unreached")
"""The last is for a request that got no connection, and so is in no server's count."""

# The columns of a submission that was ours to send, rather than one that a log showed.
_CLAIMED = SUBMISSIONS.only(
    *("job_id", "at", "seq", "url", "host", "route", "endpoint", "method", "payload", "site"),
    *("forced", "kind", "tag", "attempt", "work", "imported", "calls"),
    *("outcome", "failed", "status", "duration", "retry_after", "cause", "wait", *SUMS),
)
_NO_FURTHER = (0,) * len(SUMS)
_POLLING = (ev.Accepted, ev.PollStarted, ev.Polled)
_RETRIED = (ev.RetryScheduled, ev.Deferred)
# Not validated, since making the validator would slow the start of every command.
_NO_REPLY_YET = Reply.model_construct(outcome=Outcome.UNKNOWN)
_STILL_PENDING = Reply.model_construct(outcome=Outcome.PENDING)
# A sighting has every detail but the kind, which is its event's.
_AFTER_KIND = attrgetter(*Submission._fields[4:])
# Distinct URLs are a running total, since counting the rows would make every audit scan. A URL is
# new if all its submissions are those that were just added, and gone if it has none left.
_COUNT_URLS = (
    "INSERT INTO rl_counters AS t SELECT 'urls', '', '', ? * count(*) FROM rl_url_counts "
    "WHERE url_key = ANY(?) AND submissions + 0 = ? "
    "ON CONFLICT (metric, kind, label) DO UPDATE SET value = t.value + excluded.value"
)


class Traffic:
    """The rows that one batch of events writes to these tables."""

    def __init__(self) -> None:
        self.counters: Counter[tuple[str, str, str]] = Counter()
        """What to add to `rl_counters`, by metric, kind and label."""
        self._urls: defaultdict[str, list[int]] = defaultdict(lambda: [0, 0, 0])
        self._daily: list[Row] = []
        self._claimed: dict[tuple[str, int], Row] = {}
        self._further: dict[tuple[str, int], list[int]] = {}
        self._sighted: dict[tuple[str, int], Row] = {}
        self._observed: dict[tuple[str, str], list[Any]] = {}
        self._refusals: list[Row] = []
        self._gone: list[tuple[str, int, int]] = []
        """The keys of submissions that never left, or that a wrong import stored."""

    def job_event(self, before: Job, event: ev.Event, job: Job) -> None:
        if job.guarded and isinstance(event, ev.Joined | ev.Reported):
            self._unclaimed_event(event, job)
        elif type(event) is not ev.LateReply:
            self._claim_event(before, event, job)

    def other_event(self, stream: str, event: ev.Event) -> None:
        if isinstance(event, ev.Observed):
            self._seen(stream, event)
        elif isinstance(event, ev.Retracted):
            self._retracted(stream, event)
        elif isinstance(event, ev.DayPurged):
            self._day_purged(stream, event)

    def rows(self) -> Iterator[tuple[Table, list[Row]]]:
        further = self._further.get
        yield _CLAIMED, [(*row, *further(key, _NO_FURTHER)) for key, row in self._claimed.items()]
        yield SUBMISSIONS, list(self._sighted.values())
        yield DAILY, self._daily
        yield URL_COUNTS, [(url_key(url), url, *n) for url, n in self._urls.items() if any(n)]
        yield OBSERVED, [tuple(row) for row in self._observed.values()]
        yield REFUSALS, self._refusals

    def statements(self) -> Iterator[Statement]:
        for key in self._gone:
            yield "DELETE FROM rl_submissions WHERE job_id = ? AND at = ? AND seq = ?", key
        by_added = defaultdict(list)
        for url, (added, *_) in self._urls.items():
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
        version, at = event.version, event.at
        if isinstance(event, ev.Reported):
            if event.late:
                return
            version, at = event.joined or version, event.sent_at
        sent = Claim(
            version=version,
            at=at,
            url=job.url,
            token=None,
            due_at=at,
            method=event.method,
            site=event.site,
        )
        if version == event.version:
            self._started(job, sent)
        if isinstance(event, ev.Reported):
            wait = (event.due_at - event.at).total_seconds() if event.due_at else None
            self._ended(job, sent, event.reply, wait)

    def _claim_event(self, before: Job, event: ev.Event, job: Job) -> None:
        reply: Reply | None = vars(event).get("reply")  # pydantic is slow to say that there is none
        if job.claim and type(event) is ev.Reclaimed:
            if before.last_reply:
                self._tally(job.kind, job.claim.url, before.last_reply.outcome, 0, ended=-1)
            self._write(
                job, job.claim, _STILL_PENDING if job.claim.poll_deadline else _NO_REPLY_YET
            )
        elif job.claim and not before.claim:
            self._started(job, job.claim)
        elif job.claim and type(event) in _POLLING:
            self._write(job, job.claim, _STILL_PENDING)
            if reply:
                self._led_to(job, job.claim, reply)
                if _left(reply) and not reply.connected:
                    self._add_further(job, job.claim, "polls", -1)
            else:
                self._add_further(job, job.claim, "polls", 1)
        elif before.claim and reply:
            wait = (job.due_at - event.at).total_seconds() if type(event) in _RETRIED else None
            self._ended(job, before.claim, reply, wait)

    def _started(self, job: Job, claim: Claim) -> None:
        self._tally(job.kind, claim.url, _NO_REPLY_YET.outcome, 1)
        self.counters["submissions", job.kind, "forced" if claim.forced else "sent"] += 1
        if claim.endpoint:
            self.counters["endpoints", job.kind, host_of(claim.endpoint)] += 1
        self._write(job, claim, _NO_REPLY_YET)

    def _ended(self, job: Job, claim: Claim, reply: Reply, wait: float | None) -> None:
        if claim.poll_deadline is None and not _left(reply):
            self._tally(job.kind, claim.url, _NO_REPLY_YET.outcome, -1)
            self.counters["unsent", job.kind, ""] += 1
            self.counters[AUDIT, job.kind, "unsent forced" if claim.forced else "unsent"] += 1
            self._gone.append((job.id, to_micros(claim.at), claim.version))
            return
        self._tally(job.kind, claim.url, reply.outcome, 0, ended=1)
        self.counters["outcomes", job.kind, reply.outcome] += 1
        self._write(job, claim, reply, wait)
        self._led_to(job, claim, reply)
        if not reply.connected and _left(reply) and reply.outcome in UNANSWERED:
            self._add_further(job, claim, "unreached", 1)

    def _led_to(self, job: Job, claim: Claim, reply: Reply) -> None:
        if reply.redirects:
            self._add_further(job, claim, "redirects", reply.redirects)
        if reply.resends:
            self._add_further(job, claim, "resends", reply.resends)
        if not _left(reply):  # a poll, which was counted as it began
            self._add_further(job, claim, "polls", -1)

    def _add_further(self, job: Job, claim: Claim, name: str, count: int) -> None:
        counts = self._further.setdefault((job.id, claim.version), list(_NO_FURTHER))
        counts[SUMS.index(name)] += count
        self._tally_further(job.kind, claim.url, name, count)
        self.counters[name, job.kind, ""] += max(0, count)

    def _tally_further(self, kind: str, url: str, name: str, count: int) -> None:
        self._urls[url][2] += count if name in FURTHER else -count
        self.counters[AUDIT, kind, name] += count

    def _tally(self, kind: str, url: str, outcome: str, sent: int, ended: int = 0) -> None:
        """Add to the totals so many submissions, and so many endings with this outcome."""
        counts = self._urls[url]
        counts[0] += sent
        if outcome in FAILURES:
            counts[1] += ended
            if outcome in UNANSWERED:
                self.counters[AUDIT, kind, "unanswered"] += ended
        if sent and is_folded(url):
            self.counters[AUDIT, kind, "folded"] += sent

    def _write(self, job: Job, claim: Claim, reply: Reply, wait: float | None = None) -> None:
        url, failed = claim.url, reply.outcome in FAILURES
        endpoint = claim.endpoint and host_of(claim.endpoint)
        attempt = job.episode.submissions if job.episode else None
        payload = claim.payload and claim.payload[:8]  # enough to tell one job's payloads apart
        cause = (reply.detail or None) if failed else None
        self._claimed[job.id, claim.version] = (
            job.id, to_micros(claim.at), claim.version, url, *_host_and_route(url), endpoint,
            claim.method, payload, claim.site, int(claim.forced), job.kind, job.tag, attempt,
            _OWN_JOB, 0, 1, str(reply.outcome), int(failed), reply.status, reply.duration,
            reply.retry_after, cause, wait,
        )  # fmt: skip

    def _seen(self, job_id: str, event: ev.Observed) -> None:
        kind, imported = event.kind, int(not event.guarded)
        alike: Counter[tuple[str, str]] = Counter()
        for seq, seen in enumerate(event.sightings, event.first):
            url, failed = seen.url, int(seen.outcome in FAILURES)
            host, folded = _host_and_route(url)
            self._sighted[job_id, seq] = (
                job_id, to_micros(seen.at), seq, host, None, folded, None, failed, imported, 0,
                url, kind, *_AFTER_KIND(seen), *_NO_FURTHER,
            )  # fmt: skip
            alike[url, seen.outcome] += seen.calls
            if not seen.calls:  # a message is no submission, but its stream must be found
                self._observe(job_id, url, event, 1)
        for (url, outcome), calls in alike.items():
            self._tally(kind, url, outcome, calls, ended=calls)
            self._observe(job_id, url, event, calls)
            self.counters["submissions", kind, "imported" if imported else "sent"] += calls
            if event.guarded:
                self.counters["outcomes", kind, outcome] += calls
        for number, held in enumerate(event.refusals):
            url, metric = held.url, "refusals" if held.enforced else "would_refuse"
            self.counters[metric, kind, held.reason] += held.count
            if held.succeeded:
                self.counters["observed_successes", kind, held.reason] += held.succeeded
            self._refusals.append((
                job_id, event.version, number, to_micros(held.at), kind, url, *_host_and_route(url),
                held.site, held.reason, int(held.enforced), held.count, held.succeeded,
            ))  # fmt: skip
            self._observe(job_id, url, event, 0)

    def _retracted(self, job_id: str, event: ev.Retracted) -> None:
        calls = event.calls
        self.counters["submissions", event.kind, "imported"] -= calls * len(event.sightings)
        for seq, at, url, outcome in event.sightings:
            self._gone.append((job_id, to_micros(at), seq))
            self._tally(event.kind, url, outcome, -calls, ended=-calls)
            self._observe(job_id, url, event, -1)

    def _observe(self, id: str, url: str, event: ev.Observed | ev.Retracted, added: int) -> None:
        row = self._observed.setdefault((id, url), [id, url_key(url), event.kind, 0, 0])
        row[3:] = event.version, row[4] + added

    def _day_purged(self, stream: str, event: ev.DayPurged) -> None:
        url, kind = event.url, event.kind
        day = (stream, to_micros(event.day), kind, url, *_host_and_route(url), event.tag)
        further = {outcome: counts for outcome, *counts in event.further}
        for outcome, count in event.outcomes:
            led_to = [
                *further.get(outcome, [0, 0, 0]),
                dict(event.unreached).get(outcome, 0),
            ]
            self._daily.append((*day, outcome, count, *led_to))
            self._tally(kind, url, outcome, count, ended=count)
            self.counters["submissions", kind, PURGED] += count
            for name, more in zip(SUMS, led_to, strict=True):
                self._tally_further(kind, url, name, more)


def is_folded(url: str) -> bool:
    """Whether it stands for many URLs, whose calls a guard counted together."""
    return ID in url or url.endswith(("/*", "?*"))


def _left(reply: Reply) -> bool:
    return reply.left and reply.unsent != "local"


@lru_cache(maxsize=4096)
def _host_and_route(url: str) -> tuple[str, str | None]:
    """The route is None where it would only repeat the URL."""
    found = route(url) if is_url(url) else url
    return host_of(url), None if found == url else found
