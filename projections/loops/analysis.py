"""From submissions to verdicts. Logs, the audit and the dashboard all come through `analyse`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import polars as pl

from retryledger.domain.policy import Policy
from retryledger.projections.loops import sameness
from retryledger.projections.loops.cases import Case as Case
from retryledger.projections.loops.cases import case_of, entry_of, merged, ranked
from retryledger.projections.loops.clock_checks import clock_faults
from retryledger.projections.loops.frames import FAILED, SUCCEEDED
from retryledger.projections.loops.guarded import Slowings, as_guarded
from retryledger.projections.loops.judgement import Judge, Looping
from retryledger.projections.loops.messages import Messages, stored
from retryledger.projections.loops.patterns import retry_patterns
from retryledger.projections.loops.scenarios import over_every_job, summed
from retryledger.projections.loops.storms import StormCase, find_storms
from retryledger.projections.loops.stretches import Stretch, find_stretches
from retryledger.projections.loops.thresholds import Thresholds
from retryledger.projections.loops.verdicts import (
    Finding,
    Loop,
    SetAside,
    Storm,
    Unexplained,
    WhatIf,
)


@dataclass(frozen=True)
class Analysis:
    """Each list has the most submitted first."""

    cases: tuple[Case, ...]
    storm_cases: tuple[StormCase, ...]
    set_aside: tuple[SetAside, ...]
    what_if: WhatIf
    warnings: tuple[str, ...]
    unexplained_lines: int = 0
    """The lines that look like trouble, and that no verdict accounts for."""
    unexplained: tuple[Unexplained, ...] = ()
    """The commonest of them."""

    @property
    def loops(self) -> tuple[Loop, ...]:
        return tuple(case.loop for case in self.cases)

    @property
    def storms(self) -> tuple[Storm, ...]:
        return tuple(case.storm for case in self.storm_cases)

    def of_retries(self) -> "Analysis":
        """With only the loops that retrying makes, since retry settings cure no others."""
        return replace(self, cases=tuple(case for case in self.cases if case.loop.retries))

    def summary(self) -> dict[str, object]:
        """The fields that a command adds to its JSON."""
        names = ("loops", "storms", "set_aside", "what_if", "warnings")
        return {name: getattr(self, name) for name in names}


def analyse(
    frame: pl.DataFrame,
    policy: Policy | None,
    thresholds: Thresholds | None = None,
    *,
    every_job: bool = False,
    by_kind: Mapping[str, Policy] | None = None,
    messages: pl.DataFrame | None = None,
    end: int | None = None,
    slowings: Slowings = (),
) -> Analysis:
    """Find and explain the loops and storms. With no policy, nothing is simulated.

    `every_job` sums the what-if over healthy jobs too. A loop whose kind is in `by_kind` is
    simulated under that policy instead. `messages` are a log's other lines, and `end` is its
    last time, if that may be later than the last submission's.
    """
    thresholds, own = thresholds or Thresholds(), by_kind or {}
    end = max(end or 0, frame.select(pl.max("at")).item() or 0)
    frame, told = stored(frame)
    said = None
    if messages is not None and messages.height:
        said = Messages(messages, frame, thresholds.fewest)
        frame, told = said.requests, said.rows
    faults = clock_faults(frame)
    broken = {fault.source for fault in faults if fault.hides_rhythm}
    frame = sameness.without_challenges(as_guarded(frame, slowings))
    frame = sameness.without_cache_busters(frame, thresholds.fewest)

    cases, excused = [], []
    for rows in (sameness.joined(frame, thresholds.fewest), told):
        judge = Judge(rows, thresholds, end, broken)
        for stretch in find_stretches(rows, thresholds):
            if isinstance(verdict := judge.judge(stretch), Looping):
                cases.append(case_of(verdict, thresholds))
            else:
                excused.append(entry_of(stretch, verdict, thresholds))
    cases = [case.under(policy and own.get(case.loop.kind, policy)) for case in ranked(cases)]
    storms = find_storms(_for_storms(frame, cases, broken), thresholds)

    warnings = [f"{fault.source}: {fault.words}" for fault in faults]
    if apart := sorted({c.loop.kind for c in cases if own.get(c.loop.kind, policy) != policy}):
        warnings.append(f"these kinds were simulated under their own policies: {', '.join(apart)}")
    judged = [*(case.loop.job for case in cases), *(entry.job for entry in excused)]
    return Analysis(
        tuple(cases),
        tuple(storms),
        merged(excused, storms),
        over_every_job(frame, policy, thresholds) if policy and every_job else _sum(cases, policy),
        tuple(warnings),
        *(said.unexplained(judged) if said else (0, ())),
    )


def patterns_of(frame: pl.DataFrame) -> tuple[Finding, ...]:
    """The patterns in rows that are known to be one piece of work, whatever their verdict."""
    rows = frame.sort("at", maintain_order=True).with_columns(failed=FAILED, succeeded=SUCCEEDED)
    repeats = rows["succeeded"].sum() > 1
    if not repeats and rows["failed"].sum() < 3:
        return ()
    stretch = Stretch(rows, 0, rows.height, repeats, identified=True)
    return retry_patterns(Looping(stretch, identified=True, end=2**63), Thresholds())


def _sum(cases: Sequence[Case], policy: Policy | None) -> WhatIf:
    runs = [(case.loop.submissions, case.simulation) for case in cases if case.simulation]
    unknown = [case.loop for case in cases if not (case.loop.identified or case.loop.message)]
    return summed(
        policy.name if policy else "", "loops", runs, sum(it.submissions for it in unknown)
    )


def _for_storms(frame: pl.DataFrame, cases: list[Case], broken: set[str]) -> pl.DataFrame:
    """The rows that can make a storm. Calls that one loop made in turn are not many jobs."""
    if broken:
        frame = frame.filter(~pl.col("source").is_in(sorted(broken)).fill_null(False))
    for column in ("work", "payload"):
        chained = [case.rows[column].drop_nulls() for case in cases if not case.loop.identified]
        if any(map(len, chained)):
            inside = pl.col(column).is_in(pl.concat(chained).unique().implode())
            frame = frame.filter(~inside.fill_null(False))
    return frame
