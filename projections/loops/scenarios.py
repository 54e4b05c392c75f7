"""From logged rows to a scenario, and the sum of what a policy would have sent instead."""

from collections.abc import Iterable, Iterator

import polars as pl

from retryledger.domain.outcomes import FAILURES, SUCCESSES, Outcome
from retryledger.domain.policy import Policy
from retryledger.domain.simulation.scenario import Demand, Phase, Scenario
from retryledger.domain.simulation.simulator import Simulation, simulate
from retryledger.domain.time import from_micros, iso
from retryledger.projections.loops.frames import FAILED, IDENTITY, SUCCEEDED, TIMED, numbered
from retryledger.projections.loops.thresholds import Thresholds
from retryledger.projections.loops.verdicts import WhatIf
from retryledger.projections.submission import SECOND

# A server that flaps between two errors would otherwise make a phase of every row.
_MOST_FAILING_PHASES = 2000
_KNOWN = FAILURES | SUCCESSES


def scenario_of(rows: pl.DataFrame, end: int) -> Scenario:
    """One job's rows, in time order, with the old system's retries left out.

    `end` is when the scenario ends, in microseconds since 1970. A row whose outcome is unknown
    says nothing about the server, so it is counted and otherwise ignored.
    """
    start = rows["at"][0]
    phases: list[Phase] = []
    demands: list[Demand] = []
    successes: list[float] = []
    # A loop can hold a million demands, and one shared set of field names halves their memory.
    given = {"at"}
    reply, done = None, False
    # Plain Python, because a query for each of many small loops costs more than their rows do.
    columns = pl.DataFrame([rows[name] for name in ("at", "outcome", "status", "retry_after")])
    if rows.height > _MOST_FAILING_PHASES:  # a failure that is like the one before changes nothing
        columns = columns.filter(
            SUCCEEDED | pl.struct(pl.exclude("at")).rle_id().is_first_distinct()
        )
    for micros, outcome, status, retry_after in columns.iter_rows():
        if outcome not in _KNOWN:
            continue
        at = (micros - start) / SECOND
        if done:
            demands.append(Demand.model_construct(given, at=at))
        turned, done = done != (outcome in SUCCESSES), outcome in SUCCESSES
        if done:
            successes.append(at)
        changed = reply != (reply := (outcome, status, retry_after))
        if turned or (changed and len(phases) < _MOST_FAILING_PHASES):
            phases.append(Phase(at=at, outcome=outcome, status=status, retry_after=retry_after))
    return Scenario(
        url=rows["url"][0],
        note=f"From a log, starting at {iso(from_micros(start))}.",
        duration=(end - start) / SECOND,
        observed=rows.height,
        phases=tuple(phases) or (Phase(outcome=Outcome.UNKNOWN),),
        demands=tuple(demands),
        successes=tuple(successes),
    )


def over_every_job(frame: pl.DataFrame, policy: Policy, thresholds: Thresholds) -> WhatIf:
    """The what-if of healthy jobs too, except those whose identity or outcome is unknown."""
    keys = [*thresholds.keys, "identity"]
    end = frame.select(pl.max("at")).item() or 0
    rows = frame.filter(TIMED).with_columns(identity=IDENTITY)
    named = pl.col("identity").is_not_null()
    # A URL that keeps succeeding is a poll or many pieces of work, and not one job's resends.
    rows = rows.filter(
        (FAILED | SUCCEEDED).any().over(keys) & (named | (SUCCEEDED.sum().over(keys) < 3))
    )

    def runs() -> Iterator[tuple[int, Simulation]]:
        # Most jobs are one request that went well, and those all come out the same.
        trivial = rows.select((pl.len().over(keys) == 1) & SUCCEEDED).to_series()
        if trivial.any():
            once = simulate(scenario_of(rows.filter(trivial).head(1), end), policy)
            yield from ((1, once) for _ in range(int(trivial.sum())))
        rest, start = numbered(rows.filter(~trivial), keys), 0
        for length in rest["group"].unique_counts():
            yield length, simulate(scenario_of(rest.slice(start, length), end), policy)
            start += length

    return summed(policy.name, "all", runs(), left_out=frame.height - rows.height)


def summed(
    policy: str, scope: str, runs: Iterable[tuple[int, Simulation]], left_out: int = 0
) -> WhatIf:
    """`runs` are how many submissions each job really made, and its simulation."""
    jobs = observed = simulated = given_up = delayed = pending = 0
    delay = 0.0
    for submissions, run in runs:
        jobs += 1
        observed += submissions
        simulated += run.submissions
        given_up += run.given_up
        delayed += run.delayed
        pending += run.pending
        delay = max(delay, run.delay)
    return WhatIf(
        policy=policy,
        scope=scope,
        jobs=jobs,
        observed=observed,
        simulated=simulated,
        given_up=given_up,
        delayed=delayed,
        delay=delay,
        pending=pending,
        left_out=left_out,
    )
