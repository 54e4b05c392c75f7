"""Tables as records: CSV in its usual forms, and W3C logs with their `#Fields:` line."""

import csv
import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

import polars as pl

from retryledger.adapters.logs import limits
from retryledger.adapters.logs.files.records import TableRecords
from retryledger.adapters.logs.frames import TEXT, split, with_seq
from retryledger.adapters.logs.tally import Tally

W3C_FIELDS = "#Fields:"

_DELIMITERS = "\t,;|"
_TITLE_LINES = 50
_LONGEST_HEADER = 100_000
_LONGEST_CELL = limits.MIB
_QUOTED = '"(?:[^"]|"")*"'


class Header(NamedTuple):
    line: int
    delimiter: str
    names: list[str]


def find_header(head: str, fits: Callable[[list[str]], bool]) -> Header | None:
    """The first row whose cells `fits` accepts as column names. A title may be above it."""
    for number, line in enumerate(head.split("\n", _TITLE_LINES)[:_TITLE_LINES], 1):
        text = line.replace("\r", "")[:_LONGEST_HEADER]
        readings = (Header(number, each, _names(text, each)) for each in _DELIMITERS)
        if fitting := [header for header in readings if fits(header.names)]:
            return max(fitting, key=lambda header: len(header.names))
    return None


def _names(line: str, delimiter: str) -> list[str]:
    cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
    return [cell.strip() for cell in cells]


class CsvTable:
    """Is given the blocks of one file in turn."""

    def __init__(self, header: Header, tally: Tally) -> None:
        self._header, self._tally = header, tally
        self._line = 1
        self._held = b""

    def records(self, block: bytes, *, last: bool) -> Iterator[TableRecords]:
        while self._line <= self._header.line and block:
            block = block.partition(b"\n")[2]
            self._line += 1
            self._tally.lines += 1
        block, self._held = self._held + block, b""
        if not block:
            return
        count = block.count(b"\n") + (not block.endswith(b"\n"))
        table = self._parsed(block)
        if (
            table is not None
            and table.height == count
            and not (b' "' in block and _has_padded_quotes(table))
        ):
            table = table.with_row_index("line", self._line)
            self._tally.lines += count
            self._line += count
        else:
            table = self._sound_rows(block, last=last)
        yield self._records(table)

    def _parsed(self, rows: bytes, *, checked: bool = False) -> pl.DataFrame | None:
        names = [str(index) for index in range(len(self._header.names))]
        delimiter = self._header.delimiter
        try:
            # The first row sets the width, and keeps "x^" from being taken for a zlib stream.
            return pl.read_csv(
                delimiter.join(names).encode() + b"\n" + rows,
                separator=delimiter,
                schema=dict.fromkeys(names, pl.String),
                truncate_ragged_lines=checked,
            )
        except pl.exceptions.PolarsError:
            return None

    def _sound_rows(self, block: bytes, *, last: bool) -> pl.DataFrame:
        """The rows of a block in which some span lines or are malformed. Those are reported."""
        gap, width = re.escape(self._header.delimiter), len(self._header.names)
        bare = rf'[^"{gap}\n]'
        cell = rf'(?: *{_QUOTED} *| *(?:[^ "{gap}\n]{bare}*(?:"{bare}*"{bare}*)*)?)'
        row = rf"{cell}(?:{gap}{cell})*"
        text = block.decode().replace("\r\n", "\n").removesuffix("\n") + "\n"
        texts = pl.Series("text", [text]).str.extract_all(rf"{row}\n|[^\n]*\n").explode()
        spans = TEXT.str.count_matches("\n", literal=True)
        rows = texts.to_frame().with_columns(line=spans.cum_sum() - spans + self._line)
        # The block may end inside a quoted cell.
        unclosed = rows.filter(TEXT.str.contains(rf'^(?:{cell}{gap})* *"(?:[^"]|"")*\z'))["line"]
        if len(unclosed) and not last:
            before, rest = split(rows, pl.col("line") < unclosed[-1])
            held = "".join(rest["text"]).encode()
            inside = held.partition(b"\n")[2].replace(b'""', b"")
            if b'"' not in inside and len(held) < _LONGEST_CELL:
                rows, self._held = before, held
        self._line += rows.select(spans.sum()).item()
        self._tally.lines += rows.height
        rows, unquoted = split(rows, TEXT.str.contains(rf"^{row}\n\z"))
        self._tally.reject((line, "a quote is out of place") for line in unquoted["line"])
        cells = TEXT.str.strip_chars_end(f"{self._header.delimiter} \n") + self._header.delimiter
        rows = rows.with_columns(cells=cells.str.count_matches(rf"{cell}{gap}"))
        rows, long = split(rows, pl.col("cells") <= width)
        self._tally.reject(
            (line, f"it has {count} cells, but the header has {width}")
            for line, count in long.select("line", "cells").iter_rows()
        )
        # Polars takes no space around a cell's quotes.
        tight = TEXT.str.replace_all(rf" *({_QUOTED}) *([{gap}\n])|({cell}[{gap}\n])", "$1$2$3")
        table = self._parsed("".join(rows.select(tight).to_series()).encode(), checked=True)
        assert table is not None
        return table.with_columns(rows["line"].cast(pl.UInt32))

    def _records(self, table: pl.DataFrame) -> TableRecords:
        names = self._header.names
        cells = [pl.col(str(index)).fill_null("").str.strip_chars() for index in range(len(names))]
        blank = pl.all_horizontal(cell == "" for cell in cells)
        repeated = pl.all_horizontal(cell == name for cell, name in zip(cells, names, strict=True))
        if table.select(cells[0].is_in(["", names[0]]).any()).item():
            table = table.filter(~blank & ~repeated)
        # Of two columns with one name, the first wins.
        columns = {name: table[str(names.index(name))] for name in names}
        return TableRecords(with_seq(table.select("line")), columns)


def _has_padded_quotes(table: pl.DataFrame) -> bool:
    return bool(table.select(pl.any_horizontal(pl.all().str.starts_with(' "').any())).item())


class W3cTable:
    """A server writes `#Fields:` again when it restarts, and the fields may then differ."""

    def __init__(self, tally: Tally) -> None:
        self._tally = tally
        self._fields: str | None = None

    def records(self, lines: pl.DataFrame) -> Iterator[TableRecords]:
        fields = pl.when(TEXT.str.starts_with(W3C_FIELDS)).then(TEXT).forward_fill()
        lines = lines.with_columns(fields=fields.fill_null(pl.lit(self._fields, pl.String)))
        self._fields = lines["fields"][-1]
        lines = lines.drop_nulls("fields").filter(TEXT.str.contains(r"^\s*[^#\s]"))
        for (header,), part in lines.partition_by("fields", as_dict=True).items():
            names = str(header).removeprefix(W3C_FIELDS).split()
            part = part.with_columns(cells=TEXT.str.extract_all(r'"[^"]*"|[^ \t]+'))
            part, unfit = split(part, pl.col("cells").list.len() == len(names))
            why = f"it does not have the {len(names)} fields that {W3C_FIELDS} names"
            self._tally.reject((line, why) for line in unfit["line"])
            columns = {
                name: _w3c_cell(part["cells"].list.get(i), name) for i, name in enumerate(names)
            }
            yield TableRecords(part.select("line", "seq"), columns)


def _w3c_cell(cells: pl.Series, name: str) -> pl.Series:
    cells = cells.str.strip_chars('"')
    is_agent = "user-agent" in name.lower()
    return cells.str.replace_many(["+", "%2520", "%20"], [" "]) if is_agent else cells
