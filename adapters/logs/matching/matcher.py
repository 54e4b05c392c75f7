"""Offering each line or record of a file to the formats, and unwrapping those that hold others.

No format is chosen for a file. Each line goes to the first format that fits it, so a file may mix
any of them, and an application may log for a long time before its first request.
"""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import chain, groupby

import polars as pl

from retryledger.adapters.logs.files.blocks import Block, LineBlock
from retryledger.adapters.logs.files.json_values import BROKEN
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
    among,
    column_or_null,
    in_order,
    place_of,
    split,
    stacked,
)
from retryledger.adapters.logs.matching.columns import Columns
from retryledger.adapters.logs.matching.messages import MessageReader
from retryledger.adapters.logs.matching.rules import VALUE, groups_in, match
from retryledger.adapters.logs.matching.wrappers import inner_lines
from retryledger.adapters.logs.options import ReadOptions
from retryledger.adapters.logs.tally import Tally
from retryledger.adapters.logs.values.spellings import time_within

_WRAPPINGS = 4
_FEW_FORMATS, _MANY_LINES = 2, 5000
_OPENS_OBJECT = r'\{\s*"'
_PART_OF_OBJECT = r'^\s*\{|":[^:]*\}$'


@dataclass
class Found:
    """What one block holds, all still as text."""

    entries: dict[Format, list[pl.DataFrame]] = field(default_factory=dict)
    unfit: list[pl.DataFrame] = field(default_factory=list)
    """Each `line` that resembles a `format`, but fits none of its rules."""
    messages: pl.DataFrame | None = None


class Matcher:
    """Finds the entries of one file."""

    def __init__(self, formats: Sequence[Format], options: ReadOptions, tally: Tally) -> None:
        self._formats, self._keys, self._tally = formats, options.record_keys, tally
        by_line = [each for each in formats if each.text_rules or "logfmt" in each.reads]
        self._strict = [each for each in by_line if not each.loose]
        self._loose = [each for each in by_line if each.loose]
        self._by_name = next((each for each in formats if each.by_name), None)
        self._columns = Columns(self._by_name, _hints(self._strict), options, tally)
        self._messages = None if options.names_a_format else MessageReader()
        self._seen: dict[Format, None] = {}
        self._holds_json = False
        self._pieces: dict[int, pl.DataFrame] = {}
        """At each depth of wrapping, the pieces of lines that go on in the next block."""
        # What the block in hand has given so far.
        self._found = Found()
        self._wrapped: list[pl.DataFrame] = []
        self._left: list[pl.DataFrame] = []

    def read(self, block: Block | None) -> Found:
        """None ends the file, and gives what is in lines whose last piece never came."""
        if isinstance(block, LineBlock):
            self._lines(*block)
        elif block:
            self._records(block)
        self._unwrap(last=block is None)
        found, left = self._found, [lines for lines in self._left if lines.height]
        self._found, self._wrapped, self._left = Found(), [], []
        for parts in found.entries.values():
            parts[:] = map(self._with_worker, parts)
        if left and self._messages:
            found.messages = self._messages.read(in_order(left))
        return found

    def _unwrap(self, *, last: bool) -> None:
        for depth in range(_WRAPPINGS):
            earlier = [self._pieces.pop(depth)] if depth in self._pieces else []
            wrapped, self._wrapped = earlier + self._wrapped, []
            if wrapped:
                lines, waiting = inner_lines(in_order(wrapped), self._tally, last=last)
                if waiting.height:
                    self._pieces[depth] = waiting
                self._lines(lines)

    def _with_worker(self, entries: pl.DataFrame) -> pl.DataFrame:
        """Name the process that logged each entry, where a queue's tasks send requests."""
        workers = [each.worker for each in self._seen if each.worker]
        if workers and self._has_seen("client") and "whole_line" in entries.columns:
            worker = pl.coalesce(pl.col("whole_line").str.extract(each) for each in workers)
            entries = entries.with_columns(worker=worker.cast(pl.Categorical))
        return entries.drop("whole_line", strict=False)

    def _has_seen(self, sort: str) -> bool:
        return any(each.sort == sort for each in self._seen)

    def _lines(self, lines: pl.DataFrame, data: bytes | None = None) -> None:
        # What the user wrote has no hint, and is for the line as they see it, even if that is JSON.
        rest = self._offer([each for each in self._strict if not each.hint], lines)
        objects, rest = split(rest, TEXT.str.head(3).str.contains(r'^\{ ?"'))
        rest = self._offer([each for each in self._strict if each.hint], rest)
        mostly_json = objects.height > 0 and 2 * objects.height >= lines.height
        self._holds_json |= mostly_json
        if objects.height:
            # JSON that a log of text happens to print is seldom about a request.
            stray = not mostly_json and any(each.text_rules for each in self._seen)
            data = data if objects.height == lines.height else None
            rest = stacked([rest, objects.filter(among("line", self._json(objects, data, stray)))])
        rest = self._quoted_json(rest)
        if mostly_json or (self._holds_json and "stamp" not in lines.columns):
            broken = rest.filter(TEXT.str.contains(_PART_OF_OBJECT))
            self._tally.reject((line, BROKEN) for line in broken["line"])
        self._note_unfit((each for each in self._seen if not each.loose), rest)
        # What a loose format takes may yet turn out to be a message that only quotes a request.
        self._left.append(rest)
        self._note_unfit(self._loose, self._offer(self._loose, rest))

    def _offer(self, formats: Sequence[Format], lines: pl.DataFrame) -> pl.DataFrame:
        """Offer lines to each format in turn. Returns those that none took."""
        runs = groupby(formats, lambda each: each in self._seen or not each.hint)
        for expected, run in [(expected, list(run)) for expected, run in runs]:
            others = lines.clear()
            if not expected and len(run) > _FEW_FORMATS and lines.height:
                # One pass over the lines rules out all the formats that the file does not hold.
                lines, others = split(lines, TEXT.str.contains(_hints(run)))
            for format in run:
                lines = self._offer_to(format, lines) if lines.height else lines
            lines = stacked([others, lines])
        return lines

    def _offer_to(self, format: Format, lines: pl.DataFrame) -> pl.DataFrame:
        likely, others = _hinted(format, lines)
        if likely.is_empty():
            return others
        unfit = self._match(format, format.text_rules, likely, seen=format in self._seen)
        if unfit.height and "logfmt" in format.reads:
            records = LogfmtRecords(unfit)
            rules = _usable_rules([format], records)
            rows = self._with_values(records, rules.get(format, ()))
            unfit = self._apply(rules, rows).select(unfit.columns)
        return stacked([others, unfit])

    def _note_unfit(self, formats: Iterable[Format], lines: pl.DataFrame) -> None:
        for format in formats:
            if format.resembles and lines.height:
                similar, lines = split(lines, TEXT.str.contains(format.resembles))
                self._found.unfit.append(similar.select("line", format=pl.lit(format.name)))

    def _quoted_json(self, lines: pl.DataFrame) -> pl.DataFrame:
        """Read the JSON that follows a prefix. Returns the other lines."""
        rows, others = split(lines, TEXT.str.contains(_OPENS_OBJECT))
        if rows.is_empty():
            return others
        prefix = rows["text"].str.replace(rf"{_OPENS_OBJECT}.*", "")
        stamp = column_or_null(rows, "stamp").fill_null(time_within(prefix))
        inner = rows.with_columns(TEXT.str.extract(rf"{_OPENS_OBJECT}.*\}}", 0), stamp=stamp)
        return stacked([others, rows.filter(among("line", self._sound_json(inner, sure=True)))])

    def _json(self, rows: pl.DataFrame, data: bytes | None, sure: bool) -> pl.Series:
        """Read lines that begin as JSON. Returns the numbers of those that are no records."""
        with suppress(Malformed):
            return self._records(JsonRecords(rows, data), sure=sure)
        return self._sound_json(rows, sure=sure)

    def _sound_json(self, rows: pl.DataFrame, *, sure: bool) -> pl.Series:
        sound, others = whole_objects(rows)
        if sound.height:
            with suppress(Malformed):
                return pl.concat([others["line"], self._records(JsonRecords(sound), sure=sure)])
        return rows["line"]

    def _records(self, records: Records, *, sure: bool = False) -> pl.Series:
        """Offer records to the formats, then go by their names. Returns the lines passed over.

        `sure` is for JSON in a log of text, which is a record only if it clearly looks like one.
        """
        if isinstance(records, JsonRecords):
            records = unbatched(records, self._formats, self._tally)
        rules = _usable_rules(self._formats, records)
        guess = self._columns.guess(records, sure=sure)
        rest = self._with_values(records, chain(*rules.values()), guess.names)
        wrappers = {it: rules.pop(it) for it in list(rules) if rules[it][0].role == "wrapper"}
        rest = self._apply(rules, rest)
        if rest.is_empty() or any(each.exclusive for each in self._seen):
            return rest["line"] if sure else rest["line"].clear()
        if self._by_name:
            # Beside a known format's records, a URL alone is something that a handler logged.
            sure_of_requests = sure or self._has_seen("server")
            requests, rest = self._columns.requests(guess, rest, sure=sure_of_requests)
            self._keep(self._by_name, requests)
        rest = self._apply(wrappers, rest)
        if rest.is_empty():
            return rest["line"]
        named, nameless, passed = self._columns.messages(guess, rest, sure=sure)
        self._wrapped.append(named)
        self._left.append(nameless)
        return passed

    def _with_values(
        self, records: Records, rules: Iterable[Rule], names: Iterable[str] = ()
    ) -> pl.DataFrame:
        columns = records.columns({*names, *self._keys}.union(*(rule.names for rule in rules)))
        # In logfmt, the time may be in a prefix. In JSON, text outside the time's field is data.
        rows = records.rows if records.shape == "logfmt" else place_of(records.rows)
        if records.shape == "json":
            rows = rows.with_columns(record=records.rows["text"])
        return rows.with_columns(values.alias(VALUE + name) for name, values in columns.items())

    def _apply(self, rules: dict[Format, list[Rule]], rows: pl.DataFrame) -> pl.DataFrame:
        for format, usable in rules.items():
            if format.file_name and rows.height:
                named = groups_in(pl.Series([self._tally.name]), format.file_name)
                rows = rows.with_columns(pl.lit(it[0], pl.String).alias(it.name) for it in named)
            rows = self._match(format, usable, rows, seen=True)
        return rows

    def _match(
        self, format: Format, rules: Sequence[Rule], rows: pl.DataFrame, *, seen: bool
    ) -> pl.DataFrame:
        found, rest = match(format, rules, rows, self._keys, seen=seen)
        self._keep(format, found)
        return rest

    def _keep(self, format: Format, found: Iterable[pl.DataFrame]) -> None:
        for entries in found:
            role = entries["role"][0]
            if role == "wrapper":
                self._wrapped.append(entries)
            elif role != "skip":
                self._found.entries.setdefault(format, []).append(entries)
            if role != "skip":
                self._seen[format] = None


def _usable_rules(formats: Iterable[Format], records: Records) -> dict[Format, list[Rule]]:
    rules = {
        format: [rule for rule in format.record_rules if all(map(records.find, rule.where))]
        for format in formats
        if records.shape in format.reads
    }
    return {format: usable for format, usable in rules.items() if usable}


def _hinted(format: Format, lines: pl.DataFrame) -> tuple[pl.DataFrame, pl.DataFrame]:
    """The lines that are worth offering to a format, and the others. In most logs all are."""
    if format.hint is None:
        return lines, lines.clear()
    if lines.height > _MANY_LINES and "logfmt" not in format.reads:
        sample = lines["text"].gather_every(lines.height // 100)
        if sample.str.contains(format.hint).all():
            return lines, lines.clear()
    return split(lines, TEXT.str.contains(format.hint))


def _hints(formats: Iterable[Format]) -> str:
    return "|".join(f"(?:{each.hint})" for each in formats if each.hint)
