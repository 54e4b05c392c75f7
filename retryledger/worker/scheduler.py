"""Choosing what to send next.

Higher priorities go first. Within one, tags take turns, and so do hosts; otherwise the oldest
goes. A plan weighs only a few candidates: each kind's best jobs, and the best of each of its next
few hosts and tags. So its cost does not depend on how many jobs wait.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from retryledger.adapters.store.queries import due
from retryledger.adapters.store.queries.due import Candidate
from retryledger.adapters.store.unit_of_work import Transaction
from retryledger.domain.limits import CLOCK_SLACK
from retryledger.domain.time import from_micros, to_micros
from retryledger.services.limiter import Limiter
from retryledger.worker.setup import is_unknown

_MOST_ADVANCED = 200
_FEWEST_WEIGHED = 16
"""Hosts, and tags, that a plan weighs however few slots are free."""

# A host or a tag gets another slot only while it has fewer than this many for each that is free.
# Alone, one that hangs thus stops at a third of the slots, and one that answers at 16 in 17.
_SHARE_IF_SILENT = 0.5
_SHARE_IF_ANSWERING = 16

# In microseconds.
_BRIEF = 10_000_000
"""The longest that `work --once` and `submit` wait for a rate to allow more."""
_WAITS_REMEMBERED = 10_000_000
_OPEN_REMEMBERED = 1_000_000
_MISDATED_EVERY = 60_000_000


@dataclass(frozen=True)
class Usage:
    """How the hosts, or the tags, have been using one worker."""

    busy: Mapping[str, int] = field(default_factory=dict)
    served: Mapping[str, int] = field(default_factory=dict)
    """For each, the number of the latest request that it was sent."""
    answering: Collection[str] = ()
    """Those that have just answered a request."""

    def may_have(self, name: str, taken: int, free: int) -> bool:
        share = _SHARE_IF_ANSWERING if name in self.answering else _SHARE_IF_SILENT
        return not name or self.busy.get(name, 0) + taken < share * free


@dataclass(frozen=True)
class Capacity:
    """What one worker can take on at this moment."""

    free: int
    most: int
    """The most of the free slots that one plan may fill."""
    hosts: Usage = Usage()
    tags: Usage = Usage()
    handlers: int = 0
    cutoff: int | None = None
    """Leave alone whatever falls due after this."""
    paused_until: int = 0
    """Send nothing before this, because this machine has been failing to."""


@dataclass
class Plan:
    now: int
    picks: list[str] = field(default_factory=list)
    advance: list[str] = field(default_factory=list)
    """Jobs whose claim has expired, or whose follow-up or recurrence has fallen due."""
    runs: list[str] = field(default_factory=list)
    inbox: bool = False
    """The inbox has rows, though perhaps only for other workers."""
    upkeep: bool = False
    """There is more to do: a wait to end, the inbox, or a limit to correct or to wait for."""
    made_ready: bool = False
    """Making the plan has ended the waits of some jobs."""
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

    def wait_for(self, closed: "Closed") -> None:
        self.queueing |= closed.briefly
        self.wake_at(closed.until)

    def may_send(self, capacity: Capacity) -> bool:
        if self.now < capacity.paused_until:
            self.wait_for(Closed(capacity.paused_until, briefly=True))
        return capacity.most > 0 and self.now >= capacity.paused_until


class Closed(NamedTuple):
    """Why a host takes no request now."""

    until: int
    """0 if that ends with a reply, rather than at a time."""
    briefly: bool


def closed(limiter: Limiter, host: str, now: int) -> Closed | None:
    limit = limiter.of_host(host)
    if limiter.room(limit):
        return None
    standing = limiter.standing(limit)
    wait = standing.wait(limit, from_micros(now))
    if wait is None or wait.until == standing.probe_until:
        return Closed(to_micros(wait.until) if wait else 0, briefly=True)
    until = to_micros(wait.until)
    paced = wait.until == standing.next_at or (wait.cause == "rate" and until <= now + _BRIEF)
    return Closed(until, briefly=paced)


class Planner:
    """It remembers whose turn is next, and which hosts need not be asked about yet."""

    def __init__(self) -> None:
        self._unknown: list[str] = []
        self._ready: list[str] = []
        self._next: defaultdict[tuple[str, due.Group], str] = defaultdict(str)
        """For each kind, the host and the tag from which the next plan looks on."""
        self._waits: dict[str, Closed] = {}
        self._waits_since = self._dates_checked_at = 0
        self._open: dict[str, tuple[list[str], int]] = {}
        """For a kind whose many hosts are nearly all closed, the rest, and when that was found."""

    def start(self, transaction: Transaction, capacity: Capacity) -> Callable[[Limiter], Plan]:
        """Send the first questions with the caller's next. What it returns finishes the plan."""
        session, count = transaction.session, max(capacity.most, _FEWEST_WEIGHED)

        def ask_names(kind: str) -> dict[due.Group, Callable[[], list[str]]]:
            return {by: due.names(session, kind, by, self._next[kind, by], count) for by in due.BY}

        def ask_overview() -> Callable[[], due.Overview]:
            return due.overview(session, self._unknown, _MOST_ADVANCED, capacity.handlers)

        overview, names = ask_overview(), {kind: ask_names(kind) for kind in self._ready}

        def finish(limiter: Limiter) -> Plan:
            seen, made = overview(), Plan(to_micros(transaction.now))
            made.unknown = sorted(k.name for k in seen.kinds if is_unknown(k, limiter.config))
            if made.unknown != self._unknown:
                self._unknown = made.unknown
                seen = ask_overview()()
            self._take_stock(transaction, made, seen, capacity)
            if made.made_ready:
                names.clear()
                seen = ask_overview()()
            made.advance = list(
                dict.fromkeys(made.advance + self._misdated(transaction, made, seen))
            )
            self._ready = [k.name for k in seen.kinds if k.ready and k.name not in made.unknown]
            if self._ready and made.may_send(capacity):
                names.update({kind: ask_names(kind) for kind in self._ready if kind not in names})
                if not seen.limits:
                    limiter.expect_none()
                found = {k: {by: names[k][by]() for by in due.BY} for k in self._ready}
                self._choose(transaction, limiter, made, capacity, found, count)
            made.upkeep |= bool(limiter.changed())
            return made

        return finish

    def _take_stock(
        self, transaction: Transaction, made: Plan, seen: due.Overview, capacity: Capacity
    ) -> None:
        """Note all that is due but the sending. A writer also ends the waits that are over."""
        by = min(made.now, capacity.cutoff or made.now)
        made.advance, made.runs = made.due(seen.to_advance, by), made.due(seen.runs, made.now)
        made.inbox = seen.inbox
        waiting = [kind for kind in seen.kinds if kind.ready or kind.wakes_at]
        made.neglected = [kind.name for kind in waiting if kind.name in made.unknown]
        timers = [
            (k.name, k.wakes_at) for k in waiting if k.wakes_at and k.name not in made.unknown
        ]
        woken = made.due(timers, by)
        made.upkeep = bool(woken or seen.called)
        if made.upkeep and transaction.writing:
            made.made_ready = due.make_ready(transaction, woken, by, called=seen.called)

    def _misdated(self, transaction: Transaction, made: Plan, seen: due.Overview) -> list[str]:
        """Now and then, look for jobs whose waits were dated by a clock that was ahead."""
        if 0 <= made.now - self._dates_checked_at < _MISDATED_EVERY:
            return []
        kinds = [it.name for it in seen.kinds if it.name not in made.unknown]
        ids = due.misdated(transaction.session, kinds, made.now + _MISDATED_EVERY)
        self._dates_checked_at = 0 if ids else made.now
        return ids

    def _choose(
        self,
        transaction: Transaction,
        limiter: Limiter,
        made: Plan,
        capacity: Capacity,
        names: Mapping[str, Mapping[due.Group, list[str]]],
        count: int,
    ) -> None:
        most, answers = capacity.most, []
        limiter.load(
            limiter.of_host(h) for k in names for h in _hosts(limiter, k, names[k]["host"])
        )
        cutoff = capacity.cutoff and (capacity.cutoff, made.now + round(CLOCK_SLACK * 1e6))
        relied_on = {
            k for k, (_, at) in self._open.items() if 0 <= made.now - at < _OPEN_REMEMBERED
        }
        for kind, found in names.items():
            hosts, tags = _hosts(limiter, kind, found["host"]), found["tag"]
            if transaction.writing:  # or what a look has found would be passed over by the write
                for by in due.BY:
                    self._next[kind, by] = due.after(found[by]) if len(found[by]) == count else ""
            usable = self._usable(limiter, made, capacity, hosts)
            if len(hosts) == count and not usable:
                if kind not in relied_on:
                    self._open[kind] = (
                        self._sweep(transaction, limiter, made, capacity, kind),
                        made.now,
                    )
                usable = self._usable(limiter, made, capacity, self._open[kind][0])
            if not usable:
                continue
            ask = due.Candidates(transaction, kind, cutoff or None)
            answers.append(ask.best(most))
            if len(hosts) > 1:
                answers.append(ask.best_of_each("host", usable, most))
            if len(tags) > 1:
                tags = [tag for tag in tags if capacity.tags.may_have(tag, 0, capacity.free)]
                answers.append(ask.best_of_each("tag", tags, most))
        candidates = sorted({candidate for answer in answers for candidate in answer()})
        if limiter.endpoints:
            to = limiter.endpoints
            candidates = [it._replace(host=to.get(it.kind, it.host)) for it in candidates]
        usable_hosts = set(self._usable(limiter, made, capacity, {it.host for it in candidates}))
        in_turn = _in_turn([it for it in candidates if it.host in usable_hosts], capacity)
        picks = _fill(in_turn, limiter, capacity)
        while transaction.writing and (taken := limiter.try_lock_hosts({it.host for it in picks})):
            made.upkeep, in_turn = True, [it for it in in_turn if it.host not in taken]
            picks = _fill(in_turn, limiter, capacity)
        made.picks = [it.id for it in picks]
        if relied_on and not made.picks:  # what it remembered is out of date
            self._open.clear()
            self._choose(transaction, limiter, made, capacity, names, count)

    def _usable(
        self, limiter: Limiter, made: Plan, capacity: Capacity, hosts: Collection[str]
    ) -> list[str]:
        """Those that may be sent a request now. The plan notes when the others may."""
        limiter.load(map(limiter.of_host, hosts))
        usable = []
        for host in hosts:
            if why := closed(limiter, host, made.now):
                made.wait_for(why)
            elif capacity.hosts.may_have(host, 0, capacity.free):
                usable.append(host)
        return usable

    def _sweep(
        self, transaction: Transaction, limiter: Limiter, made: Plan, capacity: Capacity, kind: str
    ) -> list[str]:
        """Go round the kind's hosts until enough are found that are usable."""
        if not 0 <= made.now - self._waits_since < _WAITS_REMEMBERED:
            self._waits, self._waits_since = {}, made.now
        count, start = max(capacity.most, _FEWEST_WEIGHED), self._next[kind, "host"]
        while True:
            count *= 16
            hosts, unknown = due.names(transaction.session, kind, "host", start, count)(), []
            for host in hosts:
                if (why := self._waits.get(host)) and why.until > made.now:
                    made.wait_for(why)
                else:
                    unknown.append(host)
            usable = self._usable(limiter, made, capacity, unknown)
            if not limiter.changed():  # else the dates that were read have yet to be put right
                self._waits |= {h: why for h in unknown if (why := closed(limiter, h, made.now))}
            if len(usable) >= capacity.most or len(hosts) < count:
                return usable[: capacity.most]


def _hosts(limiter: Limiter, kind: str, of_urls: list[str]) -> list[str]:
    return [limiter.endpoints[kind]] if kind in limiter.endpoints else of_urls


def _in_turn(candidates: list[Candidate], capacity: Capacity) -> list[Candidate]:
    """From oldest first, deal the jobs out among the hosts, and then among the tags."""
    by_host = _dealt(candidates, [it.host for it in candidates], capacity.hosts)
    return _dealt(by_host, [it.tag for it in by_host], capacity.tags)


def _dealt(candidates: list[Candidate], names: list[str], usage: Usage) -> list[Candidate]:
    """Next is the name with the fewest in flight, and then the one that has waited longest."""
    if len(set(names)) < 2:
        return candidates
    busy, keys = Counter(usage.busy), []
    for place, (candidate, name) in enumerate(zip(candidates, names, strict=True)):
        keys.append((candidate.rank, busy[name], usage.served.get(name, 0), place))
        busy[name] += 1
    return [candidates[key[-1]] for key in sorted(keys)]


def _fill(in_turn: list[Candidate], limiter: Limiter, capacity: Capacity) -> list[Candidate]:
    picks: list[Candidate] = []
    hosts, tags, rooms = Counter[str](), Counter[str](), dict[str, int]()
    for it in in_turn:
        limit, free = limiter.of_host(it.host), capacity.free - len(picks)
        if limit.id not in rooms:
            rooms[limit.id] = limiter.room(limit)
        if (
            rooms[limit.id]
            and capacity.hosts.may_have(it.host, hosts[it.host], free)
            and capacity.tags.may_have(it.tag, tags[it.tag], free)
        ):
            picks.append(it)
            rooms[limit.id] -= 1
            hosts[it.host] += 1
            tags[it.tag] += 1
            if len(picks) == capacity.most:
                break
    return picks
