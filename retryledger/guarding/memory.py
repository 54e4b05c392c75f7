"""What one process knows without asking the store, and what it does while the store is down."""

import threading
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from datetime import datetime

from retryledger.adapters.config.settings import Config
from retryledger.adapters.store.store import Store
from retryledger.domain.commands import guard
from retryledger.domain.commands.guard import Refusal, Try
from retryledger.domain.guard import mark_of
from retryledger.domain.job import Job
from retryledger.guarding.batch import Errand, ErrandBatch
from retryledger.guarding.call import Call

# A request that is forgotten here gets one try without asking, and is then known again.
MOST_KNOWN = 20_000
_MOST_STAND_IN_WRITES = 20_000


class Known:
    """The guarded jobs that are not finished. Readers take no lock."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.jobs: dict[str, str] = {}
        """What holds each, or "" if its tries need not ask the store."""
        self.marks: set[str] = set()
        """Those of their URLs, and a few more that are out of date."""

    def learn(self, jobs: Mapping[str, Job | None]) -> None:
        self.hear((id, _hold(job)) for id, job in jobs.items())

    def hear(self, holds: Iterable[tuple[str, str | None]]) -> None:
        """None stands for a job that is finished."""
        with self.lock:
            for id, hold in holds:
                if hold is None:
                    self.jobs.pop(id, None)
                else:
                    self.marks.add(mark_of(id))
                    self.jobs[id] = hold
            if len(self.jobs) > MOST_KNOWN:
                # The oldest go first, and those that nothing holds before the others.
                for id in sorted(self.jobs, key=lambda id: self.jobs[id] != "")[: MOST_KNOWN // 4]:
                    del self.jobs[id]
            if len(self.marks) > 2 * len(self.jobs):
                self.marks = set(map(mark_of, self.jobs))


def _hold(job: Job | None) -> str | None:
    if job is None or not guard.is_open(job):
        return None
    return "paused" if job.paused else job.hold or ("submitting" if job.claim else "")


class MemoryLedger:
    """A ledger in memory, which applies the same rules for this process while the store is down."""

    def __init__(self, config: Config, known: Known, now: Callable[[], datetime]) -> None:
        self._config = config
        self._known = known
        self._now = now
        self._lock = threading.Lock()
        self._store: Store | None = None
        self._writes = 0

    def ask(self, call: Call) -> Refusal | Try:
        if self._known.jobs.get(call.id or "") == "paused":
            return guard.paused(self._now(), call.policy)
        [answer] = self._run((ErrandBatch.ask, replace(call, gave_up=False))).answers.values()
        call.remembered = answer if isinstance(answer, Try) else None
        return answer

    def end(self, call: Call) -> None:
        if call.id in self._known.jobs or call.remembered:
            self._run((ErrandBatch.end, replace(call, answer=call.remembered)))

    def forget(self) -> None:
        with self._lock:
            if self._store:
                self._store.close()
            self._store, self._writes = None, 0

    def _run(self, errand: Errand) -> ErrandBatch:
        if self._writes >= _MOST_STAND_IN_WRITES:
            self.forget()
        with self._lock:
            self._store = self._store or Store(":memory:", clock=self._now)
            self._writes += 1
            batch = self._store.write(lambda t: ErrandBatch(t, self._config, [errand]))
        # The store may still have a job open that has ended here, and has to hear of its success.
        self._known.hear((id, _hold(job) or "") for id, job in batch.jobs.items() if job)
        return batch
