"""From a question to its answer."""

from array import array
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from retryledger.domain.quotas import Rate
from retryledger.domain.text import plural
from retryledger.domain.time import from_micros
from retryledger.projections.audit.answers import Audit, Group, OverQuota, Period
from retryledger.projections.audit.questions import (
    DAY,
    HOUR,
    KEPT_BY_PURGE,
    KNOWN_OF_REFUSALS,
    Question,
    Scope,
)
from retryledger.projections.audit.reader import PurgedDays, Reader, Refusals, Tally, Totals
from retryledger.projections.submission import SECOND, repeat_share


class _Counted(NamedTuple):
    totals: Totals
    top: tuple[Group, ...]
    purged: int
    refusals: list[Refusals]
    notes: list[str]


def answer(reader: Reader, question: Question, now: int) -> Audit:
    totals, top, purged, refusals, notes = _count(reader, question)
    over = before = after = None
    if question.quota:
        over = _check_quota(reader, question.scope, question.quota, notes)
    if question.compare is not None:
        before, after = _compare(reader, question, question.compare, totals, now, notes)
    return Audit(
        submissions=totals.submissions,
        urls=totals.urls,
        repeat_share=repeat_share(totals.submissions, totals.urls),
        top=top,
        imported=totals.imported,
        forced=totals.forced,
        polls=totals.polls,
        redirects=totals.redirects,
        groups=totals.groups,
        purged=purged,
        refused=sum(group.refused for group in refusals),
        would_refuse=sum(group.would_refuse for group in refusals),
        notes=tuple(notes),
        over_quota=over,
        before=before,
        after=after,
    )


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


def unseen_by(what: str, reader: Reader, scope: Scope) -> list[str]:
    """A note for anything that needs single submissions, if a purge has taken some of them."""
    gone = reader.purged(_touched_days(scope))
    return [f"{_purged(gone)}, so {what} does not cover them."] if gone else []


def _count(reader: Reader, question: Question) -> _Counted:
    scope, notes = question.scope, []
    daily, kept, ungrouped = None, None, _lost(question.by)
    if touched := reader.purged(_touched_days(scope)):
        if unfiltered := _lost(scope.filters):
            notes.append(f"{_purged(touched)}, which have no {unfiltered}, so they are left out.")
        else:
            daily = _whole_days(scope)
            kept = touched if daily == _touched_days(scope) else reader.purged(daily)
            if cut := touched.submissions - (kept.submissions if kept else 0):
                notes.append(
                    f"The period covers only part of a purged day, so {plural(cut, 'submission')} "
                    "of such days could not be placed and are left out. Use UTC midnights."
                )
            if kept and ungrouped:
                notes.append(
                    f"{_purged(kept)}, which have no {ungrouped}, so they are in the totals but "
                    "in no group."
                )
    totals, tallies = reader.count(
        scope,
        question.by,
        question.top,
        split=question.compare,
        daily=daily if kept else None,
        group_daily=not ungrouped,
    )
    refusals = _refusals(reader, question)
    refused = {group.key: group.refused for group in refusals}
    top = (_group(t, refused.get(tuple(t.fields[n] for n in question.by), 0)) for t in tallies)
    return _Counted(totals, tuple(top), kept.submissions if kept else 0, refusals, notes)


def _refusals(reader: Reader, question: Question) -> list[Refusals]:
    if not KNOWN_OF_REFUSALS.issuperset(question.scope.filters):
        return []
    by = question.by if KNOWN_OF_REFUSALS.issuperset(question.by) else ()
    return list(reader.refusals(question.scope, by))


def _group(tally: Tally, refused: int) -> Group:
    fields: dict[str, Any] = {"url": None, **tally.fields}
    if "day" in fields:
        fields["day"] = from_micros(fields["day"]).date()
    if "hour" in fields:
        fields["hour"] = from_micros(fields["hour"])
    return Group(
        submissions=tally.submissions,
        failures=tally.failures,
        urls=tally.urls,
        repeat_share=repeat_share(tally.submissions, tally.urls),
        refused=refused,
        before=tally.before,
        after=tally.after,
        **fields,
    )


def _check_quota(
    reader: Reader, scope: Scope, quota: Rate, notes: list[str]
) -> tuple[OverQuota, ...]:
    notes += unseen_by("the quota check", reader, scope)
    # A log with no times gives every row the time 0, which would put them all in one window.
    covers_zero = (scope.since or 0) <= 0 < (1 if scope.until is None else scope.until)
    at_zero = reader.times(replace(scope, since=0, until=1), 0) if covers_zero else ()
    if untimed := sum(1 for _ in at_zero):
        notes.append(
            f"The quota check does not cover {plural(untimed, 'submission')} from logs that "
            "show no times."
        )
        scope = replace(scope, since=1)
    return over_quota(reader.times(scope, quota.most), quota)


def _compare(
    reader: Reader, question: Question, moment: int, totals: Totals, now: int, notes: list[str]
) -> tuple[Period, Period]:
    scope = question.scope
    start = next(at for at in (scope.since, totals.first, moment) if at is not None)
    # Silence counts up to now in a live ledger. A log says nothing of the time after its end.
    only_logs = 0 < totals.imported == totals.submissions
    known_until = (reader.last_imported() or now) if only_logs else now
    end = known_until if scope.until is None else min(scope.until, known_until)

    def side(part: Scope, since: int, until: int) -> Period:
        counted = _count(reader, Question(part, question.by, question.top))
        found = counted.totals
        return Period(
            since=from_micros(since),
            until=from_micros(until),
            submissions=found.submissions,
            failures=found.failures or 0,
            urls=found.urls,
            repeat_share=repeat_share(found.submissions, found.urls),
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
    return " or ".join(name for name in names if name not in KEPT_BY_PURGE)


def _purged(days: PurgedDays) -> str:
    first, last = (from_micros(at).date() for at in (days.first, days.last))
    when = f"on {first}" if first == last else f"from {first} to {last}"
    return f"A purge left only daily counts of {plural(days.submissions, 'submission')} {when}"
