"""Replay: read logs, find the loops, and run a policy against what happened."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import datetime

import polars as pl

from retryledger.adapters.config.settings import load_policy
from retryledger.adapters.logs.options import ReadOptions
from retryledger.adapters.logs.reader import read_logs
from retryledger.adapters.logs.source import StrPath
from retryledger.domain.errors import InvalidInput
from retryledger.domain.policy import Policy
from retryledger.domain.time import from_micros
from retryledger.projections.loops.analysis import Case, analyse
from retryledger.projections.loops.frames import UrlCount, busiest
from retryledger.projections.loops.thresholds import Thresholds
from retryledger.projections.loops.verdicts import Loop, WhatIf
from retryledger.projections.submission import repeat_share


@dataclass(frozen=True, kw_only=True)
class Replay:
    """What a set of logs shows. The fields are those of `retryledger replay --json`."""

    lines: int
    """`submissions` plus `skipped`."""
    submissions: int
    skipped: int
    unreadable: int
    """Skipped lines that look like submissions. `warnings` has their numbers."""
    urls: int
    repeat_share: float
    first: datetime
    last: datetime
    top: tuple[UrlCount, ...]
    loops: tuple[Loop, ...]
    what_if: WhatIf
    warnings: tuple[str, ...]
    notes: tuple[str, ...]
    """What was assumed in order to read the logs."""


@dataclass(frozen=True)
class Investigation:
    """A replay with the rows behind it, for reports, scenarios and imports. All of it is masked."""

    replay: Replay
    frame: pl.DataFrame
    cases: tuple[Case, ...]
    """In the order of `replay.loops`."""
    _unmasked: Mapping[str, str]

    def with_secrets(self) -> Replay:
        def full(url: str) -> str:
            return self._unmasked.get(url, url)

        return replace(
            self.replay,
            top=tuple(replace(each, url=full(each.url)) for each in self.replay.top),
            loops=tuple(
                replace(each, url=full(each.url), job=full(each.job)) for each in self.replay.loops
            ),
        )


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
) -> Replay:
    """Find the loops in one or more logs. Nothing is stored and no connection is opened.

    Args:
        paths: Log files, compressed or not; `-` is standard input.
        format: A format's name. By default each file's is detected.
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
    )
    return investigate(
        [paths] if isinstance(paths, str | os.PathLike) else list(paths),
        options,
        policy if isinstance(policy, Policy) else load_policy(os.fspath(policy)),
        thresholds,
        top=top,
        every_job=every_job,
    ).replay


def investigate(
    paths: Sequence[StrPath],
    options: ReadOptions,
    policy: Policy,
    thresholds: Thresholds | None = None,
    *,
    top: int = 10,
    every_job: bool = False,
    advance: Callable[[int], None] | None = None,
) -> Investigation:
    if top < 0:
        raise InvalidInput("top must be 0 or more")
    log = read_logs(paths, options, advance)
    frame = log.frame
    analysis = analyse(frame, policy, thresholds, every_job=every_job)
    urls, ranked = busiest(frame, top)
    first, last = frame.select(first=pl.min("at"), last=pl.max("at")).row(0)
    found = Replay(
        lines=log.lines,
        submissions=frame.height,
        skipped=log.lines - frame.height,
        unreadable=log.unreadable,
        urls=urls,
        repeat_share=repeat_share(frame.height, urls),
        first=from_micros(first),
        last=from_micros(last),
        top=ranked,
        loops=analysis.loops,
        what_if=analysis.what_if,
        warnings=(*log.warnings, *analysis.warnings),
        notes=tuple(log.notes),
    )
    return Investigation(found, frame, analysis.cases, log.unmasked)
