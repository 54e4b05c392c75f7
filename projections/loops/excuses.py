"""From stretches that are not loops to the list of what was set aside."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from statistics import median

import polars as pl

from retryledger.domain.time import DAY, from_micros, spoken
from retryledger.projections.loops.frames import GUARDED, SUCCEEDED
from retryledger.projections.loops.judgement import Excused
from retryledger.projections.loops.storms import StormCase
from retryledger.projections.loops.stretches import Stretch
from retryledger.projections.loops.thresholds import READS, Thresholds
from retryledger.projections.loops.verdicts import LIMIT_SUCCESSES, Excuse, SetAside
from retryledger.projections.submission import SECOND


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
        change=excused.change,
        message=rows.commonest("message"),
        site=rows.commonest("site"),
    )


def repeated_reads(frame: pl.DataFrame, thresholds: Thresholds) -> Iterator[SetAside]:
    """Reads that succeed are no loop. But a guard lets them all go, so its user is told of them."""
    keys, day = ["kind", "job", "payload"], pl.col("at") // (int(DAY) * SECOND)
    same = GUARDED & pl.col("payload").is_not_null()
    reads = frame.filter(same, SUCCEEDED, pl.col("method").is_in(READS))
    reads = reads.filter(pl.len().over(*keys, day).max().over(keys) > thresholds.daily_successes)
    change = f"if that is too often, {LIMIT_SUCCESSES.remedy} ({LIMIT_SUCCESSES.setting})"
    for rows in reads.sort("at").with_columns(succeeded=True).partition_by(keys):
        stretch = Stretch(rows, 0, rows.height, repeats=True, identified=False)
        reason = (
            f"the same read succeeded each time, a median {spoken(median(stretch.rows.gaps))} apart"
        )
        yield entry_of(Excused(stretch, Excuse.REPEATED_SUCCESS, reason, change), thresholds)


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
