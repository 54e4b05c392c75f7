"""Finding storms: many jobs at one host, each retried in the same stretch of time."""

from dataclasses import dataclass

import polars as pl

from retryledger.domain.time import from_micros
from retryledger.domain.urls import host_of
from retryledger.projections.loops import traffic
from retryledger.projections.loops.frames import (
    FAILED,
    IDENTITY,
    SUCCEEDED,
    TIMED,
    TOLD_WAIT,
    numbered,
    rows_matching,
)
from retryledger.projections.loops.rows import Rows
from retryledger.projections.loops.sameness import route_of
from retryledger.projections.loops.thresholds import Thresholds
from retryledger.projections.loops.verdicts import STOP_AT_THE_HOST, Storm
from retryledger.projections.submission import SECOND, URL_PATTERN, Submission, is_url

_FEWEST_JOBS = 10
_LEAST_LOAD = 2  # times what the same clients would have sent to the host with no retries
_LULL = 60 * SECOND  # with no job being retried, which ends a storm

_AT, _GAP = pl.col("at"), pl.col("gap")
_KNOWN = pl.col("work").is_not_null() | (pl.col("attempt") > 1).fill_null(False)
# Without an id, a repeated 404 is a scanner or a broken link far more often than a retry.
_RETRYABLE = FAILED & (_KNOWN | ~pl.col("outcome").is_in(["http_4xx", "authentication"]))


@dataclass(frozen=True)
class StormCase:
    storm: Storm
    rows: pl.DataFrame
    """In time order. Each `episode` is one job's failures, and the success that ended them."""


def find_storms(frame: pl.DataFrame, thresholds: Thresholds) -> list[StormCase]:
    """Most submitted first."""
    rows = _retried_jobs(frame, thresholds)
    if rows.height < 2 * _FEWEST_JOBS:
        return []
    rows = _with_episodes(rows, thresholds)
    episodes = _retried_episodes(rows)
    if episodes.height < _FEWEST_JOBS:
        return []
    latest = pl.col("last").cum_max().shift().over("kind", "place")
    crowds = (
        episodes.with_columns(place=_places(episodes["url"]))
        .sort("kind", "place", "first")
        .with_columns(crowd=(pl.col("first") > latest + _LULL).fill_null(True).cum_sum())
        .filter(pl.col("group").n_unique().over("crowd") >= _FEWEST_JOBS)
    )
    members = rows.join(crowds.select("episode", "crowd", "place"), "episode").sort("at", "episode")
    cases = [
        _case(crowd) for crowd in members.partition_by("crowd") if _multiplies_load(crowd, frame)
    ]
    return sorted(cases, key=lambda case: (-case.storm.submissions, case.storm.first))


def _retried_jobs(frame: pl.DataFrame, thresholds: Thresholds) -> pl.DataFrame:
    """Every row of the jobs that may have been retried."""
    keys = thresholds.keys
    wanted = (
        frame.lazy()
        .filter(_RETRYABLE, TIMED)
        .group_by(keys)
        .agg(keep=(pl.len() >= 2) | _KNOWN.any(), works=IDENTITY.n_unique())
        .filter("keep")
        .collect()
    )
    if wanted["works"].sum() < _FEWEST_JOBS:
        return frame.clear()
    return rows_matching(frame, wanted.select(keys)).filter(TIMED, FAILED | SUCCEEDED)


def _with_episodes(rows: pl.DataFrame, thresholds: Thresholds) -> pl.DataFrame:
    rows = rows.with_columns(identity=IDENTITY)
    rows = numbered(rows, [*thresholds.keys, "identity"])
    same_job = (pl.col("group") == pl.col("group").shift()).fill_null(False)
    # A job whose count of tries starts again was sent anew, as by an operator.
    anew = (pl.col("attempt") == 1).fill_null(False)
    follows_failure = same_job & _RETRYABLE.shift() & (thresholds.gap * SECOND > _GAP) & ~anew
    return (
        rows.with_columns(gap=pl.when(same_job).then(_AT.diff()), told=TOLD_WAIT.shift())
        .with_columns(retry=follows_failure.fill_null(False))
        .with_columns(episode=(~pl.col("retry")).cum_sum())
    )


def _retried_episodes(rows: pl.DataFrame) -> pl.DataFrame:
    """One row for each episode whose later requests are retries, and not ordinary traffic."""
    retry, tries = pl.col("retry"), pl.col("tries")
    agent, url = pl.col("agent").cast(pl.String), pl.col("url").cast(pl.String)
    episodes = (
        rows.with_columns(
            obeyed=retry & (pl.col("told") * SECOND <= _GAP + SECOND) & (pl.col("told") > 0),
            shrinks=retry & retry.shift() & (_GAP.shift() * 0.7 > _GAP + SECOND),
        )
        .group_by("episode")
        .agg(
            pl.first("group", "kind", "url", "agent", "client"),
            first=_AT.first(),
            last=_AT.last(),
            tries=pl.len(),
            failures=FAILED.sum(),
            known=_KNOWN.any(),
            before=_GAP.first(),
            obeyed=pl.col("obeyed").sum(),
            orderly=~pl.col("shrinks").any(),
        )
        .filter(pl.col("failures") >= 2, pl.col("obeyed") < (tries - 1) / 2)
    )
    # A poller that fails keeps the pace it had, so its requests add no load.
    pace = (pl.col("last") - pl.col("first")) / (tries - 1)
    hurried = (pl.col("before") > 2 * pace + SECOND).fill_null(True)
    by_hand = agent.str.contains(traffic.BY_HAND).fill_null(
        pl.col("client").is_not_null() | url.str.starts_with("/")
    )
    automatic = (tries >= 3) & (
        ~by_hand | ((tries >= 4) & pl.col("orderly") & (pace < 20 * SECOND))
    )
    named = url.str.contains(URL_PATTERN) & ~url.str.contains(traffic.ASSET)
    return episodes.filter(pl.col("known") | (named & hurried & automatic))


def _places(urls: pl.Series) -> pl.Series:
    """A URL's host, which is empty for a bare path, or a task's name."""
    distinct = urls.unique().cast(pl.String)
    places = [host_of(url) if is_url(url) else url for url in distinct]
    return urls.cast(pl.String).replace_strict(distinct, places, return_dtype=pl.String)


def _multiplies_load(crowd: pl.DataFrame, frame: pl.DataFrame) -> bool:
    """A crawl of thousands of pages that retries a dozen of them is not a storm."""
    rows = Rows(crowd)
    meanwhile = frame.select("at", "kind", "client", "url").filter(
        _AT.is_between(rows.start, rows.end),
        pl.col("kind") == rows.first.kind,
        pl.col("client").is_in(crowd["client"].unique().implode(), nulls_equal=True),
    )
    sent = int((_places(meanwhile["url"]) == crowd["place"][0]).sum())
    return sent >= _LEAST_LOAD * (sent - int(crowd["retry"].sum()))


def _case(crowd: pl.DataFrame) -> StormCase:
    rows, failures = Rows(crowd), Rows(crowd.filter(FAILED))
    routes = Rows(crowd.select(route=route_of(crowd["url"])))
    url, jobs = routes.commonest("route"), crowd["group"].n_unique()
    storm = Storm(
        host=(crowd["place"][0] or None) if is_url(url) else None,
        kind=rows.first.kind,
        url=url,
        jobs=jobs,
        submissions=len(rows),
        failures=len(failures),
        amplification=len(rows) / jobs,
        first=from_micros(rows.start),
        last=from_micros(rows.end),
        clients=crowd["client"].drop_nulls().n_unique(),
        client=rows.commonest("client"),
        agent=rows.commonest("agent"),
        cause=failures.cause,
        setting=STOP_AT_THE_HOST.setting,
        remedy=STOP_AT_THE_HOST.remedy,
    )
    return StormCase(storm, crowd.select(*Submission._fields, "episode"))
