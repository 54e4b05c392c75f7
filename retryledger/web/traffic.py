"""What was sent in a time range: its timeline, and the health of each host and kind."""

from dataclasses import dataclass
from datetime import datetime

from retryledger.adapters.html.timeline import Bins, Timeline
from retryledger.adapters.store.backends.base import Session
from retryledger.adapters.store.queries import dashboard, health
from retryledger.adapters.store.queries.audit import SqlReader, refused_within, within
from retryledger.adapters.store.queries.jobs import Condition, Where
from retryledger.adapters.store.unit_of_work import Transaction
from retryledger.projections.audit.auditor import unseen_by
from retryledger.projections.audit.questions import Scope
from retryledger.projections.health import Cell, Health, Subject, health_by, worst_first
from retryledger.web.time_range import TimeRange

_RECENT_FAILURES = 15


@dataclass(frozen=True)
class Traffic:
    read_at: datetime
    activity: Timeline
    healths: list[Health]
    """The worst first."""
    failures: list[health.Failure]
    """Read only for one host or kind."""
    refusals: list[tuple[str, bool, int, int]]
    notes: list[str]


def read_traffic(
    transaction: Transaction, span: TimeRange, subject: Subject, name: str | None
) -> Traffic:
    """Of every host or kind, or of the one that is named."""
    session, (since, until) = transaction.session, span.bounds(transaction)
    scope, only = Scope(since=since, until=until), (f"{health.COLUMN[subject]} = ?", name)
    where = within(session, scope, only)
    refused = Where(refused_within(scope).condition, (f"{subject} = ?", name))
    return Traffic(
        read_at=transaction.now,
        activity=timeline(session, since, until, only),
        healths=_healths(session, subject, health.cells(session, where), until),
        failures=[] if name is None else health.latest_failures(session, where, _RECENT_FAILURES),
        refusals=dashboard.refusals(session, refused),
        notes=unseen_by("this page", SqlReader(session), scope),
    )


def timeline(session: Session, since: int, until: int, only: Condition) -> Timeline:
    bins, where = (
        Bins.covering(since, until - 1),
        within(session, Scope(since=since, until=until), only),
    )
    return Timeline(bins, dashboard.activity(session, where, bins.start, bins.step))


def _healths(session: Session, subject: Subject, cells: list[Cell], until: int) -> list[Health]:
    found = health_by(subject, cells)
    failing = [each for each in found.values() if each.is_failing]
    for name, run in health.runs(session, subject, failing, until).items():
        found[name].run, found[name].last_success = run, run.success
    return sorted(found.values(), key=worst_first)
