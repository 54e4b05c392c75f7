"""What a client did against the stand-in, diagnosed as its log would be."""

import math
import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, pairwise, takewhile
from statistics import median
from typing import Any, Literal

import polars as pl

from retryledger.adapters.stand_in import Arrival, StandIn
from retryledger.domain.errors import RetryLedgerError
from retryledger.domain.outcomes import FAILURES, SUCCESSES, Outcome
from retryledger.domain.simulation.scenario import Scenario
from retryledger.domain.text import plural
from retryledger.domain.time import DAY, spoken
from retryledger.projections.loops.analysis import analyse, patterns_of
from retryledger.projections.loops.estimates import Estimate, estimate
from retryledger.projections.loops.frames import frame_of
from retryledger.projections.loops.thresholds import Thresholds
from retryledger.projections.loops.verdicts import Finding, Pattern
from retryledger.projections.submission import DEFAULT_KIND, SECOND, Submission

Ended = Literal["finished", "max", "timeout", "duration"]

_PHRASES = {
    Pattern.NESTED_RETRIES: "nested retries",
    Pattern.IGNORED_RATE_LIMIT: "rate limit ignored",
    Pattern.OVERLAPPING_SENDS: "overlapping sends",
    Pattern.NO_BACKOFF: "no backoff",
    Pattern.NO_CAP: "no cap seen",
    Pattern.RESUBMISSION_AFTER_SUCCESS: "sent again after success",
}
# These are faults in a run of any length, so they need not pass the thresholds of a loop.
_ALWAYS_WRONG = (Pattern.NESTED_RETRIES, Pattern.IGNORED_RATE_LIMIT)
_NO_WAIT = 0.04  # seconds
# Not a whole second, so that the diagnosis takes the times as precise.
_START = 1_900_000_000 * SECOND + 1


class NeverCalled(RetryLedgerError, AssertionError):
    """The client sent nothing to the stand-in, so nothing was measured."""


@dataclass(frozen=True, kw_only=True, repr=False)
class Reproduction:
    """One measurement of one client. It is not a bound: another run may differ."""

    submissions: int
    patterns: tuple[Pattern, ...]
    summary: str
    succeeded: bool
    """The last request got a successful reply. In a storm, every job's did."""
    ended: Ended
    """`finished` if the client ended by itself, or else the limit at which it was stopped."""
    inconclusive: bool
    """The client had not finished when the time was up, or it finished before any failure."""
    seconds: float
    """From the first request to the end, on the client's clock."""
    findings: tuple[Finding, ...]
    estimate: Estimate | None
    """Of the piece of work that was sent most often."""
    requests: tuple[Arrival, ...]
    result: Any = field(default=None, compare=False)
    """What the function returned, or the command's exit code."""
    error: BaseException | None = field(default=None, compare=False)
    """What the function raised, as most clients do when they give up."""

    def __str__(self) -> str:
        return self.summary

    def __repr__(self) -> str:
        return f"<{self.summary}>"


class Inconclusive(RetryLedgerError, TimeoutError):
    """The run cannot tell a loop from a good client. `run` is what it did measure."""

    def __init__(self, run: Reproduction, advice: str) -> None:
        super().__init__(f"{run.summary}. {advice}")
        self.run = run


def default_limit(scenario: Scenario) -> int:
    """The requests after which a runaway client is ended, if the user names no limit."""
    return max(10_000, 25 * len(scenario.jobs))


def environment(url: str, jobs: int) -> Mapping[str, str]:
    """The variables that lead a client to the stand-in, past any proxy."""
    exempt = os.environ.get("no_proxy") or os.environ.get("NO_PROXY")
    exempt = exempt if exempt == "*" else ",".join(filter(None, (exempt, "127.0.0.1")))
    return {
        "RETRYLEDGER_URL": url,
        "RETRYLEDGER_JOBS": str(jobs or 1),
        "no_proxy": exempt,
        "NO_PROXY": exempt,
    }


def never_called(stand_in: StandIn, what_happened: str, advice: str) -> NeverCalled:
    if stand_in.not_http:
        advice = "it connected, but did not speak plain HTTP/1.1; the stand-in has no TLS"
    return NeverCalled(
        f"the client never called the stand-in server, so nothing was measured: it "
        f"{what_happened}; {advice}"
    )


def measure(
    scenario: Scenario,
    arrivals: Sequence[Arrival],
    ended: Ended,
    seconds: float,
    *,
    result: Any = None,
    error: BaseException | None = None,
) -> Reproduction:
    storm = bool(scenario.jobs)
    works: dict[tuple[str, str, str], list[Arrival]] = defaultdict(list)
    for arrival in arrivals:
        works[arrival.method, arrival.path, arrival.payload].append(arrival)
    busiest = max(works.values(), key=len)
    if len(busiest) == 1 and not storm:  # a timestamp in the URL or body makes each one differ
        busiest = [arrival for arrival in arrivals if arrival.method == arrivals[-1].method]
    failures = len(list(takewhile(lambda arrival: arrival.outcome in FAILURES, busiest)))
    retries = busiest[: failures + 1]
    # A client that sat out a long silence had given up, even if its process stayed.
    pause = max((b.at - a.at for a, b in pairwise(retries)), default=math.inf)
    silent = ended == "duration" and seconds - retries[-1].at > 10 * pause + 3600
    gave_up = failures == len(retries) and (ended == "finished" or silent)
    rows = frame_of(_rows(retries))
    guess = estimate(rows, gave_up)

    findings = {each.pattern: each for each in _loop_findings(arrivals, ended, gave_up)}
    if len(works) < len(arrivals):
        for each in _run_findings(rows, guess):
            findings.setdefault(each.pattern, each)
    patterns = tuple(pattern for pattern in Pattern if pattern in findings)
    lasts = [work[-1] for work in works.values()] if storm else arrivals[-1:]
    done = sum(last.outcome in SUCCESSES for last in lasts)

    phrases = dict(_PHRASES)
    if guess and guess.nesting > 1:
        outer = math.ceil(guess.attempts / guess.nesting)
        phrases[Pattern.NESTED_RETRIES] = f"{outer:,} outer tries of {guess.nesting}"
    if any(arrival.retry_after for arrival in arrivals):
        phrases[Pattern.IGNORED_RATE_LIMIT] = "Retry-After ignored"
    summary = plural(len(arrivals), "request")
    if several := 1 < len(works) < len(arrivals) or storm:
        summary += f" for {plural(len(works), 'job')}"
    if patterns:
        summary += ": " + ", ".join(phrases[pattern] for pattern in patterns)
    summary += f"; {_ending(arrivals[-1], ended, seconds, done, len(lasts), several)}"
    if error and ended == "finished" and not storm:
        summary += f", and raised {type(error).__name__}"
    untested = ended == "finished" and _met_no_failure(scenario, arrivals)
    if untested:
        summary += ", before the server first failed"
    if inconclusive := untested or ended in ("timeout", "duration"):
        summary = f"inconclusive: {summary}"
    return Reproduction(
        submissions=len(arrivals),
        patterns=patterns,
        summary=summary,
        succeeded=done == len(lasts),
        ended=ended,
        inconclusive=inconclusive,
        seconds=seconds,
        findings=tuple(findings[pattern] for pattern in patterns),
        estimate=guess,
        requests=tuple(arrivals),
        result=result,
        error=error,
    )


def _met_no_failure(scenario: Scenario, arrivals: Sequence[Arrival]) -> bool:
    fails = any(each.outcome in FAILURES for each in (*scenario.phases, *scenario.turns))
    return fails and not any(each.outcome in FAILURES for each in arrivals)


def _loop_findings(arrivals: Sequence[Arrival], ended: Ended, gave_up: bool) -> list[Finding]:
    rows = _rows(arrivals)
    thresholds = Thresholds()
    if ended == "max":  # we cut the run short, so it must not be excused for being short
        thresholds = Thresholds(failures=min(thresholds.failures, max(4, len(rows))), gap=DAY)
    elif gave_up:  # a log shows that a client stopped by going on without it
        later = rows[-1].at + round(100 * DAY * SECOND)
        rows.append(Submission(later, "", "", DEFAULT_KIND, "GET", Outcome.OK))
    loops = analyse(frame_of(rows), None, thresholds).loops
    return [finding for loop in reversed(loops) for finding in loop.findings]


def _run_findings(rows: pl.DataFrame, guess: Estimate | None) -> list[Finding]:
    if guess and guess.nesting > 1:
        rows = rows.with_columns(attempt=pl.int_range(pl.len()) % guess.nesting + 1)
    return [each for each in patterns_of(rows) if each.pattern in _ALWAYS_WRONG]


def _rows(arrivals: Sequence[Arrival]) -> list[Submission]:
    """With the shortest gaps evened out, or a busy machine could pass for a backoff or a burst."""
    gaps = [later.at - earlier.at for earlier, later in pairwise(arrivals)]
    usual = median([gap for gap in gaps if gap < _NO_WAIT] or [0.0])
    times = accumulate((usual if gap < _NO_WAIT else gap for gap in gaps), initial=0.0)
    return list(map(_row, arrivals, times))


def _row(arrival: Arrival, at: float) -> Submission:
    return Submission(
        at=_START + round(at * SECOND),
        job=arrival.path,
        url=arrival.path,
        kind=DEFAULT_KIND,
        method=arrival.method,
        outcome=arrival.outcome,
        status=arrival.status,
        retry_after=arrival.retry_after,
        payload=arrival.payload,
        agent="program",
        attempt=arrival.attempt,
    )


def _ending(
    last: Arrival, ended: Ended, seconds: float, done: int, jobs: int, several: bool
) -> str:
    if ended == "max":
        return f"it was stopped at the limit, after {spoken(last.at)}"
    if ended == "finished":
        if jobs > 1:
            return f"{done:,} of the jobs had succeeded when it ended, after {spoken(seconds)}"
        how = "it succeeded" if done else "it ended without success"
        if several:  # the others may have ended differently
            how = f"its last request {'succeeded' if done else 'failed'},"
        return f"{how} after {spoken(seconds)}"
    if last.status is None and last.outcome != Outcome.CONNECTION:
        return f"it was stopped after {spoken(seconds)}, while waiting for a reply"
    return f"it was still running after {spoken(seconds)}, and was stopped"
