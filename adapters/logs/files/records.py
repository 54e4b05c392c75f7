"""A block of records, from JSON, a table or logfmt, whose values can be had as columns of text.

A sample shows which names the records have. Polars then decodes only those that a format wants.
"""

from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from functools import partial, reduce
from types import NoneType
from typing import Any

import polars as pl
from pydantic_core import from_json

from retryledger.adapters.logs.fields import plain
from retryledger.adapters.logs.files.documents import batched_items
from retryledger.adapters.logs.files.json_values import Path, json_line, text_inside, walk
from retryledger.adapters.logs.formats.schema import Format, Shape
from retryledger.adapters.logs.frames import TEXT, exploded, nulls, per_value, split
from retryledger.adapters.logs.tally import Tally

Layout = dict[str, bool]
"""The dotted names in one record, and whether each is an object."""

_SPREAD = 150
_OF_EACH_SIZE = 8
_SAMPLE = 1500
_PAIR = r'(?:^|\s)[A-Za-z_][A-Za-z0-9_.-]*=(?:"(?:[^"\\]|\\.)*"?|[^\s"]*)'


class Records(ABC):
    shape: Shape

    def __init__(self, rows: pl.DataFrame, layouts: list[Layout]) -> None:
        self.rows = rows
        """One for each record, with the columns that say where in the file it is."""
        self.layouts = layouts
        """Each set of names that a record was seen to have."""
        self.leaves = {name for each in layouts for name, nests in each.items() if not nests}
        self.names = {name: None for layout in layouts for name in layout}
        self._loosely = {plain(name): name for name in reversed(self.names)}

    @abstractmethod
    def _decode(self, names: Collection[str]) -> dict[str, pl.Series]: ...

    def find(self, name: str) -> str | None:
        """The records' own spelling of a name. That of a table's column or a header may differ."""
        if name in self.names:
            return name
        return self._loosely.get(plain(name)) if self.shape == "table" or "eaders" in name else None

    def columns(self, names: Collection[str]) -> dict[str, pl.Series]:
        """The values under each name that the records have, or that leads into one they have."""
        sources = {name: source for name in names if (source := self._source(name))}
        decoded = self._decode({stored for stored, _ in sources.values()})
        return {name: _within(decoded[stored], rest) for name, (stored, rest) in sources.items()}

    def _source(self, name: str) -> tuple[str, Sequence[str]] | None:
        steps = name.split(".")
        for cut in range(len(steps), 0, -1):
            found = self.find(".".join(steps[:cut]))
            if found and (cut == len(steps) or found in self.leaves):
                return found, steps[cut:]
        return None


class TableRecords(Records):
    shape = "table"

    def __init__(self, rows: pl.DataFrame, cells: dict[str, pl.Series]) -> None:
        super().__init__(rows, [dict.fromkeys(cells, False)])
        self._cells = cells

    def _decode(self, names: Collection[str]) -> dict[str, pl.Series]:
        return {name: self._cells[name].fill_null("") for name in names}


class LogfmtRecords(Records):
    """Lines of `name=value name="two words"`."""

    shape = "logfmt"

    def __init__(self, rows: pl.DataFrame) -> None:
        found = rows.select(pair=TEXT.str.extract_all(_PAIR)).with_row_index("row")
        parts = pl.col("pair").str.strip_chars_start().str.splitn("=", 2).struct
        pairs = found.explode("pair").select("row", name=parts[0], value=parts[1]).drop_nulls()
        self._pairs = {part["name"][0]: part for part in pairs.partition_by("name")}
        super().__init__(rows, [dict.fromkeys(self._pairs, False)])

    def _decode(self, names: Collection[str]) -> dict[str, pl.Series]:
        columns = {}
        for name in names:
            pairs = self._pairs[name].filter(pl.col("row").diff().ne_missing(0))
            values = pairs["value"].str.strip_prefix('"').str.strip_suffix('"')
            values = values.str.replace_many(['\\"', "\\\\"], ['"', "\\"])
            columns[name] = nulls(self.rows.height, pl.String).scatter(pairs["row"], values)
        return columns


class Malformed(Exception):
    """Some row is not one JSON object."""


class JsonRecords(Records):
    """Rows whose text is an object each. `data`, if given, is the same text as one run of bytes."""

    shape = "json"

    def __init__(self, rows: pl.DataFrame, data: bytes | None = None) -> None:
        self._data = data
        sample = map(_parsed, _sample(rows["text"]))
        walks = dict.fromkeys(tuple((p, type(it)) for p, it in walk(record)) for record in sample)
        objects = {path for each in walks for path, sort in each if sort is dict}
        # One name may be spelled both as `{"a.b": 1}` and as `{"a": {"b": 1}}`.
        self._paths: dict[str, list[Path]] = {}
        for path in dict.fromkeys(path for each in walks for path, _ in each):
            self._paths.setdefault(".".join(path), []).append(path)
        # A null among objects is a missing object, and not a value of another sort.
        layouts = (
            tuple((".".join(p), p in objects and sort in (dict, NoneType)) for p, sort in each)
            for each in walks
        )
        super().__init__(rows, [dict(layout) for layout in dict.fromkeys(layouts)])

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

        def column(path: Path) -> pl.Series:
            cut = next(cut for cut in range(1, len(path) + 1) if path[:cut] in outer)
            values = frame.get_column(path[0])
            for step in path[1:cut]:
                values = values.struct.unnest().get_column(step)
            return _within(values.rechunk(), path[cut:])

        return {name: reduce(pl.Series.fill_null, map(column, self._paths[name])) for name in names}


def whole_objects(rows: pl.DataFrame) -> tuple[pl.DataFrame, pl.DataFrame]:
    """The rows whose text is one JSON object, perhaps before a comma, and the other rows."""
    text = TEXT.str.strip_chars_end(" \t,'")
    whole = text.str.ends_with("}") & text.str.json_path_match("$.*").is_not_null()
    sound, others = split(rows, whole)
    return sound.with_columns(text), others


def unbatched(records: JsonRecords, formats: Sequence[Format], tally: Tally) -> JsonRecords:
    """A record for each item of those that are batches, such as OTLP's."""
    paths = [path.split(".") for each in formats for path in each.each]
    if records.leaves.isdisjoint(".".join(path[:cut]) for path in paths for cut in (1, 2)):
        return records
    texts = [
        [json_line(item) for item in batched_items(_parsed(text), formats)] or [text]
        for text in records.rows["text"]
    ]
    rows = exploded(records.rows, pl.Series(texts, dtype=pl.List(pl.String)))
    tally.count(rows.height - records.rows.height)
    return JsonRecords(rows)


def _sample(texts: pl.Series) -> list[str]:
    if len(texts) <= _SPREAD:
        return texts.to_list()
    # A rare name, such as that of an error, changes how many names its record has.
    sizes = texts.str.count_matches('":', literal=True).to_frame("size").with_row_index("row")
    row = pl.col("row")
    ends = row.head(_OF_EACH_SIZE).append(row.tail(_OF_EACH_SIZE))
    unusual = sizes.group_by("size").agg(ends).explode("row")["row"].unique().sort()
    return [*texts.gather(unusual.head(_SAMPLE)), *texts.gather_every(len(texts) // _SPREAD)]


def _parsed(text: str) -> Any:
    try:
        return from_json(text)
    except ValueError:
        raise Malformed from None


def _within(values: pl.Series, path: Sequence[str]) -> pl.Series:
    return per_value(values, partial(text_inside, ".".join(path)), pl.String()) if path else values


def _schema(paths: Collection[Path]) -> dict[str, pl.DataType]:
    inner: dict[str, list[Path]] = {}
    for first, *rest in sorted(paths):
        inner.setdefault(first, []).append(tuple(rest))
    return {
        name: pl.Struct(_schema(rests)) if all(rests) else pl.String()
        for name, rests in inner.items()
    }
