"""One submission for a request that was logged more than once.

Rows are one request if they share its id, or if two loggers report it at the same moment.
Identical lines of one logger stay separate: they are what a loop looks like.
"""

from collections.abc import Sequence

import polars as pl

from retryledger.adapters.logs.frames import KNOWN, column_or_null, in_order, split, stacked
from retryledger.adapters.logs.joining.pairs import filled_from
from retryledger.projections.loops.frames import FAILED

_SECOND = 1_000_000
_MOMENT = _SECOND // 4
_ZONE_STEP = 900 * _SECOND
_OWN = ("line", "seq", "logger", "source", "file", "sort", "row", "path", "moment", "loose")
_REPLY = ("outcome", "status", "duration", "retry_after")


def on_one_clock(entries: dict[str, pl.DataFrame], zoneless: set[str]) -> dict[str, pl.DataFrame]:
    """Give times that have no zone the one that their neighbours in the file show them to be in."""
    zoned = [
        rows.select("seq", true="at") for name, rows in entries.items() if name not in zoneless
    ]
    if not zoned or not zoneless & entries.keys():
        return entries
    clock = in_order(zoned).drop_nulls()
    moved = dict(entries)
    for name in zoneless & entries.keys():
        near = entries[name].select("seq", "at").join_asof(clock, on="seq", strategy="nearest")
        ahead = near.select((pl.col("at") - pl.col("true")).median()).item() or 0
        zone = round(ahead / _ZONE_STEP) * _ZONE_STEP
        if 0 < abs(zone) <= 56 * _ZONE_STEP and abs(ahead - zone) < 30 * _SECOND:
            moved[name] = entries[name].with_columns(pl.col("at") - zone)
    return moved


def one_for_each_id(rows: pl.DataFrame) -> pl.DataFrame:
    """For a format in which every record of a request has its id. The last reply counts."""
    if "request_id" not in rows.columns:
        return rows
    shared, single = split(
        rows, pl.col("request_id").is_duplicated() & pl.col("request_id").is_not_null()
    )
    if shared.is_empty():
        return rows
    shared = shared.sort("at", FAILED, maintain_order=True)
    named = pl.col("url").is_not_null()

    def merged(name: str) -> pl.Expr:
        column = pl.col(name)
        if name in ("line", "seq", "source", "file", "at"):
            return column.filter(named).first()
        if name in _REPLY:
            last = column.filter(KNOWN).last()
            return last if name == "status" else last.fill_null(column.drop_nulls().last())
        return column.drop_nulls().first()

    others = (name for name in rows.columns if name != "request_id")
    return stacked([single, shared.group_by("request_id").agg(map(merged, others))])


def without_asides(rows: pl.DataFrame) -> pl.DataFrame:
    """Drop the rows that repeat a request's id and URL and add no reply of their own.

    Rows of one `facet`, such as one message, all stay: a client may send one id with each retry.
    """
    if "request_id" not in rows.columns:
        return rows
    request = pl.col("request_id")
    shared, single = split(rows, request.is_duplicated() & request.is_not_null())
    if shared.is_empty():
        return rows
    key = ("request_id", "path")
    shared = _with_path(shared).with_columns(column_or_null(shared, "facet", pl.UInt64))
    shared = shared.with_columns(turn=pl.int_range(pl.len()).over(*key, "status", "facet"))
    repeated = ~pl.struct(*key, "status", "turn").is_first_distinct()
    mere_mention = ~KNOWN & (KNOWN.any().over(key) | ~pl.struct(key).is_first_distinct())
    return in_order([single, shared.filter(~mere_mention).filter(~repeated).select(rows.columns)])


def without_echoes(
    rows: pl.DataFrame, loggers: Sequence[str], by: Sequence[str] = ()
) -> pl.DataFrame:
    """Merge the rows that different `loggers`, of which the first is trusted most, gave for one
    request. The columns in `by` have to agree as well."""
    columns = rows.columns
    logged = column_or_null(rows, "ended", pl.Int64).fill_null(pl.col("at"))
    # A line with no time was written at about that of the next one.
    moment = logged.backward_fill().forward_fill().fill_null(0)
    rows = _with_path(rows).with_columns(moment=moment).with_row_index("row")
    parts = {str(name): part for (name,), part in rows.partition_by("logger", as_dict=True).items()}
    kept, *others = (parts[name] for name in loggers)
    for other in others:
        kept = _merged(kept, other, ["path", *by])
    return kept.sort("row").select(columns)


def without_runs_around(runs: pl.DataFrame, sent: pl.DataFrame) -> tuple[pl.DataFrame, int]:
    """Drop the runs of tasks whose own requests tell the same story, and say how many those were.

    Most of such a task's runs sent a request, and its requests failed at least as often as it did.
    """
    at = column_or_null(runs, "ended", pl.Int64).fill_null(pl.col("at"))
    ends = runs.select("url", "worker", end=at, run="seq", failed=FAILED)
    inside = (
        sent.select("at", "worker", failed=FAILED)
        .drop_nulls()
        .sort("at")
        .join_asof(
            ends.drop_nulls().drop("failed").sort("end"),
            left_on="at",
            right_on="end",
            by="worker",
            strategy="forward",
            check_sortedness=False,
        )
        .group_by("url")
        .agg(sending=pl.col("run").n_unique(), shown=pl.sum("failed"))
    )
    tasks = ends.group_by("url").agg(pl.len(), pl.sum("failed")).join(inside, "url")
    told = tasks.filter(2 * pl.col("sending") > pl.col("len"), pl.col("shown") >= pl.col("failed"))
    kept = runs.join(told, "url", "anti", maintain_order="left")
    return kept, runs.height - kept.height


def _merged(kept: pl.DataFrame, other: pl.DataFrame, key: list[str]) -> pl.DataFrame:
    has_status = pl.col("status").is_not_null()
    coarse = any((part["at"] % _SECOND).max() in (0, None) for part in (kept, other))
    window = _SECOND + _MOMENT if coarse else _MOMENT
    links = pl.DataFrame(schema={"row": pl.UInt32, "echo": pl.UInt32})
    for ours, theirs, columns in (
        (has_status, has_status, [*key, "status"]),
        (pl.lit(True), ~has_status, key),
        (~has_status, has_status, key),
    ):
        free = kept.filter(ours, ~pl.col("row").is_in(links["row"].implode()))
        echoes = other.filter(theirs, ~pl.col("row").is_in(links["echo"].implode()))
        if free.height and echoes.height:
            links = pl.concat([links, _links(free, echoes, columns, window)])
    links = pl.concat([links, _links_in_routers(kept, other, links, key[1:], window)])
    fields = [name for name in kept.columns if name not in _OWN]
    first_echoes = links.sort("echo").unique("row", keep="first")
    said = first_echoes.join(other, left_on="echo", right_on="row").select(
        "row", pl.col(fields).name.prefix("echo ")
    )
    joined = filled_from(kept.join(said, "row", "left"), fields, "echo ").select(kept.columns)
    return pl.concat([joined, other.filter(~pl.col("row").is_in(links["echo"].implode()))])


def _links_in_routers(
    kept: pl.DataFrame, other: pl.DataFrame, links: pl.DataFrame, key: list[str], window: int
) -> pl.DataFrame:
    """What logs from inside a router, as in Express, sees only the end of the path."""
    ours = kept.filter(~pl.col("row").is_in(links["row"].implode())).drop_nulls("status")
    theirs = other.filter(~pl.col("row").is_in(links["echo"].implode())).drop_nulls("status")
    if ours.is_empty() or theirs.is_empty():
        return links.clear()
    found = _links(ours, theirs, ["status", *key], window)
    found = found.join(ours.select("row", whole=_bare(pl.col("url"))), "row")
    found = found.join(theirs.select(echo="row", end=_bare(pl.col("url"))), "echo")
    inside = pl.col("whole").str.ends_with(pl.col("end")) & (pl.col("end") != "")
    return found.filter(inside).select(links.columns)


def _links(ours: pl.DataFrame, theirs: pl.DataFrame, key: list[str], window: int) -> pl.DataFrame:
    """Within each burst of like requests, our first is their first, and so on."""
    both = pl.concat(
        part.select("row", "moment", key=pl.struct(key).hash(), fine=~FAILED, side=side)
        for side, part in enumerate((ours, theirs))
    ).sort("key", "moment", "row")
    begins = (pl.col("key") != pl.col("key").shift()) | (pl.col("moment").diff() > window)
    both = both.with_columns(burst=begins.fill_null(True).cum_sum())
    # An error log's lines are about the requests that failed.
    both = both.sort("burst", "side", "fine", maintain_order=True)
    ranked = both.select("row", "burst", "side", rank=pl.int_range(pl.len()).over("burst", "side"))
    if not theirs["at"].count():
        # Each handler that has no format prints the bare message, so there may be several copies.
        wanted, copies = ((pl.col("side") == side).sum().over("burst") for side in (0, 1))
        rank = pl.col("rank")
        ranked = ranked.with_columns(
            pl.when(copies % wanted == 0).then(rank % wanted).otherwise(rank)
        )
    first, second = split(ranked, pl.col("side") == 0)
    return first.join(second, ["burst", "rank"]).select("row", echo="row_right")


def _with_path(rows: pl.DataFrame) -> pl.DataFrame:
    urls = rows["url"].drop_nulls().unique()
    paths = urls.to_frame().select(_bare(pl.col("url"))).to_series()
    return rows.with_columns(path=pl.col("url").replace_strict(urls, paths.hash(), default=None))


def _bare(url: pl.Expr) -> pl.Expr:
    """Loggers differ in whether they give a URL's host and query."""
    path = url.cast(pl.String).str.replace(r"^[A-Za-z]+://[^/?]*", "")
    return path.str.replace(r"/?(\?.*)?$", "")
