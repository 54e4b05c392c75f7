"""The pages by host and by kind: what was sent in a time range, and what is held right now."""

import re
from collections import Counter, defaultdict
from dataclasses import dataclass
from datetime import datetime

from retryledger.adapters.html.timeline import Bins, Timeline
from retryledger.adapters.store import limits
from retryledger.adapters.store.backends.base import Session
from retryledger.adapters.store.limits import Shut
from retryledger.adapters.store.queries import dashboard, health, jobs, pauses
from retryledger.adapters.store.queries.audit import refused_within, within
from retryledger.adapters.store.queries.jobs import Condition, Where
from retryledger.adapters.store.unit_of_work import Transaction
from retryledger.domain.urls import host_of
from retryledger.projections.audit.questions import Scope
from retryledger.projections.health import Health, Subject, health_by, limited_under, worst_first
from retryledger.services import lookup
from retryledger.services.auditing.auditor import unseen_by
from retryledger.services.lookup import Select
from retryledger.web.reply_excerpts import excerpts
from retryledger.web.visit import TimeRange, Values, Visit

_RECENT_FAILURES, _SITES = 15, 8
_WORTH_ASKING_AGAIN = 2000


@dataclass(frozen=True)
class Traffic:
    read_at: datetime
    activity: Timeline
    healths: list[Health]
    """The worst first."""
    failures: list[health.Failure]
    """Read only for one host or kind."""
    sites: list[health.Site]
    refusals: list[dashboard.Refusal]
    notes: list[str]


def read_traffic(
    transaction: Transaction, span: TimeRange, subject: Subject, name: str | None
) -> Traffic:
    """Of every host or kind, or of the one that is named."""
    session, (since, until) = transaction.session, span.bounds(transaction)
    scope, only = Scope(since=since, until=until), (f"{health.COLUMN[subject]} = ?", name)
    where = within(session, scope, only, ("calls > ?", 0))
    refused = Where(refused_within(session, scope).condition, (f"{subject} = ?", name))
    healths = health_by(subject, health.cells(session, where))
    troubled = {name: each for name, each in healths.items() if each.failures}
    _look_back(session, subject, troubled, Scope(since=since, until=until))
    # The trouble of a host that is still failing may have begun before the range.
    failing = {name: each for name, each in troubled.items() if each.is_failing}
    _look_back(session, subject, failing, Scope(until=since))
    return Traffic(
        read_at=transaction.now,
        activity=timeline(session, since, until, only),
        healths=sorted(healths.values(), key=worst_first),
        failures=[] if name is None else health.latest_failures(session, where, _RECENT_FAILURES),
        sites=health.sites(session, where, _SITES),
        refusals=dashboard.refusals(session, refused),
        notes=unseen_by("this page", session, scope),
    )


def _look_back(
    session: Session, subject: Subject, healths: dict[str, Health], scope: Scope
) -> None:
    """Read backwards until each is settled.

    A busy host soon is, so the rest are then asked for without it.
    """
    until = scope.until
    while wanted := {name: each for name, each in healths.items() if not each.is_settled}:
        passed_over, previous = 0, None
        rows = health.endings(session, subject, list(wanted), scope.since, until)
        for name, at, failed, calls in rows:
            if passed_over > _WORTH_ASKING_AGAIN and at != previous:
                until = at + 1
                break
            previous = at
            if wanted[name].is_settled:
                passed_over += 1
            else:
                wanted[name].look_back(at, bool(failed), calls, recent=scope.since is not None)
        else:
            return


def timeline(session: Session, since: int, until: int, only: Condition) -> Timeline:
    bins = Bins.covering(since, until - 1)
    where = within(session, Scope(since=since, until=until), only)
    return Timeline(bins, dashboard.activity(session, where, bins.start, bins.step))


def standings(visit: Visit, subject: Subject, name: str | None, traffic: Traffic | None) -> Values:
    """A host or kind with a hold is listed even if it sent nothing in the range."""
    holds, found = Holds(visit.transaction), traffic.healths if traffic else []
    known = {health.name for health in found}
    quiet = holds.names(subject, known) if name is None else {name}
    rows = [*found, *map(Health, sorted(quiet - known))]
    rows.sort(key=lambda health: not holds.of(subject, health.name))
    failed = visit.transaction.jobs([f.job_id for f in traffic.failures]) if traffic else {}
    own = name and lookup.where(visit.transaction, visit.config, Select.of(**{subject: name}))
    return {
        "holds": holds,
        "healths": visit.query.page_of("page", rows),
        "health": None if name is None else rows[0],
        "counts": jobs.state_counts(visit.session, own) if own else {},
        "failed_jobs": failed,
        "excerpts": excerpts(visit.transaction, failed.values()) if visit.show_replies else {},
    }


class Holds:
    """All of it is read from the store, so it is right without the workers' configuration."""

    def __init__(self, transaction: Transaction) -> None:
        session = transaction.session
        self.shut = limits.shut(session, transaction.now)
        """The hosts and endpoints whose circuit is open, or which have asked us to stay away."""
        self.paused = pauses.read(session)
        self.endpoints: defaultdict[str, list[str]] = defaultdict(list)
        """For each kind with an endpoint, the hosts that its requests have gone to."""
        for kind, host in health.endpoints(session):
            self.endpoints[kind].append(host)
        self._jobs: defaultdict[tuple[str, str], Counter[str]] = defaultdict(Counter)
        for kind, own_host, hold, count in health.held_jobs(session):
            self._jobs["kind", kind][hold] += count
            for host in self.endpoints.get(kind) or [_as_stored(own_host)]:
                self._jobs["host", host][hold] += count

    def of(self, subject: Subject, name: str) -> list[Shut]:
        """The open circuits and holds that stop requests to the host, or those of the kind."""
        hosts = [name] if subject == "host" else self.endpoints.get(name, [])
        names = {each for host in hosts for each in limited_under(host)}
        return [
            shut
            for shut in self.shut
            if (shut.name in names if shut.scope == "host" else _owner(subject, shut) == name)
        ]

    def paused_as(self, subject: Subject, name: str) -> str | None:
        """The name under which a host is paused, which may lack its port."""
        names = limited_under(name) if subject == "host" else ()
        return next((each for each in names if each in self.paused.hosts), None)

    def jobs(self, subject: Subject, name: str) -> list[tuple[str, int]]:
        """How many of its jobs each sort of hold keeps waiting."""
        return sorted(self._jobs.get((subject, name), Counter()).items())

    def names(self, subject: Subject, known: set[str]) -> set[str]:
        """The hosts or kinds that have any hold, without a second name for one that is `known`."""
        held = {name for of, name in self._jobs if of == subject}
        held |= {_owner(subject, shut) for shut in self.shut if shut.scope != "host"}
        if subject == "kind":
            return held | {kind for kind in self.endpoints if self.of("kind", kind)}
        hosts = {*self.paused.hosts, *(shut.name for shut in self.shut if shut.scope == "host")}
        covered = {name for host in (*held, *known) for name in limited_under(host)}
        return held | set(map(_as_stored, hosts - covered))


def _owner(subject: Subject, endpoint: Shut) -> str:
    return endpoint.kind or "" if subject == "kind" else host_of(endpoint.name)


def _as_stored(address: str) -> str:
    """A submission's host has no port if it is the scheme's own."""
    return re.sub(r":(80|443)$", "", address)
