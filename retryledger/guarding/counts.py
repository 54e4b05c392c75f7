"""Storing the calls that need no job. Healthy calls become counts, and totals stay exact.

A URL keeps its own count while its route has few, and whenever it fails or repeats. Other calls
are counted under their route, or under their host once that has too many routes.
"""

import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from datetime import UTC, date, datetime
from typing import Any

from retryledger.adapters.store import guard_state
from retryledger.adapters.store.unit_of_work import Transaction
from retryledger.domain.commands.enqueue import shown_url
from retryledger.domain.events import Observed
from retryledger.domain.time import DAY
from retryledger.domain.urls import digest, route
from retryledger.guarding.call import Call, Stop

_URLS_OF_A_ROUTE, _NAMES_OF_A_HOST = 10, 60
# A URL repeats if it is called this many times in this many seconds.
_FREQUENT, _WINDOW = 10, 60.0
_MOST_URLS, _MOST_STOPS = 10_000, 1_000
_PER_EVENT = 200


class Repeats:
    """Notices the URLs that are called again and again, and whether by one and the same request."""

    def __init__(self) -> None:
        self._seen: dict[str, tuple[int, str | None]] = {}
        self._since = time.monotonic()

    def note(self, url: str, identify: Callable[[], str | None]) -> tuple[bool, str | None]:
        """Whether the URL is frequent, and the id of its calls if all that were sampled had one."""
        seen = self._seen
        if (found := seen.get(url)) is None:
            if len(seen) >= _MOST_URLS:
                seen.clear()
            seen[url] = found = 1, identify() if len(seen) < _NAMES_OF_A_HOST else ""
            return False, found[1] or None
        count, id = found
        if id is not None and (count < 4 or count % 16 == 0):
            latest = identify()
            id = latest if id in ("", latest) else None
        seen[url] = count + 1, id
        return count >= _FREQUENT, id

    def sweep(self) -> None:
        if time.monotonic() - self._since > _WINDOW:
            self._seen, self._since = {}, time.monotonic()


# What the calls of one count have in common: kind, URL, method, site, outcome, status and minute.
_Like = tuple[str, str, str | None, str | None, str, int | None, float]


@dataclass(slots=True)
class _Count:
    first: float
    last: float
    work: str | None
    calls: int = 0
    seconds: float = 0.0


@dataclass(slots=True)
class Tally:
    first_at: datetime
    calls: int = 0
    succeeded: int = 0


class Counts:
    """The counts that are not yet stored. Only the recorder's thread uses it."""

    def __init__(self) -> None:
        self.rows: dict[_Like, _Count] = {}
        self.stops: dict[Stop, Tally] = {}
        self.calls = 0
        self._routes: dict[str, set[str]] = {}
        self._names: defaultdict[str, int] = defaultdict(int)
        self._day = 0.0

    def add(self, call: Call) -> None:
        reply, at = call.reply, call.started
        assert reply
        url = call.url if call.is_frequent else self._name(call.url, at)
        like = call.kind, url, call.method, call.site, reply.outcome, reply.status, at // 60
        work = call.work if url is call.url else None
        if (count := self.rows.get(like)) is None:
            count = self.rows[like] = _Count(at, at, work)
        count.calls += 1
        count.seconds += call.elapsed
        count.first, count.last = min(count.first, at), max(count.last, at)
        if work != count.work:
            count.work = None
        self.calls += 1

    def add_stop(self, stop: Stop, at: datetime, succeeded: bool) -> None:
        if stop not in self.stops and len(self.stops) >= _MOST_STOPS:
            stop = stop._replace(url=f"{_origin(stop.url)}/*")
        tally = self.stops.setdefault(stop, Tally(at))
        tally.calls += 1
        tally.succeeded += succeeded

    def clear(self) -> None:
        self.rows, self.stops, self.calls = {}, {}, 0

    def sightings(self) -> Iterator[tuple[str, dict[str, Any]]]:
        for (kind, url, method, site, outcome, status, _), count in self.rows.items():
            yield kind, {
                "at": datetime.fromtimestamp(count.first, UTC),
                "url": url,
                "outcome": str(outcome),
                "method": method,
                "status": status,
                "site": site,
                "duration": round(max(count.seconds, 0) / count.calls, 6),
                "work": count.work,
                "calls": count.calls,
                "span": round(count.last - count.first, 3) or None,
            }  # fmt: skip

    def _name(self, url: str, at: float) -> str:
        if at // DAY != self._day or len(self._routes) > _MOST_URLS:
            self._routes, self._names, self._day = {}, defaultdict(int), at // DAY
        folded = route(url)
        if "?" in url and "{id}" not in folded:
            folded += "?*"
        urls = self._routes.get(folded)
        if urls is not None and (url in urls or len(urls) >= _URLS_OF_A_ROUTE):
            return url if url in urls else folded
        origin = _origin(folded)
        if self._names[origin] >= _NAMES_OF_A_HOST:
            return f"{origin}/*" if urls is None else folded
        self._names[origin] += 1
        self._routes.setdefault(folded, set()).add(url)
        return url


def _origin(url: str) -> str:
    return "/".join(url.split("/", 3)[:3])


def sighting(call: Call) -> tuple[str, dict[str, Any]]:
    reply = call.reply
    assert reply
    return call.kind, {
        "at": call.sent_at,
        "url": call.url,
        "outcome": reply.outcome.value,
        "method": call.method,
        "status": reply.status,
        "site": call.site,
        "duration": call.duration,
        "retry_after": reply.retry_after,
        "cause": reply.detail or None,
        "work": call.id,
    }


# A kind, a URL and a day, so that a purge, which takes whole streams, can take the old ones.
_Stream = tuple[str, str, date]


def store(
    transaction: Transaction,
    seen: Iterable[tuple[str, dict[str, Any]]],
    stops: Mapping[Stop, Tally],
) -> None:
    sightings: defaultdict[_Stream, list[dict[str, Any]]] = defaultdict(list)
    refusals: defaultdict[_Stream, list[dict[str, Any]]] = defaultdict(list)
    for kind, fields in seen:
        url = stored_url(transaction.secret, fields["url"])
        sightings[kind, url, fields["at"].date()].append(fields | {"url": url})
    for stop, tally in stops.items():
        url = stored_url(transaction.secret, stop.url)
        refusals[stop.kind, url, tally.first_at.date()].append(
            {"at": tally.first_at, "url": url, "count": tally.calls, "succeeded": tally.succeeded}
            | {"reason": stop.reason, "enforced": stop.enforced, "site": stop.site}
        )
    ids = {s: digest(f"guarded {s[0]} {s[1]} {s[2]}") for s in (*sightings, *refusals)}
    known = guard_state.observed_so_far(transaction, ids.values())
    for stream, id in ids.items():
        version, first = known.get(id, (0, 0))
        rows, (kind, url, _) = sightings.get(stream, []), stream
        for start in range(0, len(rows) or 1, _PER_EVENT):
            version += 1
            event = {
                "version": version,
                "at": transaction.now,
                "kind": kind,
                "job": url,
                "guarded": True,
                "first": first + start,
                "sightings": rows[start : start + _PER_EVENT],
                "refusals": refusals.pop(stream, ()),
            }
            transaction.observe(id, Observed.model_validate(event))


def stored_url(secret: bytes | None, url: str) -> str:
    """Normalising would encode the braces of a route."""
    return shown_url(url, secret).replace("%7Bid%7D", "{id}")
