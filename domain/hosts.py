"""Limits on a host, shared by every job and every guard that sends to it."""

import re
import sys
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import datetime
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

from pydantic import BeforeValidator

from retryledger.domain.outcomes import Outcome, Reply
from retryledger.domain.policy import OptionalCount, Policy, Positive
from retryledger.domain.quotas import Rate, Window
from retryledger.domain.retry_rules import honoured_retry_after
from retryledger.domain.settings import Settings
from retryledger.domain.time import DAY, EPOCH, Seconds, after

CLOCK_SLACK = 5.0
"""A record dated further ahead than this was made by a clock that has since been put back."""

# What says that the host is in trouble, rather than one of its URLs or one of our workers.
_HOST_FAILURES = {Outcome.TIMEOUT, Outcome.CONNECTION, Outcome.HTTP_5XX, Outcome.HTTP_429}
_PATTERN = re.compile(r"(\*|(?:\*\.)?[\w.-]+|\[[0-9A-Fa-f:.]+\])(?::([0-9]{1,5}))?")


def _rate(given: object) -> str | None:
    if given is None or given is False:
        return None
    Rate.parse(str(given))
    return str(given)


class HostLimits(Settings):
    """docs/how-to/quotas.md explains each setting."""

    rate: Annotated[str | None, BeforeValidator(_rate)] = None
    """At most this many requests in any such period, written as "60/1m"."""
    min_interval: Seconds = 0
    """The least time between the starts of two requests."""
    max_in_flight: OptionalCount = None
    circuit_failures: OptionalCount = None
    """This many timeouts, connection errors, 5xx or 429 in a row open the host's circuit."""
    circuit_open: Positive = 300
    """How long it stays open before one probe may go."""
    hold_on_retry_after: bool = False
    """One job's Retry-After holds every job for the host."""
    hold_on_none_remaining: bool = True
    """A reply which says that the host's own rate limit is used up holds every job for it."""

    if TYPE_CHECKING:

        def __init__(self, **settings: Any) -> None: ...

    @cached_property
    def quota(self) -> Rate | None:
        return Rate.parse(self.rate) if self.rate else None


NO_LIMITS = HostLimits()


def host_pattern(name: str) -> str:
    """Check a key of the `hosts` table."""
    if not _PATTERN.fullmatch(name):
        raise ValueError("name a host as `api.example`, `api.example:8443`, `*.example` or `*`")
    return name.lower()


class Limited(NamedTuple):
    name: str
    """What is counted together: hosts with the same name share one HostState."""
    limits: HostLimits


class HostTable:
    """Finds a host's limits in a time that does not depend on how many entries there are."""

    def __init__(self, entries: Mapping[str, HostLimits]) -> None:
        self._entries = {_split(name): Limited(name, limits) for name, limits in entries.items()}

    def find(self, address: str) -> Limited:
        """The most specific entry that covers `host:port`. Entries are never combined."""
        host, port = _split(address)
        if exact := self._entry(host, port):
            return exact
        name = host if port in (None, 80, 443) else f"{host}:{port}"
        labels = host.split(".")
        for start in range(1, len(labels) + 1):
            if wild := self._entry(".".join(["*", *labels[start:]]), port):
                return Limited(name, wild.limits)
        return Limited(name, NO_LIMITS)

    def _entry(self, host: str, port: int | None) -> Limited | None:
        return self._entries.get((host, port)) or self._entries.get((host, None))


@lru_cache(maxsize=8192)
def _split(address: str) -> tuple[str, int | None]:
    """The port, and the host in the one spelling that DNS would look up."""
    host, _, port = address.rpartition(":")
    if not (host and port.isdecimal()):
        host, port = address, ""
    if not host.isascii():
        with suppress(UnicodeError):
            host = host.encode("idna").decode()
    return host.lower().removesuffix("."), int(port) if port else None


@dataclass(frozen=True)
class HostState:
    """Where a host stands against its limits. It is not history: a job waits here for free."""

    name: str
    next_at: datetime = EPOCH
    """When `min_interval` lets the next request go."""
    held_until: datetime = EPOCH
    """Until when the host itself has asked us to stay away."""
    failures: int = 0
    opened_at: datetime | None = None
    """When the circuit last opened, or None while it is closed."""
    open_until: datetime = EPOCH
    window: Window = field(default_factory=Window)
    changed_at: datetime = field(default=EPOCH, compare=False)

    def shut_until(self, limits: HostLimits) -> datetime:
        """The end of an open circuit or a hold, as opposed to the ordinary pacing of requests."""
        holds = limits.hold_on_retry_after or limits.hold_on_none_remaining
        return max(
            self.held_until if holds else EPOCH,
            self.open_until if limits.circuit_failures else EPOCH,
        )

    def opens_at(self, limits: HostLimits) -> datetime:
        return max(
            self.shut_until(limits),
            self.next_at if limits.min_interval else EPOCH,
            self.window.frees_at(limits.quota) if limits.quota else EPOCH,
        )

    def most_in_flight(self, limits: HostLimits) -> int | None:
        # Half open, the probe is whatever is in flight: when its claim ends, another may go.
        return 1 if self.opened_at and limits.circuit_failures else limits.max_in_flight

    def room(self, limits: HostLimits, in_flight: int, now: datetime) -> int:
        """How many requests may start now."""
        if now < self.opens_at(limits):
            return 0
        by_flight = (self.most_in_flight(limits) or sys.maxsize) - in_flight
        by_rate = self.window.room(limits.quota, now) if limits.quota else sys.maxsize
        return max(0, min(by_flight, by_rate, 1 if limits.min_interval else sys.maxsize))

    def claimed(self, limits: HostLimits, now: datetime) -> "HostState":
        state = self
        if limits.min_interval:
            state = replace(state, next_at=after(now, limits.min_interval))
        if limits.quota:
            state = replace(state, window=state.window.add(limits.quota, now))
        return state

    def answered(
        self, limits: HostLimits, policy: Policy, reply: Reply, claimed_at: datetime, now: datetime
    ) -> "HostState":
        if reply.unsent:
            return self  # the host had no part in this failure
        state = self._redated(limits, reply.duration or 0, claimed_at, now)
        if wait := _asked_of_everyone(limits, policy, reply):
            state = replace(state, held_until=max(state.held_until, after(now, wait)))
        if limits.circuit_failures is None:
            return state
        if state.opened_at and claimed_at < state.open_until:
            return state  # a straggler from before the circuit opened is not the probe
        if reply.outcome not in _HOST_FAILURES:
            return replace(state, failures=0, opened_at=None) if state.failures else state
        state = replace(state, failures=state.failures + 1)
        if state.failures < limits.circuit_failures:
            return state
        return replace(state, opened_at=now, open_until=after(now, limits.circuit_open))

    def _redated(
        self, limits: HostLimits, duration: float, claimed_at: datetime, now: datetime
    ) -> "HostState":
        """The request left some time after its claim, and the host counts it when it arrives."""
        state = self
        if limits.min_interval:
            next_at = after(now, limits.min_interval - duration)
            state = replace(state, next_at=max(state.next_at, next_at))
        if (rate := limits.quota) and claimed_at <= now < after(claimed_at, rate.period):
            # A slow reply is the host's own work, and no sign that the request arrived late.
            arrived_at = after(now, min(0, min(1, rate.period / 10) - duration))
            if arrived_at > claimed_at:
                state = replace(state, window=state.window.remove(claimed_at).add(rate, arrived_at))
        return state

    def as_of(self, limits: HostLimits, now: datetime) -> "HostState":
        """The state with no wait that the clock or the present limits cannot account for."""
        state, ahead = self, (self.changed_at - now).total_seconds()
        if ahead > CLOCK_SLACK:
            # How much time really passed is unknown. Our own waits end; the host's start again.
            state = replace(
                state,
                next_at=EPOCH,
                open_until=min(state.open_until, now),
                held_until=max(EPOCH, after(state.held_until, -ahead)),
                window=state.window.shifted(-ahead),
                changed_at=now,
            )
        if limits.min_interval and state.next_at > after(now, limits.min_interval + CLOCK_SLACK):
            state = replace(state, next_at=EPOCH)
        longest = after(now, limits.circuit_open + CLOCK_SLACK)
        if limits.circuit_failures and state.open_until > longest:
            state = replace(state, open_until=now)
        return state

    def is_idle(self, limits: HostLimits, now: datetime) -> bool:
        """Whether it can be forgotten. A run of failures is remembered for a day."""
        last = max(self.next_at, self.held_until, self.open_until, self.changed_at)
        if self.window.sends:
            # With no rate of our own, it is another process that counts them.
            period = limits.quota.period if limits.quota else 31 * DAY
            last = max(last, after(self.window.sends[-1][0], period))
        return after(last, DAY if self.failures else 0) <= now


def _asked_of_everyone(limits: HostLimits, policy: Policy, reply: Reply) -> float:
    wait = 0.0
    if reply.reset_after and limits.hold_on_none_remaining and policy.server_hints:
        # Where a reply has both, Retry-After is the server's more exact word.
        wait = min(reply.retry_after or reply.reset_after, policy.retry_after_max)
    if limits.hold_on_retry_after and (asked := honoured_retry_after(reply, policy)) is not None:
        wait = max(wait, asked, policy.retry_after_min)
    return wait
