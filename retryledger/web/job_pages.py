"""What the list of jobs and one job's page show."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from starlette.responses import RedirectResponse, Response

from retryledger.adapters.store import ordering
from retryledger.adapters.store.queries import dashboard, jobs, pauses, submissions
from retryledger.adapters.store.queries.jobs import Where
from retryledger.domain.descriptions import describe
from retryledger.domain.errors import NotFound
from retryledger.domain.job import Job
from retryledger.domain.time import from_micros
from retryledger.projections.audit.questions import DAY
from retryledger.services import lookup
from retryledger.services.jobs.control import step_of
from retryledger.services.jobs.history import explanation
from retryledger.services.limiter import waiting_for
from retryledger.web import diagnoses
from retryledger.web.actions import ACTIONS
from retryledger.web.job_filter import JobFilter, job_filter
from retryledger.web.plans import whole
from retryledger.web.readings import Slow
from retryledger.web.reply_excerpts import excerpts
from retryledger.web.time_range import TimeRange, around
from retryledger.web.traffic import timeline
from retryledger.web.visit import Values, Visit

_JOB_PAGE = 25


def job_list(visit: Visit) -> Values | Response:
    session, query, found = visit.session, visit.query, job_filter(visit)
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
        lambda n, skip: dashboard.observed(session, seen or Where(), n, skip, found.exact),
    )
    ids = [each.id for page in (listed, observed) for each in page.rows]
    if list(found.given) == ["url"] and len(ids) == total + observed.total == 1:
        return RedirectResponse(f"jobs/{ids[0]}", 302)
    return {
        "template": "jobs",
        "given": found.given,
        "counts": None if found.given else counts,
        "kinds": jobs.kind_names(session),
        "jobs": listed,
        "ahead": ordering.ahead(session, [job.id for job in listed.rows]),
        "waiting": waiting_for(visit.transaction, visit.config, listed.rows),
        "whole": whole(pauses.read(session), found.given),
        "observed": observed,
        "observed_first": any(it.exact for it in observed.rows) and not _has_exact(visit, found),
        "excerpts": excerpts(visit.transaction, listed.rows) if visit.show_replies else {},
        "commands": _commands(visit, found, listed.rows),
        "whole_selection": found.flags is not None or total == len(listed.rows),
    }


def _has_exact(visit: Visit, found: JobFilter) -> bool:
    exact = Where(found.where.condition, found.exact or jobs.NO_ROW)
    return any(jobs.state_counts(visit.session, exact).values())


def _commands(visit: Visit, found: JobFilter, listed: Sequence[Job]) -> dict[str, str]:
    """For each action, the command that does it. Where flags cannot select, it names the jobs."""
    if found.flags is not None:
        return {action: f"retryledger {action} {found.flags}" for action in ACTIONS}
    return _naming(visit, listed, found.select)


def _naming(visit: Visit, listed: Sequence[Job], select: lookup.Select | None) -> dict[str, str]:
    commands: dict[str, str] = {}
    now = visit.transaction.now
    for action in ACTIONS:
        steps = (step_of(action, job, now, visit.config, select) for job in listed)
        if ids := [step.job.id for step in steps if step.status != "skipped"]:
            commands[action] = f"retryledger {action} {' '.join(ids)}"
    return commands


def job(visit: Visit, id: str) -> Values:
    """One of the ledger's own jobs, or the submissions of a log or a guard that stand for one."""
    session, own, seen = visit.session, None, []
    if lookup.is_id(id):
        id = lookup.whole_id(visit.transaction, id)
        own, seen = visit.transaction.job(id), dashboard.observed(session, Where(("id = ?", id)), 1)
    if not own and not seen:
        raise NotFound("no job has that id; it may have been purged")
    shown, guarded = (own, own.guarded) if own else (seen[0], not seen[0].imported)
    mine = Where(("job_id = ?", id))
    refused = Where(("url = ?", shown.url), ("kind = ?", shown.kind))
    return {
        "template": "job",
        "job": shown,
        "own": own is not None,
        "diagnosis": Slow(diagnoses.of_job, (id,)),
        "refusals": dashboard.refusals(session, refused) if guarded else [],
        "attempts": visit.query.page(
            "attempts",
            dashboard.count_attempts(session, mine),
            partial(dashboard.attempts, session, mine),
            _JOB_PAGE,
        ),
        **_activity(visit, mine, all_of_it=not own),
        **(_story(visit, own) if own else {}),
    }


def _activity(visit: Visit, mine: Where, *, all_of_it: bool) -> Values:
    """The plot shows the range that was asked for, or else the job's whole life or last day."""
    span = TimeRange.of(visit.query)
    first, last = (submissions.end(visit.session, mine, latest=end) for end in (False, True))
    if first is None or last is None:
        return {"span": span, "activity": None}
    usual = (first if all_of_it else max(first, last + 1 - DAY), last + 1)
    since, until = span.bounds(visit.transaction) if span.params else usual
    return {
        "span": span,
        "activity": timeline(visit.session, since, until, mine.condition),
        "period": (from_micros(since), from_micros(until - 1)),
        "lifetime": around(first, last),
    }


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
