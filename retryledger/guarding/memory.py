"""What one process knows of the failing requests and endpoints.

While the store answers, this only says which calls have to ask it. While the store is down, the
same rules are applied here instead. Readers take no lock.
"""

import threading
from collections import OrderedDict
from collections.abc import Iterable
from datetime import datetime
from typing import TypeVar

from retryledger.adapters.config.settings import Config
from retryledger.domain import guard
from retryledger.domain.commands.guard import Refusal
from retryledger.domain.guard import Standing
from retryledger.domain.guard_limits import CLOSED, Circuit, Traffic
from retryledger.domain.hosts import HostState
from retryledger.domain.job import Job
from retryledger.domain.urls import host_of
from retryledger.guarding.call import Call

V = TypeVar("V")

# A request that is forgotten here gets one try without a claim, and is then known again.
MOST_FAILING = 50_000
MOST_KEPT = 2_000


class Memory:
    def __init__(self, config: Config) -> None:
        self.lock = threading.Lock()
        self.failing: OrderedDict[str, None] = OrderedDict()
        """The ids of the guarded jobs that are not finished."""
        self.circuits: OrderedDict[str, Circuit] = OrderedDict()
        """Those with any failure."""
        self._config = config
        self._jobs: OrderedDict[str, Job] = OrderedDict()
        self._traffic: OrderedDict[str, Traffic] = OrderedDict()
        self._hosts: OrderedDict[str, HostState] = OrderedDict()

    def is_troubled(self, call: Call) -> bool:
        if call.id in self.failing:
            return True
        return bool(self.circuits) and self.circuits.get(call.circuit_id, CLOSED).is_open

    def hear(
        self, jobs: Iterable[tuple[str, bool]], circuits: Iterable[tuple[str, Circuit]]
    ) -> None:
        """Take in what other processes have stored."""
        with self.lock:
            for id, is_open in jobs:
                self._mark(id, is_open)
                if not is_open and guard.is_open(self._jobs.get(id)):
                    del self._jobs[id]
            for id, circuit in circuits:
                self._keep_circuit(id, circuit)

    def learn(self, standings: Iterable[tuple[Call, Standing]]) -> None:
        with self.lock:
            for call, standing in standings:
                self._keep(call, standing)

    def enter(self, call: Call, now: datetime) -> Refusal | None:
        with self.lock:
            decided = guard.enter(call.subject, self._standing(call), now, call.policy)
            if isinstance(decided, Refusal):
                return decided
            if call.is_paced and (refusal := self._take_from_rate(call, now)):
                return refusal
            standing, call.remembered = decided
            self._keep(call, standing)
            return None

    def leave(self, call: Call, now: datetime) -> None:
        tried, reply = call.remembered or call.stored or call.unasked(), call.timed_reply()
        with self.lock:
            before = self._standing(call)
            self._keep(call, guard.leave(call.subject, before, tried, reply, now, call.policy))

    def _take_from_rate(self, call: Call, now: datetime) -> Refusal | None:
        address = host_of(call.url, with_default_port=True)
        name, limits = self._config.host_table.find(address)
        state = self._hosts.get(name) or HostState(name)
        if (until := state.opens_at(limits)) > now:
            return Refusal("rate", until, f"the rate for {name} is used up")
        _put(self._hosts, name, state.claimed(limits, now), MOST_KEPT)
        return None

    def _standing(self, call: Call) -> Standing:
        return Standing(
            self._jobs.get(call.id),
            self.circuits.get(call.circuit_id, CLOSED),
            self._traffic.get(call.traffic_id, Traffic()),
        )

    def _keep(self, call: Call, standing: Standing) -> None:
        id, job = call.id, standing.job
        self._mark(id, guard.is_open(job))
        if job and (guard.is_open(job) or call.policy.budget):
            _put(self._jobs, id, job, MOST_KEPT)
        else:
            self._jobs.pop(id, None)
        self._keep_circuit(call.circuit_id, standing.circuit)
        _put(self._traffic, call.traffic_id, standing.traffic, MOST_KEPT)

    def _mark(self, id: str, is_open: bool) -> None:
        if is_open:
            _put(self.failing, id, None, MOST_FAILING)
        else:
            self.failing.pop(id, None)

    def _keep_circuit(self, id: str, circuit: Circuit) -> None:
        if circuit.failures:
            _put(self.circuits, id, circuit, MOST_KEPT)
        else:
            self.circuits.pop(id, None)


def _put(table: OrderedDict[str, V], key: str, value: V, most: int) -> None:
    table[key] = value
    table.move_to_end(key)
    if len(table) > most:
        table.popitem(last=False)
