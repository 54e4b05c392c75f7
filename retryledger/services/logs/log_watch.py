"""Keeping watch on logs: `replay --follow`."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from datetime import datetime
from time import process_time

import polars as pl

from retryledger.adapters.logs.growing import GrowingLogs, Growth
from retryledger.adapters.logs.options import ReadOptions
from retryledger.adapters.text import StrPath
from retryledger.domain.policy import Policy
from retryledger.domain.time import to_micros
from retryledger.projections.loops.analysis import analyse
from retryledger.projections.loops.reports import Report, Reporter
from retryledger.projections.loops.thresholds import Thresholds, fewest_failures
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
    db: str | None = None,
    label: str = "",
    since: datetime | None = None,
) -> Iterator["Watch"]:
    with ExitStack() as stack:
        logs = stack.enter_context(closing(GrowingLogs(paths, options)))
        importing = None if db is None else stack.enter_context(closing(RunningImport(db, label)))
        yield Watch(logs, policy, thresholds, importing, to_micros(since) if since else 0)


class Watch:
    """Call `step` about once a second. Times are in seconds, on any steady clock."""

    def __init__(
        self,
        logs: GrowingLogs,
        policy: Policy,
        thresholds: Thresholds,
        importing: RunningImport | None,
        since: int,
    ) -> None:
        self.logs = logs
        self.reporter = Reporter(fewest_failures(thresholds), policy)
        self.window = Window(thresholds)
        self._thresholds = thresholds
        self._importing, self._since = importing, max(since, 1)
        self._reached: dict[str, tuple[int, float]] = {}
        """For each source, the time of its latest line, and when that was read."""
        self._unjudged = False
        self._due = float("-inf")

    def step(self, now: float, *, last: bool = False) -> list[Report]:
        if growth := self.logs.read(now, last=last):
            self._add(growth, now)
        reports: list[Report] = []
        full = self.window.fullness >= 0.5
        if self._unjudged and (full or last or self.logs.finished or now >= self._due):
            began = process_time()
            reports += self._judged()
            self._unjudged = False
            self._due = now + min(_LATEST, max(_SOONEST, _REST * (process_time() - began)))
        if not self._unjudged and self.window.fullness >= 0.05:
            self.window.trim()
        if not self._unjudged:
            # A log's own clock may be in any zone, and stands still when nothing is logged.
            clocks = {
                source: at + round((now - then) * SECOND)
                for source, (at, then) in self._reached.items()
            }
            reports += self.reporter.ended(clocks)
        if self._importing:
            trouble = self._importing.trouble
            self._importing.store(now, last=last or self.logs.finished)
            if self._importing.trouble and not trouble:
                self.logs.remarks.append(self._importing.trouble)
        return reports

    def take_remarks(self) -> list[str]:
        """What the user should be told, each thing once."""
        remarks, self.logs.remarks = self.logs.remarks, []
        return remarks

    def _add(self, growth: Growth, now: float) -> None:
        timed = pl.col("at") >= self._since
        rows, messages = growth.frame.filter(timed), growth.messages.filter(timed)
        if self._importing:
            self._importing.add(rows, growth.unmasked, dateless=growth.dateless)
        both = pl.concat(part.select("source", "line", "at") for part in (rows, messages))
        for source, at in both.sort("line").group_by("source").agg(pl.last("at")).iter_rows():
            self._reached[source] = at, now
        messages = messages.drop_nulls("message")
        self._unjudged |= self.window.add(rows, messages)

    def _judged(self) -> list[Report]:
        rows, messages = self.window.frames()
        end = max(at for at, _ in self._reached.values())
        found = analyse(rows, None, self._thresholds, messages=messages, end=end)
        reports = list(self.reporter.started(found))
        if self._importing:
            self._importing.add_messages(self.reporter.message_rows)
        self.reporter.message_rows = []
        return reports
