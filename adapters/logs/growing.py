"""Reading logs while they are written. Each submission is given out once, when it is complete.

The stages are those of `reader`. Since a request's lines may come in different reads, the latest
entries are kept and joined again with the new ones.
"""

import secrets
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, count

import polars as pl

from retryledger.adapters.logs.files.tail import Chunks, Tail
from retryledger.adapters.logs.frames import KNOWN, stacked
from retryledger.adapters.logs.joining.identity import identify
from retryledger.adapters.logs.joining.submissions import LogFile, submissions_of
from retryledger.adapters.logs.options import ReadOptions
from retryledger.adapters.logs.reader import FileReader, checked_formats
from retryledger.adapters.logs.tally import Tally
from retryledger.adapters.text import CHUNK_BYTES, StrPath
from retryledger.projections.loops.frames import SCHEMA
from retryledger.projections.loops.window import plain_copy

SETTLE_SECONDS, _SETTLE_LINES = 2.0, 2000
"""A line waits this long, or for this many more, for others about the same request."""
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
    """`say` is given each warning and note once."""

    def __init__(
        self, paths: Sequence[StrPath], options: ReadOptions, say: Callable[[str], None]
    ) -> None:
        self._options, self._formats, self._say = options, checked_formats(options), say
        self._tail = Tail(paths)
        self._files: list[_GrowingFile] = []
        self._indexes = count()
        self._key = secrets.token_bytes(16)
        self._said: set[tuple[str, str]] = set()
        self.has_pipe = self._tail.has_pipe
        self.lines: Counter[str] = Counter()
        self.unreadable: Counter[str] = Counter()
        self.finished = False
        """Whether nothing more can come, as when a pipe is closed."""

    @property
    def behind(self) -> bool:
        """Whether the last read may have left something unread."""
        return any(file.behind for file in self._files)

    def read(self, now: float, *, last: bool = False) -> Growth | None:
        """`now` is in seconds, on any steady clock. `last` gives out what is incomplete too."""
        for name, chunks in self._tail.new_files():
            reader = FileReader(next(self._indexes), name, self._formats, self._options)
            self._files.append(_GrowingFile(reader, chunks))
        news = [file.read(now, last=last) for file in self._files]
        growth = self._joined() if any(news) else None
        for file in self._files:
            self._account(file.reader)
        self._files = [file for file in self._files if not file.ended]
        self.finished = not self._files and not self._tail.may_grow
        return growth

    def close(self) -> None:
        self._tail.close()

    def _joined(self) -> Growth:
        views = [file.view() for file in self._files]
        rows = submissions_of(views)
        taken = [file.take(rows, view) for file, view in zip(self._files, views, strict=True)]
        frame, unmasked = pl.DataFrame(schema=SCHEMA), dict[str, str]()
        if requests := [part for part, _ in taken if part is not None and part.height]:
            frame, unmasked = identify(stacked(requests), self._options, self._key)
        dateless = any(file.reader.times.dateless for file in self._files)
        return Growth(frame, pl.concat(part for _, part in taken), unmasked, dateless)

    def _account(self, reader: FileReader) -> None:
        tally = reader.tally
        self.lines[tally.name] += tally.lines
        self.unreadable[tally.name] += tally.unreadable
        tally.lines = tally.unreadable = 0
        remarks = {text: text for text in (*tally.remarks, *reader.assumed.remarks)}
        for line, why in tally.problems[:1]:
            remarks["skipped"] = f"line {line} was skipped, and others may be: {why}"
        for topic, text in remarks.items():
            if (tally.name, topic) not in self._said:
                self._said.add((tally.name, topic))
                self._say(f"{tally.name}: {text}")


class _GrowingFile:
    def __init__(self, reader: FileReader, chunks: Chunks) -> None:
        self.reader = reader
        self.ended = self.behind = False
        self._blocks = reader.splitter.blocks(self._watched(chunks), growing=True)
        self._kept = reader.take()
        self._arrivals: deque[tuple[float, int]] = deque()
        # The last line that has been read, that has waited for its neighbours, that has waited as
        # long as a request can take, and that has been given out.
        self._read = self._settled = self._overdue = self._given = 0
        self._open: set[int] = set()
        """The lines up to `_given` that start a request whose end has not come."""

    def _watched(self, chunks: Chunks) -> Iterator[bytes]:
        for chunk in chunks:
            self.behind = len(chunk) >= CHUNK_BYTES
            yield chunk
        self.ended = True

    def read(self, now: float, *, last: bool) -> bool:
        """Returns whether there is anything new to give out."""
        blocks = next(self._blocks, [])
        if self.ended:
            blocks = [*blocks, *chain.from_iterable(self._blocks)]
        for block in blocks:
            self.reader.add(self.reader.matcher.read(block))
            self._read = max([self._read, *block.rows["line"].tail(1)])
        if self.ended:
            self.reader.add(self.reader.matcher.read(None))
        if blocks or self.ended:
            self._arrivals.append((now, self._read))
            self._keep(self.reader.take())
        old = (line for at, line in reversed(self._arrivals) if at <= now - SETTLE_SECONDS)
        self._settled = max(self._settled, next(old, 0), self._read - _SETTLE_LINES)
        overdue = self._overdue
        while self._arrivals and self._arrivals[0][0] <= now - _LONGEST_REQUEST:
            self._overdue = self._arrivals.popleft()[1]
        if last or self.ended:
            self._settled = self._overdue = self._read
        return self._settled > self._given or any(
            overdue < it <= self._overdue for it in self._open
        )

    def _keep(self, new: LogFile) -> None:
        kept = self._kept
        for format, rows in new.entries.items():
            # A line that Docker split in pieces has the number of the first.
            self._open.update(rows.filter(self._given >= _LINE)["line"])
            rows = plain_copy(rows)
            kept.entries[format] = stacked([kept.entries.get(format, rows.clear()), rows])
        kept.unfit = stacked([kept.unfit, new.unfit])
        kept.messages = stacked([kept.messages, new.messages])

    def view(self) -> LogFile:
        """The file as if it held only what is kept. What joining says of it would be said again."""
        entries = {
            it: rows.cast({pl.String: pl.Categorical}) for it, rows in self._kept.entries.items()
        }
        return replace(self._kept, tally=Tally(self.reader.tally.name), entries=entries)

    def take(
        self, joined: pl.DataFrame | None, view: LogFile
    ) -> tuple[pl.DataFrame | None, pl.DataFrame]:
        """This file's share of the `joined` rows that is now complete, and its messages."""
        given, self._given, tally = self._given, self._settled, self.reader.tally
        fresh = _LINE.is_between(given, self._settled, closed="right")
        due = fresh | _LINE.is_in(self._open)
        self._trim()
        self._open = {
            line
            for format, entries in self._kept.entries.items()
            for line in entries.filter(due, (pl.col("role") == "start") | format.unique_ids)["line"]
        }
        if joined is not None:
            complete = KNOWN | ~_LINE.is_in(self._open) | (self._overdue >= _LINE)
            joined = joined.filter(due, complete, file=view.index)
            self._open -= set(joined["line"])
            if joined["at"].has_nulls():
                tally.warn("some requests have no time, and so cannot be part of a loop")
        tally.reject(it for it in view.tally.problems if given < it[0] <= self._settled)
        marks = pl.col("message").is_null() & (self._settled >= _LINE)
        return joined, view.message_lines().filter(fresh | marks)

    def _trim(self) -> None:
        kept, unsettled = self._kept, self._settled < _LINE
        kept.unfit, kept.messages = kept.unfit.filter(unsettled), kept.messages.filter(unsettled)
        for format, rows in kept.entries.items():
            most = _KEPT_ENTRIES + rows.select(unsettled.sum()).item()
            kept.entries[format] = plain_copy(rows.tail(most))
