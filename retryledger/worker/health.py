"""What a worker says of itself when a health check asks."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class WorkerHealth:
    """True when the worker is healthy, so `if not worker.health():` reads as it should."""

    state: Literal["running", "standing_by", "stalled", "stopped", "dead"]
    reason: str
    error: BaseException | None = None
    """What ended a worker that is dead."""

    @property
    def healthy(self) -> bool:
        return self.state in ("running", "standing_by")

    def __bool__(self) -> bool:
        return self.healthy
