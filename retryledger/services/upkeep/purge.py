"""Deleting whole histories, in commits so small that workers go on between them."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import datetime
from functools import cache, partial
from typing import NamedTuple

from retryledger.adapters.config.settings import Config
from retryledger.adapters.store import erasing, salvage
from retryledger.adapters.store.event_store import DamagedEvent
from retryledger.adapters.store.queries import jobs, pauses, purgeable
from retryledger.adapters.store.queries.jobs import ALL, BY_URL, Where, among
from retryledger.adapters.store.rebuild import rebuild
from retryledger.adapters.store.unit_of_work import Transaction
from retryledger.domain.errors import InvalidInput
from retryledger.domain.events import Observed, Retracted
from retryledger.domain.handler_run import published_key
from retryledger.domain.identity import job_id
from retryledger.domain.job import Job
from retryledger.domain.sparing import is_live, outlives_its_age
from retryledger.domain.time import after
from retryledger.domain.urls import host_of
from retryledger.projections.footprint import Footprint
from retryledger.services import lookup
from retryledger.services.context import Context
from retryledger.services.enqueueing import inbox
from retryledger.services.lookup import One, Select, Targets
from retryledger.services.upkeep import daily_counts
from retryledger.services.upkeep.erasure import Summable

_STREAMS_PER_COMMIT = 200
_REQUESTS_PER_COMMIT = 5000
_MOST_PASSES = 10  # or a caller that went on enqueueing would keep a purge from ending


@dataclass(frozen=True)
class PurgeReport(Summable):
    """What a purge deleted, or in a dry run would delete."""

    jobs: int = 0
    cancelled: int = 0
    """Those of the jobs that were still live."""
    imported: int = 0
    """Requests that logs or guards had recorded without a job."""
    events: int = 0
    spared: int = 0
    """Jobs that were selected, but that are live or still count against a limit."""


@dataclass
class _Found:
    """The streams of events that one selection may mean."""

    select: Select
    """An age is part of its `until`."""
    at_once: bool
    """It names a subject (a tag, key, URL or id), so live jobs go too and no counts remain."""
    jobs: list[str] = field(default_factory=list)
    observed: dict[str, int] = field(default_factory=dict)
    """Streams of imported or guarded requests, each with how many it holds."""
    days: Sequence[str] = ()
    """The subject's daily counts from earlier purges."""

    def covers(self, last_active: datetime) -> bool:
        since, until = self.select.period
        return (since is None or since <= last_active) and (until is None or last_active < until)


class _Doomed(NamedTuple):
    """What is to go of a batch. Two that are equal stand for the same events."""

    versions: dict[str, int]
    jobs: list[Job]
    report: PurgeReport


def purge(context: Context, targets: Targets, age: float | None, *, dry_run: bool) -> PurgeReport:
    store, config = context.store, context.config
    selections = lookup.to_change(targets)
    if age is None and not all(select.given for select in selections):
        raise InvalidInput("say what to purge: give an age, a tag or some jobs")
    inbox.catch_up(store, config, about=selections)
    report, urls = PurgeReport(), set[str]()
    everything = store.read(partial(_find_all, config=config, selections=selections, age=age))
    for found in everything:
        for batch in _batches(found) if dry_run else _until_none_is_left(context, found):
            done, footprint = _purge_batch(context, batch, dry_run)
            report += done
            urls.update(footprint.url_keys() if found.at_once else ())
        report += _trim_imports(context, found, dry_run)
    if not dry_run:
        subjects = [found.select for found in everything if found.at_once]
        store.write(partial(_sweep, config=config, selections=subjects, urls=urls), exclusive=True)
        erasing.leave_no_copies(store)
    return report


# Finding


def _find_all(
    transaction: Transaction, config: Config, selections: list[Select], age: float | None
) -> list[_Found]:
    moved = cache(partial(purgeable.moved_jobs, transaction.session))
    return [_find(transaction, config, select, age, moved) for select in selections]


def _find(
    transaction: Transaction,
    config: Config,
    asked: Select,
    age: float | None,
    moved: Callable[[], dict[str, set[str]]],
) -> _Found:
    def job_ids(select: Select) -> list[str]:
        """By URL, so that one commit rewrites the daily counts of few URLs."""
        return jobs.job_ids(transaction.session, lookup.where(transaction, config, select), BY_URL)

    if isinstance(asked, One) and len(job_ids(asked)) > 1:
        lookup.one(transaction, config, asked)  # it says that the name is ambiguous, and how
    select = asked if age is None else _older(asked, age, transaction.now)
    at_once = age is None and bool({"url", "key", "tag"} & set(asked.given))
    found = _Found(select, at_once, job_ids(select))
    _, urls = lookup.ids_and_urls(transaction, config, asked)
    if at_once and urls:
        # A job with a key can move to another URL, but its history still names this one.
        once_there = {id for url in urls for id in moved().get(url, ())} - set(found.jobs)
        found.jobs += job_ids(replace(asked, url=once_there))
    if not {"key", "state"} & set(asked.given):
        _add_recorded(transaction, config, found)
    if isinstance(asked, One) and age is None:
        if not (found.jobs or found.observed or found.days):
            raise lookup.missing(asked)
        if len(found.jobs) > 1:
            some = ", ".join(found.jobs[:3])
            raise InvalidInput(f"several jobs have had that URL; name one by id, such as {some}")
    return found


def _older(select: Select, age: float, now: datetime) -> Select:
    since, until = select.period
    # A microsecond more, so that an age of 0 takes what has only just finished.
    until = min(filter(None, (until, after(now, 1e-6 - age))))
    return replace(select, until=max(until, since or until))


def _add_recorded(transaction: Transaction, config: Config, found: _Found) -> None:
    """The requests that have no job, and the counts that earlier purges left."""
    session, select = transaction.session, found.select
    kinds, tags = (among(name, lookup.stored(select.values(name))) for name in ("kind", "tag"))

    def is_on_host(url: str) -> bool:
        return lookup.is_at(select, host_of(url, with_default_port=True))

    if "tag" not in select.given:
        streams = Where(kinds, lookup.named(transaction, config, select))
        for id, url, size in purgeable.observed(session, streams):
            if is_on_host(url):
                found.observed[id] = found.observed.get(id, 0) + size
    if found.at_once:
        at_url = lookup.named(transaction, config, select, lambda _, urls: among("url", urls))
        days = purgeable.days(session, Where(kinds, tags, at_url))
        found.days = [id for id, url, day in days if found.covers(day) and is_on_host(url)]


def _until_none_is_left(context: Context, found: _Found) -> Iterator[_Found]:
    """While a tag is being purged, the handlers of its jobs may still add follow-ups to it."""
    yield from _batches(found)
    select = Select(**found.select.given)
    for _ in range(_MOST_PASSES if found.at_once and "tag" in select.given else 0):
        if not (left := context.store.read(lambda t: lookup.many(t, context.config, [select]))):
            return
        yield from _batches(_Found(select, at_once=True, jobs=list(left)))


def _batches(found: _Found) -> Iterator[_Found]:
    part, step = partial(_Found, found.select, found.at_once), _STREAMS_PER_COMMIT
    yield from (part(jobs=found.jobs[n : n + step]) for n in range(0, len(found.jobs), step))
    together: dict[str, int] = {}
    for id, requests in found.observed.items():
        full = len(together) == step or sum(together.values()) + requests > _REQUESTS_PER_COMMIT
        if together and full:
            yield part(observed=together)
            together = {}
        together[id] = requests
    if together:
        yield part(observed=together)
    yield from (part(days=found.days[n : n + step]) for n in range(0, len(found.days), step))


# Deleting


def _purge_batch(context: Context, batch: _Found, dry_run: bool) -> tuple[PurgeReport, Footprint]:
    """The events are read first, so that other writers are held up only while rows are deleted."""
    judge = partial(_judge, config=context.config, batch=batch)

    def weigh(transaction: Transaction) -> tuple[_Doomed, Footprint, bool]:
        doomed = judge(transaction)
        ids = () if dry_run else doomed.versions
        return doomed, *salvage.footprint_of(transaction.session, ids)

    def delete(transaction: Transaction) -> tuple[PurgeReport, Footprint]:
        session, unchanged = transaction.session, judge(transaction) == weighed[0]
        doomed, footprint, exact = weighed if unchanged else weigh(transaction)
        if ids := list(doomed.versions):
            counted = () if batch.at_once else purgeable.sent(session, ids)
            days = daily_counts.of_rows(counted, doomed.jobs)
            erasing.delete_streams(session, ids, footprint)
            daily_counts.leave(transaction, days, footprint)
            if not exact:  # what a damaged event added to the totals cannot be subtracted
                transaction.flush()
                rebuild(session)
        return doomed.report, footprint

    weighed = context.store.read(weigh)
    if dry_run or not weighed[0].versions:
        return weighed[0].report, weighed[1]
    return context.store.write(delete, exclusive=True)


def _judge(transaction: Transaction, config: Config, batch: _Found) -> _Doomed:
    """Each stream is looked at again, since it may have moved on since it was selected."""
    session, states = transaction.session, batch.select.values("state")
    selected = [
        job
        for job in transaction.jobs(batch.jobs).values()
        if batch.covers(job.updated_at) and (states is None or job.state in states)
    ]
    if batch.at_once and "tag" not in batch.select.given:  # they have their job's tag
        selected += _published(transaction, selected)
    gone = selected if batch.at_once else _past_use(transaction, config, selected, batch.select)
    ids = [job.id for job in gone]
    runs = [run for run, _, _ in purgeable.handler_runs(session, ids)]
    last = purgeable.last_seen(session, list(batch.observed))
    observed = [id for id in batch.observed if id not in last or batch.covers(last[id])]
    versions = salvage.versions(session, [*ids, *runs, *observed, *batch.days])
    report = PurgeReport(
        jobs=len(gone),
        cancelled=sum(is_live(job, transaction.now) for job in gone),
        imported=sum(batch.observed[id] for id in observed if id in versions),
        events=purgeable.event_count(session, list(versions)),
        spared=len(selected) - len(gone),
    )
    return _Doomed(versions, sorted(gone, key=lambda job: job.id), report)


def _past_use(
    transaction: Transaction, config: Config, old: list[Job], select: Select
) -> list[Job]:
    runs = purgeable.handler_runs(transaction.session, [job.id for job in old])
    awaited = {owner for _, owner, due_at in runs if due_at is not None}
    now, cutoff = transaction.now, select.period[1] or transaction.now
    return [
        job
        for job in old
        if not (
            job.id in awaited or outlives_its_age(job, now, cutoff, config.policy_for(job.kind))
        )
    ]


def _trim_imports(context: Context, found: _Found, dry_run: bool) -> PurgeReport:
    """A busy URL's imported requests are never all old, so their oldest events go by themselves."""
    store, until, report = context.store, found.select.period[1], PurgeReport()
    if found.at_once or until is None:
        return report

    def trim(transaction: Transaction, id: str) -> PurgeReport:
        session = transaction.session
        old = _old_events(transaction, found, id, ALL if dry_run else _REQUESTS_PER_COMMIT)
        if old and not dry_run:
            footprint = Footprint((id, event) for event in old)
            days = daily_counts.of_rows(purgeable.sent_in(session, id, old), ())
            erasing.delete_first_events(session, id, old, footprint)
            daily_counts.leave(transaction, days, footprint)
        imported = sum(len(e.sightings) * (1 if isinstance(e, Observed) else -1) for e in old)
        return PurgeReport(imported=imported, events=len(old))

    for id in store.read(lambda t: purgeable.straddling(t.session, list(found.observed), until)):
        work = partial(trim, id=id)
        while (done := store.read(work) if dry_run else store.write(work, exclusive=True)).events:
            report += done
            if dry_run:
                break
    return report


def _old_events(
    transaction: Transaction, found: _Found, id: str, most: int
) -> list[Observed | Retracted]:
    """The stream's first events. They take in every retraction, or it would lose its subject."""
    retracted_at, size = purgeable.last_retraction(transaction.session, id), 0
    old: list[Observed | Retracted] = []
    with suppress(DamagedEvent):
        for event in transaction.events(id):
            if isinstance(event, Observed):
                is_old = not event.guarded and all(found.covers(one.at) for one in event.sightings)
                if not is_old or (size >= most and event.version > retracted_at):
                    break
                size += len(event.sightings)
            if isinstance(event, Observed | Retracted):
                old.append(event)
    return old if old and old[-1].version >= retracted_at else []


def _published(transaction: Transaction, about: list[Job]) -> list[Job]:
    """The jobs that `publish` made for these. Their bodies name the job and its URL."""
    session, ids = transaction.session, {job.id for job in about}
    keys = [published_key(run) for run, _, _ in purgeable.handler_runs(session, list(ids))]
    kinds = jobs.kind_names(session) if keys else []
    wanted = {job_id("", kind=kind, key=key) for kind in kinds for key in keys}
    return list(transaction.jobs(wanted - ids).values())


def _sweep(
    transaction: Transaction, config: Config, selections: list[Select], urls: set[str]
) -> None:
    """Delete the rows that belong to no history, but name a URL, a host or a tag that is gone."""
    for select in selections:
        if set(select.given) == {"tag"}:
            pauses.release(transaction.session, "tag", select.values("tag") or ())
    erasing.forget_limits(transaction.session, transaction.now, urls, config.hosts)
