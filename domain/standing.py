"""Where a limit stands: what it has counted, and how long it makes the next request wait.

This is not history. A request that waits for a limit uses no attempt.
"""

import sys
from bisect import bisect_left, bisect_right
from dataclasses import dataclass, field, replace
from datetime import datetime
from operator import itemgetter
from typing import Literal, NamedTuple

from retryledger.domain import events as ev
from retryledger.domain.commands.step import Draft, Step
from retryledger.domain.job import Job
from retryledger.domain.limits import HostLimits, Limit, Rate
from retryledger.domain.outcomes import TRANSIENT, Outcome, Reply
from retryledger.domain.policy import Policy
from retryledger.domain.retry_rules import honoured_retry_after
from retryledger.domain.time import DAY, EPOCH, after

CLOCK_SLACK = 5.0
"""A record dated further ahead than this was made by a clock that has since been put back."""

# A larger quota is counted in this many steps of time, so that what is stored stays small.
_STEPS = 100
_time = itemgetter(0)


@dataclass(frozen=True)
class RecentSends:
    """The recent requests that count against a rate."""

    sends: tuple[tuple[datetime, int], ...] = ()
    """When, and how many, oldest first. A request may be dated late, but never early."""

    def room(self, rate: Rate, now: datetime) -> int:
        return max(0, rate.most - sum(count for _, count in self._current(rate, now)))

    def frees_at(self, rate: Rate, ahead: int = 0) -> datetime:
        """When one more request fits, if `ahead` others (fewer than the quota) go first."""
        allowed = rate.most - ahead
        for at, count in reversed(self.sends):
            allowed -= count
            if allowed <= 0:
                return after(at, rate.period)
        return EPOCH

    def add(self, rate: Rate, at: datetime) -> "RecentSends":
        sends = self._current(rate, at)
        place = bisect_right(sends, at, key=_time)
        for near in (place - 1, place):
            if 0 <= near < len(sends) and _same_step(rate, sends[near][0], at):
                merged = max(at, sends[near][0]), sends[near][1] + 1
                return RecentSends((*sends[:near], merged, *sends[near + 1 :]))
        return RecentSends((*sends[:place], (at, 1), *sends[place:]))

    def remove(self, at: datetime) -> "RecentSends":
        """Take back a request that was added for `at`, and has not yet left the window."""
        sends, place = self.sends, bisect_left(self.sends, at, key=_time)
        if place == len(sends):
            return self
        dated, count = sends[place]
        left = ((dated, count - 1),) if count > 1 else ()
        return RecentSends((*sends[:place], *left, *sends[place + 1 :]))

    def shifted(self, by: float) -> "RecentSends":
        return RecentSends(tuple((after(at, by), count) for at, count in self.sends))

    def _current(self, rate: Rate, now: datetime) -> tuple[tuple[datetime, int], ...]:
        return self.sends[bisect_right(self.sends, after(now, -rate.period), key=_time) :]


def _same_step(rate: Rate, a: datetime, b: datetime) -> bool:
    if rate.most <= _STEPS:
        return a == b
    step = rate.period / _STEPS
    return a.timestamp() // step == b.timestamp() // step


class Wait(NamedTuple):
    until: datetime
    reason: str
    cause: Literal["rate", "circuit", "budget", "retry_after"]
    name: str
    """The host or URL whose limit it is."""


@dataclass(frozen=True)
class Standing:
    """Where a limit stands."""

    next_at: datetime = EPOCH
    """When `min_interval` lets the next request go."""
    held_until: datetime = EPOCH
    """Until when the server itself has asked us to stay away."""
    failures: int = 0
    opened_at: datetime | None = None
    """When the circuit last opened, or None while it is closed."""
    open_until: datetime = EPOCH
    probe_until: datetime = EPOCH
    """While a probe is out, when it counts as lost."""
    window: RecentSends = field(default_factory=RecentSends)
    waiting: int = 0
    """How many of the places that will come free already have a deferred job waiting for them."""
    changed_at: datetime = field(default=EPOCH, compare=False)

    def wait(self, limit: Limit, now: datetime) -> Wait | None:
        """The longest wait that ends at a known time. One for `max_in_flight` does not."""
        rules, name = limit.rules, limit.name
        holds = rules.hold_on_retry_after or rules.hold_on_none_remaining
        held = self.held_until if holds else EPOCH
        opened = max(self.open_until, self.probe_until) if rules.circuit_failures else EPOCH
        spaced = self.next_at if rules.min_interval else EPOCH
        until = max(
            held, opened, spaced, self.window.frees_at(rules.quota) if rules.quota else EPOCH
        )
        if until <= now:
            return None
        if until == opened:
            return Wait(until, f"the circuit of {name} is open", "circuit", name)
        if until == held:
            return Wait(until, f"{name} has asked for no more requests yet", "retry_after", name)
        if until == spaced:
            reason = f"requests to {name} are kept {rules.min_interval:g} s apart"
            return Wait(until, reason, "rate", name)
        if limit.scope == "url" and rules.quota:
            reason = f"the budget of {rules.quota.most} submissions in 24 h for this URL is used up"
            return Wait(until, reason, "budget", name)
        return Wait(until, f"the rate of {rules.rate} for {name} is used up", "rate", name)

    def room(self, limit: Limit, in_flight: int, now: datetime) -> int:
        """How many requests may start now."""
        rules = limit.rules
        if self.wait(limit, now):
            return 0
        one_only = rules.min_interval or (self.opened_at and rules.circuit_failures)
        by_flight = (rules.max_in_flight or sys.maxsize) - in_flight
        by_rate = self.window.room(rules.quota, now) if rules.quota else sys.maxsize
        return max(0, min(by_flight, by_rate, 1 if one_only else sys.maxsize))

    def counted(self, rules: HostLimits, policy: Policy, now: datetime) -> "Standing":
        """After one more request has been let go."""
        state = self
        if rules.min_interval:
            state = replace(state, next_at=after(now, rules.min_interval))
        if rules.quota:
            window = state.window.add(rules.quota, now)
            state = replace(state, window=window, waiting=max(0, state.waiting - 1))
        if rules.circuit_failures and state.opened_at:
            state = replace(state, probe_until=after(now, policy.claim_timeout))
        return state

    def defer(self, limit: Limit, job: Job, now: datetime) -> tuple["Standing", Step] | None:
        """Defer a due job if its URL's budget is used up. A forced request always goes.

        Each job waits for a place of its own, or else for the last, so that a backlog does not
        wake and write an event for every job whenever one place comes free.
        """
        rate, wait = limit.rules.quota, self.wait(limit, now)
        if job.forced or not (rate and wait):
            return None
        ahead = min(self.waiting, rate.most - 1)
        draft, due_at = Draft(job, now), self.window.frees_at(rate, ahead)
        draft.add(ev.Deferred, hold="budget", reason=wait.reason, due_at=due_at)
        return replace(self, waiting=ahead + 1), draft.done("deferred", wait.reason)

    def answered(
        self, rules: HostLimits, policy: Policy, reply: Reply, sent_at: datetime, now: datetime
    ) -> "Standing":
        """After the reply to a request that was counted at `sent_at`."""
        # A straggler from before the circuit opened is not the probe.
        straggler = self.opened_at is not None and sent_at < self.open_until
        state = self if straggler else replace(self, probe_until=EPOCH)
        if never_left(reply):
            return replace(state, window=state.window.remove(sent_at))
        if reply.unsent or reply.outcome == Outcome.UNKNOWN:
            return state  # it says nothing about the server
        state = state._redated(rules, reply.duration or 0, sent_at, now)
        if wait := _asked_of_everyone(rules, policy, reply):
            state = replace(state, held_until=max(state.held_until, after(now, wait)))
        if rules.circuit_failures is None or straggler:
            return state
        if reply.outcome not in TRANSIENT:
            return replace(state, failures=0, opened_at=None)
        state = replace(state, failures=state.failures + 1)
        if state.failures < rules.circuit_failures:
            return state
        return replace(state, opened_at=now, open_until=after(now, rules.circuit_open))

    def lifted(self) -> "Standing":
        """With its circuit closed and the server's hold ended. What has been sent still counts."""
        return Standing(next_at=self.next_at, window=self.window, waiting=self.waiting)

    def _redated(
        self, rules: HostLimits, duration: float, claimed_at: datetime, now: datetime
    ) -> "Standing":
        """The request left some time after its claim, and the host counts it when it arrives."""
        state = self
        if rules.min_interval:
            next_at = after(now, rules.min_interval - duration)
            state = replace(state, next_at=max(state.next_at, next_at))
        if (rate := rules.quota) and claimed_at <= now < after(claimed_at, rate.period):
            # A slow reply is the host's own work, and no sign that the request arrived late.
            arrived_at = after(now, min(0, min(1, rate.period / 10) - duration))
            if arrived_at > claimed_at:
                state = replace(state, window=state.window.remove(claimed_at).add(rate, arrived_at))
        return state

    def as_of(self, rules: HostLimits, now: datetime) -> "Standing":
        """The state with no wait that the clock or the present limits cannot account for."""
        state, ahead = self, (self.changed_at - now).total_seconds()
        if ahead > CLOCK_SLACK:
            # How much time really passed is unknown. Our own waits end; the host's start again.
            state = replace(
                state,
                next_at=EPOCH,
                open_until=min(state.open_until, now),
                probe_until=EPOCH,
                held_until=max(EPOCH, after(state.held_until, -ahead)),
                window=state.window.shifted(-ahead),
                changed_at=now,
            )
        if rules.min_interval and state.next_at > after(now, rules.min_interval + CLOCK_SLACK):
            state = replace(state, next_at=EPOCH)
        longest = after(now, rules.circuit_open + CLOCK_SLACK)
        if rules.circuit_failures and state.open_until > longest:
            state = replace(state, open_until=now)
        return state

    def idle_at(self, rules: HostLimits) -> datetime:
        """When it can be forgotten. A run of failures is remembered for a day."""
        last = max(self.next_at, self.held_until, self.open_until, self.changed_at)
        if self.window.sends:
            # With no rate of our own, it is another process that counts them.
            period = rules.quota.period if rules.quota else 31 * DAY
            last = max(last, after(self.window.sends[-1][0], period))
        return after(last, DAY if self.failures else 0)


def never_left(reply: Reply) -> bool:
    """Whether the request stayed on this machine, and so counts against no limit."""
    return reply.unsent == "local" or not reply.left


def _asked_of_everyone(rules: HostLimits, policy: Policy, reply: Reply) -> float:
    """For how long the reply holds every request that shares the limit."""
    wait = 0.0
    if reply.reset_after and rules.hold_on_none_remaining and policy.server_hints:
        # Where a reply has both, Retry-After is the server's more exact word.
        wait = min(reply.retry_after or reply.reset_after, policy.retry_after_max)
    if rules.hold_on_retry_after and (asked := honoured_retry_after(reply, policy)) is not None:
        wait = max(wait, asked, policy.retry_after_min)
    return wait
