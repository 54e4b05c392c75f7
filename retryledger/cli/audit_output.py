"""An audit as text, JSON and CSV."""

from collections.abc import Iterable, Sequence
from dataclasses import asdict
from datetime import date
from typing import Any

from retryledger.cli.output import print_csv, print_json_lines, print_table, say, warn
from retryledger.domain.text import plural
from retryledger.domain.time import spoken
from retryledger.projections.audit.answers import Audit, Group, OverQuota, Period
from retryledger.projections.audit.questions import TIMES, Scope
from retryledger.services.auditing.rows import FIELDS

_OVER_QUOTA = ("url", "peak", "first", "last")


def as_json(found: Audit) -> dict[str, Any]:
    """A question that was not asked has no field."""
    fields = asdict(found, dict_factory=lambda pairs: {name: _plain(v) for name, v in pairs})
    return {name: value for name, value in fields.items() if value is not None}


def print_rows(rows: Iterable[dict[str, Any]], notes: Iterable[str], as_json: bool) -> None:
    timed = (row | {"at": _plain(row["at"])} for row in rows)
    if as_json:
        print_json_lines(timed)
    else:
        print_csv(FIELDS, (list(row.values()) for row in timed))
    _print_notes(notes)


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
        columns += ["requests"] if any(g.requests != g.submissions for g in found.top) else []
        rows = _in_order(found.top, by)
    print_csv(columns, ([_plain(getattr(row, name)) for name in columns] for row in rows))
    _print_notes(found.notes)


def print_audit(found: Audit, scope: Scope, by: Sequence[str], quota: str | None, top: int) -> None:
    sent, urls = plural(found.submissions, "submission"), plural(found.urls, "URL")
    say(f"{sent} of {urls}; {found.repeat_share:.1%} were repeats", "bold")
    for line in filter(None, [scope.period, *_asides(found)]):
        say(line)
    if scope.filters and not found.submissions:
        say("Nothing matches. Group --by a field to see the values that it has.")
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
    _print_notes(found.notes)


def _print_notes(notes: Iterable[str]) -> None:
    for note in notes:
        warn(note, "note")


def _asides(found: Audit) -> list[str]:
    def listed(*parts: tuple[int, str], between: str = ", ") -> str:
        return between.join(text.replace("#", f"{count:,}") for count, text in parts if count)

    further = listed(
        (found.polls, plural(found.polls, "poll")),
        (found.redirects, plural(found.redirects, "redirect hop")),
        (found.resends, plural(found.resends, "auth resend")),
    )
    difference = listed(
        (bool(further), f"with {further}"),
        (found.unreached, "without # that got no connection"),
        between=", and ",
    )
    among = listed(
        (found.imported, "# from imported logs"),
        (found.purged, "# from the daily counts of a purge"),
        (found.folded, "# counted by route"),
        (found.forced, "# forced"),
        (found.unanswered, "# got no reply, so may not have arrived"),
        between="; ",
    )
    guard = listed(
        (found.slowed, "slowed # of them"),
        (found.refused, f"kept {plural(found.refused, 'more call')} from being sent"),
        between=", and ",
    )
    succeeded = f"{found.would_refuse_succeeded:,}"
    observing = listed(
        (found.would_slow, "slowed # of them"),
        (found.would_refuse, f"held # of them, of which {succeeded} then succeeded"),
        between=", and ",
    )
    return [
        difference and f"{plural(found.requests, 'request')} in all, {difference}",
        among,
        guard and f"A guard {guard}",
        observing and f"An observing guard would have {observing}",
    ]


def _print_groups(found: Audit, by: Sequence[str]) -> None:
    groups, names = _in_order(found.top, by), _names(by)
    counts = ["submissions", "failures", "repeat_share"]
    counts += ["requests"] if any(g.requests != g.submissions for g in found.top) else []
    counts += ["urls"] if {"url", "job"}.isdisjoint(by) else []
    counts += ["refused"] if any(group.refused for group in groups) else []
    counts += ["before", "after"] if found.before else []
    if "endpoint" not in by and any(group.endpoint for group in groups):
        names.append("endpoint")

    def cell(group: Group, name: str) -> object:
        value = getattr(group, name)
        if name == "repeat_share":
            return f"{value:7.1%}"
        if name in ("status", "hour") and value:
            return str(_plain(value))
        return "-" if name in by and value in (None, "") else value

    # Names come last, where a long URL pushes nothing out of line. A series starts with its time.
    leading = 1 if by[0] in TIMES else 0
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
        return [name, *counts, _plain(side.since.replace(microsecond=0)), length]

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
    return sorted(groups, key=lambda g: getattr(g, by[0])) if by[0] in TIMES else groups


def _plain(value: object) -> object:
    return value.isoformat().replace("+00:00", "Z") if isinstance(value, date) else value
