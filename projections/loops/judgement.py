"""The verdict on a stretch that passed the thresholds: a loop, or set aside with the reason."""

from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from statistics import median

import polars as pl

from retryledger.domain.time import DAY, spoken
from retryledger.projections.loops import traffic
from retryledger.projections.loops.frames import FAILED
from retryledger.projections.loops.rhythm import (
    LONGER,
    Rhythm,
    bursts,
    growth,
    rises,
)
from retryledger.projections.loops.spells import machine_part, rhythm_of, without_strays
from retryledger.projections.loops.stretches import Rows, Stretch
from retryledger.projections.loops.thresholds import READS, Thresholds, fewest_failures
from retryledger.projections.loops.verdicts import Ending, Excuse
from retryledger.projections.loops.waits import told_waits
from retryledger.projections.submission import CALL, DEFAULT_KIND, SECOND, is_url

_MOSTLY = 0.8
_BATCH_OF_A_PAGE, _BATCH_OF_A_PROGRAM = 100, 1000  # more failures than one batch of work explains
_SLOWEST_REFUSAL = 3.0  # seconds that a job takes to fail, short of a timeout
_FIRST_WAITS = 16  # a backoff reaches its ceiling within so many
_PAGE_LOAD = 5 * SECOND


@dataclass(frozen=True)
class Looping:
    stretch: Stretch
    rows: Rows
    """The stretch, and the success that ended it."""
    rhythm: str
    ending: Ending
    identified: bool
    suspected: bool


@dataclass(frozen=True)
class Excused:
    stretch: Stretch
    code: Excuse
    reason: str


class Judge:
    """Judges the stretches of one frame."""

    def __init__(
        self, frame: pl.DataFrame, thresholds: Thresholds, broken_clocks: Collection[str] = ()
    ) -> None:
        self._frame, self._thresholds, self._broken_clocks = frame, thresholds, broken_clocks

    def judge(self, stretch: Stretch) -> Looping | Excused:
        first = stretch.rows.first
        if first.source is not None and (
            stretch.rows.end == 0 or first.source in self._broken_clocks
        ):
            why = "has no times" if stretch.rows.end == 0 else "has a broken clock"
            return Excused(stretch, Excuse.NO_CLOCK, f"the log {why}, so it shows no rhythm")
        if stretch.repeats:
            return self._successes(stretch)
        if not stretch.identified:
            stretch = without_strays(stretch, fewest_failures(self._thresholds))
        if excused := self._waited(stretch):
            return excused
        if stretch.identified and first.work:
            return self._backed_off(stretch) or self._loop(stretch, _any_rhythm(stretch.failures))
        if not stretch.identified and (verdict := self._several_works(stretch)):
            return verdict
        return self._backed_off(stretch) or self._by_rhythm(stretch)

    def _successes(self, stretch: Stretch) -> Looping | Excused:
        rows = stretch.successes
        first = rows.first
        if _differ(stretch, self._thresholds.daily_successes):
            return Excused(stretch, Excuse.DIFFERENT_WORK, "each success was different work")
        if first.method is None and (is_url(first.url) or first.kind == DEFAULT_KIND):
            return Excused(
                stretch,
                Excuse.UNKNOWN_WORK,
                "they succeeded by a method that is not logged, which may be polling; "
                "if one job was sent again, pass --method POST --key url",
            )
        if stretch.identified:
            return self._loop(stretch, _any_rhythm(rows), suspected=not rows.has("payload"))
        if traffic.names_a_page(first.url) and (rhythm := rhythm_of(rows)):
            return self._loop(stretch, rhythm, suspected=True)
        return Excused(
            stretch,
            Excuse.UNKNOWN_WORK,
            "they succeeded, and nothing shows that they were the same work",
        )

    def _waited(self, stretch: Stretch) -> Excused | None:
        rows = stretch.failures
        if not (rows.has("retry_after") or rows.has("wait")):
            return None
        # Among concurrent callers, a failure's retry is the next row of the same call.
        due: dict[str | None, int] = {}
        told, obeyed, early = [], 0, 0
        for at, work, wait in zip(
            rows.frame["at"], rows.frame["work"], told_waits(rows), strict=True
        ):
            if (until := due.pop(work, None)) is not None:
                early += at + max(rows.blur, 0.05) * SECOND < until
            if wait:
                due[work] = at + round(wait * SECOND)
                told.append(wait)
        obeyed = len(told) - early
        # An SDK's last try is followed by no wait, so it says nothing either way.
        tries = len(rows) - (rows.frame["wait"].null_count() if rows.has("wait") else 0)
        if not told or obeyed < _MOSTLY * max(tries, len(rows) / 2):
            return None
        reason = f"the client waited as it was told, a median {spoken(median(told))}"
        return Excused(stretch, Excuse.WAITED_AS_TOLD, reason)

    def _backed_off(self, stretch: Stretch) -> Excused | None:
        rows, allowed = stretch.failures, self._thresholds.daily_failures
        at = rows.frame["at"]
        if any(b - a < DAY * SECOND for a, b in zip(at, at.slice(allowed), strict=False)):
            return None
        gaps = rows.gaps
        if len(gaps) < 3 or bursts(gaps, rows.blur):
            return None
        # A backoff grows from its first waits. Many tries at one pace are none, whatever follows.
        if (
            max(gaps[: self._thresholds.failures - 1]) <= LONGER * gaps[0] + rows.blur
            and len(gaps) >= 7
        ):
            return None
        # Jitter can shorten one wait a lot. With an id, nobody else can have made the gaps.
        if not (growth(gaps, rows.blur)[2] if rows.first.work else rises(gaps, rows.blur)):
            return None
        return Excused(
            stretch,
            Excuse.BACKED_OFF,
            f"the waits grow, from {spoken(gaps[0])} to {spoken(max(gaps))}, "
            f"and stay within {allowed} tries a day",
        )

    def _several_works(self, stretch: Stretch) -> Looping | Excused | None:
        """Failures in a row that the log shows to be several calls, tasks or payloads."""
        rows = stretch.failures
        column = "work" if rows.has("work") else "payload"
        works = rows.frame[column].drop_nulls()
        count = works.n_unique()
        if count < 2 or len(works) < len(rows) / 2:
            return None
        sample = works.head(3000).to_list()
        if column == "payload" or sample[0].startswith(CALL):
            # An outer loop makes a new call each time round, and a body may hold a timestamp.
            turns = [len(list(same)) for _, same in groupby(sample)]
            size, regular = Counter(turns).most_common(1)[0]
            one_at_a_time = len(turns) <= 1.1 * len(set(sample))
            if one_at_a_time and size > 1 and regular * size >= 0.7 * len(sample):
                rhythm = Rhythm(f"in calls of {size} tries, one after another", True)
                return self._loop(stretch, rhythm, identified=False)
            if rows.has("wait") and (found := _one_caller_in_bursts(rows, count)):
                return self._loop(stretch, found, identified=False)
        return Excused(
            stretch,
            Excuse.DIFFERENT_WORK,
            f"the failures belong to {count:,} different pieces of work, "
            f"none tried more than {_times(int(works.unique_counts().sort()[-1]))}",
        )

    def _by_rhythm(self, stretch: Stretch) -> Looping | Excused:
        rows = stretch.failures
        first = rows.first
        program = traffic.is_program(first, rows.commonest("agent"))
        found = machine_part(stretch, fewest_failures(self._thresholds))
        asset = traffic.is_asset(first) and not program
        # A page that names a file several times asks for it in bursts.
        if asset and (not found or found[1].burst > 1 or self._follows_pages(found[0].failures)):
            reason = "a browser asks for this missing file on each page view"
            return Excused(stretch, Excuse.MISSING_ASSET, reason)
        if found is None:
            return Excused(stretch, Excuse.NO_RHYTHM, _irregular(rows, program))
        return self._by_identity(*found, program)

    def _by_identity(self, stretch: Stretch, rhythm: Rhythm, program: bool) -> Looping | Excused:
        """A machine sent these. What is left to ask is whether they were one piece of work."""
        first = stretch.rows.first
        if stretch.identified or traffic.names_a_page(first.url):
            return self._loop(stretch, rhythm)
        reads = first.method in READS
        shared = not reads and (not is_url(first.url) or traffic.is_shared_endpoint(first.url))
        busy = shared or (not reads and stretch.job["succeeded"].sum() >= 3)
        if (busy or not rhythm.timed) and _at_the_usual_pace(stretch):
            reason = "the failures kept the pace of the successes before them, as in an outage"
            return Excused(stretch, Excuse.UNKNOWN_WORK, reason)
        if reads or (rhythm.timed and not (shared and _like_a_batch(stretch.failures, rhythm))):
            return self._loop(stretch, rhythm, identified=not shared)
        # With no timer, a run of writes looks the same as a batch of different work.
        if busy and len(stretch.failures) < (_BATCH_OF_A_PROGRAM if program else _BATCH_OF_A_PAGE):
            doubt = "the endpoint serves many jobs" if is_url(first.url) else "no ids are logged"
            reason = f"{doubt}, and nothing shows that these failures were the same work"
            return Excused(stretch, Excuse.UNKNOWN_WORK, reason)
        named = traffic.names_a_record(first.url) or not program
        return self._loop(stretch, rhythm, identified=named and not busy)

    def _loop(
        self, stretch: Stretch, rhythm: Rhythm, *, identified: bool = True, suspected: bool = False
    ) -> Looping:
        rows = stretch.rows
        gaps = sorted(rows.gaps[-200:]) or [0.0]
        in_step = (3 * gaps[len(gaps) * 9 // 10] + rows.blur + 1) * SECOND
        following = stretch.job.slice(stretch.stop, 1)
        ending: Ending = "stopped"
        if not stretch.repeats and following["succeeded"].any():
            if stretch.work or following["at"][0] - rows.end <= in_step:
                ending = "recovered"
                rows = Rows(stretch.job.slice(stretch.start, len(rows) + 1))
        # A loop that has paused before may only be pausing again when the log ends.
        elif self._end - rows.end <= max(in_step, 1.5 * max(rows.gaps, default=0) * SECOND):
            ending = "ongoing"
        return Looping(stretch, rows, rhythm.words, ending, identified, suspected or not identified)

    def _follows_pages(self, rows: Rows) -> bool:
        """Whether most of these requests came each with a page view of its own."""
        pages = self._pages.get((rows.first.client if self._thresholds.per_client else None,))
        if pages is None:
            return False
        at = rows.frame["at"]
        views = pages["at"].gather(pages["at"].search_sorted(at, "right").clip(1) - 1)
        near = views.filter((at - views).abs() <= _PAGE_LOAD)
        # Times in whole seconds, and a page that names a file twice, put several on one view.
        return len(near) >= len(at) / 2 and near.n_unique() >= len(at) / 8

    @cached_property
    def _pages(self) -> dict[tuple[object, ...], pl.DataFrame]:
        """When each client asked for something other than an asset."""
        frame = self._frame
        urls = frame["url"].unique()
        asset = pl.col("url").is_in(
            urls.filter(urls.cast(pl.String).str.contains(traffic.ASSET)).implode()
        )
        if not self._thresholds.per_client:
            frame = frame.with_columns(client=None)
        missing = frame.select("client", "url", "outcome").filter(asset, FAILED)
        clients = (
            missing.group_by("client")
            .len()
            .filter(pl.col("len") >= fewest_failures(self._thresholds))
        )
        pages = frame.select("client", "url", "at").filter(~asset)
        pages = pages.join(clients, "client", "semi", nulls_equal=True).sort("at")
        return pages.select("client", "at").partition_by("client", as_dict=True)

    @cached_property
    def _end(self) -> int:
        return int(self._frame.select(pl.max("at")).item())


def _differ(stretch: Stretch, allowed: int) -> bool:
    """Whether the log shows that repeated successes were different work."""
    rows = stretch.successes
    if not stretch.identified:
        return rows.has("work") or rows.has("payload")
    payloads = rows.frame["payload"]
    return not payloads.has_nulls() and int(payloads.unique_counts().sort()[-1]) <= allowed


def _one_caller_in_bursts(rows: Rows, calls: int) -> Rhythm | None:
    """Pairing up calls is a guess, which two layers of retries upset. The gaps may still tell."""
    found = bursts(rows.gaps, rows.blur)
    if found is None:
        return None
    # Callers that fail together come back together, so each of them is in several bursts.
    side_by_side = found.inner < 0.05 * median(found.pauses) and calls < 0.6 * len(rows)
    rhythm = rhythm_of(rows)
    return rhythm if rhythm and rhythm.timed and not side_by_side else None


def _any_rhythm(rows: Rows) -> Rhythm:
    """For work that is known to be the same, and so needs no rhythm to show it."""
    return rhythm_of(rows) or Rhythm(f"a median {spoken(median(rows.gaps))} apart", False)


def _like_a_batch(rows: Rows, rhythm: Rhythm) -> bool:
    """A worker that takes one failing job after another, or several at once, has a rhythm too."""
    if rhythm.burst > 1:
        return rhythm.together or rhythm.burst == 2
    return len(rows) < _BATCH_OF_A_PAGE and median(rows.gaps) < _SLOWEST_REFUSAL


def _at_the_usual_pace(stretch: Stretch) -> bool:
    """Whether the job was sent about as often while it was succeeding, just before."""
    before = Rows(stretch.job.slice(0, stretch.start).tail(20)).where("succeeded")
    rows = stretch.failures
    # Waits that grow step by step from the first failure are a retry layer's, not the usual work's.
    if len(before) < 5 or rises(rows.gaps[:_FIRST_WAITS], rows.blur):
        return False
    usual = (rows.start - before.start) / SECOND / len(before)
    return (rows.seconds + rows.blur) / len(rows.gaps) >= usual / 2


def _irregular(rows: Rows, program: bool) -> str:
    gaps = f"the gaps are irregular ({spoken(min(rows.gaps))} to {spoken(max(rows.gaps))})"
    if program:
        return f"{gaps}, so nothing shows that one request is the retry of another"
    return f"{gaps}, as when a person reloads or tries again"


def _times(count: int) -> str:
    return "once" if count == 1 else f"{count:,} times"
