"""The errors retryledger raises on purpose. Each message names its cause."""

from datetime import datetime


class RetryLedgerError(Exception):
    """Base of every error below."""


class InvalidInput(RetryLedgerError, ValueError):
    """A URL, file, policy or setting was refused. Nothing was stored."""


class NotFound(RetryLedgerError, LookupError):
    """No job matches."""


class IllegalMove(RetryLedgerError):
    """An event does not fit the job it was applied to."""


class StoreError(RetryLedgerError):
    """The store cannot be used: not a ledger, a newer format, or damaged."""


class StoreUnavailable(StoreError):
    """The store stayed locked, full or unreachable. Trying again later may work."""


class NotDue(RetryLedgerError):
    """A guard did not send a call. Try again at `run_at`, or later.

    `reason` is backoff, retry_after, budget, paused, circuit or rate.
    """

    def __init__(self, message: str, run_at: datetime, reason: str, job_id: str) -> None:
        super().__init__(message, run_at, reason, job_id)  # queues copy an error by its args
        self.run_at = run_at
        self.reason = reason
        self.job_id = job_id

    def __str__(self) -> str:
        return str(self.args[0])
