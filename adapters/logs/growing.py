"""Reading logs while they are written. Each submission is given out once, when it is complete.

The stages are those of `reader`. Since a request's lines may come in different reads, the latest
entries are kept and joined again with the new ones.
"""

import secrets
from collections import Counter, deque
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import count

import polars as pl

from retryledger.adapters.logs.files.blocks import Lines, holds_document
from retryledger.adapters.logs.files.source import Source
from retryledger.adapters.logs.files.tail import Stream, Tail
from retryledger.adapters.logs.formats.schema import Format
from retryledger.adapters.logs.frames import KNOWN, split, stacked
from retryledger.adapters.logs.joining.identity import identify
from retryledger.adapters.logs.joining.submissions import LogFile, dated_entries, submissions_of
from retryledger.adapters.logs.options import ReadOptions
from retryledger.adapters.logs.reader import FileReader, checked_formats
from retryledger.adapters.logs.tally import Tally
from retryledger.adapters.text import StrPath
from retryledger.domain.errors import InvalidInput
from retryledger.projections.loops.frames import SCHEMA
from retryledger.projections.loops.messages import LINES
from retryledger.projections.loops.window import plain_copy

# A line waits this many seconds, or lines, for others about the same request.
_SETTLE_SECONDS, _SETTLE_LINES = 2.0, 2000
_LONGEST_REQUEST = 660.0
_KEPT_ENTRIES = 5000
_LINE = pl.col("line")


@dataclass(frozen=True)
class Growth:
    """What has been added to the logs. The frames are as those of a `Log`."""

    frame: pl.DataFrame
    messages: pl.DataFrame
    """Those with no `message` only show how far their file has got."""
    unmasked: dict[str, str]
    dateless: bool


class GrowingLogs:
    def __init__(self, paths: Sequence[StrPath], options: ReadOptions) -> None:
        self._options, self._formats = options, checked_formats(options)
        self._tail = Tail(paths)
        self._files: list[_GrowingFile] = []
        self._indexes = count()
        self._key = secrets.token_bytes(16)
        self._said: set[str] = set()
        self.remarks: list[str] = []
        """Warnings and notes that are new, for the caller to take."""
        self.lines: Counter[str] = Counter()
        self.unreadable: Counter[str] = Counter()
        self.behind = False
        """Whether the last read left something unread."""
        self.finished = False
        """Whether nothing more can come, as when a pipe is closed."""

    def read(self, now: float, *, last: bool = False) -> Growth | None:
        """`now` is in seconds, on any steady clock. `last` gives out what is incomplete too."""
        self._files += [
            _GrowingFile(next(self._indexes), stream, self._formats, self._options)
            for stream in self._tail.new_streams()
        ]
        self.behind = False
        for file in self._files:
            self.behind |= file.read(now, last=last)
        growth = self._joined() if any(file.has_news for file in self._files) else None
        for file in self._files:
            self._account(file)
            if file.ended and not last:
                file.stream.close()
        self._files = [file for file in self._files if last or not file.ended]
        self.finished = not self._files and not self._tail.may_grow
        return growth

    def close(self) -> None:
        for stream in (*self._tail.new_streams(), *(file.stream for file in self._files)):
            stream.close()

    def _joined(self) -> Growth:
        views = [file.view() for file in self._files]
        rows = submissions_of(views)
        taken = [file.take(rows, view) for file, view in zip(self._files, views, strict=True)]
        frame, unmasked = pl.DataFrame(schema=SCHEMA), dict[str, str]()
        if requests := [part for part, _ in taken if part is not None and part.height]:
            new = stacked(requests).with_columns(pl.col("at").fill_null(0))
            frame, unmasked = identify(new, self._options, self._key)
        messages = pl.concat([pl.DataFrame(schema=LINES), *(part for _, part in taken)])
        return Growth(frame, messages, unmasked, any(view.times.dateless for view in views))

    def _account(self, file: "_GrowingFile") -> None:
        tally = file.tally
        self.lines[tally.name] += tally.lines
        self.unreadable[tally.name] += tally.unreadable
        remarks = [*tally.remarks, *file.reader.assumed.remarks]
        if tally.problems and tally.name not in self._said:
            line, why = tally.problems[0]
            self._said.add(tally.name)
            self.remarks.append(f"{tally.name}: line {line} was skipped, and others may be: {why}")
        for remark in (f"{tally.name}: {text}" for text in remarks):
            if remark not in self._said:
                self._said.add(remark)
                self.remarks.append(remark)
        tally.lines = tally.unreadable = 0


class _GrowingFile:
    def __init__(
        self, index: int, stream: Stream, formats: Sequence[Format], options: ReadOptions
    ) -> None:
        self.stream, self.tally = stream, Tally(stream.name)
        self.reader = FileReader(index, self.tally, formats, options)
        self.ended = False
        self._formats, self._options = formats, options
        self._source = Source(self.tally, options.encoding)
        self._lines: Lines | None = None
        self._entries: dict[str, pl.DataFrame] = {}
        self._categories: set[str] = set()
        self._read = self._settled = self._overdue = self._given = self._checked = 0
        self._arrivals: deque[tuple[float, int]] = deque()
        self._waiting: set[int] = set()
        """The lines up to `_given` that start a request whose end has not come."""
        self.has_news = False

    def read(self, now: float, *, last: bool) -> bool:
        """Returns whether there may be more to read at once."""
        chunk = self.stream.read()
        self.ended = last or chunk is None
        # A writer may be in the middle of a line when the watch stops.
        text = self._source.finish() if chunk is None else chunk and self._source.feed(chunk)
        if text or chunk is None:
            self._add(text, last=chunk is None)
            self._arrivals.append((now, self._read))
        old = (line for at, line in reversed(self._arrivals) if at <= now - _SETTLE_SECONDS)
        self._settled = max(self._settled, next(old, 0), self._read - _SETTLE_LINES)
        while self._arrivals and self._arrivals[0][0] <= now - _LONGEST_REQUEST:
            self._overdue = self._arrivals.popleft()[1]
        if self.ended:
            self._settled = self._overdue = self._read
        late = any(self._checked < line <= self._overdue for line in self._waiting)
        self.has_news = self._settled > self._given or late
        self._checked = self._overdue
        return len(chunk or b"") > 1 << 20

    def _add(self, text: bytes, *, last: bool) -> None:
        if self._lines is None:
            head = self._source.head(text)
            if holds_document(head, self._options) and not head.startswith('{"'):
                raise InvalidInput(
                    f"{self.tally.name} is a JSON document, which cannot be followed"
                )
            self._lines = Lines(head, self._formats, self._options, self.tally)
        self._read += text.count(b"\n") + (last and not text.endswith(b"\n"))
        for batch, data in self._lines.blocks(text, last=last):
            self.reader.add(self.reader.matcher.read(batch, data))
        if last:
            self.reader.add(self.reader.matcher.finish())
        for name, rows in dated_entries(self.reader.file).items():
            self._categories.update(rows.select(pl.col(pl.Categorical)).columns)
            rows = plain_copy(rows)
            # A line that Docker split in pieces has the number of the first.
            self._waiting.update(rows.filter(self._given >= _LINE)["line"])
            self._entries[name] = stacked([self._entries.get(name, rows.clear()), rows])

    def view(self) -> LogFile:
        """The file as if it held only the entries that are kept."""
        entries = {
            name: [rows.cast(dict.fromkeys(self._categories & {*rows.columns}, pl.Categorical))]
            for name, rows in self._entries.items()
        }
        return replace(self.reader.file, tally=Tally(self.tally.name), entries=entries)

    def take(
        self, joined: pl.DataFrame | None, view: LogFile
    ) -> tuple[pl.DataFrame | None, pl.DataFrame]:
        """This file's share of the `joined` rows that is now complete, and its messages."""
        given, self._given = self._given, self._settled
        fresh = _LINE.is_between(given, self._settled, closed="right")
        starts = self._starts().filter(fresh | _LINE.is_in(self._waiting))["line"]
        self._trim()
        kept = starts.filter(starts.is_in(self._starts()["line"].implode()))
        rows = None
        if joined is not None:
            rows = joined.filter(fresh | _LINE.is_in(self._waiting), file=view.index)
            rows = rows.filter(KNOWN | ~_LINE.is_in(kept.implode()) | (self._overdue >= _LINE))
            if rows["at"].has_nulls():
                self.tally.warn("some requests have no time, and so cannot be part of a loop")
        self._waiting = set(kept) - set(() if rows is None else rows["line"])
        self.tally.reject(it for it in view.tally.problems if given < it[0] <= self._settled)
        file = self.reader.file
        file.unfit = {
            name: [lines.filter(lines > self._settled)]
            for name, parts in file.unfit.items()
            for lines in [pl.concat(parts)]
        }
        if not view.messages:
            return rows, pl.DataFrame(schema=LINES)
        settled, later = split(stacked(view.messages), self._settled >= _LINE)
        file.messages = [settled.filter(fresh | pl.col("message").is_null())]
        messages = self.reader.messages()
        file.messages = [later] if later.height else []
        return rows, messages

    def _starts(self) -> pl.DataFrame:
        """The lines that a later one may give an outcome."""
        formats = self.reader.file.formats
        parts = (
            rows.filter((pl.col("role") == "start") | formats[name].unique_ids).select("line")
            for name, rows in self._entries.items()
        )
        return pl.concat([pl.DataFrame(schema={"line": pl.UInt32}), *parts])

    def _trim(self) -> None:
        for name, rows in self._entries.items():
            unsettled = (rows["line"] > self._settled).sum()
            self._entries[name] = plain_copy(rows.tail(_KEPT_ENTRIES + int(unsettled)))
