"""What keeps the requests of each host or kind waiting right now."""

import re
from collections import Counter, defaultdict

from retryledger.adapters.store import limits
from retryledger.adapters.store.limits import Shut
from retryledger.adapters.store.queries import due, health, pauses
from retryledger.adapters.store.unit_of_work import Transaction
from retryledger.domain.urls import host_of
from retryledger.projections.health import Health, Subject, limited_under


class Holds:
    """All of it is read from the store, so it is right without the workers' configuration."""

    def __init__(self, transaction: Transaction) -> None:
        session = transaction.session
        self.shut = limits.shut(session, transaction.now)
        """The hosts and endpoints whose circuit is open, or which have asked us to stay away."""
        self.paused = pauses.read(session)
        self.endpoints: defaultdict[str, list[str]] = defaultdict(list)
        """For each kind with an endpoint, the hosts that its requests have gone to."""
        for kind, host in due.endpoints(session):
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

    def listed(self, subject: Subject, healths: list[Health]) -> list[Health]:
        """Those that are shut first. One with a hold is listed even if it sent nothing."""
        known = {each.name for each in healths}
        quiet = map(Health, sorted(self._names(subject, known) - known))
        return sorted([*healths, *quiet], key=lambda each: not self.of(subject, each.name))

    def _names(self, subject: Subject, known: set[str]) -> set[str]:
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
