"""What was sent in a time range, to each host or of each kind, and how it went."""

from dataclasses import dataclass
from datetime import datetime

from retryledger.adapters.html.timeline import Bins, Timeline
from retryledger.adapters.store.backends.base import Session
from retryledger.adapters.store.queries import dashboard, health
from retryledger.adapters.store.queries.audit import Record
from retryledger.adapters.store.queries.jobs import Condition, Where
from retryledger.adapters.store.queries.scopes import refusals_in, submissions_in
from retryledger.adapters.store.unit_of_work import Transaction
from retryledger.projections.audit.questions import Scope
from retryledger.projections.health import Health, Subject, health_by, worst_first
from retryledger.projections.tables import Row
from retryledger.services.auditing.gaps import unseen_by
from retryledger.web.reply_excerpts import excerpts
from retryledger.web.time_range import TimeRange

_RECENT_FAILURES, _SITES = 15, 8
_AT_A_TIME = 2000


@dataclass(frozen=True)
class RecentTraffic:
    read_at: datetime
    activity: Timeline
    healths: list[Health]
    """The worst first."""
    failures: list[Record]
    """Read only for one host or kind."""
    sites: list[Record]
    refusals: list[Record]
    notes: list[str]


def read_traffic(
    transaction: Transaction,
    span: TimeRange,
    subject: Subject,
    name: str | None = None,
    show_replies: bool = False,
) -> RecentTraffic:
    """Of every host or kind, or of the one that is named."""
    session, (since, until) = transaction.session, span.bounds(transaction)
    scope, only = Scope(since, until), (f"{health.COLUMN[subject]} = ?", name)
    where = submissions_in(session, scope, only, ("calls > ?", 0))
    healths = health_by(health.cells(session, subject, where))
    _look_back(session, subject, [each for each in healths if each.failures], since, until)
    # The trouble of a host that is still failing may have begun before the range.
    _look_back(session, subject, [each for each in healths if each.is_failing], None, since)
    guarded = Where(where.condition, ("site IS NOT NULL", ()))
    return RecentTraffic(
        read_at=transaction.now,
        activity=timeline(session, since, until, only),
        healths=sorted(healths, key=worst_first) or ([] if name is None else [Health(name)]),
        failures=[] if name is None else _latest_failures(transaction, where, show_replies),
        sites=dashboard.tallies(
            session, guarded, "site", "failures DESC, submissions DESC", _SITES
        ),
        refusals=dashboard.refusals(session, refusals_in(session, scope, (f"{subject} = ?", name))),
        notes=unseen_by("this page", session, scope),
    )


def timeline(session: Session, since: int, until: int, only: Condition) -> Timeline:
    bins = Bins.covering(since, until - 1)
    where = submissions_in(session, Scope(since, until), only)
    return Timeline(bins, dashboard.activity(session, where, bins.start, bins.step))


def _look_back(
    session: Session, subject: Subject, healths: list[Health], since: int | None, until: int
) -> None:
    """Read backwards until each is settled. A busy host soon is, and is then left out."""
    before: Row = (until, "", 0)
    while wanted := {each.name: each for each in healths if not each.is_settled}:
        rows = health.endings(session, subject, list(wanted), since, before, _AT_A_TIME)
        for name, failed, calls, at, *_ in rows:
            if not wanted[name].is_settled:
                wanted[name].look_back(at, bool(failed), calls, recent=since is not None)
        if len(rows) < _AT_A_TIME:
            return
        before = rows[-1][3:]


def _latest_failures(transaction: Transaction, where: Where, show_replies: bool) -> list[Record]:
    """For the jobs that failed most lately: that attempt, their `failures`, `job` and `excerpt`."""
    session, failed = transaction.session, ("failed = ?", 1)
    tallies = dashboard.tallies(
        session, Where(where.condition, failed), "job_id", "last DESC", _RECENT_FAILURES
    )
    jobs = transaction.jobs([tally["name"] for tally in tallies])
    said = excerpts(transaction, jobs.values()) if show_replies else {}
    found = []
    for tally in tallies:
        id = tally["name"]
        latest = Where(("job_id = ?", id), ("at = ?", tally["last"]), failed)
        (attempt,) = dashboard.attempts(session, latest, 1)
        found.append(tally | attempt | {"job": jobs.get(id), "excerpt": said.get(id)})
    return found
