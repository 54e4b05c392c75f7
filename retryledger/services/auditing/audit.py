"""What was sent: by workers, by guarded clients, and by the systems whose logs were imported."""

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from datetime import UTC, date, datetime, time, tzinfo
from functools import partial
from itertools import islice, repeat
from typing import TYPE_CHECKING, Any, TypedDict, Unpack

from retryledger.adapters.config.settings import Config
from retryledger.adapters.store.queries import audit as sql
from retryledger.adapters.store.queries.jobs import Where
from retryledger.adapters.store.unit_of_work import Transaction
from retryledger.domain.commands.enqueue import shown_key
from retryledger.domain.errors import InvalidInput
from retryledger.domain.text import printable
from retryledger.domain.time import to_micros, utc, zone_named
from retryledger.domain.urls import ID, normalise, route
from retryledger.projections.audit.answers import Audit as Audit
from retryledger.projections.audit.answers import Group as Group
from retryledger.projections.audit.questions import Question, Scope, groupings, quota_of
from retryledger.projections.submission import is_url
from retryledger.projections.tables import Row
from retryledger.projections.traffic import SUBMISSIONS
from retryledger.services import lookup
from retryledger.services.auditing import auditor
from retryledger.services.context import Context
from retryledger.services.lookup import Select

if TYPE_CHECKING:
    import polars as pl

Moment = datetime | date | None
"""A date is its first moment, in the audit's time zone."""
Texts = str | Iterable[str] | None

ROW_FIELDS = ("at", *sql.COLUMNS)
_PAGE = 5000
_PLACEHOLDER = re.compile(r"(?<=/)(:\w+|\{[^/]*\}|<[^/]*>|\*)(?=/|$)")


class Filters(TypedDict, total=False):
    """A submission has to match every filter. A list means any of its values."""

    url: Texts
    route: Texts
    prefix: Texts
    host: Texts
    kind: Texts
    tag: Texts
    client: Texts
    user: Texts
    site: Texts
    method: Texts
    outcome: Texts
    status: int | str | Iterable[int | str] | None
    timezone: str | tzinfo | None


def count(
    context: Context,
    *,
    since: Moment = None,
    until: Moment = None,
    by: str | Iterable[str] = "url",
    top: int = 20,
    quota: str | None = None,
    compare: Moment = None,
    **filters: Unpack[Filters],
) -> Audit:
    zone = zone_of(filters)
    scope = scope_for(context, since, until, filters)
    limit = None if quota is None else quota_of(quota)
    question = Question(scope, groupings(by), top, limit, _micros(compare, zone), zone)
    return context.store.read(lambda t: auditor.answer(t.session, question, to_micros(t.now)))


def pages(
    context: Context, since: Moment = None, until: Moment = None, **filters: Unpack[Filters]
) -> Iterator[list[dict[str, Any]]]:
    """Each submission, oldest first. No transaction is open while the caller has a page."""
    zone, scope = zone_of(filters), scope_for(context, since, until, filters)

    def named(row: Row) -> dict[str, Any]:
        fields = dict(zip(ROW_FIELDS, row, strict=True))
        fields["at"] = auditor.local(fields["at"], zone)
        for flag in sql.FLAGS:
            fields[flag] = bool(fields[flag])
        return fields

    return ([*map(named, page)] for page in _pages(context, scope))


def without_rows(context: Context, scope: Scope) -> list[str]:
    """Notes on what the scope may mean, and yet has no row."""
    return context.store.read(
        lambda t: [
            *auditor.unseen_by("this list", t.session, scope),
            *auditor.hidden_by_folding(t.session, scope),
        ]
    )


def frame(
    context: Context, since: Moment = None, until: Moment = None, **filters: Unpack[Filters]
) -> "pl.DataFrame":
    import polars as pl  # it is slow to load

    types = {"text": pl.String, "bigint": pl.Int64, "double precision": pl.Float64}
    schema = {name: types[SUBMISSIONS.types[name]] for name in ROW_FIELDS}
    parts = [
        pl.DataFrame(dict(zip(schema, zip(*page, strict=True), strict=True)), schema)
        for page in _pages(context, scope_for(context, since, until, filters))
    ]
    zone = getattr(zone_of(filters), "key", "UTC")
    return pl.concat([pl.DataFrame(schema=schema), *parts]).with_columns(
        pl.col("at").cast(pl.Datetime("us", "UTC")).dt.convert_time_zone(zone),
        pl.col(*sql.FLAGS).cast(pl.Boolean),
    )


def _pages(context: Context, scope: Scope) -> Iterator[list[Row]]:
    def rows() -> Iterator[Row]:
        # Busy workers must not keep a slow reader from ever reaching the end.
        latest = context.store.read(lambda t: sql.end(t.session, Where(), latest=True)) or 0
        bounded = replace(scope, until=max(latest + 1, scope.since or 0))
        within, after = bounded if scope.until is None else scope, None
        while True:
            page = context.store.read(partial(_page, scope=within, after=after))
            for at, _, _, calls, *columns in page:
                yield from repeat((at, *columns), calls)
            if len(page) < _PAGE:
                return
            after = page[-1][:3]

    remaining = rows()
    return iter(lambda: list(islice(remaining, _PAGE)), [])


def _page(transaction: Transaction, scope: Scope, after: Row | None) -> list[Row]:
    return sql.page(transaction.session, scope, after, _PAGE)


def zone_of(filters: Filters) -> tzinfo:
    given = filters.get("timezone")
    if given is None or given == "UTC":
        return UTC
    return given if isinstance(given, tzinfo) else zone_named(given)


def scope_for(context: Context, since: Moment, until: Moment, filters: Filters) -> Scope:
    """A user's filters, spelt as the store spells what they name."""
    if unknown := filters.keys() - Filters.__annotations__.keys():
        raise TypeError(f"an audit has no filter called {min(unknown)!r}")
    given: dict[str, Any] = {name: v for name, v in filters.items() if name != "timezone"}
    if (status := given.get("status")) is not None:
        several = isinstance(status, Iterable) and not isinstance(status, str)
        given["status"] = [str(each) for each in (status if several else [status])]
    values = {name: lookup.any_of(name, value) for name, value in given.items()}
    spelt: dict[str, Any] = {
        name: tuple(
            dict.fromkeys(found for text in texts for found in _SPELLINGS.get(name, _plain)(text))
        )
        for name, texts in values.items()
        if texts is not None
    }
    if urls := values.get("url"):
        select = Select(url=urls, kind=values.get("kind"))
        spelt |= context.store.read(lambda t: _named(t, context.config, select))
    zone = zone_of(filters)
    return Scope(since=_micros(since, zone), until=_micros(until, zone), **spelt)


def _named(transaction: Transaction, config: Config, select: Select) -> dict[str, Any]:
    ids, urls = lookup.ids_and_urls(transaction, config, select)
    # A queue's task has a name where a request has a URL, and a guard's route has its braces.
    typed = (name for name in select.values("url") or () if not lookup.is_id(name))
    names = {shown_key(name, transaction.secret) for name in typed}
    return {"url": tuple(sorted({*urls, *names})) or None, "job": tuple(ids) or None}


def _plain(text: str) -> list[str]:
    return [printable(text)]


def _prefix(text: str) -> list[str]:
    """A task's name is stored as it is, and a URL in its normal spelling."""
    normal = printable(normalise(text).replace(normalise(ID), ID))
    return [normal] if is_url(text) else [normal, printable(text)]


def _route(text: str) -> list[str]:
    return [route(each) for each in _prefix(_PLACEHOLDER.sub(ID, text))] + [printable(text)]


_SPELLINGS: dict[str, Callable[[str], list[str]]] = {
    "route": _route,
    "prefix": _prefix,
    "host": lambda text: [lookup.host_name(text)],
    "method": lambda text: [printable(text.strip().upper())],
    "status": lambda text: [text.strip().lower()],
}


def _micros(moment: Moment, zone: tzinfo) -> int | None:
    if not isinstance(moment, date | None):
        raise InvalidInput(f"{moment!r} is not a time; pass a date, or a datetime with a zone")
    if moment is None:
        return None
    exact = moment if isinstance(moment, datetime) else datetime.combine(moment, time(), zone)
    return to_micros(utc(exact))
