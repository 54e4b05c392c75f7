"""Deleting whole histories, in commits so small that workers go on between them."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields
from functools import partial
from typing import NamedTuple

from retryledger.adapters.store import purge as streams
from retryledger.adapters.store import salvage
from retryledger.adapters.store.queries.jobs import kind_names
from retryledger.adapters.store.rebuild import rebuild
from retryledger.adapters.store.store import Store
from retryledger.adapters.store.unit_of_work import Transaction
from retryledger.domain.commands.enqueue import job_id
from retryledger.domain.errors import InvalidInput
from retryledger.domain.events import DayPurged, Purged
from retryledger.domain.handler_run import published_key
from retryledger.domain.job import Job
from retryledger.domain.retention import is_live, outlives_its_age
from retryledger.domain.time import Duration, from_micros, seconds
from retryledger.domain.urls import digest
from retryledger.projections.footprint import Footprint
from retryledger.services import inbox
from retryledger.services.context import Context
from retryledger.services.lookup import Select, Targets
from retryledger.services.purge_selection import Selection, select_for
from retryledger.services.purge_sweep import Traces, sweep

_STREAMS_PER_COMMIT = 200
_REQUESTS_PER_COMMIT = 5000
_MOST_PASSES = 10  # or a caller that went on enqueueing would keep a purge from ending
_METRICS = digest("purged")

Day = tuple[str, str, str | None, int]  # kind, URL, tag and start


@dataclass(frozen=True)
class PurgeReport:
    """What a purge deleted, or in a dry run would delete."""

    jobs: int = 0
    cancelled: int = 0
    """Those of the jobs that were still live."""
    imported: int = 0
    """Requests that logs or guards had recorded without a job."""
    events: int = 0
    spared: int = 0
    """Jobs that were selected, but that are live or still count against a limit."""

    def __add__(self, other: "PurgeReport") -> "PurgeReport":
        names = [field.name for field in fields(self)]
        return PurgeReport(*(getattr(self, name) + getattr(other, name) for name in names))


class _Batch(NamedTuple):
    jobs: Sequence[str] = ()
    observed: Sequence[str] = ()
    days: Sequence[str] = ()


class _Doomed(NamedTuple):
    """What is to go of a batch. Two that are equal stand for the same events."""

    versions: dict[str, int]
    jobs: list[Job]
    report: PurgeReport


def purge(
    context: Context, targets: Targets | None, older_than: Duration | None, *, dry_run: bool
) -> PurgeReport:
    store, config = context.store, context.config
    age = None if older_than is None else seconds(older_than)
    if targets is None:
        targets = Select()
    given = [targets] if isinstance(targets, Job | str | Select) else list(targets)
    if not all(isinstance(target, Job | str | Select) for target in given):
        raise InvalidInput("name a job by its id or URL, or select jobs with Select")
    inbox.catch_up(store, config, every_kind=True)
    selections = store.read(lambda t: select_for(t, config, given, age))
    report, traces = PurgeReport(), Traces()
    for selection in selections:
        for batch in _batches(selection) if dry_run else _until_none_is_left(context, selection):
            done, footprint = _purge_batch(store, selection, batch, dry_run)
            report += done
            if selection.at_once:
                traces.add(footprint)
    if not dry_run:
        subjects = [selection.select for selection in selections if selection.at_once]
        sweep(context, subjects, traces)
        if subjects and report.events:
            store.erase_leftovers()
        else:
            store.scrub()
    return report


def _until_none_is_left(context: Context, selection: Selection) -> Iterator[_Batch]:
    """While a tag is being purged, the handlers of its jobs may still add follow-ups to it."""
    yield from _batches(selection)
    if selection.at_once and selection.select.tag is not None:
        look = partial(select_for, config=context.config, targets=[selection.select], age=None)
        for _ in range(_MOST_PASSES):
            [left] = context.store.read(look)
            if not left.jobs:
                return
            yield from _batches(Selection(left.select, left.at_once, left.until, left.jobs))


def _batches(selection: Selection) -> Iterator[_Batch]:
    step = _STREAMS_PER_COMMIT
    yield from (
        _Batch(jobs=selection.jobs[n : n + step]) for n in range(0, len(selection.jobs), step)
    )
    together: list[str] = []
    size = 0
    for id, requests in selection.observed.items():
        if together and (len(together) == step or size + requests > _REQUESTS_PER_COMMIT):
            yield _Batch(observed=together)
            together, size = [], 0
        together.append(id)
        size += requests
    if together:
        yield _Batch(observed=together)
    yield from (
        _Batch(days=selection.days[n : n + step]) for n in range(0, len(selection.days), step)
    )


def _purge_batch(
    store: Store, selection: Selection, batch: _Batch, dry_run: bool
) -> tuple[PurgeReport, Footprint]:
    """The events are read first, so that the lock is held only to delete."""

    def weigh(transaction: Transaction) -> tuple[_Doomed, Footprint, bool]:
        doomed = _judge(transaction, selection, batch)
        return doomed, *salvage.footprint_of(
            transaction.session, () if dry_run else doomed.versions
        )

    def delete(transaction: Transaction) -> tuple[PurgeReport, Footprint]:
        unchanged = _judge(transaction, selection, batch) == weighed[0]
        doomed, footprint, exact = weighed if unchanged else weigh(transaction)
        if ids := list(doomed.versions):
            counts = [] if selection.at_once else streams.daily_counts(transaction.session, ids)
            streams.delete_streams(transaction.session, ids, footprint)
            _leave_counts(transaction, counts, footprint)
            if not exact:  # what a damaged event added to the totals cannot be subtracted
                transaction.flush()
                rebuild(transaction.session)
        return doomed.report, footprint

    weighed = store.read(weigh)
    if dry_run or not weighed[0].versions:
        return weighed[0].report, weighed[1]
    return store.write(delete)


def _judge(transaction: Transaction, selection: Selection, batch: _Batch) -> _Doomed:
    """Each stream is looked at again, since it may have moved on since it was selected."""
    session, now, state = transaction.session, transaction.now, selection.select.state
    jobs = [
        job
        for job in transaction.jobs(batch.jobs).values()
        if selection.covers(job.updated_at) and state in (None, job.state)
    ]
    if selection.at_once and selection.select.tag is None:  # they have their job's tag
        jobs += _published(transaction, jobs)
    selected = len(jobs)
    runs = streams.handler_runs(session, [job.id for job in jobs])
    if not selection.at_once:
        awaited = {owner for _, owner, due_at in runs if due_at is not None}
        jobs = [job for job in jobs if job.id not in awaited and not outlives_its_age(job, now)]
    job_ids = {job.id for job in jobs}
    last = streams.last_seen(session, list(batch.observed))
    observed = [id for id in batch.observed if id not in last or selection.covers(last[id])]
    run_ids = [id for id, owner, _ in runs if owner in job_ids]
    versions = salvage.versions(session, [*job_ids, *run_ids, *observed, *batch.days])
    report = PurgeReport(
        jobs=len(jobs),
        cancelled=sum(is_live(job, now) for job in jobs),
        imported=sum(selection.observed[id] for id in observed if id in versions),
        events=sum(1 if id in batch.days else version for id, version in versions.items()),
        spared=selected - len(jobs),
    )
    return _Doomed(versions, sorted(jobs, key=lambda job: job.id), report)


def _published(transaction: Transaction, jobs: list[Job]) -> list[Job]:
    """The jobs that `publish` made for these. Their bodies name the job and its URL."""
    session, ids = transaction.session, {job.id for job in jobs}
    keys = [published_key(run) for run, _, _ in streams.handler_runs(session, list(ids))]
    kinds = kind_names(session) if keys else []
    wanted = {job_id("", kind=kind, key=key) for kind in kinds for key in keys}
    return list(transaction.jobs(wanted - ids).values())


def _leave_counts(
    transaction: Transaction,
    counts: Sequence[tuple[str, str, str | None, int, str, int]],
    gone: Footprint,
) -> None:
    """Add to the events that stand for purged histories, by replacing them."""
    session, now = transaction.session, transaction.now
    days: defaultdict[Day, Counter[str]] = defaultdict(Counter)
    for kind, url, tag, day, outcome, count in counts:
        days[kind, url, tag, day][outcome] += count
    ids = {day: digest("day", day[0], day[1], day[2] or "", str(day[3])) for day in days}
    versions = salvage.versions(session, [_METRICS, *ids.values()])
    earlier = {id: event for id in versions for event in salvage.sound_events(session, id)}
    replaced = Footprint(earlier.items())
    streams.delete_streams(session, list(versions), replaced)

    for (kind, url, tag, day), id in ids.items():
        outcomes, before = days[kind, url, tag, day], earlier.get(id)
        outcomes.update(dict(before.outcomes) if isinstance(before, DayPurged) else {})
        event = DayPurged(
            version=versions.get(id, 0) + 1,
            at=now,
            day=from_micros(day),
            kind=kind,
            url=url,
            tag=tag,
            outcomes=tuple(sorted(outcomes.items())),
        )
        transaction.observe(id, event)
    lasting = gone.lasting_counters() + replaced.lasting_counters()
    counters = tuple(sorted((*name, value) for name, value in lasting.items()))
    version = versions.get(_METRICS, 0) + 1
    transaction.observe(_METRICS, Purged(version=version, at=now, counters=counters))
