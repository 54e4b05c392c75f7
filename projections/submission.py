"""The one row shape that logs and the store both yield."""

import re
from datetime import datetime
from typing import NamedTuple

from retryledger.domain.identity import DEFAULT_KIND as DEFAULT_KIND
from retryledger.domain.time import EPOCH, to_micros

SECOND = 1_000_000
"""In the microseconds that a submission's time counts."""

UNDATED_BEFORE = 94_694_400 * SECOND
"""The start of 1973. Readers place a time with no date in 1970, and one with no year in 1972."""

CALL = "call:"
"""Starts a `work` that a reader made by pairing a client's retry lines, and not a logged id.

A new task id is new work, but a new call may be an outer loop trying the same work again.
"""

URL_PATTERN = "^[/*]|://"
"""Finds a path, an address or the `*` of `OPTIONS *`, in Python and in Polars."""


class Submission(NamedTuple):
    """One request. All text is masked and printable by the time it is in a row."""

    at: int
    """Microseconds since 1970, UTC."""
    job: str
    """What tells jobs apart within a kind: the URL, unless the user chose another key."""
    url: str
    """Or the name of a job that has no URL, such as a queue's task. `is_url` tells them apart."""
    kind: str
    method: str | None
    outcome: str
    status: int | None = None
    client: str | None = None
    duration: float | None = None
    """Seconds."""
    retry_after: float | None = None
    payload: str | None = None
    """A digest of what was sent, where that is known."""
    source: str | None = None
    """The log's file name."""
    line: int | None = None
    agent: str | None = None
    """The client's User-Agent."""
    referer: str | None = None
    cause: str | None = None
    """The exception or message of a failure."""
    work: str | None = None
    """What the log offers as the identity of one piece of work within the job.

    That is a task's id, an idempotency key, or an SDK call paired up by its retry lines.
    """
    attempt: int | None = None
    """As logged, counted from 1. It is 0 where a message tells of a retry and gives no number."""
    wait: float | None = None
    """Seconds that the client said it would wait after this one."""
    user: str | None = None
    """The authenticated user that a server's log names."""
    site: str | None = None
    """The `file.py:line` of the program's own code that made a guarded call."""
    calls: int = 1
    """How many like calls the row stands for. A guard stores healthy calls as counts.

    A row that was made from a log's message stands for none.
    """
    span: float | None = None
    """The seconds from the first of those calls, which is at `at`, to the last."""


def is_url(name: str) -> bool:
    """Whether a submission's `url` is an address or a path, and not the name of a task."""
    return re.search(URL_PATTERN, name) is not None


def logged_time(at: datetime) -> str:
    """A submission's time in words, without a date or a year that its log did not give."""
    if to_micros(at) >= UNDATED_BEFORE:
        return f"{at:%Y-%m-%d %H:%M:%S}"
    if at.year > EPOCH.year:
        return f"{at.day} {at:%b %H:%M:%S}"
    day = (at - EPOCH).days
    return f"{at:%H:%M:%S}" + (f" on day {day + 1}" if day else "")


def repeat_share(submissions: int, urls: int) -> float:
    return (submissions - urls) / submissions if submissions else 0.0
