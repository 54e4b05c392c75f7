"""Joining the lines that one format logs about one request: its start, its end and details."""

import polars as pl

from retryledger.adapters.logs.formats.schema import Format
from retryledger.adapters.logs.frames import KNOWN, ROLE, column_or_null, in_order, split
from retryledger.adapters.logs.tally import Tally
from retryledger.domain.text import plural
from retryledger.projections.loops.frames import FAILED, OUTCOME

_ROLE = pl.col("role")
_OWN = ("line", "seq", "role", "logger", "pair", "row", "level")
_FROM_START = ("at", "url", "method", "client", "work")
_OTHER = "other "
_FARTHEST = 200
"""Entries between a start and its end where no id links them. A start further back never ended."""


def paired(format: Format, entries: pl.DataFrame, tally: Tally) -> pl.DataFrame:
    """A row for each request among one file's entries, which are in the order they were logged."""
    roles = set(entries["role"].unique())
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
    """An end closes the latest open start of its `pair`, so a lost line spoils no other request."""
    whole, rows = split(rows, _ROLE == "request")
    is_start = _ROLE == "start"
    marks = rows.select("pair", "role", index=pl.int_range(pl.len(), dtype=pl.Int64))
    marks = marks.sort("pair", maintain_order=True)
    depth = pl.when(is_start).then(1).otherwise(-1).cum_sum()
    marks = marks.with_columns(
        level=depth + (~is_start).cast(pl.Int32), place=pl.int_range(pl.len())
    )
    marks = marks.sort("pair", "level", maintain_order=True)
    follows = pl.all_horizontal(pl.col("pair", "level") == pl.col("pair", "level").shift())
    apart = pl.col("place").diff()
    links = (
        marks.with_columns(start=pl.col("index").shift(), apart=apart)
        .filter(follows & ~is_start & is_start.shift() & (apart <= _FARTHEST))
        .sort("start")
    )
    fields = [name for name in rows.columns if name not in _OWN]
    starts = rows[links["start"]]
    ends = rows.select(fields)[links["index"]]
    joined = ends.hstack(starts.select(pl.col(fields).name.prefix(_OTHER)))
    first = (pl.col(_OTHER + n).fill_null(pl.col(n)).alias(n) for n in _FROM_START if n in fields)
    taken = (pl.col("at") - pl.col(_OTHER + "at")) / 1e6
    # Rails gives a time only when a request starts, and other loggers give one when it ends.
    micros = (column_or_null(joined, "duration", pl.Float64) * 1e6).cast(pl.Int64)
    ended = pl.col("at").fill_null(pl.col(_OTHER + "at") + micros)
    joined = joined.with_columns(taken=pl.when(taken > 0).then(taken), ended=ended)
    joined = filled_from(joined, fields)
    duration = column_or_null(joined, "duration", pl.Float64).fill_null(pl.col("taken"))
    final = column_or_null(joined, _OTHER + "final", pl.Boolean)
    outcome = pl.when(final).then(_OTHER + "outcome").otherwise("outcome")
    joined = joined.with_columns(*first, duration=duration, outcome=outcome)
    joined = joined.select(*dict.fromkeys([*fields, "duration"]), "ended").hstack(
        starts.drop(fields)
    )
    if format.loose:
        joined = joined.with_columns(end_line=rows["line"].gather(links["index"]))
    if format.sort == "server" and links.filter(pl.col("apart") > 1, pl.col("pair") == 0).height:
        tally.note("some requests overlap and no tag tells them apart, so may swap their statuses")
    alone = pl.repeat(True, rows.height, eager=True).scatter(links["start"], False)
    lone = rows.filter(alone.scatter(links["index"], False))
    if "fails_alone" in rows.columns:
        tried_again = pl.col("row").is_in(
            rows.filter(~pl.col("pair").is_last_distinct())["row"].implode()
        )
        failed = pl.when(pl.col("fails_alone") & tried_again).then(pl.lit("unexpected", OUTCOME))
        lone = lone.with_columns(outcome=failed.otherwise("outcome"))
    if format.rule:
        counts = column_or_null(lone, "counts_alone", pl.Boolean).fill_null(False)
        unfinished, lone = split(lone, is_start & ~FAILED & ~counts)
        if unfinished.height:
            tally.note(f"{plural(unfinished.height, format.name + ' run')} began and logged no end")
    return in_order([joined, lone, whole])
