"""Reading a set of log files into one frame of submissions."""

import os
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

import polars as pl

from retryledger.adapters.logs.formats.detect import read_fields
from retryledger.adapters.logs.identity import identify
from retryledger.adapters.logs.line_report import Tally, notes_of
from retryledger.adapters.logs.options import ReadOptions
from retryledger.adapters.logs.source import StrPath, open_source
from retryledger.adapters.logs.submissions import SubmissionReader
from retryledger.adapters.logs.worker_log import settle
from retryledger.domain.errors import InvalidInput
from retryledger.domain.text import printable


@dataclass(frozen=True)
class Log:
    frame: pl.DataFrame
    """The submissions, masked, in the order they were read."""
    lines: int
    unreadable: int
    warnings: list[str]
    notes: list[str]
    unmasked: dict[str, str]
    """The full URL behind each masked one. For showing on request, never for storing."""
    dateless: bool = False
    """Whether some times lacked a date or a year. Those rows have an `at` before 1973."""
    timeless: int = 0
    """How many rows had no time at all. Their `at` is 0."""


def read_logs(
    paths: Sequence[StrPath], options: ReadOptions, advance: Callable[[int], None] | None = None
) -> Log:
    """Read every file to its end, or raise `InvalidInput`. `advance` is told of bytes read."""
    if not paths:
        raise InvalidInput("name at least one log file")
    rows = _Rows()
    tallies: list[Tally] = []
    seen: set[str] = set()
    for path in paths:
        tally = Tally(printable(os.fspath(path)))
        tallies.append(tally)
        if (real := os.path.realpath(path)) in seen:
            tally.warn("the file was named twice and read once")
            continue
        seen.add(real)
        with open_source(path, advance, options.encoding) as source:
            tally.name = source.name
            if source.empty:
                # Rotation leaves empty files, which must not spoil `access.log*`.
                tally.warn("the file is empty")
            elif not rows.add(
                read_fields(source, options, tally), SubmissionReader(options, tally)
            ):
                tally.warn("no line in the file is a submission")
            if source.doubt:
                tally.note(source.doubt)
    parts = rows.finish()
    if not any(part.height for part in parts):
        raise _nothing_read(tallies)
    frame, unmasked = identify(pl.concat(parts, how="diagonal", rechunk=False), options)
    return Log(
        frame=frame,
        lines=sum(tally.lines for tally in tallies),
        unreadable=sum(tally.unreadable for tally in tallies),
        warnings=[warning for tally in tallies for warning in tally.warnings()],
        notes=notes_of(tallies),
        unmasked=unmasked,
    )


class _Rows:
    def __init__(self) -> None:
        self._typed: list[Future[pl.DataFrame]] = []
        self._claims: list[tuple[SubmissionReader, pl.DataFrame]] = []

    def add(self, batches: Iterable[pl.DataFrame], reader: SubmissionReader) -> int:
        """Type each batch while the next is being split. Returns how many rows there were."""
        found = 0
        with ThreadPoolExecutor(max_workers=1) as typist:
            for raw in batches:
                found += raw.height
                if "claim" in raw.columns:
                    self._claims.append((reader, raw))
                elif raw.height:
                    self._catch_up()  # or text would pile up in memory
                    self._typed.append(typist.submit(reader.read, raw))
        self._catch_up()
        return found

    def finish(self) -> list[pl.DataFrame]:
        settled = (reader.read(raw) for reader, raw in settle(self._claims))
        return [*(part.result() for part in self._typed), *settled]

    def _catch_up(self) -> None:
        if self._typed:
            self._typed[-1].result()


def _nothing_read(tallies: list[Tally]) -> InvalidInput:
    for tally in tallies:
        if tally.problems:
            line, why = tally.problems[0]
            return InvalidInput(f"{tally.name}: no submission could be read; line {line}: {why}")
    causes = (warning for tally in tallies for warning in tally.warnings()[-1:])
    return InvalidInput(next(causes, f"{tallies[0].name}: no line in the file is a submission"))
