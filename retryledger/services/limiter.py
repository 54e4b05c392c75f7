"""Applying the limits of hosts, URLs and endpoints in one transaction, for workers and guards."""

import sys
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from datetime import datetime
from functools import lru_cache
from typing import NamedTuple

from retryledger.adapters.config.settings import Config
from retryledger.adapters.store import limits as stored_limits
from retryledger.adapters.store import ordering
from retryledger.adapters.store.queries import due
from retryledger.adapters.store.unit_of_work import Transaction
from retryledger.domain.commands.step import Step
from retryledger.domain.job import Job
from retryledger.domain.limits import NO_LIMITS, Limit, endpoint_of, of_endpoint, of_url
from retryledger.domain.outcomes import Reply
from retryledger.domain.policy import Policy
from retryledger.domain.standing import CLOCK_SLACK, Standing, never_left
from retryledger.domain.standing import Wait as Wait
from retryledger.domain.text import printable
from retryledger.domain.time import DAY, after, from_micros, iso, to_micros
from retryledger.domain.urls import host_of
from retryledger.projections.health import limited_under

_FRESH = Standing()


class Subject(NamedTuple):
    """One request, as limits see it."""

    kind: str
    url: str
    """As a job has it: normalised, with secrets masked."""
    method: str | None = None
    poll: bool = False
    """A poll uses none of its URL's budget."""
    policy: Policy | None = None
    """If it is not that of the kind."""

    @classmethod
    def of(cls, job: Job) -> "Subject":
        """The request that the job has out, or else its next."""
        if job.claim:
            return cls(job.kind, job.claim.url, poll=job.claim.poll_deadline is not None)
        return cls(job.kind, job.url)


class Change(NamedTuple):
    limit: Limit
    before: Standing
    after: Standing


class Limiter:
    """Only the limits that are asked about are read, and each is locked before it is changed.

    endpoints: `host:port` for each kind that sends to an endpoint rather than to its jobs' URLs.
    """

    def __init__(
        self, transaction: Transaction, config: Config, endpoints: Mapping[str, str] | None = None
    ) -> None:
        self.config = config
        self.endpoints = endpoints or {}
        self._transaction = transaction
        self._hosts: dict[str, Limit] = {}
        self._locked: set[str] = set()
        self._read: dict[str, tuple[Limit, Standing]] = {}
        self._standings: dict[str, Standing] = {}
        self._in_flight: Counter[str] | None = None
        self._any = True

    @staticmethod
    def applies(config: Config, kind: str, url: str, policy: Policy | None = None) -> bool:
        """Whether the user has set a limit that has to count such a request before it leaves."""
        if config.kind(kind).url_budget or (policy or config.policy_for(kind)).endpoint_failures:
            return True
        rules = config.host_table.limit(_address(url)).rules if config.hosts else NO_LIMITS
        return any(
            (rules.rate, rules.min_interval, rules.circuit_failures, rules.hold_on_retry_after)
        )

    def address(self, subject: Subject) -> str:
        """The `host:port` that the request goes to."""
        return self.endpoints.get(subject.kind) or _address(subject.url)

    def of_host(self, address: str) -> Limit:
        if address not in self._hosts:
            self._hosts[address] = self.config.host_table.limit(address)
        return self._hosts[address]

    def counting(self, subject: Subject, reply: Reply | None = None) -> list[Limit]:
        """The limits that the request changes or, given its reply, that the reply may change."""
        kind, url = subject.kind, subject.url
        host, policy = self.of_host(self.address(subject)), self._policy(subject)
        found = [host] if host.rules is not NO_LIMITS or (reply and reply.reset_after) else []
        budget = self.config.kind(kind).url_budget
        if budget and not subject.poll and (reply is None or never_left(reply)):
            found.append(of_url(kind, url, budget))
        if policy.guarded and (failures := policy.endpoint_failures):
            method = subject.method or ""
            found.append(of_endpoint(kind, method, endpoint_of(url), failures, policy.max_delay))
        return found

    def lock(self, subjects: Iterable[Subject]) -> None:
        """Wait for the limits of many requests at once, where each would otherwise wait alone."""
        self._lock([limit for subject in subjects for limit in self.counting(subject)])

    def try_lock(self, limits: Iterable[Limit]) -> set[str]:
        """Lock those that no other writer has in hand, and return the ids of the rest."""
        return self._lock(limits, wait=False)

    def try_lock_hosts(self, addresses: Iterable[str]) -> set[str]:
        """Likewise for those hosts that have limits. It returns the addresses of the rest."""
        limited = {
            it: limit for it in addresses if (limit := self.of_host(it)).rules is not NO_LIMITS
        }
        taken = self.try_lock(limited.values())
        return {address for address, limit in limited.items() if limit.id in taken}

    def load(self, limits: Iterable[Limit]) -> None:
        """Read many limits with one query, where each would otherwise make its own."""
        wanted = {limit.id: limit for limit in limits if limit.id not in self._standings}
        if not wanted:
            return
        ids = wanted if self._any else wanted.keys() & self._locked
        found = stored_limits.load(self._transaction.session, ids)
        found |= self._recount([it for id, it in wanted.items() if id not in found])
        for id, limit in wanted.items():
            standing = found.get(id, _FRESH)
            self._read[id] = limit, standing
            self._standings[id] = standing.as_of(limit.rules, self._transaction.now)

    def expect_none(self) -> None:
        """The caller has just seen that the store has no limits, so only locked ones are read."""
        self._any = False

    def standing(self, limit: Limit) -> Standing:
        if limit.id not in self._standings:
            self.load([limit])
        return self._standings[limit.id]

    def room(self, host: Limit) -> int:
        """How many requests to the host may start now."""
        standing = self.standing(host)
        if standing is _FRESH and host.rules is NO_LIMITS:
            return sys.maxsize
        out = self._out()[host.id] if host.rules.max_in_flight else 0
        return standing.room(host, out, self._transaction.now)

    def admit(self, subject: Subject) -> Wait | None:
        """Count the request, or give the longest that any of its limits makes it wait."""
        counting = self.counting(subject)
        self._lock(counting)
        limits = [self.of_host(self.address(subject)), *counting]
        waits = (self.standing(limit).wait(limit, self._transaction.now) for limit in limits)
        if (wait := max(filter(None, waits), default=None)) is None:
            self.count(subject, counting)
        return wait

    def count(self, subject: Subject, limits: Sequence[Limit]) -> None:
        """Count one request against limits that are locked."""
        for limit in limits:
            policy, now = self._policy(subject), self._transaction.now
            self._standings[limit.id] = self.standing(limit).counted(limit.rules, policy, now)
            if limit.rules.max_in_flight:
                self._out()[limit.id] += 1

    def defer(self, job: Job, limits: Sequence[Limit]) -> Step | None:
        """Put off a due job if its URL's budget, among these locked limits, is used up."""
        for limit in (limit for limit in limits if limit.scope == "url"):
            if deferred := self.standing(limit).defer(limit, job, self._transaction.now):
                self._standings[limit.id], step = deferred
                return step
        return None

    def answered(self, subject: Subject, reply: Reply, sent_at: datetime) -> None:
        limits = self.counting(subject, reply)
        self._lock(limits)
        for limit in limits:
            policy, now = self._policy(subject), self._transaction.now
            standing = self.standing(limit)
            self._standings[limit.id] = standing.answered(limit.rules, policy, reply, sent_at, now)

    def lift(self, kind: str, url: str) -> bool:
        """End the open circuits and the hold that stop such requests. Say if there were any."""
        host = self.of_host(self.address(Subject(kind, url)))
        ids = stored_limits.endpoints(self._transaction.session, kind, endpoint_of(url))
        limits = [host, *(Limit(id, "endpoint", kind, endpoint_of(url), NO_LIMITS) for id in ids)]
        self._lock(limits)
        now = self._transaction.now
        shut = [it for it in limits if (s := self.standing(it)).opened_at or s.held_until > now]
        self._standings |= {limit.id: self.standing(limit).lifted() for limit in shut}
        return bool(shut)

    def changed(self) -> list[Limit]:
        """Those that differ from what is stored, if only because a wrong clock's dates are gone."""
        pairs = ((*self._read[id], standing) for id, standing in self._standings.items())
        return [limit for limit, was, standing in pairs if was is not standing and was != standing]

    def save(self) -> list[Change]:
        self.try_lock(self.changed())
        now = self._transaction.now
        changes = [
            Change(it, self._read[it.id][1], replace(self._standings[it.id], changed_at=now))
            for it in self.changed()
            if it.id in self._locked
        ]
        stored_limits.save(self._transaction.session, [(it.limit, it.after) for it in changes])
        return changes

    def _policy(self, subject: Subject) -> Policy:
        return subject.policy or self.config.policy_for(subject.kind)

    def _lock(self, limits: Iterable[Limit], *, wait: bool = True) -> set[str]:
        """What was read of them before the lock may be out of date, so they are read again."""
        wanted = {limit.id: limit for limit in limits if limit.id not in self._locked}
        if not wanted:
            return set()
        if wait:
            self._transaction.lock("limit", list(wanted))
        got = set(wanted) if wait else self._transaction.try_lock("limit", list(wanted))
        self._locked |= got
        for id in got:
            self._standings.pop(id, None)
            self._in_flight = None
        self.load(wanted[id] for id in got)
        return wanted.keys() - got

    def _recount(self, missing: Sequence[Limit]) -> dict[str, Standing]:
        """A URL's budget may be newer than the day's first submissions, or the ledger restored."""
        budgets = {(it.kind, it.name): it for it in missing if it.scope == "url"}
        if not budgets:
            return {}
        session, now = self._transaction.session, self._transaction.now
        day = to_micros(after(now, -DAY)), to_micros(after(now, CLOCK_SLACK))
        found: dict[str, Standing] = {}
        for kind, url, at in stored_limits.submissions_to(session, {u for _, u in budgets}, *day):
            if limit := budgets.get((kind, url)):
                standing, policy = found.get(limit.id, _FRESH), self.config.policy_for(kind)
                found[limit.id] = standing.counted(limit.rules, policy, from_micros(at))
        return found

    def _out(self) -> Counter[str]:
        if self._in_flight is None:
            self._in_flight = Counter()
            transaction = self._transaction
            # A claim dated in the future would not expire, and would keep its place until then.
            latest = to_micros(after(transaction.now, CLOCK_SLACK))
            ended = [job.id for _, _, job in transaction.journal if not (job.claim and job.tend_at)]
            for kind, host, count in due.in_flight(transaction.session, latest, ended):
                self._in_flight[self.of_host(self.endpoints.get(kind, host)).id] += count
        return self._in_flight


def waiting_for(transaction: Transaction, config: Config, jobs: Sequence[Job]) -> dict[str, str]:
    """A sentence for each job that its ordering key or its host keeps waiting."""
    session, now = transaction.session, transaction.now
    waiting = [job for job in jobs if job.send_at and not job.guarded]
    if not waiting:
        return {}
    # The store says where a kind's requests went, since we may lack the workers' settings.
    went_to, limiter = dict(due.endpoints(session)), Limiter(transaction, config)
    shut = {it.name: it for it in stored_limits.shut(session, now) if it.scope == "host"}
    ahead, found = ordering.ahead(session, [job.id for job in waiting if job.ordering_key]), {}
    for job in waiting:
        url = config.kind(job.kind).endpoint or job.url
        names = limited_under(went_to.get(job.kind) or host_of(url))
        limit = limiter.of_host(_address(url))
        if first := ahead.get(job.id):
            key = printable(job.ordering_key or "")
            found[job.id] = (
                f"It waits for job {first}, which is first under the ordering key {key}."
            )
        elif host := next((shut[name] for name in names if name in shut), None):
            until = iso(host.until, "seconds")
            found[job.id] = (
                f"The circuit of its host, {host.name}, is open until {until}."
                if host.circuit
                else f"A Retry-After holds its host, {host.name}, until {until}."
            )
        elif wait := limiter.standing(limit).wait(limit, now):
            until = iso(wait.until, "seconds")
            found[job.id] = f"Its host takes no request until {until}: {wait.reason}."
    return found


@lru_cache(maxsize=4096)
def _address(url: str) -> str:
    return host_of(url, with_default_port=True)
