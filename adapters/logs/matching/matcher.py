"""Offering each line or record of a file to the formats, and unwrapping those that hold others.

No format is chosen for a file. Each line goes to the first format that fits it, so a file may mix
any of them, and an application may log for a long time before its first request.
"""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import groupby
from typing import NamedTuple

import polars as pl

from retryledger.adapters.logs.files.json_rows import unbatched, whole_objects
from retryledger.adapters.logs.files.records import (
    JsonRecords,
    LogfmtRecords,
    Malformed,
    Records,
)
from retryledger.adapters.logs.formats.schema import Format, Rule
from retryledger.adapters.logs.frames import (
    TEXT,
    column_or_null,
    in_order,
    place_of,
    split,
    stacked,
)
from retryledger.adapters.logs.joining.identity import OWN_KEYS
from retryledger.adapters.logs.matching.columns import Columns, is_request, rule_for, with_roles
from retryledger.adapters.logs.matching.rules import (
    VALUE,
    entries_of,
    file_values,
    match_lines,
    match_records,
    names_used,
)
from retryledger.adapters.logs.matching.wrappers import inner_lines
from retryledger.adapters.logs.options import ReadOptions
from retryledger.adapters.logs.tally import Tally
from retryledger.adapters.logs.values.times import time_within

_WRAPPINGS = 4
_FEW = 2
_OPENS_OBJECT = r'\{\s*"'
_PART_OF_OBJECT = r'^\s*\{|":[^:]*\}$'


class Found(NamedTuple):
    format: Format
    entries: pl.DataFrame


class Matcher:
    """Finds the entries of one file."""

    def __init__(self, formats: Sequence[Format], options: ReadOptions, tally: Tally) -> None:
        self._formats, self._tally = formats, tally
        self._keys = [name for name in options.key if name not in OWN_KEYS]
        self._columns = Columns(options, tally)
        by_line = [each for each in formats if each.text_rules or "logfmt" in each.reads]
        self._strict = [each for each in by_line if not each.loose]
        self._loose = [each for each in by_line if each.loose]
        self._by_name = next((each for each in formats if each.by_name), None)
        self._seen: dict[str, Format] = {}
        self._pieces: dict[int, pl.DataFrame] = {}
        self._found: dict[str, tuple[Format, list[pl.DataFrame]]] = {}
        self._wrapped: list[pl.DataFrame] = []
        self.unfit: dict[str, list[pl.Series]] = {}
        """For each format, the lines that resemble it but fit no rule."""
        self.broken: list[pl.Series] = []
        """Lines of damaged JSON. They matter only where `holds_json`, and not in a log of text."""
        self.holds_json = False

    def read(self, batch: pl.DataFrame | Records, data: bytes | None = None) -> list[Found]:
        """The entries in a block of lines, whose bytes `data` may give, or of records."""
        if isinstance(batch, Records):
            self._records(batch)
        else:
            self._lines(batch, data)
        return self._unwrapped(last=False)

    def finish(self) -> list[Found]:
        """The entries in lines whose last piece never came."""
        return self._unwrapped(last=True)

    def _unwrapped(self, *, last: bool) -> list[Found]:
        for depth in range(_WRAPPINGS):
            wrapped, self._wrapped = self._wrapped, []
            if depth in self._pieces:
                wrapped.insert(0, self._pieces.pop(depth))
            if wrapped:
                lines, waiting = inner_lines(in_order(wrapped), self._tally, last=last)
                if waiting.height:
                    self._pieces[depth] = waiting
                self._lines(lines)
        found = [
            Found(format, self._with_worker(in_order(parts)))
            for format, parts in self._found.values()
        ]
        self._found, self._wrapped = {}, []
        return found

    def _with_worker(self, entries: pl.DataFrame) -> pl.DataFrame:
        """Name the process that logged each entry, where a queue's tasks send requests."""
        workers = [each.worker for each in self._seen.values() if each.worker]
        sends = any(each.sort == "client" for each in self._seen.values())
        if workers and sends and "whole_line" in entries.columns:
            worker = pl.coalesce(pl.col("whole_line").str.extract(each) for each in workers)
            entries = entries.with_columns(worker=worker.cast(pl.Categorical))
        return entries.drop("whole_line", strict=False)

    def _lines(self, lines: pl.DataFrame, data: bytes | None = None) -> None:
        # What the user wrote is for the line as they see it, even if that is JSON.
        unhinted = [each for each in self._strict if not each.hint]
        rest = self._text(unhinted, lines)
        objects, rest = split(rest, TEXT.str.starts_with('{"') | TEXT.str.starts_with('{ "'))
        rest = self._text([each for each in self._strict if each.hint], rest)
        if objects.height:
            # JSON that a log of text happens to print is seldom about a request.
            stray = 2 * objects.height < lines.height and any(
                each.text_rules for each in self._seen.values()
            )
            self._objects(objects, data if objects.height == lines.height else None, sure=stray)
        quoting, rest = split(rest, TEXT.str.contains(_OPENS_OBJECT))
        if quoting.height:
            rest = stacked([rest, self._quoted_objects(quoting)])
        if self.holds_json:
            self.broken.append(rest.filter(TEXT.str.contains(_PART_OF_OBJECT))["line"])
        self._note_unfit(self._seen.values(), rest, loose=False)
        self._note_unfit(self._loose, self._text(self._loose, rest), loose=True)

    def _text(self, formats: Sequence[Format], lines: pl.DataFrame) -> pl.DataFrame:
        """Offer lines to each format in turn. Returns those that none took."""
        known = set(self._seen)
        for seen, run in groupby(formats, key=lambda each: each.name in known):
            offered = list(run)
            if seen or len(offered) <= _FEW or not all(each.hint for each in offered):
                lines = self._each(offered, lines)
            elif lines.height:
                # One pass over the lines rules out all the formats that the file does not hold.
                suspects, lines = split(lines, TEXT.str.contains(_hints(offered)))
                if (suspects := self._each(offered, suspects)).height:
                    lines = stacked([lines, suspects])
        return lines

    def _each(self, formats: Sequence[Format], lines: pl.DataFrame) -> pl.DataFrame:
        for format in formats:
            if lines.is_empty():
                break
            likely, lines = split(lines, TEXT.str.contains(format.hint or ""))
            if likely.is_empty():
                continue
            found, unfit = match_lines(format, likely, self._keys, seen=format.name in self._seen)
            self._keep(format, found)
            if unfit.height and "logfmt" in format.reads:
                records = LogfmtRecords(unfit)
                rules = {format.name: self._usable_rules(format, records)}
                unfit = self._apply(rules, self._with_values(records, rules)).select(unfit.columns)
            if unfit.height:
                lines = stacked([lines, unfit])
        return lines

    def _note_unfit(self, formats: Iterable[Format], lines: pl.DataFrame, *, loose: bool) -> None:
        for format in formats if lines.height else ():
            if format.resembles and format.loose == loose:
                similar, lines = split(lines, TEXT.str.contains(format.resembles))
                self.unfit.setdefault(format.name, []).append(similar["line"])

    def _objects(self, rows: pl.DataFrame, data: bytes | None, *, sure: bool) -> None:
        """Read lines that begin as JSON. Only those that Polars refuses go through Python."""
        with suppress(Malformed):
            self._records(unbatched(JsonRecords(rows, data), self._formats, self._tally), sure=sure)
            return
        mended, broken = whole_objects(rows, self._tally)
        self.broken.append(broken)
        if mended.height:
            self._records_or_reject(mended, sure=sure)

    def _quoted_objects(self, rows: pl.DataFrame) -> pl.DataFrame:
        """Read the JSON after a prefix. Returns the lines in which it was no request."""
        start = TEXT.str.extract(rf"({_OPENS_OBJECT}.*)")
        inner = rows.with_columns(start, prefix=TEXT.str.replace(rf"{_OPENS_OBJECT}.*", ""))
        stamp = column_or_null(rows, "stamp").fill_null(time_within(inner["prefix"]))
        inner = inner.with_columns(stamp=stamp).drop("prefix")
        mended, _ = whole_objects(inner.filter(TEXT.str.contains(r'"\s*:')), self._tally)
        taken = self._records_or_reject(mended, sure=True) if mended.height else mended["line"]
        return rows.filter(~pl.col("line").is_in(taken.implode()))

    def _records_or_reject(self, rows: pl.DataFrame, *, sure: bool) -> pl.Series:
        try:
            return self._records(
                unbatched(JsonRecords(rows), self._formats, self._tally), sure=sure
            )
        except Malformed:
            if rows.height == 1:
                self._tally.reject([(rows["line"][0], "it is JSON that cannot be decoded")])
                return rows["line"]
        halves = rows.head(rows.height // 2), rows.slice(rows.height // 2)
        return pl.concat([self._records_or_reject(half, sure=sure) for half in halves])

    def _records(self, records: Records, *, sure: bool = False) -> pl.Series:
        """Offer records to the formats, then go by their names. Returns the lines taken."""
        rules = {each.name: self._usable_rules(each, records) for each in self._formats}
        rules = {name: usable for name, usable in rules.items() if usable}
        wrappers = {n: rules.pop(n) for n in list(rules) if rules[n][0].role == "wrapper"}
        names = self._columns.requests(records, sure=sure) if self._by_name else {}
        message = self._columns.messages(records)
        guessed = [rule_for(names), *([message] if message else [])]
        rows = self._with_values(records, {**rules, **wrappers, "": guessed})
        rest = self._apply(rules, rows)
        if not any(each.exclusive for each in self._seen.values()):
            if names and rest.height and not self._holds_lines(names, message, rest):
                # Beside a known format's records, a URL alone is something that a handler logged.
                beside = any(each.sort == "server" for each in self._seen.values())
                table = records.shape == "table"
                rest = self._by_names(names, rest, table=table, sure=sure or beside)
            rest = self._apply(wrappers, rest)
            if message and rest.height and self._formats:
                inner = entries_of(self._formats[-1], message, rest, ())
                if "text" in inner.columns:
                    self._wrapped.append(inner)
                    rest = rest.filter(inner["text"].is_null())
        if not sure:
            self.holds_json |= records.shape == "json" and rest.height < rows.height
            return rows["line"]
        return rows["line"].filter(~rows["line"].is_in(rest["line"].implode()))

    def _holds_lines(
        self, names: dict[str, list[str]], message: Rule | None, rows: pl.DataFrame
    ) -> bool:
        """Whether records that barely look like requests hold lines that clearly are."""
        if message is None or "method" in names or {"url", "status"} <= names.keys():
            return False
        hints = _hints(self._strict)
        inner = entries_of(self._formats[-1], message, rows, ())
        return bool(hints) and "text" in inner.columns and inner["text"].str.contains(hints).any()

    def _by_names(
        self, names: dict[str, list[str]], rows: pl.DataFrame, *, table: bool, sure: bool
    ) -> pl.DataFrame:
        assert self._by_name
        entries = entries_of(
            self._by_name, rule_for(names), rows.drop("text", strict=False), self._keys
        )
        wanted = entries.with_columns(wanted=is_request(entries, table=table, sure=sure))["wanted"]
        requests, _ = split(entries, wanted)
        if requests.height:
            self._columns.explain(names, requests)
            self._keep(self._by_name, [with_roles(requests)])
        return split(rows, wanted)[1]

    def _usable_rules(self, format: Format, records: Records) -> list[Rule]:
        if records.shape not in format.reads:
            return []
        return [rule for rule in format.record_rules if all(map(records.find, rule.where))]

    def _with_values(self, records: Records, rules: dict[str, list[Rule]]) -> pl.DataFrame:
        used = {name for each in rules.values() for rule in each for name in names_used(rule)}
        columns = records.columns(used | set(self._keys))
        # In logfmt, the time may be in a prefix. In JSON, text outside the time's field is data.
        rows = records.rows if records.shape == "logfmt" else place_of(records.rows)
        return rows.with_columns(values.alias(VALUE + name) for name, values in columns.items())

    def _apply(self, rules: dict[str, list[Rule]], rows: pl.DataFrame) -> pl.DataFrame:
        for format in self._formats:
            if rules.get(format.name) and rows.height:
                if format.file_name:
                    rows = rows.with_columns(file_values(format.file_name, self._tally.name))
                found, rows = match_records(format, rules[format.name], rows, self._keys)
                self._keep(format, found)
        return rows

    def _keep(self, format: Format, found: Iterable[pl.DataFrame]) -> None:
        for entries in found:
            role = entries["role"][0]
            if role == "wrapper":
                self._wrapped.append(entries)
            elif role != "skip":
                self._found.setdefault(format.name, (format, []))[1].append(entries)
            if role != "skip":
                self._seen[format.name] = format


def _hints(formats: Iterable[Format]) -> str:
    return "|".join(f"(?:{each.hint})" for each in formats if each.hint)
