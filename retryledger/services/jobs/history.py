"""One job's story: its events, its episodes, and why it stands where it does."""

from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from datetime import datetime
from heapq import merge
from itertools import takewhile
from typing import Any

from retryledger.adapters.config.settings import Config
from retryledger.adapters.store.queries import jobs, pauses
from retryledger.adapters.store.queries.audit import refused
from retryledger.adapters.store.queries.imported import Sightings, find_sightings
from retryledger.adapters.store.unit_of_work import Transaction
from retryledger.domain.descriptions import describe, explain
from retryledger.domain.errors import InvalidInput
from retryledger.domain.events import Event, HandlerFinished, Sighting
from retryledger.domain.job import Episode, Job, State
from retryledger.domain.text import plural
from retryledger.domain.time import to_micros, utc
from retryledger.projections.episodes import fold_episodes, observed_episodes
from retryledger.services import lookup
from retryledger.services.context import Context
from retryledger.services.jobs.event_feed import data_of
from retryledger.services.limiter import waiting_for
from retryledger.services.lookup import Target

_MOST_OTHERS = 20


@dataclass(frozen=True)
class Entry:
    type: str
    at: datetime
    version: int | None
    """None for what a handler did or a log showed, which are no part of the job itself."""
    summary: str
    data: dict[str, Any]


@dataclass(frozen=True)
class History:
    url: str
    state: State | None
    """None if the URL is known only from imported logs, or the job did not exist yet."""
    explanation: str
    job: Job | None
    events: tuple[Entry, ...]
    episodes: tuple[Episode, ...]
    others: tuple[str, ...]
    """The ids of other, less recently active jobs that match too."""


def history(
    transaction: Transaction,
    config: Config,
    target: Target,
    as_of: datetime | None = None,
    limit: int | None = None,
) -> History:
    if limit is not None and limit < 1:
        raise InvalidInput("the limit must be at least 1")
    as_of, limit = as_of and utc(as_of), min(limit or jobs.ALL, jobs.ALL)
    found = lookup.matches(transaction, config, target, _MOST_OTHERS + 1)
    seen = _sightings(transaction, config, target, as_of)
    if found:
        url = found[0].url
    elif seen:
        url = seen.url
    else:
        raise lookup.missing(target)

    job, events, episodes = _own(transaction, found[0], as_of, limit) if found else (None, [], [])
    handled = _handled(transaction, job, events[0].version, as_of) if job else ()
    observed = [_observed(each) for each in seen.latest(limit)] if seen else []
    entries = list(merge(map(_entry, events), handled, observed, key=lambda entry: entry.at))
    if job:
        words = explain(job, as_of) if as_of else explanation(transaction, config, job)
    elif seen and observed:
        words = _without_a_job(transaction, seen, as_of)
        episodes = list(deque(observed_episodes(seen.outcomes()), limit))
    else:
        words = "Nothing had happened yet."
    return History(
        url=url,
        state=job.state if job else None,
        explanation=words,
        job=job,
        events=tuple(entries[-limit:]),
        episodes=tuple(episodes),
        others=tuple(other.id for other in found[1:]),
    )


def explanation(transaction: Transaction, config: Config, job: Job) -> str:
    """What the job is doing now, including holds and refusals that are not in its history."""
    wait = waiting_for(transaction, config, [job]).get(job.id)
    # Of a job that is due, its own history can only guess what it waits for.
    sentences = [
        None if wait and job.is_due(transaction.now) else explain(job, transaction.now),
        wait,
    ]
    if job.site:
        sentences.append(f"It is called from {job.site}.")
    if job.guarded:
        sentences.append(_refused(transaction, job.url, job.kind, None))
    return " ".join(filter(None, sentences))


def holds(context: Context, listed: list[Job]) -> tuple[dict[str, str], dict[str, list[str]]]:
    """What each of these jobs waits for, if not its own time, and the tags and hosts on pause."""

    def read(transaction: Transaction) -> tuple[dict[str, str], dict[str, list[str]]]:
        paused = pauses.read(transaction.session)
        names = {"tags": list(paused.tags), "hosts": paused.hosts}
        return waiting_for(transaction, context.config, listed), names

    return context.store.read(read)


def _refused(
    transaction: Transaction, url: str, kind: str | None, as_of: datetime | None
) -> str | None:
    calls = refused(transaction.session, url, kind, to_micros(as_of) + 1 if as_of else None)
    return f"A guard refused {plural(calls, 'call')} to this URL." if calls else None


def _without_a_job(transaction: Transaction, seen: Sightings, as_of: datetime | None) -> str:
    total, logged = seen.counts()
    origin = "imported logs" if logged else "calls that a guard let through"
    origin += " and from calls that a guard let through" * (0 < logged < total)
    known = f"Known only from {origin} ({plural(total, 'submission')}); no worker will send it."
    return " ".join(filter(None, (known, _refused(transaction, seen.url, None, as_of))))


def _own(
    transaction: Transaction, job: Job, as_of: datetime | None, limit: int
) -> tuple[Job | None, list[Event], list[Episode]]:
    if as_of is None:
        events = list(transaction.events(job.id, after=max(0, job.version - limit)))
        return job, events, jobs.episodes(transaction.session, job, limit)

    def is_past(event: Event) -> bool:
        return event.at <= as_of

    # A prefix, not a filter: versions order events even where a clock stepped back.
    events = transaction.replay(job.id, lambda every: list(takewhile(is_past, every))) or []
    then, episodes = fold_episodes(events)
    return then, events[-limit:], episodes[-limit:]


def _sightings(
    transaction: Transaction, config: Config, target: Target, as_of: datetime | None
) -> Sightings | None:
    select = lookup.as_select(target)
    if len(select.values("url") or ()) != 1 or select.values("key") or isinstance(target, Job):
        return None
    ids, urls = lookup.ids_and_urls(transaction, config, select)
    kinds, upto = lookup.stored(select.values("kind")), to_micros(as_of) if as_of else None
    return find_sightings(transaction.session, ids, urls, kinds, upto)


def _handled(
    transaction: Transaction, job: Job, since_version: int, as_of: datetime | None
) -> Iterable[Entry]:
    def entries() -> Iterator[Entry]:
        for run in jobs.handler_runs(transaction.session, job.id):
            if run.origin.job_version < since_version:
                continue
            name = run.origin.handler
            for event in transaction.events(run.id):
                # A start says nothing that its finish will not, unless it is the last word.
                telling = isinstance(event, HandlerFinished) or event.version == run.version
                if telling and (as_of is None or event.at <= as_of):
                    summary = ": ".join(filter(None, (name, describe(event))))
                    yield Entry(
                        event.type, event.at, None, summary, {"handler": name} | data_of(event)
                    )

    return sorted(entries(), key=lambda entry: entry.at)


def _entry(event: Event) -> Entry:
    return Entry(event.type, event.at, event.version, describe(event), data_of(event))


def _observed(seen: Sighting) -> Entry:
    status = f"status {seen.status}" if seen.status else None
    source = f"{seen.source}:{seen.line}" if seen.source and seen.line else seen.source
    calls = plural(seen.calls, "call") if seen.calls > 1 else None
    summary = ", ".join(filter(None, (calls, seen.method, seen.outcome, status, source, seen.site)))
    return Entry("observed", seen.at, None, summary, seen.model_dump(mode="json", exclude={"at"}))
