"""The verdict on a stretch that passed the thresholds.

Failures are a loop unless one of the `excuses` applies. Successes are a loop only if they are shown
to be the same work.
"""

from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property
from statistics import median

import polars as pl

from retryledger.domain.time import DAY, spoken
from retryledger.domain.urls import ID, route
from retryledger.projections.loops import causes, traffic
from retryledger.projections.loops.excuses import Excused, Suspect, waits
from retryledger.projections.loops.rhythm import (
    machine_part,
    quantile,
)
from retryledger.projections.loops.rows import Rows
from retryledger.projections.loops.stretches import Stretch
from retryledger.projections.loops.thresholds import READS, Thresholds
from retryledger.projections.loops.verdicts import LIMIT_SUCCESSES, Ending, Excuse
from retryledger.projections.submission import DEFAULT_KIND, SECOND, is_url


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
        excused = Suspect(stretch, bool(part), many, self.thresholds, self.frame).excuse()
        return excused or Looping(stretch, _is_one_work(stretch), self.end)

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
        return whole if rows.counts_up(self.thresholds.fewest) or self._floods(rows) else None

    def _rhythmic_part(self, rows: Rows) -> tuple[int, int] | None:
        return machine_part(rows.gaps, rows.rhythm, rows.program, self.thresholds.fewest)

    def _floods(self, rows: Rows) -> bool:
        """Whether more come in minutes than a day allows, as when jitter hides a backoff."""
        allowed, minutes = self.thresholds.daily_failures, self.thresholds.gap
        if rows.of_messages:
            return rows.more_than(allowed, minutes if rows.retried else 60)
        return rows.program and rows.more_than(2 * allowed, minutes)


def _is_one_work(stretch: Stretch) -> bool:
    """Whether a loop's requests are surely enough the same for a policy to be run against them."""
    rows, first = stretch.failures, stretch.failures.first
    if rows.of_messages or rows.works is not None:
        return False
    if stretch.named or first.method in READS:
        return True
    # A rate limit refuses every call of a client alike, whoever each is for.
    limited = causes.rate_limited(rows) and not route(first.url).endswith(ID)
    if limited or traffic.serves_many_jobs(first):
        return False
    return waits(rows) or traffic.names_a_record(first.url) or not rows.program


def _successes_differ(stretch: Stretch, allowed: int) -> bool:
    rows = stretch.successes
    if not stretch.identified:
        return any(map(rows.has, ("work", "payload", "site")))
    payloads = rows.frame["payload"]
    return not payloads.has_nulls() and int(payloads.unique_counts().sort()[-1]) <= allowed
