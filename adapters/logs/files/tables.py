"""Tables as blocks of records: CSV in its usual forms, and W3C logs with their `#Fields:` line."""

import io
from collections.abc import Iterable, Iterator

import polars as pl

from retryledger.adapters.logs import limits
from retryledger.adapters.logs.files.csv_rows import Header, read_rows
from retryledger.adapters.logs.files.records import TableRecords
from retryledger.adapters.logs.frames import TEXT, split, with_seq
from retryledger.adapters.logs.tally import Tally

W3C_FIELDS = "#Fields:"


def csv_blocks(blocks: Iterable[bytes], header: Header, tally: Tally) -> Iterator[TableRecords]:
    line = 1
    for block in _whole_rows(blocks):
        while line <= header.line and block:
            block, line = block.partition(b"\n")[2], line + 1
            tally.lines += 1
        count = block.count(b"\n") + (not block.endswith(b"\n")) if block else 0
        if count:
            table = _regular(block, header, line, count, tally)
            yield _records(
                _irregular(block, header, line, tally) if table is None else table, header
            )
        line += count


def _whole_rows(blocks: Iterable[bytes]) -> Iterator[bytes]:
    """Blocks that do not end inside a quoted cell, unless a stray quote makes it seem so."""
    held = b""
    for block in blocks:
        held += block
        if b'"' not in held or held.count(b'"') % 2 == 0 or len(held) > 2 * limits.LINE_BYTES:
            yield held
            held = b""
    yield held


def _regular(
    block: bytes, header: Header, line: int, count: int, tally: Tally
) -> pl.DataFrame | None:
    """The rows, if each is one line with no more cells than the header has."""
    names = [str(index) for index in range(len(header.names))]
    try:
        # The first row sets the width, and keeps "x^" from being taken for a zlib stream.
        table = pl.read_csv(
            header.delimiter.join(names).encode() + b"\n" + block,
            separator=header.delimiter,
            schema=dict.fromkeys(names, pl.String),
        )
    except pl.exceptions.PolarsError:
        return None
    # Polars does not take a quote after a space for the start of a cell.
    padded = pl.any_horizontal(pl.all().str.starts_with(' "').any())
    if table.height != count or table.select(padded).item():
        return None
    tally.lines += count
    return table.with_row_index("line", line)


def _irregular(block: bytes, header: Header, line: int, tally: Tally) -> pl.DataFrame:
    rows = []
    for number, cells in read_rows(io.StringIO(block.decode(), newline="\n"), header, line):
        tally.lines += 1
        if isinstance(cells, str):
            tally.reject([(number, cells)])
        elif cells is not None:
            rows.append((number, *cells))
    schema = {"line": pl.UInt32} | {str(index): pl.String for index in range(len(header.names))}
    return pl.DataFrame(rows, schema=schema, orient="row")


def _records(table: pl.DataFrame, header: Header) -> TableRecords:
    cells = [pl.col(str(index)).fill_null("").str.strip_chars() for index in range(table.width - 1)]
    blank = pl.all_horizontal(cell == "" for cell in cells)
    repeated = pl.all_horizontal(
        cell == name for cell, name in zip(cells, header.names, strict=True)
    )
    if table.select(cells[0].is_in(["", header.names[0]]).any()).item():
        table = table.filter(~blank & ~repeated)
    # Reversed, so that the first of two columns with one name wins.
    indices = {name: str(index) for index, name in reversed(list(enumerate(header.names)))}
    columns = {name: table[indices[name]] for name in header.names}
    return TableRecords(with_seq(table.select("line")), columns)


def w3c_blocks(blocks: Iterable[pl.DataFrame], tally: Tally) -> Iterator[TableRecords]:
    """A server writes `#Fields:` again when it restarts, and the fields may then differ."""
    last: str | None = None
    for lines in blocks:
        fields = pl.when(TEXT.str.starts_with(W3C_FIELDS)).then(TEXT).forward_fill()
        lines = lines.with_columns(fields=fields.fill_null(pl.lit(last, pl.String)))
        last = lines["fields"][-1]
        lines = lines.drop_nulls("fields").filter(TEXT.str.contains(r"^\s*[^#\s]"))
        for (header,), part in lines.partition_by("fields", as_dict=True).items():
            names = str(header).removeprefix(W3C_FIELDS).split()
            part = part.with_columns(cells=TEXT.str.extract_all(r'"[^"]*"|[^ \t]+'))
            part, unfit = split(part, pl.col("cells").list.len() == len(names))
            why = f"it does not have the {len(names)} fields that {W3C_FIELDS} names"
            tally.reject((line, why) for line in unfit["line"])
            columns = {
                name: _w3c_cell(part["cells"].list.get(i), name) for i, name in enumerate(names)
            }
            yield TableRecords(part.select("line", "seq"), columns)


def _w3c_cell(cells: pl.Series, name: str) -> pl.Series:
    cells = cells.str.strip_chars('"')
    is_agent = "user-agent" in name.lower()
    return cells.str.replace_many(["+", "%2520", "%20"], [" "]) if is_agent else cells
