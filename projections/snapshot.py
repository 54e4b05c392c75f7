"""A snapshot: a folded job or handler run as JSON, which loads as quickly however old it is.

Most jobs are queued, claimed and done at the first try. Such a job is cheap to fold from its
events, so its snapshot only says how many it has.
"""

from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import Any, TypeVar

from pydantic import TypeAdapter, ValidationError

from retryledger.domain.handler_run import HandlerRun
from retryledger.domain.job import Job, State

T = TypeVar("T", Job, HandlerRun)

_FIRST_TRY = {(1, State.QUEUED): "1", (2, State.SUBMITTING): "2", (3, State.SUCCEEDED): "3"}
EVENTS_TO_FOLD = {snapshot: count for (count, _), snapshot in _FIRST_TRY.items()}
"""By the snapshots that are only a number."""

# Made on first use, since making one slows a command's start.
_adapter: Callable[[type], TypeAdapter[Any]] = cache(TypeAdapter)


def dump_job(job: Job) -> str:
    # A first try needs no reason. A job that has one may stand in for damaged events.
    number = None if job.reason else _FIRST_TRY.get((job.version, job.state))
    return number or dump(job)


def dump(folded: Job | HandlerRun) -> str:
    return _adapter(type(folded)).dump_json(folded, exclude_defaults=True).decode()


def load(of: type[T], id: str, snapshot: Any) -> T | None:
    """None unless the snapshot is sound JSON of this job or run."""
    with suppress(ValidationError):
        folded: T = _adapter(of).validate_json(snapshot)
        return folded if folded.id == id else None
    return None
