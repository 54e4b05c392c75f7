"""One transaction's share of the guarded calls: those that have ended, and those that ask."""

from collections import Counter
from collections.abc import Mapping, Sequence

from retryledger.adapters.config.settings import Config
from retryledger.adapters.store import guard_state
from retryledger.adapters.store.guard_state import Limit
from retryledger.adapters.store.unit_of_work import Transaction
from retryledger.domain import guard
from retryledger.domain.commands.guard import Refusal, Try, catch_up
from retryledger.domain.guard import Standing
from retryledger.domain.guard_limits import Circuit, Traffic
from retryledger.domain.outcomes import Outcome
from retryledger.domain.policy import Policy
from retryledger.domain.time import after
from retryledger.guarding import sightings
from retryledger.guarding.call import Call
from retryledger.guarding.memory import Memory
from retryledger.guarding.sightings import Refused, Tally
from retryledger.services import host_limits

_IDLE_JOBS_AT_ONCE = 1000


class Batch:
    """It changes nothing outside its transaction, which may be run again."""

    def __init__(self, transaction: Transaction, config: Config, memory: Memory) -> None:
        self.answers: dict[Call, Refusal | Try] = {}
        self.standings: list[tuple[Call, Standing]] = []
        """What to remember once the transaction has committed."""
        self._transaction = transaction
        self._config = config
        self._memory = memory
        self._touched: set[str] = set()
        self._circuits: dict[str, Circuit] = {}
        self._traffic: dict[str, Traffic] = {}
        self._changed: dict[str, Limit] = {}

    def record(self, ended: Sequence[Call], refused: Mapping[Refused, Tally]) -> None:
        transaction, now = self._transaction, self._transaction.now
        hosts = {call.traffic_id: call for call in ended}
        self._traffic |= guard_state.traffic(transaction.session, hosts)
        seen: list[Call] = []
        healthy: Counter[str] = Counter()
        for call in ended:
            assert call.reply
            if call.would_be_refused:
                in_job = False
            elif self._is_routine(call):
                healthy[call.traffic_id] += 1
                in_job = False
            else:
                in_job = self._leave(call)
            if not in_job and not call.reply.unsent:
                seen.append(call)
        for id, count in healthy.items():
            call = hosts[id]
            self._set_traffic(call, self._traffic[id].counted(now, call.policy, firsts=count))
        sightings.store(transaction, seen, refused)

    def answer(self, call: Call, *, may_write: bool) -> None:
        """Without `may_write`, a call that needs a write is left unanswered."""
        before = self._standing(call)
        decided = guard.enter(call.subject, before, self._transaction.now, call.policy)
        if isinstance(decided, Refusal):
            self.answers[call] = decided
            self.standings.append((call, before))
            return
        standing, tried = decided
        if not may_write and (call.is_paced or standing != before):
            return
        if call.is_paced and (wait := host_limits.admit(self._transaction, self._config, call.url)):
            self.answers[call] = Refusal("rate", wait.until, wait.reason)
            return
        self.answers[call] = tried
        self._apply(call, before, standing)

    def has_idle_state(self, policies: Mapping[str, Policy]) -> bool:
        session, now = self._transaction.session, self._transaction.now
        return guard_state.has_expired(session, now) or any(
            self._idle_jobs(kind, policy, 1) for kind, policy in policies.items()
        )

    def clear_idle_state(self, policies: Mapping[str, Policy]) -> None:
        transaction = self._transaction
        transaction.flush()
        guard_state.forget_expired(transaction.session, transaction.now)
        for kind, policy in policies.items():
            for job in transaction.jobs(self._idle_jobs(kind, policy, _IDLE_JOBS_AT_ONCE)).values():
                transaction.append(catch_up(job, transaction.now, policy))

    def save(self) -> None:
        guard_state.save(self._transaction.session, self._changed.values(), self._transaction.now)

    def _idle_jobs(self, kind: str, policy: Policy, limit: int) -> list[str]:
        before = after(self._transaction.now, -policy.abandon_after)
        return guard_state.idle_jobs(self._transaction.session, kind, before, limit)

    def _is_routine(self, call: Call) -> bool:
        """A success with nothing to settle, which needs no look at the store."""
        assert call.reply
        if call.reply.outcome != Outcome.OK or call.recorded or call.stored or call.remembered:
            return False
        id = call.id
        if id in self._memory.failing or id in self._touched:
            return False
        if not (self._memory.circuits or self._circuits):
            return True
        circuit = self._circuits.get(call.circuit_id) or self._memory.circuits.get(call.circuit_id)
        return not (circuit and circuit.failures)

    def _leave(self, call: Call) -> bool:
        """Returns whether the call is now in a job's history."""
        transaction, reply = self._transaction, call.timed_reply()
        tried, before = call.stored or call.unasked(), self._standing(call)
        standing = guard.leave(call.subject, before, tried, reply, transaction.now, call.policy)
        self._apply(call, before, standing)
        if call.is_paced:
            kind, url = call.kind, call.url
            host_limits.report(transaction, self._config, url, kind, reply, tried.sent_at)
        return bool(standing.steps)

    def _standing(self, call: Call) -> Standing:
        session = self._transaction.session
        if call.circuit_id not in self._circuits:
            self._circuits[call.circuit_id] = guard_state.circuit(session, call.circuit_id)
        if call.traffic_id not in self._traffic:
            self._traffic |= guard_state.traffic(session, [call.traffic_id])
        job = self._transaction.job(call.id)
        return Standing(job, self._circuits[call.circuit_id], self._traffic[call.traffic_id])

    def _apply(self, call: Call, before: Standing, standing: Standing) -> None:
        for step in standing.steps:
            self._transaction.append(step)
            self._touched.add(step.job.id)
        if (circuit := standing.circuit) != before.circuit:
            id, now = call.circuit_id, self._transaction.now
            # A circuit that has closed keeps its row until other processes have seen it.
            expires_at = max(circuit.expires_at(call.policy), after(now, 60))
            self._circuits[id] = circuit
            self._changed[id] = Limit(id, call.kind, call.endpoint, circuit, expires_at)
        self._set_traffic(call, standing.traffic)
        self.standings.append((call, standing))

    def _set_traffic(self, call: Call, traffic: Traffic) -> None:
        id = call.traffic_id
        if traffic != self._traffic[id]:
            self._traffic[id] = traffic
            expires_at = traffic.expires_at(call.policy)
            self._changed[id] = Limit(id, call.kind, None, traffic, expires_at)
