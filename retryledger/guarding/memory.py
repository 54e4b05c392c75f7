"""What one process knows without asking the store, and what it does while the store is down."""

import threading
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from datetime import datetime

from retryledger.adapters.config.settings import Config
from retryledger.adapters.store.store import Store
from retryledger.adapters.store.unit_of_work import Transaction
from retryledger.domain.commands import guard
from retryledger.domain.commands.guard import Refusal
from retryledger.domain.guard import mark_of
from retryledger.domain.job import Job
from retryledger.guarding.batch import Batch
from retryledger.guarding.call import Call

# A request that is forgotten here gets one try without asking, and is then known again.
MOST_KNOWN = 20_000
_MOST_STAND_IN_WRITES = 20_000


class Known:
    """The guarded jobs that are not finished. Readers take no lock."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.jobs: dict[str, str] = {}
        """What holds each, or "" if its tries need not ask the store."""
        self.marks: Counter[str] = Counter()

    def add(self, id: str) -> None:
        if id not in self.jobs:
            self.hear([(id, "")])

    def learn(self, jobs: Mapping[str, Job | None]) -> None:
        self.hear((id, _hold(job)) for id, job in jobs.items())

    def hear(self, holds: Iterable[tuple[str, str | None]]) -> None:
        """None stands for a job that is finished."""
        with self.lock:
            for id, hold in holds:
                if hold is None:
                    self._forget(id)
                    continue
                self.marks[mark_of(id)] += id not in self.jobs
                self.jobs[id] = hold
            if len(self.jobs) > MOST_KNOWN:
                # The oldest go first, and those that nothing holds before the others.
                for id in sorted(self.jobs, key=lambda id: self.jobs[id] != "")[: MOST_KNOWN // 4]:
                    self._forget(id)

    def _forget(self, id: str) -> None:
        if self.jobs.pop(id, None) is not None:
            self.marks[mark := mark_of(id)] -= 1
            if not self.marks[mark]:
                del self.marks[mark]


def _hold(job: Job | None) -> str | None:
    if job is None or not guard.is_open(job):
        return None
    return "paused" if job.paused else job.hold or ("submitting" if job.claim else "")


class StandIn:
    """A ledger in memory, which applies the same rules for this process while the store is down."""

    def __init__(self, config: Config, known: Known, now: Callable[[], datetime]) -> None:
        self._config = config
        self._known = known
        self._now = now
        self._lock = threading.Lock()
        self._store: Store | None = None
        self._writes = 0

    def enter(self, call: Call) -> Refusal | None:
        if self._known.jobs.get(call.id or "") == "paused":
            return guard.paused(self._now(), call.policy)
        answer = self._write(call, lambda batch: batch.answer(call)).answers[call]
        if isinstance(answer, Refusal):
            return answer
        call.remembered = answer
        return None

    def leave(self, call: Call) -> None:
        if call.id in self._known.jobs or call.remembered:
            self._write(call, lambda batch: batch.leave(call, call.remembered))

    def close(self) -> None:
        with self._lock:
            self._forget()

    def _write(self, call: Call, work: Callable[[Batch], object]) -> Batch:
        def write(transaction: Transaction) -> Batch:
            batch = Batch(transaction, self._config, [call])
            work(batch)
            batch.save()
            return batch

        with self._lock:
            if self._writes >= _MOST_STAND_IN_WRITES:
                self._forget()
            self._store = self._store or Store(":memory:", clock=self._now)
            self._writes += 1
            batch = self._store.write(write)
        # The store may still have a job open that has ended here, and has to hear of its success.
        self._known.hear((id, _hold(job) or "") for id, job in batch.jobs.items() if job)
        return batch

    def _forget(self) -> None:
        if self._store:
            self._store.close()
        self._store, self._writes = None, 0
