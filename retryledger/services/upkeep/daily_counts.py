"""What stays of the histories that a purge deletes: counts for audits, and the metrics."""

from base64 import b64decode, b64encode
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from retryledger.adapters.store import erasing, salvage
from retryledger.adapters.store.backends.base import Session
from retryledger.adapters.store.queries import purgeable
from retryledger.adapters.store.unit_of_work import Transaction
from retryledger.domain.events import DayPurged, Event, Purged
from retryledger.domain.job import Job
from retryledger.domain.time import DAY, from_micros
from retryledger.domain.urls import digest, host_of
from retryledger.projections.footprint import Footprint
from retryledger.projections.submission import Submission

_DAY = int(DAY) * 1_000_000
_METRICS = digest("purged")
_MARK_BYTES = 4


class Day(NamedTuple):
    kind: str
    url: str
    tag: str | None
    start: int

    @property
    def stream(self) -> str:
        return digest("day", self.kind, self.url, self.tag or "", str(self.start))


@dataclass
class DayCounts:
    outcomes: dict[str, list[int]] = field(default_factory=dict)
    """For each outcome: the submissions, and the polls, redirects and resends that they led to."""
    unreached: Counter[str] = field(default_factory=Counter)
    marks: bytearray = field(default_factory=bytearray)

    def add(self, outcome: str, *numbers: int | None) -> None:
        before = self.outcomes.get(outcome, [0] * len(numbers))
        self.outcomes[outcome] = [a + (b or 0) for a, b in zip(before, numbers, strict=True)]

    def include(self, earlier: DayPurged) -> None:
        for outcome, submissions in earlier.outcomes:
            self.add(outcome, submissions, 0, 0, 0)
        for outcome, *further in earlier.further:
            self.add(outcome, 0, *further)
        self.unreached.update(dict(earlier.unreached))
        self.marks += b64decode(earlier.marks)


def of_rows(
    rows: Iterable[purgeable.PurgedSubmission], jobs: Sequence[Job]
) -> dict[Day, DayCounts]:
    """A job counts under its tag even if that came later, so that purging the tag finds it all."""
    by_id = {job.id: job for job in jobs}
    days: defaultdict[Day, DayCounts] = defaultdict(DayCounts)
    for sent in rows:
        if sent.calls == 0:  # a log's message, which no audit counts
            continue
        job = by_id.get(sent.stream)
        guarded = job.guarded if job else not sent.imported
        url = _origin(sent.url) if guarded else sent.url
        counts = days[Day(sent.kind, url, job.tag if job else None, sent.at - sent.at % _DAY)]
        counts.add(sent.outcome, sent.calls or 1, sent.polls, sent.redirects, sent.resends)
        counts.unreached[sent.outcome] += sent.unreached or 0
        if sent.imported:
            counts.marks += _mark(sent.stream, sent)
    return days


def leave(transaction: Transaction, days: dict[Day, DayCounts], gone: Footprint) -> None:
    """Add to the events that stand for purged histories, by replacing them."""
    session, now = transaction.session, transaction.now
    earlier = _standing(session, [_METRICS, *(day.stream for day in days)])
    replaced = Footprint(earlier.items())
    versions = salvage.versions(session, [_METRICS, *(day.stream for day in days)])
    erasing.delete_streams(session, list(versions), replaced)
    for day, counts in days.items():
        if isinstance(before := earlier.get(day.stream), DayPurged):
            counts.include(before)
        outcomes = sorted(counts.outcomes.items())
        event = DayPurged(
            version=versions.get(day.stream, 0) + 1,
            at=now,
            day=from_micros(day.start),
            kind=day.kind,
            url=day.url,
            tag=day.tag,
            outcomes=tuple((outcome, numbers[0]) for outcome, numbers in outcomes),
            further=tuple((outcome, a, b, c) for outcome, (_, a, b, c) in outcomes if a or b or c),
            unreached=tuple(sorted((+counts.unreached).items())),
            marks=b64encode(counts.marks).decode(),
        )
        transaction.observe(day.stream, event)
    lasting = gone.lasting_counters() + replaced.lasting_counters()
    counters = tuple(sorted((*name, value) for name, value in lasting.items()))
    version = versions.get(_METRICS, 0) + 1
    transaction.observe(_METRICS, Purged(version=version, at=now, counters=counters))


def not_yet_counted(
    transaction: Transaction, streams: dict[str, list[Submission]]
) -> dict[str, list[Submission]]:
    """Of the rows of a log, by their stream, those that no earlier import and purge has counted."""
    session = transaction.session
    if not session.execute("SELECT 1 FROM rl_daily LIMIT 1"):
        return streams
    days = {_day_of(row) for rows in streams.values() for row in rows}
    counted: Counter[bytes] = Counter()
    for event in _standing(session, [day.stream for day in days]).values():
        marks = b64decode(event.marks) if isinstance(event, DayPurged) else b""
        counted.update(marks[n : n + _MARK_BYTES] for n in range(0, len(marks), _MARK_BYTES))

    def is_new(stream: str, row: Submission) -> bool:
        mark = _mark(stream, row)
        if is_counted := counted[mark] > 0:
            counted[mark] -= 1
        return not is_counted

    return {id: [row for row in rows if is_new(id, row)] for id, rows in streams.items()}


def _day_of(row: Submission) -> Day:
    return Day(row.kind, row.url, None, row.at - row.at % _DAY)


def _standing(session: Session, ids: Iterable[str]) -> dict[str, Event]:
    existing = salvage.versions(session, list(ids))
    return {id: event for id in existing for event in salvage.sound_events(session, id)}


def _mark(stream: str, row: Submission | purgeable.PurgedSubmission) -> bytes:
    """Enough to know the request again, and too little to tell anything about it."""
    parts = (stream, str(row.at), row.method or "", row.client or "")
    return bytes.fromhex(digest(*parts, length=2 * _MARK_BYTES))


def _origin(url: str) -> str:
    """A program's own calls name its users in paths and queries, so only their host is kept."""
    return f"{url.partition('://')[0]}://{host_of(url)}/*" if "://" in url else url
