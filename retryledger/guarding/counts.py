"""Storing the calls that need no job. Healthy calls become counts, and totals stay exact.

A URL keeps its own count while its route has few, and whenever it fails or repeats. Other calls
are counted under their route, or under their host once that has too many routes.
"""

import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from datetime import UTC, date, datetime

from retryledger.adapters.store import guard_state
from retryledger.adapters.store.unit_of_work import Transaction
from retryledger.domain.commands.enqueue import shown_url
from retryledger.domain.events import Observed, Refusals, Sighting
from retryledger.domain.time import DAY
from retryledger.domain.urls import digest, route
from retryledger.guarding.call import Call, Stop

_URLS_OF_A_ROUTE, _NAMES_OF_A_HOST = 10, 60
# A URL repeats if it is called this many times in one minute.
_FREQUENT = 10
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
            url=stored_url(secret, self.url),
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
class Stopped:
    stop: Stop
    at: datetime
    calls: int = 0
    succeeded: int = 0

    def stored(self, secret: bytes) -> tuple[str, Refusals]:
        kind, url, site, reason, enforced = self.stop
        return kind, Refusals(
            at=self.at,
            url=stored_url(secret, url),
            site=site,
            reason=reason,
            enforced=enforced,
            count=self.calls,
            succeeded=self.succeeded,
        )


class Counts:
    """Those that are not yet stored. Any thread adds to them, and the recorder's stores them."""

    def __init__(self) -> None:
        self._lock = threading.RLock()  # a signal's handler may make a call
        self._names = _Names()
        self._sent: dict[Hashable, Sent] = {}
        self._stopped: dict[Stop, Stopped] = {}
        self._closed: list[Sent | Stopped] = []
        """They take no more calls, since a commit has begun to store them."""
        self._is_quiet = True
        self._stored_at = time.monotonic()

    def __len__(self) -> int:
        return len(self._sent) + len(self._closed)

    def add(self, call: Call) -> None:
        assert call.reply
        at, minute = call.started, call.started // 60
        with self._lock:
            url = self._names.of(call.url, minute)
            like = call.kind, url, call.method, call.site, call.reply.status, minute
            if (sent := self._sent.get(like)) is None:
                sent = self._sent[like] = Sent(call, url, None, at, at)
            sent.calls = calls = sent.calls + 1
            sent.seconds += call.elapsed
            sent.first, sent.last = min(sent.first, at), max(sent.last, at)
            self._is_quiet = False
        # An id takes time to work out, so only the 1st, 2nd, 4th, 8th... call gives its own.
        if calls.bit_count() == 1 and url == call.url and (call.method or call.key):
            sent.work = call.identify() if calls == 1 or sent.work == call.identify() else None

    def add_stop(self, stop: Stop, at: datetime, *, succeeded: bool = False) -> None:
        with self._lock:
            if stop not in self._stopped and len(self._stopped) >= _MOST_STOPS:
                stop = stop._replace(url=f"{origin(stop.url)}/*")
            stopped = self._stopped.setdefault(stop, Stopped(stop, at))
            stopped.calls += 1
            stopped.succeeded += succeeded
            self._is_quiet = False

    def calls(self) -> int:
        with self._lock:
            counts = [*self._sent.values(), *self._closed]
        return sum(each.calls for each in counts if isinstance(each, Sent))

    def are_due(self) -> bool:
        """Asked at each tick."""
        is_quiet, self._is_quiet = self._is_quiet, True
        is_dense = self.calls() >= _CALLS_A_COUNT * len(self) > 0
        return is_quiet or is_dense or time.monotonic() - self._stored_at >= _LONGEST_WAIT

    def store(self, write: Callable[[Callable[[Transaction], None]], object]) -> None:
        with self._lock:
            self._closed += [*self._sent.values(), *self._stopped.values()]
            self._sent, self._stopped = {}, {}
        if self._closed:
            write(lambda transaction: store(transaction, self._closed))
        self._closed, self._stored_at = [], time.monotonic()


class _Names:
    """Chooses the URL under which a healthy call is counted."""

    def __init__(self) -> None:
        self._minute = self._day = 0.0
        self._calls: dict[str, int] = {}
        self._routes: dict[str, set[str]] = {}
        self._hosts: Counter[str] = Counter()

    def of(self, url: str, minute: float) -> str:
        if minute > self._minute or len(self._calls) >= _MOST_URLS:
            self._calls, self._minute = {}, minute
            if (day := minute * 60 // DAY) != self._day or len(self._routes) > _MOST_URLS:
                self._routes, self._hosts, self._day = {}, Counter(), day
        calls = self._calls[url] = self._calls.get(url, 0) + 1
        return url if calls > _FREQUENT else self._within_quotas(url)

    def _within_quotas(self, url: str) -> str:
        folded = route(url)
        if "?" in url and "{id}" not in folded:
            folded += "?*"
        urls = self._routes.get(folded)
        if urls is not None and (url in urls or len(urls) >= _URLS_OF_A_ROUTE):
            return url if url in urls else folded
        host = origin(folded)
        if self._hosts[host] >= _NAMES_OF_A_HOST:
            return f"{host}/*" if urls is None else folded
        self._hosts[host] += 1
        self._routes.setdefault(folded, set()).add(url)
        return url


def store(transaction: Transaction, counts: Iterable[Sent | Stopped]) -> None:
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


def stored_url(secret: bytes | None, url: str) -> str:
    """Normalising would encode the braces of a route."""
    return shown_url(url, secret).replace("%7Bid%7D", "{id}")


def origin(url: str) -> str:
    return "/".join(url.split("/", 3)[:3])
