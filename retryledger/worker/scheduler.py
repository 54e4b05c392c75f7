"""Choosing what to send next: oldest first, fairly across hosts, within their limits.

Planning only reads, so an idle worker can look without taking the write lock. A queue here is
one kind's due jobs for one host.
"""

import heapq
import sys
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import islice
from typing import NamedTuple

from retryledger.adapters.store.backends.base import Session
from retryledger.adapters.store.queries import due
from retryledger.adapters.store.unit_of_work import Transaction
from retryledger.domain.time import to_micros
from retryledger.services.host_limits import HostLimiter
from retryledger.worker.setup import is_unknown

_MOST_ADVANCED = 500
# Queues to weigh beyond those that could fill every slot, so that newer hosts are served too.
_EXTRA_QUEUES = 32
# Microseconds for which a host's wait is remembered, in case its state is purged or restored.
_REMEMBERED = 30_000_000


@dataclass(frozen=True)
class Capacity:
    """What one worker can take on at this moment."""

    free: int
    reserved: int = 0
    """The last few slots go only to hosts with nothing in flight, so a hang cannot take all."""
    busy: Mapping[str, int] = field(default_factory=dict)
    served: Mapping[str, int] = field(default_factory=dict)
    """For each host, the number of the latest request that it was sent."""
    handlers: int = 0
    cutoff: int | None = None
    """Leave alone whatever falls due after this."""
    paused_until: int = 0
    """Send nothing before this, because this machine has been failing to."""


class Pick(NamedTuple):
    job_id: str
    host: str


@dataclass
class Plan:
    now: int
    picks: list[Pick] = field(default_factory=list)
    advance: list[str] = field(default_factory=list)
    """Jobs whose claim has expired, or whose follow-up or recurrence has fallen due."""
    runs: list[str] = field(default_factory=list)
    inbox: bool = False
    """The inbox has rows, though perhaps only for other workers."""
    upkeep: bool = False
    """There is something else to write: rows in the inbox, or a host's corrected state."""
    next_at: int | None = None
    """The next time at which there may be more."""
    queueing: bool = False
    """Due jobs wait for their turn at a host, rather than for its circuit or hold to end."""
    unknown: list[str] = field(default_factory=list)
    """Kinds whose settings this worker lacks."""
    neglected: list[str] = field(default_factory=list)
    """Those of them that have jobs to send."""

    def has_work(self) -> bool:
        return bool(self.picks or self.advance or self.runs or self.upkeep)

    def wake_at(self, moment: int) -> None:
        if moment > self.now:  # else it is only past a cutoff
            self.next_at = min(moment, self.next_at or moment)

    def due(self, rows: list[tuple[str, int]], by: int) -> list[str]:
        for _, at in rows:
            if at > by:
                self.wake_at(at)
        return [id for id, at in rows if at <= by]

    def admits(self, hosts: HostLimiter, host: str, taken: int = 0) -> bool:
        if hosts.room(host) > taken:
            return True
        self.queueing |= not hosts.is_shut(host)
        if wait := hosts.wait(host):
            self.wake_at(to_micros(wait.until))
        return False

    def may_send(self, capacity: Capacity) -> bool:
        if self.now < capacity.paused_until:
            self.queueing = True
            self.wake_at(capacity.paused_until)
        return capacity.free > 0 and self.now >= capacity.paused_until


class _Queue(NamedTuple):
    send_at: int
    kind: str
    url_host: str
    host: str
    """Where its requests go: the kind's endpoint, or else `url_host`."""


class Planner:
    """It remembers what cannot have changed, so that each plan reads little."""

    def __init__(self) -> None:
        self._unknown: list[str] = []
        self._waits: dict[str, int] = {}
        """Hosts that are known to be waiting, and until when. Other workers only prolong a wait."""
        self._shut: set[str] = set()
        self._since = 0

    def plan(self, transaction: Transaction, hosts: HostLimiter, capacity: Capacity) -> Plan:
        session, made = transaction.session, Plan(to_micros(transaction.now))
        by = min(made.now, capacity.cutoff or made.now)
        if not self._since <= made.now < self._since + _REMEMBERED:
            self._waits, self._shut, self._since = {}, set(), made.now
        while True:
            seen = due.overview(session, self._unknown, made.now, _MOST_ADVANCED, capacity.handlers)
            made.unknown = sorted(k.name for k in seen.kinds if is_unknown(k, hosts.config))
            if made.unknown == self._unknown:
                break
            self._unknown = made.unknown
        made.advance = made.due(seen.to_advance, by)
        made.runs = made.due(seen.runs, made.now)
        made.inbox = seen.inbox
        if not seen.host_states:
            hosts.expect_none()
        sending = [kind for kind in seen.kinds if kind.send_at is not None]
        made.neglected = [kind.name for kind in sending if kind.name in made.unknown]
        ours = [(kind.name, kind.send_at or 0) for kind in sending if kind.name not in made.unknown]
        if (kinds := made.due(ours, by)) and made.may_send(capacity):
            wanted = capacity.free + len(capacity.busy) + _EXTRA_QUEUES
            readers = due.hosts_by_kind(session, kinds, wanted + len(self._waits))
            queues = [
                queue
                for kind, rows in zip(kinds, readers, strict=True)
                for queue in self._open_queues(made, hosts, kind, rows, wanted, by)
            ]
            _share(session, made, hosts, capacity, queues, by)
        made.upkeep = bool(hosts.changes())
        return made

    def _open_queues(
        self,
        made: Plan,
        hosts: HostLimiter,
        kind: str,
        rows: Iterator[tuple[str, int]],
        wanted: int,
        by: int,
    ) -> list[_Queue]:
        """The kind's oldest queues whose hosts have room."""
        found: list[_Queue] = []
        candidates = self._candidates(made, kind, hosts.endpoints.get(kind), rows, by)
        while page := list(islice(candidates, wanted - len(found))):
            hosts.load(queue.host for queue in page)
            for queue in page:
                if made.admits(hosts, queue.host):
                    found.append(queue)
                    continue
                if (wait := hosts.wait(queue.host)) and hosts.is_stored(queue.host):
                    self._waits[queue.host] = to_micros(wait.until)
                    (self._shut.add if hosts.is_shut(queue.host) else self._shut.discard)(
                        queue.host
                    )
                if kind in hosts.endpoints:
                    return found  # all its queues lead to the same host
        return found

    def _candidates(
        self, made: Plan, kind: str, endpoint: str | None, rows: Iterator[tuple[str, int]], by: int
    ) -> Iterator[_Queue]:
        waits, now = self._waits, made.now
        for url_host, send_at in rows:
            if send_at > by:
                made.wake_at(send_at)
                return
            host = endpoint or url_host
            until = waits.get(host, 0)
            if until <= now:
                yield _Queue(send_at, kind, url_host, host)
                continue
            if made.next_at is None or until < made.next_at:
                made.next_at = until
            if host not in self._shut:
                made.queueing = True
            if endpoint:
                return


def _share(
    session: Session,
    made: Plan,
    hosts: HostLimiter,
    capacity: Capacity,
    queues: list[_Queue],
    by: int,
) -> None:
    """Give each slot to the host with the fewest in flight, then the longest unserved."""
    busy, taken = Counter(capacity.busy), Counter[str]()

    def rank(host: str, oldest: int) -> tuple[int, int, int, str]:
        return busy[host], capacity.served.get(host, 0), oldest, host

    # Only so many can get a slot, and these are read together.
    queues = sorted(queues, key=lambda queue: rank(queue.host, queue.send_at))
    pairs = [(queue.kind, queue.url_host) for queue in queues]
    page = capacity.free // max(1, len(queues)) + 2
    readers = due.jobs_by_host(session, pairs, by, page, read_ahead=capacity.free)
    fronts: dict[str, list[tuple[int, int, str | None]]] = {}
    for number, queue in enumerate(queues):
        heapq.heappush(fronts.setdefault(queue.host, []), (queue.send_at, number, None))
    line = [rank(host, front[0][0]) for host, front in fronts.items()]
    heapq.heapify(line)
    while line and len(made.picks) < capacity.free:
        host = heapq.heappop(line)[-1]
        if busy[host] and capacity.free - len(made.picks) <= capacity.reserved:
            return
        name = hosts.name_of(host)
        job_id = _oldest(fronts[host], readers) if made.admits(hosts, host, taken[name]) else None
        if job_id:
            busy[host] += 1
            taken[name] += 1
            made.picks.append(Pick(job_id, host))
            heapq.heappush(line, rank(host, fronts[host][0][0] if fronts[host] else sys.maxsize))


def _oldest(
    front: list[tuple[int, int, str | None]], readers: list[Iterator[tuple[str, int]]]
) -> str | None:
    """Merge one host's queues by due time, reading on in a queue only once it is at the front."""
    while front:
        _, number, job_id = heapq.heappop(front)
        if following := next(readers[number], None):
            heapq.heappush(front, (following[1], number, following[0]))
        if job_id:
            return job_id
    return None
