"""Choosing what to send next: oldest first, fairly across hosts, within their limits.

Planning only reads, so an idle worker can look without taking the write lock.
"""

import heapq
import sys
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from retryledger.adapters.store.queries import due
from retryledger.adapters.store.unit_of_work import Transaction
from retryledger.domain.time import to_micros
from retryledger.worker.host_limits import Gates

_MOST_TENDED = 500
# Lanes to weigh beyond those that could fill every slot, so that newer hosts get their turns.
_EXTRA_LANES = 32


@dataclass(frozen=True)
class Capacity:
    """What one worker can take on at this moment."""

    free: int
    reserved: int = 0
    """The last few slots go only to hosts with nothing in flight, so a hang cannot take all."""
    busy: Mapping[str, int] = field(default_factory=dict)
    served: Mapping[str, int] = field(default_factory=dict)
    """For each host, the turn on which it was last sent to."""
    handlers: int = 0
    cutoff: int | None = None
    """Leave alone whatever falls due after this."""


class Pick(NamedTuple):
    job_id: str
    host: str


@dataclass
class Plan:
    now: int
    picks: list[Pick] = field(default_factory=list)
    tend: list[str] = field(default_factory=list)
    runs: list[str] = field(default_factory=list)
    next_at: int | None = None
    """The next time at which there may be more."""
    queueing: bool = False
    """Due work is waiting its turn at a host, as opposed to waiting out a circuit or a hold."""
    foreign: list[str] = field(default_factory=list)
    """Kinds whose settings this worker lacks."""

    def has_work(self) -> bool:
        return bool(self.picks or self.tend or self.runs)

    def wake_at(self, moment: int) -> None:
        if moment > self.now:  # else it is only past a cutoff
            self.next_at = min(moment, self.next_at or moment)

    def due(self, rows: list[tuple[str, int]], by: int) -> list[str]:
        for _, at in rows:
            if at > by:
                self.wake_at(at)
        return [id for id, at in rows if at <= by]

    def admits(self, gates: Gates, host: str) -> bool:
        if gates.room(host):
            return True
        self.queueing |= not gates.is_shut(host)
        if opens_at := gates.opens_at(host):
            self.wake_at(opens_at)
        return False


def plan(transaction: Transaction, gates: Gates, capacity: Capacity) -> Plan:
    session = transaction.session
    made = Plan(to_micros(transaction.now))
    by = min(made.now, capacity.cutoff or made.now)
    ours = []
    for kind in due.kinds(session):
        if kind.configured and kind.name not in gates.config.kinds:
            made.foreign.append(kind.name)
        else:
            ours.append(kind)
    made.tend = made.due(due.to_tend(session, made.foreign, made.now, _MOST_TENDED), by)
    if capacity.handlers:
        waiting = due.handlers_waiting(session, made.foreign, capacity.handlers)
        made.runs = made.due(waiting, made.now)
    if capacity.free:
        sending = [kind.name for kind in ours if kind.send_at is not None]
        lanes = [
            lane for k in sending for lane in _lanes(transaction, made, gates, capacity, k, by)
        ]
        _share(transaction, made, gates, capacity, lanes, by)
    return made


class _Lane(NamedTuple):
    send_at: int
    kind: str
    url_host: str
    host: str
    """Where its requests go: the kind's endpoint, or else `url_host`."""


def _lanes(
    transaction: Transaction, made: Plan, gates: Gates, capacity: Capacity, kind: str, by: int
) -> Iterator[_Lane]:
    wanted = capacity.free + len(capacity.busy) + _EXTRA_LANES
    for url_host, send_at in due.lanes(transaction.session, kind, wanted):
        host = gates.host_of(kind, url_host)
        if send_at > by:
            made.wake_at(send_at)
            return
        if made.admits(gates, host):
            yield _Lane(send_at, kind, url_host, host)
            wanted -= 1
        elif gates.has_endpoint(kind):
            return  # all its lanes lead to the same gate
        if not wanted:
            return


def _share(
    transaction: Transaction,
    made: Plan,
    gates: Gates,
    capacity: Capacity,
    lanes: list[_Lane],
    by: int,
) -> None:
    """Give each slot to the host with the fewest in flight, then the longest unserved."""
    page = capacity.free // max(1, len(lanes)) + 2
    queues: dict[str, list[tuple[int, int, str | None]]] = {}
    readers = [due.due_in_lane(transaction.session, k, h, by, page) for _, k, h, _ in lanes]
    for number, lane in enumerate(lanes):
        heapq.heappush(queues.setdefault(lane.host, []), (lane.send_at, number, None))
    busy = Counter(capacity.busy)
    hosts = [(busy[h], capacity.served.get(h, 0), queue[0][0], h) for h, queue in queues.items()]
    heapq.heapify(hosts)
    while hosts and len(made.picks) < capacity.free:
        in_flight, served, _, host = heapq.heappop(hosts)
        if in_flight and capacity.free - len(made.picks) <= capacity.reserved:
            return
        job_id = _oldest(queues[host], readers) if made.admits(gates, host) else None
        if job_id:
            gates.take(host)
            made.picks.append(Pick(job_id, host))
            oldest = queues[host][0][0] if queues[host] else sys.maxsize
            heapq.heappush(hosts, (in_flight + 1, served, oldest, host))


def _oldest(
    queue: list[tuple[int, int, str | None]], readers: list[Iterator[tuple[str, int]]]
) -> str | None:
    """Merge one host's lanes by due time, reading a lane only once it is at the front."""
    while queue:
        _, number, job_id = heapq.heappop(queue)
        if following := next(readers[number], None):
            heapq.heappush(queue, (following[1], number, following[0]))
        if job_id:
            return job_id
    return None
