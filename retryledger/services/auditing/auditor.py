"""From an audit's question to its answer, with a note wherever that cannot be exact."""

from array import array
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from datetime import UTC, datetime, timezone, tzinfo
from typing import Any, NamedTuple

from retryledger.adapters.store.backends.base import Session
from retryledger.adapters.store.queries import audit as sql
from retryledger.adapters.store.queries.jobs import Where
from retryledger.domain.quotas import Rate
from retryledger.domain.text import plural
from retryledger.domain.time import MICROSECOND, from_micros
from retryledger.domain.urls import host_of, route
from retryledger.projections.audit.answers import Audit, Group, OverQuota, Period
from retryledger.projections.audit.questions import (
    DAY,
    HOUR,
    KEPT_BY_PURGE,
    KNOWN_OF_REFUSALS,
    Question,
    Scope,
    offset_at,
    offsets,
)
from retryledger.projections.submission import SECOND, repeat_share


class _Counted(NamedTuple):
    totals: sql.Totals
    top: tuple[Group, ...]
    purged: int
    refusals: list[sql.Refusals]
    notes: list[str]


def answer(session: Session, question: Question, now: int) -> Audit:
    totals, top, purged, refusals, notes = _count(session, question)
    notes += hidden_by_folding(session, question.scope)
    over = before = after = None
    if question.quota:
        over = _check_quota(session, question.scope, question.quota, totals, notes)
    if question.compare is not None:
        before, after = _compare(session, question, question.compare, totals, now, notes)

    def calls(*, slowed: bool, enforced: bool) -> int:
        return sum(r.calls for r in refusals if (r.slowed, r.enforced) == (slowed, enforced))

    return Audit(
        submissions=totals.submissions,
        urls=totals.urls,
        repeat_share=repeat_share(totals.submissions, totals.firsts),
        top=top,
        imported=totals.imported,
        forced=totals.forced,
        polls=totals.polls,
        redirects=totals.redirects,
        resends=totals.resends,
        requests=totals.submissions
        + totals.polls
        + totals.redirects
        + totals.resends
        - totals.unreached,
        unreached=totals.unreached,
        unanswered=totals.unanswered,
        groups=totals.groups,
        purged=purged,
        folded=totals.folded,
        refused=calls(slowed=False, enforced=True),
        slowed=calls(slowed=True, enforced=True),
        would_refuse=calls(slowed=False, enforced=False),
        would_refuse_succeeded=sum(r.succeeded for r in refusals if not (r.slowed or r.enforced)),
        would_slow=calls(slowed=True, enforced=False),
        notes=tuple(notes),
        over_quota=over,
        before=before,
        after=after,
    )


def local(at: int, zone: tzinfo) -> datetime:
    """With a fixed offset, since Python takes the two 2:30s of one zone's long night for equal."""
    offset = offset_at(zone, at)
    return from_micros(at).astimezone(timezone(offset * MICROSECOND) if offset else UTC)


def _count(session: Session, question: Question) -> _Counted:
    scope, notes = question.scope, []
    daily, kept, ungrouped = None, None, _lost(question.by)
    if touched := sql.purged(session, _touched_days(scope)):
        if unfiltered := _lost(scope.filters):
            notes.append(f"{_purged(touched)}, which have no {unfiltered}, so they are left out.")
        else:
            daily = _whole_days(scope)
            kept = touched if daily == _touched_days(scope) else sql.purged(session, daily)
            if cut := touched.submissions - (kept.submissions if kept else 0):
                notes.append(
                    "A purge left only counts by UTC day, and the period covers only part of such "
                    f"a day, so {plural(cut, 'submission')} could not be placed and are left out. "
                    "Use UTC midnights."
                )
    if kept and not ungrouped and "day" in question.by:
        shifts = offsets(question.zone, kept.first, kept.last + DAY - 1)
        ungrouped = f"day in {question.zone}" * any(offset for _, offset in shifts)
    if kept and ungrouped:
        notes.append(
            f"{_purged(kept)}, which have no {ungrouped}, so they are in the totals but in "
            "no group."
        )
    totals, tallies = sql.count(
        session, question, daily if kept else None, group_daily=not ungrouped
    )
    refusals: list[sql.Refusals] = []
    if KNOWN_OF_REFUSALS.issuperset(scope.filters):
        by = question.by if KNOWN_OF_REFUSALS.issuperset(question.by) else ()
        refusals = list(sql.refusals(session, question, by))
    refused = Counter({r.key: r.calls for r in refusals if r.enforced and not r.slowed})
    top = (
        _group(tally, refused[tuple(tally.fields[name] for name in question.by)], question.zone)
        for tally in tallies
    )
    return _Counted(totals, tuple(top), kept.submissions if kept else 0, refusals, notes)


def _group(tally: sql.Tally, refused: int, zone: tzinfo) -> Group:
    fields: dict[str, Any] = {"url": None, **tally.fields}
    if "day" in fields:
        fields["day"] = from_micros(fields["day"]).date()
    if "hour" in fields:
        fields["hour"] = local(fields["hour"], zone)
    return Group(
        submissions=tally.submissions,
        failures=tally.failures,
        requests=tally.requests,
        urls=tally.urls,
        repeat_share=repeat_share(tally.submissions, tally.firsts),
        refused=refused,
        before=tally.before,
        after=tally.after,
        **fields,
    )


def _check_quota(
    session: Session, scope: Scope, quota: Rate, totals: sql.Totals, notes: list[str]
) -> tuple[OverQuota, ...]:
    notes += unseen_by("the quota check", session, scope)
    if totals.folded:
        notes.append(
            f"The quota check does not cover {plural(totals.folded, 'call')} that a guard counted "
            "by route, since their URLs did not repeat."
        )
    # Format 1 stored a log with no times at the time 0, which would put it all in one window.
    if scope.since is None and sql.has_more_than(session, Where(("at = ?", 0)), 0):
        notes.append("The quota check does not cover submissions from logs that show no times.")
        scope = replace(scope, since=1)
    return over_quota(sql.times(session, scope, quota.most), quota)


def over_quota(times: Iterable[tuple[str, int]], quota: Rate) -> tuple[OverQuota, ...]:
    """As with a job's budget, two submissions exactly one window apart do not share a window."""
    by_url: defaultdict[str, array[int]] = defaultdict(lambda: array("q"))
    for url, at in times:
        by_url[url].append(at)
    found, window = [], round(quota.period * SECOND)
    for url, unordered in by_url.items():
        sent = sorted(unordered)
        pairs = enumerate(zip(sent, sent[quota.most :], strict=False), quota.most)
        if excess := [place for place, (old, new) in pairs if new - old < window]:
            peak = max(n + 1 - bisect_right(sent, sent[n] - window, 0, n) for n in excess)
            first, last = from_micros(sent[excess[0]]), from_micros(sent[excess[-1]])
            found.append(OverQuota(url, peak, first, last))
    return tuple(sorted(found, key=lambda over: (-over.peak, over.url)))


def _compare(
    session: Session,
    question: Question,
    moment: int,
    totals: sql.Totals,
    now: int,
    notes: list[str],
) -> tuple[Period, Period]:
    scope = question.scope
    start = (totals.first or moment) if scope.since is None else scope.since
    # Silence counts up to now in a live ledger. A log says nothing of the time after its end.
    only_logs = 0 < totals.imported == totals.submissions
    known_until = (only_logs and sql.end(session, Where(("imported = ?", 1)), latest=True)) or now
    end = known_until if scope.until is None else min(scope.until, known_until)

    def side(part: Scope, since: int, until: int) -> Period:
        counted = _count(session, replace(question, scope=part, compare=None))
        found = counted.totals
        return Period(
            since=local(since, question.zone),
            until=local(until, question.zone),
            submissions=found.submissions,
            failures=found.failures,
            urls=found.urls,
            repeat_share=repeat_share(found.submissions, found.firsts),
            per_hour=found.submissions * HOUR / (until - since) if until > since else None,
            top=counted.top,
        )

    before = side(replace(scope, until=moment), min(start, moment), moment)
    after = side(replace(scope, since=moment), moment, max(end, moment))
    if unplaced := totals.submissions - before.submissions - after.submissions:
        notes.append(
            f"The moment falls within a purged day, so that day's "
            f"{plural(unplaced, 'submission')} count neither as before nor as after."
        )
    return before, after


# What the store no longer knows


def unseen_by(what: str, session: Session, scope: Scope) -> list[str]:
    """A note for anything that needs single submissions, if a purge has taken some of them."""
    gone = sql.purged(session, _touched_days(scope))
    return [f"{_purged(gone)}, so {what} does not cover them."] if gone else []


def hidden_by_folding(session: Session, scope: Scope) -> list[str]:
    """A note if a filter on URLs may mean calls of which a guard kept only the route or host."""
    asked = [*(scope.url or ()), *(scope.prefix or ()), *(scope.route or ())]
    if not asked or not sql.running_totals(session).folded:
        return []
    hosts = [host_of(each) for each in asked]
    suspects = tuple(
        folded
        for folded in sql.folded_urls(session, hosts if all(hosts) else None)
        if _may_hide(folded, scope)
    )
    rest = Question(replace(scope, url=suspects, job=None, prefix=None, route=None), top=3)
    if not suspects or not (found := _count(session, rest)).top:
        return []
    names = ", ".join(str(group.url) for group in found.top) + " and others" * (
        found.totals.urls > 3
    )
    return [
        f"A guard counted {plural(found.totals.submissions, 'further call')} only under {names}. "
        "Some of those may match too, and are left out."
    ]


def _may_hide(folded: str, scope: Scope) -> bool:
    origin = "/".join(folded.split("/")[:3])

    def on_its_host(asked: Sequence[str] | None) -> list[str]:
        scheme = origin.partition("//")[0]
        whole = (start + each for each in asked or () for start in ("", origin, f"{scheme}//"))
        return [each for each in whole if each.startswith(f"{origin}/")]

    urls, prefixes, routes = map(on_its_host, (scope.url, scope.prefix, scope.route))
    if folded in urls or route(folded) in routes or folded.startswith(tuple(prefixes)):
        return False  # it is counted
    if folded == f"{origin}/*":
        return bool(urls or prefixes or routes)
    shape = route(folded)
    return shape in map(route, urls) or shape.startswith(tuple(map(route, prefixes)))


def _touched_days(scope: Scope) -> Scope:
    """Every day that overlaps the scope, under those of its filters that daily counts allow."""
    lost = dict.fromkeys(name for name in scope.filters if name not in KEPT_BY_PURGE)
    since = scope.since and scope.since // DAY * DAY
    return replace(scope, since=since, until=scope.until and -(-scope.until // DAY) * DAY, **lost)


def _whole_days(scope: Scope) -> Scope:
    since = scope.since and -(-scope.since // DAY) * DAY
    until = scope.until and scope.until // DAY * DAY
    if since is not None and until is not None:
        until = max(since, until)
    return replace(scope, since=since, until=until)


def _lost(names: Sequence[str]) -> str:
    return " or ".join(name.replace("_", " ") for name in names if name not in KEPT_BY_PURGE)


def _purged(days: sql.PurgedDays) -> str:
    first, last = (from_micros(at).date() for at in (days.first, days.last))
    when = f"on {first}" if first == last else f"from {first} to {last}"
    count = plural(days.submissions, "submission")
    return f"A purge left only counts by UTC day of {count} {when}"
