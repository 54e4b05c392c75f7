"""The parts of `retryledger replay`, apart from it so that `--help` does not load them."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from retryledger.adapters.files.scenario_json import write_scenario
from retryledger.cli.findings import print_findings
from retryledger.cli.output import console, print_json, print_table, say, warn
from retryledger.domain.errors import InvalidInput
from retryledger.domain.text import plural
from retryledger.domain.time import iso
from retryledger.projections.loops.frames import rows_by_job
from retryledger.projections.submission import Submission
from retryledger.services.log_replay import Investigation, Replay

if TYPE_CHECKING:
    from retryledger.services.log_import import Imported

_PROGRESS_STEP = 1000


def listed(values: Sequence[str] | None) -> list[str]:
    """An option may be repeated, or hold several values between commas."""
    return [part.strip() for value in values or () for part in value.split(",") if part.strip()]


def pairs(values: Sequence[str] | None) -> dict[str, str]:
    found = {}
    for value in listed(values):
        field, equals, name = value.partition("=")
        if not equals:
            raise InvalidInput(f"--column {value}: write FIELD=NAME, such as url=endpoint")
        found[field.strip().lower()] = name.strip()
    return found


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


def write_loop(found: Investigation, number: int, path: Path, logs: Sequence[str]) -> None:
    if not 1 <= number <= len(found.cases):
        raise InvalidInput(
            f"--scenario: there is no loop {number} to write; the log has "
            f"{plural(len(found.cases), 'loop')}"
        )
    if path.exists() and any(os.path.exists(log) and path.samefile(log) for log in logs):
        raise InvalidInput(f"--scenario {path} would overwrite the log")
    write_scenario(found.cases[number - 1].scenario, path)
    warn(f"loop {number} is in {path}; run it with `retryledger simulate {path}`", "written")


def store(found: Investigation, db: str, label: str) -> "Imported":
    from retryledger.services.log_import import import_submissions

    def rows(advance: Callable[[int], None]) -> Iterator[Submission]:
        for count, row in enumerate(rows_by_job(found.frame), 1):
            if count % _PROGRESS_STEP == 0:
                advance(_PROGRESS_STEP)
            yield row

    with progress("Storing", found.frame.height) as advance:
        return import_submissions(db, rows(advance), label=label)


def report(found: Replay, imported: "Imported | None", top: int, as_json: bool) -> None:
    if as_json:
        counts = imported and {"added": imported.added, "already_stored": imported.already_stored}
        print_json(vars(found) | {"imported": counts})
    else:
        _print_summary(found)
        print_findings(found.loops, found.what_if, top)
        if imported:
            say()
            say(
                f"Stored {plural(imported.added, 'new submission')}; "
                f"{imported.already_stored:,} were already in the ledger."
            )
        for note in found.notes:
            warn(note, "note")
    for warning in found.warnings:
        warn(warning)


def _print_summary(found: Replay) -> None:
    say(
        f"{plural(found.submissions, 'submission')} of {plural(found.urls, 'URL')}: "
        f"{found.repeat_share:.1%} are repeats",
        "bold",
    )
    unreadable = f" ({found.unreadable:,} unreadable)" if found.unreadable else ""
    say(
        f"{iso(found.first, 'seconds')} to {iso(found.last, 'seconds')}; "
        f"{plural(found.lines, 'line')}, {found.skipped:,} skipped{unreadable}"
    )
    if found.top:
        rows = ((each.submissions, each.failures, each.url) for each in found.top)
        print_table(("submissions", "failures", "url"), rows, "Busiest URLs")
