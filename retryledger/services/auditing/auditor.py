"""An audit's answer: the counts, and any check of a quota or comparison."""

from array import array
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace

from retryledger.adapters.store.backends.base import Session
from retryledger.adapters.store.queries import audit as sql
from retryledger.adapters.store.queries import submissions
from retryledger.adapters.store.queries.jobs import Where
from retryledger.adapters.store.queries.scopes import has_more_than
from retryledger.adapters.store.unit_of_work import Transaction
from retryledger.domain.errors import InvalidInput
from retryledger.domain.limits import Rate
from retryledger.domain.text import plural
from retryledger.domain.time import from_micros, to_micros
from retryledger.projections.audit.answers import Audit, OverQuota, Period
from retryledger.projections.audit.questions import HOUR, Scope, groupings
from retryledger.projections.submission import SECOND
from retryledger.services.auditing import gaps
from retryledger.services.auditing.filters import Moment, micros
from retryledger.services.context import Context

# A call that a guard refused has no reply, and its record has no job, client or tag.
_KNOWN_OF_REFUSALS = {"url", "route", "prefix", "host", "endpoint", "kind", "site", "day", "hour"}


def answer(
    context: Context,
    scope: Scope,
    by: str | Iterable[str],
    top: int,
    quota: str | None,
    compare: Moment,
) -> Audit:
    fields, split = groupings(by), micros(compare, scope.zone)
    rate = None if quota is None else _rate(quota)
    if top < 0:
        raise InvalidInput("`top` cannot be negative")
    if "prefix" in fields and not scope.filters.get("prefix"):
        raise InvalidInput("to group by prefix, give each prefix as a filter too")
    if split is not None and not _is_inside(split, scope):
        raise InvalidInput("`compare` must lie between `since` and `until`")

    def read(transaction: Transaction) -> Audit:
        session = transaction.session
        if split is None:
            found = count(session, scope, fields, top)
        else:
            found = _compare(session, scope, fields, top, split, to_micros(transaction.now))
        found = _noting(found, gaps.hidden_by_folding(session, scope))
        if not found.submissions:
            found = _noting(found, gaps.hidden_by_host(session, scope))
        return _check_quota(session, scope, rate, found) if rate else found

    return context.store.read(read)


def count(session: Session, scope: Scope, by: tuple[str, ...], top: int) -> Audit:
    if scope.is_everything and by == ("url",):
        return sql.with_refusals(session, scope, sql.running_totals(session, top), by)
    return _scan(session, scope, by, top).audit


def _scan(
    session: Session, scope: Scope, by: Sequence[str], top: int, split: int | None = None
) -> sql.Counted:
    days = gaps.purged_days(session, scope, by)
    counted = sql.count(
        session, scope, by, top, split=split, days=days.scope, group_days=days.grouped
    )
    found = _noting(counted.audit, days.notes)
    if _KNOWN_OF_REFUSALS.issuperset(scope.filters):
        known = by if _KNOWN_OF_REFUSALS.issuperset(by) else ()
        found = sql.with_refusals(session, scope, found, known)
    return counted._replace(audit=found)


def _noting(found: Audit, notes: Iterable[str]) -> Audit:
    return replace(found, notes=(*found.notes, *notes))


def _rate(quota: str) -> Rate:
    try:
        return Rate.parse(str(quota))
    except InvalidInput:
        raise InvalidInput(
            f"{quota!r} is not a quota; write a count and a window, such as 24/24h"
        ) from None


def _check_quota(session: Session, scope: Scope, quota: Rate, found: Audit) -> Audit:
    notes = gaps.unseen_by("the quota check", session, scope)
    if found.folded:
        notes.append(
            f"The quota check does not cover {plural(found.folded, 'call')} that a guard counted "
            "by route, since their URLs did not repeat."
        )
    # Format 1 stored a log with no times at the time 0, which would put it all in one window.
    if scope.since is None and has_more_than(session, Where(("at = ?", 0)), 0):
        notes.append("The quota check does not cover submissions from logs that show no times.")
        scope = replace(scope, since=1)
    over = over_quota(sql.times(session, scope, quota.most), quota)
    return replace(_noting(found, notes), over_quota=over)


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


def _is_inside(at: int, scope: Scope) -> bool:
    return (scope.since is None or scope.since < at) and (scope.until is None or at < scope.until)


def _compare(
    session: Session, scope: Scope, by: Sequence[str], top: int, split: int, now: int
) -> Audit:
    def side(part: Scope, since: int, until: int) -> Period:
        counts, failures, _ = _scan(session, part, by, top)
        return Period(
            since=scope.local(since),
            until=scope.local(until),
            submissions=counts.submissions,
            failures=failures,
            urls=counts.urls,
            repeat_share=counts.repeat_share,
            per_hour=counts.submissions * HOUR / (until - since) if until > since else None,
            top=counts.top,
        )

    found, _, first = _scan(session, scope, by, top, split)
    start = (first or split) if scope.since is None else scope.since
    # Silence counts up to now in a live ledger. A log says nothing of the time after its end.
    end = now
    if 0 < found.imported == found.submissions:
        end = submissions.end(session, Where(("imported = ?", 1)), latest=True) or now
    end = end if scope.until is None else min(scope.until, end)
    before = side(replace(scope, until=split), min(start, split), split)
    after = side(replace(scope, since=split), split, max(end, split))
    if unplaced := found.submissions - before.submissions - after.submissions:
        note = (
            f"The moment falls within a purged day, so that day's "
            f"{plural(unplaced, 'submission')} count neither as before nor as after."
        )
        found = _noting(found, [note])
    return replace(found, before=before, after=after)
