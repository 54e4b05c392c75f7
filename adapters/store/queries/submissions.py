"""Reading single submissions. Times are microseconds since 1970.

A row of `rl_submissions` stands for `calls` submissions: many if a guard counted them together,
and none if it is only a log's message.
"""

from collections.abc import Iterator
from dataclasses import replace

from retryledger.adapters.store.backends.base import Session
from retryledger.adapters.store.queries import scopes
from retryledger.adapters.store.queries.jobs import Where
from retryledger.adapters.store.queries.scopes import ROUTE, submissions_in
from retryledger.projections.audit.questions import HOUR, Scope
from retryledger.projections.submission import Submission
from retryledger.projections.tables import Row
from retryledger.projections.traffic import DETAILS

DESTINATION = "coalesce(endpoint, host)"
"""The host that a submission went to."""
FLAGS = ("failed", "imported", "forced")
COLUMNS = {
    name: {"endpoint": DESTINATION, "route": ROUTE}.get(name, f'"{name}"')
    for name in (
        *("job_id", "url", "host", "endpoint", "kind", "tag", "method", "outcome", "status"),
        *(*FLAGS, "client", "agent", "cause", "attempt", "duration", "retry_after", "polls"),
        *("redirects", "source", "line", "route", "user", "site", "resends", "unreached", "span"),
    )
}
"""What users get of a submission after its time: in rows, in a data frame and in the SQL view."""


def jobs_if_few(session: Session, scope: Scope) -> list[str] | None:
    """The jobs of the scope's submissions, or None if it has many submissions.

    A few are read far quicker through their jobs than by walking all others in time order.
    """
    where = submissions_in(session, scope)
    first = f"SELECT job_id FROM rl_submissions {where} LIMIT {scopes.FEW}"
    rows = session.execute(f"SELECT job_id, count(*) FROM ({first}) s GROUP BY 1", *where.params)
    return [id for id, _ in rows] if sum(count for _, count in rows) < scopes.FEW else None


def page(
    session: Session, scope: Scope, jobs: list[str] | None, after: Row | None, size: int
) -> list[Row]:
    """The next rows in time order. Each is its key, its `calls` and then its `COLUMNS`."""
    where = submissions_in(
        session,
        replace(scope, since=None, until=None),
        ("at >= ?", after[0] if after else scope.since),
        ("at < ?", scope.until),
        ("(at, job_id, seq) > (?, ?, ?)", after),
        ("job_id = ANY(?)", jobs),
    )
    return session.execute(
        f"SELECT at, job_id, seq, calls, {', '.join(COLUMNS.values())} FROM rl_submissions "
        f"{where} ORDER BY 1, 2, 3 LIMIT ?",
        *(*where.params, size),
    )


def to_judge(session: Session, where: Where, latest: int | None = None) -> Iterator[Submission]:
    """All that match, or the `latest` so many, in the shape that a log's have."""
    select = f"SELECT at, job_id, {', '.join(DETAILS)} FROM rl_submissions {where} ORDER BY"
    if latest is None:
        return map(Submission._make, session.stream(f"{select} job_id, at, seq", *where.params))
    rows = session.execute(f"{select} at DESC, seq DESC LIMIT ?", *where.params, latest)
    return map(Submission._make, reversed(rows))


def slowings(session: Session, since: int | None, until: int | None) -> list[tuple[str, int]]:
    """The sites that guards slowed or would have, and when, up to an hour around a period."""
    where = Where(
        ("reason = ? AND site IS NOT NULL", "slowed"),
        ("at >= ?", since and since - HOUR),
        ("at < ?", until and until + HOUR),
    )
    return session.execute(f"SELECT site, at FROM rl_refusals {where}", *where.params)


def end(session: Session, where: Where, *, latest: bool) -> int | None:
    """The time of the first submission that matches, or of the latest."""
    sql = f"SELECT at FROM rl_submissions {where} ORDER BY at {'DESC' * latest} LIMIT 1"
    found: int | None = session.value(sql, *where.params)
    return found
