"""Storing the calls that need no job. Healthy calls become counts, and totals stay exact.

A URL keeps its own count while its route has few, and whenever it fails or repeats. Other calls
are counted under their route, or under their host once that has too many routes.
"""

import time
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from datetime import UTC, date, datetime

from retryledger.adapters.store import guard_state
from retryledger.adapters.store.unit_of_work import Transaction
from retryledger.domain.events import Observed, Refusals, Sighting
from retryledger.domain.text import guarded_url
from retryledger.domain.time import DAY
from retryledger.domain.urls import digest, route
from retryledger.guarding.call import Call, Stop

MOST_WAITING = 50_000
_URLS_OF_A_ROUTE, _NAMES_OF_A_HOST = 10, 60
# A URL repeats if it is called this many times in this many seconds.
_FREQUENT, _WINDOW = 10, 60.0
_MOST_URLS, _MOST_STOPS = 10_000, 1_000
# Counts wait up to this many seconds to have this many calls each, so that a call costs few bytes.
_LONGEST_WAIT, _CALLS_A_COUNT = 10.0, 25
_PER_EVENT = 200


@dataclass(slots=True)
class Sent:
    """Calls that are like `call`, and are stored under one URL."""

    call: Call
    url: str
    work: str | None
    """Their id, if all that were sampled had the same."""
    first: float
    last: float
    calls: int = 0
    seconds: float = 0.0

    @classmethod
    def of(cls, call: Call) -> "Sent":
        return cls(call, call.url, call.id, call.started, call.started, 1, call.elapsed)

    def stored(self, secret: bytes) -> tuple[str, Sighting]:
        call, reply = self.call, self.call.reply
        assert reply
        return call.kind, Sighting(
            at=datetime.fromtimestamp(self.first, UTC),
            url=guarded_url(self.url, secret),
            outcome=reply.outcome.value,
            method=call.method,
            status=reply.status,
            site=call.site,
            duration=round(max(self.seconds, 0) / self.calls, 6),  # the clock may be put back
            retry_after=reply.retry_after,
            cause=reply.detail or None,
            work=self.work,
            calls=self.calls,
            span=round(self.last - self.first, 3) or None,
        )


@dataclass(slots=True)
class StoppedCalls:
    stop: Stop
    at: float
    calls: int = 0
    succeeded: int = 0

    def stored(self, secret: bytes) -> tuple[str, Refusals]:
        kind, url, site, reason, enforced = self.stop
        return kind, Refusals(
            at=datetime.fromtimestamp(self.at, UTC),
            url=guarded_url(url, secret),
            site=site,
            reason=reason,
            enforced=enforced,
            count=self.calls,
            succeeded=self.succeeded,
        )


class Counts:
    """Those that are not yet stored.

    Any thread may `add`, which does as little as it can. The rest is for the recorder's thread.
    """

    def __init__(self) -> None:
        self.dropped = 0
        """The calls for which there was no room."""
        self._calls: deque[tuple[Call, bool, str | None]] = deque()
        self._stops: deque[tuple[Stop, float, bool]] = deque(maxlen=MOST_WAITING)
        self._seen: dict[str, tuple[int, str | None]] = {}
        self._sent: dict[Hashable, Sent] = {}
        self._stopped: dict[Stop, StoppedCalls] = {}
        self._routes: dict[str, set[str]] = {}
        self._names: Counter[str] = Counter()
        self._day = self._lately = 0
        self._seen_since = self._stored_at = time.monotonic()

    def add(self, call: Call) -> None:
        """An id takes time to work out, so a URL's calls give theirs ever more rarely."""
        seen = self._seen
        count, work = seen.get(call.url) or (0, "")
        is_sampled = count.bit_count() == 1 if count else len(seen) < _NAMES_OF_A_HOST
        if is_sampled and work is not None:
            latest = call.identify() if call.method or call.key else None
            work = latest if work in ("", latest) else None
        seen[call.url] = count + 1, work
        if len(self._calls) < MOST_WAITING:
            self._calls.append((call, count >= _FREQUENT, work or None))
        else:
            self.dropped += 1

    def add_stop(self, stop: Stop, at: float, *, succeeded: bool = False) -> None:
        self._stops.append((stop, at, succeeded))

    def size(self) -> int:
        return len(self._calls) + sum(each.calls for each in list(self._sent.values()))

    def add_up(self) -> None:
        self._lately += len(self._calls) + len(self._stops)
        for _ in range(len(self._calls) if len(self._sent) < MOST_WAITING else 0):
            self._add_up(*self._calls.popleft())
        for _ in range(len(self._stops)):
            stop, at, succeeded = self._stops.popleft()
            if stop not in self._stopped and len(self._stopped) >= _MOST_STOPS:
                stop = stop._replace(url=f"{origin(stop.url)}/*")
            stopped = self._stopped.setdefault(stop, StoppedCalls(stop, at))
            stopped.calls += 1
            stopped.succeeded += succeeded
        if len(self._seen) >= _MOST_URLS or time.monotonic() - self._seen_since > _WINDOW:
            self._seen, self._seen_since = {}, time.monotonic()

    def are_due(self) -> bool:
        """Asked at each tick."""
        is_quiet, self._lately = not self._lately, 0
        is_dense = self.size() >= _CALLS_A_COUNT * len(self._sent) > 0
        return is_quiet or is_dense or time.monotonic() - self._stored_at >= _LONGEST_WAIT

    def store(self, write: Callable[[Callable[[Transaction], None]], object]) -> None:
        if self._sent or self._stopped:
            write(lambda t: store(t, [*self._sent.values(), *self._stopped.values()]))
        self._sent, self._stopped, self._stored_at = {}, {}, time.monotonic()

    def _add_up(self, call: Call, is_frequent: bool, work: str | None) -> None:
        assert call.reply
        url, at = call.url, call.started
        if not is_frequent and (url := self._name(url, at)) is not call.url:
            work = None
        like = call.kind, url, call.method, call.site, call.reply.status, at // 60
        if (sent := self._sent.get(like)) is None:
            sent = self._sent[like] = Sent(call, url, work, at, at)
        sent.calls += 1
        sent.seconds += call.elapsed
        if at > sent.last:
            sent.last = at
        elif at < sent.first:
            sent.first = at
        if work != sent.work:
            sent.work = None

    def _name(self, url: str, at: float) -> str:
        if at // DAY > self._day or len(self._routes) > _MOST_URLS:
            self._routes, self._names, self._day = {}, Counter(), int(at // DAY)
        folded = route(url)
        if "?" in url and "{id}" not in folded:
            folded += "?*"
        urls = self._routes.get(folded)
        if urls is not None and (url in urls or len(urls) >= _URLS_OF_A_ROUTE):
            return url if url in urls else folded
        host = origin(folded)
        if self._names[host] >= _NAMES_OF_A_HOST:
            return f"{host}/*" if urls is None else folded
        self._names[host] += 1
        self._routes.setdefault(folded, set()).add(url)
        return url


def store(transaction: Transaction, counts: Iterable[Sent | StoppedCalls]) -> None:
    """A stream holds one day of one URL, since a purge by age takes whole streams."""
    streams: defaultdict[tuple[str, str, date], list[Sighting | Refusals]] = defaultdict(list)
    for kind, row in (each.stored(transaction.secret) for each in counts):
        streams[kind, row.url, row.at.date()].append(row)
    ids = {digest(f"guarded {kind} {url} {day}"): (kind, url, day) for kind, url, day in streams}
    known = guard_state.observed_so_far(transaction, ids)
    for id, (kind, url, day) in ids.items():
        (version, first), rows = known.get(id, (0, 0)), streams[kind, url, day]
        for start in range(0, len(rows), _PER_EVENT):
            part, version = rows[start : start + _PER_EVENT], version + 1
            event = Observed(
                version=version,
                at=transaction.now,
                kind=kind,
                job=url,
                guarded=True,
                first=first,
                sightings=tuple(row for row in part if isinstance(row, Sighting)),
                refusals=tuple(row for row in part if isinstance(row, Refusals)),
            )
            transaction.observe(id, event)
            first += len(event.sightings)


def origin(url: str) -> str:
    return "/".join(url.split("/", 3)[:3])
