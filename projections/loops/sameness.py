"""Requests that are one loop although their URLs differ, or although none is logged as failed."""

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
from retryledger.projections.submission import SECOND

_CACHE_BUSTER = r"([?&])(_|_?t|_?ts|_?dc|timestamp|time|cb|nocache|r|rnd|rand|random)=[\w.%~-]{6,}"
_SLOWEST_HOP = 2 * SECOND

_AT, _URL = pl.col("at"), pl.col("url")
_NAMELESS = pl.col("work").is_null()


def route_of(urls: pl.Series) -> pl.Series:
    """Each URL with its ids folded."""
    distinct = urls.unique()
    routes = pl.Series([route(url) for url in distinct], dtype=pl.Categorical)
    return urls.replace_strict(distinct, routes, return_dtype=pl.Categorical)


def without_cache_busters(frame: pl.DataFrame, fewest: int) -> pl.DataFrame:
    """Take URLs that keep failing, and differ only in a timestamp or a nonce, as one job."""

    def plain(urls: pl.DataFrame) -> pl.DataFrame:
        text = _URL.cast(pl.String)
        return urls.filter(text.str.contains(_CACHE_BUSTER)).with_columns(
            plain=text.str.replace_all(_CACHE_BUSTER, "${1}${2}=*")
        )

    failing = frame.lazy().filter(FAILED, _NAMELESS).select("url").unique()
    common = plain(failing.collect()).filter(pl.len().over("plain") >= fewest)["plain"].unique()
    if common.is_empty():
        return frame
    names = plain(frame.select("url").unique()).filter(pl.col("plain").is_in(common.implode()))
    renamed = frame.select("url").join(
        names.cast(pl.Categorical), "url", "left", maintain_order="left"
    )
    return _renamed(frame, renamed["plain"])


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


def by_route(frame: pl.DataFrame, fewest: int) -> pl.DataFrame:
    """Where one client fails with a new id or nonce each time, take the route as the job.

    What told the jobs apart is then their payload.
    """
    keys = ["kind", "client", "method"]
    # A 404 for each of many URLs is a search or a scan, and no failure.
    refused = FAILED & ~pl.col("status").is_in([404, 410]).fill_null(False)
    once = (
        frame.lazy()
        .filter(refused, _NAMELESS)
        .group_by(*keys, "job", "url")
        .agg(pl.len(), guarded=GUARDED.first())
        .filter(pl.col("len") < fewest)
        .filter(pl.len().over(keys) >= fewest)
        .collect()
    )
    if once.is_empty():
        return frame
    routes = (
        once.with_columns(route=route_of(once["url"]))
        .group_by(*keys, "route")
        .agg(
            jobs=pl.when(pl.first("guarded")).then(pl.len()).otherwise(_URL.n_unique()),
            failures=pl.sum("len"),
        )
        .filter(pl.col("jobs") >= fewest, pl.col("jobs") >= 0.8 * pl.col("failures"))
    )
    if routes.is_empty():
        return frame
    # The route's successes come too, since they tell an outage from a loop.
    rows = (
        frame.select(*keys, "at", "job", "url", "work", "outcome", "status")
        .with_row_index()
        .filter(_NAMELESS)
        .join(routes, keys, "semi", nulls_equal=True)
        .sort("at", "index")
    )
    # Where some ids succeed they are different work. A rough route finds that far sooner.
    rough = _URL.cast(pl.String).str.replace_all(r"\?.*|[^/]*[0-9][^/?]*", "").hash()
    group = pl.struct(*(pl.col(key).to_physical() for key in keys), rough).hash()
    rows = (
        rows.with_columns(group=group)
        .with_columns(wins=SUCCEEDED.cum_sum().over("group"))
        .with_columns(run=refused.sum().over("group", "wins"))
        .filter(pl.max("run").over("group") >= 2 * fewest)
        .filter(FAILED.sum().over("group", "job") < fewest)
    )
    rows = rows.with_columns(route=route_of(rows["url"])).join(
        routes, [*keys, "route"], "semi", nulls_equal=True
    )
    names = _spread(frame, rows, "route")
    payload = pl.when(names.is_null()).then("payload").otherwise("job")
    return _renamed(frame.with_columns(payload=payload), names)


def with_redirect_loops(frame: pl.DataFrame, fewest: int) -> pl.DataFrame:
    """Take a chain of redirects that keeps coming back to a path as one job that keeps failing."""
    # After a POST, only 307 and 308 make a client send the same request again.
    follows = pl.col("method").is_in(["GET", "HEAD"]).fill_null(True) | (pl.col("status") >= 307)
    hop = REDIRECTED & follows
    hops = frame.lazy().filter(hop, TIMED).select("client", "at").sort("client", "at")
    quick = (_AT - _AT.shift(fewest - 1) <= fewest * SECOND) & pl.col("client").eq_missing(
        pl.col("client").shift(fewest - 1)
    )
    clients = hops.filter(quick).select("client").unique().collect()
    if clients.is_empty():
        return frame
    breaks = ~hop | ~hop.shift() | pl.col("client").ne_missing(pl.col("client").shift())
    path = pl.col("path")
    rows = (
        frame.select("client", "at", "url", "status", "method")
        .with_row_index()
        .join(clients, "client", "semi", nulls_equal=True, maintain_order="left")
        .sort("client", "at", maintain_order=True)
        .with_columns(chain=(breaks | (_AT.diff() > _SLOWEST_HOP)).fill_null(True).cum_sum())
        .filter(hop)
        .with_columns(path=_URL.cast(pl.String).str.extract("^([^?]*)"))
        .filter(
            (
                (pl.len() >= fewest)
                & (pl.len() >= 3 * path.n_unique())
                # A check that gets a redirect each second, and does not follow it, is slower.
                & (_AT.diff().mean() < 0.75 * SECOND)
            ).over("chain")
        )
        .with_columns(path.min().over("chain").cast(pl.Categorical))
    )
    names = _spread(frame, rows, "path")
    stuck = pl.lit(Outcome.UNEXPECTED.value, OUTCOME)
    return _renamed(frame, names).with_columns(
        outcome=pl.when(names.is_null()).then("outcome").otherwise(stuck)
    )


def _spread(frame: pl.DataFrame, some: pl.DataFrame, column: str) -> pl.Series:
    """A column of some of the frame's rows, with null for the others."""
    every = frame.select(index=pl.int_range(pl.len(), dtype=pl.UInt32))
    return every.join(some.select("index", column), "index", "left", maintain_order="left")[column]


def _renamed(frame: pl.DataFrame, names: pl.Series) -> pl.DataFrame:
    return frame.with_columns(pl.coalesce(names, name).alias(name) for name in ("job", "url"))
