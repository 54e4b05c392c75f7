"""An audit as text, JSON and CSV."""

from collections.abc import Sequence
from dataclasses import asdict
from datetime import date, datetime
from typing import Any

from retryledger.cli.output import print_csv, print_table, say, warn
from retryledger.domain.text import plural
from retryledger.domain.time import iso, spoken
from retryledger.projections.audit.answers import Audit, Group, OverQuota, Period

_OVER_QUOTA = ("url", "peak", "first", "last")


def as_json(found: Audit) -> dict[str, Any]:
    """A question that was not asked has no field."""
    fields = asdict(found, dict_factory=lambda pairs: {name: _plain(v) for name, v in pairs})
    return {name: value for name, value in fields.items() if value is not None}


def print_as_csv(found: Audit, by: Sequence[str]) -> None:
    rows: Sequence[Group | OverQuota]
    if found.over_quota is not None:
        columns, rows = list(_OVER_QUOTA), found.over_quota
    else:
        columns = [*_names(by), "submissions", "failures"]
        # Scripts rely on the plain form's three columns, and one URL's share follows from them.
        columns += ["repeat_share"] if list(by) != ["url"] else []
        columns += ["before", "after"] if found.before else []
        columns += ["endpoint"] if "host" in by and "endpoint" not in by else []
        rows = _in_order(found.top, by)
    print_csv(columns, ([_plain(getattr(row, name)) for name in columns] for row in rows))
    for note in found.notes:
        warn(note, "note")


def print_audit(
    found: Audit, by: Sequence[str], quota: str | None, top: int, *, filtered: bool
) -> None:
    sent, urls = plural(found.submissions, "submission"), plural(found.urls, "URL")
    say(f"{sent} of {urls}; {found.repeat_share:.1%} were repeats", "bold")
    asides = (
        (found.imported, f"{found.imported:,} from imported logs"),
        (found.purged, f"{found.purged:,} from the daily counts of a purge"),
        (found.forced, f"{found.forced:,} forced"),
        (found.polls, f"also {plural(found.polls, 'poll')}"),
        (found.redirects, f"also {plural(found.redirects, 'redirect hop')}"),
        (found.refused, f"a guard refused {plural(found.refused, 'more call')}"),
        (found.would_refuse, f"an observing guard would have refused {found.would_refuse:,}"),
    )
    if shown := [text for count, text in asides if count]:
        say("; ".join(shown))
    if filtered and not found.submissions:
        say("Nothing matches. Filters are exact; group --by a field to see the values it has.")
    if found.before and found.after:
        say()
        _print_sides(found.before, found.after)
    # Someone who checks a quota reads the verdict, unless they also asked for particular groups.
    if found.top and (quota is None or list(by) != ["url"] or found.before):
        say()
        _print_groups(found, by)
    if found.over_quota is not None:
        say()
        _print_quota(found.over_quota, quota, top)
    for note in found.notes:
        warn(note, "note")


def _print_groups(found: Audit, by: Sequence[str]) -> None:
    groups, names = _in_order(found.top, by), _names(by)
    counts = ["submissions", "failures", "repeat_share"]
    counts += ["urls"] if {"url", "job"}.isdisjoint(by) else []
    counts += ["refused"] if any(group.refused for group in groups) else []
    counts += ["before", "after"] if found.before else []
    if "endpoint" not in by and any(group.endpoint for group in groups):
        names.append("endpoint")

    def cell(group: Group, name: str) -> object:
        value = getattr(group, name)
        if name == "repeat_share":
            return f"{value:7.1%}"
        if name == "status" and value:
            return str(value)
        return "-" if name in by and value in (None, "") else value

    # Names come last, where a long URL pushes nothing out of line. A series starts with its time.
    leading = 1 if by[0] in ("day", "hour") else 0
    columns = [*names[:leading], *counts, *names[leading:]]
    headings = ["repeats" if name == "repeat_share" else name for name in columns]
    print_table(headings, ([cell(group, name) for name in columns] for group in groups))
    if found.groups > len(groups):
        say(f"These are the largest {len(groups):,} of {found.groups:,}; --top shows more.", "dim")


def _print_sides(before: Period, after: Period) -> None:
    def row(name: str, side: Period) -> list[object]:
        length = spoken((side.until - side.since).total_seconds())
        rate = "" if side.per_hour is None else f"{side.per_hour:8,.1f}"
        counts = [side.submissions, rate, side.failures, f"{side.repeat_share:7.1%}", side.urls]
        return [name, *counts, side.since, length]

    print_table(
        ["", "submissions", "per hour", "failures", "repeats", "urls", "from", "for"],
        [row("before", before), row("after", after)],
    )


def _print_quota(over: Sequence[OverQuota], quota: str | None, top: int) -> None:
    if not over:
        say(f"No URL went over the quota of {quota}.", "bold green")
        return
    say(f"{plural(len(over), 'URL')} went over the quota of {quota}", "bold red")
    rows = [[each.peak, each.first, each.last, each.url] for each in over[:top]]
    if rows:
        print_table(["peak", "first over", "last over", "url"], rows)
    if len(over) > len(rows):
        say(f"These are the highest {len(rows):,}; --top shows more.", "dim")


def _names(by: Sequence[str]) -> list[str]:
    return list(dict.fromkeys([*by, *(["kind", "url"] if "job" in by else [])]))


def _in_order(groups: Sequence[Group], by: Sequence[str]) -> Sequence[Group]:
    """In time order if a time comes first in the grouping, and else the largest first."""
    return sorted(groups, key=lambda g: getattr(g, by[0])) if by[0] in ("day", "hour") else groups


def _plain(value: object) -> object:
    if isinstance(value, datetime):
        return iso(value)
    return value.isoformat() if isinstance(value, date) else value
