"""From a storm's rows to a scenario: one server, and when each job met it."""

import polars as pl

from retryledger.domain.outcomes import Outcome
from retryledger.domain.simulation.scenario import MOST_JOBS, Phase, Scenario, StormJob
from retryledger.domain.time import from_micros, iso
from retryledger.projections.loops.frames import FAILED, SUCCEEDED
from retryledger.projections.loops.storms import StormCase
from retryledger.projections.submission import SECOND

_MOST_PHASES = 20


def storm_scenario(case: StormCase) -> Scenario:
    """The server fails until the first success after the storm's last failure.

    A job that could succeed before that says so itself. Of a storm with more jobs than
    a scenario holds, an even sample is kept.
    """
    rows = case.rows
    start, end = rows["at"][0], rows["at"][-1]
    jobs = episodes_of(rows)
    note = f"A retry storm from a log, starting at {iso(from_micros(start))}."
    if jobs.height > MOST_JOBS:
        total, jobs = jobs.height, jobs.gather_every(jobs.height // MOST_JOBS + 1)
        note += f" These are {jobs.height:,} of its {total:,} jobs."
    return Scenario(
        url=case.storm.url,
        note=note,
        duration=(end - start) / SECOND,
        observed=int(jobs["observed"].sum()),
        phases=phases_of(rows),
        jobs=tuple(StormJob(**job) for job in jobs.select(*StormJob.model_fields).to_dicts()),
    )


def episodes_of(rows: pl.DataFrame) -> pl.DataFrame:
    """One row for each job, in time order, with a StormJob's fields and the requests `observed`.

    A job that was given up `recovers` with the next success of any other.
    """
    at = pl.col("at")
    rows = rows.with_columns((at - at.min()) / SECOND)
    return (
        rows.group_by("episode")
        .agg(at.min(), last=at.max(), done=at.filter(SUCCEEDED).min(), observed=pl.len())
        .sort("last")
        .join_asof(
            rows.filter(SUCCEEDED).select(recovers=at.sort()),
            left_on="last",
            right_on="recovers",
            strategy="forward",
        )
        .with_columns(recovers=pl.when(pl.col("done").is_null()).then("recovers"))
        .sort("at", "episode")
    )


def phases_of(rows: pl.DataFrame) -> tuple[Phase, ...]:
    """The commonest failure of each part of the storm, and then the recovery, if it shows."""
    start, failures = rows["at"][0], rows.filter(FAILED)
    last = failures["at"][-1]
    reply = ["outcome", "status"]
    commonest = (
        failures.group_by(*reply, part=(pl.col("at") - start) * _MOST_PHASES // (last - start + 1))
        .agg(pl.min("at"), pl.median("retry_after"), pl.len())
        .sort("part", "len", "at", "outcome", "status")
        .unique("part", keep="last", maintain_order=True)
    )
    phases: list[Phase] = []
    for at, outcome, status, wait in commonest.select("at", *reply, "retry_after").iter_rows():
        phase = Phase(outcome=outcome, status=status, retry_after=wait)
        if not phases:
            phases.append(phase)
        elif phase.reply() != phases[-1].reply():
            phases.append(phase.model_copy(update={"at": (at - start) / SECOND}))
    after = rows.filter(SUCCEEDED, pl.col("at") >= last)
    if after.height:
        at, status = after.select("at", "status").row(0)
        phases.append(Phase(at=(at - start) / SECOND, outcome=Outcome.OK, status=status))
    return tuple(phases)
