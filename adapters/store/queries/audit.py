"""The audit's reader, in SQL. Times are microseconds since 1970."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from retryledger.adapters.store.backends.base import Session
from retryledger.adapters.store.queries.jobs import ALL, Condition, Where
from retryledger.domain.outcomes import FAILURES, Outcome
from retryledger.projections.audit.questions import DAY, HOUR, Grouping, Scope
from retryledger.projections.audit.reader import PurgedDays, Refusals, Tally, Totals
from retryledger.projections.read_models import url_key

DESTINATION = "coalesce(endpoint, host)"
"""The host that a submission went to."""

# Past this many rows, reading the whole table is quicker than going through its index by time.
_WORTH_AN_INDEX = 60_000


def among(outcomes: Iterable[Outcome]) -> str:
    return "outcome IN ({})".format(", ".join(f"'{outcome}'" for outcome in sorted(outcomes)))


def start_of(step: int) -> str:
    """A submission's time, rounded down. `%` alone would round up before 1970."""
    return f"at - (at % {step} + {step}) % {step}"


_OF_SUBMISSIONS = {
    "job": "job_id",
    "endpoint": DESTINATION,
    "day": start_of(DAY),
    "hour": start_of(HOUR),
}


def on_host(name: str | None, *columns: str) -> Condition:
    """The condition that any of the columns is that host. No port in the name means any."""
    if name is None:
        return "", None
    bare = re.sub(r":(80|443)$", "", name)  # a scheme's own port is not stored
    if re.search(r":[0-9]+$", name):
        test, params = "{0} IN (?, ?)", [name, bare]
    else:
        test, params = "{0} = ? OR ({0} > ? AND {0} < ?)", [name, f"{name}:", f"{name};"]
    return f"({' OR '.join(map(test.format, columns))})", tuple(params * len(columns))


def within(session: Session, scope: Scope, *more: Condition) -> Where:
    """The conditions on `rl_submissions`."""
    at, jobs = "at", _jobs_that_sent(session, scope.url) if scope.url else None
    if jobs is not None:
        at = "at + 0"
    elif scope.job is None and (scope.since, scope.until) != (None, None):
        period = Where(("at >= ?", scope.since), ("at < ?", scope.until))
        sql = f"SELECT 1 FROM rl_submissions {period} LIMIT 1 OFFSET {_WORTH_AN_INDEX}"
        at = "at + 0" if session.value(sql, *period.params) else "at"
    return Where(
        *_shared(scope, at),
        on_host(scope.host, "host", "endpoint"),
        ("job_id = ?", scope.job),
        ("job_id = ANY(?)", jobs),
        ("client = ?", scope.client),
        ("status = ?", scope.status),
        *more,
    )


def _jobs_that_sent(session: Session, urls: Sequence[str]) -> list[str] | None:
    """The jobs behind all of a URL's submissions, or None if only a search can find them.

    Submissions have no index by URL, which would slow every write, but jobs do. A job may have
    moved on to another URL, so the URL's running total tells whether these are all of them.
    """
    keys = list(map(url_key, urls))
    sql = "SELECT sum(submissions) FROM rl_url_counts WHERE url_key = ANY(?)"
    total = session.value(sql, keys) or 0
    if total > _WORTH_AN_INDEX:
        return None
    sql = "SELECT id FROM {} WHERE url_key = ANY(?)"
    rows = session.execute(f"{sql.format('rl_jobs')} UNION {sql.format('rl_observed')}", keys, keys)
    ids = [id for (id,) in rows]
    found = session.value(
        "SELECT count(*) FROM rl_submissions WHERE job_id = ANY(?) AND url = ANY(?)",
        ids,
        list(urls),
    )
    return ids if found == total else None


def refused_within(scope: Scope) -> Where:
    """The conditions on `rl_refusals`."""
    return Where(*_shared(scope, "at"), on_host(scope.host, "host"))


def _shared(scope: Scope, at: str) -> list[Condition]:
    urls = f"url IN ({', '.join('?' * len(scope.url or ()))})"
    return [
        (f"{at} >= ?", scope.since),
        (f"{at} < ?", scope.until),
        (urls, scope.url),
        ("kind = ?", scope.kind),
        ("tag = ?", scope.tag),
        ("outcome = ?", scope.outcome),
    ]


def _days(scope: Scope) -> Where:
    return Where(*_shared(scope, "day"), on_host(scope.host, "host"))


@dataclass(frozen=True)
class SqlReader:
    session: Session

    def count(
        self,
        scope: Scope,
        by: Sequence[Grouping],
        top: int,
        *,
        split: int | None,
        daily: Scope | None,
        group_daily: bool,
    ) -> tuple[Totals, list[Tally]]:
        top = min(top, ALL)
        if scope == Scope() and list(by) == ["url"] and split is None:
            return self._from_running_totals(top)

        # The table is read once, into a cell for each group and URL. All else comes from those.
        keys = [f"k{number}" for number in range(len(by))]
        extras = _extras(by)
        sides = {} if split is None else _sides(split)
        where = within(self.session, scope)
        columns = [
            *(
                f"{_OF_SUBMISSIONS.get(name, name)} AS {key}"
                for name, key in zip(by, keys, strict=True)
            ),
            "url AS address, 1 AS grouped, count(*) AS n, sum(failed) AS failures, "
            "sum(imported) AS imported, sum(forced) AS forced, sum(polls) AS polls, "
            "sum(redirects) AS redirects, min(at) AS first",
            *(f"{cell} AS {name}" for name, (cell, _) in sides.items()),
            *(["min(kind) AS of_kind"] if "kind" in extras else []),
            *(["min(endpoint) AS low, max(endpoint) AS high"] if "endpoint" in extras else []),
        ]
        grouping = ", ".join(map(str, range(1, len(by) + 2)))
        cells = f"SELECT {', '.join(columns)} FROM rl_submissions {where} GROUP BY {grouping}"
        params = where.params
        if daily:
            columns = [
                *(name if group_daily else "NULL" for name in by),
                f"url, {int(group_daily)}, submissions, "
                f"CASE WHEN {among(FAILURES)} THEN submissions ELSE 0 END, 0, 0, 0, 0, day",
                *(cell for _, cell in sides.values()),
                *(["kind"] if "kind" in extras else []),
                *(["NULL, NULL"] if "endpoint" in extras else []),
            ]
            cells += f" UNION ALL SELECT {', '.join(columns)} FROM rl_daily {_days(daily)}"
            params = [*params, *_days(daily).params]

        # Without daily counts, a group's cells all have different URLs.
        urls = "count(DISTINCT address)" if daily else "count(*)"
        measures = [
            *keys,
            *(f"{sql} AS x_{name}" for name, sql in extras.items()),
            f"sum(n) AS sent, sum(failures) AS failed, {urls} AS urls",
            *(f"sum({name}) AS {name}" for name in sides),
        ]
        order = "sent DESC, " + ", ".join(f"{key} NULLS FIRST" for key in keys)
        rows = self.session.execute(
            f"WITH cells AS ({cells}), tallies AS ("
            f"  SELECT {', '.join(measures)} FROM cells WHERE grouped = 1"
            f"  GROUP BY {', '.join(keys)}"
            ") SELECT * FROM ("
            "   SELECT sum(n), (SELECT count(*) FROM (SELECT DISTINCT address FROM cells) u),"
            "   sum(imported), sum(forced), sum(polls), sum(redirects),"
            "   (SELECT count(*) FROM tallies), sum(failures), min(first) FROM cells"
            f") t LEFT JOIN (SELECT * FROM tallies ORDER BY {order} LIMIT ?) g ON 1 = 1 "
            f"ORDER BY {order}",
            *(*params, top),
        )
        size, names = len(Totals._fields), [*by, *extras]
        *sums, first = rows[0][:size]
        tallies = [
            Tally(dict(zip(names, row[size:], strict=False)), *map(int, row[size + len(names) :]))
            for row in rows
            if row[-1] is not None
        ]
        return Totals._make([*(int(value or 0) for value in sums), first]), tallies

    def _from_running_totals(self, top: int) -> tuple[Totals, list[Tally]]:
        """The commonest question costs the same however long the history is."""
        rows = self.session.execute(
            "SELECT url, submissions, failures FROM rl_url_counts "
            "ORDER BY submissions DESC, url_key LIMIT ?",
            top,
        )
        return running_totals(self.session), [Tally({"url": u}, n, bad, 1) for u, n, bad in rows]

    def purged(self, scope: Scope) -> PurgedDays | None:
        sql = f"SELECT sum(submissions), min(day), max(day) FROM rl_daily {_days(scope)}"
        count, first, last = self.session.execute(sql, *_days(scope).params)[0]
        return PurgedDays(int(count), first, last) if count else None

    def refusals(self, scope: Scope, by: Sequence[Grouping]) -> Iterable[Refusals]:
        keys = ["host" if name == "endpoint" else _OF_SUBMISSIONS.get(name, name) for name in by]
        where = refused_within(scope)
        sql = (
            f"SELECT sum(calls * enforced), sum(calls), {', '.join(keys) or 'NULL'} "
            f"FROM rl_refusals {where} {'GROUP BY' if by else ''} {', '.join(keys)}"
        )
        for refused, calls, *key in self.session.execute(sql, *where.params):
            if calls:
                yield Refusals(tuple(key) if by else (), int(refused), int(calls - refused))

    def times(self, scope: Scope, more_than: int) -> Iterable[tuple[str, int]]:
        often = "url IN (SELECT url FROM rl_url_counts WHERE submissions > ?)"
        where = within(self.session, scope, (often, more_than or None))
        return self.session.stream(f"SELECT url, at FROM rl_submissions {where}", *where.params)

    def last_imported(self) -> int | None:
        last: int | None = self.session.value(
            "SELECT at FROM rl_submissions WHERE imported = 1 ORDER BY at DESC LIMIT 1"
        )
        return last


def map_into_memory(session: Session) -> None:
    """Let SQLite scan its file without copying each page, which takes about half the time.

    A failing disk then ends the process rather than raising, so this is for a command that only
    reads, and not for a program that embeds a ledger.
    """
    if session.DIALECT == "sqlite":
        session.execute(f"PRAGMA mmap_size = {2**31}")


def running_totals(session: Session) -> Totals:
    rows = session.execute("SELECT metric, label, value FROM rl_counters")

    def total(metric: str, label: str | None = None) -> int:
        return sum(n for m, found, n in rows if m == metric and label in (None, found))

    return Totals(
        submissions=total("submissions"),
        urls=total("urls"),
        imported=total("submissions", "imported"),
        forced=total("submissions", "forced"),
        polls=total("polls"),
        redirects=total("redirects"),
        groups=total("urls"),
    )


def _extras(by: Sequence[Grouping]) -> dict[str, str]:
    """What helps a reader to recognise a group, though it was not grouped by it."""
    extras = {"url": "min(address)", "kind": "min(of_kind)"} if "job" in by else {}
    if "host" in by:
        extras["endpoint"] = "CASE WHEN min(low) = max(high) THEN min(low) END"
    return {name: sql for name, sql in extras.items() if name not in by}


def _sides(split: int) -> dict[str, tuple[str, str]]:
    """How to count each side of the moment: in the submissions, and in the daily counts."""
    return {
        name: (
            f"sum(CASE WHEN at {sign} {split:d} THEN 1 ELSE 0 END)",
            f"CASE WHEN day {sign} {edge:d} THEN submissions ELSE 0 END",
        )
        for name, sign, edge in (("earlier", "<", split // DAY * DAY), ("later", ">=", split))
    }
