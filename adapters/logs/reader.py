"""Reading a set of log files into one frame of submissions."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

import polars as pl

from retryledger.adapters.logs.files.blocks import blocks_of, unrecognised
from retryledger.adapters.logs.files.json_records import BROKEN
from retryledger.adapters.logs.files.source import Source, open_source
from retryledger.adapters.logs.formats.catalogue import built_in, chosen_formats
from retryledger.adapters.logs.formats.samples import differences
from retryledger.adapters.logs.formats.schema import Format
from retryledger.adapters.logs.joining.identity import identify
from retryledger.adapters.logs.joining.submissions import LogFile, submissions_of
from retryledger.adapters.logs.matching.matcher import Found, Matcher
from retryledger.adapters.logs.options import ReadOptions
from retryledger.adapters.logs.tally import Tally, notes_of
from retryledger.adapters.logs.values.entries import EntryReader
from retryledger.adapters.text import StrPath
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
    formats = chosen_formats(options)
    if formats[0] not in built_in():
        _check_samples(formats, options)
    files: list[LogFile] = []
    seen: set[str] = set()
    for path in paths:
        tally = Tally(printable(os.fspath(path)))
        files.append(LogFile(len(files), tally, EntryReader(options, tally)))
        if (real := os.path.realpath(path)) in seen:
            tally.warn("the file was named twice and read once")
            continue
        seen.add(real)
        with open_source(path, advance, options.encoding) as source:
            tally.name = source.name
            if source.empty:
                # Rotation leaves empty files, which must not spoil `access.log*`.
                tally.warn("the file is empty")
            else:
                _read(source, formats, options, files[-1])
    return _finished(files, options)


def _finished(files: Sequence[LogFile], options: ReadOptions) -> Log:
    tallies = [file.tally for file in files]
    rows = submissions_of(files)
    if rows is None:
        raise _nothing_read(tallies)
    frame, unmasked = identify(rows.with_columns(pl.col("at").fill_null(0)), options)
    return Log(
        frame=frame,
        lines=sum(tally.lines for tally in tallies),
        unreadable=sum(tally.unreadable for tally in tallies),
        warnings=[warning for tally in tallies for warning in tally.warnings()],
        notes=notes_of(tallies),
        unmasked=unmasked,
        dateless=any(file.reader.times.dateless for file in files),
        timeless=rows["at"].null_count(),
    )


def _check_samples(formats: Sequence[Format], options: ReadOptions) -> None:
    """A user's format is tried on its own samples before it is trusted with a log."""
    plain = ReadOptions(format=options.format, date_order=options.date_order)
    for number, sample in enumerate(formats[0].sample, 1):
        tally = Tally(printable(f"--format {options.format}: sample {number}"))
        file = LogFile(0, tally, EntryReader(plain, tally))
        _read(Source(tally.name, iter([sample.text.encode()])), formats, plain, file)
        if difference := next(differences(sample, _finished([file], plain).frame), None):
            raise InvalidInput(printable(f"{tally.name}: {difference}"))


def _read(source: Source, formats: Sequence[Format], options: ReadOptions, file: LogFile) -> None:
    """Type each block's entries while the next block is being matched."""
    matcher = Matcher(formats, options, file.tally)

    def add(found: list[Found]) -> None:
        for format, entries in found:
            file.add(format, entries)

    blocks = 0
    with ThreadPoolExecutor(max_workers=1) as typist:
        typing: Future[None] = typist.submit(add, [])
        for batch, data in blocks_of(source, formats, options, file.tally):
            blocks += 1
            found = matcher.read(batch, data)
            typing.result()  # or text would pile up in memory
            typing = typist.submit(add, found)
        typing.result()
    add(matcher.finish())
    file.unfit = matcher.unfit
    if matcher.holds_json or (not file.formats and source.head.startswith('{"')):
        file.tally.reject((line, BROKEN) for lines in matcher.broken for line in lines)
    if source.doubt:
        file.tally.note(source.doubt)
    if not blocks:
        file.tally.warn("no line in the file is a submission")
    elif not file.formats and not file.tally.unreadable:
        raise InvalidInput(f"{source.name}: {unrecognised(source, options)}")


def _nothing_read(tallies: list[Tally]) -> InvalidInput:
    for tally in tallies:
        if tally.problems:
            line, why = tally.problems[0]
            return InvalidInput(f"{tally.name}: no submission could be read; line {line}: {why}")
    causes = (warning for tally in tallies for warning in tally.warnings()[-1:])
    return InvalidInput(next(causes, f"{tallies[0].name}: no line in the file is a submission"))
