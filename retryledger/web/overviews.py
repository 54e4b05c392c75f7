"""What the pages about the whole ledger show, each read from one snapshot of the store."""

from retryledger.adapters.store.queries import dashboard, due, jobs, tags
from retryledger.adapters.store.queries.audit import SqlReader, running_totals
from retryledger.adapters.store.queries.dashboard import UrlRow
from retryledger.adapters.store.queries.jobs import Where
from retryledger.domain.time import from_micros, to_micros
from retryledger.projections.audit.auditor import answer
from retryledger.projections.audit.questions import Question
from retryledger.projections.health import Health, Subject
from retryledger.projections.read_models import url_key
from retryledger.projections.submission import repeat_share
from retryledger.web.holds import Holds
from retryledger.web.reply_excerpts import excerpts
from retryledger.web.time_range import ALL, TimeRange
from retryledger.web.traffic import Traffic
from retryledger.web.visit import Values, Visit

_GLANCE = 8


def period(visit: Visit) -> Values:
    """What each page with a time range needs. A range that cannot be read is refused here."""
    span = TimeRange.of(visit.query)
    since, until = span.bounds(visit.transaction)
    latest = dashboard.latest_submission(visit.session, Where())
    return {
        "span": span,
        "period": (from_micros(since), from_micros(until - 1)),
        "latest": None if latest is None else from_micros(latest),
    }


def front(visit: Visit) -> Values:
    session, now = visit.session, to_micros(visit.transaction.now)
    totals, holds = running_totals(session), Holds(visit.transaction)
    first_due = min((kind.send_at for kind in due.kinds(session) if kind.send_at), default=now)
    return period(visit) | {
        "counts": jobs.state_counts(session),
        "totals": totals,
        "repeat_share": repeat_share(totals.submissions, totals.urls),
        "lag": max(0, now - first_due) / 1e6,
        "top": dashboard.busiest_urls(session, _GLANCE),
        "holds": holds,
        "circuits": len(holds.circuits)
        + len(holds.guarded)
        + dashboard.count_job_circuits(session, now),
        "held": dashboard.job_circuits(session, now, _GLANCE),
    }


def healths(visit: Visit, subject: Subject, name: str | None, traffic: Traffic | None) -> Values:
    """A host or kind with a hold is listed even if it sent nothing in the range."""
    holds, found = Holds(visit.transaction), traffic.healths if traffic else []
    known = {health.name for health in found}
    quiet = holds.names(subject, known) if name is None else {name}
    rows = [*found, *map(Health, sorted(quiet - known))]
    rows.sort(key=lambda health: not holds.states(subject, health.name))
    failed = visit.transaction.jobs([f.job_id for f in traffic.failures]) if traffic else {}
    return {
        "holds": holds,
        "healths": visit.query.page_of("page", rows),
        "health": None if name is None else rows[0],
        "failed_jobs": failed,
        "excerpts": excerpts(visit.transaction, failed.values()) if visit.show_replies else {},
    }


def urls(visit: Visit) -> Values:
    """This page begins with all time, which the store keeps running totals for."""
    session, query, values = visit.session, visit.query, period(visit)
    if values["span"].params in ({}, {"since": ALL}):
        total = running_totals(session).urls
        top = query.page("page", total, lambda *span: dashboard.busiest_urls(session, *span))
        return values | {"top": top, "notes": (), "chosen": TimeRange(ALL), "period": None}
    question = Question(values["span"].scope(visit.transaction), top=query.reach("page"))
    found = answer(SqlReader(session), question, to_micros(visit.transaction.now))
    rows = [UrlRow(url_key(g.url or ""), g.url or "", g.submissions, g.failures) for g in found.top]
    top = query.page("page", found.urls, lambda limit, offset: rows[offset : offset + limit])
    return values | {"top": top, "notes": found.notes, "chosen": None}


def circuits(visit: Visit) -> Values:
    session, now = visit.session, to_micros(visit.transaction.now)
    total, holds = dashboard.count_job_circuits(session, now), Holds(visit.transaction)
    return {
        "hosts": visit.query.page_of("hosts", holds.circuits),
        "guarded": visit.query.page_of("guarded", holds.guarded),
        "held": visit.query.page(
            "page", total, lambda *at: dashboard.job_circuits(session, now, *at)
        ),
        "paused_tags": tags.held(session),
    }
