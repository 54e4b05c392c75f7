"""The one way to select jobs, for the library, the commands and the dashboard."""

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, fields, replace
from datetime import datetime
from enum import Enum
from typing import Any, Self

from retryledger.adapters.config.settings import Config
from retryledger.adapters.store.guard_state import jobs_at
from retryledger.adapters.store.queries import due, jobs
from retryledger.adapters.store.queries.jobs import Condition, Where
from retryledger.adapters.store.unit_of_work import Transaction
from retryledger.domain.errors import InvalidInput, NotFound
from retryledger.domain.guard import keyed_id
from retryledger.domain.identity import DEFAULT_KIND, job_id
from retryledger.domain.job import Job, State
from retryledger.domain.masking import UNKEYED
from retryledger.domain.text import guarded_url, printable, shown_key, shown_url
from retryledger.domain.time import to_micros, utc
from retryledger.domain.urls import host_matches, host_of, normalise


class Unset(Enum):
    """The default of a filter. It is not None, since None is what a failed look-up gives."""

    UNSET = "unset"

    def __repr__(self) -> str:
        return "..."


UNSET = Unset.UNSET
Texts = str | Iterable[str] | Unset | None
_SITE = re.compile(r"(?!\w+://).+:[0-9]+")
_TEXT_FILTERS = ("url", "key", "kind", "state", "host", "tag")


@dataclass(frozen=True, kw_only=True)
class Select:
    """Every job that matches all the filters given. `Select()` is every job.

    A list means any of its values. A filter given as None is left out when jobs are read, and
    refused by any call that changes them.
    """

    url: Texts = field(default=UNSET, repr=False)
    """A job's URL, its id or the first eight characters of that, or a guarded call's file:line."""
    key: Texts = UNSET
    kind: Texts = UNSET
    state: Texts = UNSET
    host: Texts = UNSET
    """The host of the job's URL or of its kind's endpoint. With no port it matches every port."""
    tag: Texts = UNSET
    since: datetime | Unset | None = UNSET
    """The job's latest event, such as its failure, was at this time or after it."""
    until: datetime | Unset | None = UNSET
    """The job's latest event was before this time."""

    def __post_init__(self) -> None:
        for name in _TEXT_FILTERS:
            if not isinstance(value := getattr(self, name), str | Unset | None):
                object.__setattr__(self, name, _texts(name, value))
        for state in self.values("state") or ():
            if state not in list(State):
                raise InvalidInput(f"no state is called {state!r}; choose from {', '.join(State)}")
        if not all(isinstance(at, datetime | Unset | None) for at in (self.since, self.until)):
            raise InvalidInput("`since` and `until` must be datetimes with a time zone")
        since, until = self.period
        if since and until and until < since:
            raise InvalidInput("`until` is earlier than `since`")

    @classmethod
    def of(cls, **filters: Any) -> Self:
        """From options or a form, where None or an empty list is a filter that was not given."""
        return cls(**{name: value for name, value in filters.items() if value not in (None, [])})

    def values(self, name: str) -> tuple[str, ...] | None:
        """What a text filter allows, or None if it allows anything."""
        value = getattr(self, name)
        return None if isinstance(value, Unset | None) else _texts(name, value)

    @property
    def period(self) -> tuple[datetime | None, datetime | None]:
        since, until = (
            utc(at) if isinstance(at, datetime) else None for at in (self.since, self.until)
        )
        return since, until

    @property
    def given(self) -> dict[str, Any]:
        pairs = ((each.name, getattr(self, each.name)) for each in fields(self))
        return {name: value for name, value in pairs if value is not UNSET}

    @property
    def is_bulk(self) -> bool:
        """A key or an id names its job. Any other selection may sweep up many."""
        urls = self.values("url")
        return self.values("key") is None and not (urls and all(map(is_id, urls)))


class One(Select):
    """A selection that names a job, and so is refused if it matches several."""

    @property
    def is_bulk(self) -> bool:
        return False


# A job, its id, its URL, or a selection.
Target = Job | str | Select
Targets = Target | Iterable[Target]


def any_of(name: str, value: Texts) -> tuple[str, ...] | None:
    """A filter's values, or None if it was not given. An unset variable in a script is refused."""
    found = None if isinstance(value, Unset | None) else _texts(name, value)
    if not all(text.strip() for text in found or ()):
        raise InvalidInput(f"the filter `{name}` must be text, and cannot be empty")
    return found


def _texts(name: str, value: object) -> tuple[str, ...]:
    values = _listed(value)
    for each in values:
        if not isinstance(each, str):
            raise InvalidInput(f"the filter `{name}` must be text, not {type(each).__name__}")
    return tuple(map(str, values))


def _listed(given: object) -> tuple[Any, ...]:
    if isinstance(given, Iterable) and not isinstance(given, str | bytes):
        return tuple(given)
    return (given,)


def refuse_none(**filters: object) -> None:
    for name, value in filters.items():
        if value is None:
            raise InvalidInput(
                f"`{name}` is None, which would select more than was meant; "
                "give it a value, or leave it out"
            )


def to_change(targets: Targets) -> list[Select]:
    """The targets of a call that changes jobs, each as a selection that says what it means."""
    selections = [as_select(each) for each in _listed(targets)]
    for select in selections:
        refuse_none(**select.given)
        for name in _TEXT_FILTERS:
            any_of(name, select.values(name))
        for host in select.values("host") or ():
            if not re.fullmatch(r"[^*/,\s]+", host_name(host)):
                raise InvalidInput("the filter `host` takes whole names, such as api.example")
    return selections


def as_select(target: Target) -> Select:
    if isinstance(target, Job | str):
        return One(url=target.id if isinstance(target, Job) else target)
    if not isinstance(target, Select):
        raise InvalidInput("name a job by its id or URL, or select jobs with Select")
    return target


def where(transaction: Transaction, config: Config, select: Select) -> Where:
    since, until = select.period
    indexed = Where(
        named(transaction, config, select),
        ("id = ANY(?)", _ids_of_keys(transaction, select)),
        jobs.among("tag", stored(select.values("tag"))),
        ("updated_at >= ?", since and to_micros(since)),
        ("updated_at < ?", until and to_micros(until)),
    )
    # `|| ''` keeps a planner without statistics from preferring these to a narrower index.
    weak = " || ''" if str(indexed) else ""
    return Where(
        jobs.among(f"state{weak}", select.values("state")),
        jobs.among(f"kind{weak}", stored(select.values("kind"))),
        _on_hosts(transaction, config, select),
        indexed.condition,
    )


def stored(texts: Iterable[str] | None) -> list[str] | None:
    """Tags or kinds, spelt as the store has them."""
    return None if texts is None else [printable(text) for text in texts]


def named(
    transaction: Transaction,
    config: Config,
    select: Select,
    match: Callable[[list[str], list[str]], Condition] = jobs.named,
) -> Condition:
    """The `url` filter. A kind's way of folding URLs, as by `drop_query`, finds only its own."""
    if select.values("url") is None:
        return "", None
    ids, as_typed = ids_and_urls(transaction, Config.defaults(), select)
    choices = [Where(match(ids, as_typed))]
    for name, kind in config.kinds.items():
        if kind.drop_query or kind.drop_params or kind.fold_slash:
            _, urls = ids_and_urls(transaction, config, replace(select, kind=name))
            choices.append(Where(("kind = ?", name), match([], urls)))
    sql = " OR ".join(choice.condition[0] for choice in choices)
    return f"({sql})", tuple(param for choice in choices for param in choice.params)


def ids_and_urls(
    transaction: Transaction, config: Config, select: Select
) -> tuple[list[str], list[str]]:
    """The `url` filter, as whole ids and as the URLs that the store would have."""
    names, kinds = select.values("url") or (), select.values("kind") or [None]
    urls = {
        url
        for name in names
        if not is_id(name)
        for kind in kinds
        for url in spellings(config, name, kind, transaction.secret)
    }
    ids = [whole_id(transaction, name) for name in names if is_id(name)]
    ids += [id for name in names if _SITE.fullmatch(name) for id in jobs_at(transaction, name)]
    return ids, sorted(urls)


def _ids_of_keys(transaction: Transaction, select: Select) -> list[str] | None:
    if (keys := select.values("key")) is None:
        return None
    kinds = select.values("kind") or jobs.kind_names(transaction.session)
    return [
        id
        for kind in kinds
        for key in keys
        for id in (job_id("", kind=kind, key=key), keyed_id(kind, key))
    ]


def _on_hosts(transaction: Transaction, config: Config, select: Select) -> Condition:
    if (names := select.values("host")) is None:
        return "", None
    kinds = [kind for kind, host in endpoints(transaction, config) if is_at(select, host)]
    sql, params = jobs.on_hosts(map(host_name, names))
    return (f"({sql} OR kind = ANY(?))", (*params, kinds)) if kinds else (sql, params)


def is_at(select: Select, host: str) -> bool:
    names = select.values("host")
    return names is None or any(host_matches(host_name(name), host) for name in names)


def host_name(text: str) -> str:
    """A host as it is stored, from its name or from a pasted URL."""
    return printable(host_of(text) if "://" in text else text.strip().lower())


def endpoints(transaction: Transaction, config: Config) -> Iterator[tuple[str, str]]:
    """The kinds that send to an endpoint, with its host. The store knows those that we do not."""
    for name, kind in config.kinds.items():
        if kind.endpoint:
            yield name, host_of(kind.endpoint, with_default_port=True)
    for name, host in due.endpoints(transaction.session):
        if name not in config.kinds:
            yield name, host


def spellings(config: Config, url: str, kind: str | None, secret: bytes) -> list[str]:
    """The URL as each kind that might own it would have stored it, now or in an older format."""
    names = [kind] if kind else [DEFAULT_KIND, *config.kinds]
    return sorted(
        {
            spelling
            for each in {url, *(config.kind(name).subject(url) for name in names)}
            for spelling in (
                shown_url(each, secret),
                guarded_url(each, secret),
                shown_url(each, UNKEYED),
                printable(normalise(each)),
            )
        }
    )


def is_id(text: str) -> bool:
    """Whether it is an id, or as much of one as a list shows."""
    return re.fullmatch(r"[0-9a-f]{8,32}", text) is not None


def whole_id(transaction: Transaction, start: str) -> str:
    """The id that begins so. If there is none, `start` is returned, and matches nothing."""
    found = jobs.ids_starting(transaction.session, start, 3) if len(start) < 32 else []
    if len(found) > 1:
        raise InvalidInput(f"several ids begin with {start}, such as {' and '.join(found[:2])}")
    return found[0] if found else start


def matches(transaction: Transaction, config: Config, target: Target, limit: int) -> list[Job]:
    """The jobs that a target could mean, the most recently active first."""
    select = as_select(target)
    if list(select.given) == ["url"] and isinstance(select.url, str) and is_id(select.url):
        ids = [whole_id(transaction, select.url)]
    else:
        chosen = where(transaction, config, select)
        ids = jobs.job_ids(transaction.session, chosen, jobs.LATEST_FIRST, limit)
    return list(transaction.jobs(ids).values())


def one(transaction: Transaction, config: Config, target: Target) -> Job:
    found = matches(transaction, config, target, 3)
    if not found:
        raise missing(target)
    if len(found) > 1:
        some = ", ".join(f"{job.id} ({job.kind})" for job in found)
        raise InvalidInput(
            f"several jobs match {_shown(target)}; name one by its id, such as {some}"
        )
    return found[0]


def many(
    transaction: Transaction, config: Config, selections: Iterable[Select]
) -> dict[str, Select]:
    """The ids of the jobs meant, each with the selection that found it."""
    found: dict[str, Select] = {}
    for select in selections:
        if isinstance(select, One):
            found[one(transaction, config, select).id] = select
        else:
            ids = jobs.job_ids(transaction.session, where(transaction, config, select))
            found.update((id, select) for id in ids if id not in found)
    return found


def missing(target: Target) -> NotFound:
    return NotFound(f"no job matches {_shown(target)}")


def _shown(target: Target) -> str:
    select = as_select(target)
    urls = [url if is_id(url) else shown_url(url, None) for url in select.values("url") or ()]
    others = [
        f"{name} {shown_key(' or '.join(value) if isinstance(value, tuple) else str(value), None)}"
        for name, value in select.given.items()
        if name != "url" and value is not None
    ]
    return ", ".join(urls + others) or "that"
