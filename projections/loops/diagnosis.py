"""Why a job loops: the pattern in its timing, the evidence, and the setting that stops it."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import StrEnum
from itertools import pairwise
from statistics import median

from retryledger.domain.outcomes import Outcome
from retryledger.domain.text import plural
from retryledger.domain.time import spoken
from retryledger.projections.loops.detection import SECOND, Looping, Thresholds
from retryledger.projections.submission import Submission

Rows = Sequence[Submission]

_POLITE_WAIT = 60.0  # after a 429 that names no wait of its own
_LONGER = 1.5  # a wait must grow by this factor to be told from jitter
_LARGEST_BURST = 12
_BURST_SAMPLE = 1000
_LINES_SHOWN = 10


class Pattern(StrEnum):
    """Most specific first, which is the order they are reported in."""

    NESTED_RETRIES = "nested_retries"
    IGNORED_RATE_LIMIT = "ignored_rate_limit"
    OVERLAPPING_SENDS = "overlapping_sends"
    NO_BACKOFF = "no_backoff"
    NO_CAP = "no_cap"
    RESUBMISSION_AFTER_SUCCESS = "resubmission_after_success"


_REMEDIES = {
    Pattern.NESTED_RETRIES: ("max_attempts", "one cap in one layer; turn the inner retries off"),
    Pattern.IGNORED_RATE_LIMIT: ("retry_after_min", "obey Retry-After, and never wait less"),
    Pattern.OVERLAPPING_SENDS: ("claim_timeout", "one claim at a time, outlasting the request"),
    Pattern.NO_BACKOFF: ("multiplier", "each wait grows, from base_delay up to max_delay"),
    Pattern.NO_CAP: ("max_attempts", "an episode of failures ends"),
    Pattern.RESUBMISSION_AFTER_SUCCESS: ("change_interval", "repeats merge into one follow-up"),
}


@dataclass(frozen=True)
class Finding:
    """One pattern, inferred from outcomes and timing: a log does not show the client's code."""

    pattern: Pattern
    evidence: str
    setting: str
    """The policy setting that stops it."""
    remedy: str
    source: str | None
    lines: tuple[int, ...]
    """The first lines of `source` that show it."""


def diagnose(loop: Looping, thresholds: Thresholds) -> tuple[Finding, ...]:
    """Every pattern that the loop shows, most specific first. There is always one."""
    _, rows, run, repeats = loop
    # Times in whole seconds can be a second off, which must not pass for a pattern.
    blur = 0.0 if any(row.at % SECOND for row in rows) else 1.0
    found = [*_ignored_rate_limit(rows, blur), *_overlapping(rows, blur)]
    if run:
        nested = list(_nested(run, blur))
        found += nested or _no_backoff(run, blur)
        # Two capped layers explain a short run, but not an endless one.
        if not nested or len(run) > thresholds.daily_failures:
            found += _no_cap(run)
    if repeats:
        found += _resubmission(repeats)
    return tuple(sorted(found, key=lambda finding: list(Pattern).index(finding.pattern)))


def _nested(run: Rows, blur: float) -> Iterator[Finding]:
    """Three or more bursts of one size, with a longer pause after each."""
    gaps = _gaps(run[:_BURST_SAMPLE])
    pauses = [
        index
        for index in range(1, len(gaps) - 1)
        if gaps[index] > _LONGER * max(gaps[index - 1], gaps[index + 1]) + blur
    ]
    sizes = Counter(later - earlier for earlier, later in pairwise(pauses))
    if not sizes:
        return
    size, regular = sizes.most_common(1)[0]
    # The first and last bursts have a pause on one side only, and a log may cut them short.
    covered = regular * size + min(size, pauses[0] + 1) + min(size, len(gaps) - pauses[-1])
    if size > min(_LARGEST_BURST, len(run) / 3) or covered < 0.9 * (len(gaps) + 1):
        return
    between = set(pauses)
    inner = median(gap for index, gap in enumerate(gaps) if index not in between)
    yield _finding(
        Pattern.NESTED_RETRIES,
        f"{_failures(run)}, as {round(len(run) / size):,} bursts of {size}: {spoken(inner)} apart "
        f"within a burst, {spoken(median(gaps[index] for index in pauses))} between bursts",
        run,
    )


def _ignored_rate_limit(rows: Rows, blur: float) -> Iterator[Finding]:
    limited = [
        (row, following)
        for row, following in pairwise(rows)
        if row.outcome == Outcome.HTTP_429 or (row.status == 503 and row.retry_after is not None)
    ]
    early = [
        (row, following)
        for row, following in limited
        if _gap(row, following) + blur
        < (_POLITE_WAIT if row.retry_after is None else row.retry_after)
    ]
    if len(early) < max(3, len(limited) / 2):
        return
    asked = [row.retry_after for row, _ in early if row.retry_after is not None]
    yield _finding(
        Pattern.IGNORED_RATE_LIMIT,
        f"{len(early):,} of {len(limited):,} rate-limited requests were sent again after a median "
        f"{spoken(median(_gap(*pair) for pair in early))}; "
        + (
            f"Retry-After asked for {spoken(median(asked))}"
            if asked
            else "no Retry-After is logged"
        ),
        [following for _, following in early],
    )


def _overlapping(rows: Rows, blur: float) -> Iterator[Finding]:
    # Some logs stamp a request's start and some its end. This holds either way.
    overlaps = [
        following
        for row, following in pairwise(rows)
        if _gap(row, following) + blur < min(row.duration or 0, following.duration or 0)
    ]
    if len(overlaps) >= 2:
        yield _finding(
            Pattern.OVERLAPPING_SENDS,
            f"{len(overlaps):,} requests left while the one before was still out; they took a "
            f"median {spoken(median(row.duration or 0 for row in overlaps))}",
            overlaps,
        )


def _no_backoff(run: Rows, blur: float) -> Iterator[Finding]:
    gaps = _gaps(run)
    first, later = median(gaps[:3]), median(gaps[len(gaps) // 2 :])
    if len(gaps) >= 4 and later <= _LONGER * first + blur:
        yield _finding(
            Pattern.NO_BACKOFF,
            f"the wait does not grow: {spoken(first)} at first, {spoken(later)} later",
            run,
        )


def _no_cap(run: Rows) -> Iterator[Finding]:
    yield _finding(
        Pattern.NO_CAP, f"{_failures(run)}, a median {spoken(median(_gaps(run)))} apart", run
    )


def _resubmission(repeats: Rows) -> Iterator[Finding]:
    payloads = {row.payload for row in repeats}
    if None in payloads:
        sent = "the log does not show whether the payload was the same"
    else:
        sent = f"they carried only {plural(len(payloads), 'distinct payload')}"
    yield _finding(
        Pattern.RESUBMISSION_AFTER_SUCCESS,
        f"{len(repeats):,} successful {repeats[0].method} requests in "
        f"{spoken(_gap(repeats[0], repeats[-1]))}, a median {spoken(median(_gaps(repeats)))} "
        f"apart; {sent}",
        repeats,
    )


def _failures(run: Rows) -> str:
    replies = Counter(str(row.status or row.outcome) for row in run)
    commonest = ", ".join(reply for reply, _ in replies.most_common(3))
    return f"{len(run):,} failures running ({commonest}) in {spoken(_gap(run[0], run[-1]))}"


def _finding(pattern: Pattern, evidence: str, shown_by: Rows) -> Finding:
    source = shown_by[0].source
    lines = (row.line for row in shown_by[:_LINES_SHOWN] if row.source == source)
    return Finding(pattern, evidence, *_REMEDIES[pattern], source, tuple(filter(None, lines)))


def _gap(earlier: Submission, later: Submission) -> float:
    return (later.at - earlier.at) / SECOND


def _gaps(rows: Rows) -> list[float]:
    return [_gap(*pair) for pair in pairwise(rows)]
