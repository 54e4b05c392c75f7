"""How a worker gives way to others: by the runner lease, and by a truce after an outage."""

import math
import secrets
import time
from collections.abc import Iterator
from contextlib import contextmanager

from retryledger.adapters.store import limits
from retryledger.adapters.store.unit_of_work import Transaction
from retryledger.domain.time import after, to_micros

# All in seconds.
LEASE_LIFETIME = 30.0
_LOST_RACE, _SLOW_CALL = 0.5, 1.5
_SHORTEST_TRUCE, _LONGEST_TRUCE = 3.0, 15.0


class Contact:
    """How the calls to the store have been going.

    Other workers sit out the same outages, and may hold replies to the claims that one outlasted.
    So after each there is a truce, in which no claim is expired, to give them time to come back.
    A worker that has just started, or was frozen, may have missed an outage, and so keeps one too.
    """

    def __init__(self) -> None:
        self._began: float | None = None
        self._has_failed = self._was_slow = False
        self._truce_ends, self._ended = 0.0, -math.inf

    @contextmanager
    def call(self) -> Iterator[None]:
        self._began, self._has_failed = time.monotonic(), False
        if self._began - self._ended > _SLOW_CALL:  # an idle worker looks more often than that
            self._keep_truce(_SHORTEST_TRUCE)
        try:
            yield
        finally:
            if self._is_outage():
                self._keep_truce(min(max(self.waited(), _SHORTEST_TRUCE), _LONGEST_TRUCE))
            self._was_slow, self._began = self.waited() > _SLOW_CALL, None
            self._ended = time.monotonic()

    def try_failed(self) -> None:
        self._has_failed = True

    def waited(self) -> float:
        """For how long the present call has lasted."""
        began = self._began
        return 0 if began is None else time.monotonic() - began

    def may_expire(self) -> bool:
        """Whether a claim's worker has had every chance to store its reply."""
        return not self._is_outage() and time.monotonic() >= self._truce_ends

    def _keep_truce(self, seconds: float) -> None:
        self._truce_ends = max(self._truce_ends, time.monotonic() + seconds)

    def _is_outage(self) -> bool:
        """A race that is quickly lost is none, and nor is a store that is always slow."""
        if self._has_failed:
            return self.waited() > _LOST_RACE
        return self.waited() > _SLOW_CALL and not self._was_slow


class Lease:
    """The runner lease behind `--exclusive`."""

    def __init__(self) -> None:
        self.held = False
        self._token = secrets.token_hex(16)
        self._renew_at = 0.0

    def hold(self, transaction: Transaction) -> bool:
        """Take or refresh it. Claims share this transaction, so a lost lease claims nothing."""
        # It looks before it locks, so that those who stand by never keep the holder out.
        self.held = bool(
            self._is_free(transaction)
            and transaction.try_lock("limit", [limits.LEASE])
            and self._is_free(transaction)
        )
        if self.held:
            limits.hold_lease(transaction.session, self._token, self._expiry(transaction))
        self._renew_at = time.monotonic() + (LEASE_LIFETIME / 6 if self.held else 1)
        return self.held

    def is_due(self) -> bool:
        return time.monotonic() >= self._renew_at

    def release(self, transaction: Transaction) -> None:
        limits.release_lease(transaction.session, self._token)

    def _is_free(self, transaction: Transaction) -> bool:
        now, expiry = to_micros(transaction.now), self._expiry(transaction)
        return not limits.lease_is_taken(transaction.session, self._token, now, expiry)

    def _expiry(self, transaction: Transaction) -> int:
        return to_micros(after(transaction.now, LEASE_LIFETIME))
