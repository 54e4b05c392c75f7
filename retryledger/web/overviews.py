"""What the pages about the whole ledger show, each read from one snapshot of the store."""

from retryledger.adapters.store import guard_state, ordering
from retryledger.adapters.store.queries import audit, dashboard, due, jobs
from retryledger.adapters.store.queries.dashboard import UrlRow
from retryledger.adapters.store.queries.jobs import Where
from retryledger.domain.time import from_micros, to_micros
from retryledger.projections.audit.questions import Question
from retryledger.projections.submission import repeat_share
from retryledger.projections.tables import url_key
from retryledger.services.auditing.auditor import answer
from retryledger.web.health import Holds
from retryledger.web.visit import ALL, PAGE, TimeRange, Values, Visit

_GLANCE = 8


def period(visit: Visit) -> Values:
    """What each page with a time range needs. A range that cannot be read is refused here."""
    span = TimeRange.of(visit.query)
    since, until = span.bounds(visit.transaction)
    latest = audit.end(visit.session, Where(), latest=True)
    return {
        "span": span,
        "period": (from_micros(since), from_micros(until - 1)),
        "latest": None if latest is None else from_micros(latest),
    }


def front(visit: Visit) -> Values:
    session, now = visit.session, to_micros(visit.transaction.now)
    totals, holds = audit.running_totals(session), Holds(visit.transaction)
    first_due = min((kind.send_at for kind in due.kinds(session) if kind.send_at), default=now)
    return (
        period(visit)
        | _lines(visit, 5)
        | {
            "counts": jobs.state_counts(session),
            "totals": totals,
            "repeat_share": repeat_share(totals.submissions, totals.firsts),
            "lag": max(0, now - first_due) / 1e6,
            "top": dashboard.busiest_urls(session, _GLANCE),
            "holds": holds,
            "circuits": sum(each.circuit for each in holds.shut)
            + dashboard.count_job_circuits(session, now),
            "guard_mode": guard_state.mode(session),
            "held": dashboard.job_circuits(session, now, _GLANCE),
        }
    )


def urls(visit: Visit) -> Values:
    """This page begins with all time, which the store keeps running totals for."""
    session, query, values = visit.session, visit.query, period(visit)
    if values["span"].params in ({}, {"since": ALL}):
        total = audit.running_totals(session).urls
        top = query.page("page", total, lambda *span: dashboard.busiest_urls(session, *span))
        return values | {"top": top, "notes": (), "chosen": TimeRange(ALL), "period": None}
    question = Question(values["span"].scope(visit.transaction), top=query.reach("page"))
    found = answer(session, question, to_micros(visit.transaction.now))
    rows = [UrlRow(url_key(g.url or ""), g.url or "", g.submissions, g.failures) for g in found.top]
    top = query.page("page", found.urls, lambda limit, offset: rows[offset : offset + limit])
    return values | {"top": top, "notes": found.notes, "chosen": None}


def circuits(visit: Visit) -> Values:
    session, now = visit.session, to_micros(visit.transaction.now)
    total, holds = dashboard.count_job_circuits(session, now), Holds(visit.transaction)
    return _lines(visit, PAGE) | {
        "shut": visit.query.page_of("hosts", holds.shut),
        "held": visit.query.page(
            "page", total, lambda *at: dashboard.job_circuits(session, now, *at)
        ),
        "paused": holds.paused,
    }


def _lines(visit: Visit, most: int) -> Values:
    """The longest lines of jobs that share an ordering key, with the job that each waits for."""
    lines = ordering.blocked(visit.session, most)
    return {"lines": lines, "heads": visit.transaction.jobs([line.head for line in lines])}
