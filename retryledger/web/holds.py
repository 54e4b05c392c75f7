"""What keeps requests from leaving right now, by host and by kind."""

import re
from collections import Counter, defaultdict

from retryledger.adapters.store.guard_state import OpenCircuit, open_circuits
from retryledger.adapters.store.queries import health, limits
from retryledger.adapters.store.unit_of_work import Transaction
from retryledger.domain.hosts import HostState
from retryledger.domain.urls import host_of
from retryledger.projections.health import Subject, limited_under


class Holds:
    """All of it is read from the store, so it is right without the workers' configuration."""

    def __init__(self, transaction: Transaction) -> None:
        session, now = transaction.session, transaction.now
        states = limits.host_states(session).values()
        self.shut = {
            state.name: state
            for state in sorted(states, key=lambda state: state.name)
            if (state.opened_at and state.open_until > now) or state.held_until > now
        }
        """The hosts whose circuit is open, or which have asked us to stay away."""
        self.circuits = [s for s in self.shut.values() if s.opened_at and s.open_until > now]
        self.guarded = open_circuits(session, now)
        """The URLs that guards let only probes reach."""
        self.endpoints: defaultdict[str, list[str]] = defaultdict(list)
        """For each kind with an endpoint, the hosts that its requests have gone to."""
        for kind, host in health.endpoints(session):
            self.endpoints[kind].append(host)
        self._jobs: defaultdict[tuple[str, str], Counter[str]] = defaultdict(Counter)
        for kind, own_host, hold, count in health.held_jobs(session):
            self._jobs["kind", kind][hold] += count
            for host in self.endpoints.get(kind) or [_as_stored(own_host)]:
                self._jobs["host", host][hold] += count

    def states(self, subject: Subject, name: str) -> list[HostState]:
        """The open circuits and holds that stop requests to the host, or the kind's endpoint."""
        hosts = [name] if subject == "host" else self.endpoints.get(name, [])
        names = dict.fromkeys(each for host in hosts for each in limited_under(host))
        return [self.shut[name] for name in names if name in self.shut]

    def guard_circuits(self, subject: Subject, name: str) -> list[OpenCircuit]:
        return [circuit for circuit in self.guarded if _owner(subject, circuit) == name]

    def jobs(self, subject: Subject, name: str) -> list[tuple[str, int]]:
        """How many of its jobs each sort of hold keeps waiting."""
        return sorted(self._jobs.get((subject, name), Counter()).items())

    def names(self, subject: Subject, known: set[str]) -> set[str]:
        """The hosts or kinds that have any hold, without a second name for one that is `known`."""
        held = {name for of, name in self._jobs if of == subject}
        held |= {_owner(subject, circuit) for circuit in self.guarded}
        if subject == "kind":
            return held | {kind for kind in self.endpoints if self.states("kind", kind)}
        covered = {name for host in (*held, *known) for name in limited_under(host)}
        return held | set(map(_as_stored, self.shut.keys() - covered))


def _owner(subject: Subject, circuit: OpenCircuit) -> str:
    return circuit.kind if subject == "kind" else host_of(circuit.name)


def _as_stored(address: str) -> str:
    """A submission's host has no port if it is the scheme's own."""
    return re.sub(r":(80|443)$", "", address)
