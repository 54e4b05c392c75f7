"""From what a caller asked to purge, to the streams that it may mean."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from datetime import datetime
from functools import cache, partial

from retryledger.adapters.config.settings import Config
from retryledger.adapters.store import purge
from retryledger.adapters.store.queries.jobs import Where
from retryledger.adapters.store.unit_of_work import Transaction
from retryledger.domain.errors import InvalidInput
from retryledger.domain.job import Job
from retryledger.domain.text import printable
from retryledger.domain.time import after
from retryledger.domain.urls import host_matches, host_of
from retryledger.projections.read_models import url_key
from retryledger.services import lookup
from retryledger.services.lookup import Select, Target


@dataclass
class Selection:
    select: Select
    at_once: bool
    """It names a subject (a tag, key, URL or id), so live jobs go too and no counts remain."""
    until: datetime | None
    """Only what has had no event since before this time."""
    jobs: list[str] = field(default_factory=list)
    observed: dict[str, int] = field(default_factory=dict)
    """Streams of imported or guarded requests, each with how many it holds."""
    days: list[str] = field(default_factory=list)
    """The subject's daily counts from earlier purges."""

    @property
    def anything(self) -> bool:
        return bool(self.jobs or self.observed or self.days)

    def covers(self, last_active: datetime) -> bool:
        since = self.select.since
        return (since is None or since <= last_active) and (
            self.until is None or last_active < self.until
        )


def select_for(
    transaction: Transaction, config: Config, targets: Iterable[Target], age: float | None
) -> list[Selection]:
    moved = cache(partial(purge.moved_jobs, transaction.session))
    return [_selection(transaction, config, target, age, moved) for target in targets]


def _selection(
    transaction: Transaction,
    config: Config,
    target: Target,
    age: float | None,
    moved: Callable[[], dict[str, set[str]]],
) -> Selection:
    select = _as_select(transaction, config, target)
    named = any(value is not None for value in (select.url, select.key, select.tag))
    if age is None and select == Select():
        raise InvalidInput("say what to purge: give an age, a tag or some jobs")
    # A microsecond more, so that an age of 0 takes what has only just finished.
    aged = None if age is None else after(transaction.now, 1e-6 - age)
    until = min(filter(None, (select.until, aged)), default=None)
    found = Selection(select, named and age is None, until)
    if until is None or select.since is None or select.since <= until:
        where = lookup.where(transaction, config, replace(select, until=until))
        found.jobs = purge.job_ids(transaction.session, where)
        if found.at_once and select.url and not lookup.is_id(select.url):
            # A job with a key can move to another URL, but its history still names this one.
            urls = lookup.spellings(config, select.url, select.kind)
            for id in {id for url in urls for id in moved().get(url, ())} - set(found.jobs):
                where = lookup.where(transaction, config, replace(select, url=id))
                found.jobs += purge.job_ids(transaction.session, where)
    if select.key is None and select.state is None:
        _add_counts_and_imports(transaction, config, found)
    if not isinstance(target, Select) and age is None:
        if not found.anything:
            raise lookup.missing(target)
        if len(found.jobs) > 1:
            some = ", ".join(found.jobs[:3])
            raise InvalidInput(f"several jobs have had that URL; name one by id, such as {some}")
    return found


def _as_select(transaction: Transaction, config: Config, target: Target) -> Select:
    if isinstance(target, Select):
        return target
    name = target.id if isinstance(target, Job) else target
    if len(lookup.matches(transaction, config, name, 2)) > 1:
        lookup.one(transaction, config, name)  # it says that the URL is ambiguous, and how
    return Select(url=name)


def _add_counts_and_imports(transaction: Transaction, config: Config, found: Selection) -> None:
    session, select = transaction.session, found.select
    id = select.url if lookup.is_id(select.url or "") else None
    urls = None if id or select.url is None else lookup.spellings(config, select.url, select.kind)
    kind = select.kind and printable(select.kind)
    if select.tag is None:
        keys = urls and [url_key(url) for url in urls]
        where = Where(("id = ?", id), ("url_key = ANY(?)", keys), ("kind = ?", kind))
        for stream, url, size in purge.observed(session, where):
            if _is_at(select.host, url):
                found.observed[stream] = found.observed.get(stream, 0) + size
    if found.at_once and not id:
        tag = select.tag and printable(select.tag)
        where = Where(("url = ANY(?)", urls), ("kind = ?", kind), ("tag = ?", tag))
        found.days = [
            stream
            for stream, url, day in purge.days(session, where)
            if found.covers(day) and _is_at(select.host, url)
        ]


def _is_at(host: str | None, url: str) -> bool:
    return host is None or host_matches(host, host_of(url, with_default_port=True))
