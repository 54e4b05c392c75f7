"""The reasons why failures that passed the thresholds are no loop. The first that applies wins."""

from dataclasses import dataclass
from statistics import median
from typing import NamedTuple

import polars as pl

from retryledger.domain.time import spoken
from retryledger.projections.loops import causes, traffic
from retryledger.projections.loops.rhythm import LATENCY, LONGER, QUICKEST_TIMER, growth, rises
from retryledger.projections.loops.rows import Rows
from retryledger.projections.loops.stretches import Stretch
from retryledger.projections.loops.thresholds import READS, Thresholds
from retryledger.projections.loops.verdicts import Excuse
from retryledger.projections.submission import CALL, SECOND, is_url

_LARGEST_BATCH = 100  # failures; a program may make ten times as many within a minute
_SLOWEST_REFUSAL = 3.0  # seconds that a job takes to fail, short of a timeout
_QUICKEST_WAIT = 0.25  # seconds; an even beat that is slower is more than each call takes


class Excused(NamedTuple):
    code: Excuse
    reason: str
    change: str | None = None


@dataclass(frozen=True)
class Suspect:
    """A stretch of failures, with what is known of it."""

    stretch: Stretch
    machine: bool
    """A machine is shown to have made them."""
    many: bool
    """More came within a day than the thresholds allow."""
    thresholds: Thresholds
    log: pl.DataFrame
    """All the rows that it was found among."""

    def excuse(self) -> Excused | None:
        rows = self.stretch.failures
        if rows.has("slowed"):  # a guard saw their caller come straight back
            return None
        return (
            self._waited_as_told(rows)
            or self._different_work(rows)
            or self._backed_off(rows)
            or self._missing_asset(rows)
            or self._by_chance(rows)
            or (self._batch_of_messages(rows) if rows.of_messages else self._batch(rows))
        )

    def _waited_as_told(self, rows: Rows) -> Excused | None:
        if not any(rows.told_waits):
            return None
        # Among concurrent callers, a failure's retry is the next row of the same call.
        due: dict[str | None, int] = {}
        told, early, slack = [], 0, max(rows.blur, LATENCY) * SECOND
        for at, work, wait in zip(*rows.frame["at", "work"], rows.told_waits, strict=True):
            early += at + slack < due.pop(work, at)
            if wait:
                due[work] = at + round(wait * SECOND)
                told.append(wait)
        # An SDK's last try is followed by no wait, so it says nothing either way.
        tries = rows.frame["wait"].count() or len(rows)
        if len(told) - early < 0.8 * max(tries, len(rows) / 2):
            return None
        reason = f"the client waited as it was told, a median {spoken(median(told))}"
        return Excused(Excuse.WAITED_AS_TOLD, reason)

    def _different_work(self, rows: Rows) -> Excused | None:
        """The log shows them to be several tasks, calls, payloads or ids in a path."""
        if rows.works is None or self._renews_itself(rows):
            return None
        counts = rows.works.drop_nulls().unique_counts()
        most = int(counts.sort()[-1])
        return Excused(
            Excuse.DIFFERENT_WORK,
            f"the failures belong to {len(counts):,} different pieces of work, "
            f"none tried more than {'once' if most == 1 else f'{most:,} times'}",
            causes.mend(rows),
        )

    def _renews_itself(self, rows: Rows) -> bool:
        """Whether one loop makes a new call each time round, or puts a new nonce in each."""
        rhythm = rows.rhythm
        if rows.of_messages:
            return rows.counts_up(self.thresholds.fewest)
        if rows.has("work") and not rows.frame["work"].drop_nulls()[0].startswith(CALL):
            return False  # a new task is new work
        if rhythm.bursts and (rhythm.bursts.logged or (self.machine and rhythm.retries_in_bursts)):
            return True
        if not self.machine:
            return False
        if rows.has("wait"):  # callers that run side by side are each in several bursts
            return bool(rhythm.bursts) and rows.frame["work"].n_unique() >= 0.6 * len(rows)
        # A guard slows a quick loop, so quick failures that it let go are a batch of any size.
        let_go = rows.has("site") and rhythm.usual < _QUICKEST_WAIT
        large = len(rows) >= _LARGEST_BATCH and not let_go
        outlasts_a_batch = large or (self.many and rows.seconds >= 60)
        return outlasts_a_batch and not self._at_the_usual_pace(rows)

    def _backed_off(self, rows: Rows) -> Excused | None:
        gaps = rows.gaps
        if self.many or len(gaps) < 3 or rows.rhythm.bursts:
            return None
        if gaps[0] > 60 and not (self.machine or rows.program):
            return None  # a person's pauses may grow by chance, and no backoff starts so slowly
        # A backoff grows from its first waits. Many tries at one pace are none, whatever follows.
        if len(gaps) >= 7 and max(gaps[:7]) <= LONGER * gaps[0] + rows.blur:
            return None
        # Jitter can shorten one wait a lot. With an id, nobody else can have made the gaps.
        if not (growth(gaps, rows.blur)[2] if rows.first.work else rises(gaps, rows.blur)):
            return None
        return Excused(
            Excuse.BACKED_OFF,
            f"the waits grow, from {spoken(gaps[0])} to {spoken(max(gaps))}, "
            f"and stay within {self.thresholds.daily_failures} tries a day",
        )

    def _missing_asset(self, rows: Rows) -> Excused | None:
        """A page that reloads itself, or names a file several times, has a rhythm too."""
        if rows.program or not traffic.is_asset(rows.first):
            return None
        if self.machine and (self.many or waits(rows)) and not rows.rhythm.bursts:
            meanwhile = self.log.select("at", "client", "url").filter(
                pl.col("at").is_between(rows.start - 5 * SECOND, rows.end),
                pl.col("client").eq_missing(rows.first.client) | (not self.thresholds.per_client),
            )
            pages = ~meanwhile["url"].cast(pl.String).str.contains(traffic.ASSET)
            if pages.sum() < len(rows) // 8:
                return None
        reason = "a browser asks for this missing file on each page view"
        return Excused(Excuse.MISSING_ASSET, reason, "add the file, or take it out of the page")

    def _by_chance(self, rows: Rows) -> Excused | None:
        """No rhythm, or only that of a few calls at odd times that each use up their retries."""
        bursts, mend = rows.rhythm.bursts, causes.mend(rows)
        odd_times = bursts and max(bursts.pauses) > 5 * min(bursts.pauses)
        if self.machine and (self.many or rows.has("work") or not odd_times):
            return None
        if bursts and rows.first.method == "GET":
            return Excused(
                Excuse.PAGE_VIEWS,
                f"they come {bursts.size} at a time and at odd times, as when a page fetches this "
                "on each view",
                mend or "mend that fetch, or the route that it calls",
            )
        so = (
            "so nothing shows that one is the retry of another"
            if rows.program or rows.of_messages
            else "as when a person reloads a page or tries again"
        )
        spread = f"{spoken(min(rows.gaps))} to {spoken(max(rows.gaps))}"
        how = f"the gaps are irregular ({spread})" if rows.seconds else "they came all at once"
        return Excused(Excuse.NO_RHYTHM, f"{how}, {so}", mend)

    def _batch(self, rows: Rows) -> Excused | None:
        """Where nothing names the work, a list of it that meets an outage looks like a loop."""
        if self.stretch.named or rows.works is not None:
            return None
        first, shared = rows.first, traffic.serves_many_jobs(rows.first)
        busy = shared or (first.method not in READS and self.stretch.job["succeeded"].sum() >= 3)
        on_a_timer = waits(rows) and (rows.rhythm.period or rows.rhythm.cycle)
        if (busy or not on_a_timer) and self._at_the_usual_pace(rows):
            reason = "the failures kept the pace of the successes before them, as in an outage"
            return Excused(Excuse.UNKNOWN_WORK, reason)
        largest = _LARGEST_BATCH * (10 if rows.program and rows.seconds < 60 else 1)
        if not busy or waits(rows, shared) or len(rows) >= largest:
            return None
        doubt = "the endpoint serves many jobs" if is_url(first.url) else "no ids are logged"
        reason = f"{doubt}, and nothing shows that these failures were the same work"
        return Excused(Excuse.UNKNOWN_WORK, reason)

    def _batch_of_messages(self, rows: Rows) -> Excused | None:
        bursts = rows.rhythm.bursts
        if len(rows) >= _LARGEST_BATCH:
            return None
        if bursts and bursts.logged and causes.rate_limited(rows):
            reason = "each call met a rate limit and gave up, and they may be different work"
        elif rows.retried or waits(rows) or (rows.rhythm.beat or 0) >= _QUICKEST_WAIT:
            return None
        else:
            reason = "they came all at once, as when a batch of different work fails"
        return Excused(Excuse.UNKNOWN_WORK, reason, causes.mend(rows))

    def _at_the_usual_pace(self, rows: Rows) -> bool:
        """Whether the job was sent about as often while it was succeeding, just before."""
        before = self.stretch.successes_before(20)
        if len(before) < 5 or rows.rhythm.backs_off:
            return False
        usual = (rows.start - before.start) / SECOND / len(before)
        return (rows.seconds + rows.blur) / len(rows.gaps) >= usual / 2


def waits(rows: Rows, shared: bool = False) -> bool:
    """Whether the client waits on purpose. A worker that takes job after job has a rhythm too."""
    rhythm = rows.rhythm
    if shared and rhythm.bursts:
        return rhythm.retries_in_bursts and rhythm.bursts.size > 2
    return rhythm.pace >= (_SLOWEST_REFUSAL if shared else QUICKEST_TIMER)
