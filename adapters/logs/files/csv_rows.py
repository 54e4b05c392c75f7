"""CSV as spreadsheets save it: any usual delimiter, perhaps with a title above the header."""

import csv
import io
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import NamedTuple

from retryledger.adapters.logs import limits
from retryledger.adapters.logs.files.json_records import Numbered

# A single column falls to the first of these, and a URL may hold any but a tab.
_DELIMITERS = "\t,;|"
_TITLE_LINES = 50
_REREADS = 1_000_000


class Header(NamedTuple):
    line: int
    delimiter: str
    names: list[str]


def find_header(head: str, fits: Callable[[list[str]], bool]) -> Header | None:
    """The first row whose cells `fits` accepts as column names."""
    for number, line in enumerate(islice(io.StringIO(head, newline="\n"), _TITLE_LINES), 1):
        readings = (Header(number, each, _cells(line, each)) for each in _DELIMITERS)
        if fitting := [header for header in readings if fits(header.names)]:
            return max(fitting, key=lambda header: len(header.names))
    return None


def read_table(lines: Iterable[str], header: Header) -> Numbered:
    """Each row by column name. Titles, headers and blank rows come as None."""
    lines = iter(lines)
    yield from ((number, None) for number, _ in enumerate(islice(lines, header.line), 1))
    for number, cells in read_rows(lines, header, header.line + 1):
        # Reversed, so that the first of two columns with one name wins.
        if isinstance(cells, list):
            yield number, dict(zip(reversed(header.names), reversed(cells), strict=True))
        else:
            yield number, cells


def read_rows(
    lines: Iterator[str], header: Header, first: int
) -> Iterator[tuple[int, list[str] | str | None]]:
    """Each row's line and cells, or why it is unreadable, or None if it holds no record."""
    width = len(header.names)
    for number, cells in _rows(lines, header.delimiter, first):
        if cells is None:
            yield number, "a quote is never closed"
        elif not any(map(str.strip, cells)) or [cell.strip() for cell in cells] == header.names:
            yield number, None
        elif any(map(str.strip, cells[width:])):
            yield number, f"it has {len(cells)} cells, but the header has {width}"
        else:
            yield number, [*cells[:width], *[""] * (width - len(cells))]


def _rows(
    lines: Iterator[str], delimiter: str, number: int
) -> Iterator[tuple[int, list[str] | None]]:
    csv.field_size_limit(max(csv.field_size_limit(), limits.LINE_BYTES))
    returned: deque[str] = deque()
    taken: list[str] = []
    reread = 0

    def feed() -> Iterator[str]:
        while line := (returned.popleft() if returned else next(lines, "")):
            taken.append(line)
            yield line

    while True:
        try:
            for cells in csv.reader(
                feed(), delimiter=delimiter, skipinitialspace=True, strict=True
            ):
                yield number, cells
                number += len(taken)
                taken.clear()
        except csv.Error:
            # A stray quote must not swallow the rows after it, so they are read again.
            # If nearly every row has one, that would never end, and each stands alone instead.
            reread += len(taken) - 1
            alone = 1 if reread < _REREADS + 10 * number else len(taken)
            returned.extendleft(reversed(taken[alone:]))
            for line in taken[:alone]:
                yield number, None if line.count('"') % 2 else _cells(line, delimiter)
                number += 1
            taken.clear()
        else:
            return


def _cells(line: str, delimiter: str) -> list[str]:
    text = line.replace("\r", "")[: csv.field_size_limit()]
    cells = next(csv.reader([text], delimiter=delimiter, skipinitialspace=True), [])
    return [cell.strip() for cell in cells]
