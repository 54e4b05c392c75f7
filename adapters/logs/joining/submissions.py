"""From the entries of every format in every file to one row for each request."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import polars as pl

from retryledger.adapters.logs.formats.schema import Format
from retryledger.adapters.logs.frames import KNOWN, MARKS, column_or_null, in_order, split, stacked
from retryledger.adapters.logs.joining.calls import with_calls
from retryledger.adapters.logs.joining.duplicates import (
    on_one_clock,
    one_for_each_id,
    without_asides,
    without_echoes,
    without_runs_around,
)
from retryledger.adapters.logs.joining.pairs import paired
from retryledger.adapters.logs.tally import Tally
from retryledger.adapters.logs.values.times import TimeReader
from retryledger.domain.text import plural
from retryledger.projections.loops.frames import FAILED

_UNTIMED = " with no time"
_STRAYS = 1.02  # a few error messages quote a request in any log


@dataclass
class LogFile:
    """The typed entries and messages that have been read from one file."""

    index: int
    tally: Tally
    times: TimeReader
    zoneless: set[str]
    """The formats whose times are in no known zone."""
    formats: dict[str, Format] = field(default_factory=dict)
    entries: dict[str, list[pl.DataFrame]] = field(default_factory=dict)
    unfit: dict[str, list[pl.Series]] = field(default_factory=dict)
    messages: list[pl.DataFrame] = field(default_factory=list)


def submissions_of(files: Sequence[LogFile]) -> pl.DataFrame | None:
    """The rows in the order they were read, or None if there are none. No time is given as null.

    Each file gives up its `entries`, and those of its `messages` that belong to a format.
    """
    formats = {name: format for file in files for name, format in file.formats.items()}
    by_file = [_requests(file) for file in files]
    for name in (name for name, format in formats.items() if format.unique_ids):
        # A claim and its result may be in the logs of two workers.
        merged = one_for_each_id(stacked(rows.pop(name) for rows in by_file if name in rows))
        for (index,), part in merged.partition_by("file", as_dict=True).items():
            by_file[[file.index for file in files].index(index)][name] = part
    parts = [_submissions(file, rows) for file, rows in zip(files, by_file, strict=True)]
    found = [part for part in parts if part is not None and part.height]
    if not found:
        return None
    rows = _across_files(stacked(found), files)
    if "cause" in rows.columns:
        rows = rows.with_columns(pl.when(FAILED).then("cause"))
    return rows


def dated_entries(file: LogFile) -> dict[str, pl.DataFrame]:
    """Take a file's entries, by format and in order, and date the times that had only a clock."""
    entries = {name: in_order(file.entries.pop(name)) for name in list(file.entries)}
    if not (entries and file.times.has_clocks):
        return entries
    times = in_order(rows.select("seq", "at", name=pl.lit(n)) for n, rows in entries.items())
    times = file.times.with_days(times)
    return {n: rows.with_columns(times.filter(name=n)["at"]) for n, rows in entries.items()}


def _requests(file: LogFile) -> dict[str, pl.DataFrame]:
    entries = on_one_clock(dated_entries(file), file.zoneless)
    requests = {}
    for name, rows in entries.items():
        if _newest_first(rows):
            rows = rows.with_columns(-pl.col("seq")).reverse()
        rows = paired(file.formats[name], rows, file.tally)
        requests[name] = rows.with_columns(file=pl.lit(file.index, pl.UInt32))
    return requests


def _newest_first(rows: pl.DataFrame) -> bool:
    """CloudWatch and Grafana export so, and then a request's end comes before its start."""
    if "pair" not in rows.columns and (rows["role"] == "request").all():
        return False
    steps = rows["at"].drop_nulls().diff()
    return bool((steps < 0).sum() > 3 * (steps > 0).sum())


def _submissions(file: LogFile, requests: dict[str, pl.DataFrame]) -> pl.DataFrame | None:
    for name, rows in requests.items():
        requests[name] = _usable(file.formats[name], rows, file.tally)
    requests = {name: rows for name, rows in requests.items() if rows.height}
    requests = _without_chance_matches(file, requests)
    _report_unfit(file, requests)
    _disown_messages(file, requests)
    sorts: dict[str, list[str]] = {}
    for name in sorted(requests, key=lambda name: file.formats[name].rank):
        if caveat := file.formats[name].caveat:
            file.tally.warn(caveat)
        sorts.setdefault(file.formats[name].sort, []).append(name)
    if "other" in sorts and (host := next((s for s in ("server", "client") if s in sorts), None)):
        sorts[host] += sorts.pop("other")
    found = {sort: _merged([requests[name] for name in names]) for sort, names in sorts.items()}
    if "client" in found and "retry" in found["client"].columns:
        waits = {n: each.first_wait for n, each in file.formats.items() if each.first_wait}
        found["client"] = with_calls(found["client"], waits)
    if all(sort in found and "worker" in found[sort].columns for sort in ("client", "queue")):
        found["queue"], around = without_runs_around(found["queue"], found["client"])
        if around:
            file.tally.note(
                f"the requests that tasks sent were counted in place of {plural(around, 'run')} "
                f"(--format {sorts['queue'][0]} shows the runs)"
            )
    if "client" in found and "server" in found:
        _tell_sent_from_served(found, sorts["server"][0], file.tally)
    if not found:
        return None
    if len(requests) > 1 and len(counts := _counts(found.values())) > 1:
        file.tally.note(f"the file mixes {', '.join(counts)}")
    rows = in_order(part.with_columns(pl.col("seq").abs()) for part in found.values())
    if untimed := rows["at"].null_count():
        file.tally.note(
            f"{plural(untimed, 'submission')} had no time and can only be counted; "
            "finding loops needs times, such as those of `docker logs --timestamps`"
        )
    rows = rows.drop("seq", "request_id", "end_line", "facet", "worker", *MARKS, strict=False)
    return rows.with_columns(source=pl.lit(file.tally.name, pl.Categorical))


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
        kind = column_or_null(rows, "kind", pl.Categorical)
        rows = rows.with_columns(kind.fill_null(pl.lit(format.name, pl.Categorical)))
    return rows


def _without_chance_matches(
    file: LogFile, requests: dict[str, pl.DataFrame]
) -> dict[str, pl.DataFrame]:
    """A loose format also fits error messages, so it counts only where it is the main one."""
    strict = {name: rows for name, rows in requests.items() if not file.formats[name].loose}
    loose = [name for name in requests if name not in strict]
    sure = sum(rows.height for rows in strict.values())
    if not loose or sum(requests[name].height for name in loose) > sure:
        return requests
    if _merged([*strict.values(), *(requests[name] for name in loose)]).height > sure * _STRAYS:
        file.tally.note(f"some skipped lines quote other requests (see --format {loose[0]})")
    return strict


def _disown_messages(file: LogFile, requests: dict[str, pl.DataFrame]) -> None:
    """Drop the messages that a loose format took, and the other lines of a format's program."""
    for name, rows in requests.items() if file.messages else ():
        format, messages = file.formats[name], stacked(file.messages)
        if format.loose:
            told = rows.filter(KNOWN)
            lines = pl.concat(
                [told["line"], told.select(column_or_null(told, "end_line", pl.UInt32)).to_series()]
            )
            messages = messages.filter(~pl.col("line").is_in(lines.implode()))
        if format.owns:
            messages = messages.filter(
                ~pl.col("message").str.contains(format.owns).fill_null(False)
            )
        file.messages = [messages]


def _report_unfit(file: LogFile, requests: dict[str, pl.DataFrame]) -> None:
    for name, parts in file.unfit.items():
        lines = pl.concat(parts)
        if len(lines) and (name in requests or (not requests and name in file.formats)):
            for rows in requests.values():
                lines = lines.filter(~lines.is_in(rows["line"].implode()))
            why = f"it looks like a request, but does not fit the {name} format"
            file.tally.reject((line, why) for line in lines)


def _merged(parts: list[pl.DataFrame]) -> pl.DataFrame:
    """One sort's rows, from formats in the order of trust, without those that repeat another."""
    if any(0 < part["at"].null_count() < part.height for part in parts):
        logger = pl.col("logger").cast(pl.String)
        logger = pl.when(pl.col("at").is_null()).then(logger + _UNTIMED).otherwise(logger)
        parts = [part.with_columns(logger.cast(pl.Categorical)) for part in parts]
    rows = in_order(parts)
    retries, rows = split(rows, column_or_null(rows, "retry", pl.Boolean))
    merged = []
    for part in (rows, retries):
        present = set(part["logger"].unique())
        listed = (name for each in parts for name in sorted(each["logger"].unique()))
        loggers = [name for name in dict.fromkeys(listed) if name in present]
        if (
            part is retries
            and len({name.rstrip("0[").removesuffix(_UNTIMED) for name in loggers}) > 1
        ):
            loggers = []  # `calls` knows which retry line belongs to which
        same_work = ["work"] if len(parts) == 1 and "work" in part.columns else []
        merged.append(without_echoes(part, loggers, same_work) if len(loggers) > 1 else part)
    return in_order(merged) if retries.height else merged[0]


def _tell_sent_from_served(found: dict[str, pl.DataFrame], server: str, tally: Tally) -> None:
    sent, served = found["client"], found["server"]
    if not served["at"].count() and served.height <= sent["at"].count():
        tally.note(
            f"{plural(served.height, 'request')} that the program served had no time, and only "
            f"those that it sent were counted (see --format {server}, or --format app for both)"
        )
        del found["server"]
    else:
        kind = column_or_null(sent, "kind", pl.Categorical)
        found["client"] = sent.with_columns(kind.fill_null(_format_name().cast(pl.Categorical)))


def _format_name() -> pl.Expr:
    return pl.col("logger").cast(pl.String).str.extract(r"^(\S+)")


def _counts(parts: Iterable[pl.DataFrame]) -> list[str]:
    loggers = stacked(part.group_by("logger").len() for part in parts)
    counts = (
        loggers.group_by(_format_name()).agg(pl.sum("len")).sort("len", "logger", descending=True)
    )
    return [f"{name} ({count:,})" for name, count in counts.iter_rows()]


def _across_files(rows: pl.DataFrame, files: Sequence[LogFile]) -> pl.DataFrame:
    """A server's access log and its error log report the same requests of the same clients."""
    servers = {
        each.name: each.rank
        for file in files
        for each in file.formats.values()
        if each.sort == "server"
    }
    if len(files) < 2 or len(servers) < 2 or "client" not in rows.columns:
        return rows
    rows = rows.with_columns(logger=_format_name(), seq=pl.int_range(pl.len(), dtype=pl.Int64))
    comparable = pl.all_horizontal(pl.col("at", "client").is_not_null())
    served, others = split(rows, pl.col("logger").is_in(list(servers)) & comparable)
    loggers = sorted(served["logger"].unique(), key=lambda name: (servers[name], name))
    if len(loggers) < 2:
        return rows
    return in_order([without_echoes(served, loggers, ["client"]), others])
