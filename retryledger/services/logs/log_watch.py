"""Keeping watch on logs: `replay --follow`."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from datetime import datetime
from time import process_time

import polars as pl

from retryledger.adapters.logs.growing import SETTLE_SECONDS, GrowingLogs, Growth
from retryledger.adapters.logs.options import ReadOptions
from retryledger.adapters.text import StrPath
from retryledger.domain.policy import Policy
from retryledger.domain.text import plural
from retryledger.domain.time import to_micros
from retryledger.projections.loops.analysis import analyse
from retryledger.projections.loops.reports import Report, Reporter
from retryledger.projections.loops.thresholds import Thresholds
from retryledger.projections.loops.verdicts import Loop, Storm
from retryledger.projections.loops.window import Window
from retryledger.projections.submission import SECOND
from retryledger.services.logs.log_import import RunningImport

# Judging takes about a fifth of the time, within these limits in seconds.
_SOONEST, _LATEST, _REST = 2.0, 10.0, 4


@contextmanager
def watching(
    paths: Sequence[StrPath],
    options: ReadOptions,
    policy: Policy,
    thresholds: Thresholds,
    say: Callable[[str], None] = lambda _: None,
    db: str | None = None,
    label: str = "",
    since: datetime | None = None,
) -> Iterator["Watch"]:
    """`say` is given each thing that the user should be told, once."""
    with closing(GrowingLogs(paths, options, say)) as logs, ExitStack() as stack:
        store = None if db is None else stack.enter_context(closing(RunningImport(db, label, say)))
        yield Watch(logs, policy, thresholds, say, store, since)


class Watch:
    """Call `step` about once a second. Times are in seconds, on any steady clock.

    What had both begun and ended in the files before the watch began is not reported, so that a
    restart raises no alarm. `say` is told how much that was.
    """

    def __init__(
        self,
        logs: GrowingLogs,
        policy: Policy,
        thresholds: Thresholds,
        say: Callable[[str], None],
        importing: RunningImport | None,
        since: datetime | None,
    ) -> None:
        self.logs, self.window = logs, Window(thresholds)
        self._reporter = Reporter(thresholds.fewest, policy)
        self.reported: Counter[str] = Counter()
        """How many loops, and how many storms."""
        self._thresholds, self._say, self._importing = thresholds, say, importing
        self._since = max(to_micros(since), 1) if since else 1
        self._reached: dict[str, tuple[int, float]] = {}
        """For each source, the time of its latest line, and when that was read."""
        self._unjudged = False
        self._due = float("-inf")
        self._backlog: list[Report] | None = None if logs.has_pipe else []
        """What the lines that were already there show, until they have all been judged."""
        self._caught_up_at: float | None = None

    @property
    def ongoing(self) -> list[Loop | Storm]:
        return self._reporter.ongoing if self._backlog is None else []

    def step(self, now: float, *, last: bool = False) -> list[Report]:
        if growth := self.logs.read(now, last=last):
            self._add(growth, now)
        last |= self.logs.finished
        reports: list[Report] = []
        if self._unjudged and (last or now >= self._due or self.window.fullness >= 0.5):
            reports += self._judged(now)
        if not self._unjudged:
            reports += self._ended(now)
            if self.window.fullness >= 0.05:
                self.window.trim()
        if self._importing:
            self._importing.store(now, last=last)
        reports = self._without_history(reports, now, last=last)
        self.reported.update(report.event for report in reports if report.event != "ended")
        return reports

    def _add(self, growth: Growth, now: float) -> None:
        timed = pl.col("at") >= self._since
        rows, messages = growth.frame.filter(timed), growth.messages.filter(timed)
        if self._importing:
            self._importing.add(rows, growth.unmasked, dateless=growth.dateless)
        both = pl.concat(part.select("source", "line", "at") for part in (rows, messages))
        for source, at in both.sort("line").group_by("source").agg(pl.last("at")).iter_rows():
            self._reached[source] = at, now
        self._unjudged |= self.window.add(rows, messages.drop_nulls("message"))

    def _judged(self, now: float) -> list[Report]:
        began = process_time()
        rows, messages = self.window.frames()
        end = max(at for at, _ in self._reached.values())
        found = analyse(rows, None, self._thresholds, messages=messages, end=end)
        reports = list(self._reporter.started(found))
        if self._importing:
            self._importing.add_messages(self._reporter.message_rows)
        self._reporter.message_rows = []
        self._unjudged = False
        self._due = now + min(_LATEST, max(_SOONEST, _REST * (process_time() - began)))
        return reports

    def _ended(self, now: float) -> list[Report]:
        # A log's own clock may be in any zone, and stands still when nothing is logged.
        clocks = {it: at + round((now - then) * SECOND) for it, (at, then) in self._reached.items()}
        return list(self._reporter.ended(clocks))

    def _without_history(self, reports: list[Report], now: float, *, last: bool) -> list[Report]:
        if self._backlog is None:
            return reports
        self._backlog += reports
        if self._caught_up_at is None and not self.logs.behind:
            self._caught_up_at = now + SETTLE_SECONDS
        if not last and (self._unjudged or self._caught_up_at is None or now < self._caught_up_at):
            return []
        reports, self._backlog = self._backlog, None
        over = {(type(it.finding), it.number) for it in reports if it.event == "ended"}
        if over:
            self._say(
                f"{plural(len(over), 'finding')} had ended before the watch began; "
                "replay without --follow shows them"
            )
        return [it for it in reports if (type(it.finding), it.number) not in over]
