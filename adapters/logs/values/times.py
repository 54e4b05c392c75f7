"""Times as microseconds. What a log leaves open is assumed, and said."""

import re
from datetime import date

import polars as pl

from retryledger.adapters.logs.frames import nulls
from retryledger.adapters.logs.options import DATE_ORDERS, ReadOptions
from retryledger.adapters.logs.tally import Tally
from retryledger.adapters.logs.values.spellings import MONTHS, SPELLINGS, ZONE_HOURS, compiled
from retryledger.domain.errors import InvalidInput
from retryledger.domain.text import storable

_MONTHS = {name: str(number) for number, name in enumerate(MONTHS.split("|"), 1)}
_LATEST = 36_500 * 86_400 * 10**6  # the longest span that a scenario can hold
_DAY_MICROS = 86_400 * 10**6
_OUT_OF_ORDER = 600 * 10**6  # lines are logged late by seconds, but hardly by this much
_PARTS = ("year", "month", "day", "hour", "minute", "second", "fraction", "half", "zone")
_EPOCH = r"^\d{1,19}(?:[.,]\d+)?(?:[eE]\+?\d\d?)?$"
_USUAL = {
    layout: re.compile(
        rf"{date}\d\d:\d\d:\d\d(?:([.,])(\d{{3}}|\d{{6}}|\d{{9}}))?( ?(?:Z|[+-]\d\d:?\d\d))?", re.A
    )
    for layout, date in {
        "%Y-%m-%d ": r"\d{4}-\d\d-\d\d ",
        "%Y-%m-%dT": r"\d{4}-\d\d-\d\dT",
        "%d/%b/%Y:": r"\d\d/[A-Z][a-z]{2}/\d{4}:",
    }.items()
}


class TimeReader:
    """Reads one file's times, and remembers what its earlier ones showed."""

    def __init__(self, options: ReadOptions, tally: Tally) -> None:
        self._options, self._tally = options, tally
        self._zone = options.timezone and _known_zone(options.timezone)
        self._order = options.date_order
        self._guessed_order: str | None = None
        self._first_month: int | None = None
        self._spellings = list(SPELLINGS)
        self.dateless = False
        """Whether some times lack a date or a year, and the user gave none."""
        self.has_clocks = False
        self._clock, self._days = -_DAY_MICROS, (options.first_day - date(1970, 1, 1)).days
        self.zoneless = 0
        """Goes up whenever times are read whose zone is not known."""

    def read(self, texts: pl.Series, lines: pl.Series) -> pl.Series:
        """Microseconds since 1970, or null where a text is not a time.

        A time with no date is given as less than zero, for `with_days` to place.
        """
        rows = pl.DataFrame({"text": texts, "line": lines})
        # Neighbouring lines mostly share a time, so each stretch is read once.
        stretch = rows.select(pl.col("text").rle_id()).to_series()
        left = rows.with_columns(stretch=stretch).filter(pl.col("stretch").diff().ne_missing(0))
        found = nulls(left.height, pl.Int64)
        left = self._read_usual(left.drop_nulls("text"), found)
        left = left.with_columns(pl.col("text").str.strip_chars(" \t[]\"'"))
        for spelling in list(self._spellings):
            if left.is_empty():
                break
            whole = compiled(rf"^{spelling}(?: [A-Z]{{3,5}}| \(.*\)|\[[\w/+-]+\])?$")
            split = left.with_columns(pl.col("text").str.extract_groups(whole).struct.unnest())
            parts, left = split.drop_nulls("hour"), left.filter(split["hour"].is_null())
            if parts.height:
                found.scatter(parts["stretch"], self._assemble(parts))
                self._spellings.sort(key=lambda other: other != spelling)
        if left.height and (numbers := left.filter(pl.col("text").str.contains(_EPOCH))).height:
            found.scatter(numbers["stretch"], self._from_epoch(numbers))
        earliest = -_DAY_MICROS if self.has_clocks else 0
        plausible = pl.when(pl.first().is_between(earliest, _LATEST)).then(pl.first())
        return found.to_frame().select(plausible).to_series().gather(stretch)

    def with_days(self, rows: pl.DataFrame) -> pl.DataFrame:
        """Date the times that had none. A clock that goes back in `rows` has passed midnight."""
        if not self.has_clocks or rows.is_empty():
            return rows
        clock = pl.when(pl.col("at") < 0).then(pl.col("at"))
        latest = clock.forward_fill().fill_null(self._clock)
        midnights = (latest - latest.shift(fill_value=self._clock) < -_OUT_OF_ORDER).cum_sum()
        days = midnights.cast(pl.Int64) + self._days
        local = clock + (days + 1) * _DAY_MICROS
        self._clock, self._days = rows.select(latest.last(), days=days.last()).row(0)
        placed = rows.select(local=local.cast(pl.Datetime("us")), zone=pl.lit(None, pl.String))
        if self._options.date:
            at = placed.select(self._in_users_zone(placed)).to_series()
        else:
            self.dateless = True
            self._tally.note("times have no date, so days count from 1970-01-01 (see --date)")
            at = placed["local"].dt.epoch("us").clip(lower_bound=1)  # 0 means no time at all
        return rows.with_columns(at.fill_null(rows["at"]).alias("at"))

    def _read_usual(self, rows: pl.DataFrame, found: pl.Series) -> pl.DataFrame:
        """Put in `found` the times spelled exactly like the first, if Polars' own quick parser
        knows that spelling. Returns the others."""
        for layout, spelling in _USUAL.items():
            if rows.is_empty() or not (first := spelling.fullmatch(rows["text"][0])):
                continue
            point, fraction, zone = first.groups("")
            offset = _offset(zone.strip())
            if zone and offset is None:
                break
            layout += f"%H:%M:%S{point}%{len(fraction)}f{zone}" if point else f"%H:%M:%S{zone}"
            text = pl.col("text")
            # With a literal zone, Polars may mark the times as UTC, which they are not yet.
            local = text.str.to_datetime(layout, time_unit="us", strict=False, cache=False)
            read = rows.with_columns(local=local.dt.replace_time_zone(None))
            fits = read["local"].is_not_null() & (rows["text"].str.len_bytes() == len(first[0]))
            usual = read if fits.all() else read.filter(fits)
            if offset is not None:
                at = pl.col("local").dt.epoch("us") - offset * 10**6
            else:
                at = self._in_users_zone(usual.with_columns(zone=pl.lit(None, pl.String)))
            found.scatter(usual["stretch"], usual.select(at).to_series())
            return rows.filter(~fits)
        return rows

    def _assemble(self, parts: pl.DataFrame) -> pl.Series:
        if not {"a", "month"} & set(parts.columns):
            return self._clocks(parts)
        if "a" in parts.columns:
            parts = self._in_order(parts)
        parts = parts.with_columns(
            pl.lit(None, pl.String).alias(name) for name in _PARTS if name not in parts.columns
        )
        if parts["month"][0].isalpha():
            parts = parts.with_columns(pl.col("month").str.to_lowercase().replace(_MONTHS))
        if parts["year"][0] is None:
            parts = self._with_year(parts)
        local = parts.select(_local_time(), "zone", "text", "line")
        offsets = {zone: _offset(zone) for zone in local["zone"].unique().drop_nulls()}
        offset = pl.col("zone").replace_strict(offsets, default=None, return_dtype=pl.Int64)
        local = local.with_columns(offset=offset)
        at = pl.col("local").dt.epoch("us") - pl.col("offset") * 10**6
        if local["offset"].has_nulls():
            at = at.fill_null(self._in_users_zone(local.filter(pl.col("offset").is_null())))
        return local.select(at).to_series()

    def _clocks(self, parts: pl.DataFrame) -> pl.Series:
        self.has_clocks = True
        # Python's "%(msecs)d" writes 70 ms as ",70".
        unpadded = pl.col("text").str.contains(",[0-9]{1,2}$")
        fraction = pl.when(unpadded).then(pl.col("fraction").str.zfill(3)).otherwise("fraction")
        eve = {"year": pl.lit("1969"), "month": pl.lit("12"), "day": pl.lit("31")}
        local = parts.with_columns(fraction=fraction, **eve).select(_local_time())
        return local.to_series().dt.epoch("us")

    def _in_users_zone(self, zoneless: pl.DataFrame) -> pl.Expr:
        time = pl.col("local").dt
        if not self._zone:
            if (named := zoneless.drop_nulls("zone")).height:
                problem = "names no one zone; pass --timezone, such as Asia/Kolkata"
                assumed = "times name no one zone and were read as UTC (see --timezone)"
                self._doubt(named, problem, assumed)
            else:
                self._tally.note("times have no zone and were read as UTC (see --timezone)")
            self.zoneless += 1
            return time.epoch("us")
        if (offset := _offset(self._zone)) is not None:
            return time.epoch("us") - offset * 10**6
        first = time.replace_time_zone(self._zone, ambiguous="earliest", non_existent="null")
        last = time.replace_time_zone(self._zone, ambiguous="latest", non_existent="null")
        if zoneless.select((first != last).any()).item():
            self._tally.warn(
                "some times fall in the hour that repeats when the clocks go back; "
                "all were read as its first pass, so gaps in that hour are too short"
            )
        return first.dt.epoch("us")

    def _in_order(self, parts: pl.DataFrame) -> pl.DataFrame:
        """Name the three numbers of a date such as 01/02/2024."""

        def named(order: str) -> pl.DataFrame:
            words = {"d": "day", "m": "month", "y": "year"}
            return parts.rename({old: words[new] for old, new in zip("abc", order, strict=True)})

        if self._order:
            return named(self._order)
        dates = {order: named(order).select(_date()).to_series() for order in DATE_ORDERS}
        readable = (
            pl.DataFrame(dates).select(pl.any_horizontal(pl.all().is_not_null()).sum()).item()
        )
        fitting = [order for order, read in dates.items() if read.count() == readable]
        if not fitting or any(not dates[order].equals(dates[fitting[0]]) for order in fitting):
            # A log's lines are close together, so the true order is the one that keeps them so.
            usual = "mdy" if "/" in parts["text"][0] and len(parts["c"][0]) == 4 else "dmy"
            usual = self._guessed_order or usual
            spans = {order: read.cast(pl.Int32).diff().abs().sum() for order, read in dates.items()}
            order = min(dates, key=lambda o: (-dates[o].count(), spans[o], o != usual))
            choices = " or ".join(fitting or DATE_ORDERS)
            problem = f"is ambiguous in day and month; pass --date-order {choices}"
            assumed = f"dates could be in several orders, and were read as {order}"
            assumed += " (see --date-order)"
            self._doubt(parts, problem, assumed)
            self._guessed_order = order
            return named(order)
        if len(fitting) == 1:
            self._order = fitting[0]
            self._tally.note(f"dates were read as {self._order}, the only order that fits them")
        return named(fitting[0])

    def _with_year(self, parts: pl.DataFrame) -> pl.DataFrame:
        self._first_month = self._first_month or int(parts["month"][0])
        year = self._options.year or (self._options.date and self._options.first_day.year)
        if not year:
            # Either way February has 29 days, and the next new year is before UNDATED_BEFORE.
            year = 1971 if self._first_month > 7 else 1972
            self.dateless = True
            self._tally.note(f"times have no year and were placed in {year} (see --year)")
        past_new_year = pl.col("month").cast(pl.Int32) < self._first_month - 6
        return parts.with_columns(year=(past_new_year + int(year)).cast(pl.String))

    def _from_epoch(self, numbers: pl.DataFrame) -> pl.Series:
        value = pl.col("text").str.replace(",", ".", literal=True).cast(pl.Float64)
        if numbers.select(value.is_between(36_526, 62_000).all()).item():
            problem = "looks like a spreadsheet's day number; export it as a date"
            self._doubt(numbers, problem, "times like a spreadsheet's day numbers were not read")
            return nulls(numbers.height, pl.Int64)
        # No two units overlap between 1973 and 5138.
        micros = (
            pl.when(value < 1e11).then(value * 1e6).when(value < 1e14).then(value * 1e3)
            .when(value < 1e17).then(value).otherwise(value / 1e3)
        )  # fmt: skip
        return numbers.select(micros.round().cast(pl.Int64, strict=False)).to_series()

    def _doubt(self, rows: pl.DataFrame, problem: str, assumed: str) -> None:
        """Loops show in the gaps between times, so a guess will do unless they must be true."""
        if self._options.true_times:
            where = f"{self._tally.name}: line {rows['line'][0]}"
            raise InvalidInput(f"{where}: the time '{storable(rows['text'][0], 60)}' {problem}")
        self._tally.warn(assumed)


def _date() -> pl.Expr:
    year = pl.col("year")
    full = pl.when(year.str.len_bytes() == 2).then("20" + year).otherwise(year)
    text = pl.concat_str(
        full, pl.col("month").str.zfill(2), pl.col("day").str.zfill(2), separator="-"
    )
    return pl.when(text.str.len_bytes() == 10).then(text.str.to_date("%Y-%m-%d", strict=False))


def _local_time() -> pl.Expr:
    hour, minute = pl.col("hour").cast(pl.Int64), pl.col("minute").cast(pl.Int64)
    second = pl.col("second").cast(pl.Int64).fill_null(0)
    afternoon = pl.col("half").is_in(["p", "P"]).cast(pl.Int64)
    seconds = ((hour % 12 + afternoon * 12).fill_null(hour) * 60 + minute) * 60 + second
    micros = pl.col("fraction").str.pad_end(6, "0").str.head(6).cast(pl.Int64).fill_null(0)
    local = _date().cast(pl.Int64) * 86_400 * 10**6 + seconds * 10**6 + micros
    valid = (hour < 24) & (minute < 60) & (second <= 60)
    return pl.when(valid).then(local).cast(pl.Datetime("us")).alias("local")


def _offset(zone: str) -> int | None:
    """Seconds ahead of UTC, if the name alone says so."""
    zone = zone.upper()
    if found := re.fullmatch(r"(?:UTC|GMT)?([+-])([01]?[0-9])(?::?([0-5][0-9]))?", zone):
        return int(f"{found[1]}1") * (int(found[2]) * 3600 + int(found[3] or 0) * 60)
    return ZONE_HOURS[zone] * 3600 if zone in ZONE_HOURS else None


def _known_zone(zone: str) -> str:
    try:
        if _offset(zone) is None:
            pl.Series([0], dtype=pl.Datetime).dt.replace_time_zone(zone)
    except pl.exceptions.PolarsError:
        raise InvalidInput(
            f"--timezone {zone!r} is not a zone; use a name such as Europe/Paris, or +02:00"
        ) from None
    return zone
