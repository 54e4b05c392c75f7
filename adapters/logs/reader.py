"""Reading a set of log files into one frame of submissions, and one of messages."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from itertools import chain

import polars as pl

from retryledger.adapters.logs.files.blocks import (
    Block,
    Lines,
    document_blocks,
    holds_document,
    unrecognised,
)
from retryledger.adapters.logs.files.json_values import BROKEN
from retryledger.adapters.logs.files.source import Source
from retryledger.adapters.logs.formats.catalogue import built_in, chosen_formats, differences
from retryledger.adapters.logs.formats.schema import Format
from retryledger.adapters.logs.frames import stacked
from retryledger.adapters.logs.joining.identity import identify
from retryledger.adapters.logs.joining.submissions import LogFile, submissions_of
from retryledger.adapters.logs.matching.matcher import Found, Matcher
from retryledger.adapters.logs.options import ReadOptions
from retryledger.adapters.logs.tally import Tally, notes_of
from retryledger.adapters.logs.values.entries import EntryReader
from retryledger.adapters.logs.values.times import TimeReader
from retryledger.adapters.text import StrPath, name_of, open_bytes
from retryledger.domain.errors import InvalidInput
from retryledger.domain.text import printable
from retryledger.projections.loops.frames import SCHEMA
from retryledger.projections.loops.messages import LINES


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
        self, index: int, tally: Tally, formats: Sequence[Format], options: ReadOptions
    ) -> None:
        self.matcher = Matcher(formats, options, tally)
        self._entries = EntryReader(options, tally)
        self.file = LogFile(index, tally, self._entries.times, self._entries.zoneless)
        # Only requests are stored, and what is assumed of messages is said only if they are all.
        self.assumed = Tally(tally.name)
        self.message_times = TimeReader(replace(options, true_times=False), self.assumed)

    def add(self, found: Found) -> None:
        file = self.file
        for format, raw in found.entries:
            file.formats[format.name] = format
            file.entries.setdefault(format.name, []).append(self._entries.read(format, raw))
        for name, lines in found.unfit:
            file.unfit.setdefault(name, []).append(lines)
        file.tally.reject((line, BROKEN) for lines in found.broken for line in lines)
        if (rows := found.messages) is not None and rows.height:
            at = self.message_times.read(rows["time"], rows["line"])
            file.messages.append(rows.drop("time").with_columns(at=at))

    def messages(self) -> pl.DataFrame:
        """The file's messages, among them some with no text that only show how far it got."""
        if not self.file.messages:
            return pl.DataFrame(schema=LINES)
        # A message whose traceback went on in the next block was given again.
        latest = pl.struct("seq", pl.col("message").is_null()).is_last_distinct()
        rows = self.message_times.with_days(stacked(self.file.messages).filter(latest))
        source = pl.lit(self.file.tally.name, pl.Categorical)
        return rows.with_columns(pl.col("at").fill_null(0), source=source).select(LINES.names())


def read_logs(
    paths: Sequence[StrPath], options: ReadOptions, advance: Callable[[int], None] | None = None
) -> Log:
    """Read every file to its end, or raise `InvalidInput`. `advance` is told of bytes read."""
    if not paths:
        raise InvalidInput("name at least one log file")
    formats = checked_formats(options)
    readers: list[FileReader] = []
    seen: set[str] = set()
    for path in paths:
        reader = FileReader(len(readers), Tally(name_of(path)), formats, options)
        readers.append(reader)
        if (real := os.path.realpath(path)) in seen:
            reader.file.tally.warn("the file was named twice and read once")
            continue
        seen.add(real)
        with open_bytes(path, advance) as chunks:
            _read(chunks, reader, formats, options)
    return _finished(readers, options)


def checked_formats(options: ReadOptions) -> list[Format]:
    """A user's format is tried on its own samples before it is trusted with a log."""
    formats = chosen_formats(options)
    plain = ReadOptions(format=options.format, date_order=options.date_order)
    for number, sample in enumerate(() if formats[0] in built_in() else formats[0].sample, 1):
        tally = Tally(printable(f"--format {options.format}: sample {number}"))
        reader = FileReader(0, tally, formats, plain)
        _read(iter([sample.text.encode()]), reader, formats, plain)
        if difference := next(differences(sample, _finished([reader], plain).frame), None):
            raise InvalidInput(printable(f"{tally.name}: {difference}"))
    return formats


def _read(
    chunks: Iterator[bytes], reader: FileReader, formats: Sequence[Format], options: ReadOptions
) -> None:
    file, source = reader.file, Source(reader.file.tally, options.encoding)
    first, head = b"", ""
    while not head.strip() and (chunk := next(chunks, None)):
        first += source.feed(chunk)
        head = source.head(first)
    if not head.strip():
        # Rotation leaves empty files, which must not spoil `access.log*`.
        file.tally.warn("the file is empty")
        return
    if holds_document(head, options):
        text = (first + source.whole(chunks)).decode()
        blocks = document_blocks(text, formats, options, file.tally)
    else:
        lines = Lines(head, formats, options, file.tally)
        blocks = _blocks(lines, chain([first], source.blocks(chunks)))
    if not _match(blocks, reader):
        file.tally.warn("no line in the file is a submission")
    elif not (file.formats or file.messages or file.tally.unreadable):
        raise InvalidInput(f"{file.tally.name}: {unrecognised(head, options)}")


def _blocks(lines: Lines, texts: Iterable[bytes]) -> Iterator[Block]:
    for text in texts:
        yield from lines.blocks(text)
    yield from lines.blocks(b"", last=True)


def _match(blocks: Iterable[Block], reader: FileReader) -> int:
    """Type each block's entries while the next block is being matched. Returns how many."""
    count = 0
    with ThreadPoolExecutor(max_workers=1) as typist:
        typing: Future[None] = typist.submit(lambda: None)
        for batch, data in blocks:
            count += 1
            found = reader.matcher.read(batch, data)
            typing.result()  # or text would pile up in memory
            typing = typist.submit(reader.add, found)
        typing.result()
    reader.add(reader.matcher.finish())
    return count


def _finished(readers: Sequence[FileReader], options: ReadOptions) -> Log:
    files = [reader.file for reader in readers]
    tallies = [file.tally for file in files]
    rows = submissions_of(files)
    messages = pl.concat(reader.messages() for reader in readers)
    if rows is not None:
        frame, unmasked = identify(rows.with_columns(pl.col("at").fill_null(0)), options)
        clocks = [file.times for file in files]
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
