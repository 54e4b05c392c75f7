"""Which rows an audit's scope means."""

import re
from collections.abc import Callable, Iterable

from retryledger.adapters.store.backends.base import Session
from retryledger.adapters.store.queries.jobs import NO_ROW, Condition, Where, among, either
from retryledger.domain.urls import host_of
from retryledger.projections.audit.questions import Scope

ROUTE = "coalesce(route, url)"

FEW = 60_000
"""Past this many submissions, reading the whole table is quicker than going through an index."""


def submissions_in(session: Session, scope: Scope, *more: Condition) -> Where:
    period = Where(*_period(scope, "at"))
    # SQLite keeps no statistics, so it would take the index by time for any period at all.
    is_long = bool(str(period)) and has_more_than(session, period, FEW)
    return Where(
        *_period(scope, "at + 0" if is_long else "at"),
        *_filters(session, scope, "host", "endpoint"),
        *more,
    )


def refusals_in(session: Session, scope: Scope, *more: Condition) -> Where:
    return Where(*_period(scope, "at"), *_filters(session, scope, "host"), *more)


def purged_days_in(session: Session, scope: Scope) -> Where:
    """The daily counts of the days that start within the scope."""
    return Where(*_period(scope, "day"), *_filters(session, scope, "host"))


def has_more_than(session: Session, where: Where, rows: int) -> bool:
    sql = f"SELECT 1 FROM rl_submissions {where} LIMIT 1 OFFSET ?"
    return bool(session.value(sql, *where.params, rows))


def under(session: Session, prefix: str) -> Condition:
    place = "strpos" if session.DIALECT == "postgres" else "instr"

    def has_path(path: str) -> Condition:
        """A URL may have a login before its host, so its path is looked for after the host."""
        after_host = f"{place}(url, host || ?) = {place}(url, host || '/')"
        return f"{place}(url, ?) > 0 AND {after_host}", (path, path)

    return _located(prefix, (f"{place}(url, ?) = 1", prefix), has_path)


def _period(scope: Scope, time: str) -> list[Condition]:
    return [(f"{time} >= ?", scope.since), (f"{time} < ?", scope.until)]


def _filters(session: Session, scope: Scope, *hosts: str) -> list[Condition]:
    """`hosts` are the table's columns that hold a host."""
    tests: dict[str, Callable[[str], Condition]] = {
        "route": _on_route,
        "prefix": lambda prefix: under(session, prefix),
        "host": lambda name: _any(_on_host(column, name) for column in hosts),
        "site": _at_site,
        "status": _has_status,
    }
    urls, ids = (list(scope.filters.get(name, ())) for name in ("url", "job"))
    conditions = []
    for name, values in scope.filters.items():
        if name in ("url", "job"):
            conditions.append(either(("url = ANY(?)", urls), ("job_id = ANY(?)", ids)))
        elif name in tests:
            conditions.append(_any(map(tests[name], values)))
        else:
            conditions.append(among(f'"{name}"', values))
    return conditions


def _any(conditions: Iterable[Condition]) -> Condition:
    each = list(conditions)
    sql = " OR ".join(sql for sql, _ in each)
    return (f"({sql})", tuple(Where(*each).params)) if each else NO_ROW


def _on_host(column: str, name: str) -> Condition:
    """No port in the name means any. A scheme's own port is not stored."""
    if re.search(r":[0-9]+$", name):
        return f"{column} IN (?, ?)", (name, re.sub(r":(80|443)$", "", name))
    return f"({column} = ? OR ({column} > ? AND {column} < ?))", (name, f"{name}:", f"{name};")


def _at_site(site: str) -> Condition:
    """The file's folders may be left out."""
    return f"substr('/' || site, length(site) - {len(site)} + 1) = ?", f"/{site}"


def _has_status(status: str) -> Condition:
    """Such as "503" or "5xx"."""
    return "status BETWEEN ? AND ?", tuple(int(status.replace("x", digit)) for digit in "09")


def _on_route(route: str) -> Condition:
    def has_path(path: str) -> Condition:
        return f"{ROUTE} IN (?, 'https://' || host || ?, 'http://' || host || ?)", (path,) * 3

    return _located(route, (f"{ROUTE} = ?", route), has_path)


def _located(text: str, as_name: Condition, has_path: Callable[[str], Condition]) -> Condition:
    """A path matches on every host, and a URL on its own.

    Any other text may be a task's name, a URL without its scheme, or a path without its slash.
    """
    if text.startswith("/"):
        return has_path(text)
    scheme, is_url, rest = text.partition("://")
    host, _, path = (rest if is_url else text).partition("/")
    if is_url:
        origin = ("host = ? AND url LIKE ?", (host_of(text), f"{scheme}:%"))
        return Where(origin, has_path(f"/{path}")).condition
    on_host = Where(_on_host("host", host.lower()), has_path(f"/{path}"))
    return _any([as_name, on_host.condition, has_path(f"/{text}")])
