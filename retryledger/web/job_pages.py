"""What the list of jobs and one job's page show, each read from one snapshot of the store."""

from typing import Any

from retryledger.adapters.store import ordering
from retryledger.adapters.store.queries import audit, dashboard, jobs, pauses
from retryledger.adapters.store.queries.jobs import NO_ROW, Where
from retryledger.domain.descriptions import describe
from retryledger.domain.errors import NotFound
from retryledger.domain.job import Job
from retryledger.domain.time import from_micros
from retryledger.projections.audit.questions import DAY, Scope
from retryledger.services import lookup
from retryledger.services.jobs.history import explanation
from retryledger.services.limiter import waiting_for
from retryledger.web import actions
from retryledger.web.health import timeline
from retryledger.web.job_filter import JobFilter, job_filter
from retryledger.web.reply_excerpts import excerpts
from retryledger.web.visit import TimeRange, Values, Visit, around

_JOB_PAGE = 25


def job_list(visit: Visit) -> Values:
    session, query = visit.session, visit.query
    found = job_filter(visit.transaction, visit.config, query)
    counts = jobs.state_counts(session, found.where)
    total = sum(counts.values())
    listed = query.page(
        "page", total, lambda n, skip: jobs.list_jobs(session, found.where, n, skip, found.exact)
    )
    # A ledger with jobs of its own lists the imported ones only for someone who looks for them.
    seen = found.observed if found.given or not total else None
    observed = query.page(
        "imported",
        dashboard.count_observed(session, seen) if seen else 0,
        lambda n, skip: dashboard.observed(
            session, seen or Where(), n, skip, found.exact or NO_ROW
        ),
    )
    return {
        "given": found.given,
        "counts": None if found.given else counts,
        "kinds": jobs.kind_names(session),
        "jobs": listed,
        "ahead": ordering.ahead(session, [job.id for job in listed.rows]),
        "waiting": waiting_for(visit.transaction, visit.config, listed.rows),
        "whole": actions.whole(pauses.read(session), found.given),
        "observed": observed,
        "observed_first": _only_an_observation_is_exact(visit, found),
        "excerpts": excerpts(visit.transaction, listed.rows) if visit.show_replies else {},
        "commands": _commands(visit, found, list(listed.rows)),
        "whole_selection": found.flags is not None or total == len(listed.rows),
    }


def _only_an_observation_is_exact(visit: Visit, found: JobFilter) -> bool:
    if not (found.exact and found.observed):
        return False
    exact = (f"({found.exact[0]})", found.exact[1])
    if jobs.list_jobs(visit.session, Where(found.where.condition, exact), 1):
        return False
    return bool(dashboard.observed(visit.session, Where(found.observed.condition, exact), 1))


def _commands(visit: Visit, found: JobFilter, listed: list[Job]) -> dict[str, str]:
    """For each action, the command that does it. Where flags cannot select, it names the jobs."""
    if found.flags is not None:
        return {action: f"retryledger {action} {found.flags}" for action in actions.ACTIONS}
    return _naming(visit, listed, found)


def _naming(visit: Visit, listed: list[Job], found: JobFilter | None) -> dict[str, str]:
    commands: dict[str, str] = {}
    for action in actions.ACTIONS:
        now, config = visit.transaction.now, visit.config
        steps = (actions.step_of(action, job, now, config, found) for job in listed)
        if ids := [step.job.id for step in steps if step.status != "skipped"]:
            commands[action] = f"retryledger {action} {' '.join(ids)}"
    return commands


def job(visit: Visit, id: str) -> Values:
    id = lookup.whole_id(visit.transaction, id) if lookup.is_id(id) else id
    session, mine = visit.session, Where(("job_id = ?", id))
    own = visit.transaction.job(id) if lookup.is_id(id) else None
    seen = dashboard.observed(session, Where(("id = ?", id)), 1) if lookup.is_id(id) else []
    if not own and not seen:
        raise NotFound("no job has that id; it may have been purged")
    shown, span = own or seen[0], TimeRange.of(visit.query)
    first, last = (audit.end(session, mine, latest=latest) for latest in (False, True))
    values: Values = {"job": shown, "own": own is not None, "span": span, "activity": None}
    if first is not None and last is not None:
        since = max(first, last + 1 - DAY) if own else first
        bounds = span.bounds(visit.transaction) if span.params else (since, last + 1)
        values |= {
            "activity": timeline(session, *bounds, ("job_id = ?", id)),
            "period": tuple(map(from_micros, (bounds[0], bounds[1] - 1))),
            "lifetime": around(first, last),
        }
    guarded = own.guarded if own else not seen[0].imported
    refused = audit.refused_within(session, Scope(url=(shown.url,), kind=(shown.kind,)))
    values |= {
        "refusals": dashboard.refusals(session, refused) if guarded else [],
        "attempts": visit.query.page(
            "attempts",
            dashboard.count_attempts(session, id),
            lambda *at: dashboard.attempts(session, id, *at),
            _JOB_PAGE,
        ),
    }
    return values | (_story(visit, own) if own else {})


def _story(visit: Visit, job: Job) -> Values:
    transaction, session, query = visit.transaction, visit.session, visit.query

    def events(limit: int, offset: int) -> list[Any]:
        newest = job.version - offset
        found = transaction.events(job.id, after=max(0, newest - limit), upto=newest)
        return [(event, describe(event)) for event in found][::-1]

    def episodes(limit: int, offset: int) -> list[Any]:
        return jobs.episodes(session, job, limit + offset)[::-1][offset:]

    runs = sorted(jobs.handler_runs(session, job.id), key=lambda run: -run.origin.job_version)
    return {
        "explanation": explanation(transaction, visit.config, job),
        "ahead": ordering.ahead(session, [job.id]),
        "excerpts": excerpts(transaction, [job]) if visit.show_replies else {},
        "commands": _naming(visit, [job], None),
        "events": query.page("events", job.version, events, _JOB_PAGE),
        "episodes": query.page("episodes", job.episode.number if job.episode else 0, episodes, 10),
        "handlers": query.page_of("handlers", runs, 10),
    }
