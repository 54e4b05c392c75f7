"""Requests that are one loop although their URLs differ, or although none is logged as failed.

Each step looks at the few troubled rows first, so that a healthy log costs little.
"""

import polars as pl

from retryledger.domain.outcomes import Outcome
from retryledger.domain.urls import route
from retryledger.projections.loops.frames import (
    CALLS,
    FAILED,
    GUARDED,
    OUTCOME,
    REDIRECTED,
    SUCCEEDED,
    TIMED,
)
from retryledger.projections.loops.rhythm import QUICKEST_TIMER
from retryledger.projections.submission import SECOND

_CACHE_BUSTER = r"([?&])(_|_?t|_?ts|_?dc|timestamp|time|cb|nocache|r|rnd|rand|random)=[\w.%~-]{6,}"
_SLOWEST_HOP = 2 * SECOND

_AT, _URL, _CLIENT = pl.col("at"), pl.col("url").cast(pl.String), pl.col("client")
_NAMELESS = pl.col("work").is_null()


def route_of(urls: pl.Series) -> pl.Series:
    """Each URL with its ids folded."""
    distinct = urls.unique()
    routes = pl.Series([route(url) for url in distinct], dtype=pl.Categorical)
    return urls.replace_strict(distinct, routes, return_dtype=pl.Categorical)


def as_guarded(frame: pl.DataFrame) -> pl.DataFrame:
    """A guard's rows as a log would have them.

    Its `work` is a digest of the request, so a new one is a new payload and not a new task. A count
    of the very same request becomes that many rows.
    """
    if not frame["site"].count():
        return frame
    count = pl.when(_NAMELESS).then(1).otherwise(CALLS)
    step = pl.col("span").fill_null(0) * SECOND / (CALLS - 1).clip(1)
    return (
        frame.with_columns(nth=pl.int_ranges(count, dtype=pl.UInt32))
        .explode("nth")
        .with_columns(
            at=_AT + (pl.col("nth") * step).cast(pl.Int64),
            payload=pl.when(GUARDED).then("work").otherwise("payload"),
            work=pl.when(~GUARDED).then("work"),
            calls=CALLS // count,
        )
        .drop("nth")
    )


def without_cache_busters(frame: pl.DataFrame, fewest: int) -> pl.DataFrame:
    """Take URLs that keep failing, and differ only in a timestamp or a nonce, as one job."""
    plain = _URL.str.replace_all(_CACHE_BUSTER, "${1}${2}=*")
    failing = frame.lazy().filter(FAILED, _NAMELESS).select("url").unique()
    names = failing.filter(_URL.str.contains(_CACHE_BUSTER)).group_by(plain).len().collect()
    common = names.filter(pl.col("len") >= fewest)["url"]
    if common.is_empty():
        return frame
    name = pl.when(plain.is_in(common.implode())).then(plain.cast(pl.Categorical))
    return frame.with_columns(job=pl.coalesce(name, "job"), url=pl.coalesce(name, "url"))


def joined(frame: pl.DataFrame, fewest: int) -> pl.DataFrame:
    """With each chain of redirects, and each run of new ids at one route, as one job."""
    for find in (_redirect_loops, _routes_with_new_ids):
        changes = find(frame.with_row_index(), fewest)
        if changes is not None and changes.height:
            frame = frame.with_row_index().update(changes, on="index").drop("index")
    return frame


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
        .select("index", job=name, url=name, outcome=pl.lit(Outcome.UNEXPECTED.value, OUTCOME))
    )


def _routes_with_new_ids(frame: pl.DataFrame, fewest: int) -> pl.DataFrame | None:
    """Where one client keeps failing with a new id or nonce each time, the route is the job.

    What told the jobs apart is then their payload.
    """
    keys = ["kind", "client", "method"]
    # A 404 for each of many URLs is a search or a scan, and no failure.
    refused = FAILED & ~pl.col("status").is_in([404, 410]).fill_null(False)
    rows = frame.lazy().filter(_NAMELESS)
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
