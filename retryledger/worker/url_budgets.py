"""Applying the kinds' budgets for each URL within one transaction."""

from collections.abc import Iterable
from datetime import datetime

from retryledger.adapters.config.settings import Config
from retryledger.adapters.store.queries import limits
from retryledger.adapters.store.unit_of_work import Transaction
from retryledger.domain.commands.step import Step
from retryledger.domain.hosts import CLOCK_SLACK
from retryledger.domain.job import Job
from retryledger.domain.time import DAY, after, from_micros, to_micros
from retryledger.domain.url_budget import UrlBudget
from retryledger.domain.urls import digest


class UrlBudgets:
    """Each is kept as a running count, since one URL may have had a million jobs."""

    def __init__(self, transaction: Transaction, config: Config) -> None:
        self._transaction = transaction
        self._limits = {name: k.url_budget for name, k in config.kinds.items() if k.url_budget}
        self._budgets: dict[str, UrlBudget] = {}

    def load(self, jobs: Iterable[Job]) -> None:
        """Call it with the jobs before any other method is."""
        urls = {_name(job.kind, _url(job)): _url(job) for job in jobs if job.kind in self._limits}
        wanted = [name for name in urls if name not in self._budgets]
        if not wanted:
            return
        session, now = self._transaction.session, self._transaction.now
        stored = limits.url_budgets(session, wanted)
        self._budgets |= {name: budget.as_of(now) for name, budget in stored.items()}
        if new := {name: UrlBudget() for name in wanted if name not in stored}:
            # The budget may be newer than the day's first submissions, or the ledger restored.
            day = to_micros(after(now, -DAY)), to_micros(after(now, CLOCK_SLACK))
            for kind, url, at in limits.submissions_to(session, {urls[n] for n in new}, *day):
                if (name := _name(kind, url)) in new:
                    new[name] = new[name].spent(self._limits[kind], from_micros(at))
            self._budgets |= new

    def defer(self, job: Job) -> Step | None:
        if limit := self._limits.get(job.kind):
            name = _name(job.kind, _url(job))
            if deferred := self._budgets[name].defer(job, limit, self._transaction.now):
                self._budgets[name], step = deferred
                return step
        return None

    def spend(self, job: Job) -> None:
        if limit := self._limits.get(job.kind):
            name = _name(job.kind, _url(job))
            self._budgets[name] = self._budgets[name].spent(limit, self._transaction.now)

    def refund(self, job: Job, claimed_at: datetime) -> None:
        if job.kind in self._limits:
            name = _name(job.kind, _url(job))
            self._budgets[name] = self._budgets[name].refunded(claimed_at)

    def save(self) -> None:
        idle_at = to_micros(after(self._transaction.now, DAY))
        limits.save_url_budgets(self._transaction.session, self._budgets, idle_at)


def _url(job: Job) -> str:
    return job.claim.url if job.claim else job.url


def _name(kind: str, url: str) -> str:
    """A digest, so that purging a job leaves no URL behind."""
    return digest(kind, url)
