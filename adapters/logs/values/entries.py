"""From a format's fields of text to typed entries. Lines that make no sense are reported."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import polars as pl

from retryledger.adapters.logs.fields import KEY_PREFIX, guess_fields
from retryledger.adapters.logs.files.json_values import text_inside
from retryledger.adapters.logs.formats.schema import Format
from retryledger.adapters.logs.frames import MARKS, column_or_null, nulls, per_value, split
from retryledger.adapters.logs.limits import NAME_BYTES
from retryledger.adapters.logs.options import ReadOptions
from retryledger.adapters.logs.tally import Tally
from retryledger.adapters.logs.values.durations import LONGEST, UNITS, seconds
from retryledger.adapters.logs.values.replies import with_reply
from retryledger.adapters.logs.values.times import TimeReader
from retryledger.domain.server_hints import parse_retry_after
from retryledger.domain.text import storable
from retryledger.domain.time import from_micros
from retryledger.domain.urls import digest
from retryledger.projections.loops.frames import FAILED

_NAMES = ("url", "id", "job", "kind", "method", "client", "user", "work")
_REMARKS = ("payload", "agent", "referer", "cause")
_REMARK_CHARS = 2000
_IDS = ("pair", "request_id", "facet")
_KEPT = (
    *("line", "seq", "role", "logger", "worker", *MARKS),
    *("at", "outcome", "status", "retry_after", "duration", "wait", "attempt"),
)
_FIRST_ADDRESS = r"^\s*([0-9]{1,3}(?:\.[0-9]{1,3}){3}|[0-9A-Fa-f]*:[0-9A-Fa-f:.]+)(?:[,:\s]|$)"


class EntryReader:
    """Types the entries of one file. Names are left as logged, for `identity` to settle."""

    def __init__(self, options: ReadOptions, times: TimeReader, tally: Tally) -> None:
        self._options, self._times, self._tally = options, times, tally
        self.zoneless: set[Format] = set()
        """The formats whose times are in no known zone."""
        self._carried: dict[tuple[str, str], str | None] = {}

    def read(self, format: Format, raw: pl.DataFrame) -> pl.DataFrame:
        if not format.by_name:
            raw = self._with_chosen_columns(format, raw)
        raw = _with_whole_url(self._with_carried(format, raw))
        if self._options.url_in:
            raw = self._with_inner_url(raw, self._options.url_in)
        rows = self._readable(format, with_reply(self._with_times(format, raw), format.outcomes))
        rows = rows.with_columns(_derived(rows))
        if not {*UNITS, "end_time"}.isdisjoint(rows.columns):
            rows = rows.with_columns(self._durations(rows))
        ids = (pl.col(name) for name in _IDS if name in rows.columns)
        texts = [*_names(rows), *_REMARKS]
        return rows.select(
            pl.selectors.by_name(_KEPT, require_all=False),
            *(pl.when(each != "").then(each.hash()) for each in ids),
            pl.selectors.by_name(texts, require_all=False).cast(pl.Categorical),
        )

    def _with_times(self, format: Format, raw: pl.DataFrame) -> pl.DataFrame:
        time = column_or_null(raw, "time")
        if "date" in raw.columns:
            clock_only = time.str.contains(r"^[0-9]{1,2}:[0-9]{2}")
            time = pl.when(clock_only).then(pl.col("date") + " " + time).otherwise(time)
        raw, zoneless = raw.with_columns(time=time), self._times.zoneless
        at = self._times.read(raw["time"], raw["line"])
        if self._times.zoneless > zoneless:
            self.zoneless.add(format)
        return raw.with_columns(at=at)

    def _with_chosen_columns(self, format: Format, raw: pl.DataFrame) -> pl.DataFrame:
        """In a log of text, `--column` names another of the format's fields."""
        chosen = {}
        for field, name in self._options.columns.items():
            source = next(iter(guess_fields([name], {})), name)
            if source in raw.columns or not name:
                chosen[field] = column_or_null(raw, source)
            else:
                self._tally.warn(f"--column {field}={name}: the {format.name} format has no {name}")
        return raw.with_columns(**chosen)

    def _with_carried(self, format: Format, raw: pl.DataFrame) -> pl.DataFrame:
        """Fill the fields that hold until a later line gives another value."""
        for name in format.carry:
            earlier = pl.lit(self._carried.get((format.name, name)), pl.String)
            raw = raw.with_columns(column_or_null(raw, name))
            raw = raw.with_columns(pl.col(name).forward_fill().fill_null(earlier))
            self._carried[format.name, name] = raw[name][-1]
        return raw.filter(pl.col("role") != "context") if format.carry else raw

    def _with_inner_url(self, raw: pl.DataFrame, name: str) -> pl.DataFrame:
        find = partial(text_inside, name)
        inner = per_value(raw["url"], lambda url: find(url.partition("?")[2]), pl.String())
        if "payload" in raw.columns:
            inner = per_value(raw["payload"], find, pl.String()).fill_null(inner)
        if inner.has_nulls():
            self._tally.warn(f"some requests have no '{name}' for --url-in and keep their own URL")
        return raw.with_columns(url=inner.fill_null(raw["url"]))

    def _durations(self, rows: pl.DataFrame) -> pl.Series:
        found = nulls(rows.height, pl.Float64)
        if "end_time" in rows.columns:
            taken = (self._times.read(rows["end_time"], rows["line"]) - rows["at"]) / 1e6
            found = taken.set((taken < 0).fill_null(False), None)
        if names := [name for name in UNITS if name in rows.columns]:
            for name in names:
                found = found.fill_null(seconds(rows[name], UNITS[name]))
            # -1 is how ALB and HAR say that there is none.
            texts = pl.coalesce(column_or_null(rows, name) for name in UNITS if UNITS[name])
            given = rows.with_columns(given=~texts.str.starts_with("-"))["given"]
            if (given & found.is_null()).any():
                self._tally.warn(
                    "some durations could not be read, so overlapping sends may be missed"
                )
        return found.alias("duration")

    def _readable(self, format: Format, rows: pl.DataFrame) -> pl.DataFrame:
        whole = (pl.col("role") == "request") & pl.lit(not format.unique_ids)
        nameless = whole & pl.col("url").is_null() & column_or_null(rows, "id").is_null()
        if "retry" in rows.columns:
            nameless &= pl.col("retry").is_null()
        too_long = pl.any_horizontal(pl.col(_names(rows)).str.len_bytes() > NAME_BYTES)
        bad_time = pl.col("at").is_null() & pl.col("time").is_not_null()
        rejected, rows = split(rows, bad_time | pl.col("outcome").is_null() | nameless | too_long)
        if not format.loose:
            self._tally.reject((row["line"], _why(row)) for row in rejected.iter_rows(named=True))
        return rows


def _names(rows: pl.DataFrame) -> list[str]:
    return [name for name in rows.columns if name in _NAMES or name.startswith(KEY_PREFIX)]


def _why(row: dict[str, Any]) -> str:
    if row["at"] is None and row["time"] is not None:
        return f"'{storable(row['time'], 60)}' is not a time that can be read"
    if row["outcome"] is None:
        return f"'{storable(row['reply'], 60)}' is not a status or an outcome"
    if row["url"] is None and row.get("id") is None:
        return "it has no URL"
    return f"its URL, or another name, is longer than the limit of {NAME_BYTES // 1024} KiB"


def _derived(rows: pl.DataFrame) -> Iterator[pl.Expr | pl.Series]:
    """The columns that are worked out from whichever fields the log has."""
    has, field = set(rows.columns), partial(column_or_null, rows)
    if "payload" in has:
        yield per_value(rows["payload"], digest, pl.String())
    if "forwarded" in has and rows["forwarded"].count():
        # Each proxy appends to X-Forwarded-For, so the client comes first.
        first = pl.col("forwarded").str.extract(_FIRST_ADDRESS)
        yield pl.coalesce(first, field("client")).alias("client")
    if has & {"cause", "error", "message"}:
        # A record's message is the cause only if it has no status. The first line is enough.
        message = pl.when(FAILED & pl.col("status").is_null()).then(field("message"))
        said = pl.coalesce(field("cause"), field("error"), message).str.head(_REMARK_CHARS)
        yield said.str.replace(r"(?s)[\r\n].*", "")
    if has >= {"request_id", "message"}:
        yield pl.col("message").str.head(16).str.replace("[0-9].*", ".").alias("facet")
    if "retry_after" in has:
        yield _retry_after(rows)
    if "wait" in has:
        yield seconds(rows["wait"], 1.0)
    if has & {"attempt", "retries"}:
        attempt, retries = (field(it).cast(pl.Int16, strict=False) for it in ("attempt", "retries"))
        yield pl.coalesce(attempt, retries.cast(pl.Int32) + 1)


def _with_whole_url(raw: pl.DataFrame) -> pl.DataFrame:
    field = partial(column_or_null, raw)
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
        raw = raw.with_columns(url=url)
        url = pl.col("url")
        url = pl.when(url.str.starts_with("/")).then((origin + url).fill_null(url)).otherwise(url)
    return raw.with_columns(url=url)


def _retry_after(rows: pl.DataFrame) -> pl.Series:
    waits = nulls(rows.height, pl.Float64).alias("retry_after")
    given = rows.with_row_index("row").drop_nulls("retry_after")
    read = [
        parse_retry_after(text, from_micros(max(at or 0, 0)))
        for text, at in given.select("retry_after", "at").iter_rows()
    ]
    return waits.scatter(given["row"], pl.Series(read, dtype=pl.Float64)).clip(upper_bound=LONGEST)
