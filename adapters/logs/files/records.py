"""A block of records, from JSON, a table or logfmt, whose values can be had as columns of text.

A sample shows which names the records have. Polars then decodes only those that a format wants.
"""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Sequence
from functools import cached_property, partial
from typing import Any

import polars as pl
from pydantic_core import from_json

from retryledger.adapters.logs.fields import plain
from retryledger.adapters.logs.files.json_values import as_text, batched_items, inside, json_line
from retryledger.adapters.logs.formats.schema import Format, Shape
from retryledger.adapters.logs.frames import TEXT, exploded, per_value, split
from retryledger.adapters.logs.tally import Tally

Layout = dict[str, bool]
"""The dotted names in one record, and whether each is an object."""

_SPREAD = 150
_OF_EACH_SIZE = 8
_SAMPLE = 1500
_PAIR = r'(?:^|\s)[A-Za-z_][A-Za-z0-9_.-]*=(?:"(?:[^"\\]|\\.)*"?|[^\s"]*)'


class Records(ABC):
    shape: Shape

    def __init__(self, rows: pl.DataFrame) -> None:
        self.rows = rows
        """One for each record, with the columns that say where in the file it is."""

    @property
    @abstractmethod
    def layouts(self) -> list[Layout]:
        """Each set of names that a record was seen to have."""

    @abstractmethod
    def _decode(self, names: Collection[str]) -> dict[str, pl.Series]: ...

    @cached_property
    def names(self) -> dict[str, None]:
        return {name: None for layout in self.layouts for name in layout}

    def find(self, name: str) -> str | None:
        """The records' own spelling of a name that a format uses."""
        if name in self.names:
            return name
        return self._loosely.get(plain(name)) if self.shape == "table" or "eaders" in name else None

    def columns(self, names: Collection[str]) -> dict[str, pl.Series]:
        """The values under each name that the records have, or that leads into one they have."""
        sources = {name: source for name in names if (source := self._source(name))}
        decoded = self._decode({stored for stored, _ in sources.values()})
        return {
            name: per_value(decoded[stored], partial(_text_inside, path), pl.String())
            if path
            else decoded[stored]
            for name, (stored, path) in sources.items()
        }

    @cached_property
    def _loosely(self) -> dict[str, str]:
        return {plain(name): name for name in reversed(self.names)}

    def _source(self, name: str) -> tuple[str, str] | None:
        if found := self.find(name):
            return found, ""
        steps = name.split(".")
        for cut in range(len(steps) - 1, 0, -1):
            outer = self.find(".".join(steps[:cut]))
            if outer and any(layout.get(outer) is False for layout in self.layouts):
                return outer, ".".join(steps[cut:])
        return None


class TableRecords(Records):
    shape = "table"

    def __init__(self, rows: pl.DataFrame, cells: dict[str, pl.Series]) -> None:
        super().__init__(rows)
        self._cells = cells

    @property
    def layouts(self) -> list[Layout]:
        return [dict.fromkeys(self._cells, False)]

    def _decode(self, names: Collection[str]) -> dict[str, pl.Series]:
        return {name: self._cells[name].fill_null("") for name in names}


class LogfmtRecords(Records):
    """Lines of `name=value name="two words"`."""

    shape = "logfmt"

    @cached_property
    def _pairs(self) -> dict[str, pl.DataFrame]:
        found = self.rows.select(pair=TEXT.str.extract_all(_PAIR)).with_row_index("row")
        parts = pl.col("pair").str.strip_chars_start().str.splitn("=", 2).struct
        pairs = found.explode("pair").select("row", name=parts[0], value=parts[1])
        return {
            str(name): part
            for (name,), part in pairs.drop_nulls().partition_by("name", as_dict=True).items()
        }

    @property
    def layouts(self) -> list[Layout]:
        return [dict.fromkeys(self._pairs, False)]

    def _decode(self, names: Collection[str]) -> dict[str, pl.Series]:
        columns = {}
        for name in names:
            pairs = self._pairs[name].filter(pl.col("row").diff().ne_missing(0))
            values = pairs["value"].str.strip_prefix('"').str.strip_suffix('"')
            if values.str.contains("\\", literal=True).any():
                values = values.str.replace_many(['\\"', "\\\\"], ['"', "\\"])
            empty = pl.repeat(None, self.rows.height, dtype=pl.String, eager=True)
            columns[name] = empty.scatter(pairs["row"], values)
        return columns


class Malformed(Exception):
    """Some row is not one JSON object."""


class JsonRecords(Records):
    """Rows whose text is an object each. `data`, if given, is the same text as one run of bytes."""

    shape = "json"

    def __init__(self, rows: pl.DataFrame, data: bytes | None = None) -> None:
        super().__init__(rows)
        self._data = data
        self._paths: dict[str, dict[tuple[str, ...], None]] = {}
        self._layouts: dict[tuple[tuple[str, bool], ...], Layout] = {}
        walks = [list(_walk(record, ())) for record in self._distinct_records()]
        objects = {".".join(path) for walk in walks for path, value in walk if type(value) is dict}
        for walk in walks:
            layout: Layout = {}
            for path, value in walk:
                name = ".".join(path)
                # A null among objects is a missing object, and not a value of another sort.
                layout[name] = type(value) is dict or (value is None and name in objects)
                self._paths.setdefault(name, {})[path] = None
            self._layouts.setdefault(tuple(layout.items()), layout)

    @property
    def layouts(self) -> list[Layout]:
        return list(self._layouts.values())

    def _distinct_records(self) -> Iterator[Any]:
        flat: set[tuple[str, ...]] = set()
        for text in self._sample():
            record = _parsed(text)
            if type(record) is dict and dict not in map(type, record.values()):
                if tuple(record) in flat:
                    continue
                flat.add(tuple(record))
            yield record

    def _sample(self) -> list[str]:
        texts = self.rows["text"]
        if len(texts) <= _SPREAD:
            return texts.to_list()
        # A rare name, such as that of an error, changes how many names its record has.
        sizes = texts.str.count_matches('":', literal=True).to_frame("size").with_row_index("row")
        row = pl.col("row")
        ends = row.head(_OF_EACH_SIZE).append(row.tail(_OF_EACH_SIZE))
        unusual = sizes.group_by("size").agg(ends).explode("row")["row"].unique().sort()
        spread = texts.gather_every(len(texts) // _SPREAD)
        return [*texts.gather(unusual.head(_SAMPLE)), *spread]

    def _decode(self, names: Collection[str]) -> dict[str, pl.Series]:
        paths = {path for name in names for path in self._paths[name]}
        # Polars gives a value as text or as an object, but not as both.
        outer = {p for p in paths if not any(p[:cut] in paths for cut in range(1, len(p)))}
        data = self._data or self.rows.select(TEXT.str.join("\n")).item().encode()
        try:
            frame = pl.read_ndjson(data, schema=_schema(outer or {("",)}), ignore_errors=True)
        except pl.exceptions.PolarsError:
            raise Malformed from None
        if frame.height != self.rows.height:
            raise Malformed

        def column(path: tuple[str, ...]) -> pl.Series:
            cut = next(cut for cut in range(1, len(path) + 1) if path[:cut] in outer)
            values = frame.get_column(path[0])
            for step in path[1:cut]:
                values = values.struct.unnest().get_column(step)
            if cut == len(path):
                return values
            return per_value(values, partial(_text_inside, ".".join(path[cut:])), pl.String())

        columns: dict[str, pl.Series] = {}
        for name in names:
            for values in map(column, self._paths[name]):
                columns[name] = columns[name].fill_null(values) if name in columns else values
        return columns


def whole_objects(rows: pl.DataFrame) -> tuple[pl.DataFrame, pl.DataFrame]:
    """The rows whose text is one JSON object, perhaps before a comma, and the other rows."""
    text = TEXT.str.strip_chars_end(" \t,'")
    whole = text.str.ends_with("}") & text.str.json_path_match("$.*").is_not_null()
    sound, others = split(rows, whole)
    return sound.with_columns(text), others


def unbatched(records: JsonRecords, formats: Sequence[Format], tally: Tally) -> JsonRecords:
    """A record for each item of those that are batches, such as OTLP's."""
    paths = [path for each in formats for path in each.each]
    starts = (".".join(path.split(".")[:cut]) for path in paths for cut in (1, 2))
    if not any(layout.get(name) is False for name in starts for layout in records.layouts):
        return records
    texts = [
        [json_line(item) for item in batched_items(_parsed(text), formats)] or [text]
        for text in records.rows["text"]
    ]
    rows = exploded(records.rows, pl.Series(texts, dtype=pl.List(pl.String)))
    tally.lines += rows.height - records.rows.height
    return JsonRecords(rows)


def _parsed(text: str) -> Any:
    try:
        return from_json(text)
    except ValueError:
        raise Malformed from None


def _text_inside(path: str, text: str) -> str | None:
    found = inside(text, path)
    return "{}" if found == {} else as_text(found)  # as Polars gives an empty object


def _walk(value: Any, path: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], Any]]:
    for key, item in value.items() if type(value) is dict else ():
        yield (*path, key), item
        if type(item) is dict:
            yield from _walk(item, (*path, key))


def _schema(paths: Collection[tuple[str, ...]]) -> dict[str, pl.DataType]:
    inner: dict[str, list[tuple[str, ...]]] = {}
    for first, *rest in sorted(paths):
        inner.setdefault(first, []).append(tuple(rest))
    return {
        name: pl.Struct(_schema(rests)) if all(rests) else pl.String()
        for name, rests in inner.items()
    }
