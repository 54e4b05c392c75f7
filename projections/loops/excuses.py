"""From stretches that are not loops to the list of what was set aside."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from retryledger.domain.time import from_micros
from retryledger.projections.loops.judgement import Excused
from retryledger.projections.loops.storms import StormCase
from retryledger.projections.loops.thresholds import Thresholds
from retryledger.projections.loops.verdicts import Excuse, SetAside


def entry_of(excused: Excused, thresholds: Thresholds) -> SetAside:
    stretch = excused.stretch
    rows = stretch.successes if stretch.repeats else stretch.rows
    first, timed = rows.first, rows.end != 0 or rows.first.source is None
    return SetAside(
        url=first.url,
        submissions=len(rows),
        reason=excused.reason,
        code=excused.code,
        job=first.job,
        kind=first.kind,
        client=first.client if thresholds.per_client else None,
        agent=rows.commonest("agent"),
        work=None if stretch.work == first.job else stretch.work,
        failures=0 if stretch.repeats else len(stretch.failures),
        cause=None if stretch.repeats else stretch.failures.cause(),
        first=from_micros(rows.start) if timed else None,
        last=from_micros(rows.end) if timed else None,
    )


def merged(entries: Iterable[SetAside], storms: Sequence[StormCase]) -> tuple[SetAside, ...]:
    """One entry for each job and excuse, in the words of its largest stretch. Failures first."""
    kept: dict[tuple[object, ...], SetAside] = {}
    for entry in sorted(entries, key=lambda entry: -entry.submissions):
        if _needs_no_mention(entry, storms):
            continue
        key = (entry.kind, entry.job, entry.client, entry.work, entry.code, entry.failures > 0)
        kept[key] = _added(kept[key], entry) if key in kept else entry

    def order(entry: SetAside) -> tuple[object, ...]:
        names = (entry.job, entry.client or "", entry.work or "")
        return not entry.failures, -entry.submissions, *names

    return tuple(sorted(kept.values(), key=order))


def _needs_no_mention(entry: SetAside, storms: Sequence[StormCase]) -> bool:
    """Different work at one endpoint is ordinary if it succeeds, and told already in a storm."""
    if entry.code != Excuse.DIFFERENT_WORK or not (entry.first and entry.last):
        return False
    return not entry.failures or any(
        case.storm.first <= entry.last
        and entry.first <= case.storm.last
        and entry.job in case.rows["job"]
        for case in storms
    )


def _added(larger: SetAside, other: SetAside) -> SetAside:
    return replace(
        larger,
        submissions=larger.submissions + other.submissions,
        failures=larger.failures + other.failures,
        first=min(filter(None, (larger.first, other.first)), default=None),
        last=max(filter(None, (larger.last, other.last)), default=None),
    )
