"""What the pages about the whole ledger show."""

from retryledger.adapters.store import guard_state, ordering
from retryledger.adapters.store.queries import audit, dashboard, due, jobs, submissions
from retryledger.adapters.store.queries.jobs import Where
from retryledger.adapters.store.unit_of_work import Transaction
from retryledger.domain.text import printable
from retryledger.domain.time import from_micros, to_micros
from retryledger.projections.audit.questions import Scope
from retryledger.projections.health import Subject
from retryledger.services import lookup
from retryledger.services.auditing import auditor
from retryledger.web import diagnoses
from retryledger.web.holds import Holds
from retryledger.web.readings import Slow
from retryledger.web.time_range import ALL, TimeRange
from retryledger.web.traffic import read_traffic
from retryledger.web.visit import PAGE, Values, Visit

NO_HOST = "-"
"""Stands in an address for the empty host of a log that has only paths."""

_GLANCE = 8


def front(visit: Visit) -> Values:
    session, now = visit.session, to_micros(visit.transaction.now)
    span, holds = TimeRange.of(visit.query), Holds(visit.transaction)
    totals = audit.running_totals(session, _GLANCE)
    first_due = min((kind.send_at for kind in due.kinds(session) if kind.send_at), default=now)
    return {
        "template": "front",
        **_period(visit, span),
        **_lines(visit, 5),
        "counts": jobs.state_counts(session),
        "totals": totals,
        "lag": max(0, now - first_due) / 1e6,
        "holds": holds,
        "circuits": sum(s.circuit for s in holds.shut) + dashboard.count_job_circuits(session, now),
        "guard_mode": guard_state.mode(session),
        "held": dashboard.job_circuits(session, now, _GLANCE),
        "traffic": Slow(read_traffic, (span, "host")),
        "diagnosis": Slow(diagnoses.of_range, (span,)),
        "logs": Slow(_logs) if totals.imported else None,
    }


def standing(visit: Visit, subject: Subject) -> Values:
    """Of every host or kind, or of the one that the query names."""
    span, name = TimeRange.of(visit.query), visit.query.text(subject, printable)
    values = _period(visit, span) | {"subject": subject, "holds": Holds(visit.transaction)}
    if name is None:
        return values | {"template": "healths", "traffic": Slow(read_traffic, (span, subject))}
    name = "" if (subject, name) == ("host", NO_HOST) else name
    own = lookup.where(visit.transaction, visit.config, lookup.Select.of(**{subject: name}))
    return values | {
        "template": "health",
        "name": name,
        "counts": jobs.state_counts(visit.session, own) if name else {},
        "traffic": Slow(read_traffic, (span, subject, name, visit.show_replies)),
    }


def loops(visit: Visit) -> Values:
    span = TimeRange.of(visit.query)
    diagnosis = Slow(diagnoses.of_range, (span,))
    return {"template": "loops", **_period(visit, span), "diagnosis": diagnosis}


def urls(visit: Visit) -> Values:
    """This page begins with all time, which the store keeps running totals for."""
    query, span = visit.query, TimeRange.of(visit.query)
    chosen = span if span.params else TimeRange(ALL)
    scope = Scope() if chosen.preset == ALL else Scope(*chosen.bounds(visit.transaction))
    found = auditor.count(visit.session, scope, ("url",), query.number("page") * PAGE)
    return {
        "template": "urls",
        **_period(visit, span),
        "chosen": chosen,
        "top": query.page("page", found.urls, lambda n, skip: found.top[skip : skip + n]),
        "notes": found.notes,
    }


def circuits(visit: Visit) -> Values:
    session, now = visit.session, to_micros(visit.transaction.now)
    total = dashboard.count_job_circuits(session, now)
    held = visit.query.page("page", total, lambda *at: dashboard.job_circuits(session, now, *at))
    holds = Holds(visit.transaction)
    return {"template": "circuits", **_lines(visit, PAGE), "holds": holds, "held": held}


def _period(visit: Visit, span: TimeRange) -> Values:
    """What each page with a time range needs. A range that cannot be read is refused here."""
    since, until = span.bounds(visit.transaction)
    latest = submissions.end(visit.session, Where(), latest=True)
    return {
        "span": span,
        "period": (from_micros(since), from_micros(until - 1)),
        "latest": None if latest is None else from_micros(latest),
    }


def _lines(visit: Visit, most: int) -> Values:
    """The longest lines of jobs that share an ordering key, with the job that each waits for."""
    lines = ordering.blocked(visit.session, most)
    return {"lines": lines, "heads": visit.transaction.jobs([line.head for line in lines])}


def _logs(transaction: Transaction) -> list[audit.Record]:
    imported = Where(("imported = ?", 1))
    return dashboard.tallies(transaction.session, imported, "source", "last DESC", jobs.ALL)
