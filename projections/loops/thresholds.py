"""The first filter: how much repetition makes a job worth judging.

This module does not load Polars, so the store's queries can use it too.
"""

from dataclasses import dataclass

from retryledger.domain.errors import InvalidInput

READS = ("GET", "HEAD", "OPTIONS")


@dataclass(frozen=True, kw_only=True)
class Thresholds:
    """How much a job must repeat before it is judged to be a loop or set aside."""

    failures: int = 8
    """This many failures in one stretch, or more, with a median gap under `gap`."""
    gap: float = 600.0
    """Seconds."""
    daily_failures: int = 24
    """More failures than this in one stretch within 24 h, whatever the gaps."""
    daily_successes: int = 24
    """More successes than this within 24 h, by a method other than GET, HEAD or OPTIONS."""
    per_client: bool = True
    """Judge each client alone. Turn off when the clients are one fleet of workers."""

    def __post_init__(self) -> None:
        for name, least in (("failures", 2), ("daily_failures", 1), ("daily_successes", 1)):
            if not least <= getattr(self, name) <= 10**9:
                raise InvalidInput(f"the loop threshold {name} must be from {least} to 1e9")
        if not self.gap >= 0:
            raise InvalidInput("the loop threshold gap must be 0 seconds or more")

    @property
    def keys(self) -> list[str]:
        """The columns whose rows are judged together."""
        return ["kind", "job", "client", "user"] if self.per_client else ["kind", "job"]

    @property
    def fewest(self) -> int:
        """The shortest run of failures that can pass."""
        return min(self.failures, self.daily_failures + 1)
