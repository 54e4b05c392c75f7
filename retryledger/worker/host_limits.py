"""The host limits as they stand within one transaction."""

import sys
from collections import Counter
from datetime import datetime

from retryledger.adapters.config.settings import Config
from retryledger.adapters.http.sender import Sender
from retryledger.adapters.store.queries import due
from retryledger.adapters.store.unit_of_work import Transaction
from retryledger.domain.hosts import Gate
from retryledger.domain.job import Job
from retryledger.domain.outcomes import Reply
from retryledger.domain.time import to_micros
from retryledger.domain.urls import host_of


class Gates:
    """With no [hosts] configured it reads nothing, and every host has room."""

    def __init__(self, transaction: Transaction, config: Config, sender: Sender) -> None:
        self.config = config
        self._transaction = transaction
        self._sender = sender
        self._stored = due.load_gates(transaction.session) if config.hosts else {}
        self._gates = dict(self._stored)
        self._in_flight: Counter[str | None] | None = None
        self._taken: Counter[str] = Counter()
        self._names: dict[str, str | None] = {}

    def has_endpoint(self, kind: str) -> bool:
        return self._sender.route(kind).host is not None

    def host_of(self, kind: str, url_host: str) -> str:
        return self._sender.route(kind).host or url_host

    def host_of_job(self, job: Job) -> str:
        url = job.claim.url if job.claim else job.url
        return self.host_of(job.kind, host_of(url, with_default_port=True))

    def room(self, host: str) -> int:
        gate = self._gate(host)
        if gate is None:
            return sys.maxsize
        if self._in_flight is None:
            self._transaction.flush()  # so that the claims which just ended are not counted
            self._in_flight = Counter()
            for kind, url_host, count in due.in_flight(self._transaction.session):
                self._in_flight[self._name(self.host_of(kind, url_host))] += count
        limits, now = self.config.hosts[gate.name], self._transaction.now
        return max(0, gate.room(limits, self._in_flight[gate.name], now) - self._taken[gate.name])

    def is_shut(self, host: str) -> bool:
        """Its circuit is open, or a Retry-After holds it."""
        gate = self._gate(host)
        return gate is not None and self._transaction.now < max(gate.open_until, gate.held_until)

    def has_open_circuit(self, host: str) -> bool:
        gate = self._gate(host)
        return gate is not None and self._transaction.now < gate.open_until

    def opens_at(self, host: str) -> int | None:
        gate = self._gate(host)
        at = gate and gate.opens_at(self.config.hosts[gate.name])
        return to_micros(at) if at and at > self._transaction.now else None

    def take(self, host: str) -> None:
        """Set a place aside while planning. Only `claimed` changes what is stored."""
        if name := self._name(host):
            self._taken[name] += 1

    def claimed(self, host: str) -> None:
        if gate := self._gate(host):
            self._gates[gate.name] = gate.claimed(
                self.config.hosts[gate.name], self._transaction.now
            )

    def answered(self, job: Job, order_at: datetime, reply: Reply) -> None:
        gate = self._gate(self.host_of_job(job)) if self.config.hosts else None
        if gate is None:
            return
        policy = self.config.policy_for(job.kind)
        limits, now = self.config.hosts[gate.name], self._transaction.now
        self._gates[gate.name] = gate.answered(limits, policy, reply, order_at, now)

    def save(self) -> list[tuple[Gate, Gate]]:
        """Store the gates that changed, and return each as it was and as it is."""
        pairs = [(self._stored.get(name, Gate(name)), gate) for name, gate in self._gates.items()]
        changed = [(before, gate) for before, gate in pairs if before != gate]
        due.save_gates(self._transaction.session, [gate for _, gate in changed])
        return changed

    def _gate(self, host: str) -> Gate | None:
        name = self._name(host)
        return None if name is None else self._gates.get(name) or Gate(name)

    def _name(self, host: str) -> str | None:
        if host not in self._names:
            name = self.config.limited_as(host)
            self._names[host] = name if name in self.config.hosts else None
        return self._names[host]
