"""The one row shape that logs and the store both yield."""

from typing import NamedTuple

from retryledger.domain.commands.enqueue import DEFAULT_KIND as DEFAULT_KIND


class Submission(NamedTuple):
    """One request. All text is masked and printable by the time it is in a row."""

    at: int
    """Microseconds since 1970, UTC."""
    job: str
    """What tells jobs apart within a kind: the URL, unless the user chose another key."""
    url: str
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


def repeat_share(submissions: int, urls: int) -> float:
    return (submissions - urls) / submissions if submissions else 0.0
