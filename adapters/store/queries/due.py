"""What a worker asks of the store: what is due, and what is in flight.

A question that is asked for every batch returns a function that gives its answer, so that several
can share a round trip. Each reads a bounded number of entries of one index.
"""

import json
from collections.abc import Callable, Generator, Sequence
from datetime import datetime
from typing import Literal, NamedTuple

from retryledger.adapters.store.backends.base import Session
from retryledger.adapters.store.unit_of_work import Transaction
from retryledger.domain.identity import DEFAULT_KIND
from retryledger.domain.job import Job
from retryledger.domain.time import to_micros
from retryledger.projections.queue import READY, READY_BY_AGE, STILL_WAITS

Due = tuple[str, int]
"""A name, and when it is due."""
Group = Literal["host", "tag"]
BY: dict[Group, str] = {"host": "host", "tag": "coalesce(tag, '')"}

_MOST_MADE_READY = 5000
_MOST_REWOUND = 1000
# SQLite lets a damaged time be text, which it sorts after every number.
_IS_TIME = f"< {2**62}"
_UNFINISHED = "state IN ('queued', 'submitting', 'deferred') AND guarded = 0"
_BEST_FIRST = "priority DESC, send_at, seq"
_FIRST_READY = (
    f"(SELECT send_at + 0 FROM rl_jobs WHERE kind = name AND {READY_BY_AGE} "
    f"ORDER BY {_BEST_FIRST} LIMIT 1)"
)
_FIRST_TIMER = (
    f"(SELECT send_at FROM rl_jobs WHERE kind = name AND waits = 'time' AND send_at {_IS_TIME} "
    "ORDER BY send_at LIMIT 1)"
)
_OVERVIEW = " UNION ALL ".join(
    (
        f"SELECT 0, name, configured, {_FIRST_READY}, {_FIRST_TIMER} FROM rl_kinds",
        "SELECT 1, id, tend_at, 0, 0 FROM (SELECT id, tend_at FROM rl_jobs "
        f"WHERE tend_at {_IS_TIME} AND kind <> ALL(?) ORDER BY tend_at LIMIT ?) j",
        "SELECT 2, id, due_at, 0, 0 FROM (SELECT id, due_at FROM rl_handler_runs "
        f"WHERE due_at {_IS_TIME} AND kind <> ALL(?) ORDER BY due_at LIMIT ?) r",
        "SELECT 3, id, 0, 0, 0 FROM (SELECT id FROM rl_limits ORDER BY id LIMIT 1) g",
        "SELECT 4, id, 0, 0, 0 FROM (SELECT id FROM rl_inbox ORDER BY at, id LIMIT 1) i",
        "SELECT 5, job, 0, 0, 0 FROM (SELECT job FROM rl_lines WHERE called = 1 "
        "ORDER BY place LIMIT 1) l",
    )
)


class KindDue(NamedTuple):
    name: str
    configured: bool
    ready_at: int | None
    """When the first of its ready jobs fell due."""
    wakes_at: int | None
    """When the first of the jobs that wait for a time falls due."""

    @property
    def ready(self) -> bool:
        return self.ready_at is not None

    @property
    def send_at(self) -> int | None:
        return min((at for at in (self.ready_at, self.wakes_at) if at is not None), default=None)


class Overview(NamedTuple):
    kinds: list[KindDue]
    to_advance: list[Due]
    """The first jobs by `tend_at`, due or not."""
    runs: list[Due]
    """The first handler runs, due or not."""
    limits: bool
    """Whether any limit has a row."""
    inbox: bool
    """Whether the inbox has any rows."""
    called: bool
    """Whether any job has just come first in its ordering key's line."""


class ReadyJob(NamedTuple):
    """A ready job. They sort best first."""

    rank: int
    send_at: int
    seq: int
    id: str
    kind: str
    host: str
    tag: str


class Unfinished(NamedTuple):
    id: str
    kind: str
    host: str
    hold: str | None
    send_at: int | None
    scheduled: bool


def kinds(session: Session) -> list[KindDue]:
    """Here `ready_at` also covers the lowest priority, which is the one that may starve."""
    ready = f"FROM rl_jobs WHERE kind = name AND {READY_BY_AGE}"
    lowest = f"SELECT priority {ready} ORDER BY priority LIMIT 1"
    oldest = f"SELECT send_at + 0 {ready} AND priority = ({lowest}) ORDER BY send_at LIMIT 1"
    sql = f"SELECT name, configured, {_FIRST_READY}, ({oldest}), {_FIRST_TIMER} FROM rl_kinds"
    return [
        _kind(name, configured, first and min(first, last), timer)
        for name, configured, first, last, timer in session.execute(sql)
    ]


def _kind(name: str, configured: int, ready_at: int | None, wakes_at: int | None) -> KindDue:
    return KindDue(name, bool(configured) and name != DEFAULT_KIND, ready_at, wakes_at)


def overview(session: Session, skipped: list[str], jobs: int, runs: int) -> Callable[[], Overview]:
    """At most `jobs` jobs and `runs` handler runs, of all kinds but those in `skipped`."""
    if session.DIALECT == "postgres":
        # A queue's statistics are always out of date, and by them sorting a backlog may look cheap.
        session.later("SET LOCAL enable_sort = off")
    asked = session.later(_OVERVIEW, skipped, jobs, skipped, runs)

    def answer() -> Overview:
        rows = asked()
        parts = {row[0] for row in rows}
        return Overview(
            [_kind(*row[1:]) for row in rows if row[0] == 0],
            [row[1:3] for row in rows if row[0] == 1],
            [row[1:3] for row in rows if row[0] == 2],
            *(part in parts for part in (3, 4, 5)),
        )

    return answer


def names(
    session: Session, kind: str, by: Group, start: str, count: int
) -> Callable[[], list[str]]:
    """Hosts or tags that have ready jobs of the kind, from `start` on and round to it again."""
    name = BY[by]
    first = (
        f"SELECT {name} FROM rl_jobs WHERE kind = ? AND {READY} AND {name} {{}} ORDER BY 1 LIMIT 1"
    )
    sql = (
        f"WITH RECURSIVE g(name) AS (SELECT ({first.format('>= ?')}) UNION ALL "
        f"SELECT ({first.format('> g.name')}) FROM g WHERE name IS NOT NULL) "
        "SELECT name FROM g WHERE name IS NOT NULL LIMIT ?"
    )
    asked = [session.later(sql, kind, at, kind, count) for at in dict.fromkeys((start, ""))]
    return lambda: list(dict.fromkeys(name for rows in asked for (name,) in rows()))[:count]


def after(names: Sequence[str]) -> str:
    """The `start` that goes on from the last of these."""
    return f"{names[-1]}\x01"


class Candidates:
    """The best ready jobs of a kind. A writer takes them in hand, and skips those of others.

    leave: a stretch of due times whose jobs are not wanted.
    """

    def __init__(
        self, transaction: Transaction, kind: str, leave: tuple[int, int] | None = None
    ) -> None:
        self._session, self._kind = transaction.session, kind
        self._leave = leave or ()
        self._best = (
            f"{'AND NOT (send_at > ? AND send_at <= ?)' if leave else ''} ORDER BY {_BEST_FIRST} "
            f"LIMIT ?{self._session.SKIP_LOCKED if transaction.writing else ''}"
        )
        self._select = f"SELECT 0 - priority, send_at + 0, seq, j.id, kind, host, {BY['tag']}"

    def best(self, count: int) -> Callable[[], list[ReadyJob]]:
        sql = f"{self._select} FROM rl_jobs j WHERE kind = ? AND {READY_BY_AGE} {self._best}"
        return self._ask(sql, self._kind, *self._leave, count)

    def best_of_each(self, by: Group, names: list[str], slots: int) -> Callable[[], list[ReadyJob]]:
        """Enough of each host's or tag's that any half of them could fill the slots."""
        where = f"WHERE kind = ? AND {BY[by]} = g.value AND {READY} {self._best}"
        given: object = names
        if self._session.DIALECT == "postgres":
            sql = (
                "SELECT c.* FROM unnest(?::text[]) g(value), "
                f"LATERAL ({self._select} FROM rl_jobs j {where}) c"
            )
        else:
            given = json.dumps(names)
            sql = (
                f"{self._select} FROM json_each(?) g CROSS JOIN rl_jobs j "
                f"ON seq IN (SELECT seq FROM rl_jobs {where})"
            )
        each = min(slots, 2 * slots // max(1, len(names)) + 1)
        return self._ask(sql, given, self._kind, *self._leave, each)

    def _ask(self, sql: str, *params: object) -> Callable[[], list[ReadyJob]]:
        rows = self._session.later(sql, *params)
        return lambda: list(map(ReadyJob._make, rows()))


def make_ready(transaction: Transaction, kinds: Sequence[str], by: int, *, called: bool) -> bool:
    """End the waits that are over: these kinds' for a time, and any job's for its turn.

    It returns False if other writers have all those jobs in hand.
    """
    session, some = transaction.session, f"LIMIT {_MOST_MADE_READY}"
    timers = (
        "UPDATE rl_jobs SET waits = NULL WHERE id IN (SELECT id FROM rl_jobs WHERE kind = ? "
        f"AND waits = 'time' AND send_at <= ? ORDER BY send_at {some}{session.SKIP_LOCKED}) "
        "RETURNING 1"
    )
    woken = [session.later(timers, kind, by) for kind in kinds]
    firsts = f"SELECT job FROM rl_lines WHERE called = 1 ORDER BY place {some}"
    sql = f"SELECT id FROM rl_jobs WHERE id IN ({firsts}){session.SKIP_LOCKED}"
    if ids := [id for (id,) in session.execute(sql)] if called else []:
        # Asked again, since a job may have lost its place just before we had it in hand.
        still = "SELECT job FROM rl_lines WHERE job = ANY(?) AND called = 1"
        session.later(
            "UPDATE rl_jobs SET waits = CASE WHEN send_at > ? AND send_at > updated_at "
            f"THEN 'time' END WHERE id IN ({still})",
            *(by, ids),
        )
        sql = f"UPDATE rl_lines SET called = {STILL_WAITS} WHERE job IN ({still})"
        transaction.at_commit(sql, ids)
    return bool(ids) or any(rows() for rows in woken)


def misdated(session: Session, kinds: list[str], after: int) -> list[str]:
    """Waiting jobs whose latest event is dated after this. Theirs are the furthest waits."""
    furthest = (
        "SELECT id FROM (SELECT id, kind, updated_at FROM rl_jobs WHERE {0} > ? AND {0} "
        f"{_IS_TIME} {{1}} ORDER BY {{0}} DESC LIMIT {_MOST_REWOUND}) j "
        "WHERE kind = ANY(?) AND updated_at > ?"
    )
    timers = furthest.format("send_at", "AND waits = 'time' AND kind = ?")
    asked = [session.later(timers, after, kind, [kind], after) for kind in kinds]
    asked.append(session.later(furthest.format("tend_at", ""), after, kinds, after))
    return [id for rows in asked for (id,) in rows()]


def endpoints(session: Session) -> list[tuple[str, str]]:
    """Each kind whose requests went to an endpoint of its own, with that endpoint's host."""
    sql = "SELECT kind, label FROM rl_counters WHERE metric = 'endpoints' AND value > 0"
    return session.execute(sql)


def in_flight(session: Session, claimed_by: int, ended: list[str]) -> list[tuple[str, str, int]]:
    """Requests that are out, from all workers, but for the `ended`: kind, host and how many."""
    return session.execute(
        "SELECT kind, host, count(*) FROM rl_jobs WHERE state = 'submitting' AND send_at IS NULL "
        "AND tend_at + 0 IS NOT NULL AND updated_at <= ? AND id <> ALL(?) GROUP BY kind, host",
        *(claimed_by, ended),
    )


def unfinished(session: Session) -> Generator[Unfinished]:
    """All but those that wait for their turn, of which one line may hold very many."""
    for row in session.stream(
        "SELECT id, kind, host, hold, send_at + 0, coalesce(send_at, tend_at) IS NOT NULL "
        f"FROM rl_jobs WHERE {_UNFINISHED} AND coalesce(waits, '') <> 'turn'"
    ):
        yield Unfinished(*row)


def in_line(session: Session) -> int:
    sql = f"SELECT count(*) FROM rl_jobs WHERE {_UNFINISHED} AND waits = 'turn' AND tend_at IS NULL"
    return int(session.value(sql))


def pending_follow_ups(session: Session) -> int:
    """Finished jobs that a follow-up or a recurrence will send again."""
    sql = "SELECT count(*) FROM rl_jobs WHERE tend_at IS NOT NULL AND state || '' <> 'submitting'"
    return int(session.value(sql))


def finished(session: Session, kind: str, after_id: str, limit: int, *, resting: bool) -> list[str]:
    """Finished jobs of a kind, in id order. Those that are `resting` have nothing pending."""
    rows = session.execute(
        "SELECT id FROM rl_jobs WHERE id > ? AND kind = ? "
        "AND state || '' IN ('succeeded', 'failed') "
        f"{'AND tend_at IS NULL' if resting else ''} ORDER BY id LIMIT ?",
        *(after_id, kind, limit),
    )
    return [id for (id,) in rows]


def reschedule(session: Session, id: str, job: Job | None) -> None:
    """Give a row the due times of its job, or none, with no event. A rebuild sets them afresh."""
    send_at, tend_at = (job.send_at, job.tend_at) if job else (None, None)
    session.later(
        "UPDATE rl_jobs SET send_at = ?, tend_at = ?, waits = CASE WHEN ? = 1 "
        "THEN coalesce(waits, 'time') END WHERE id = ?",
        *(send_at and to_micros(send_at), tend_at and to_micros(tend_at), int(bool(send_at)), id),
    )


def reschedule_run(session: Session, run_id: str, due_at: datetime | None) -> None:
    sql = "UPDATE rl_handler_runs SET due_at = ? WHERE id = ?"
    session.later(sql, due_at and to_micros(due_at), run_id)
