"""Offering each line or record of a file to the formats, and unwrapping those that hold others.

No format is chosen for a file. Each line goes to the first format that fits it, so a file may mix
any of them, and an application may log for a long time before its first request.
"""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import chain, groupby
from typing import NamedTuple

import polars as pl

from retryledger.adapters.logs.files.records import (
    JsonRecords,
    LogfmtRecords,
    Malformed,
    Records,
    unbatched,
    whole_objects,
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
from retryledger.adapters.logs.matching.columns import Columns, is_request, rule_for, with_roles
from retryledger.adapters.logs.matching.messages import MessageReader, remark_names, remarks_of
from retryledger.adapters.logs.matching.rules import (
    VALUE,
    entries_of,
    file_values,
    match_lines,
    match_records,
    names_used,
)
from retryledger.adapters.logs.matching.wrappers import inner_lines
from retryledger.adapters.logs.options import OWN_KEYS, ReadOptions
from retryledger.adapters.logs.tally import Tally
from retryledger.adapters.logs.values.spellings import time_within

_WRAPPINGS = 4
_FEW, _MANY = 2, 5000
_OPENS_OBJECT = r'\{\s*"'
_PART_OF_OBJECT = r'^\s*\{|":[^:]*\}$'


class Found(NamedTuple):
    """What one block holds, all still as text."""

    entries: list[tuple[Format, pl.DataFrame]]
    messages: pl.DataFrame | None
    unfit: list[tuple[str, pl.Series]]
    """Lines that resemble the named format, but fit none of its rules."""
    broken: list[pl.Series]
    """Lines of damaged JSON, in a log of JSON."""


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
        self._unfit: list[tuple[str, pl.Series]] = []
        self._broken: list[pl.Series] = []
        self._wants_messages = not options.names_a_format
        self._messages = MessageReader()
        self._left: list[pl.DataFrame] = []
        self._remarks: list[pl.DataFrame] = []
        self._holds_json = False

    def read(self, batch: pl.DataFrame | Records, data: bytes | None = None) -> Found:
        """The entries in a block of lines, whose bytes `data` may give, or of records."""
        if isinstance(batch, Records):
            self._records(batch)
        else:
            self._lines(batch, data)
        return self._unwrapped(last=False)

    def finish(self) -> Found:
        """The entries in lines whose last piece never came."""
        return self._unwrapped(last=True)

    def _unwrapped(self, *, last: bool) -> Found:
        for depth in range(_WRAPPINGS):
            wrapped, self._wrapped = self._wrapped, []
            if depth in self._pieces:
                wrapped.insert(0, self._pieces.pop(depth))
            if wrapped:
                lines, waiting = inner_lines(in_order(wrapped), self._tally, last=last)
                if waiting.height:
                    self._pieces[depth] = waiting
                self._lines(lines)
        entries = [
            (format, self._with_worker(in_order(parts))) for format, parts in self._found.values()
        ]
        left = [lines for lines in self._left if lines.height and self._wants_messages]
        messages = self._messages.read(in_order(left), self._remarks) if left else None
        found = Found(entries, messages, self._unfit, self._broken)
        self._found, self._wrapped, self._unfit, self._broken = {}, [], [], []
        self._left, self._remarks = [], []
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
        mostly_json = objects.height > 0 and 2 * objects.height >= lines.height
        self._holds_json |= mostly_json
        if objects.height:
            # JSON that a log of text happens to print is seldom about a request.
            stray = not mostly_json and any(each.text_rules for each in self._seen.values())
            data = data if objects.height == lines.height else None
            rest = stacked([rest, _at(objects, self._objects(objects, data, sure=stray))])
        quoting, rest = split(rest, TEXT.str.contains(_OPENS_OBJECT))
        if quoting.height:
            rest = stacked([rest, self._quoted_objects(quoting)])
        if mostly_json or (self._holds_json and "stamp" not in lines.columns):
            self._broken.append(rest.filter(TEXT.str.contains(_PART_OF_OBJECT))["line"])
        self._note_unfit(self._seen.values(), rest, loose=False)
        # What a loose format takes may yet turn out to be a message that only quotes a request.
        self._left.append(rest)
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
            likely, lines = _hinted(format, lines)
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
                self._unfit.append((format.name, similar["line"]))

    def _objects(self, rows: pl.DataFrame, data: bytes | None, *, sure: bool) -> pl.Series:
        """Read lines that begin as JSON. Returns the numbers of those that are no records."""
        with suppress(Malformed):
            return self._json(rows, data, sure=sure)
        return self._sound_json(rows, sure=sure)

    def _quoted_objects(self, rows: pl.DataFrame) -> pl.DataFrame:
        """Read the JSON after a prefix. Returns the lines in which it was no record."""
        prefix = rows["text"].str.replace(rf"{_OPENS_OBJECT}.*", "")
        stamp = column_or_null(rows, "stamp").fill_null(time_within(prefix))
        inner = rows.with_columns(TEXT.str.extract(rf"{_OPENS_OBJECT}.*\}}", 0), stamp=stamp)
        return _at(rows, self._sound_json(inner, sure=True))

    def _sound_json(self, rows: pl.DataFrame, *, sure: bool) -> pl.Series:
        sound, others = whole_objects(rows)
        if sound.height:
            with suppress(Malformed):
                return pl.concat([others["line"], self._json(sound, None, sure=sure)])
        return rows["line"]

    def _json(self, rows: pl.DataFrame, data: bytes | None, *, sure: bool) -> pl.Series:
        records = unbatched(JsonRecords(rows, data), self._formats, self._tally)
        return self._records(records, sure=sure)

    def _records(self, records: Records, *, sure: bool = False) -> pl.Series:
        """Offer records to the formats, then go by their names. Returns the lines passed over.

        `sure` is for JSON in a log of text, which is a record only if it clearly looks like one.
        """
        rules = {each.name: self._usable_rules(each, records) for each in self._formats}
        rules = {name: usable for name, usable in rules.items() if usable}
        wrappers = {n: rules.pop(n) for n in list(rules) if rules[n][0].role == "wrapper"}
        names = self._columns.requests(records, sure=sure) if self._by_name else {}
        message = self._columns.messages(records)
        remarks = remark_names(records)
        guessed = [rule_for(names), message, rule_for({"text": [*chain(*remarks.values())]})]
        rows = self._with_values(records, {**rules, **wrappers, "": guessed})
        rest = self._apply(rules, rows)
        if rest.is_empty() or any(each.exclusive for each in self._seen.values()):
            return rest["line"] if sure else rest["line"].clear()
        if names and not self._holds_lines(names, message, rest):
            # Beside a known format's records, a URL alone is something that a handler logged.
            beside = any(each.sort == "server" for each in self._seen.values())
            rest = self._by_names(names, rest, table=records.shape == "table", sure=sure or beside)
        rest = self._apply(wrappers, rest)
        if rest.is_empty():
            return rest["line"]
        passed = self._as_lines(rest, message, sure=sure)
        if any(remarks.values()):
            told = rest.filter(~pl.col("line").is_in(passed.implode()))
            self._remarks.append(remarks_of(told, remarks, VALUE))
        return passed

    def _as_lines(self, rows: pl.DataFrame, message: Rule, *, sure: bool) -> pl.Series:
        """Unwrap each record's message, to be read as a line. Returns the lines passed over."""
        inner = entries_of(self._formats[-1], message, rows, ())
        inner = inner.with_columns(column_or_null(inner, name) for name in ("text", "time"))
        inner = inner.hstack(rows.select(column_or_null(rows, "record")))
        # A sentence may end in a server's reply, which has a message but no time.
        inner, passed = split(inner, pl.col("time").is_not_null() | (not sure))
        # A time or a message whose name is not known is looked for in the record's whole text.
        untimed = inner["time"].is_null().arg_true()
        found = time_within(inner["record"].gather(untimed))
        inner = inner.with_columns(inner["time"].scatter(untimed, found))
        named, nameless = split(inner, TEXT.is_not_null())
        self._wrapped.append(named.drop("record"))
        self._left.append(
            nameless.select("line", "seq", stamp="time", text="record").drop_nulls("text")
        )
        return passed["line"]

    def _holds_lines(self, names: dict[str, list[str]], message: Rule, rows: pl.DataFrame) -> bool:
        """Whether records that barely look like requests hold lines that clearly are."""
        if "method" in names or {"url", "status"} <= names.keys():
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
        if records.shape == "json":
            rows = rows.with_columns(record=records.rows["text"])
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


def _hinted(format: Format, lines: pl.DataFrame) -> tuple[pl.DataFrame, pl.DataFrame]:
    """The lines that are worth offering to a format, and the others. In most logs all are."""
    if format.hint is None:
        return lines, lines.clear()
    if lines.height > _MANY and "logfmt" not in format.reads:
        sample = lines["text"].gather_every(lines.height // 100)
        if sample.str.contains(format.hint).all():
            return lines, lines.clear()
    return split(lines, TEXT.str.contains(format.hint))


def _at(rows: pl.DataFrame, lines: pl.Series) -> pl.DataFrame:
    return rows.filter(pl.col("line").is_in(lines.implode()))


def _hints(formats: Iterable[Format]) -> str:
    return "|".join(f"(?:{each.hint})" for each in formats if each.hint)
