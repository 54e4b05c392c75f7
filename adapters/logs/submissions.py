"""From a format's columns of text to typed rows. Lines that make no sense are reported."""

from collections.abc import Callable
from typing import Any

import polars as pl

from retryledger.adapters.logs.fields import KEY_PREFIX
from retryledger.adapters.logs.json_records import inside
from retryledger.adapters.logs.limits import NAME_BYTES
from retryledger.adapters.logs.line_report import Tally
from retryledger.adapters.logs.options import ReadOptions
from retryledger.adapters.logs.replies import read_reply
from retryledger.adapters.logs.times import TimeReader
from retryledger.domain.outcomes import parse_retry_after
from retryledger.domain.text import storable
from retryledger.domain.time import DAY, from_micros
from retryledger.domain.urls import digest
from retryledger.projections.loops.frames import OUTCOME

_UNITS = {"ns": 1e-9, "us": 1e-6, "μs": 1e-6, "ms": 1e-3, "s": 1.0, "sec": 1.0}
_DURATIONS = {"duration_ms": 1e-3, "duration": 1.0}
_NAMES = ("url", "id", "job", "kind", "method", "client", "payload")
_LONGEST_WAIT = 3650 * DAY


class SubmissionReader:
    """Types the rows of one file. Names are left as logged, for `identity` to settle."""

    def __init__(self, options: ReadOptions, tally: Tally) -> None:
        self._options, self._tally = options, tally
        self._times = TimeReader(options, tally)

    def read(self, raw: pl.DataFrame) -> pl.DataFrame:
        raw = _with_whole_url(raw)
        if self._options.url_in:
            raw = self._with_inner_url(raw, self._options.url_in)
        raw = _with_reply(raw.with_columns(at=self._times.read(_time(raw), raw["line"])))
        rows = self._readable(raw)
        columns: list[pl.Expr | pl.Series] = [pl.col("at", "line", "outcome", "status")]
        if "payload" in rows.columns:
            rows = rows.with_columns(per_value(rows["payload"], digest, pl.String()))
        if "retry_after" in rows.columns:
            columns.append(_retry_after(rows))
        if "duration" in rows.columns or "duration_ms" in rows.columns:
            columns.append(self._durations(rows))
        source = pl.lit(self._tally.name, pl.Categorical)
        return rows.select(*columns, pl.col(_names(rows)).cast(pl.Categorical), source=source)

    def _with_inner_url(self, raw: pl.DataFrame, name: str) -> pl.DataFrame:
        def from_payload(payload: str) -> str | None:
            found = inside(payload, name)
            return found if isinstance(found, str) and found else None

        inner = per_value(raw["url"], lambda url: from_payload(url.partition("?")[2]), pl.String())
        if "payload" in raw.columns:
            inner = per_value(raw["payload"], from_payload, pl.String()).fill_null(inner)
        if inner.has_nulls():
            self._tally.warn(f"some requests have no '{name}' for --url-in and keep their own URL")
        return raw.with_columns(url=inner.fill_null(raw["url"]))

    def _durations(self, rows: pl.DataFrame) -> pl.Series:
        units = {name: unit for name, unit in _DURATIONS.items() if name in rows.columns}
        read = rows.select(pl.coalesce(_seconds(pl.col(n), unit) for n, unit in units.items()))
        # -1 is how ALB and HAR say that there is none.
        given = rows.select(pl.coalesce(list(units)).str.starts_with("-").not_()).to_series()
        if (given & read.to_series().is_null()).any():
            self._tally.warn("some durations could not be read, so overlapping sends may be missed")
        return read.to_series().alias("duration")

    def _readable(self, rows: pl.DataFrame) -> pl.DataFrame:
        nameless = pl.col("url").is_null()
        if "id" in rows.columns:
            nameless &= pl.col("id").is_null()
        names = [name for name in _names(rows) if name != "payload"]
        too_long = pl.any_horizontal(pl.col(names).str.len_bytes() > NAME_BYTES).fill_null(False)
        bad = pl.col("at").is_null() | pl.col("outcome").is_null() | nameless | too_long
        rejected = rows.filter(bad)
        if rejected.is_empty():
            return rows
        self._tally.reject((row["line"], _why(row)) for row in rejected.iter_rows(named=True))
        return rows.filter(~bad)


def per_value(values: pl.Series, read: Callable[[Any], object], dtype: pl.DataType) -> pl.Series:
    """Apply a Python function once to each distinct value, not to each row."""
    distinct = values.drop_nulls().unique()
    results = pl.Series([read(value) for value in distinct], dtype=dtype)
    return values.replace_strict(distinct, results, default=None, return_dtype=dtype)


def _names(rows: pl.DataFrame) -> list[str]:
    return [name for name in rows.columns if name in _NAMES or name.startswith(KEY_PREFIX)]


def _why(row: dict[str, Any]) -> str:
    if row["at"] is None:
        time = row.get("time")
        return (
            f"'{storable(time, 60)}' is not a time that can be read" if time else "it has no time"
        )
    if row["outcome"] is None:
        return f"'{storable(row['reply'], 60)}' is not a status or an outcome"
    if row["url"] is None and row.get("id") is None:
        return "it has no URL"
    return f"its URL, or another name, is longer than the limit of {NAME_BYTES // 1024} KiB"


def _time(raw: pl.DataFrame) -> pl.Series:
    if "time" not in raw.columns:
        return pl.repeat(None, raw.height, dtype=pl.String, eager=True)
    if "date" not in raw.columns:
        return raw["time"]
    time = pl.col("time")
    clock_only = time.str.contains(r"^[0-9]{1,2}:[0-9]{2}")
    joined = pl.when(clock_only).then(pl.col("date") + " " + time).otherwise(time)
    return raw.select(joined).to_series()


def _with_whole_url(raw: pl.DataFrame) -> pl.DataFrame:
    def field(name: str) -> pl.Expr:
        return pl.col(name) if name in raw.columns else pl.lit(None, pl.String)

    url = field("url")
    if "query" in raw.columns:
        query = pl.col("query").str.extract(r"^\??([^\s\[{(?]\S*)$")  # `args` may be a list
        url = (
            pl.when(url.str.contains("?", literal=True))
            .then(url)
            .otherwise(pl.concat_str(url, query, separator="?").fill_null(url))
        )
    if "request" in raw.columns:
        # The request line is as the client sent it, where a URL field may have been rewritten.
        line = pl.col("request").str.extract_groups(r"^(?:([A-Z]+) )?(\S*/\S*)(?: HTTP/\S+)?$")
        url = pl.coalesce(line.struct[1], url)
        raw = raw.with_columns(method=pl.coalesce(field("method"), line.struct[0]))
    if "host" in raw.columns:
        host = pl.col("host")
        usual = pl.when(host.str.ends_with(":443")).then(pl.lit("https")).otherwise(pl.lit("http"))
        origin = (
            pl.when(host.str.contains("://", literal=True))
            .then(host)
            .otherwise(pl.coalesce(field("scheme"), usual) + "://" + host)
        )
        url = (
            pl.when(url.str.starts_with("/") & host.is_not_null()).then(origin + url).otherwise(url)
        )
    return raw.with_columns(url=url)


def _with_reply(raw: pl.DataFrame) -> pl.DataFrame:
    present = [name for name in ("status", "outcome", "error") if name in raw.columns]
    if not present:
        raw, present = raw.with_columns(status=pl.lit(None, pl.String)), ["status"]
    distinct = raw.select(present).unique()
    replies = [
        (
            *read_reply(row.get("status"), row.get("outcome"), row.get("error")),
            row.get("outcome") or row.get("status"),
        )
        for row in distinct.iter_rows(named=True)
    ]
    schema = pl.Schema({"code": pl.Int16(), "meaning": OUTCOME, "reply": pl.String()})
    meanings = distinct.hstack(pl.DataFrame(replies, schema=schema, orient="row"))
    joined = raw.join(meanings, present, "left", nulls_equal=True, maintain_order="left")
    return joined.drop(present).rename({"code": "status", "meaning": "outcome"})


def _seconds(text: pl.Expr, unit: float) -> pl.Expr:
    text = text.str.normalize("NFKC").str.to_lowercase().str.replace_all("[ ']", "")
    parts = text.str.extract_groups(r"^([0-9.,]+(?:e[+-]?[0-9]{1,2})?)([a-zμ]*)$").struct
    digits = parts[0]
    number = (
        pl.when(digits.str.contains(r"^[1-9][0-9]{0,2},[0-9]{3}$"))
        .then(None)  # 1,200 is 1.2 in half the world
        .when(digits.str.contains(r",.*[.,]"))
        .then(digits.str.replace_all(",", "", literal=True))
        .when(digits.str.contains(",", literal=True))
        .then(digits.str.replace_many([".", ","], ["", "."]))
        .otherwise(digits)
        .cast(pl.Float64, strict=False)
    )
    value = number * parts[1].replace_strict({**_UNITS, "": unit}, default=None)
    return pl.when(value <= _LONGEST_WAIT).then(value.round(6))


def _retry_after(rows: pl.DataFrame) -> pl.Series:
    waits = [
        None if text is None else parse_retry_after(text, from_micros(at))
        for text, at in rows.select("retry_after", "at").iter_rows()
    ]
    return pl.Series("retry_after", waits, dtype=pl.Float64).clip(upper_bound=_LONGEST_WAIT)
