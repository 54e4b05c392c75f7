"""Joining the lines that one format logs about one request: its start, its end and details."""

import polars as pl

from retryledger.adapters.logs.formats.schema import Format
from retryledger.adapters.logs.frames import KNOWN, ROLE, among, column_or_null, in_order, split
from retryledger.adapters.logs.tally import Tally
from retryledger.domain.text import plural
from retryledger.projections.loops.frames import FAILED, OUTCOME

_ROLE = pl.col("role")
_IS_START = _ROLE == "start"
_OWN = ("line", "seq", "role", "logger", "pair", "row")
_FROM_START = ("at", "url", "method", "client", "work")
_OTHER = "other "
_FARTHEST = 200
"""Entries between a start and its end where no id links them. A start further back never ended."""


def paired(format: Format, entries: pl.DataFrame, tally: Tally) -> pl.DataFrame:
    """A row for each request among one file's entries, which are in the order they were logged."""
    roles = set(entries["role"].unique())
    if (roles != {"request"} or "pair" in entries.columns) and _is_newest_first(entries):
        entries = entries.with_columns(-pl.col("seq")).reverse()
    if roles == {"request"}:
        return entries.drop("role", "pair", strict=False)
    if "pair" not in entries.columns and not format.rule:
        entries = _by_request(entries)
    rows = entries.with_columns(column_or_null(entries, "pair", pl.UInt64).fill_null(0))
    rows = rows.with_row_index("row")
    remarks, rows = split(rows, _ROLE.is_in(["detail", "preface", "context"]))
    if "detail" in roles:
        rows = _with_remarks(rows, remarks.filter(_ROLE == "detail"), after=True)
    if "preface" in roles:
        rows = _with_remarks(rows, remarks.filter(_ROLE == "preface"), after=False)
    if "start" in roles:
        rows = _with_ends(format, rows, tally)
    return rows.drop("role", "pair", "row")


def logged_at(rows: pl.DataFrame) -> pl.Expr:
    """When the last line about each request was written."""
    return column_or_null(rows, "ended", pl.Int64).fill_null(pl.col("at"))


def _is_newest_first(entries: pl.DataFrame) -> bool:
    """CloudWatch and Grafana export so, and then a request's end comes before its start."""
    steps = entries["at"].drop_nulls().diff()
    return bool((steps < 0).sum() > 3 * (steps > 0).sum())


def _by_request(entries: pl.DataFrame) -> pl.DataFrame:
    """Records of no known format end the start that has their request id, or else their URL."""
    request = pl.struct(column_or_null(entries, "method"), "url").hash()
    return entries.with_columns(
        pair=column_or_null(entries, "request_id", pl.UInt64).fill_null(request),
        role=pl.when((_ROLE == "request") & KNOWN).then(pl.lit("end", ROLE)).otherwise(_ROLE),
    )


def _with_remarks(rows: pl.DataFrame, remarks: pl.DataFrame, *, after: bool) -> pl.DataFrame:
    """Give each remark to the nearest row of its `pair` that it comes after, or before."""
    owners = rows.select("row", "pair", owner="row")
    remarks = remarks.join_asof(
        owners,
        on="row",
        by="pair",
        strategy="backward" if after else "forward",
        check_sortedness=False,
    ).drop_nulls("owner")
    fields = [n for n in rows.columns if n not in _OWN and remarks[n].count()]
    # The remark nearest to its row counts most.
    nearest = remarks if after else remarks.reverse()
    said = nearest.group_by("owner").agg(
        (pl.col(name).filter(KNOWN) if name == "outcome" else pl.col(name).drop_nulls())
        .first()
        .alias(_OTHER + name)
        for name in fields
    )
    joined = rows.join(said, left_on="row", right_on="owner", how="left", maintain_order="left")
    return filled_from(joined, fields).select(rows.columns)


def filled_from(rows: pl.DataFrame, fields: list[str], other: str = _OTHER) -> pl.DataFrame:
    """Fill each field from the column of that name with the prefix `other`.

    An outcome gives way only if it is unknown, or says no more than that something failed.
    """
    filled = {name: pl.col(name).fill_null(pl.col(other + name)) for name in fields}
    if "outcome" in fields:
        ours, theirs = pl.col("outcome"), pl.col(other + "outcome")
        sharper = (ours == "unexpected") & ~theirs.is_in(["ok", "degraded", "pending", "unknown"])
        filled["outcome"] = pl.when(~KNOWN | sharper).then(theirs.fill_null(ours)).otherwise(ours)
    return rows.with_columns(**filled)


def _with_ends(format: Format, rows: pl.DataFrame, tally: Tally) -> pl.DataFrame:
    whole, rows = split(rows, _ROLE == "request")
    links = _links(rows)
    joined = _joined(rows[links["start"]], rows[links["end"]])
    if format.loose:
        joined = joined.with_columns(end_line=rows["line"].gather(links["end"]))
    if format.sort == "server" and links.filter(pl.col("apart") > 1, pl.col("pair") == 0).height:
        tally.note("some requests overlap and no tag tells them apart, so may swap their statuses")
    alone = pl.repeat(True, rows.height, eager=True)
    lone = rows.filter(alone.scatter(links["start"], False).scatter(links["end"], False))
    if "fails_alone" in rows.columns:
        tried_again = among("row", rows.filter(~pl.col("pair").is_last_distinct())["row"])
        failed = pl.when(pl.col("fails_alone") & tried_again).then(pl.lit("unexpected", OUTCOME))
        lone = lone.with_columns(outcome=failed.otherwise("outcome"))
    if format.rule:
        counts = column_or_null(lone, "counts_alone", pl.Boolean).fill_null(False)
        unfinished, lone = split(lone, _IS_START & ~FAILED & ~counts)
        if unfinished.height:
            tally.note(f"{plural(unfinished.height, format.name + ' run')} began and logged no end")
    return in_order([joined, lone, whole])


def _links(rows: pl.DataFrame) -> pl.DataFrame:
    """An end closes the latest open start of its `pair`, so a lost line spoils no other request.

    As with brackets, that is the start just before it at the same depth.
    """
    marks = rows.select("pair", "role").with_row_index("end").sort("pair", maintain_order=True)
    depth = pl.when(_IS_START).then(1).otherwise(-1).cum_sum() + (~_IS_START).cast(pl.Int32)
    marks = marks.with_columns(depth=depth, place=pl.int_range(pl.len()))
    marks = marks.sort("pair", "depth", maintain_order=True)
    follows = pl.all_horizontal(pl.col("pair", "depth") == pl.col("pair", "depth").shift())
    marks = marks.with_columns(start=pl.col("end").shift(), apart=pl.col("place").diff())
    closes = follows & ~_IS_START & _IS_START.shift() & (pl.col("apart") <= _FARTHEST)
    return marks.filter(closes).sort("start")


def _joined(starts: pl.DataFrame, ends: pl.DataFrame) -> pl.DataFrame:
    """A row in each start's place. The start names the request, and the end gives its reply."""
    fields = [name for name in starts.columns if name not in _OWN]
    rows = ends.select(fields).hstack(starts.select(pl.col(fields).name.prefix(_OTHER)))
    began, ended = pl.col(_OTHER + "at"), pl.col("at")
    duration = column_or_null(rows, "duration", pl.Float64)
    rows = rows.with_columns(
        taken=pl.when(ended > began).then((ended - began) / 1e6),
        # Rails gives a time only when a request starts, and other loggers give one when it ends.
        ended=ended.fill_null(began + (duration * 1e6).cast(pl.Int64)),
    )
    final = column_or_null(rows, _OTHER + "final", pl.Boolean)
    rows = filled_from(rows, fields).with_columns(
        *(pl.coalesce(_OTHER + name, name).alias(name) for name in _FROM_START if name in fields),
        duration=duration.fill_null(pl.col("taken")),
        outcome=pl.when(final).then(_OTHER + "outcome").otherwise("outcome"),
    )
    return rows.select(*dict.fromkeys([*fields, "duration", "ended"])).hstack(starts.drop(fields))
