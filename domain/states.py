"""The five states of a job. machine.py has the moves between them."""

from enum import StrEnum


class State(StrEnum):
    QUEUED = "queued"
    SUBMITTING = "submitting"
    DEFERRED = "deferred"
    SUCCEEDED = "succeeded"
    FAILED = "failed"


WAITING = frozenset({State.QUEUED, State.DEFERRED})
FINISHED = frozenset({State.SUCCEEDED, State.FAILED})
