"""From the entries of every format in every file to one row for each request."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import polars as pl

from retryledger.adapters.logs.formats.schema import Format
from retryledger.adapters.logs.frames import (
    KNOWN,
    MARKS,
    among,
    column_or_null,
    in_order,
    split,
    stacked,
)
from retryledger.adapters.logs.joining.calls import with_calls
from retryledger.adapters.logs.joining.duplicates import (
    FORMAT_NAME,
    across_servers,
    on_one_clock,
    one_for_each_id,
    one_for_each_request,
    without_asides,
    without_runs_around,
)
from retryledger.adapters.logs.joining.pairs import paired
from retryledger.adapters.logs.tally import Tally
from retryledger.domain.text import plural
from retryledger.projections.loops.frames import FAILED
from retryledger.projections.loops.messages import LINES

ByFormat = dict[Format, pl.DataFrame]

_STRAYS = 1.02  # a few error messages quote a request in any log
_NO_LINES = pl.DataFrame(schema={"line": pl.UInt32, "format": pl.String})
_NO_MESSAGES = pl.DataFrame(schema={**LINES, "seq": pl.Int64}).drop("source")


@dataclass
class LogFile:
    """The typed entries and messages that have been read from one file."""

    index: int
    tally: Tally
    zoneless: set[Format]
    """The formats whose times are in no known zone."""
    entries: ByFormat
    unfit: pl.DataFrame = field(default_factory=_NO_LINES.clone)
    """Each `line` that resembles a `format`, but fits none of its rules."""
    messages: pl.DataFrame = field(default_factory=_NO_MESSAGES.clone)

    def message_lines(self) -> pl.DataFrame:
        """The messages, among them some with no text that only show how far the file got."""
        # A message whose traceback went on in the next block was given again.
        rows = self.messages.filter(
            pl.struct("seq", pl.col("message").is_null()).is_last_distinct()
        )
        source = pl.lit(self.tally.name, pl.Categorical)
        return rows.with_columns(pl.col("at").fill_null(0), source=source).select(LINES.names())


def submissions_of(files: Sequence[LogFile]) -> pl.DataFrame | None:
    """The rows in the order they were read, or None if there are none. No time is given as null.

    Each file gives up its `entries`, and those of its `messages` that belong to a format.
    """
    formats = {format for file in files for format in file.entries}
    requests = {file.index: _requests(file) for file in files}
    for format in (each for each in formats if each.unique_ids):
        # A claim and its result may be in the logs of two workers.
        parts = (rows.pop(format) for rows in requests.values() if format in rows)
        for part in one_for_each_id(stacked(parts)).partition_by("file"):
            requests[part["file"][0]][format] = part
    found = [rows for file in files for rows in _submissions(file, requests.pop(file.index))]
    if not found:
        return None
    rows = stacked(found)
    if len(files) > 1:
        rows = across_servers(rows, [each for each in formats if each.sort == "server"])
    return rows.with_columns(pl.when(FAILED).then("cause")) if "cause" in rows.columns else rows


def _requests(file: LogFile) -> ByFormat:
    entries, file.entries = on_one_clock(file.entries, file.zoneless), {}
    index = pl.lit(file.index, pl.UInt32)
    return {
        format: paired(format, entries.pop(format), file.tally).with_columns(file=index)
        for format in list(entries)
    }


def _submissions(file: LogFile, requests: ByFormat) -> list[pl.DataFrame]:
    """One frame of the file's submissions, if it has any."""
    seen = list(requests)
    by_trust = sorted(requests, key=lambda format: format.rank)
    usable = ((format, _usable(format, requests.pop(format), file.tally)) for format in by_trust)
    requests = _without_chance_matches({it: rows for it, rows in usable if rows.height}, file.tally)
    _report_unfit(file, requests, seen)
    for format, rows in requests.items():
        file.messages = _disowned(file.messages, format, rows)
        if format.caveat:
            file.tally.warn(format.caveat)
    if not (found := _by_sort(requests, file.tally)):
        return []
    if len(requests) > 1 and len(counts := _counts(found)) > 1:
        file.tally.note(f"the file mixes {', '.join(counts)}")
    rows = in_order(part.with_columns(pl.col("seq").abs()) for part in found)
    if untimed := rows["at"].null_count():
        file.tally.note(
            f"{plural(untimed, 'submission')} had no time and can only be counted; "
            "finding loops needs times, such as those of `docker logs --timestamps`"
        )
    rows = rows.drop("seq", "request_id", "end_line", "facet", "worker", *MARKS, strict=False)
    return [rows.with_columns(source=pl.lit(file.tally.name, pl.Categorical))]


def _usable(format: Format, rows: pl.DataFrame, tally: Tally) -> pl.DataFrame:
    named = pl.any_horizontal(column_or_null(rows, n).is_not_null() for n in ("url", "id", "retry"))
    rows, _ = split(rows, named)
    if "fallback" in rows.columns:
        usual = pl.col("fallback").is_null()
        rows = rows.filter(usual | ~usual.any().over("url", "status"))
    if not format.unique_ids:
        rows = without_asides(rows)
    if not format.text_rules and 0 < rows["at"].null_count() <= rows["at"].count():
        untimed, rows = split(rows, pl.col("at").is_null())
        tally.reject((line, "it has no time") for line in untimed["line"])
    if format.sort == "queue":
        rows = _with_kind(rows, pl.lit(format.name))
    return rows


def _without_chance_matches(requests: ByFormat, tally: Tally) -> ByFormat:
    """A loose format also fits error messages, so it counts only where it is the main one."""
    strict = {format: rows for format, rows in requests.items() if not format.loose}
    loose = {format: rows for format, rows in requests.items() if format.loose}
    sure = sum(map(len, strict.values()))
    if not loose or sum(map(len, loose.values())) > sure:
        return requests
    if one_for_each_request([*strict.values(), *loose.values()]).height > sure * _STRAYS:
        name = next(iter(loose)).name
        tally.note(f"some skipped lines quote other requests (see --format {name})")
    return strict


def _report_unfit(file: LogFile, requests: ByFormat, seen: Iterable[Format]) -> None:
    lines = file.unfit.filter(pl.col("format").is_in([each.name for each in requests or seen]))
    for rows in requests.values() if lines.height else ():
        lines = lines.filter(~among("line", rows["line"]))
    file.tally.reject(
        (line, f"it looks like a request, but does not fit the {name} format")
        for line, name in lines.iter_rows()
    )


def _disowned(messages: pl.DataFrame, format: Format, rows: pl.DataFrame) -> pl.DataFrame:
    """Without the messages that a loose format took, and the other lines of a format's program."""
    if format.loose:
        told = rows.filter(KNOWN).select("line", column_or_null(rows, "end_line", pl.UInt32))
        messages = messages.filter(~among("line", pl.concat(told.get_columns())))
    if format.owns:
        messages = messages.filter(~pl.col("message").str.contains(format.owns).fill_null(False))
    return messages


def _by_sort(requests: ByFormat, tally: Tally) -> list[pl.DataFrame]:
    """The rows of servers, of clients and of queues. Only formats of one sort repeat each other."""
    sorts: dict[str, list[Format]] = {}
    for format in requests:
        sorts.setdefault(format.sort, []).append(format)
    if "other" in sorts and (host := next((s for s in ("server", "client") if s in sorts), None)):
        sorts[host] += sorts.pop("other")
    found = {sort: one_for_each_request([requests[it] for it in sorts[sort]]) for sort in sorts}
    sent, served, runs = map(found.get, ("client", "server", "queue"))
    if sent is None:
        return list(found.values())
    if "retry" in sent.columns:
        sent = with_calls(sent, {each.name: each.first_wait for each in requests})
    if runs is not None and "worker" in runs.columns and "worker" in sent.columns:
        found["queue"] = without_runs_around(runs, sent)
        if around := runs.height - found["queue"].height:
            tally.note(
                f"the requests that tasks sent were counted in place of {plural(around, 'run')} "
                f"(--format {sorts['queue'][0].name} shows the runs)"
            )
    if served is not None and not served["at"].count() and served.height <= sent["at"].count():
        tally.note(
            f"{plural(served.height, 'request')} that the program served had no time, and only "
            f"those that it sent were counted (see --format {sorts['server'][0].name}, "
            "or --format app for both)"
        )
        del found["server"]
    found["client"] = _with_kind(sent, FORMAT_NAME) if "server" in found else sent
    return list(found.values())


def _with_kind(rows: pl.DataFrame, name: pl.Expr) -> pl.DataFrame:
    kind = column_or_null(rows, "kind", pl.Categorical)
    return rows.with_columns(kind.fill_null(name.cast(pl.Categorical)))


def _counts(parts: Iterable[pl.DataFrame]) -> list[str]:
    loggers = stacked(part.group_by("logger").len() for part in parts)
    counts = loggers.group_by(FORMAT_NAME).agg(pl.sum("len")).sort("len", "logger", descending=True)
    return [f"{name} ({count:,})" for name, count in counts.iter_rows()]
