"""Requests that are one loop although their URLs differ, or whose status misleads.

Each step looks at the few troubled rows first, so that a healthy log costs little.
"""

import polars as pl

from retryledger.domain.outcomes import Outcome
from retryledger.domain.urls import route
from retryledger.projections.loops.frames import (
    FAILED,
    GOES_ROUND,
    GUARDED,
    NAMELESS,
    OUTCOME,
    REDIRECTED,
    SUCCEEDED,
    TIMED,
    numbered,
)
from retryledger.projections.loops.rhythm import QUICKEST_TIMER
from retryledger.projections.submission import SECOND

_CACHE_BUSTER = r"([?&])(_|_?t|_?ts|_?dc|timestamp|time|cb|nocache|r|rnd|rand|random)=[\w.%~-]{6,}"
_SLOWEST_HOP = 2 * SECOND
_MOST_CHALLENGES = 2  # as NTLM has

_AT, _URL, _CLIENT = pl.col("at"), pl.col("url").cast(pl.String), pl.col("client")


def route_of(urls: pl.Series) -> pl.Series:
    """Each URL with its ids folded."""
    distinct = urls.unique()
    routes = pl.Series([route(url) for url in distinct], dtype=pl.Categorical)
    return urls.replace_strict(distinct, routes, return_dtype=pl.Categorical)


def without_challenges(frame: pl.DataFrame) -> pl.DataFrame:
    """A 401 that only asks for the login, which the next request brings, is no failure."""
    asks = pl.col("status").is_in([401, 407]).fill_null(False) & pl.col("user").is_null()
    urls = frame.lazy().filter(asks, NAMELESS).select("url").collect()["url"]
    if urls.is_empty():
        return frame
    rows = frame.with_row_index().filter(pl.col("url").is_in(urls.unique().implode()), NAMELESS)
    answered = pl.col("run") < pl.max("run").over("group")
    changes = (
        numbered(rows, ["client", "agent", "url", "method"])
        .with_columns(run=pl.struct("group", asks).rle_id())
        .filter(asks, answered, pl.len().over("run") <= _MOST_CHALLENGES)
        .select("index", outcome=pl.lit(Outcome.UNKNOWN.value, OUTCOME))
    )
    return _updated(frame, changes)


def without_cache_busters(frame: pl.DataFrame, fewest: int) -> pl.DataFrame:
    """Take URLs that keep failing, and differ only in a timestamp or a nonce, as one job."""
    plain = _URL.str.replace_all(_CACHE_BUSTER, "${1}${2}=*")
    failing = frame.lazy().filter(FAILED, NAMELESS).select("url").unique()
    names = failing.filter(_URL.str.contains(_CACHE_BUSTER)).group_by(plain).len().collect()
    common = names.filter(pl.col("len") >= fewest)["url"]
    if common.is_empty():
        return frame
    name = pl.when(plain.is_in(common.implode())).then(plain.cast(pl.Categorical))
    return frame.with_columns(job=pl.coalesce(name, "job"), url=pl.coalesce(name, "url"))


def joined(frame: pl.DataFrame, fewest: int) -> pl.DataFrame:
    """With each chain of redirects, each run of new ids and each slowed line as one job."""
    for find in (_redirect_loops, _routes_with_new_ids, _slowed_lines):
        frame = _updated(frame, find(frame.with_row_index(), fewest))
    return frame


def _updated(frame: pl.DataFrame, changes: pl.DataFrame | None) -> pl.DataFrame:
    if changes is None or changes.is_empty():
        return frame
    return frame.with_row_index().update(changes, on="index").drop("index")


def _redirect_loops(frame: pl.DataFrame, fewest: int) -> pl.DataFrame | None:
    """A chain of redirects that keeps coming back to a path is a job that keeps failing."""
    # After a POST, only 307 and 308 make a client send the same request again.
    follows = pl.col("method").is_in(["GET", "HEAD"]).fill_null(True) | (pl.col("status") >= 307)
    hop = REDIRECTED & follows
    hops = frame.lazy().filter(hop, TIMED).select("client", "at").sort(_CLIENT.to_physical(), "at")
    quick = _CLIENT.eq_missing(_CLIENT.shift(fewest - 1)) & (
        _AT.diff(fewest - 1) <= fewest * SECOND
    )
    clients = hops.filter(quick).select("client").unique().collect()
    if clients.is_empty():
        return None
    breaks = ~hop | ~hop.shift() | _CLIENT.ne_missing(_CLIENT.shift()) | (_AT.diff() > _SLOWEST_HOP)
    path = _URL.str.extract("^([^?]*)")
    circles = (pl.len() >= fewest) & (pl.len() >= 3 * path.n_unique())
    # A check that gets a redirect each second, and does not follow it, is slower.
    followed = _AT.diff().mean() < QUICKEST_TIMER * SECOND
    name = path.min().over("chain").cast(pl.Categorical)
    return (
        frame.select("index", "client", "at", "url", "status", "method")
        .join(clients, "client", "semi", nulls_equal=True, maintain_order="left")
        .sort("client", "at", maintain_order=True)
        .with_columns(chain=breaks.fill_null(True).cum_sum())
        .filter(hop)
        .filter((circles & followed).over("chain"))
        .select("index", job=name, url=name, outcome=GOES_ROUND)
    )


def _routes_with_new_ids(frame: pl.DataFrame, fewest: int) -> pl.DataFrame | None:
    """Where one client keeps failing with a new id or nonce each time, the route is the job.

    What told the jobs apart is then their payload.
    """
    keys = ["kind", "client", "method"]
    # A 404 for each of many URLs is a search or a scan, and no failure.
    refused = FAILED & ~pl.col("status").is_in([404, 410]).fill_null(False)
    rows = frame.lazy().filter(NAMELESS)
    jobs = rows.filter(refused).group_by(*keys, "job").len().filter(pl.col("len") < fewest)
    callers = jobs.group_by(keys).len().filter(pl.col("len") >= 2 * fewest).collect()
    if callers.is_empty():
        return None
    # The route's successes come too, since they tell an outage from a loop. `route` is too slow
    # for them all, so a rough one first drops the routes where some ids keep succeeding.
    rough = _URL.str.replace_all(r"\?.*|/(?:[^/?%]|%..)*[0-9][^/?]*", "/")
    found = (
        rows.select("index", *keys, "at", "job", "url", "outcome", "status", "site")
        .join(callers.lazy(), keys, "semi", nulls_equal=True)
        .sort("at", "index")
        .with_columns(group=pl.struct(*keys, rough).hash())
        .with_columns(wins=SUCCEEDED.cum_sum().over("group"))
        .with_columns(run=refused.sum().over("group", "wins"))
        .filter(pl.max("run").over("group") >= 2 * fewest)
        .filter(FAILED.sum().over("group", "job") < fewest)
        .collect()
    )
    # A guard's job is the whole request, so a new nonce in its body makes a new one.
    count = pl.when(GUARDED).then("job").otherwise("url").filter(refused).n_unique()
    ever_new = (count >= fewest) & (count >= 0.8 * refused.sum())
    return (
        found.with_columns(route=route_of(found["url"]))
        .filter(ever_new.over(*keys, "route"))
        .select("index", payload="job", job="route", url="route")
    )


def _slowed_lines(frame: pl.DataFrame, fewest: int) -> pl.DataFrame | None:
    """Where the tries of a slowed line share neither a job nor a route, the line is the job."""
    if "slowed" not in frame.columns:
        return None
    return frame.filter("slowed", FAILED.sum().over("kind", "job") < fewest).select(
        "index", payload=pl.coalesce("payload", "job"), job="site"
    )
