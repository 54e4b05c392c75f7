"""The most submissions that one job can make in 24 hours, found by playing the real commands.

The search explores every situation a job can be in at the moment of a claim, trying each reply
and each trigger. That gives a graph whose edges are the time to the next claim. The bound is the
longest walk, from any situation, that takes less than 24 hours.

Two jobs are the same situation when the policy can no longer tell their counters apart. The
budget is left out of the graph: it only ever delays a claim, so it adds no faster walk. It comes
back when the fastest walk is replayed under the whole policy, and the replay's count is the
answer.

A guard's worst case is simpler to find, and guarded_caller.py does that.
"""

import math
from collections.abc import Collection, Hashable, Iterable, Iterator
from dataclasses import dataclass
from datetime import datetime
from itertools import groupby
from typing import NamedTuple

from retryledger.domain.commands.enqueue import create
from retryledger.domain.cron import Cron
from retryledger.domain.errors import InvalidInput
from retryledger.domain.job import Job
from retryledger.domain.outcomes import FAILURES, SUCCESSES, Outcome, Reply, outcome_of
from retryledger.domain.policy import Policy
from retryledger.domain.retry_rules import auto_allowed_at, decide, is_gone, throttled_until
from retryledger.domain.simulation import guarded_caller
from retryledger.domain.simulation.longest_walk import Edge, TooLarge, fastest_walk
from retryledger.domain.simulation.scenario import Scenario, Turn
from retryledger.domain.simulation.simulator import answer, follow, next_claim, simulate
from retryledger.domain.time import DAY, EPOCH, MICROSECOND, after

RETRY_AFTER = "retry-after"
STALE = "stale"
REPLIES = (*(o.value for o in Outcome if o in SUCCESSES | FAILURES), RETRY_AFTER, STALE)
TRIGGERS = ("change", "auto")

_WINDOW = int(DAY) * 10**6
_CORNER = 60
_MOST_SITUATIONS = 20_000
_STATUSES = {Outcome.HTTP_429: 429, Outcome.HTTP_5XX: 500, Outcome.HTTP_4XX: 404}
_MOVED = 301
_NO_HEADERS = {Outcome.TIMEOUT, Outcome.CONNECTION, Outcome.CLAIM_EXPIRED}


@dataclass(frozen=True)
class Bound:
    policy: str
    max_submissions: int | None
    """None where there is no finite bound."""
    witness: Scenario
    """Its `peak` in a simulation is the bound. With no bound, a sample of the endless run."""
    assumptions: tuple[str, ...]


def bound(
    policy: Policy | str = "default",
    *,
    replies: Collection[str] = REPLIES,
    triggers: Collection[str] = TRIGGERS,
) -> Bound:
    """The worst case against an adversary who chooses among these replies and triggers."""
    if isinstance(policy, str):
        policy = Policy.of(policy)
    for what, given, known in (("reply", replies, REPLIES), ("trigger", triggers, TRIGGERS)):
        if unknown := [name for name in given if name not in known]:
            raise InvalidInput(
                f"no {what} is called {unknown[0]!r}; choose from {', '.join(known)}"
            )
    if not replies:
        raise InvalidInput("give at least one reply")
    if policy.calendar:
        return _by_calendar(policy, policy.calendar, replies)
    if policy.guarded:
        witness, endless, assumed = guarded_caller.worst_case(policy, replies)
    else:
        witness, endless = _search(policy, replies, triggers)
        assumed = _assumptions(replies, triggers)
    return Bound(policy.name, None if endless else simulate(witness, policy).peak, witness, assumed)


def _search(
    policy: Policy, replies: Collection[str], triggers: Collection[str]
) -> tuple[Scenario, bool]:
    """The fastest schedule that the policy allows, and whether it has no end."""
    # One more than the budget, so that the replay has to show the budget stopping it.
    enough = policy.budget + 1 if policy.budget else None
    try:
        # The first few nodes often hold a walk that long, and then the rest cannot matter.
        for size in (_CORNER, None) if enough else (None,):
            graph = _Graph(policy, replies, triggers, size)
            start, walk, endless = fastest_walk(graph.edges, graph.starts, _WINDOW, enough)
            if len(walk) + 1 == enough:
                break
    except TooLarge:
        raise InvalidInput(
            f"the policy {policy.name} allows too many cases to search; "
            "lower max_attempts, lengthen its shortest waits or set a budget"
        ) from None
    return graph.witness(start, walk), endless


def _by_calendar(policy: Policy, calendar: Cron, replies: Collection[str]) -> Bound:
    """No trigger moves such a job, so only its runs add up. One may be left from the day before."""
    single = Policy.of(policy, name=policy.name, cron=None, timezone="UTC")
    one = bound(single, replies=replies, triggers=())
    runs = 1 + calendar.runs_within(DAY if calendar.timezone == "UTC" else DAY + 3600)
    most = one.max_submissions and runs * one.max_submissions
    note = f"At most {runs:,} runs of its cron reach into the window. The witness shows one."
    return Bound(
        policy.name,
        most and min(most, policy.budget or most),
        one.witness,
        (*one.assumptions, note),
    )


def _assumptions(replies: Collection[str], triggers: Collection[str]) -> tuple[str, ...]:
    return (
        f"Replies are instant and any of: {', '.join(replies)}.",
        f"Triggers come at any time and are any of: {', '.join(triggers) or 'none'}.",
        "Explicit requests, polls and redirect hops are no part of a bound.",
        "Neither is a request that this machine could not send at all.",
        "The window is any 24 h, with its end left out. Jitter is off: it only adds to waits.",
        "The worker may be late at any time, and the policy does not change.",
    )


class _Move(NamedTuple):
    turn: Turn
    owed: float = 0
    """Seconds of this move's wait that can pass before the 24 h begin, and so do not count."""


class _Node(NamedTuple):
    job: Job
    now: datetime
    old_run: bool
    """Its run of Retry-Afters began before the window, so it may be of any age."""
    parent: "tuple[int, _Move] | None"


class _Graph:
    """The situations of a job at a claim, and the quickest move from each to each.

    With a `size`, only that many situations have their moves tried.
    """

    def __init__(
        self, policy: Policy, replies: Collection[str], triggers: Collection[str], size: int | None
    ) -> None:
        self._size = size
        self._policy = policy.model_copy(update={"budget": None, "jitter": 0.0})
        self._triggers = triggers
        self._answers = [
            (turn, turn.reply_under(policy, "POST")) for turn in _turns(policy, replies)
        ]
        self._nodes: list[_Node] = []
        self._numbers: dict[Hashable, int] = {}
        self.edges: list[list[Edge[_Move]]] = []
        self.starts: list[int] = []

        job = create("https://job.example/", EPOCH).job
        job, now = next_claim(job, EPOCH, self._policy)
        self._add(_Node(job, now, False, None))
        self._explore()
        for node in list(self._nodes):
            old_run = bool(node.job.put_off and policy.deferral_limit)
            self.starts.append(self._add(node._replace(old_run=old_run)))
        self._prefixes = dict(zip(self.starts, range(len(self.starts)), strict=True))
        self._explore()

    def witness(self, start: int, walk: list[_Move]) -> Scenario:
        """The turns that bring a new job to the walk's start, and then the walk's own."""
        turns: list[Turn] = []
        node = self._nodes[self._prefixes[start]]
        while node.parent:
            number, move = node.parent
            turns.append(move.turn)
            node = self._nodes[number]
        turns.reverse()
        opening = len(turns)
        turns += [move.turn for move in walk] + [self._answers[0][0]]
        for index, move in enumerate(walk):
            if move.owed:
                self._be_late_before(turns, opening, opening + index)
        merged = (turn.model_copy(update={"times": len(list(run))}) for turn, run in groupby(turns))
        return Scenario(
            note="The fastest schedule that the policy allows.",
            duration=36_500 * DAY,
            jitter=False,
            turns=tuple(merged),
        )

    def _be_late_before(self, turns: list[Turn], opening: int, last: int) -> None:
        """Be late before the 24 h, so that `deferral_limit` runs out after turn `last`."""
        job, now = self._nodes[0].job, self._nodes[0].now
        for turn in turns[: last + 1]:
            job = answer(job, turn.reply_under(self._policy, "POST"), now, self._policy)
            job, now = next_claim(*follow(job, turn, now, self._policy), self._policy)
        before = turns[opening - 1]
        late = before.late + max(0.0, self._run_left(job, now))
        turns[opening - 1] = before.model_copy(update={"late": late})

    def _add(self, node: _Node) -> int:
        key = (self._situation(node.job, node.now), node.old_run)
        if key not in self._numbers:
            if len(self._nodes) == _MOST_SITUATIONS:
                raise TooLarge
            self._numbers[key] = len(self._nodes)
            self._nodes.append(node)
        return self._numbers[key]

    def _explore(self) -> None:
        while len(self.edges) < len(self._nodes):
            number = len(self.edges)
            node = self._nodes[number]
            best: dict[int, Edge[_Move]] = {}
            beyond = self._size is not None and number >= self._size
            for move, job, now in () if beyond else self._moves(node):
                old_run = node.old_run and job.put_off > 0 and not move.owed
                target = self._add(_Node(job, now, old_run, (number, move)))
                cost = (after(now, -move.owed) - node.now) // MICROSECOND
                if target not in best or cost < best[target].cost:
                    best[target] = Edge(target, cost, move)
            self.edges.append(list(best.values()))

    def _moves(self, node: _Node) -> Iterator[tuple[_Move, Job, datetime]]:
        """Each move that leads to another claim, with the job and the time at that claim."""
        policy, seen = self._policy, set()
        for plain, reply in self._distinct_answers(node):
            answered = answer(node.job, reply, node.now, policy)
            effect = (answered.state, answered.run_at, self._situation(answered, node.now))
            if effect in seen:
                continue
            seen.add(effect)
            for turn in self._options(plain, answered, node.now):
                job, now = next_claim(*follow(answered, turn, node.now, policy), policy)
                # A change that is still pending could as well be sent later, when it can fire.
                if job.claim and not job.follow_up:
                    free = node.old_run and turn.late and not turn.then
                    yield (_Move(plain, turn.late) if free else _Move(turn)), job, now

    def _distinct_answers(self, node: _Node) -> Iterable[tuple[Turn, Reply]]:
        """One reply for each decision, since deciding costs far less than playing the command."""
        policy = self._policy
        distinct: dict[Hashable, tuple[Turn, Reply]] = {}
        for number, (turn, reply) in enumerate(self._answers):
            key: Hashable = number
            if reply.outcome in FAILURES:
                key = decide(node.job, reply, node.now, policy)[:2], is_gone(reply, policy)
            distinct.setdefault(key, (turn, reply))
        return distinct.values()

    def _options(self, turn: Turn, job: Job, now: datetime) -> Iterator[Turn]:
        """Doing nothing, and each trigger or delay at the first instant that it has an effect."""
        yield turn
        if "change" in self._triggers:
            late = throttled_until(job, self._policy) - job.send_at if job.send_at else None
            yield turn.model_copy(
                update={"then": "change", "late": late.total_seconds() if late else 0}
            )
        allowed_at = auto_allowed_at(job, self._policy)
        if "auto" in self._triggers and allowed_at:
            wait = max(0.0, (allowed_at - now).total_seconds())
            yield turn.model_copy(update={"then": "auto", "wait": wait})
        if job.send_at and (left := self._run_left(job, job.send_at)) > 0:
            yield turn.model_copy(update={"late": left})

    def _run_left(self, job: Job, now: datetime) -> float:
        """Seconds until the job's run of Retry-Afters is too old to go on."""
        limit = self._policy.deferral_limit
        if not (limit and job.put_off_since):
            return -math.inf
        return (after(job.put_off_since, limit) - now).total_seconds()

    def _situation(self, job: Job, now: datetime) -> Hashable:
        """Those of the job's counters that the policy can still tell apart."""
        policy = self._policy
        caps = [policy.max_attempts or 0, *(r.max_attempts or 0 for r in policy.classes.values())]
        auto_limit = max(policy.auto_failed_limit, policy.auto_succeeded_limit)

        def told_apart(count: int, limit: int) -> int:
            grows = count < policy.free_tries or policy.backoff(count) < policy.backoff(count + 1)
            return count if count <= limit or grows else -1

        growing = policy.shortest_deferral(job.put_off) < policy.shortest_deferral(job.put_off + 1)
        left = self._run_left(job, now)
        # A run that is days from its limit cannot reach it within one window.
        far = left > 0 and (policy.deferral_limit or 0) >= 2 * DAY
        return (
            told_apart(job.failures, max(caps)),
            told_apart(job.lifetime, auto_limit) if "auto" in self._triggers else 0,
            job.put_off if growing else -1,
            min(job.unsent, policy.free_resends),
            "far" if far else "none" if left == -math.inf else max(left, 0.0),
        )


def _turns(policy: Policy, replies: Collection[str]) -> Iterator[Turn]:
    """Every form of each reply that a rule tells apart. Those with the same effect merge later."""
    for name in replies:
        if name == RETRY_AFTER:
            statuses = policy.retry_after_statuses
            status = 429 if 429 in statuses or not statuses else statuses[0]
            yield Turn(outcome=outcome_of(status), status=status, retry_after=0)
        elif name == STALE:
            yield Turn(outcome=Outcome.CONNECTION, unsent="stale")
        else:
            yield from _forms(policy, Outcome(name))


def _forms(policy: Policy, outcome: Outcome) -> Iterator[Turn]:
    usual = _STATUSES.get(outcome)
    yield Turn(outcome=outcome, status=usual)
    for status in (*policy.retry_statuses, *policy.gone_statuses, _MOVED):
        if outcome_of(status) == outcome:
            yield Turn(outcome=outcome, status=status)
    if policy.server_hints and outcome in FAILURES - _NO_HEADERS:
        for word in (True, False):
            yield Turn(outcome=outcome, status=usual, should_retry=word)
