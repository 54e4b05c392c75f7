"""From the filters that a user writes to the scope that they mean."""

import re
from collections.abc import Callable, Iterable, Sequence
from datetime import UTC, date, datetime, time, tzinfo
from typing import Any, TypedDict

from retryledger.adapters.config.settings import Config
from retryledger.adapters.store.unit_of_work import Transaction
from retryledger.domain.errors import InvalidInput
from retryledger.domain.outcomes import Outcome
from retryledger.domain.text import printable, shown_key
from retryledger.domain.time import to_micros, utc, zone_named
from retryledger.domain.urls import ID, normalise, route
from retryledger.projections.audit.questions import Scope
from retryledger.projections.submission import is_url
from retryledger.services import lookup
from retryledger.services.context import Context
from retryledger.services.lookup import Select

Moment = datetime | date | None
"""A date is its first moment, in the audit's time zone."""
Texts = str | Iterable[str] | None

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


def scope_of(context: Context, since: Moment, until: Moment, filters: Filters) -> Scope:
    if unknown := filters.keys() - Filters.__annotations__.keys():
        raise TypeError(f"an audit has no filter called {min(unknown)!r}")
    given: dict[str, Any] = {name: value for name, value in filters.items() if value is not None}
    zone = given.pop("timezone", UTC)
    zone = zone if isinstance(zone, tzinfo) else zone_named(zone)
    start, end = micros(since, zone), micros(until, zone)
    if start is not None and end is not None and end < start:
        raise InvalidInput("`until` is earlier than `since`")
    texts = {name: _texts(name, value) for name, value in given.items()}
    spelt = {name: _spelt(name, each) for name, each in texts.items()}
    if texts.get("url"):
        select = Select(url=texts["url"], kind=texts.get("kind"))
        del spelt["url"]
        spelt |= context.store.read(lambda t: _urls_and_jobs(t, context.config, select))
    return Scope(start, end, spelt, zone)


def micros(moment: Moment, zone: tzinfo) -> int | None:
    if moment is None:
        return None
    if not isinstance(moment, date):
        raise InvalidInput(f"{moment!r} is not a time; pass a date, or a datetime with a zone")
    exact = moment if isinstance(moment, datetime) else datetime.combine(moment, time(), zone)
    return to_micros(utc(exact))


def _texts(name: str, value: Any) -> Sequence[str]:
    if name == "status":  # which may be a number
        is_list = isinstance(value, Iterable) and not isinstance(value, str)
        value = [str(each) for each in (value if is_list else [value])]
    texts = lookup.any_of(name, value) or ()
    if name in ("method", "outcome", "status"):  # none has a comma, so one can only part values
        return [part.strip() for text in texts for part in text.split(",")]
    return texts


def _urls_and_jobs(
    transaction: Transaction, config: Config, select: Select
) -> dict[str, list[str]]:
    ids, urls = lookup.ids_and_urls(transaction, config, select)
    # A queue's task has a name where a request has a URL, and a guard's route has its braces.
    typed = (name for name in select.values("url") or () if not lookup.is_id(name))
    names = {shown_key(name, transaction.secret) for name in typed}
    found = {"url": sorted({*urls, *names}), "job": ids}
    return {name: values for name, values in found.items() if values}


def _spelt(name: str, texts: Iterable[str]) -> list[str]:
    """Each way in which the store may have spelt these values of a filter."""
    spell = _SPELLINGS.get(name, lambda text: [text])
    return list(dict.fromkeys(printable(found) for text in texts for found in spell(text)))


def _prefix(text: str) -> list[str]:
    """A task's name is stored as it is, and a URL in its normal spelling."""
    normal = normalise(text).replace(normalise(ID), ID)
    return [normal] if is_url(text) else [normal, text]


def _route(text: str) -> list[str]:
    return [*map(route, _prefix(_PLACEHOLDER.sub(ID, text))), text]


def _outcome(text: str) -> list[str]:
    if text not in list(Outcome):
        raise InvalidInput(f"no outcome is called {text!r}; choose from {', '.join(Outcome)}")
    return [text]


def _status(text: str) -> list[str]:
    if not re.fullmatch("[0-9]{1,3}|[1-9]xx", status := text.lower()):
        raise InvalidInput(f"{status!r} is not an HTTP status; write 503, or 5xx")
    return [status]


_SPELLINGS: dict[str, Callable[[str], list[str]]] = {
    "route": _route,
    "prefix": lambda text: _prefix(text.removesuffix("*")),
    "host": lambda text: [lookup.host_name(text)],
    "method": lambda text: [text.upper()],
    "outcome": _outcome,
    "status": _status,
}
