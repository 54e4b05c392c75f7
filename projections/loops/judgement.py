"""The verdict on a stretch that passed the thresholds.

Failures are a loop unless one of these excuses them: the client waited as it was told, they were
different work, it backed off, a page asks for a missing file, no machine made them, or they may be
a batch of work that met an outage. Successes are a loop only if they are shown to be the same work.
"""

from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property
from statistics import median
from typing import NamedTuple

import polars as pl

from retryledger.domain.time import DAY, spoken
from retryledger.domain.urls import ID, route
from retryledger.projections.loops import causes, traffic
from retryledger.projections.loops.rhythm import (
    LATENCY,
    LONGER,
    QUICKEST_TIMER,
    growth,
    machine_part,
    quantile,
    rises,
)
from retryledger.projections.loops.rows import Rows
from retryledger.projections.loops.stretches import Stretch
from retryledger.projections.loops.thresholds import READS, Thresholds
from retryledger.projections.loops.verdicts import LIMIT_SUCCESSES, Ending, Excuse
from retryledger.projections.submission import CALL, DEFAULT_KIND, SECOND, is_url

_LARGEST_BATCH = 100  # failures; a program may make ten times as many within a minute
_SLOWEST_REFUSAL = 3.0  # seconds that a job takes to fail, short of a timeout
_QUICKEST_WAIT = 0.25  # seconds; an even beat that is slower is more than each call takes


class Excused(NamedTuple):
    code: Excuse
    reason: str
    change: str | None = None


@dataclass(frozen=True)
class Looping:
    stretch: Stretch
    identified: bool
    """Its requests can be taken as one piece of work."""
    end: int
    """When the record ends."""

    @cached_property
    def _in_step(self) -> float:
        rows = self.stretch.rows
        return 3 * quantile(rows.gaps[-200:], 0.9) + rows.blur + 1

    @cached_property
    def patience(self) -> float:
        """The seconds of quiet after which it is over. A loop that has paused may pause again."""
        return max(self._in_step, 1.5 * max(self.stretch.rows.gaps))

    @cached_property
    def ending(self) -> Ending:
        stretch, last = self.stretch, self.stretch.rows.end
        following = stretch.job.slice(stretch.stop, 1)
        if not stretch.repeats and following["succeeded"].any():
            soon = following["at"][0] - last <= self._in_step * SECOND
            return "recovered" if soon or stretch.work else "stopped"
        return "ongoing" if self.end - last <= self.patience * SECOND else "stopped"

    @cached_property
    def rows(self) -> Rows:
        """The stretch, and the success that ended it."""
        own = self.stretch
        recovered = self.ending == "recovered"
        return Rows(own.job.slice(own.start, len(own.rows) + 1)) if recovered else own.rows


@dataclass(frozen=True)
class Judge:
    """Judges the stretches of one frame."""

    frame: pl.DataFrame
    thresholds: Thresholds
    end: int
    broken_clocks: Collection[str]

    def judge(self, stretch: Stretch) -> Looping | Excused:
        source = stretch.rows.first.source
        if source is not None and (stretch.rows.end == 0 or source in self.broken_clocks):
            why = "has no times" if stretch.rows.end == 0 else "has a broken clock"
            return Excused(Excuse.NO_CLOCK, f"the log {why}, so it shows no rhythm")
        if stretch.repeats:
            return self._unproven(stretch) or Looping(stretch, True, self.end)
        part = self._machine_part(stretch)
        many = stretch.failures.more_than(self.thresholds.daily_failures, DAY)
        stretch = stretch.narrowed(*part) if part else stretch
        # However well each of two pollers behaves, they go on until one of them is stopped.
        if causes.pollers_compete(stretch.failures):
            return Looping(stretch, not stretch.rows.of_messages, self.end)
        return (
            _waited_as_told(stretch.failures)
            or self._different_work(stretch, bool(part))
            or (None if many else self._backed_off(stretch.failures))
            or self._missing_asset(stretch.failures, bool(part))
            or self._by_chance(stretch, bool(part))
            or self._batch(stretch)
            or Looping(stretch, _is_one_work(stretch), self.end)
        )

    def _unproven(self, stretch: Stretch) -> Excused | None:
        """Why repeated successes are not known to be one piece of work sent again."""
        rows, first = stretch.successes, stretch.successes.first
        if _successes_differ(stretch, self.thresholds.daily_successes):
            return Excused(Excuse.DIFFERENT_WORK, "each success was different work")
        if first.method in READS:
            return Excused(
                Excuse.REPEATED_SUCCESS,
                f"the same read succeeded each time, a median {spoken(median(rows.gaps))} apart",
                f"if that is too often, {LIMIT_SUCCESSES.remedy} ({LIMIT_SUCCESSES.setting})",
            )
        if first.method is None and (is_url(first.url) or first.kind == DEFAULT_KIND):
            return Excused(
                Excuse.UNKNOWN_WORK,
                "they succeeded by a method that is not logged, which may be polling; "
                "if one job was sent again, pass --method POST --key url",
            )
        if stretch.identified or (traffic.names_a_page(first.url) and self._rhythmic_part(rows)):
            return None
        reason = "they succeeded, and nothing shows that they were the same work"
        return Excused(Excuse.UNKNOWN_WORK, reason)

    def _machine_part(self, stretch: Stretch) -> tuple[int, int] | None:
        """The first and last failure that a machine made. Some need no rhythm to show it."""
        rows = stretch.failures
        whole = 0, len(rows) - 1
        if stretch.identified and rows.first.work:
            return whole
        if part := self._rhythmic_part(rows):
            return part
        return whole if self._counts_up(rows) or self._floods(rows) else None

    def _rhythmic_part(self, rows: Rows) -> tuple[int, int] | None:
        return machine_part(rows.gaps, rows.rhythm, rows.program, self.thresholds.fewest)

    def _counts_up(self, rows: Rows) -> bool:
        """Whether the client's own count of its tries shows a long run of them."""
        tries = rows.frame["attempt"].drop_nulls()
        if tries.n_unique() < self.thresholds.fewest:
            return False
        return (tries.diff() == 1).sum() >= (tries > 0).sum() / 2

    def _floods(self, rows: Rows) -> bool:
        """Whether more come in minutes than a day allows, as when jitter hides a backoff."""
        allowed, minutes = self.thresholds.daily_failures, self.thresholds.gap
        if rows.of_messages:
            return rows.more_than(allowed, minutes if rows.retried else 60)
        return rows.program and rows.more_than(2 * allowed, minutes)

    def _different_work(self, stretch: Stretch, machine: bool) -> Excused | None:
        """Failures that the log shows to be several tasks, calls, payloads or ids in a path."""
        works = stretch.failures.works
        if works is None or self._renews_itself(stretch, machine):
            return None
        counts = works.drop_nulls().unique_counts()
        most = int(counts.sort()[-1])
        return Excused(
            Excuse.DIFFERENT_WORK,
            f"the failures belong to {len(counts):,} different pieces of work, "
            f"none tried more than {'once' if most == 1 else f'{most:,} times'}",
        )

    def _renews_itself(self, stretch: Stretch, machine: bool) -> bool:
        """Whether one loop makes a new call each time round, or puts a new nonce in each."""
        rows = stretch.failures
        if rows.of_messages:
            return self._counts_up(rows)
        if rows.has("work") and not rows.frame["work"].drop_nulls()[0].startswith(CALL):
            return False  # a new task is new work
        if rows.rhythm.bursts and rows.rhythm.bursts.logged:
            return True
        if not machine:
            return False
        if rows.rhythm.retries_in_bursts:
            return True
        if rows.has("wait"):  # callers that run side by side are each in several bursts
            return bool(rows.rhythm.bursts) and rows.frame["work"].n_unique() >= 0.6 * len(rows)
        return self._outlasts_a_batch(rows) and not _at_the_usual_pace(stretch)

    def _backed_off(self, rows: Rows) -> Excused | None:
        gaps, allowed = rows.gaps, self.thresholds.daily_failures
        if len(gaps) < 3 or rows.rhythm.bursts:
            return None
        # A backoff grows from its first waits. Many tries at one pace are none, whatever follows.
        if len(gaps) >= 7 and max(gaps[:7]) <= LONGER * gaps[0] + rows.blur:
            return None
        # Jitter can shorten one wait a lot. With an id, nobody else can have made the gaps.
        if not (growth(gaps, rows.blur)[2] if rows.first.work else rises(gaps, rows.blur)):
            return None
        return Excused(
            Excuse.BACKED_OFF,
            f"the waits grow, from {spoken(gaps[0])} to {spoken(max(gaps))}, "
            f"and stay within {allowed} tries a day",
        )

    def _missing_asset(self, rows: Rows, machine: bool) -> Excused | None:
        """A page that reloads itself, or names a file several times, has a rhythm too."""
        if rows.program or not traffic.is_asset(rows.first):
            return None
        lasts = _waits(rows) or len(rows) > self.thresholds.daily_failures
        if machine and lasts and not rows.rhythm.bursts:
            others = self.frame.select("at", "client", "url").filter(
                pl.col("at").is_between(rows.start - 5 * SECOND, rows.end),
                pl.col("client").eq_missing(rows.first.client) | (not self.thresholds.per_client),
            )
            pages = ~others["url"].cast(pl.String).str.contains(traffic.ASSET)
            if pages.sum() < len(rows) // 8:
                return None
        reason = "a browser asks for this missing file on each page view"
        return Excused(Excuse.MISSING_ASSET, reason, "add the file, or take it out of the page")

    def _by_chance(self, stretch: Stretch, machine: bool) -> Excused | None:
        """No rhythm, or only that of a few calls at odd times that each use up their retries."""
        rows = stretch.failures
        bursts = rows.rhythm.bursts
        few = len(rows) <= self.thresholds.daily_failures and not rows.has("work")
        if machine and not (few and bursts and max(bursts.pauses) > 5 * min(bursts.pauses)):
            return None
        mend = causes.mend(rows)
        if bursts and rows.first.method == "GET":
            return Excused(
                Excuse.PAGE_VIEWS,
                f"they come {bursts.size} at a time and at odd times, as when a page fetches this "
                "on each view",
                f"there is no loop, so {mend or 'mend that fetch, or the route it calls'}",
            )
        so = (
            "so nothing shows that one is the retry of another"
            if rows.program or rows.of_messages
            else "as when a person reloads a page or tries again"
        )
        spread = f"{spoken(min(rows.gaps))} to {spoken(max(rows.gaps))}"
        return Excused(Excuse.NO_RHYTHM, f"the gaps are irregular ({spread}), {so}", mend)

    def _batch(self, stretch: Stretch) -> Excused | None:
        """Where nothing names the work, a list of it that meets an outage looks like a loop."""
        rows, first = stretch.failures, stretch.failures.first
        if rows.of_messages:
            return _batch_of_messages(rows)
        if _is_named(stretch) or rows.works is not None:
            return None
        shared = traffic.serves_many_jobs(first)
        busy = shared or (first.method not in READS and stretch.job["succeeded"].sum() >= 3)
        waits = _waits(rows, shared)
        on_a_timer = waits and (rows.rhythm.period or rows.rhythm.cycle)
        if (busy or not on_a_timer) and _at_the_usual_pace(stretch):
            reason = "the failures kept the pace of the successes before them, as in an outage"
            return Excused(Excuse.UNKNOWN_WORK, reason)
        largest = _LARGEST_BATCH * (10 if rows.program and rows.seconds < 60 else 1)
        if not busy or waits or len(rows) >= largest:
            return None
        doubt = "the endpoint serves many jobs" if is_url(first.url) else "no ids are logged"
        reason = f"{doubt}, and nothing shows that these failures were the same work"
        return Excused(Excuse.UNKNOWN_WORK, reason)

    def _outlasts_a_batch(self, rows: Rows) -> bool:
        if rows.has("site") and rows.rhythm.usual <= 1:  # one line of a program comes straight back
            return len(rows) >= 2 * self.thresholds.failures
        long = len(rows) > self.thresholds.daily_failures and rows.seconds >= 60
        return long or len(rows) >= _LARGEST_BATCH


def _waited_as_told(rows: Rows) -> Excused | None:
    if not any(rows.told_waits):
        return None
    # Among concurrent callers, a failure's retry is the next row of the same call.
    due: dict[str | None, int] = {}
    told, early = [], 0
    for at, work, wait in zip(rows.frame["at"], rows.frame["work"], rows.told_waits, strict=True):
        early += at + max(rows.blur, LATENCY) * SECOND < due.pop(work, 0)
        if wait:
            due[work] = at + round(wait * SECOND)
            told.append(wait)
    # An SDK's last try is followed by no wait, so it says nothing either way.
    tries = rows.frame["wait"].count() or len(rows)
    if len(told) - early < 0.8 * max(tries, len(rows) / 2):
        return None
    reason = f"the client waited as it was told, a median {spoken(median(told))}"
    return Excused(Excuse.WAITED_AS_TOLD, reason)


def _batch_of_messages(rows: Rows) -> Excused | None:
    bursts = rows.rhythm.bursts
    if len(rows) >= _LARGEST_BATCH:
        return None
    if bursts and bursts.logged and causes.rate_limited(rows):
        reason = "each call met a rate limit and gave up, and they may be different work"
    elif rows.retried or _waits(rows) or (rows.rhythm.beat or 0) >= _QUICKEST_WAIT:
        return None
    else:
        reason = "they came all at once, as when a batch of different work fails"
    return Excused(Excuse.UNKNOWN_WORK, reason, causes.mend(rows))


def _waits(rows: Rows, shared: bool = False) -> bool:
    """Whether the client waits on purpose. A worker that takes job after job has a rhythm too."""
    rhythm = rows.rhythm
    if shared and rhythm.bursts:
        return rhythm.retries_in_bursts and rhythm.bursts.size > 2
    return rhythm.pace >= (_SLOWEST_REFUSAL if shared else QUICKEST_TIMER)


def _is_named(stretch: Stretch) -> bool:
    return stretch.identified or traffic.names_a_page(stretch.rows.first.url)


def _is_one_work(stretch: Stretch) -> bool:
    """Whether a loop's requests are surely enough the same for a policy to be run against them."""
    rows, first = stretch.failures, stretch.failures.first
    if rows.of_messages or rows.works is not None:
        return False
    if _is_named(stretch) or first.method in READS:
        return True
    # A rate limit refuses every call of a client alike, whoever each is for.
    limited = causes.rate_limited(rows) and not route(first.url).endswith(ID)
    if limited or traffic.serves_many_jobs(first):
        return False
    return _waits(rows) or traffic.names_a_record(first.url) or not rows.program


def _successes_differ(stretch: Stretch, allowed: int) -> bool:
    rows = stretch.successes
    if not stretch.identified:
        return any(map(rows.has, ("work", "payload", "site")))
    payloads = rows.frame["payload"]
    return not payloads.has_nulls() and int(payloads.unique_counts().sort()[-1]) <= allowed


def _at_the_usual_pace(stretch: Stretch) -> bool:
    """Whether the job was sent about as often while it was succeeding, just before."""
    before, rows = stretch.successes_before(20), stretch.failures
    if len(before) < 5 or rows.rhythm.backs_off:
        return False
    usual = (rows.start - before.start) / SECOND / len(before)
    return (rows.seconds + rows.blur) / len(rows.gaps) >= usual / 2
