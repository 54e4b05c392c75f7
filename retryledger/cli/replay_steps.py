"""What `retryledger replay` shows and writes: its progress, a scenario and its report."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from retryledger.cli.output import console, print_json, print_table, say, warn
from retryledger.cli.verdict_text import print_verdicts
from retryledger.domain.errors import InvalidInput
from retryledger.domain.policy import spelled_out
from retryledger.domain.text import plural
from retryledger.projections.loops.summary import period
from retryledger.services.logs.log_replay import Investigation

if TYPE_CHECKING:
    from retryledger.services.logs.log_import import Imported

_MORE_ADVICE = (
    "For settings to paste: retryledger recommend LOG --for toml|tenacity|urllib3|celery|sidekiq"
)


def size_of(logs: Sequence[str]) -> int | None:
    """Unknown if any of them is a pipe."""
    return sum(map(os.path.getsize, logs)) if all(map(os.path.isfile, logs)) else None


@contextmanager
def progress(title: str, total: int | None) -> Iterator[Callable[[int], None]]:
    """A bar on standard error, if that is a terminal. Yields the function that moves it."""
    screen = console(stderr=True)
    if not screen.is_terminal:
        yield lambda _: None
        return
    from rich.progress import Progress

    with Progress(console=screen, transient=True) as bar:
        task = bar.add_task(title, total=total)
        yield lambda amount: bar.advance(task, amount)


def save_scenario(
    found: Investigation, loop: int | None, storm: int | None, path: Path, logs: Sequence[str]
) -> None:
    """With no number, the largest loop, or else the largest storm."""
    from retryledger.adapters.files.scenario_json import write_scenario
    from retryledger.projections.recommendation.storm_scenarios import storm_scenario

    loops, storms = found.analysis.cases, found.analysis.storm_cases
    of_storm = storm is not None or (loop is None and bool(storms) and not loops)
    noun, count, number = ("storm", len(storms), storm) if of_storm else ("loop", len(loops), loop)
    number = 1 if number is None else number
    if not 1 <= number <= count:
        raise InvalidInput(
            f"--scenario: there is no {noun} {number} to write; the log has {plural(count, noun)}"
        )
    if path.exists() and any(os.path.exists(log) and path.samefile(log) for log in logs):
        raise InvalidInput(f"--scenario {path} would overwrite the log")
    scenario = storm_scenario(storms[number - 1]) if of_storm else loops[number - 1].scenario
    write_scenario(scenario, path)
    warn(
        f"{noun} {number} is in {path}; try a policy on it with `retryledger simulate {path}`, "
        f"or your own client with `retryledger reproduce {path} -- COMMAND`",
        "written",
    )


def report(
    found: Investigation,
    imported: "Imported | None",
    top: int,
    as_json: bool,
    what_if: bool,
) -> None:
    """The text has one total: the recommendation's, or with `what_if` the chosen policy's."""
    replay = found.replay
    if as_json:
        print_json(vars(replay) | {"imported": imported})
    else:
        advice = [*found.advice.lines(), _MORE_ADVICE] if found.advice and not what_if else []
        policy, timed = (
            spelled_out(found.policy),
            replay.first is not None or not replay.submissions,
        )
        print_verdicts(
            replay, replay.submissions, top, advice, policy, timed, what_if, replay.lines
        )
        _print_totals(found)
        if imported:
            say()
            if imported.replaced:
                say(f"Took back {plural(imported.replaced, 'submission')} of an earlier import.")
            say(
                f"Stored {plural(imported.added, 'new submission')}; "
                f"{imported.already_stored:,} were already in the ledger."
            )
        for note in replay.notes:
            warn(note, "note")
    for warning in replay.warnings:
        warn(warning)


def _print_totals(found: Investigation) -> None:
    replay, totals = found.replay, found.totals
    # Runs of one name with no ids may each be new work, so they are not called repeats.
    known = not totals.names or totals.jobs > totals.urls
    repeats = f": {totals.repeat_share:.1%} are repeats" if known else ""
    say()
    if not totals.submissions:
        say(f"{plural(replay.lines, 'line')}, of which none is a request or a job's run")
        return
    say(f"{plural(totals.submissions, 'submission')} of {totals.subjects()}{repeats}", "bold")
    unreadable = f" ({replay.unreadable:,} unreadable)" if replay.unreadable else ""
    when = f"{period(totals.first, totals.last)}; " if totals.first and totals.last else ""
    say(
        f"{when}{plural(totals.failures, 'failure')}; "
        f"{plural(replay.lines, 'line')}, {replay.skipped:,} skipped{unreadable}"
    )
    if replay.top:
        say()
        rows = ((each.submissions, each.failures, each.url) for each in replay.top)
        print_table(("submissions", "failures", f"busiest {totals.noun}"), rows)
    if replay.top and replay.causes:
        say()
        print_table(("failures", "cause"), ((each.failures, each.cause) for each in replay.causes))
