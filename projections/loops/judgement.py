"""The verdict on a stretch that passed the thresholds: a loop, or set aside with the reason.

Three things are asked of failures. Did the client behave? Did a machine make them? Were they one
piece of work?
"""

from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, replace
from itertools import groupby
from statistics import median

import polars as pl

from retryledger.domain.outcomes import Outcome
from retryledger.domain.time import DAY, spoken
from retryledger.domain.urls import ID, route
from retryledger.projections.loops import causes, traffic
from retryledger.projections.loops.rhythm import (
    LONGER,
    Rhythm,
    bursts,
    densest,
    growth,
    machine_rhythm,
    rises,
    starts_with_backoff,
)
from retryledger.projections.loops.stretches import Rows, Stretch
from retryledger.projections.loops.thresholds import READS, Thresholds, fewest_failures
from retryledger.projections.loops.verdicts import Ending, Excuse
from retryledger.projections.submission import CALL, DEFAULT_KIND, SECOND, is_url

_MOSTLY = 0.8
_BATCH_OF_A_PAGE, _BATCH_OF_A_PROGRAM = 100, 1000  # more failures than one batch of work explains
_SLOWEST_REFUSAL = 3.0  # seconds that a job takes to fail, short of a timeout
_QUICKEST_WAIT = 0.25  # seconds; a quicker beat may be only the time that each call takes
_PAGE_LOAD = 5 * SECOND


@dataclass(frozen=True)
class Looping:
    stretch: Stretch
    rows: Rows
    """The stretch, and the success that ended it."""
    rhythm: Rhythm
    ending: Ending
    identified: bool
    suspected: bool
    patience: float = 0.0
    """The seconds of quiet after which it is over."""


@dataclass(frozen=True)
class Excused:
    stretch: Stretch
    code: Excuse
    reason: str
    change: str | None = None


class Judge:
    """Judges the stretches of one frame. `end` is when the record ends."""

    def __init__(
        self, frame: pl.DataFrame, thresholds: Thresholds, end: int, broken_clocks: Collection[str]
    ) -> None:
        self._frame, self._thresholds = frame, thresholds
        self._end, self._broken_clocks = end, broken_clocks

    def judge(self, stretch: Stretch) -> Looping | Excused:
        first = stretch.rows.first
        if first.source is not None and (
            stretch.rows.end == 0 or first.source in self._broken_clocks
        ):
            why = "has no times" if stretch.rows.end == 0 else "has a broken clock"
            return Excused(stretch, Excuse.NO_CLOCK, f"the log {why}, so it shows no rhythm")
        return self._successes(stretch) if stretch.repeats else self._failures(stretch)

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
        if traffic.names_a_page(first.url) and (rhythm := _rhythm(rows)):
            return self._loop(stretch, rhythm, suspected=True)
        return Excused(
            stretch,
            Excuse.UNKNOWN_WORK,
            "they succeeded, and nothing shows that they were the same work",
        )

    def _failures(self, stretch: Stretch) -> Looping | Excused:
        rows = stretch.failures
        named = stretch.identified and rows.first.work is not None
        fewest = fewest_failures(self._thresholds)
        found = None if named else densest(rows.gaps, rows.blur, rows.program, fewest)
        rhythm = found[2] if found else None
        if found:
            stretch = stretch.narrowed(found[0], found[1])
            rows = stretch.failures
        # However well each of two pollers behaves, they go on until one of them is stopped.
        if causes.pollers_compete(rows):
            return self._loop(stretch, rhythm or _any_rhythm(rows))
        if excused := _waited(stretch):
            return excused
        counts_up = _counts_up(rows, fewest)
        works = None if stretch.identified or (counts_up and rows.has("message")) else _works(rows)
        if works is not None:
            return self._several_works(stretch, works, rhythm)
        if excused := self._backed_off(stretch):
            return excused
        if named or (rhythm is None and (counts_up or self._is_a_flood(rows))):
            return self._loop(stretch, _any_rhythm(rows))
        # A page that names a file several times asks for it in bursts.
        asset = traffic.is_asset(rows.first) and not rows.program
        if asset and (not rhythm or rhythm.burst > 1 or self._follows_pages(rows)):
            reason = "a browser asks for this missing file on each page view"
            change = "add the file, or take it out of the page"
            return Excused(stretch, Excuse.MISSING_ASSET, reason, change)
        if rhythm is None:
            return _irregular(stretch)
        return (self._by_words if rows.has("message") else self._by_identity)(stretch, rhythm)

    def _by_words(self, stretch: Stretch, rhythm: Rhythm) -> Looping | Excused:
        """A machine wrote these messages. A few quick ones may still be no more than a blip."""
        rows = stretch.failures
        waits = rhythm.timed or (rhythm.period or 0) >= _QUICKEST_WAIT
        if not (waits or rows.retried) and len(rows) < _BATCH_OF_A_PAGE:
            reason = "they came all at once, as when a batch of different work fails"
            return Excused(stretch, Excuse.UNKNOWN_WORK, reason, causes.mend(rows))
        found = bursts(rows.gaps, rows.blur)
        few = len(rows) <= self._thresholds.daily_failures
        if few and found and max(found.pauses) > 5 * min(found.pauses):
            return _irregular(stretch)
        return self._loop(stretch, rhythm)

    def _is_a_flood(self, rows: Rows) -> bool:
        """Whether a message comes more often in minutes than a day allows, whatever its rhythm."""
        seconds = self._thresholds.gap if rows.retried else 60
        return rows.has("message") and rows.more_than(self._thresholds.daily_failures, seconds)

    def _backed_off(self, stretch: Stretch) -> Excused | None:
        rows, allowed = stretch.failures, self._thresholds.daily_failures
        gaps = rows.gaps
        if rows.more_than(allowed, DAY) or len(gaps) < 3 or bursts(gaps, rows.blur):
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

    def _several_works(
        self, stretch: Stretch, works: pl.Series, rhythm: Rhythm | None
    ) -> Looping | Excused:
        """Failures that the log shows to be several tasks, calls, payloads or ids in a path.

        A new task, or a message's new subject, is new work. The others may be one loop, which
        makes a new call each time round, or puts a new nonce in each request.
        """
        rows, count = stretch.failures, works.n_unique()
        sample = works.head(3000).to_list()
        if not rows.has("message") and (works.name == "payload" or sample[0].startswith(CALL)):
            turns = [len(list(same)) for _, same in groupby(sample)]
            size, regular = Counter(turns).most_common(1)[0]
            one_at_a_time = len(turns) <= 1.1 * len(set(sample))
            if one_at_a_time and size > 1 and regular * size >= 0.7 * len(sample):
                words = f"in calls of {size} tries, one after another"
                return self._loop(stretch, Rhythm(words, True), identified=False)
            if rhythm and (
                _one_caller_in_bursts(rows, rhythm, count)
                if rows.has("wait") and works.name == "work"
                else self._outlasts_a_batch(stretch)
            ):
                return self._loop(stretch, rhythm, identified=False)
        return Excused(
            stretch,
            Excuse.DIFFERENT_WORK,
            f"the failures belong to {count:,} different pieces of work, "
            f"none tried more than {_times(int(works.unique_counts().sort()[-1]))}",
        )

    def _outlasts_a_batch(self, stretch: Stretch) -> bool:
        """Whether ever new requests fail for longer than a list of work that meets an outage."""
        rows = stretch.failures
        if rows.has("site") and median(rows.gaps) <= 1:  # one line of a program comes straight back
            return len(rows) >= 2 * self._thresholds.failures
        long = len(rows) > self._thresholds.daily_failures and rows.seconds >= 60
        return (long or len(rows) >= _BATCH_OF_A_PAGE) and not _at_the_usual_pace(stretch)

    def _by_identity(self, stretch: Stretch, rhythm: Rhythm) -> Looping | Excused:
        """A machine sent these. What is left to ask is whether they were one piece of work."""
        rows = stretch.failures
        first = rows.first
        if stretch.identified or traffic.names_a_page(first.url):
            return self._loop(stretch, rhythm)
        reads, record = first.method in READS, traffic.names_a_record(first.url)
        shared = not reads and (not is_url(first.url) or traffic.is_shared_endpoint(first.url))
        busy = shared or (not reads and stretch.job["succeeded"].sum() >= 3)
        if (busy or not rhythm.timed) and _at_the_usual_pace(stretch):
            reason = "the failures kept the pace of the successes before them, as in an outage"
            return Excused(stretch, Excuse.UNKNOWN_WORK, reason)
        if reads or (rhythm.timed and not (shared and _like_a_batch(rows, rhythm))):
            one = not shared
        # With no timer, a run of writes looks the same as a batch of different work.
        elif busy and len(rows) < (_BATCH_OF_A_PROGRAM if rows.program else _BATCH_OF_A_PAGE):
            doubt = "the endpoint serves many jobs" if is_url(first.url) else "no ids are logged"
            reason = f"{doubt}, and nothing shows that these failures were the same work"
            return Excused(stretch, Excuse.UNKNOWN_WORK, reason)
        else:
            one = (record or not rows.program) and not busy
        # A rate limit refuses every call of a client alike, whoever each is for.
        limited = (
            not (reads or route(first.url).endswith(ID))
            and rows.commonest("outcome") == Outcome.HTTP_429
        )
        return self._loop(stretch, rhythm, identified=one and not limited)

    def _loop(
        self, stretch: Stretch, rhythm: Rhythm, *, identified: bool = True, suspected: bool = False
    ) -> Looping:
        rows = stretch.rows
        identified = identified and not rows.has("message")
        gaps = sorted(rows.gaps[-200:]) or [0.0]
        in_step = 3 * gaps[len(gaps) * 9 // 10] + rows.blur + 1
        # A loop that has paused before may only be pausing again when the log ends.
        patience = max(in_step, 1.5 * max(rows.gaps, default=0))
        following = stretch.job.slice(stretch.stop, 1)
        ending: Ending = "stopped"
        if not stretch.repeats and following["succeeded"].any():
            if stretch.work or following["at"][0] - rows.end <= in_step * SECOND:
                ending = "recovered"
                rows = Rows(stretch.job.slice(stretch.start, len(rows) + 1))
        elif self._end - rows.end <= patience * SECOND:
            ending = "ongoing"
        if rhythm.period and stretch.rows.seconds > 60 + 10 * rhythm.period * len(stretch.rows):
            rhythm = replace(rhythm, words=f"{rhythm.words}, with pauses")
        suspected = suspected or not identified or stretch.among > 0
        return Looping(stretch, rows, rhythm, ending, identified, suspected, patience)

    def _follows_pages(self, rows: Rows) -> bool:
        """Whether most of these requests came each with a page view of its own."""
        pages = self._frame.select("client", "url", "at")
        if self._thresholds.per_client:
            pages = pages.filter(pl.col("client").eq_missing(rows.first.client))
        pages = pages.filter(~pl.col("url").cast(pl.String).str.contains(traffic.ASSET))
        views = (
            rows.frame.select("at")
            .join_asof(
                pages.select(view="at").sort("view"),
                left_on="at",
                right_on="view",
                tolerance=_PAGE_LOAD,
            )["view"]
            .drop_nulls()
        )
        # Times in whole seconds, and a page that names a file twice, put several on one view.
        return len(views) >= len(rows) / 2 and views.n_unique() >= len(rows) / 8


def _waited(stretch: Stretch) -> Excused | None:
    rows = stretch.failures
    if not any(rows.told_waits):
        return None
    # Among concurrent callers, a failure's retry is the next row of the same call.
    due: dict[str | None, int] = {}
    told, early = [], 0
    for at, work, wait in zip(rows.frame["at"], rows.frame["work"], rows.told_waits, strict=True):
        if (until := due.pop(work, None)) is not None:
            early += at + max(rows.blur, 0.05) * SECOND < until
        if wait:
            due[work] = at + round(wait * SECOND)
            told.append(wait)
    # An SDK's last try is followed by no wait, so it says nothing either way.
    tries = len(rows) - (rows.frame["wait"].null_count() if rows.has("wait") else 0)
    if len(told) - early < _MOSTLY * max(tries, len(rows) / 2):
        return None
    reason = f"the client waited as it was told, a median {spoken(median(told))}"
    return Excused(stretch, Excuse.WAITED_AS_TOLD, reason)


def _works(rows: Rows) -> pl.Series | None:
    """The ids or payloads of the rows, if most have one and they are not all the same."""
    works = rows.frame["work" if rows.has("work") else "payload"].drop_nulls()
    return works if works.n_unique() > 1 and len(works) >= len(rows) / 2 else None


def _counts_up(rows: Rows, fewest: int) -> bool:
    """Whether the client's own count of its tries shows a long run of them."""
    attempts = rows.frame["attempt"].drop_nulls()
    return attempts.n_unique() >= fewest and (attempts.diff() == 1).sum() >= len(attempts) / 2


def _differ(stretch: Stretch, allowed: int) -> bool:
    """Whether the log shows that repeated successes were different work."""
    rows = stretch.successes
    if not stretch.identified:
        return any(map(rows.has, ("work", "payload", "site")))
    payloads = rows.frame["payload"]
    return not payloads.has_nulls() and int(payloads.unique_counts().sort()[-1]) <= allowed


def _one_caller_in_bursts(rows: Rows, rhythm: Rhythm, calls: int) -> bool:
    """Pairing up calls is a guess, which two layers of retries upset. The gaps may still tell."""
    found = bursts(rows.gaps, rows.blur)
    if found is None:
        return False
    # Callers that fail together come back together, so each of them is in several bursts.
    side_by_side = found.inner < 0.05 * median(found.pauses) and calls < 0.6 * len(rows)
    return rhythm.timed and not side_by_side


def _rhythm(rows: Rows) -> Rhythm | None:
    return machine_rhythm(rows.gaps, rows.blur, rows.program)


def _any_rhythm(rows: Rows) -> Rhythm:
    """For work that is known to be the same, and so needs no rhythm to show it."""
    return _rhythm(rows) or Rhythm(f"a median {spoken(median(rows.gaps))} apart", False)


def _like_a_batch(rows: Rows, rhythm: Rhythm) -> bool:
    """A worker that takes one failing job after another, or several at once, has a rhythm too."""
    if rhythm.burst > 1:
        return rhythm.together or rhythm.burst == 2
    return len(rows) < _BATCH_OF_A_PAGE and median(rows.gaps) < _SLOWEST_REFUSAL


def _at_the_usual_pace(stretch: Stretch) -> bool:
    """Whether the job was sent about as often while it was succeeding, just before."""
    before = Rows(stretch.job.slice(0, stretch.start).tail(20)).where("succeeded")
    rows = stretch.failures
    if len(before) < 5 or starts_with_backoff(rows.gaps, rows.blur):
        return False
    usual = (rows.start - before.start) / SECOND / len(before)
    return (rows.seconds + rows.blur) / len(rows.gaps) >= usual / 2


def _irregular(stretch: Stretch) -> Excused:
    rows = stretch.failures
    gaps = f"the gaps are irregular ({spoken(min(rows.gaps))} to {spoken(max(rows.gaps))})"
    if rows.first.method == "GET" and (found := bursts(rows.gaps, rows.blur)):
        return Excused(
            stretch,
            Excuse.PAGE_VIEWS,
            f"they come {found.size} at a time and at odd times, as when a page fetches this on "
            "each view",
            f"nothing retries, so {causes.mend(rows) or 'mend that fetch, or the route it calls'}",
        )
    if rows.program or rows.has("message"):
        reason = f"{gaps}, so nothing shows that one is the retry of another"
    else:
        reason = f"{gaps}, as when a person reloads a page or tries again"
    return Excused(stretch, Excuse.NO_RHYTHM, reason, causes.mend(rows))


def _times(count: int) -> str:
    return "once" if count == 1 else f"{count:,} times"
