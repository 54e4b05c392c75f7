"""The runner lease behind `--exclusive`."""

import secrets
import time

from retryledger.adapters.store.queries import limits
from retryledger.adapters.store.unit_of_work import Transaction
from retryledger.domain.time import after, to_micros

LIFETIME = 30.0
_NAME = "runner"


class Lease:
    def __init__(self) -> None:
        self.held = False
        self._token = secrets.token_hex(16)
        self._renew_at = 0.0

    def hold(self, transaction: Transaction) -> bool:
        """Take or refresh it. Claims share this transaction, so a lost lease claims nothing."""
        now, expiry = to_micros(transaction.now), to_micros(after(transaction.now, LIFETIME))
        self.held = limits.hold_lease(transaction.session, _NAME, self._token, now, expiry)
        self._renew_at = time.monotonic() + (LIFETIME / 6 if self.held else 1)
        return self.held

    def is_due(self) -> bool:
        return time.monotonic() >= self._renew_at

    def release(self, transaction: Transaction) -> None:
        limits.release_lease(transaction.session, _NAME, self._token)
