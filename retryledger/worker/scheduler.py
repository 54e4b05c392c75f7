"""Choosing what to send next.

Higher priorities go first. Within one, tags take turns, and so do hosts; otherwise the oldest
goes. A plan weighs only a few candidates: each kind's best jobs, and the best of each of its next
few hosts and tags. So its cost does not depend on how many jobs wait.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import NamedTuple

from retryledger.adapters.logger import log
from retryledger.adapters.store.queries import due
from retryledger.adapters.store.queries.due import ReadyJob
from retryledger.adapters.store.unit_of_work import Transaction
from retryledger.domain.standing import CLOCK_SLACK
from retryledger.domain.time import from_micros, to_micros
from retryledger.services.limiter import Limiter
from retryledger.worker.setup import is_unknown
from retryledger.worker.turns import Turns

_MOST_ADVANCED = 200
_FEWEST_WEIGHED = 16
"""Hosts, and tags, that a plan weighs however few slots are free."""

# In microseconds.
_BRIEF = 10_000_000
"""The longest that `work --once` and `submit` wait for a rate to allow more."""
_WAITS_REMEMBERED = 10_000_000
_MISDATED_EVERY = 60_000_000


@dataclass(frozen=True)
class Capacity:
    """What one worker can take on at this moment."""

    free: int
    most: int
    """The most of the free slots that one plan may fill."""
    hosts: Turns = field(default_factory=Turns)
    tags: Turns = field(default_factory=Turns)
    handlers: int = 0
    cutoff: int | None = None
    """Leave alone whatever falls due after this."""
    paused_until: int = 0
    """Send nothing before this, because this machine has been failing to."""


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

    def has_work(self) -> bool:
        return bool(self.picks or self.advance or self.runs or self.upkeep)

    def wake_at(self, moment: int) -> None:
        if moment > self.now:  # else it is only past a cutoff
            self.next_at = min(moment, self.next_at or moment)

    def due(self, rows: list[tuple[str, int]], by: int) -> list[str]:
        self.wake_at(min((at for _, at in rows if at > by), default=0))
        return [id for id, at in rows if at <= by]

    def wait_for(self, closed: Closed) -> None:
        self.queueing |= closed.briefly
        self.wake_at(closed.until)


class Planner:
    """What one worker's plans hand on to each other."""

    def __init__(self) -> None:
        self.unknown: list[str] = []
        self.warned_of: set[str] = set()
        self.ready: list[str] = []
        """The kinds that had ready jobs."""
        self.turns: defaultdict[tuple[str, due.Group], str] = defaultdict(str)
        """For each kind, the host and the tag from which the next plan looks on."""
        self.waits: dict[str, Closed] = {}
        """Hosts whose limits need not be read again yet."""
        self.waits_since = self.dates_checked_at = 0

    def start(
        self, transaction: Transaction, limiter: Limiter, capacity: Capacity
    ) -> Callable[[], Plan]:
        """Its first questions travel with the caller's next. Call the result for the plan."""
        return _Planning(self, transaction, limiter, capacity).finish


class _OfKind(NamedTuple):
    """The first questions about a kind's ready jobs."""

    hosts: Callable[[], list[str]]
    tags: Callable[[], list[str]]
    best: Callable[[], list[ReadyJob]]


class _Planning:
    _plan: Plan

    def __init__(
        self, planner: Planner, transaction: Transaction, limiter: Limiter, capacity: Capacity
    ) -> None:
        self._planner = planner
        self._transaction = transaction
        self._limiter = limiter
        self._capacity = capacity
        self._page = max(capacity.most, _FEWEST_WEIGHED)
        self._ask()

    def finish(self) -> Plan:
        planner, capacity, config = self._planner, self._capacity, self._limiter.config
        unknown = sorted(kind.name for kind in self._overview().kinds if is_unknown(kind, config))
        plan = self._plan = Plan(to_micros(self._transaction.now), unknown=unknown)
        if unknown != planner.unknown:
            planner.unknown = unknown
            self._ask()
        self._take_stock(self._overview())
        if plan.made_ready:
            self._ask()
        seen = self._overview()
        planner.ready = [it.name for it in seen.kinds if it.ready and it.name not in unknown]
        if planner.ready and plan.now < capacity.paused_until:
            plan.wait_for(Closed(capacity.paused_until, briefly=True))
        elif planner.ready and capacity.most:
            if not seen.limits:
                self._limiter.expect_none()
            self._choose(self._candidates())
        plan.upkeep |= bool(self._limiter.changed())
        return plan

    def _ask(self) -> None:
        """The kinds that were ready last time probably still are, which saves a round trip."""
        session, planner, capacity = self._transaction.session, self._planner, self._capacity
        self._overview = due.overview(session, planner.unknown, _MOST_ADVANCED, capacity.handlers)
        self._asked = {kind: self._ask_of(kind) for kind in planner.ready if capacity.most}

    def _ask_of(self, kind: str) -> _OfKind:
        hosts, tags = self._ask_names(kind, "host"), self._ask_names(kind, "tag")
        return _OfKind(hosts, tags, self._jobs_of(kind).best(self._capacity.most))

    def _ask_names(self, kind: str, by: due.Group, pages: int = 1) -> Callable[[], list[str]]:
        start = self._planner.turns[kind, by]
        return due.names(self._transaction.session, kind, by, start, pages * self._page)

    def _jobs_of(self, kind: str) -> due.Candidates:
        if (cutoff := self._capacity.cutoff) is None:
            return due.Candidates(self._transaction, kind)
        # A job that seems due only later than this was dated by a wrong clock, and is not left.
        latest = to_micros(self._transaction.now) + round(CLOCK_SLACK * 1e6)
        return due.Candidates(self._transaction, kind, leave=(cutoff, latest))

    def _take_stock(self, seen: due.Overview) -> None:
        """Note all that is due but the sending. A writer also ends the waits that are over."""
        plan, transaction = self._plan, self._transaction
        by = min(plan.now, self._capacity.cutoff or plan.now)
        ours = [kind for kind in seen.kinds if kind.name not in plan.unknown]
        misdated = self._misdated([kind.name for kind in ours])
        plan.advance = list(dict.fromkeys(plan.due(seen.to_advance, by) + misdated))
        plan.runs, plan.inbox = plan.due(seen.runs, plan.now), seen.inbox
        woken = plan.due([(kind.name, kind.wakes_at) for kind in ours if kind.wakes_at], by)
        plan.upkeep = bool(woken or seen.called)
        if plan.upkeep and transaction.writing:
            plan.made_ready = due.make_ready(transaction, woken, by, called=seen.called)
        for kind in seen.kinds:
            if kind.send_at and kind.name in plan.unknown:
                self._warn_of(kind.name)

    def _warn_of(self, kind: str) -> None:
        if kind not in self._planner.warned_of:
            self._planner.warned_of.add(kind)
            kinds = self._limiter.config.kinds
            known = f"only {', '.join(kinds)}" if kinds else "no kinds"
            reason = f"its jobs are left for another worker, since this configuration has {known}"
            log("warning", "worker", "schedule", decision="unknown_kind", reason=reason, kind=kind)

    def _misdated(self, kinds: list[str]) -> list[str]:
        """Now and then, look for jobs whose waits were dated by a clock that was ahead."""
        now = self._plan.now
        if 0 <= now - self._planner.dates_checked_at < _MISDATED_EVERY:
            return []
        ids = due.misdated(self._transaction.session, kinds, now + _MISDATED_EVERY)
        self._planner.dates_checked_at = 0 if ids else now
        return ids

    def _candidates(self) -> list[ReadyJob]:
        """Best first, each with the host that its request goes to."""
        capacity, endpoints, answers = self._capacity, self._limiter.endpoints, []
        for kind in self._planner.ready:
            asked = self._asked.get(kind) or self._ask_of(kind)
            hosts = self._turn(kind, "host", asked.hosts())
            tags = self._turn(kind, "tag", asked.tags())
            hosts = [endpoints[kind]] if kind in endpoints else hosts
            usable = self._usable(hosts) or (self._sweep(kind) if len(hosts) == self._page else [])
            if not usable:
                continue
            answers.append(asked.best)
            if len(hosts) > 1:
                answers.append(self._jobs_of(kind).best_of_each("host", usable, capacity.most))
            if len(tags) > 1:
                tags = [tag for tag in tags if capacity.tags.may_have(tag, capacity.free)]
                answers.append(self._jobs_of(kind).best_of_each("tag", tags, capacity.most))
        found = sorted({candidate for answer in answers for candidate in answer()})
        return [
            it._replace(host=endpoints[it.kind]) if it.kind in endpoints else it for it in found
        ]

    def _turn(self, kind: str, by: due.Group, names: list[str]) -> list[str]:
        """Have the next plan go on from these names."""
        if self._transaction.writing:  # or what a look has found would be passed over by the write
            self._planner.turns[kind, by] = due.after(names) if len(names) == self._page else ""
        return names

    def _usable(self, hosts: Collection[str]) -> list[str]:
        """Those that may be sent a request now. The plan notes when the others may."""
        limiter, capacity, usable = self._limiter, self._capacity, []
        limiter.load(map(limiter.of_host, hosts))
        for host in hosts:
            if why := closed(limiter, host, self._plan.now):
                self._plan.wait_for(why)
            elif capacity.hosts.may_have(host, capacity.free):
                usable.append(host)
        return usable

    def _sweep(self, kind: str) -> list[str]:
        """Go on round the kind's hosts until some are found that are usable."""
        planner, limiter, now, pages = self._planner, self._limiter, self._plan.now, 1
        if not 0 <= now - planner.waits_since < _WAITS_REMEMBERED:
            planner.waits, planner.waits_since = {}, now
        while True:
            pages *= 16
            hosts, unknown = self._ask_names(kind, "host", pages)(), []
            for host in hosts:
                if (why := planner.waits.get(host)) and why.until > now:
                    self._plan.wait_for(why)
                else:
                    unknown.append(host)
            usable = self._usable(unknown)
            if not limiter.changed():  # else the dates that were read have yet to be put right
                planner.waits |= {it: why for it in unknown if (why := closed(limiter, it, now))}
            if usable or len(hosts) < pages * self._page:
                return usable[: self._page]

    def _choose(self, candidates: list[ReadyJob]) -> None:
        """From oldest first, deal the jobs out among the hosts, and then among the tags."""
        limiter, capacity = self._limiter, self._capacity
        usable = set(self._usable({it.host for it in candidates}))
        jobs = [it for it in candidates if it.host in usable]
        jobs = capacity.hosts.deal(jobs, [it.host for it in jobs])
        jobs = capacity.tags.deal(jobs, [it.tag for it in jobs])
        while True:
            picks = _fill(jobs, limiter, capacity)
            hosts = {it.host for it in picks}
            if not (self._transaction.writing and (taken := limiter.try_lock_hosts(hosts))):
                break
            self._plan.upkeep, jobs = True, [it for it in jobs if it.host not in taken]
        self._plan.picks = [it.id for it in picks]


def _fill(in_turn: list[ReadyJob], limiter: Limiter, capacity: Capacity) -> list[ReadyJob]:
    picks: list[ReadyJob] = []
    hosts, tags, rooms = Counter[str](), Counter[str](), dict[str, int]()
    for it in in_turn:
        limit, free = limiter.of_host(it.host), capacity.free - len(picks)
        if limit.id not in rooms:
            rooms[limit.id] = limiter.room(limit)
        if (
            rooms[limit.id]
            and capacity.hosts.may_have(it.host, free, hosts[it.host])
            and capacity.tags.may_have(it.tag, free, tags[it.tag])
        ):
            picks.append(it)
            rooms[limit.id] -= 1
            hosts[it.host] += 1
            tags[it.tag] += 1
            if len(picks) == capacity.most:
                break
    return picks
