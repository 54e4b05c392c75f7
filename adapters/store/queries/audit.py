"""Counting submissions. Times are microseconds since 1970.

Each count is written once, under the name that it has in the answer.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from datetime import UTC
from typing import Any, NamedTuple

from retryledger.adapters.store.backends.base import Session
from retryledger.adapters.store.queries.jobs import ALL, Condition, Where
from retryledger.adapters.store.queries.scopes import (
    purged_days_in,
    refusals_in,
    submissions_in,
    under,
)
from retryledger.adapters.store.queries.submissions import COLUMNS, FLAGS
from retryledger.domain.outcomes import FAILURES, Outcome
from retryledger.domain.time import from_micros
from retryledger.domain.urls import ID
from retryledger.projections.audit.answers import Audit, Group
from retryledger.projections.audit.questions import DAY, HOUR, TIMES, Scope
from retryledger.projections.submission import repeat_share
from retryledger.projections.traffic import AUDIT, FURTHER, PURGED, SUMS, UNANSWERED

Record = dict[str, Any]


class Counted(NamedTuple):
    audit: Audit
    failures: int
    first: int | None
    """The time of the earliest submission."""


class PurgedDays(NamedTuple):
    """What a purge left of some days."""

    submissions: int
    first: int
    last: int


def one_of(outcomes: Iterable[Outcome]) -> str:
    return "outcome IN ({})".format(", ".join(f"'{outcome}'" for outcome in sorted(outcomes)))


def past(time: str, step: int) -> str:
    """How far a time is into its step. `%` alone would be negative before 1970."""
    return f"(({time}) % {step} + {step}) % {step}"


def total(number: str, only: str = "") -> str:
    """The sum over the rows that meet the condition `only`, as a whole number."""
    return f"CAST(coalesce(sum({number}) {only and f'FILTER (WHERE {only})'}, 0) AS bigint)"


def records(session: Session, columns: Mapping[str, str], rest: str, *params: Any) -> list[Record]:
    """`SELECT columns rest`, with each row's values under the names of their columns."""
    rows = session.execute(f"SELECT {_aliased(columns)} {rest}", *params)
    return [dict(zip(columns, row, strict=True)) for row in rows]


def _aliased(columns: Mapping[str, str]) -> str:
    return ", ".join(f'{sql} AS "{name}"' for name, sql in columns.items())


# As `traffic.is_folded`: the URL stands for many, whose calls a guard counted together.
_FOLDED, _FOLDS = "(url LIKE ? OR url LIKE ? OR url LIKE ?)", (f"%{ID}%", "%/*", "%?*")

_OF_A_ROW = {
    "sent": "calls",
    "failures": "calls * failed",
    "imported": "calls * imported",
    "unanswered": f"CASE WHEN failed = 1 AND {one_of(UNANSWERED)} THEN calls - unreached END",
    **{name: name for name in ("forced", *SUMS)},
}
_OF_A_GROUP = {
    "submissions": total("sent"),
    "failures": total("failures"),
    "requests": total("sent + polls + redirects + resends - unreached"),
    "urls": "count(DISTINCT url)",
    # No folded call is a repeat.
    "more_firsts": f"{total('sent', 'folded')} - count(DISTINCT url) FILTER (WHERE folded)",
}
_OF_ALL = {
    **_OF_A_GROUP,
    **{name: total(name) for name in ("imported", "unanswered", "forced", *SUMS)},
    "purged": total("sent * purged"),
    "folded": total("sent", "folded"),
    "first": "min(earliest)",
}
_OF_REFUSALS = {
    "refused": total("calls", "enforced = 1 AND reason <> 'slowed'"),
    "slowed": total("calls", "enforced = 1 AND reason = 'slowed'"),
    "would_refuse": total("calls", "enforced = 0 AND reason <> 'slowed'"),
    "would_refuse_succeeded": total("succeeded", "enforced = 0 AND reason <> 'slowed'"),
    "would_slow": total("calls", "enforced = 0 AND reason = 'slowed'"),
}


def count(
    session: Session,
    scope: Scope,
    by: Sequence[str],
    top: int,
    *,
    split: int | None = None,
    days: Scope | None = None,
    group_days: bool = True,
) -> Counted:
    """The totals and the largest groups, from one reading of the table.

    With `split`, each group has its counts before and after that time. The purged days in the
    scope `days` are added to the totals and, with `group_days`, to the groups.
    """
    cells, params = _cells(session, scope, by, split, days)
    keys = {name: f"by_{name}" for name in by}
    sides = {name: total(f'"{name}"') for name in _sides(split)}
    columns = _beside(by) | keys | _OF_A_GROUP | sides | {"groups": "count(*) OVER ()"}
    order = ", ".join(["{0}submissions DESC", *(f'{{0}}"{name}" NULLS FIRST' for name in by)])
    found = session.execute(
        f"""
        WITH cells AS ({cells})
        SELECT * FROM (SELECT {_aliased(_OF_ALL)} FROM cells) totals LEFT JOIN (
            SELECT {_aliased(columns)} FROM cells {"" if group_days else "WHERE purged = 0"}
            GROUP BY {", ".join(keys.values())} ORDER BY {order.format("")} LIMIT ?
        ) largest ON TRUE ORDER BY {order.format("largest.")}
        """,
        *(*params, max(1, min(top, ALL))),  # it takes one group to tell how many there are
    )
    totals = _with_share(dict(zip(_OF_ALL, found[0], strict=False)))
    failures, first = totals.pop("failures"), totals.pop("first")
    largest = (dict(zip(columns, row[len(_OF_ALL) :], strict=True)) for row in found)
    groups = [_group(each, scope) for each in largest if each.pop("groups")]
    audit = Audit(**totals, top=tuple(groups[:top]), groups=found[0][-1] or 0)
    return Counted(audit, failures, first)


def _cells(
    session: Session, scope: Scope, by: Sequence[str], split: int | None, days: Scope | None
) -> tuple[str, list[Any]]:
    """The matching rows, as counts that each belong to one group and one URL.

    Adding up a URL's rows first is the quicker way, unless groups by time leave few to add.
    """
    keys, of_keys = _keys(session, scope, by)
    rows, of_rows = _rows(session, scope, days)
    folded, of_folded = (_FOLDED, _FOLDS) if has_folded(session) else ("FALSE", ())
    names = {f"by_{name}": sql for name, sql in keys.items()} | {"url": "url", "purged": "purged"}
    parts = {name: ("sum", sql) for name, sql in (_OF_A_ROW | _sides(split)).items()}
    parts |= {"earliest": ("min", "at"), "a_kind": ("min", "kind")}
    parts |= {"low": ("min", "endpoint"), "high": ("max", "endpoint")}
    adding = TIMES.isdisjoint(by)
    counts = {name: f"{how}({sql})" if adding else sql for name, (how, sql) in parts.items()}
    return (
        f"SELECT {_aliased(names | counts | {'folded': folded})} FROM ({rows}) submissions "
        + (f"GROUP BY {', '.join(names)}" if adding else "")
    ), [*of_keys, *of_folded, *of_rows]


def _rows(session: Session, scope: Scope, days: Scope | None) -> tuple[str, list[Any]]:
    """The submissions, and after them any daily counts in the same shape."""
    kept = f"url, host, route, kind, tag, outcome, {', '.join(SUMS)}"
    lost = ("job_id", "endpoint", "client", '"user"', "site", "method", "status")
    where = submissions_in(session, scope, ("calls > ?", 0))
    sql = (
        f"SELECT {kept}, {', '.join(lost)}, at, calls, {', '.join(FLAGS)}, 0 AS purged "
        f"FROM rl_submissions {where}"
    )
    if days is None:
        return sql, where.params
    daily = purged_days_in(session, days)
    return (
        f"{sql} UNION ALL SELECT {kept}, {'NULL, ' * len(lost)} day, submissions, "
        f"CASE WHEN {one_of(FAILURES)} THEN 1 ELSE 0 END, 0, 0, 1 FROM rl_daily {daily}"
    ), [*where.params, *daily.params]


def _keys(session: Session, scope: Scope, by: Sequence[str]) -> tuple[dict[str, str], list[Any]]:
    """The SQL for each field that is grouped by, and its parameters."""
    local = f"at + {_offset(session, scope)}" if TIMES.intersection(by) else "at"
    longest_first = sorted(scope.filters.get("prefix", ()), key=len, reverse=True)
    cases: list[Condition] = []
    for prefix in longest_first if "prefix" in by else ():
        sql, params = under(session, prefix)
        cases += [(f"WHEN {sql}", params), ("THEN CAST(? AS text)", prefix)]
    known = COLUMNS | {
        "job": "job_id",
        "prefix": f"CASE {' '.join(sql for sql, _ in cases)} END",
        "status_class": "CAST(status / 100 AS text) || 'xx'",
        "day": f"{local} - {past(local, DAY)}",
        "hour": f"at - {past(local, HOUR)}",
    }
    return {name: known[name] for name in by}, Where(*cases).params


def _offset(session: Session, scope: Scope) -> str:
    """The zone's offset at a row's time. Both databases thus follow the same rules as Python."""
    if scope.zone is UTC:
        return "0"
    found = (
        session.value(f"SELECT {end}({time}) FROM {table}")
        for table, time in (("rl_submissions", "at"), ("rl_refusals", "at"), ("rl_daily", "day"))
        for end in ("min", "max")
    )
    ends = [at for at in found if at is not None] or [0]
    (_, earliest), *changes = scope.offsets(min(ends), max(ends))
    cases = "".join(f"WHEN at >= {at:d} THEN {offset:d} " for at, offset in reversed(changes))
    return f"CASE {cases}ELSE {earliest:d} END" if changes else f"({earliest:d})"


def _beside(by: Sequence[str]) -> dict[str, str]:
    """What helps a reader to recognise a group."""
    of_job = {"url": "min(url)", "kind": "min(a_kind)"}
    of_host = {"endpoint": "CASE WHEN min(low) = max(high) THEN min(low) END"}
    return (of_job if "job" in by else {}) | (of_host if "host" in by else {})


def _sides(split: int | None) -> dict[str, str]:
    """A purged day that the moment falls within is on neither side."""
    if split is None:
        return {}
    return {
        "before": f"CASE WHEN at + purged * {DAY - 1} < {split:d} THEN calls END",
        "after": f"CASE WHEN at >= {split:d} THEN calls END",
    }


def _with_share(counts: Record) -> Record:
    firsts = counts["urls"] + counts.pop("more_firsts")
    return counts | {"repeat_share": repeat_share(counts["submissions"], firsts)}


def _with_times(fields: Record, scope: Scope) -> Record:
    if "day" in fields:
        fields["day"] = from_micros(fields["day"]).date()
    if "hour" in fields:
        fields["hour"] = scope.local(fields["hour"])
    return fields


def _group(fields: Record, scope: Scope) -> Group:
    fields.setdefault("url", None)
    return Group(**_with_times(_with_share(fields), scope))


def running_totals(session: Session, top: int) -> Audit:
    """What `count` gives for everything by URL, at a cost that does not grow with the history."""
    totals: Counter[tuple[str, str | None]] = Counter()
    for metric, label, value in session.execute("SELECT metric, label, value FROM rl_counters"):
        totals[metric, label] += value
        totals[metric, None] += value
    sums: Record = {name: totals[AUDIT, name] for name in SUMS}
    urls, folded = totals["urls", None], totals[AUDIT, "folded"]
    sent = totals["submissions", None] - totals[AUDIT, "unsent"] - totals[AUDIT, "unsent forced"]
    busiest = {
        **{name: name for name in ("url", "submissions", "failures")},
        "requests": "submissions + further",
        "urls": "1",
        "more_firsts": f"CASE WHEN {_FOLDED} THEN submissions - 1 ELSE 0 END",
    }
    rest = "FROM rl_url_counts ORDER BY submissions DESC, url_key LIMIT ?"
    groups = records(session, busiest, rest, *_FOLDS, min(top, ALL))
    return Audit(
        submissions=sent,
        urls=urls,
        repeat_share=repeat_share(sent, urls + (folded and folded - len(folded_urls(session)))),
        top=tuple(Group(**_with_share(each)) for each in groups),
        imported=totals["submissions", "imported"],
        forced=totals["submissions", "forced"] - totals[AUDIT, "unsent forced"],
        requests=sent + sum(sums[name] for name in FURTHER) - sums["unreached"],
        unanswered=totals[AUDIT, "unanswered"] - sums["unreached"],
        groups=urls,
        purged=totals["submissions", PURGED],
        folded=folded,
        **sums,
    )


def has_folded(session: Session) -> bool:
    sql = "SELECT sum(value) FROM rl_counters WHERE metric = ? AND label = 'folded'"
    return bool(session.value(sql, AUDIT))


def has_bare_paths(session: Session) -> bool:
    sql = "SELECT 1 FROM rl_url_counts WHERE url_key >= '/' AND url_key < '0' LIMIT 1"
    return bool(session.value(sql))


def folded_urls(session: Session) -> list[str]:
    """What guards have counted many URLs under."""
    rows = session.execute(f"SELECT url FROM rl_url_counts WHERE {_FOLDED}", *_FOLDS)
    return [url for (url,) in rows]


def purged(session: Session, days: Scope) -> PurgedDays | None:
    where = purged_days_in(session, days)
    sql = f"SELECT {total('submissions')}, min(day), max(day) FROM rl_daily {where}"
    found = PurgedDays._make(session.execute(sql, *where.params)[0])
    return found if found.submissions else None


def with_refusals(session: Session, scope: Scope, audit: Audit, by: Sequence[str]) -> Audit:
    """The audit with the calls that guards slowed or refused: in all, and by the fields `by`."""
    where = refusals_in(session, scope)
    (totals,) = records(session, _OF_REFUSALS, f"FROM rl_refusals {where}", *where.params)
    if not (by and totals["refused"]):
        return replace(audit, **totals)
    keys, of_keys = _keys(session, scope, by)
    keys |= {"endpoint": "host"} if "endpoint" in by else {}
    rest = f"FROM rl_refusals {where} GROUP BY {', '.join(str(n + 1) for n in range(len(by)))}"
    refused = Counter[tuple[Any, ...]]()
    for each in records(session, keys | _OF_REFUSALS, rest, *of_keys, *where.params):
        refused[tuple(_with_times(each, scope).values())[: len(by)]] = each["refused"]
    top = (replace(g, refused=refused[tuple(getattr(g, name) for name in by)]) for g in audit.top)
    return replace(audit, **totals, top=tuple(top))


def refused(session: Session, url: str, kind: str | None, until: int | None) -> int:
    """How many calls to a URL the guards did not let go."""
    where = Where(("url = ?", url), ("kind = ?", kind), ("at < ?", until))
    sql = f"SELECT {_OF_REFUSALS['refused']} FROM rl_refusals {where}"
    return int(session.value(sql, *where.params))


def times(session: Session, scope: Scope, more_than: int) -> Iterator[tuple[str, int]]:
    """The URL and time of each submission whose URL is known, in any order.

    URLs that were never submitted more often than `more_than` are left out.
    """
    often = f"url IN (SELECT url FROM rl_url_counts WHERE submissions > ? AND NOT {_FOLDED})"
    where = submissions_in(session, scope, (often, (more_than, *_FOLDS)))
    rows = session.stream(f"SELECT url, at, calls FROM rl_submissions {where}", *where.params)
    return ((url, at) for url, at, calls in rows for _ in range(calls))


def map_into_memory(session: Session) -> None:
    """Let SQLite scan its file without copying each page, which takes about half the time.

    A failing disk then ends the process rather than raising, so this is for a command that only
    reads, and not for a program that embeds a ledger.
    """
    if session.DIALECT == "sqlite":
        session.execute(f"PRAGMA mmap_size = {2**31}")
