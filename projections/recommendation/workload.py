"""The jobs of a log's loops and storms, as scenarios that a policy can be tried on."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import pairwise
from typing import Any

import polars as pl

from retryledger.domain.outcomes import FAILURES
from retryledger.domain.simulation.scenario import Phase, Scenario, StormJob
from retryledger.projections.loops.analysis import Analysis, Case
from retryledger.projections.loops.storms import StormCase
from retryledger.projections.recommendation.storm_scenarios import episodes_of, phases_of
from retryledger.projections.submission import SECOND

_MANY_DEMANDS = 2000


@dataclass(frozen=True)
class LoggedJob:
    observed: int
    outage: float | None
    """The longest that the server failed it for, if the log shows the server recovering."""
    build: Callable[[], Scenario]
    """A storm has many jobs, of which few may be needed."""
    stride: int = 1
    """How many of the log's demands each one of the scenario's stands for."""

    @cached_property
    def scenario(self) -> Scenario:
        return self.build()


def jobs_of(analysis: Analysis) -> list[LoggedJob]:
    """In order of outage. A job that is both a loop and part of a storm comes once."""
    loops = [case for case in analysis.cases if case.loop.identified]
    jobs = list(map(_loop_job, loops))
    for storm in analysis.storm_cases:
        jobs += _storm_jobs(storm, loops)
    return sorted(jobs, key=lambda job: -1 if job.outage is None else job.outage)


def sample(jobs: Sequence[LoggedJob], size: int) -> list[tuple[LoggedJob, int]]:
    """At most about `size` of them, each with how many it stands for.

    The last one, whose outage is the longest, stands for itself alone.
    """
    if len(jobs) <= size:
        return [(job, 1) for job in jobs]
    edges = [(len(jobs) - 1) * n // (size - 1) for n in range(size)]
    return [(jobs[(a + b) // 2], b - a) for a, b in pairwise([*edges, len(jobs)])]


def passing_failures(scenario: Scenario) -> list[Phase]:
    """The failures that a success came after."""
    last = max(scenario.successes, default=-1)
    return [each for each in scenario.phases if each.outcome in FAILURES and each.at <= last]


def _loop_job(case: Case) -> LoggedJob:
    outages, since = [], None
    for phase in case.scenario.phases:
        if phase.outcome in FAILURES:
            since = phase.at if since is None else since
        elif since is not None:
            outages.append(phase.at - since)
            since = None
    whole, demands = case.scenario, case.scenario.demands
    stride = 1
    if len(demands) > _MANY_DEMANDS:
        # A policy merges demands that are this close, so a few of them do as well as all.
        in_a_minute = int(60 * len(demands) / max(demands[-1].at, 1))
        stride = max(1, min(len(demands) // _MANY_DEMANDS, in_a_minute))
    kept = {"demands": demands[stride - 1 :: stride], "successes": whole.successes[::stride]}
    build = partial(whole.model_copy, update=kept)
    return LoggedJob(case.loop.submissions, max(outages, default=None), build, stride)


def _storm_jobs(storm: StormCase, loops: Sequence[Case]) -> Iterator[LoggedJob]:
    rows, about = storm.rows, storm.storm
    start, end = rows["at"][0], rows["at"][-1]
    server = Scenario(phases=phases_of(rows), duration=(end - start) / SECOND)
    episodes = episodes_of(rows)
    same = ["at", "job", "client", "work", "payload"]
    meanwhile = [
        c.rows[same] for c in loops if c.loop.first <= about.last and about.first <= c.loop.last
    ]
    if meanwhile:
        counted = rows.join(pl.concat(meanwhile), same, "semi", nulls_equal=True)
        episodes = episodes.join(counted, "episode", "anti", maintain_order="left")
    columns = episodes.select("observed", "at", "done", "recovers")
    for number, (observed, at, done, recovers) in enumerate(columns.iter_rows()):
        end = recovers if done is None else done
        build = partial(_alone, server, number, at=at, done=done, recovers=recovers)
        yield LoggedJob(observed, None if end is None else end - at, build)


def _alone(server: Scenario, number: int, **job: Any) -> Scenario:
    return server.alone(StormJob(**job), number)
