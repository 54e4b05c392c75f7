"""What each page shows, read from one snapshot of the store."""

from typing import Any

from retryledger.adapters.config.settings import Config
from retryledger.adapters.store.queries import dashboard, due
from retryledger.adapters.store.queries import jobs as job_queries
from retryledger.adapters.store.queries.audit import running_totals
from retryledger.adapters.store.queries.jobs import Where
from retryledger.adapters.store.unit_of_work import Transaction
from retryledger.domain.commands.enqueue import shown_key, shown_url
from retryledger.domain.descriptions import describe
from retryledger.domain.errors import NotFound
from retryledger.domain.hosts import Gate
from retryledger.domain.job import Job
from retryledger.domain.text import printable
from retryledger.domain.time import from_micros, to_micros
from retryledger.domain.urls import MASK, mask, secrets_in
from retryledger.projections.submission import repeat_share
from retryledger.services import lookup
from retryledger.services.history import explanation
from retryledger.services.lookup import Select
from retryledger.web.loop_cache import day_until
from retryledger.web.pagination import Query

Values = dict[str, Any]

_GLANCE = 8
_JOB_PAGE = 25


def front(transaction: Transaction, config: Config, query: Query) -> Values:
    session, now = transaction.session, to_micros(transaction.now)
    submissions, urls, imported, *_ = running_totals(session)
    first_due = min((kind.send_at for kind in due.kinds(session) if kind.send_at), default=now)
    hosts = _open_gates(transaction)
    return {
        "counts": job_queries.state_counts(session),
        "submissions": submissions,
        "imported": imported,
        "urls": urls,
        "repeat_share": repeat_share(submissions, urls),
        "lag": max(0, now - first_due) / 1e6,
        "top": dashboard.busiest_urls(session, _GLANCE),
        "circuits": len(hosts) + dashboard.count_job_circuits(session, now),
        "hosts": hosts[:_GLANCE],
        "held": dashboard.job_circuits(session, now, _GLANCE),
    } | latest(transaction, config, query)


def latest(transaction: Transaction, config: Config, query: Query) -> Values:
    at = dashboard.latest_submission(transaction.session, Where())
    return {"latest": None if at is None else from_micros(at)}


def jobs(transaction: Transaction, config: Config, query: Query) -> Values:
    session = transaction.session
    text, url = query.text("q", _searchable), query.text("url", _exact)
    select = Select(state=query.text("state", shown_key), kind=query.text("kind", shown_key))
    match = _matching(transaction, config, text) if text else ("url_key = ?", url)
    state = select.state and str(select.state)
    where = job_queries.job_filter(session, state, select.kind, None, match)
    seen = Where(match, ("kind = ?", select.kind))
    narrowed = bool(text or url)
    return {
        "q": text,
        "url": url,
        "state": state,
        "kind": select.kind,
        "counts": None if narrowed or select.kind else job_queries.state_counts(session),
        "kinds": job_queries.kind_names(session),
        "jobs": query.page("page", lambda *span: job_queries.list_jobs(session, where, *span)),
        "imported": query.page(
            "imported",
            lambda *span: (
                dashboard.imported_jobs(session, seen, *span) if narrowed and not state else []
            ),
        ),
    }


def urls(transaction: Transaction, config: Config, query: Query) -> Values:
    session = transaction.session
    return {"top": query.page("page", lambda *span: dashboard.busiest_urls(session, *span))}


def circuits(transaction: Transaction, config: Config, query: Query) -> Values:
    session, now = transaction.session, to_micros(transaction.now)
    hosts = _open_gates(transaction)
    return {
        "hosts": query.page("hosts", lambda limit, offset: hosts[offset : offset + limit]),
        "held": query.page("page", lambda *span: dashboard.job_circuits(session, now, *span)),
    }


def job(transaction: Transaction, config: Config, query: Query, id: str) -> Values:
    session = transaction.session
    if not lookup.is_id(id):
        raise NotFound("no job has that id")
    own = transaction.job(id)
    seen = [] if own else dashboard.imported_jobs(session, Where(("id = ?", id)), 1)
    if not own and not seen:
        raise NotFound("no job has that id")
    last = dashboard.latest_submission(session, Where(("job_id = ?", id)))
    values = {
        "job": own or seen[0],
        "own": own is not None,
        "last": None if last is None else from_micros(last),
        "activity": None if last is None else day_until(session, last, id),
        "attempts": query.page(
            "attempts", lambda *span: dashboard.attempts(session, id, *span), _JOB_PAGE
        ),
    }
    return values | (_story(transaction, config, query, own) if own else {})


def _story(transaction: Transaction, config: Config, query: Query, job: Job) -> Values:
    session = transaction.session

    def events(limit: int, offset: int) -> list[Any]:
        newest = max(0, job.version - offset)
        found = transaction.events(job.id, after=max(0, newest - limit), upto=newest)
        return [(event, describe(event)) for event in found][::-1] if newest else []

    def episodes(limit: int, offset: int) -> list[Any]:
        return job_queries.episodes(session, job, limit + offset)[::-1][offset:]

    runs = sorted(
        job_queries.handler_runs(session, job.id), key=lambda run: -run.origin.job_version
    )
    return {
        "explanation": explanation(transaction, config, job),
        "policy": config.policy_for(job.kind),
        "events": query.page("events", events, _JOB_PAGE),
        "episodes": query.page("episodes", episodes, 10),
        "handlers": query.page("handlers", lambda limit, offset: runs[offset:][:limit], 10),
    }


def _open_gates(transaction: Transaction) -> list[Gate]:
    gates = sorted(due.load_gates(transaction.session).values(), key=lambda gate: gate.name)
    return [gate for gate in gates if gate.opened_at and gate.open_until > transaction.now]


def _searchable(text: str) -> str:
    """A pasted URL is masked as the stored one was, so it is found and never shown in full."""
    return shown_url(text) if secrets_in(text) else printable(text)


def _exact(key: str) -> str:
    """A long URL's key may be cut in the middle of a mask, which must not be masked again."""
    return printable(key if MASK in key else mask(key))


def _matching(transaction: Transaction, config: Config, text: str) -> tuple[str, Any]:
    """A job's id, else its explicit key, else any part of a URL."""
    keyed = lookup.where(transaction, config, Select(key=text))
    ids = job_queries.job_ids(transaction.session, keyed)
    if lookup.is_id(text):
        by_id = Where(("id = ?", text))
        ids += job_queries.job_ids(transaction.session, by_id)
        ids += [seen.id for seen in dashboard.imported_jobs(transaction.session, by_id, 1)]
    if ids:
        return "id IN (?*)", ids
    # Only the start of a very long URL is in the column that is searched.
    return dashboard.containing((shown_url(text) or text)[:400])
