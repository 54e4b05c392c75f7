"""Applying the host limits within one transaction, for workers and for guards."""

import sys
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import replace
from datetime import datetime
from typing import NamedTuple

from retryledger.adapters.config.settings import Config
from retryledger.adapters.store.queries import due, limits
from retryledger.adapters.store.unit_of_work import Transaction
from retryledger.domain.hosts import CLOCK_SLACK, NO_LIMITS, HostLimits, HostState, Limited
from retryledger.domain.job import Job
from retryledger.domain.outcomes import Reply
from retryledger.domain.time import after, to_micros
from retryledger.domain.urls import host_of

# The longest that `work --once` and `submit` wait for a rate to allow more, in seconds.
_BRIEF = 10


class Wait(NamedTuple):
    until: datetime
    reason: str


def is_paced(config: Config, url: str) -> bool:
    """Whether each request to the URL's host has to be counted in the store before it leaves."""
    found = config.host_table.find(_address(url)).limits
    return bool(found.rate or found.min_interval)


def admit(transaction: Transaction, config: Config, url: str) -> Wait | None:
    """Count a request that no worker sends, or say how long it has to wait."""
    hosts, host = HostLimiter(transaction, config), _address(url)
    wait = hosts.wait(host)
    if wait is None:
        hosts.claimed(host)
    hosts.save()
    return wait


def report(
    transaction: Transaction,
    config: Config,
    url: str,
    kind: str,
    reply: Reply,
    started_at: datetime,
) -> None:
    """Pass on the reply to such a request."""
    hosts = HostLimiter(transaction, config)
    hosts.answered(_address(url), kind, reply, started_at)
    hosts.save()


def forget_idle(transaction: Transaction, config: Config) -> None:
    """A wildcard makes a row for every host that is sent to, and most are soon of no use."""
    session, now = transaction.session, transaction.now
    idle = [
        name
        for name, state in limits.host_states(session).items()
        if state.is_idle(config.host_table.find(name).limits, now)
    ]
    limits.forget_hosts(session, idle)
    limits.forget_url_budgets(session, to_micros(now))


class HostLimiter:
    """A `host` here is `name:port`. Only the hosts that are asked about are read.

    endpoints: the host of each kind that sends to an endpoint rather than to its jobs' URLs.
    """

    def __init__(
        self, transaction: Transaction, config: Config, endpoints: Mapping[str, str] | None = None
    ) -> None:
        self.config = config
        self.endpoints = endpoints or {}
        self._transaction = transaction
        self._limited: dict[str, Limited] = {}
        self._stored: dict[str, HostState] = {}
        self._states: dict[str, HostState] = {}
        self._in_flight: Counter[str] | None = None
        self._any = True

    def expect_none(self) -> None:
        """The caller has seen that no host has a stored state, so none needs looking for."""
        self._any = False

    def host_of_job(self, job: Job) -> str:
        return self.endpoints.get(job.kind) or _address(job.claim.url if job.claim else job.url)

    def load(self, hosts: Iterable[str]) -> None:
        """Read many hosts with one query, where each would otherwise make its own."""
        wanted = dict(
            found for host in hosts if (found := self._find(host)).name not in self._states
        )
        if wanted:
            stored = limits.host_states(self._transaction.session, wanted) if self._any else {}
            for name, allowed in wanted.items():
                state = self._stored[name] = stored.get(name) or HostState(name)
                if name in stored:
                    state = state.as_of(allowed, self._transaction.now)
                self._states[name] = state

    def name_of(self, host: str) -> str:
        return self._find(host).name

    def room(self, host: str) -> int:
        """How many requests may start now."""
        state, allowed = self._state(host)
        if allowed is NO_LIMITS and state.held_until <= self._transaction.now:
            return sys.maxsize
        out = self._out()[state.name] if state.most_in_flight(allowed) else 0
        return state.room(allowed, out, self._transaction.now)

    def wait(self, host: str) -> Wait | None:
        """A wait that ends at a known time. One for `max_in_flight` ends with a reply instead."""
        state, allowed = self._state(host)
        until = state.opens_at(allowed)
        if until <= self._transaction.now:
            return None
        reasons = {
            state.next_at: f"requests to {state.name} are kept {allowed.min_interval:g} s apart",
            state.held_until: f"{state.name} has asked for no more requests yet",
            state.open_until: f"the circuit of {state.name} is open",
        }
        used_up = f"the rate of {allowed.rate} for {state.name} is used up"
        return Wait(until, reasons.get(until, used_up))

    def is_shut(self, host: str) -> bool:
        """Its circuit is open, it has asked us to stay away, or its rate is used up for a while."""
        state, allowed = self._state(host)
        now = self._transaction.now
        if allowed.quota and after(now, _BRIEF) < state.window.frees_at(allowed.quota):
            return True
        return now < state.shut_until(allowed)

    def has_open_circuit(self, host: str) -> bool:
        state, allowed = self._state(host)
        return bool(allowed.circuit_failures) and self._transaction.now < state.open_until

    def claimed(self, host: str) -> None:
        if self._find(host).limits is not NO_LIMITS:
            state, allowed = self._state(host)
            self._states[state.name] = state.claimed(allowed, self._transaction.now)

    def heeds(self, host: str, reply: Reply) -> bool:
        """Whether the reply can change the host's state."""
        return bool(reply.reset_after) or self._find(host).limits is not NO_LIMITS

    def answered(self, host: str, kind: str, reply: Reply, claimed_at: datetime) -> None:
        if self.heeds(host, reply):
            state, allowed = self._state(host)
            policy, now = self.config.policy_for(kind), self._transaction.now
            self._states[state.name] = state.answered(allowed, policy, reply, claimed_at, now)

    def is_stored(self, host: str) -> bool:
        """Whether its state would outlast this transaction with no write."""
        state, _ = self._state(host)
        return state is self._stored[state.name]

    def changes(self) -> list[tuple[HostState, HostState]]:
        """The states that differ from what is stored, each as it was and as it is."""
        pairs = ((self._stored[name], state) for name, state in self._states.items())
        return [(was, state) for was, state in pairs if was is not state and was != state]

    def save(self) -> list[tuple[HostState, HostState]]:
        now = self._transaction.now
        changes = [(was, replace(state, changed_at=now)) for was, state in self.changes()]
        limits.save_host_states(self._transaction.session, [state for _, state in changes])
        return changes

    def _state(self, host: str) -> tuple[HostState, HostLimits]:
        name, allowed = self._find(host)
        if name not in self._states:
            self.load([host])
        return self._states[name], allowed

    def _find(self, host: str) -> Limited:
        if host not in self._limited:
            self._limited[host] = self.config.host_table.find(host)
        return self._limited[host]

    def _out(self) -> Counter[str]:
        if self._in_flight is None:
            self._transaction.flush()  # so that the claims which just ended are not counted
            self._in_flight = Counter()
            # A claim dated in the future would not expire, and would keep its place until then.
            latest = to_micros(after(self._transaction.now, CLOCK_SLACK))
            for kind, host, count in due.in_flight(self._transaction.session, latest):
                self._in_flight[self.name_of(self.endpoints.get(kind, host))] += count
        return self._in_flight


def _address(url: str) -> str:
    return host_of(url, with_default_port=True)
