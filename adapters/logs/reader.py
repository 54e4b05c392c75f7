"""Reading a set of log files into one frame of submissions, and one of messages."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import chain
from typing import TypeVar

import polars as pl

from retryledger.adapters.logs.files.blocks import Splitter
from retryledger.adapters.logs.formats.catalogue import built_in, chosen_formats, differences
from retryledger.adapters.logs.formats.schema import Format
from retryledger.adapters.logs.frames import in_order, stacked
from retryledger.adapters.logs.joining.identity import identify
from retryledger.adapters.logs.joining.submissions import LogFile, submissions_of
from retryledger.adapters.logs.matching.matcher import Found, Matcher
from retryledger.adapters.logs.options import ReadOptions
from retryledger.adapters.logs.tally import Tally, notes_of
from retryledger.adapters.logs.values.entries import EntryReader
from retryledger.adapters.logs.values.times import TimeReader
from retryledger.adapters.text import StrPath, chunks_of, name_of
from retryledger.domain.errors import InvalidInput
from retryledger.domain.text import printable
from retryledger.projections.loops.frames import SCHEMA

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")


@dataclass(frozen=True)
class Log:
    frame: pl.DataFrame
    """The submissions, masked, in the order they were read."""
    messages: pl.DataFrame
    """The lines that no format took and that may tell of trouble. They are not masked."""
    end: int
    """The latest time that any file got to, or 0."""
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


class FileReader:
    """Takes the blocks of one file through the stages that need no later block."""

    def __init__(
        self, index: int, name: str, formats: Sequence[Format], options: ReadOptions
    ) -> None:
        self.index, self.tally = index, Tally(name)
        self.splitter = Splitter(formats, options, self.tally)
        self.matcher = Matcher(formats, options, self.tally)
        self.times = TimeReader(options, self.tally)
        # Only requests are stored, and what is assumed of messages is said only if they are all.
        self.assumed = Tally(name)
        self.message_times = TimeReader(replace(options, true_times=False), self.assumed)
        self._typist = EntryReader(options, self.times, self.tally)
        self._entries: dict[Format, list[pl.DataFrame]] = {}
        self._unfit: list[pl.DataFrame] = []
        self._messages: list[pl.DataFrame] = []

    def read_all(self, chunks: Iterable[bytes]) -> None:
        """Each block is matched while the one before is typed, and the one after is split."""
        blocks = chain.from_iterable(self.splitter.blocks(chunks))
        count = sum(1 for _ in map(self.add, _overlapped(self.matcher.read, blocks)))
        self.add(self.matcher.read(None))
        if not self.splitter.head.strip() and not count:
            # Rotation leaves empty files, which must not spoil `access.log*`.
            self.tally.warn("the file is empty")
        elif not count:
            self.tally.warn("no line in the file is a submission")
        elif not (self._entries or self._messages or self.tally.unreadable):
            raise InvalidInput(f"{self.tally.name}: {self.splitter.unrecognised()}")

    def add(self, found: Found) -> None:
        for format, parts in found.entries.items():
            self._entries.setdefault(format, []).append(self._typist.read(format, in_order(parts)))
        self._unfit += found.unfit
        if (rows := found.messages) is not None and rows.height:
            at = self.message_times.read(rows["time"], rows["line"])
            self._messages.append(rows.drop("time").with_columns(at=at))

    def take(self) -> LogFile:
        """What has been added since the last call. Times that had only a clock are dated."""
        entries = {format: in_order(parts) for format, parts in self._entries.items()}
        if entries and self.times.has_clocks:
            times = (rows.select("seq", "at", name=pl.lit(it.name)) for it, rows in entries.items())
            dated = self.times.with_days(in_order(times))
            for format, rows in entries.items():
                entries[format] = rows.with_columns(dated.filter(name=format.name)["at"])
        file = LogFile(self.index, self.tally, self._typist.zoneless, entries)
        file.unfit = stacked([file.unfit, *self._unfit])
        file.messages = self.message_times.with_days(stacked([file.messages, *self._messages]))
        self._entries, self._unfit, self._messages = {}, [], []
        return file


def read_logs(
    paths: Sequence[StrPath], options: ReadOptions, advance: Callable[[int], None] | None = None
) -> Log:
    """Read every file to its end, or raise `InvalidInput`. `advance` is told of bytes read."""
    if not paths:
        raise InvalidInput("name at least one log file")
    formats = checked_formats(options)
    readers = [FileReader(n, name_of(path), formats, options) for n, path in enumerate(paths)]
    seen: set[str] = set()
    for path, reader in zip(paths, readers, strict=True):
        if (real := os.path.realpath(path)) in seen:
            reader.tally.warn("the file was named twice and read once")
            continue
        seen.add(real)
        with closing(chunks_of(path, advance)) as chunks:
            reader.read_all(chunks)
    return _log_of(readers, options)


def checked_formats(options: ReadOptions) -> list[Format]:
    """A user's format is tried on its own samples before it is trusted with a log."""
    formats = chosen_formats(options)
    plain = ReadOptions(format=options.format, date_order=options.date_order)
    for number, sample in enumerate(() if formats[0] in built_in() else formats[0].sample, 1):
        name = printable(f"--format {options.format}: sample {number}")
        reader = FileReader(0, name, formats, plain)
        reader.read_all([sample.text.encode()])
        if difference := next(differences(sample, _log_of([reader], plain).frame), None):
            raise InvalidInput(printable(f"{name}: {difference}"))
    return formats


def _overlapped(step: Callable[[_Item], _Result], items: Iterable[_Item]) -> Iterator[_Result]:
    """Like `map`, but `step` runs on another thread while the next item is being made."""
    with ThreadPoolExecutor(max_workers=1) as thread:
        running: list[Future[_Result]] = []
        for item in items:
            running.append(thread.submit(step, item))
            if len(running) > 1:  # or text would pile up in memory
                yield running.pop(0).result()
        yield from (each.result() for each in running)


def _log_of(readers: Sequence[FileReader], options: ReadOptions) -> Log:
    files = [reader.take() for reader in readers]
    rows = submissions_of(files)
    messages = pl.concat(file.message_lines() for file in files)
    tallies = [reader.tally for reader in readers]
    if rows is not None:
        frame, unmasked = identify(rows, options)
        clocks = [reader.times for reader in readers]
    elif messages.height:
        frame, unmasked = pl.DataFrame(schema=SCHEMA), {}
        clocks = [reader.message_times for reader in readers]
        tallies += [reader.assumed for reader in readers]
    else:
        raise _nothing_read(tallies)
    return Log(
        frame=frame,
        messages=messages.drop_nulls("message"),
        end=max(part.select(pl.max("at")).item() or 0 for part in (frame, messages)),
        lines=sum(tally.lines for tally in tallies),
        unreadable=sum(tally.unreadable for tally in tallies),
        warnings=[warning for tally in tallies for warning in tally.warnings()],
        notes=notes_of(tallies),
        unmasked=unmasked,
        dateless=any(clock.dateless for clock in clocks),
        timeless=0 if rows is None else rows["at"].null_count(),
    )


def _nothing_read(tallies: list[Tally]) -> InvalidInput:
    for tally in tallies:
        if tally.problems:
            line, why = tally.problems[0]
            return InvalidInput(f"{tally.name}: no submission could be read; line {line}: {why}")
    causes = (warning for tally in tallies for warning in tally.warnings()[-1:])
    return InvalidInput(next(causes, f"{tallies[0].name}: no line in the file is a submission"))
