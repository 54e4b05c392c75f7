"""Turning the judge's verdicts on a moving window into one report of each start and each end."""

from bisect import bisect_left, bisect_right
from collections import Counter, deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Literal, NamedTuple

import polars as pl

from retryledger.domain.policy import Policy
from retryledger.domain.time import from_micros, to_micros
from retryledger.projections.loops.analysis import Analysis, Case
from retryledger.projections.loops.frames import FAILED
from retryledger.projections.loops.storms import StormCase
from retryledger.projections.loops.verdicts import Loop, Storm
from retryledger.projections.submission import CALL, SECOND

_SHORTEST_QUIET, _LONGEST_PAUSE = 30 * SECOND, 600 * SECOND
_MARKS = 20
_REMEMBERED = 5000


class Report(NamedTuple):
    event: Literal["loop", "storm", "ended"]
    finding: Loop | Storm
    number: int
    """Counts the loops, or the storms. An end has the number of its start."""


class _Mark(NamedTuple):
    at: int
    source: str
    line: int


@dataclass(eq=False)
class _Known:
    """A finding that was reported, with its totals since then."""

    finding: Loop | Storm
    number: int
    key: tuple[object, ...]
    """How the judge last named it."""
    marks: list[_Mark]
    """Its latest rows."""
    over: int
    """It has ended if nothing is added by this time."""


class Reporter:
    def __init__(self, fewest: int, policy: Policy) -> None:
        self._fewest, self._policy = fewest, policy
        self._going: list[_Known] = []
        self._ended: deque[_Known] = deque(maxlen=_REMEMBERED)
        self.reported: Counter[str] = Counter()
        self.message_rows: list[pl.DataFrame] = []
        """What has been added to loops of messages, for the caller to take."""

    @property
    def ongoing(self) -> list[Loop | Storm]:
        return [known.finding for known in self._going]

    def started(self, analysis: Analysis) -> Iterator[Report]:
        """What is new in `analysis`. What was reported before is only brought up to date."""
        found: list[tuple[Loop | Storm, Case | StormCase]] = [
            *((case.loop, case) for case in analysis.cases),
            *((case.storm, case) for case in analysis.storm_cases),
        ]
        index = _Index([*self._ended, *self._going], {_key(finding) for finding, _ in found})
        for finding, case in sorted(found, key=lambda pair: pair[0].first):
            rows = case.rows
            marks = list(map(_Mark._make, rows.select(_Mark._fields).iter_rows()))
            known, shares_rows = index.find(finding, marks)
            new = [True] * len(marks) if known is None else _after(marks, known.marks)
            if not any(new):
                continue
            added = rows.filter(pl.Series(new))
            if known in self._going and known:
                if shares_rows or added["at"][0] <= known.over:
                    self._extend(known, finding, added, marks)
                    self._keep_messages(known, added)
                    continue
                yield self._end(known)
            # One straggler after its end is not the loop come back.
            if not shares_rows or added.height >= self._fewest:
                if isinstance(case, Case):
                    (finding,) = replace(analysis, cases=(case,)).under(self._policy).loops
                yield self._start(finding, added if shares_rows else None, marks)
                index.add(self._going[-1])
                self._keep_messages(self._going[-1], added)

    def ended(self, clocks: Mapping[str, int]) -> Iterator[Report]:
        """What has been quiet for long enough. `clocks` has the time that each source is at."""
        for known in [it for it in self._going if clocks[it.marks[-1].source] > it.over]:
            yield self._end(known)

    def _start(
        self, finding: Loop | Storm, since_end: pl.DataFrame | None, marks: list[_Mark]
    ) -> Report:
        if since_end is not None:
            finding = replace(
                finding,
                first=from_micros(since_end["at"][0]),
                submissions=since_end.height,
                failures=_failures(since_end),
            )
        event: Literal["loop", "storm"] = "loop" if isinstance(finding, Loop) else "storm"
        self.reported[event] += 1
        over = _over(finding, marks[-finding.submissions :])
        self._going.append(
            _Known(finding, self.reported[event], _key(finding), marks[-_MARKS:], over)
        )
        return Report(event, finding, self.reported[event])

    def _extend(
        self, known: _Known, finding: Loop | Storm, added: pl.DataFrame, marks: list[_Mark]
    ) -> None:
        before = known.finding
        # An end is known by the names that its start had.
        names = {"url": before.url} | ({"job": before.job} if isinstance(before, Loop) else {})
        known.finding = replace(
            finding,
            first=before.first,
            submissions=before.submissions + added.height,
            failures=before.failures + _failures(added),
            **names,  # type: ignore[arg-type]
        )
        known.key, known.marks = _key(finding), marks[-_MARKS:]
        known.over = _over(finding, marks[-known.finding.submissions :])

    def _keep_messages(self, known: _Known, rows: pl.DataFrame) -> None:
        if isinstance(loop := known.finding, Loop) and loop.message:
            self.message_rows.append(rows.with_columns(job=pl.lit(loop.job, pl.Categorical)))

    def _end(self, known: _Known) -> Report:
        self._going.remove(known)
        self._ended.append(known)
        finding = known.finding
        if isinstance(finding, Loop) and finding.ending == "ongoing":
            finding = replace(finding, ending="stopped")
        return Report("ended", finding, known.number)


class _Index:
    """Finds the latest report of a finding. The judge may rename one as it sees more of it."""

    def __init__(self, known: list[_Known], current: set[tuple[object, ...]]) -> None:
        self._current = current
        self._by_key: dict[tuple[object, ...], _Known] = {}
        self._by_mark: dict[tuple[type, _Mark], _Known] = {}
        self._of_messages: list[_Known] = []
        for each in known:
            self.add(each)

    def add(self, known: _Known) -> None:
        self._by_key[known.key] = known
        self._by_mark.update(dict.fromkeys(((type(known.finding), m) for m in known.marks), known))
        if _is_of_messages(known.finding) and known.key not in self._current:
            self._of_messages.append(known)

    def find(self, finding: Loop | Storm, marks: list[_Mark]) -> tuple[_Known | None, bool]:
        """The report, and whether it was of some of these same rows."""
        for mark in reversed(marks):
            if known := self._by_mark.get((type(finding), mark)):
                return known, True
        if _is_of_messages(finding):
            # One event writes several lines, and it may now be told by another of them.
            times = [mark.at for mark in marks]
            for known in reversed(self._of_messages):
                same_words = known.finding.url == finding.url and times[0] <= known.marks[-1].at
                if same_words or _in_step([mark.at for mark in known.marks], times):
                    return known, True
        return self._by_key.get(_key(finding)), False


def _in_step(known: list[int], times: list[int]) -> bool:
    """Whether most of the `known` times have one of `times` beside them, and few are between."""

    def between(first: int, last: int) -> int:
        return bisect_right(times, last + SECOND) - bisect_left(times, first - SECOND)

    beside = sum(between(at, at) > 0 for at in known)
    return beside > 0.7 * len(known) and between(known[0], known[-1]) < 1.5 * len(known)


def _key(finding: Loop | Storm) -> tuple[object, ...]:
    if isinstance(finding, Storm):
        return finding.kind, finding.host
    work = None if (finding.work or CALL).startswith(CALL) else finding.work
    return finding.kind, finding.job, finding.client, finding.method, work


def _is_of_messages(finding: Loop | Storm) -> bool:
    return isinstance(finding, Loop) and finding.message is not None


def _after(marks: list[_Mark], known: list[_Mark]) -> list[bool]:
    last = known[-1]
    return [it.at > last.at or (it.at == last.at and it.line > last.line) for it in marks]


def _failures(rows: pl.DataFrame) -> int:
    return int(rows.select(FAILED.sum()).item())


def _over(finding: Loop | Storm, marks: list[_Mark]) -> int:
    """The next wait may be longer than any so far, and lines may be written late."""
    last = marks[-1].at
    gaps = (after.at - before.at for before, after in pairwise(marks[-_MARKS // 2 :]))
    pause = to_micros(finding.over_at) - last if isinstance(finding, Loop) else 2 * 60 * SECOND
    return last + max(_SHORTEST_QUIET, 3 * max(gaps, default=0), min(pause, _LONGEST_PAUSE))
