"""Tables as records: CSV in its usual forms, and W3C logs with their `#Fields:` line."""

import csv
import io
import re
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import polars as pl

from retryledger.adapters.logs import limits
from retryledger.adapters.logs.files.records import TableRecords
from retryledger.adapters.logs.frames import TEXT, split, with_seq
from retryledger.adapters.logs.tally import Tally

W3C_FIELDS = "#Fields:"

_DELIMITERS = "\t,;|"
_TITLE_LINES, _TIMES_IN_A_TITLE = 50, 3
_CLOCK = re.compile(r"[0-9]:[0-9]{2}:[0-9]{2}")
_LONGEST_HEADER = 100_000
_LONGEST_ROW = limits.MIB


class Header(NamedTuple):
    line: int
    delimiter: str
    names: list[str]


def find_header(head: str, fits: Callable[[list[str]], bool]) -> Header | None:
    """The first row whose cells `fits` accepts as column names. A title may be above it."""
    timed = 0
    for number, line in enumerate(head.split("\n", _TITLE_LINES)[:_TITLE_LINES], 1):
        if (timed := timed + bool(_CLOCK.search(line))) > _TIMES_IN_A_TITLE:
            break  # it is a log, which may go on to print a table
        text = line.replace("\r", "")[:_LONGEST_HEADER]
        readings = (Header(number, each, _names(text, each)) for each in _DELIMITERS)
        if fitting := [header for header in readings if fits(header.names)]:
            return max(fitting, key=lambda header: len(header.names))
    return None


def _names(line: str, delimiter: str) -> list[str]:
    cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
    return [cell.strip() for cell in cells]


class CsvTable:
    """The rows under a header. Polars reads a block whose every line is one sound row."""

    def __init__(self, header: Header, tally: Tally) -> None:
        self._header, self._tally = header, tally
        self._schema = {str(index): pl.String for index in range(len(header.names))}
        self._line = 1
        self._held = b""
        """A row that the last block ended in the middle of."""

    def records(self, blocks: Iterable[bytes]) -> Iterator[list[TableRecords]]:
        for block in blocks:
            while self._line <= self._header.line and block:
                block = block.partition(b"\n")[2]
                self._line += 1
                self._tally.count(1)
            yield [self._read(block, last=False)] if block else []
        if self._held:
            yield [self._read(b"", last=True)]

    def _read(self, block: bytes, *, last: bool) -> TableRecords:
        block, self._held = self._held + block, b""
        table = self._regular(block)
        if table is None:
            table = self._irregular(block, last=last)
        names = self._header.names
        cells = [pl.col(name).fill_null("").str.strip_chars() for name in self._schema]
        if table.select(cells[0].is_in(["", names[0]]).any()).item():
            blank = pl.all_horizontal(cell == "" for cell in cells)
            repeated = pl.all_horizontal(it == name for it, name in zip(cells, names, strict=True))
            table = table.filter(~blank & ~repeated)
        # Of two columns with one name, the first wins.
        columns = {name: table[str(names.index(name))] for name in names}
        return TableRecords(with_seq(table.select("line")), columns)

    def _regular(self, block: bytes) -> pl.DataFrame | None:
        # The first row sets the width, and keeps "x^" from being taken for a zlib stream.
        data = self._header.delimiter.join(self._schema).encode() + b"\n" + block
        try:
            table = pl.read_csv(data, separator=self._header.delimiter, schema=self._schema)
        except pl.exceptions.PolarsError:
            return None
        lines = pl.scan_lines(data).select(pl.len()).collect().item() - 1
        padded = table.select(pl.any_horizontal(pl.all().str.starts_with(' "').any())).item()
        if padded or table.height != lines:
            return None
        self._tally.count(lines)
        self._line += lines
        return table.rechunk().with_row_index("line", self._line - lines)

    def _irregular(self, block: bytes, *, last: bool) -> pl.DataFrame:
        """A block in which some rows span lines, or are malformed. Those are reported."""
        lines = io.StringIO(block.decode().replace("\r\n", "\n"), newline="\n").readlines()
        width, rows, problems = len(self._schema), [], []
        for at, cells, ran_out in _rows(lines, self._header.delimiter):
            if ran_out and not last and sum(map(len, lines[at:])) < _LONGEST_ROW:
                self._held, lines = "".join(lines[at:]).encode(), lines[:at]
                break
            if cells is None:
                problems.append((self._line + at, "a quote is out of place"))
            elif any(map(str.strip, cells[width:])):
                why = f"it has {len(cells)} cells, but the header has {width}"
                problems.append((self._line + at, why))
            else:
                rows.append((self._line + at, *cells[:width], *[""] * (width - len(cells))))
        self._line += len(lines)
        self._tally.count(len(rows) + len(problems))
        self._tally.reject(problems)
        return pl.DataFrame(rows, {"line": pl.UInt32, **self._schema}, orient="row")


def _rows(lines: list[str], delimiter: str) -> Iterator[tuple[int, list[str] | None, bool]]:
    """Where each row starts, its cells if it is sound, and whether the lines ran out within it."""
    at = swallowed = 0
    while at < len(lines):
        # The lines that a stray quote swallowed are each read alone, so that the time is linear.
        ahead = map(lines.__getitem__, range(at, at + 1 if at < swallowed else len(lines)))
        reader = csv.reader(ahead, delimiter=delimiter, skipinitialspace=True, strict=True)
        try:
            yield at, next(reader), False
            at += reader.line_num
        except csv.Error:
            yield at, None, at + reader.line_num == len(lines)
            swallowed = max(swallowed, at + reader.line_num - 1)
            at += 1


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
