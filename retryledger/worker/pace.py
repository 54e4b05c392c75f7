"""Easing off when this machine cannot send: it is out of descriptors, ports or memory."""

import time

from retryledger.adapters.http.sender import Order
from retryledger.adapters.logger import log
from retryledger.domain.outcomes import Reply
from retryledger.domain.policy import grown
from retryledger.domain.time import after, spoken, to_micros

_FIRST_PAUSE = 0.1
_LONGEST_PAUSE = 30.0


class Pace:
    """A fault halves the requests in flight and pauses sending. Replies win the slots back."""

    def __init__(self, concurrency: int) -> None:
        self.paused_until = 0
        """By the store's clock, in microseconds."""
        self.faults = 0
        """How many times in a row it has eased off with no request getting out in between."""
        self.cause = ""
        self._most = concurrency
        self._limit = float(concurrency)
        self._eased_at = 0.0
        self._pause = 0.0

    @property
    def limit(self) -> int:
        return int(self._limit)

    def answered(self, order: Order, reply: Reply, in_flight: int) -> None:
        if reply.unsent != "local":
            self.faults = 0
            if self._limit < self._most:
                # Slowly, or the same shortage would be met again within a few batches.
                self._limit = min(self._most, self._limit + 1 / self._limit)
        elif order.started > self._eased_at:  # earlier requests met the same shortage
            self._eased_at, self.cause = time.monotonic(), reply.detail
            self._pause = grown(_FIRST_PAUSE, 2, self.faults, _LONGEST_PAUSE)
            self._limit = max(1, min(self._limit, in_flight) / 2)
            self.faults += 1
            self.paused_until = to_micros(
                after(order.claimed_at, (reply.duration or 0) + self._pause)
            )
            reason = (
                f"this machine could not send a request ({reply.detail}); pausing for "
                f"{spoken(self._pause)}, then up to {self.limit} at once"
            )
            log("warning", "worker", "run", decision="eased_off", reason=reason)

    def saw_time(self, now: int) -> None:
        """A clock that was put back must not lengthen the pause."""
        self.paused_until = min(self.paused_until, now + round(self._pause * 1e6))
