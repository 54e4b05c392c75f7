"""One submission for a request that was logged more than once.

Rows are one request if they share its id, or if two loggers report it at the same moment.
Identical lines of one logger stay separate: they are what a loop looks like.
"""

from collections.abc import Sequence
from functools import partial, reduce

import polars as pl

from retryledger.adapters.logs.formats.schema import Format
from retryledger.adapters.logs.frames import (
    KNOWN,
    among,
    column_or_null,
    in_order,
    once_each,
    split,
    stacked,
)
from retryledger.adapters.logs.joining.pairs import filled_from, logged_at
from retryledger.projections.loops.frames import FAILED
from retryledger.projections.submission import SECOND

FORMAT_NAME = pl.col("logger").cast(pl.String).str.extract(r"^(\S+)")

_MOMENT = SECOND // 4
_ZONE_STEP = 900 * SECOND
_OWN = ("line", "seq", "logger", "source", "file", "sort", "row", "path", "moment", "loose")
_UNTIMED = " with no time"
_REPLY = ("outcome", "status", "duration", "retry_after")


def on_one_clock(
    entries: dict[Format, pl.DataFrame], zoneless: set[Format]
) -> dict[Format, pl.DataFrame]:
    """Give times that have no zone the one that their neighbours in the file show them to be in."""
    moved = dict(entries)
    zoned = [rows.select("seq", true="at") for it, rows in entries.items() if it not in zoneless]
    for format in zoneless & entries.keys() if zoned else ():
        rows, clock = entries[format], in_order(zoned).drop_nulls()
        near = rows.select("seq", "at").join_asof(clock, on="seq", strategy="nearest")
        ahead = near.select((pl.col("at") - pl.col("true")).median()).item() or 0
        zone = round(ahead / _ZONE_STEP) * _ZONE_STEP
        if 0 < abs(zone) <= 56 * _ZONE_STEP and abs(ahead - zone) < 30 * SECOND:
            moved[format] = rows.with_columns(pl.col("at") - zone)
    return moved


def one_for_each_id(rows: pl.DataFrame) -> pl.DataFrame:
    """For a format in which every record of a request has its id. The last reply counts."""
    shared, single = _sharing_an_id(rows)
    if shared.is_empty():
        return rows
    shared = shared.sort("at", FAILED, nulls_last=True, maintain_order=True)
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
    shared, single = _sharing_an_id(rows)
    if shared.is_empty():
        return rows
    key = ("request_id", "path")
    shared = _with_path(shared).with_columns(column_or_null(shared, "facet", pl.UInt64))
    shared = shared.with_columns(turn=pl.int_range(pl.len()).over(*key, "status", "facet"))
    repeated = ~pl.struct(*key, "status", "turn").is_first_distinct()
    mere_mention = ~KNOWN & (KNOWN.any().over(key) | ~pl.struct(key).is_first_distinct())
    return in_order([single, shared.filter(~mere_mention).filter(~repeated).select(rows.columns)])


def _sharing_an_id(rows: pl.DataFrame) -> tuple[pl.DataFrame, pl.DataFrame]:
    if "request_id" not in rows.columns:
        return rows.clear(), rows
    return split(rows, pl.col("request_id").is_duplicated() & pl.col("request_id").is_not_null())


def without_runs_around(runs: pl.DataFrame, sent: pl.DataFrame) -> pl.DataFrame:
    """Drop the runs of tasks whose own requests tell the same story.

    Most of such a task's runs sent a request, and its requests failed at least as often as it did.
    """
    ends = runs.select("url", "worker", end=logged_at(runs), run="seq", failed=FAILED)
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
    return runs.join(told, "url", "anti", maintain_order="left")


def one_for_each_request(parts: list[pl.DataFrame]) -> pl.DataFrame:
    """The rows of several formats, in the order of trust, without those that repeat another."""
    if any(0 < part["at"].null_count() < part.height for part in parts):
        logger = pl.col("logger").cast(pl.String)
        logger = pl.when(pl.col("at").is_null()).then(logger + _UNTIMED).otherwise(logger)
        parts = [part.with_columns(logger.cast(pl.Categorical)) for part in parts]
    loggers = list(dict.fromkeys(it for part in parts for it in sorted(part["logger"].unique())))
    rows = in_order(parts)
    same_work = ["work"] if len(parts) == 1 and "work" in rows.columns else []
    retries, rows = split(rows, column_or_null(rows, "retry", pl.Boolean))
    rows = _without_echoes(rows, loggers, same_work)
    # Handlers may repeat one rule's retry lines. Those of different rules are left to `calls`.
    if len({it.removesuffix(_UNTIMED).rstrip("0[") for it in retries["logger"].unique()}) == 1:
        retries = _without_echoes(retries, loggers, same_work)
    return in_order([rows, retries]) if retries.height else rows


def across_servers(rows: pl.DataFrame, servers: Sequence[Format]) -> pl.DataFrame:
    """A server's access log and its error log report the same requests of the same clients."""
    if len(servers) < 2 or "client" not in rows.columns:
        return rows
    names = [each.name for each in sorted(servers, key=lambda each: (each.rank, each.name))]
    rows = rows.with_columns(logger=FORMAT_NAME, seq=pl.int_range(pl.len(), dtype=pl.Int64))
    comparable = pl.all_horizontal(pl.col("at", "client").is_not_null())
    served, others = split(rows, pl.col("logger").is_in(names) & comparable)
    return in_order([_without_echoes(served, names, ["client"]), others])


def _without_echoes(rows: pl.DataFrame, loggers: Sequence[str], same: list[str]) -> pl.DataFrame:
    """Merge the rows that different `loggers`, of which the first is trusted most, gave for one
    request. The columns in `same` have to agree as well."""
    if len(loggers) < 2 or rows["logger"].n_unique() < 2:
        return rows
    # A line with no time was written at about that of the next one.
    moment = logged_at(rows).backward_fill().forward_fill().fill_null(0)
    marked = _with_path(rows).with_columns(moment=moment).with_row_index("row")
    parts = sorted(marked.partition_by("logger"), key=lambda it: loggers.index(it["logger"][0]))
    return reduce(partial(_merged, same=same), parts).sort("row").select(rows.columns)


def _merged(kept: pl.DataFrame, other: pl.DataFrame, same: list[str]) -> pl.DataFrame:
    has_status = pl.col("status").is_not_null()
    coarse = any((part["at"] % SECOND).max() in (0, None) for part in (kept, other))
    window = SECOND + _MOMENT if coarse else _MOMENT
    links = pl.DataFrame(schema={"row": pl.UInt32, "echo": pl.UInt32})
    for ours, theirs, key in (
        (has_status, has_status, ["path", "status"]),
        (pl.lit(True), ~has_status, ["path"]),
        (~has_status, has_status, ["path"]),
        (has_status, has_status, ["status"]),
    ):
        free = kept.filter(ours, ~among("row", links["row"]))
        echoes = other.filter(theirs, ~among("row", links["echo"]))
        if free.height and echoes.height:
            found = _links(free, echoes, [*key, *same], window)
            links = pl.concat([links, found if "path" in key else _in_routers(found, free, echoes)])
    fields = [name for name in kept.columns if name not in _OWN]
    first_echoes = links.sort("echo").unique("row", keep="first")
    said = first_echoes.join(other, left_on="echo", right_on="row").select(
        "row", pl.col(fields).name.prefix("echo ")
    )
    joined = filled_from(kept.join(said, "row", "left"), fields, "echo ").select(kept.columns)
    return pl.concat([joined, other.filter(~among("row", links["echo"]))])


def _in_routers(links: pl.DataFrame, ours: pl.DataFrame, theirs: pl.DataFrame) -> pl.DataFrame:
    """What logs from inside a router, as in Express, sees only the end of the path."""
    found = links.join(ours.select("row", whole=_bare(pl.col("url"))), "row")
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
    return rows.with_columns(path=once_each(rows["url"], lambda urls: _bare(pl.lit(urls)).hash()))


def _bare(url: pl.Expr) -> pl.Expr:
    """Loggers differ in whether they give a URL's host and query."""
    path = url.cast(pl.String).str.replace(r"^[A-Za-z]+://[^/?]*", "")
    return path.str.replace(r"/?(\?.*)?$", "")
