"""Turning the judge's verdicts on a moving window into one report of each start and each end."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import polars as pl

from retryledger.domain.policy import Policy
from retryledger.domain.time import from_micros, to_micros
from retryledger.projections.loops.analysis import Analysis, Case
from retryledger.projections.loops.frames import FAILED
from retryledger.projections.loops.rows import Rows
from retryledger.projections.loops.storms import StormCase
from retryledger.projections.loops.templates import coincide
from retryledger.projections.loops.verdicts import Loop, Storm
from retryledger.projections.submission import SECOND

_SHORTEST_QUIET, _STORM_PAUSE, _LONGEST_PAUSE = 30 * SECOND, 120 * SECOND, 600 * SECOND
_LATEST_ROWS = 20
_REMEMBERED = 5000

_Key = tuple[object, ...]


class Report(NamedTuple):
    event: Literal["loop", "storm", "ended"]
    finding: Loop | Storm
    number: int
    """Counts the loops, or the storms. An end has the number of its start."""


@dataclass
class _Known:
    """A finding that was reported, with its totals since then."""

    finding: Loop | Storm
    number: int
    times: pl.Series
    """Of its latest rows."""
    source: str
    line: int
    """Where the last of them is."""
    going: bool = True

    @property
    def over(self) -> int:
        """It has ended if nothing is added by this time. The next wait may be longer than any."""
        last: int = self.times[-1]
        longest: int = self.times.tail(_LATEST_ROWS // 2).diff().fill_null(0).sort()[-1]
        it = self.finding
        pause = to_micros(it.over_at) - last if isinstance(it, Loop) else _STORM_PAUSE
        return last + max(_SHORTEST_QUIET, 3 * longest, min(pause, _LONGEST_PAUSE))

    def after(self, rows: pl.DataFrame) -> pl.DataFrame:
        at, last = pl.col("at"), self.times[-1]
        return rows.filter((at > last) | ((at == last) & (pl.col("line") > self.line)))


class Reporter:
    def __init__(self, fewest: int, policy: Policy) -> None:
        self._fewest, self._policy = fewest, policy
        self._known: dict[_Key, _Known] = {}
        """By how the judge last named each, with the most recently active last."""
        self.reported: Counter[str] = Counter()
        self.message_rows: list[pl.DataFrame] = []
        """What has been added to loops of messages, for the caller to take."""

    @property
    def ongoing(self) -> list[Loop | Storm]:
        return [known.finding for known in list(self._known.values()) if known.going]

    def started(self, analysis: Analysis) -> Iterator[Report]:
        """What is new in `analysis`. What was reported before is only brought up to date."""
        cases: list[Case | StormCase] = [*analysis.cases, *analysis.storm_cases]
        cases.sort(key=lambda case: case.rows["at"][0])
        keys = list(map(_key, cases))
        current = set(keys)
        for key, case in zip(keys, cases, strict=True):
            if key not in self._known and (former := self._former_key(case, current)):
                self._known[key] = self._known.pop(former)
            yield from self._update(key, case)
        for key in [key for key, it in self._known.items() if not it.going][:-_REMEMBERED]:
            del self._known[key]

    def ended(self, clocks: Mapping[str, int]) -> Iterator[Report]:
        """What has been quiet for long enough. `clocks` has the time that each source is at."""
        for known in self._known.values():
            if known.going and clocks[known.source] > known.over:
                yield _end(known)

    def _former_key(self, case: Case | StormCase, current: Collection[_Key]) -> _Key | None:
        """The judge may rename a loop as it sees more, or tell it by another of its messages."""
        if isinstance(case, StormCase):
            return None
        loop, times = case.loop, case.rows["at"]
        for key, known in reversed(self._known.items()):
            before = known.finding
            if key in current or isinstance(before, Storm) or before.last < loop.first:
                continue
            between = times.is_between(known.times[0] - SECOND, known.times[-1] + SECOND).sum()
            in_step = between < 1.5 * len(known.times) and coincide(known.times, times)
            if between and before.client == loop.client and (in_step or before.url == loop.url):
                return key
        return None

    def _update(self, key: _Key, case: Case | StormCase) -> Iterator[Report]:
        known = self._known.get(key)
        added = known.after(case.rows) if known else case.rows
        if added.is_empty():
            return
        goes_on = added.height < case.rows.height
        if known and known.going and (goes_on or added["at"][0] <= known.over):
            finding = case.loop if isinstance(case, Case) else case.storm
            self._remember(key, _counted(finding, added, known.finding), known.number, case, added)
            return
        if known and known.going:
            yield _end(known)
        # One straggler after its end is not the loop come back.
        if not goes_on or added.height >= self._fewest:
            finding = case.under(self._policy).loop if isinstance(case, Case) else case.storm
            event: Literal["loop", "storm"] = "loop" if isinstance(finding, Loop) else "storm"
            self.reported[event] += 1
            finding = _counted(finding, added) if goes_on else finding
            self._remember(key, finding, self.reported[event], case, added)
            yield Report(event, finding, self.reported[event])

    def _remember(
        self, key: _Key, it: Loop | Storm, number: int, case: Case | StormCase, added: pl.DataFrame
    ) -> None:
        # A copy, since a slice would keep the whole window in memory.
        times = pl.Series(case.rows["at"].tail(min(_LATEST_ROWS, it.submissions)).to_list())
        self._known.pop(key, None)
        self._known[key] = _Known(it, number, times, added["source"][-1], added["line"][-1])
        if isinstance(it, Loop) and it.message:
            self.message_rows.append(added.with_columns(job=pl.lit(it.job, pl.Categorical)))


def _key(case: Case | StormCase) -> _Key:
    if isinstance(case, StormCase):
        return case.storm.kind, case.storm.host
    loop, rows = case.loop, Rows(case.rows)
    subject = rows.first.payload if rows.works is None else None
    user = loop.client and rows.first.user
    return loop.kind, loop.job, loop.client, user, loop.method, loop.work, subject


def _counted(
    finding: Loop | Storm, added: pl.DataFrame, before: Loop | Storm | None = None
) -> Loop | Storm:
    """With the totals of these rows, on top of those `before`."""
    sent, failed = added.height, added.select(FAILED.sum()).item()
    if before is None:
        return replace(
            finding, first=from_micros(added["at"][0]), submissions=sent, failures=failed
        )
    # An end is known by the names that its start had.
    if isinstance(finding, Loop) and isinstance(before, Loop):
        finding = replace(finding, job=before.job)
    sent, failed = before.submissions + sent, before.failures + failed
    return replace(finding, url=before.url, first=before.first, submissions=sent, failures=failed)


def _end(known: _Known) -> Report:
    known.going, finding = False, known.finding
    if isinstance(finding, Loop) and finding.ending == "ongoing":
        finding = replace(finding, ending="stopped")
    return Report("ended", finding, known.number)
