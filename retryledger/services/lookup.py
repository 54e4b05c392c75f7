"""From what a user typed to the jobs they meant."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from datetime import datetime

from retryledger.adapters.config.settings import Config
from retryledger.adapters.store.queries import jobs
from retryledger.adapters.store.unit_of_work import Transaction
from retryledger.domain.commands.enqueue import DEFAULT_KIND, job_id, shown_key, shown_url
from retryledger.domain.errors import InvalidInput, NotFound
from retryledger.domain.guard import keyed_id
from retryledger.domain.job import Job
from retryledger.domain.states import State
from retryledger.domain.text import printable
from retryledger.domain.time import to_micros, utc
from retryledger.projections.read_models import url_key


@dataclass(frozen=True, kw_only=True)
class Select:
    """Every job that matches all the fields given. `Select()` is every job."""

    url: str | None = field(default=None, repr=False)
    """A job's URL, or its id."""
    key: str | None = None
    kind: str | None = None
    state: State | str | None = None
    host: str | None = None
    """The host of the job's URL. With no port it matches every port."""
    tag: str | None = None
    since: datetime | None = None
    """The job's latest event, such as its failure, was at this time or after it."""
    until: datetime | None = None
    """The job's latest event was before this time."""

    def __post_init__(self) -> None:
        if self.state is not None and self.state not in list(State):
            raise InvalidInput(f"no state is called {self.state!r}; choose from {', '.join(State)}")
        for name in ("url", "key", "kind", "host", "tag"):
            if not isinstance(value := getattr(self, name), str | None):
                raise InvalidInput(f"`{name}` must be text, not {type(value).__name__}")
        for moment in (self.since, self.until):
            if not isinstance(moment, datetime | None):
                raise InvalidInput("`since` and `until` must be datetimes with a time zone")
            _micros(moment)
        if self.since and self.until and self.until < self.since:
            raise InvalidInput("`until` is earlier than `since`")

    @property
    def is_bulk(self) -> bool:
        """A key or an id names its job. Any other selection may sweep up many."""
        return self.key is None and not is_id(self.url or "")


# A job, its id, its URL, or a selection that matches just one.
Target = Job | str | Select
Targets = Target | Iterable[Target]


def where(transaction: Transaction, config: Config, select: Select) -> jobs.Where:
    urls = ids = None
    if select.key is not None:
        kinds = [select.kind] if select.kind else jobs.kind_names(transaction.session)
        ids = [job_id("", kind=kind, key=select.key) for kind in kinds or [DEFAULT_KIND]]
        ids += [keyed_id(kind, select.key) for kind in kinds]
    if select.url is not None and is_id(select.url):
        ids = [select.url] if ids is None or select.url in ids else []
    elif select.url is not None:
        urls = [url_key(url) for url in spellings(config, select.url, select.kind)]
    state, kind = select.state and str(select.state), select.kind and printable(select.kind)
    return jobs.job_filter(
        transaction.session,
        state,
        kind,
        select.host,
        ("url_key = ANY(?)", urls),
        ("id = ANY(?)", ids),
        ("tag = ?", select.tag and printable(select.tag)),
        ("updated_at >= ?", _micros(select.since)),
        ("updated_at < ?", _micros(select.until)),
    )


def _micros(moment: datetime | None) -> int | None:
    return None if moment is None else to_micros(utc(moment))


def spellings(config: Config, url: str, kind: str | None) -> list[str]:
    """The URL as each kind that might own it would have stored it."""
    names = [kind] if kind else [DEFAULT_KIND, *config.kinds]
    return list({shown_url(url), *(shown_url(config.kind(name).subject(url)) for name in names)})


def is_id(text: str) -> bool:
    return re.fullmatch(r"[0-9a-f]{32}", text) is not None


def matches(transaction: Transaction, config: Config, target: Target, limit: int) -> list[Job]:
    """The jobs that a target could mean, the most recently active first."""
    if isinstance(target, str) and not is_id(target):
        target = Select(url=target)
    if isinstance(target, Select):
        return jobs.latest_jobs(transaction.session, where(transaction, config, target), limit)
    job = transaction.job(target.id if isinstance(target, Job) else target)
    return [job] if job else []


def one(transaction: Transaction, config: Config, target: Target) -> Job:
    found = matches(transaction, config, target, 4)
    if not found:
        raise missing(target)
    if len(found) > 1:
        some = ", ".join(f"{job.id} ({job.kind})" for job in found[:3])
        raise InvalidInput(
            f"several jobs match {_shown(target)}; name one by its id, such as {some}"
        )
    return found[0]


def many(
    transaction: Transaction, config: Config, targets: Iterable[Target]
) -> dict[str, Select | None]:
    """The ids of the jobs meant, each with its selection, or None if it was named."""
    found: dict[str, Select | None] = {}
    for target in targets:
        if isinstance(target, Select):
            ids = jobs.job_ids(transaction.session, where(transaction, config, target))
            found.update((id, target) for id in ids if id not in found)
        else:
            found[one(transaction, config, target).id] = None
    return found


def missing(target: Target) -> NotFound:
    return NotFound(f"no job matches {_shown(target)}")


def _shown(target: Target) -> str:
    if isinstance(target, Job):
        return target.id
    if isinstance(target, str):
        return shown_url(target)
    given = {name: value for name, value in vars(target).items() if value is not None}
    return ", ".join(f"{name} {shown_key(str(value))}" for name, value in given.items()) or "that"
