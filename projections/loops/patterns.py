"""Why a job loops: the pattern in its timing, the evidence, and the setting that stops it."""

from collections import Counter
from collections.abc import Iterator, Sequence
from statistics import median

import polars as pl

from retryledger.domain.outcomes import Outcome
from retryledger.domain.time import spoken
from retryledger.projections.loops import causes, traffic
from retryledger.projections.loops.judgement import Looping
from retryledger.projections.loops.rhythm import LATENCY, QUICKEST_TIMER, growth, quantile, rises
from retryledger.projections.loops.rows import Rows
from retryledger.projections.loops.thresholds import READS, Thresholds
from retryledger.projections.loops.verdicts import (
    LIMIT_SUCCESSES,
    STOP_AT_THE_HOST,
    Finding,
    Pattern,
)

_SHORTEST_RETRY_AFTER = 0.95  # the header counts whole seconds; logged times are a little off
_BEYOND_ANY_CAP = 100
_LINES_SHOWN = 10
_QUICKEST_SCHEDULE = 4.5  # seconds; a quicker beat is more likely a retry's wait

_REMEDIES = {
    Pattern.NESTED_RETRIES: (
        "max_attempts",
        "retry in one layer only, with one cap, and turn the inner retries off",
    ),
    Pattern.IGNORED_RATE_LIMIT: ("retry_after_min", "obey Retry-After, and never wait less"),
    Pattern.OVERLAPPING_SENDS: (
        "claim_timeout",
        "do not send a job again while its last request is still out",
    ),
    Pattern.NO_BACKOFF: ("multiplier", "make each wait longer than the one before"),
    Pattern.NO_CAP: ("max_attempts", "give up after a fixed number of tries"),
    Pattern.RESUBMISSION_AFTER_SUCCESS: (
        "change_interval",
        "merge repeated requests for finished work into one follow-up",
    ),
}
_UNTIL = {
    "ongoing": "with no sign of giving up",
    "recovered": "and only a success ended them",
    "stopped": "before they stopped",
}


def diagnose(loop: Looping, thresholds: Thresholds) -> tuple[Finding, ...]:
    """Every pattern that the loop shows, most specific first."""
    run = loop.stretch.failures
    if not loop.stretch.repeats and (other := _no_retry(loop)):
        return (other,)
    if found := retry_patterns(loop, thresholds):
        return found
    evidence = f"the wait grows only to about {spoken(quantile(run.gaps, 0.9))}: {_failures(run)}"
    remedy = "max_delay", "let the wait go on growing"
    return (_finding(Pattern.NO_BACKOFF, evidence, run, remedy=remedy),)


def change_for(loop: Looping, findings: Sequence[Finding]) -> str:
    """Mend the cause, and then whatever turns it into a loop."""
    failures = loop.stretch.failures
    remedies = {found.remedy: found.setting for found in findings}
    if any(remedies.values()) and not loop.stretch.repeats:
        cause = causes.cause_of(failures) or causes.UNKNOWN
        if cause.lasts and loop.ending != "recovered":
            return f"{cause.mend}; do not send it again until then, since no wait will cure this"
        remedies = {cause.mend: None} | remedies
        if not (loop.identified or failures.of_messages):
            remedies[STOP_AT_THE_HOST.remedy] = STOP_AT_THE_HOST.setting
    return "; ".join(f"{words} ({name})" if name else words for words, name in remedies.items())


def retry_patterns(loop: Looping, thresholds: Thresholds) -> tuple[Finding, ...]:
    """The patterns in which one try causes the next."""
    stretch = loop.stretch
    found = list(_ignored_rate_limit(loop.rows))
    # Where requests may be different work, one that follows another is not known to be a resend.
    if loop.identified:
        found += _overlapping(loop.rows)
    if stretch.repeats:
        found.append(_resubmission(stretch.successes))
    run = longest_run(stretch.rows) if stretch.repeats else stretch.failures
    if not stretch.repeats or len(run) >= thresholds.fewest:
        nested = list(_nested(run))
        found += nested or _no_backoff(run)
        found += _no_cap(loop, run, thresholds, bool(nested))
    return tuple(sorted(found, key=lambda finding: list(Pattern).index(finding.pattern)))


def longest_run(rows: Rows) -> Rows:
    """The most failures that come with no success between them."""
    frame = rows.frame
    if not frame["succeeded"].any():
        return rows.where("failed")
    runs = frame.with_columns(run=frame["succeeded"].cum_sum()).filter("failed")
    return Rows(runs.filter(runs["run"] == runs["run"].mode().min()) if runs.height else runs)


def _no_retry(loop: Looping) -> Finding | None:
    """The pattern of a loop in which something other than a failure causes the next try."""
    rows = loop.stretch.failures
    cause = causes.cause_of(rows) or causes.UNKNOWN
    pattern, remedy = cause.pattern, cause.mend
    if pattern == Pattern.COMPETING_POLLERS:
        sign = "each because something else takes the updates of the same token"
    elif pattern == Pattern.REDIRECT_LOOP:
        sign = "each a redirect that the client followed to another"
    elif schedule := _schedule(loop):
        sign = schedule
        remedy += "; a timer sends the next one anyway, so no retry setting would help"
    elif _may_be_a_schedule(loop):
        sign = "at an even pace, and nothing shows that one causes the next"
        if not cause.lasts:
            remedy += "; if these are retries and not a schedule, also make the wait grow"
    else:
        return None
    return _finding(pattern, f"{_failures(rows)}, {sign}", rows, remedy=(None, remedy))


def _schedule(loop: Looping) -> str | None:
    """What shows that the requests would have been sent even if none had failed."""
    stretch, rows = loop.stretch, loop.stretch.failures
    period = rows.rhythm.period or (not rows.rhythm.bursts and rows.rhythm.beat) or 0
    if period < QUICKEST_TIMER or stretch.work or stretch.among:
        return None
    if traffic.is_probe(rows.first.url, rows.commonest("agent"), rows.commonest("message")):
        return "of a check or task that keeps its schedule"
    before = stretch.successes_before(6)
    if len(before) >= 4 and abs(before.seconds / (len(before) - 1) - period) <= 0.15 * period:
        return "at the same pace as the successes before them"
    return None


def _may_be_a_schedule(loop: Looping) -> bool:
    """A read or a message on a slow, even beat is far more often a poll than a retry."""
    rows = loop.stretch.failures
    if rows.retried or loop.stretch.among or (rows.rhythm.period or 0) < _QUICKEST_SCHEDULE:
        return False
    return rows.of_messages or (rows.first.method in READS and not loop.stretch.identified)


def _nested(run: Rows) -> Iterator[Finding]:
    # Several threads that each log the failure make bursts too.
    if (found := run.rhythm.bursts) and (run.retried or not run.of_messages):
        evidence = (
            f"{_failures(run)}, as {round(len(run) / found.size):,} bursts of {found.size}: "
            f"{spoken(found.inner)} apart within a burst, "
            f"{spoken(median(found.pauses))} between bursts"
        )
        yield _finding(Pattern.NESTED_RETRIES, evidence, run)


def _ignored_rate_limit(rows: Rows) -> Iterator[Finding]:
    if not (rows.has("retry_after") or Outcome.HTTP_429 in rows.sample("outcome")):
        return
    busy = (pl.col("status") == 503) & pl.col("retry_after").is_not_null()
    throttled = (pl.col("outcome") == Outcome.HTTP_429.value) | busy
    limited = rows.frame.head(-1).select(throttled.arg_true()).to_series().to_list()
    gaps, told, slack = rows.gaps, rows.told_waits, max(rows.blur, LATENCY)
    # Where the header is not logged, any wait of a second or more may be the one that it asked for.
    # A client that backs off has not ignored such a limit either.
    backs_off = rises(gaps[:8], rows.blur) and not rows.rhythm.bursts
    least = 0 if backs_off else _SHORTEST_RETRY_AFTER
    early = [n for n in limited if gaps[n] < (least if told[n] is None else told[n] - slack)]
    if len(early) < max(3, len(limited) / 2):
        return
    asked = [wait for index in early if (wait := told[index]) is not None]
    evidence = (
        f"{len(early):,} of {len(limited):,} rate-limited requests were followed by another after "
        f"a median {spoken(median(gaps[index] for index in early))}; "
    ) + (
        f"Retry-After asked for {spoken(median(asked))}"
        if asked
        else "no Retry-After is logged, but none can ask for so short a wait"
    )
    yield _finding(Pattern.IGNORED_RATE_LIMIT, evidence, rows, [index + 1 for index in early])


def _overlapping(rows: Rows) -> Iterator[Finding]:
    if not rows.has("duration"):
        return
    took, slack = rows.frame["duration"].fill_null(0).to_list(), max(rows.blur, 0.01)
    # Some logs stamp a request's start and some its end. This holds either way.
    early = [n for n, gap in enumerate(rows.gaps, 1) if gap + slack < min(took[n - 1], took[n])]
    if len(early) >= 2:
        evidence = (
            f"{len(early):,} requests left while the one before was still out; they took a "
            f"median {spoken(median(took[index] for index in early))}"
        )
        yield _finding(Pattern.OVERLAPPING_SENDS, evidence, rows, early)


def _no_backoff(run: Rows) -> Iterator[Finding]:
    waits, blur = run.gaps, run.blur
    if run.of_messages and run.frame["wait"].count() >= 8:  # gaps include the time to fail
        waits, blur = run.frame["wait"].drop_nulls().to_list(), 0.0
    first, later, grew = growth(waits, blur)
    if grew or (waits is run.gaps and run.rhythm.climbs):
        return
    if blur and later <= blur:
        first = later = run.rhythm.usual
    evidence = f"the wait does not grow: {spoken(first)} at first, {spoken(later)} later"
    unexplained = first >= _SHORTEST_RETRY_AFTER and not any(run.told_waits)
    if unexplained and run.commonest("outcome") == Outcome.HTTP_429:
        evidence += "; the log does not show whether a Retry-After asked for this wait"
    yield _finding(Pattern.NO_BACKOFF, evidence, run)


def _no_cap(loop: Looping, run: Rows, thresholds: Thresholds, nested: bool) -> Iterator[Finding]:
    stretch = loop.stretch
    if nested and not loop.identified:
        return  # each burst may have been a new piece of work that reached its cap
    # A run that stopped by itself had a cap, unless it was longer than anyone would set one.
    # Two capped layers explain a short run, and so does a cap that a success came before.
    longest = _BEYOND_ANY_CAP if loop.ending == "stopped" else thresholds.daily_failures
    if len(run) > longest or (loop.ending == "ongoing" and not nested):
        healthy = stretch.among or (0 if stretch.repeats else len(stretch.successes))
        among = f" and among {healthy:,} that succeeded" if healthy else ""
        yield _finding(Pattern.NO_CAP, f"{_failures(run)}{among}, {_UNTIL[loop.ending]}", run)


def _resubmission(repeats: Rows) -> Finding:
    first = repeats.first
    if repeats.has("payload") and repeats.frame["payload"].n_unique() == 1:
        same = "they all carried the same payload"
    elif first.work:
        same = "they were all the same job"
    else:
        same = "the log does not show whether the payload was the same"
    sent = f"{first.method} requests" if first.method else "runs"
    return _finding(
        Pattern.RESUBMISSION_AFTER_SUCCESS,
        f"{len(repeats):,} successful {sent} in {spoken(repeats.seconds)}, "
        f"a median {spoken(median(repeats.gaps))} apart; {same}",
        repeats,
        remedy=LIMIT_SUCCESSES if repeats.has("site") else None,
    )


def _failures(run: Rows) -> str:
    pairs = zip(run.sample("status"), run.sample("outcome"), strict=True)
    replies = Counter(status or outcome for status, outcome in pairs)
    # A task's exception has no status, and its cause says more than "unexpected" does.
    named = [str(reply) for reply, _ in replies.most_common(3) if reply != Outcome.UNEXPECTED]
    commonest = f" ({', '.join(named)})" if named else ""
    return f"{len(run):,} failures{commonest} in {spoken(run.seconds)}"


def _finding(
    pattern: Pattern,
    evidence: str,
    rows: Rows,
    shown_by: Sequence[int] = range(_LINES_SHOWN),
    remedy: tuple[str | None, str] | None = None,
) -> Finding:
    sources, lines = rows.frame["source"], rows.frame["line"]
    places = [(sources[n], lines[n]) for n in shown_by[:_LINES_SHOWN] if n < len(rows)]
    source = places[0][0]
    shown = tuple(line for name, line in places if name == source and line)
    return Finding(pattern, evidence, *(remedy or _REMEDIES[pattern]), source, shown)
