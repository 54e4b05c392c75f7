"""The audit's SQL. Times are microseconds since 1970.

A row of `rl_submissions` stands for `calls` submissions: many if a guard counted them together,
and none if it is only a log's message.
"""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from datetime import UTC
from typing import Any, NamedTuple

from retryledger.adapters.store.backends.base import Session
from retryledger.adapters.store.queries.jobs import ALL, NO_ROW, Condition, Where, among
from retryledger.domain.outcomes import FAILURES, Outcome
from retryledger.domain.urls import ID, host_of
from retryledger.projections.audit.questions import DAY, HOUR, Grouping, Question, Scope, offsets
from retryledger.projections.submission import Submission
from retryledger.projections.tables import Row, url_key
from retryledger.projections.traffic import AUDIT, DETAILS, SUMS, UNANSWERED

DESTINATION = "coalesce(endpoint, host)"
"""The host that a submission went to."""
ROUTE = "coalesce(route, url)"
FOLDED = "(url LIKE ? OR url LIKE ? OR url LIKE ?)", (f"%{ID}%", "%/*", "%?*")
"""As `traffic.is_folded`."""

FLAGS = ("failed", "imported", "forced")
COLUMNS = {
    name: {"endpoint": DESTINATION, "route": ROUTE}.get(name, f'"{name}"')
    for name in (
        *("job_id", "url", "host", "endpoint", "kind", "tag", "method", "outcome", "status"),
        *(*FLAGS, "client", "agent", "cause", "attempt", "duration", "retry_after", "polls"),
        *("redirects", "source", "line", "route", "user", "site", "resends", "unreached", "span"),
    )
}
"""What users get of a submission after its time: in rows, in a data frame and in the SQL view."""

# Past this many rows, reading the whole table is quicker than going through its index by time.
_WORTH_AN_INDEX = 60_000


class Totals(NamedTuple):
    submissions: int
    imported: int
    forced: int
    polls: int
    redirects: int
    resends: int
    unreached: int
    unanswered: int
    folded: int
    failures: int
    first: int
    """The time of the earliest. The running totals have neither this nor `failures`."""
    urls: int
    firsts: int
    """The submissions that are no repeats: the first of each URL, and all that were folded."""
    groups: int


class Tally(NamedTuple):
    """The counts of one group."""

    fields: dict[str, Any]
    """What names the group. An hour is its start, and a day is its start on the zone's clocks."""
    submissions: int
    failures: int
    requests: int
    urls: int
    firsts: int
    before: int | None = None
    after: int | None = None


class PurgedDays(NamedTuple):
    submissions: int
    first: int
    last: int


class Refusals(NamedTuple):
    key: Row
    slowed: bool
    enforced: bool
    calls: int
    succeeded: int


def one_of(outcomes: Iterable[Outcome]) -> str:
    return "outcome IN ({})".format(", ".join(f"'{outcome}'" for outcome in sorted(outcomes)))


def past(time: str, step: int) -> str:
    """How far a time is into its step. `%` alone would be negative before 1970."""
    return f"(({time}) % {step} + {step}) % {step}"


# Which rows a scope means


def within(session: Session, scope: Scope, *more: Condition) -> Where:
    """The conditions on `rl_submissions`."""
    senders = _jobs_that_sent(session, scope.url) if scope.url else []
    jobs = (
        None if senders is None or not (scope.url or scope.job) else [*senders, *(scope.job or ())]
    )
    at = "at + 0" if senders else "at"
    if jobs is None and (scope.since, scope.until) != (None, None):
        period = Where(("at >= ?", scope.since), ("at < ?", scope.until))
        at = "at + 0" if has_more_than(session, period, _WORTH_AN_INDEX) else "at"
    statuses = (
        ("status BETWEEN ? AND ?", (int(each.replace("x", "0")), int(each.replace("x", "9"))))
        for each in scope.status or ()
    )
    return Where(
        _any(statuses, scope.status),
        among("job_id", jobs),
        *(among(f'"{name}"', getattr(scope, name)) for name in ("method", "client", "user")),
        _on_hosts(scope.host, "host", "endpoint"),
        *_shared(session, scope, at),
        *more,
    )


def refused_within(session: Session, scope: Scope) -> Where:
    """The conditions on `rl_refusals`."""
    return Where(_on_hosts(scope.host, "host"), *_shared(session, scope, "at"))


def _days(session: Session, scope: Scope) -> Where:
    return Where(_on_hosts(scope.host, "host"), *_shared(session, scope, "day"))


def has_more_than(session: Session, where: Where, rows: int) -> bool:
    sql = f"SELECT 1 FROM rl_submissions {where} LIMIT 1 OFFSET ?"
    return bool(session.value(sql, *where.params, rows))


def _shared(session: Session, scope: Scope, at: str) -> list[Condition]:
    named = [among("url", scope.url), among("job_id", scope.job)]
    return [
        (f"{at} >= ?", scope.since),
        (f"{at} < ?", scope.until),
        _any(named, scope.job if scope.url is None else scope.url),
        _any(map(_on_route, scope.route or ()), scope.route),
        _any((_under(session, prefix) for prefix in scope.prefix or ()), scope.prefix),
        *(among(name, getattr(scope, name)) for name in ("kind", "tag", "outcome")),
        _any(map(_at_site, scope.site or ()), scope.site),
    ]


def _any(conditions: Iterable[Condition], values: Sequence[str] | None) -> Condition:
    """One of the conditions that a filter's values make, if the filter is given."""
    each = [where.condition for where in map(Where, conditions) if str(where)]
    if values is None or not each:
        return ("", None) if values is None else NO_ROW
    return f"({' OR '.join(sql for sql, _ in each)})", tuple(p for _, ps in each for p in ps)


def _on_hosts(names: Sequence[str] | None, *columns: str) -> Condition:
    """Any of the columns is one of those hosts. No port in a name means any."""

    def is_at(column: str, name: str) -> Condition:
        if re.search(r":[0-9]+$", name):  # a scheme's own port is not stored
            return f"{column} IN (?, ?)", (name, re.sub(r":(80|443)$", "", name))
        return f"{column} = ? OR ({column} > ? AND {column} < ?)", (name, f"{name}:", f"{name};")

    return _any((is_at(column, name) for name in names or () for column in columns), names)


def _at_site(site: str) -> Condition:
    """The file's folders may be left out."""
    return f"substr('/' || site, length(site) - {len(site)} + 1) = ?", f"/{site}"


def _on_route(route: str) -> Condition:
    def has_path(path: str) -> Condition:
        return f"{ROUTE} IN (?, 'https://' || host || ?, 'http://' || host || ?)", (path,) * 3

    return _located(route, (f"{ROUTE} = ?", route), has_path)


def _under(session: Session, prefix: str) -> Condition:
    place = "strpos" if session.DIALECT == "postgres" else "instr"

    def has_path(path: str) -> Condition:
        """A URL may have a login before its host, so its path is looked for after the host."""
        after_host = f"{place}(url, host || ?) = {place}(url, host || '/')"
        return f"{place}(url, ?) > 0 AND {after_host}", (path, path)

    return _located(prefix, (f"{place}(url, ?) = 1", prefix), has_path)


def _located(text: str, as_name: Condition, has_path: Callable[[str], Condition]) -> Condition:
    """Text that is no path or URL may be a task's name, or either of those without its start."""
    if text.startswith("/"):
        return has_path(text)
    scheme, is_url, rest = text.partition("://")
    host, _, path = (rest if is_url else text).partition("/")
    if is_url:
        origin = ("host = ? AND url LIKE ?", (host_of(text), f"{scheme}:%"))
        return Where(origin, has_path(f"/{path}")).condition
    on_host = Where(_on_hosts([host.lower()], "host"), has_path(f"/{path}")).condition
    return _any([as_name, on_host, has_path(f"/{text}")], [text])


def _jobs_that_sent(session: Session, urls: Sequence[str]) -> list[str] | None:
    """The jobs behind all of these URLs' submissions, or None if only a search can find them.

    Submissions have no index by URL, which would slow every write, but jobs do. A job may have
    moved on to another URL, so the URL's running total tells whether these are all of them.
    """
    keys = list(map(url_key, urls))
    sql = "SELECT sum(submissions) FROM rl_url_counts WHERE url_key = ANY(?)"
    if (total := session.value(sql, keys) or 0) > _WORTH_AN_INDEX:
        return None
    sql = "SELECT id FROM {} WHERE url_key = ANY(?)"
    rows = session.execute(f"{sql.format('rl_jobs')} UNION {sql.format('rl_observed')}", keys, keys)
    ids = [id for (id,) in rows]
    sql = "SELECT sum(calls) FROM rl_submissions WHERE job_id = ANY(?) AND url = ANY(?)"
    return ids if (session.value(sql, ids, list(urls)) or 0) == total else None


# Counting

_OF_A_CELL = f"""
    CASE WHEN {FOLDED[0]} THEN 1 ELSE 0 END AS folded, min(at) AS first, sum(calls) AS n,
    sum(failed * calls) AS failures, sum(imported * calls) AS imported, sum(forced) AS forced,
    sum(polls) AS polls, sum(redirects) AS redirects, sum(resends) AS resends,
    sum(unreached) AS unreached,
    sum(CASE WHEN failed = 1 AND {one_of(UNANSWERED)} THEN calls - unreached ELSE 0 END)
        AS unanswered
"""
_FIRSTS = "sum(CASE WHEN folded = 1 THEN n ELSE 1 END)"
_OF_A_GROUP = f"""
    sum(n) AS sent, sum(failures), sum(n + polls + redirects + resends - unreached),
    count(*), {_FIRSTS}
"""


def count(
    session: Session, question: Question, daily: Scope | None, *, group_daily: bool
) -> tuple[Totals, list[Tally]]:
    """The totals, and the largest groups.

    The daily counts in the scope `daily` are added to the totals and, with `group_daily`, to the
    groups. The table is read once, into a cell for each group and URL. All else comes from those.
    """
    by, top, split = question.by, min(question.top, ALL), question.compare
    if question.scope == Scope() and by == ("url",) and split is None:
        return running_totals(session), _busiest(session, top)

    keys = [f"k{number}" for number in range(len(by))]
    named = _keys(session, question, by)
    source, params = _source(session, question.scope, daily, group_daily)
    extras = _extras(by)
    cell = [f"{sql} AS {key}" for (sql, _), key in zip(named, keys, strict=True)]
    cell += ["url AS address", "placed"]
    measures = [*(f"{sql} AS x_{name}" for name, (sql, _) in extras.items()), _OF_A_GROUP]
    parts = [_OF_A_CELL, *(part for _, part in extras.values() if part)]
    if split is not None:
        measures.append("sum(earlier), sum(later)")
        parts.append(f"sum(CASE WHEN last_at < {split:d} THEN calls ELSE 0 END) AS earlier")
        parts.append(f"sum(CASE WHEN at >= {split:d} THEN calls ELSE 0 END) AS later")
    order = ", ".join(["sent DESC", *(f"{key} NULLS FIRST" for key in keys)])
    rows = session.execute(
        f"""
        WITH cells AS (
            SELECT {", ".join([*cell, *parts])} FROM {source}
            GROUP BY {", ".join([*keys, "url", "placed"])}
        ), tallies AS (
            SELECT {", ".join([*keys, *measures])} FROM cells WHERE placed = 1
            GROUP BY {", ".join(keys)}
        ), urls AS (SELECT folded, sum(n) AS n FROM cells GROUP BY address, folded)
        SELECT * FROM (
            SELECT sum(n), sum(imported), sum(forced), sum(polls), sum(redirects), sum(resends),
                sum(unreached), sum(unanswered), sum(n * folded), sum(failures), min(first)
            FROM cells
        ) totals
        CROSS JOIN (SELECT count(*), {_FIRSTS} FROM urls) u
        CROSS JOIN (SELECT count(*) FROM tallies) n
        LEFT JOIN (SELECT * FROM tallies ORDER BY {order} LIMIT ?) g ON 1 = 1 ORDER BY {order}
        """,
        *(*Where(*named).params, *FOLDED[1], *params, top),
    )
    size, names = len(Totals._fields), [*by, *extras]
    tallies = [
        Tally(dict(zip(names, row[size:], strict=False)), *map(int, row[size + len(names) :]))
        for row in rows
        if row[-1] is not None
    ]
    return Totals._make(int(value or 0) for value in rows[0][:size]), tallies


def _source(
    session: Session, scope: Scope, daily: Scope | None, group_daily: bool
) -> tuple[str, list[Any]]:
    """The submissions, and after them any daily counts in the same shape."""
    where = within(session, scope, ("calls > ?", 0))
    both = f"url, host, route, kind, tag, outcome, {', '.join(SUMS)}"
    lost = ("job_id", "endpoint", "client", '"user"', "site", "method", "status")
    sql = (
        f"SELECT {both}, {', '.join(lost)}, at, at AS last_at, calls, {', '.join(FLAGS)}, "
        f"1 AS placed FROM rl_submissions {where}"
    )
    if daily is None:
        return f"({sql}) s", where.params
    days = _days(session, daily)
    return (
        f"({sql} UNION ALL SELECT {both}, {'NULL, ' * len(lost)} day, day + {DAY - 1}, "
        f"submissions, CASE WHEN {one_of(FAILURES)} THEN 1 ELSE 0 END, 0, 0, {int(group_daily)} "
        f"FROM rl_daily {days}) s"
    ), [*where.params, *days.params]


def _keys(session: Session, question: Question, by: Sequence[Grouping]) -> list[Condition]:
    """The SQL for each field that is grouped by, with its parameters."""
    offset = _offset(session, question) if {"day", "hour"} & set(by) else "0"
    plain = COLUMNS | {
        "job": "job_id",
        "status_class": "CAST(status / 100 AS text) || 'xx'",
        "day": f"at + {offset} - {past(f'at + {offset}', DAY)}",
        "hour": f"at - {past(f'at + {offset}', HOUR)}",
    }
    longest_first = sorted(question.scope.prefix or (), key=len, reverse=True)
    tests = [(Where(_under(session, prefix)).condition, prefix) for prefix in longest_first]
    prefix = (
        f"CASE {' '.join(f'WHEN {sql} THEN CAST(? AS text)' for (sql, _), _ in tests)} END",
        tuple(each for (_, params), name in tests for each in (*params, name)),
    )
    return [prefix if name == "prefix" else (plain[name], ()) for name in by]


def _offset(session: Session, question: Question) -> str:
    """The zone's offset at a row's time. Both databases thus follow the same rules as Python."""
    if question.zone is UTC:
        return "0"
    times = (("rl_submissions", "at"), ("rl_refusals", "at"), ("rl_daily", "day"))
    found = (
        session.value(f"SELECT {end}({column}) FROM {table}")
        for table, column in times
        for end in ("min", "max")
    )
    ends = [at for at in found if at is not None]
    if not ends:
        return "0"
    (_, earliest), *changes = offsets(question.zone, min(ends), max(ends))
    cases = "".join(f"WHEN at >= {at:d} THEN {offset:d} " for at, offset in reversed(changes))
    return f"CASE {cases}ELSE {earliest:d} END" if changes else f"({earliest:d})"


def _extras(by: Sequence[Grouping]) -> dict[str, tuple[str, str]]:
    """What helps a reader to recognise a group: its SQL, and what that needs of each cell."""
    extras = {}
    if "job" in by:
        extras = {"url": ("min(address)", ""), "kind": ("min(of_kind)", "min(kind) AS of_kind")}
    if "host" in by:
        only_one = "CASE WHEN min(low) = max(high) THEN min(low) END"
        extras["endpoint"] = only_one, "min(endpoint) AS low, max(endpoint) AS high"
    return {name: sql for name, sql in extras.items() if name not in by}


def running_totals(session: Session) -> Totals:
    """These cost the same however long the history is."""
    totals: Counter[tuple[str, str | None]] = Counter()
    for metric, label, value in session.execute("SELECT metric, label, value FROM rl_counters"):
        totals[metric, label] += value
        totals[metric, None] += value
    urls, folded = totals["urls", None], totals[AUDIT, "folded"]
    sql = f"SELECT count(*) FROM rl_url_counts WHERE {FOLDED[0]}"
    unsent = totals[AUDIT, "unsent"] + totals[AUDIT, "unsent forced"]
    return Totals(
        submissions=totals["submissions", None] - unsent,
        imported=totals["submissions", "imported"],
        forced=totals["submissions", "forced"] - totals[AUDIT, "unsent forced"],
        polls=totals[AUDIT, "polls"],
        redirects=totals[AUDIT, "redirects"],
        resends=totals[AUDIT, "resends"],
        unreached=totals[AUDIT, "unreached"],
        unanswered=totals[AUDIT, "unanswered"] - totals[AUDIT, "unreached"],
        folded=folded,
        failures=0,
        first=0,
        urls=urls,
        firsts=urls + (folded and folded - session.value(sql, *FOLDED[1])),
        groups=urls,
    )


def _busiest(session: Session, top: int) -> list[Tally]:
    rows = session.execute(
        f"SELECT url, submissions, failures, submissions + further, 1, "
        f"CASE WHEN {FOLDED[0]} THEN submissions ELSE 1 END "
        "FROM rl_url_counts ORDER BY submissions DESC, url_key LIMIT ?",
        *(*FOLDED[1], top),
    )
    return [Tally({"url": url}, *counts) for url, *counts in rows]


def purged(session: Session, scope: Scope) -> PurgedDays | None:
    """The daily counts of the days that start within the scope."""
    days = _days(session, scope)
    sql = f"SELECT sum(submissions), min(day), max(day) FROM rl_daily {days}"
    total, first, last = session.execute(sql, *days.params)[0]
    return PurgedDays(int(total), first, last) if total else None


def refusals(session: Session, question: Question, by: Sequence[Grouping]) -> Iterator[Refusals]:
    """The calls that guards refused or slowed, in every group."""
    keys = _keys(session, question, ["host" if name == "endpoint" else name for name in by])
    columns = ["reason = 'slowed'", "enforced = 1", *(sql for sql, _ in keys)]
    where = refused_within(session, question.scope)
    rows = session.execute(
        f"SELECT {', '.join(columns)}, sum(calls), sum(succeeded) FROM rl_refusals {where} "
        f"GROUP BY {', '.join(str(n + 1) for n in range(len(columns)))}",
        *(*Where(*keys).params, *where.params),
    )
    for slowed, enforced, *key, calls, succeeded in rows:
        yield Refusals(tuple(key), bool(slowed), bool(enforced), int(calls), int(succeeded))


def refused(session: Session, url: str, kind: str | None, until: int | None) -> int:
    """How many calls to a URL the guards did not let go."""
    scope = Scope(url=(url,), kind=(kind,) if kind else None, until=until)
    found = refusals(session, Question(scope), ())
    return sum(each.calls for each in found if each.enforced and not each.slowed)


def folded_urls(session: Session, hosts: Sequence[str] | None) -> list[str]:
    """What guards have counted many URLs under, on those hosts or on any."""
    starts = [f"{scheme}://{host}" for host in hosts or () for scheme in ("http", "https")]
    on_host = (("url_key > ? AND url_key < ?", (f"{each}/", f"{each}0")) for each in starts)
    where = Where(_any(on_host, hosts), FOLDED)
    return [
        url for (url,) in session.execute(f"SELECT url FROM rl_url_counts {where}", *where.params)
    ]


# Single submissions


def times(session: Session, scope: Scope, more_than: int) -> Iterator[tuple[str, int]]:
    """The URL and time of each submission whose URL is known, in any order.

    URLs that were never submitted more often than `more_than` are left out.
    """
    often = f"url IN (SELECT url FROM rl_url_counts WHERE submissions > ? AND NOT {FOLDED[0]})"
    where = within(session, scope, (often, (more_than, *FOLDED[1])))
    sql = f"SELECT url, at, calls FROM rl_submissions {where}"
    return (
        (url, at) for url, at, calls in session.stream(sql, *where.params) for _ in range(calls)
    )


def page(session: Session, scope: Scope, after: Row | None, size: int) -> list[Row]:
    """The next rows in time order. Each is its key, its `calls` and then its `COLUMNS`."""
    select = f"SELECT at, job_id, seq, calls, {', '.join(COLUMNS.values())} FROM rl_submissions"
    if after is None:
        # A few matches are found quickest without the index by time, and sorted afterwards.
        where = within(session, scope)
        rows = session.execute(f"{select} {where} LIMIT ?", *where.params, size)
        if len(rows) < size:
            return sorted(rows, key=lambda row: row[:3])
    where = within(session, replace(scope, since=None, until=None))
    where = Where(
        ("at >= ?", after[0] if after else scope.since),
        ("at < ?", scope.until),
        ("(at, job_id, seq) > (?, ?, ?)", after),
        where.condition,
    )
    return session.execute(f"{select} {where} ORDER BY 1, 2, 3 LIMIT ?", *where.params, size)


def submissions(session: Session, where: Where, latest: int | None = None) -> Iterator[Submission]:
    """In the shape that a log's have, so that both get the same verdicts."""
    select = f"SELECT at, job_id, {', '.join(DETAILS)} FROM rl_submissions {where} ORDER BY"
    if latest is None:
        return map(Submission._make, session.stream(f"{select} job_id, at, seq", *where.params))
    rows = session.execute(f"{select} at DESC, seq DESC LIMIT ?", *where.params, latest)
    return map(Submission._make, reversed(rows))


def end(session: Session, where: Where, *, latest: bool) -> int | None:
    """The time of the first submission that matches, or of the latest."""
    sql = f"SELECT at FROM rl_submissions {where} ORDER BY at {'DESC' * latest} LIMIT 1"
    found: int | None = session.value(sql, *where.params)
    return found


def map_into_memory(session: Session) -> None:
    """Let SQLite scan its file without copying each page, which takes about half the time.

    A failing disk then ends the process rather than raising, so this is for a command that only
    reads, and not for a program that embeds a ledger.
    """
    if session.DIALECT == "sqlite":
        session.execute(f"PRAGMA mmap_size = {2**31}")
