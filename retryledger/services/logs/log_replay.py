"""Replay: read logs, find the loops, and run a policy against what happened."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import datetime

import polars as pl

from retryledger.adapters.config.settings import load_policy
from retryledger.adapters.logs.options import ReadOptions
from retryledger.adapters.logs.reader import Log, read_logs
from retryledger.adapters.text import StrPath
from retryledger.domain.errors import InvalidInput
from retryledger.domain.policy import Policy
from retryledger.domain.text import plural
from retryledger.domain.time import from_micros, to_micros, utc
from retryledger.projections.loops.analysis import Analysis, analyse
from retryledger.projections.loops.frames import TIMED
from retryledger.projections.loops.summary import period
from retryledger.projections.loops.thresholds import Thresholds
from retryledger.projections.loops.totals import CauseCount, Totals, UrlCount, totals_of
from retryledger.projections.loops.verdicts import Loop, SetAside, Storm, Unexplained, WhatIf
from retryledger.projections.recommendation.search import Advice, Candidate, recommend


@dataclass(frozen=True, kw_only=True)
class Replay:
    """What a set of logs shows. The fields are those of `retryledger replay --json`."""

    lines: int
    """`submissions` plus `skipped`."""
    submissions: int
    failures: int
    skipped: int
    unreadable: int
    """Skipped lines that look like submissions. `warnings` has their numbers."""
    urls: int
    """Distinct URLs, and names of jobs that have none."""
    jobs: int
    """As `urls`, but each piece of work that the log tells apart counts by itself."""
    repeat_share: float
    """The share of the submissions that are not the first of their job."""
    first: datetime | None
    """None if no submission has a time."""
    last: datetime | None
    top: tuple[UrlCount, ...]
    causes: tuple[CauseCount, ...]
    """The commonest reasons for failure."""
    loops: tuple[Loop, ...]
    storms: tuple[Storm, ...]
    set_aside: tuple[SetAside, ...]
    unexplained_lines: int
    """The lines that look like trouble, and that no verdict accounts for."""
    unexplained: tuple[Unexplained, ...]
    """The commonest of them."""
    what_if: WhatIf
    recommended: Candidate | None
    """The policy that `retryledger recommend` finds, if there is anything to run one against."""
    warnings: tuple[str, ...]
    notes: tuple[str, ...]
    """What was assumed in order to read the logs."""


@dataclass(frozen=True)
class Investigation:
    """A replay with the rows behind it, for reports, scenarios and imports. All of it is masked."""

    replay: Replay
    totals: Totals
    analysis: Analysis
    policy: Policy
    advice: Advice | None
    log: Log

    @property
    def frame(self) -> pl.DataFrame:
        return self.log.frame

    def with_secrets(self) -> "Investigation":
        """With full URLs in `replay`, for showing on request."""

        def full(url: str) -> str:
            return self.log.unmasked.get(url, url)

        found = self.replay
        shown = replace(
            found,
            top=tuple(replace(each, url=full(each.url)) for each in found.top),
            loops=tuple(replace(e, url=full(e.url), job=full(e.job)) for e in found.loops),
            storms=tuple(replace(each, url=full(each.url)) for each in found.storms),
            set_aside=tuple(replace(e, url=full(e.url), job=full(e.job)) for e in found.set_aside),
        )
        return replace(self, replay=shown)


def replay(
    paths: StrPath | Iterable[StrPath],
    *,
    format: str | None = None,
    policy: Policy | StrPath = "default",
    top: int = 10,
    thresholds: Thresholds | None = None,
    every_job: bool = False,
    pattern: str | None = None,
    columns: Mapping[str, str] | None = None,
    method: str | None = None,
    timezone: str | None = None,
    date_order: str | None = None,
    year: int | None = None,
    key: Sequence[str] = (),
    url_in: str | None = None,
    ignore_params: Sequence[str] = (),
    ignore_query: bool = False,
    fold_slash: bool = False,
    since: datetime | None = None,
    until: datetime | None = None,
    date: str | None = None,
    encoding: str | None = None,
) -> Replay:
    """Find the loops and storms in one or more logs. Nothing is stored and no connection is opened.

    Args:
        paths: Log files, compressed or not; `-` is standard input.
        format: A format's name, or a format file. By default each file's is detected.
        policy: The policy to simulate: a preset's name, a TOML file or a `Policy`.
        top: How many of the busiest URLs to list.
        thresholds: What counts as a loop.
        every_job: Sum `what_if` over every job, not only the loops.
        pattern: A regular expression with named groups, for lines in no known format.
        columns: The column that holds each field, such as `{"url": "endpoint"}`.
        method: The method of requests whose method is not logged.
        timezone: The zone of times that have none. By default UTC, with a note.
        date_order: `dmy`, `mdy` or `ymd`, for dates that could be read either way.
        year: The year of the first line, for times that have none.
        key: The fields that tell jobs apart. By default the URL.
        url_in: The payload field or query parameter that holds the job's URL.
        ignore_params: Query parameters that make no difference to the job.
        ignore_query: Ignore the whole query.
        fold_slash: Take `/a/` and `/a` as one URL.
        since: Leave out what came before this time.
        until: Leave out what came at this time or after.
        date: The date of the first line, such as "2025-03-14", for times that have none.
        encoding: The text's encoding. By default it is detected.

    Raises:
        InvalidInput: A file is missing, empty or unrecognised, or an option is invalid.
    """
    options = ReadOptions(
        format=format,
        pattern=pattern,
        columns=columns or {},
        method=method,
        timezone=timezone,
        date_order=date_order,
        year=year,
        key=[key] if isinstance(key, str) else key,
        url_in=url_in,
        ignore_params=[ignore_params] if isinstance(ignore_params, str) else ignore_params,
        ignore_query=ignore_query,
        fold_slash=fold_slash,
        date=date,
        encoding=encoding,
        true_times=bool(since or until),
    )
    return investigate(
        [paths] if isinstance(paths, str | os.PathLike) else list(paths),
        options,
        policy if isinstance(policy, Policy) else load_policy(os.fspath(policy)),
        thresholds,
        top=top,
        every_job=every_job,
        since=since,
        until=until,
    ).replay


def investigate(
    paths: Sequence[StrPath],
    options: ReadOptions,
    policy: Policy,
    thresholds: Thresholds | None = None,
    *,
    top: int = 10,
    every_job: bool = False,
    since: datetime | None = None,
    until: datetime | None = None,
    advance: Callable[[int], None] | None = None,
) -> Investigation:
    if top < 0:
        raise InvalidInput("top must be 0 or more")
    if since and until and utc(until) < utc(since):
        raise InvalidInput("`until` is earlier than `since`")
    log = read_logs(paths, options, advance)
    if since or until:
        log = _narrowed(log, since, until)
    frame = log.frame
    analysis = analyse(
        frame, policy, thresholds, every_job=every_job, messages=log.messages, end=log.end
    )
    totals, advice = totals_of(frame, top), recommend(analysis.of_retries())
    found = Replay(
        lines=log.lines,
        submissions=frame.height,
        failures=totals.failures,
        skipped=max(0, log.lines - frame.height),
        unreadable=log.unreadable,
        urls=totals.urls,
        jobs=totals.jobs,
        repeat_share=totals.repeat_share,
        first=totals.first,
        last=totals.last,
        top=totals.top,
        causes=totals.causes,
        loops=analysis.loops,
        storms=analysis.storms,
        set_aside=analysis.set_aside,
        unexplained_lines=analysis.unexplained_lines + log.unreadable,
        unexplained=analysis.unexplained,
        what_if=analysis.what_if,
        recommended=advice.recommended if advice else None,
        warnings=(*log.warnings, *analysis.warnings),
        notes=tuple(log.notes),
    )
    return Investigation(found, totals, analysis, policy, advice, log)


def _narrowed(log: Log, since: datetime | None, until: datetime | None) -> Log:
    times = pl.concat(
        rows.select("at", "source").filter(TIMED) for rows in (log.frame, log.messages)
    )
    if times.is_empty() and not log.end:
        raise InvalidInput("--since and --until need times, and the log has none")
    if log.dateless:
        raise InvalidInput(
            "--since and --until need dates, and the log's times have none; "
            "pass --date with the first line's"
        )
    inside, end = TIMED, log.end
    if since:
        inside &= pl.col("at") >= to_micros(utc(since))
    if until:
        inside &= pl.col("at") < to_micros(utc(until))
        end = min(end, to_micros(utc(until)))
    frame, messages = log.frame.filter(inside), log.messages.filter(inside)
    notes, warnings = list(log.notes), list(log.warnings)
    if frame.is_empty() and messages.is_empty() and times.height:
        first, last = times.select(pl.min("at"), last=pl.max("at")).row(0)
        covered = period(from_micros(first), from_micros(last))
        warnings.append(f"no submission is in that period; the log covers {covered}")
    elif outside := log.frame.height - frame.height:
        notes.append(f"--since and --until left out {plural(outside, 'submission')}")
    return replace(
        log, frame=frame, messages=messages, end=end, notes=notes, warnings=warnings, timeless=0
    )
