"""How the requests to each host, or of each kind, have been going. Times are microseconds."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from retryledger.domain.outcomes import FAILURES, SUCCESSES

Subject = Literal["host", "kind"]


class Cause(NamedTuple):
    outcome: str
    status: int | None


class Cell(NamedTuple):
    """The submissions of one kind to one host that ended in one way."""

    host: str
    """Where they went, which is the kind's endpoint if it has one."""
    kind: str
    outcome: str
    status: int | None
    submissions: int
    last: int


class Run(NamedTuple):
    """The failures since the latest success. It may have begun before the period in view."""

    first: int
    failures: int
    success: int | None
    """The time of that success, or None if the ledger has none."""


@dataclass
class Health:
    name: str
    submissions: int = 0
    causes: Counter[Cause] = field(default_factory=Counter)
    last_success: int | None = None
    last_failure: int | None = None
    last_cause: Cause | None = None
    run: Run | None = None

    @property
    def failures(self) -> int:
        return self.causes.total()

    @property
    def is_failing(self) -> bool:
        """Whether a failure came after its latest success."""
        if self.last_failure is None:
            return False
        return self.last_success is None or self.last_success < self.last_failure


def health_by(subject: Subject, cells: Iterable[Cell]) -> dict[str, Health]:
    found: dict[str, Health] = {}
    for cell in sorted(cells, key=lambda cell: (cell.last, cell.submissions)):
        name = getattr(cell, subject)
        health = found.setdefault(name, Health(name))
        health.submissions += cell.submissions
        if cell.outcome in SUCCESSES:
            health.last_success = cell.last
        elif cell.outcome in FAILURES:
            health.last_failure, health.last_cause = cell.last, Cause(cell.outcome, cell.status)
            health.causes[health.last_cause] += cell.submissions
    return found


def worst_first(health: Health) -> tuple[int, int, int, str]:
    run = health.run.failures if health.run else 0
    return -run, -health.failures, -health.submissions, health.name


def limited_under(host: str) -> list[str]:
    """The names under which the limits of a submission's host may be kept, whatever the settings.

    A submission's host has no port if it is the scheme's own.
    """
    name, colon, port = host.rpartition(":")
    return [host, name] if colon and port.isdecimal() else [host, f"{host}:443", f"{host}:80"]
