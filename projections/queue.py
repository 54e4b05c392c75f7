"""The queue: which jobs are ready to be sent, and the line that each ordering key's jobs form.

A job that waits for its time or for its turn is in none of the indexes that a worker chooses
from, so choosing costs the same however many wait. A worker clears `waits` when the wait is over.
"""

from collections.abc import Collection, Iterator

from retryledger.domain.events import Event, Placed
from retryledger.domain.job import Job
from retryledger.projections.tables import Row, Statement, url_key

READY = "send_at IS NOT NULL AND waits IS NULL"
# A query must say this to use the first index, so no planner walks that in search of one host.
READY_BY_AGE = f"{READY} AND priority IS NOT NULL"
JOB_INDEXES = (
    f"(kind, priority DESC, send_at, seq) WHERE {READY_BY_AGE}",
    f"(kind, host, priority DESC, send_at, seq) WHERE {READY}",
    f"(kind, coalesce(tag, ''), priority DESC, send_at, seq) WHERE {READY}",
    "(kind, send_at) WHERE waits = 'time'",
)

STILL_WAITS = "(SELECT count(*) FROM rl_jobs WHERE id = job AND waits = 'turn')"
_KEYS_AT_ONCE = 500


def waits(job: Job) -> str | None:
    """What a job that has a `send_at` waits for, as of its latest event."""
    if job.ordering_key is not None and not job.claim:
        return "turn"
    return "time" if (job.waits_until or job.updated_at) > job.updated_at else None


def line_of(job: Job) -> str | None:
    return url_key(job.ordering_key) if job.ordering_key and job.in_line else None


def first_in(key: str) -> str:
    """SQL for the id of the first job in the line that the SQL `key` names."""
    return f"(SELECT job FROM rl_lines f WHERE f.ordering_key = {key} ORDER BY place LIMIT 1)"


def moved_up(left: Collection[str], keys: Collection[str]) -> Iterator[Statement]:
    """Take these jobs out of their lines, and call whichever jobs are then first in these."""
    if left:
        yield "DELETE FROM rl_lines WHERE job = ANY(?)", (list(left),)
    lines = sorted(keys)
    for start in range(0, len(lines), _KEYS_AT_ONCE):
        some = tuple(lines[start : start + _KEYS_AT_ONCE])
        firsts = f"SELECT {first_in('k.column1')} FROM (VALUES {', '.join(['(?)'] * len(some))}) k"
        call = f"UPDATE rl_lines SET called = {STILL_WAITS}"
        yield f"{call} WHERE job IN ({firsts}) AND called <> {STILL_WAITS}", some


class Lines:
    """A job's place in its line is that of the latest request for it.

    While the job is being sent it stays first, and takes up a new place only afterwards.
    """

    def __init__(self) -> None:
        self._joined: dict[str, Row] = {}
        self._left: set[str] = set()
        self._keys: set[str] = set()

    def job_event(self, before: Job | None, event: Event, job: Job) -> None:
        was, key = line_of(before) if before else None, line_of(job)
        if was is None and key is None:
            return
        self._keys.update(line for line in (was, key) if line is not None)
        if key is None:
            self._joined.pop(job.id, None)
            self._left.add(job.id)
        elif key != was or (type(event) is Placed and not job.claim):
            self._joined[job.id] = job.id, key, event.version, None, 0
            self._left.discard(job.id)
        elif before and before.claim and before.claim.placed and not job.claim:
            self._joined[job.id] = job.id, key, before.claim.placed, None, 0

    def rows(self) -> list[Row]:
        return list(self._joined.values())

    def statements(self) -> Iterator[Statement]:
        if self._joined:
            event = "rl_events WHERE originator_id = job AND originator_version = version"
            place = f"UPDATE rl_lines SET place = (SELECT rowid FROM {event})"
            yield f"{place} WHERE job = ANY(?)", (list(self._joined),)
        yield from moved_up(self._left, self._keys)
