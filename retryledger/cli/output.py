"""Everything the commands print goes through here, so that users' text stays text."""

import csv
import io
import json
import os
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import fields, is_dataclass
from datetime import datetime
from itertools import chain, islice
from typing import IO, TYPE_CHECKING, Any, TypeVar

from pydantic import BaseModel

from retryledger.domain.text import printable
from retryledger.domain.time import iso

if TYPE_CHECKING:
    from rich.console import Console

T = TypeVar("T")


def console(*, stderr: bool = False) -> "Console":
    from rich.console import Console  # slow to load, and plain lines do without it

    class Quitting(Console):
        def on_broken_pipe(self) -> None:
            self.quiet = True
            _discard(self.file)

    made = Quitting(stderr=stderr, markup=False, highlight=False, emoji=False)
    if not made.is_terminal:
        made.width = 10_000  # never fold a URL that is on its way to grep
    return made


def _discard(stream: IO[str]) -> None:
    """`| head` has seen enough. Carry on quietly, so that the exit code keeps its meaning."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def write(data: str | bytes) -> bool:
    """False if whoever read the output has just gone."""
    try:
        sys.stdout.flush()
        encoded = (
            data.encode(sys.stdout.encoding, "backslashreplace") if isinstance(data, str) else data
        )
        sys.stdout.buffer.write(encoded)
        sys.stdout.buffer.flush()
    except BrokenPipeError:
        _discard(sys.stdout)
        return False
    return True


def say(text: str = "", style: str = "") -> None:
    if style and sys.stdout.isatty():
        console().print(printable(text), style=style, soft_wrap=True)
    else:
        write(printable(text) + "\n")


def warn(text: str, label: str = "warning") -> None:
    errors = console(stderr=True)
    errors.print(f"{label}: ", style="bold yellow", end="")
    errors.print(printable(text), soft_wrap=True)


def print_json(value: object) -> None:
    write(_json(value) + "\n")


def print_long_json(head: Mapping[str, object], **lists: Iterable[object]) -> None:
    """One object, of `head` and then of lists that may be too long to hold in memory."""
    write(_json(head).removesuffix("}"))
    for name, items in lists.items():
        write(f", {_json(name)}: [")
        for number, page in enumerate(_pages(items)):
            write(", " * bool(number) + _json(page)[1:-1])
        write("]")
    write("}\n")


def print_json_lines(items: Iterable[object]) -> None:
    for page in _pages(items):
        if not write("".join(f"{_json(item)}\n" for item in page)):
            return


def _json(value: object) -> str:
    # ASCII only: a raw C1 control code would otherwise reach the terminal.
    return json.dumps(value, default=_plain, ensure_ascii=True)


def report(value: object, text: str, as_json: bool) -> None:
    if as_json:
        print_json(value)
    else:
        say(text)


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]], title: str = "") -> None:
    """Numbers are grouped and set right, times are cut to the second, None is blank."""
    from rich.table import Table
    from rich.text import Text

    rows = list(rows)
    if title:
        say()
        say(title, "bold")
    table = Table(box=None, pad_edge=False, header_style="dim")
    for index, heading in enumerate(headings):
        numeric = any(isinstance(row[index], int | float) for row in rows)
        table.add_column(heading, justify="right" if numeric else "left", overflow="fold")
    for row in rows:
        table.add_row(*(Text(_cell(value)) for value in row))
    out = console()
    if out.is_terminal:
        out.print(table)
        return
    with out.capture() as captured:
        out.print(table)
    write("".join(f"{line.rstrip()}\n" for line in captured.get().splitlines()))


def print_csv(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    inert = ([_inert(cell) if isinstance(cell, str) else cell for cell in row] for row in rows)
    for page in _pages(chain([headings], inert)):
        text = io.StringIO()
        csv.writer(text, lineterminator="\n").writerows(page)
        if not write(text.getvalue()):
            return


def _pages(items: Iterable[T]) -> Iterator[list[T]]:
    remaining = iter(items)
    return iter(lambda: list(islice(remaining, 1000)), [])


def _inert(cell: str) -> str:
    """A spreadsheet runs a cell that starts like a formula, unless an apostrophe comes first."""
    text = printable(cell)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text


def _cell(value: object) -> str:
    if isinstance(value, datetime):
        return iso(value, "seconds")
    if isinstance(value, int):
        return f"{value:,}"
    return "" if value is None else printable(str(value))


def _plain(value: object) -> Any:
    if isinstance(value, datetime):
        return iso(value)
    if isinstance(value, BaseModel):
        return value.model_dump(mode="json")
    if is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in fields(value)}
    raise TypeError(f"{type(value).__name__} has no JSON form")
