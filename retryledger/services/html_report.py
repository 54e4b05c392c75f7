"""The incident report: one HTML file that needs nothing else."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import polars as pl
from markupsafe import Markup

from retryledger.adapters.files.disk import replacing
from retryledger.adapters.html.environment import render
from retryledger.adapters.html.timeline import SECOND, Bins, Timeline
from retryledger.domain.errors import InvalidInput
from retryledger.domain.text import plural
from retryledger.domain.time import from_micros
from retryledger.projections.loops.analysis import Analysis, Case
from retryledger.projections.loops.frames import busiest
from retryledger.projections.submission import repeat_share

if TYPE_CHECKING:
    from retryledger.services.log_replay import Investigation

__all__: list[str] = []  # reached through `--html`; nothing here is public

# With every other part clipped, these keep the whole under 2 MB whatever the log holds.
_BYTES_OF_TIMELINES = 1_100_000
_BYTES_OF_ROWS = 400_000
_MOST_URLS = 100


def check_destination(path: Path, inputs: Iterable[str | Path | None]) -> None:
    """Called before the work, so that a slip costs neither an input nor a long wait."""
    if path.is_dir():
        raise InvalidInput(f"--html {path} is a folder; name a file")
    if not path.parent.is_dir():
        raise InvalidInput(f"cannot write {path}: its folder does not exist")
    for name in filter(None, inputs):
        source = Path(name).expanduser()
        if path.resolve() == source.resolve() or (
            path.exists() and source.exists() and path.samefile(source)
        ):
            raise InvalidInput(f"--html {path} would overwrite what the report is made from")


def write_replay(path: Path, found: "Investigation", logs: Sequence[str], top: int) -> None:
    replay = found.replay
    read = f"Read {plural(replay.lines, 'line')}, and skipped {replay.skipped:,}."
    write_report(
        path,
        found.frame,
        Analysis(found.cases, (), (), replay.what_if, replay.warnings),
        sources=["standard input" if log == "-" else log for log in logs],
        top=top,
        notes=[read, *replay.notes],
    )


def write_report(
    path: Path,
    frame: pl.DataFrame,
    analysis: Analysis,
    *,
    sources: Sequence[str],
    top: int,
    notes: Sequence[str] = (),
) -> None:
    """`notes` say what was assumed or skipped in reading `sources`."""
    cases = analysis.cases
    drawn = _fitting((_card(n, case) for n, case in enumerate(cases, 1)), _BYTES_OF_TIMELINES)
    rest = enumerate(analysis.loops[len(drawn) :], len(drawn) + 1)
    listed = _fitting(
        (render("report_row.html", number=n, case=loop) for n, loop in rest), _BYTES_OF_ROWS
    )
    urls, ranked = busiest(frame, min(top, _MOST_URLS))
    first, last = frame.select(first=pl.min("at"), last=pl.max("at")).row(0)
    page = render(
        "report.html",
        sources=sources,
        period=None if first is None else (from_micros(first), from_micros(last)),
        submissions=frame.height,
        urls=urls,
        repeat_share=repeat_share(frame.height, urls),
        activity=None if first is None else timeline_of(frame, Bins.covering(first, last)),
        top=ranked,
        loops=analysis.loops,
        drawn=drawn,
        listed=listed,
        left_out=analysis.loops[len(drawn) + len(listed) :],
        remedies={found.pattern: found for case in cases for found in case.loop.findings},
        what_if=analysis.what_if,
        warnings=analysis.warnings,
        notes=notes,
    )
    with replacing(path) as file:
        file.write(page.encode())


def timeline_of(frame: pl.DataFrame, bins: Bins) -> Timeline:
    index = (pl.col("at") - bins.start) // bins.step
    return Timeline(bins, frame.group_by(index, "outcome").len().iter_rows())


def _card(number: int, case: Case) -> str:
    first, last = case.rows["at"][0], case.rows["at"][-1]
    sends = [
        (first + round(send.at * SECOND), send.outcome)
        for send in (case.simulation.sends if case.simulation else ())
    ]
    bins = Bins.covering(first, max([last, *(at for at, _ in sends)]))
    return render(
        "report_loop.html",
        number=number,
        case=case.loop,
        policy=case.simulation.policy if case.simulation else "",
        observed=timeline_of(case.rows, bins),
        simulated=Timeline(bins, ((bins.index(at), outcome, 1) for at, outcome in sends)),
    )


def _fitting(parts: Iterator[str], room: int) -> list[Markup]:
    kept = []
    for part in parts:
        if (room := room - len(part.encode())) < 0:
            break
        kept.append(Markup(part))
    return kept
