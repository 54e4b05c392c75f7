"""What the store no longer knows of a scope, and the notes that say so.

A purge by age leaves only counts by UTC day. A guard counts calls to many URLs under their route.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

from retryledger.adapters.store.backends.base import Session
from retryledger.adapters.store.queries import audit as sql
from retryledger.domain.text import plural
from retryledger.domain.time import from_micros
from retryledger.domain.urls import host_of, route
from retryledger.projections.audit.questions import DAY, Scope

_KEPT_BY_PURGE = frozenset({"url", "route", "prefix", "host", "kind", "outcome", "tag", "day"})


class Days(NamedTuple):
    """The purged days that a count can take in."""

    scope: Scope | None = None
    grouped: bool = True
    """Otherwise they are only in the totals."""
    notes: Sequence[str] = ()


def purged_days(session: Session, scope: Scope, by: Sequence[str]) -> Days:
    if not (touched := sql.purged(session, _touched_days(scope))):
        return Days()
    if lost := _lost(scope.filters):
        return Days(notes=[f"{_said(touched)}, which have no {lost}, so they are left out."])
    whole, notes = _whole_days(scope), []
    kept = sql.purged(session, whole)
    if cut := touched.submissions - (kept.submissions if kept else 0):
        notes.append(
            "A purge left only counts by UTC day, and the period covers only part of such a day, "
            f"so {plural(cut, 'submission')} could not be placed and are left out. "
            "Use UTC midnights."
        )
    if not kept:
        return Days(notes=notes)
    lost = _lost(by)
    if "day" in by and any(offset for _, offset in scope.offsets(kept.first, kept.last + DAY - 1)):
        lost = lost or f"day in {scope.zone}"
    if lost:
        notes.append(
            f"{_said(kept)}, which have no {lost}, so they are in the totals but in no group."
        )
    return Days(whole, not lost, notes)


def unseen_by(what: str, session: Session, scope: Scope) -> list[str]:
    """A note for anything that needs single submissions, if a purge has taken some of them."""
    gone = sql.purged(session, _touched_days(scope))
    return [f"{_said(gone)}, so {what} does not cover them."] if gone else []


def hidden_by_folding(session: Session, scope: Scope) -> list[str]:
    """A note if a filter on URLs may mean calls of which a guard kept only the route or host."""
    others = {n: v for n, v in scope.filters.items() if n not in ("url", "prefix", "route")}
    if others == scope.filters or not sql.has_folded(session):
        return []
    if not (suspects := [url for url in sql.folded_urls(session) if _may_hide(url, scope)]):
        return []
    others.pop("job", None)
    rest = replace(scope, filters=others | {"url": suspects})
    days = purged_days(session, rest, ["url"]).scope
    if not (found := sql.count(session, rest, ["url"], 3, days=days).audit).top:
        return []
    names = ", ".join(str(group.url) for group in found.top) + " and others" * (found.urls > 3)
    return [
        f"A guard counted {plural(found.submissions, 'further call')} only under {names}. "
        "Some of those may match too, and are left out."
    ]


def hidden_by_host(session: Session, scope: Scope) -> list[str]:
    """A note if the filters ask for a host, which a server's own log seldom names."""
    urls = (url for name in ("url", "prefix", "route") for url in scope.filters.get(name, ()))
    if ("host" in scope.filters or any(map(host_of, urls))) and sql.has_bare_paths(session):
        return ["Some logs gave only paths, and no host. Find those by path, as --prefix /v1 does."]
    return []


def _may_hide(folded: str, scope: Scope) -> bool:
    origin = "/".join(folded.split("/")[:3])

    def on_its_host(name: str) -> list[str]:
        """The filter's values as whole URLs. Each may lack its scheme, or its host too."""
        starts = ("", origin, origin.partition("//")[0] + "//")
        whole = (start + value for value in scope.filters.get(name, ()) for start in starts)
        return [url for url in whole if url.startswith(f"{origin}/")]

    urls, prefixes, routes = map(on_its_host, ("url", "prefix", "route"))
    if folded in urls or route(folded) in routes or folded.startswith(tuple(prefixes)):
        return False  # it is counted
    if folded == f"{origin}/*":
        return bool(urls or prefixes or routes)
    shape = route(folded)
    return shape in map(route, urls) or shape.startswith(tuple(map(route, prefixes)))


def _touched_days(scope: Scope) -> Scope:
    """Every day that overlaps the scope, under those of its filters that daily counts allow."""
    filters = {name: values for name, values in scope.filters.items() if name in _KEPT_BY_PURGE}
    return Scope(_midnight_before(scope.since), _midnight_after(scope.until), filters)


def _whole_days(scope: Scope) -> Scope:
    return replace(scope, since=_midnight_after(scope.since), until=_midnight_before(scope.until))


def _midnight_before(at: int | None) -> int | None:
    return at and at - at % DAY


def _midnight_after(at: int | None) -> int | None:
    return at and at + -at % DAY


def _lost(names: Iterable[str]) -> str:
    return " or ".join(name.replace("_", " ") for name in names if name not in _KEPT_BY_PURGE)


def _said(days: sql.PurgedDays) -> str:
    first, last = (from_micros(at).date() for at in (days.first, days.last))
    when = f"on {first}" if first == last else f"from {first} to {last}"
    count = plural(days.submissions, "submission")
    return f"A purge left only counts by UTC day of {count} {when}"
