"""How the requests to each host, or of each kind, have been going. Times are microseconds."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from retryledger.domain.outcomes import FAILURES, SUCCESSES
from retryledger.projections.audit.questions import DAY

Subject = Literal["host", "kind"]

# A host is failing if most of its recent submissions failed, or if its very latest all did.
_RECENT, _IN_A_ROW = 20, 3
# Failures from before so long a silence, such as those of an old log, were another trouble.
_SILENCE = 35 * DAY


class Failure(NamedTuple):
    outcome: str
    status: int | None


class Cell(NamedTuple):
    """The submissions to one host, or of one kind, that ended in one way."""

    name: str
    outcome: str
    status: int | None
    submissions: int
    last: int


class LatestEndings(NamedTuple):
    """Some of the latest submissions that have ended."""

    first: int = 0
    """The time of the earliest."""
    failures: int = 0
    successes: int = 0

    @property
    def size(self) -> int:
        return self.failures + self.successes

    @property
    def excess(self) -> int:
        return self.failures - self.successes

    def back_to(self, at: int, failed: bool, calls: int) -> "LatestEndings":
        return LatestEndings(
            at, self.failures + calls * failed, self.successes + calls * (not failed)
        )


@dataclass
class Health:
    name: str
    submissions: int = 0
    causes: Counter[Failure] = field(default_factory=Counter)
    last_success: int | None = None
    last_failure: int | None = None
    last_cause: Failure | None = None
    recent: LatestEndings = field(default_factory=LatestEndings)
    """The latest in the period, which decide whether it is failing."""
    trouble: LatestEndings = field(default_factory=LatestEndings)
    """The latest stretch in which failures most outnumber successes. It may begin before the
    period, and a stray success does not end it."""
    _seen: LatestEndings = field(default_factory=LatestEndings)
    _in_a_row: int = 0
    _past_a_silence: bool = False

    @property
    def failures(self) -> int:
        return self.causes.total()

    @property
    def is_failing(self) -> bool:
        return self.recent.excess > 0 or self._in_a_row >= _IN_A_ROW

    @property
    def is_settled(self) -> bool:
        """Whether earlier submissions would add nothing."""
        calm_before = self.trouble.excess - self._seen.excess >= _RECENT
        is_dated = calm_before or (self._past_a_silence and self.last_success is not None)
        return self._seen.size >= _RECENT and (is_dated or not self.is_failing)

    def look_back(self, at: int, failed: bool, calls: int, *, recent: bool) -> None:
        """Take in the submissions that have ended, the latest first."""
        self._past_a_silence |= self.trouble.size > 0 and self._seen.first - at > _SILENCE
        self._seen = self._seen.back_to(at, failed, calls)
        if recent and self.recent.size < _RECENT:
            self.recent = self.recent.back_to(at, failed, min(calls, _RECENT - self.recent.size))
            self._in_a_row = self._in_a_row if self._seen.successes else self._seen.failures
        if self._seen.excess > self.trouble.excess and not self._past_a_silence:
            self.trouble = self._seen
        if not failed and self.last_success is None:
            self.last_success = at


def health_by(cells: Iterable[Cell]) -> list[Health]:
    found: dict[str, Health] = {}
    for cell in sorted(cells, key=lambda cell: (cell.last, cell.submissions)):
        health = found.setdefault(cell.name, Health(cell.name))
        health.submissions += cell.submissions
        if cell.outcome in SUCCESSES:
            health.last_success = cell.last
        elif cell.outcome in FAILURES:
            health.last_failure, health.last_cause = (
                cell.last,
                Failure(cell.outcome, cell.status),
            )
            health.causes[health.last_cause] += cell.submissions
    return list(found.values())


def worst_first(health: Health) -> tuple[int, int, int, str]:
    run = health.trouble.failures * health.is_failing
    return -run, -health.failures, -health.submissions, health.name


def limited_under(host: str) -> list[str]:
    """The names under which the limits of a submission's host may be kept, whatever the settings.

    A submission's host has no port if it is the scheme's own.
    """
    name, colon, port = host.rpartition(":")
    return [host, name] if colon and port.isdecimal() else [host, f"{host}:443", f"{host}:80"]
