"""`verify`, `rebuild`, `export` and `import`."""

import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer

from retryledger.adapters.config.settings import load_config
from retryledger.adapters.store.backup import Transferred, checked_export
from retryledger.adapters.store.rebuild import examine
from retryledger.adapters.store.salvage import Damage
from retryledger.cli.inputs import existing
from retryledger.cli.options import DEFAULT_DB, ConfigFile, Db, Json, argument
from retryledger.cli.output import print_json, report, say
from retryledger.domain.errors import InvalidInput
from retryledger.domain.text import plural
from retryledger.ledger import Ledger
from retryledger.services.context import context_of
from retryledger.services.upkeep import transfer

_MOST_SHOWN = 20

ExportFile = Annotated[Path, argument("FILE", "A JSON Lines file, or - for a pipe.")]


def verify(db: Db = DEFAULT_DB, config: ConfigFile = None, json: Json = False) -> None:
    """Look for damage, and check the derived tables against the events. Exit 1 on a fault."""
    with existing(db, config) as ledger:
        found = context_of(ledger).store.read(lambda t: examine(t.session))
    counts = found.counts()
    if json:
        damaged = [damage._asdict() for damage in found.damaged]
        print_json({"ok": not counts, "differences": counts, "damaged": damaged})
    elif found.differences:
        wrong = ", ".join(f"{plural(n, 'row')} of {name}" for name, n in found.differences.items())
        say(f"The projections differ from a rebuild: {wrong}. Run `retryledger rebuild`.")
    else:
        say("The projections equal a rebuild.")
    if found.damaged and not json:
        _report_damage(found.damaged)
    if counts:
        raise typer.Exit(1)


def _report_damage(damaged: list[Damage]) -> None:
    say("These jobs are damaged:")
    for damage in damaged[:_MOST_SHOWN]:
        say(f"  {damage.id}  {damage.cause}")
    if len(damaged) > _MOST_SHOWN:
        say(f"  and {len(damaged) - _MOST_SHOWN:,} more, which --json lists")
    if any(damage.part != "snapshot" for damage in damaged):
        say(
            "A rebuild cannot mend an event, a payload or a result. Enqueue a job again to replace "
            "its payload, or delete it with `retryledger purge ID`."
        )


def rebuild(db: Db = DEFAULT_DB, config: ConfigFile = None, json: Json = False) -> None:
    """Rebuild the projections, the tables that are derived from the events."""
    with existing(db, config) as ledger:
        events = ledger.rebuild()
    report({"events": events}, f"Rebuilt the projections from {plural(events, 'event')}.", json)


def export(
    file: ExportFile, db: Db = DEFAULT_DB, config: ConfigFile = None, json: Json = False
) -> None:
    """Write the whole ledger to a file, payloads and their secrets included."""
    piped = str(file) == "-"
    if piped and json:
        raise InvalidInput("the export and --json cannot both go to standard output")
    with _tidy_on_sigterm(), existing(db, config) as ledger:
        if piped:
            transfer.stream(context_of(ledger), sys.stdout.buffer)
        else:
            _report_moved("Exported", ledger.export(file), json)


def restore(
    file: ExportFile, db: Db = DEFAULT_DB, config: ConfigFile = None, json: Json = False
) -> None:
    """Fill a new ledger from an export: all of it, or none."""
    # In this order, so that a bad file does not even create the ledger.
    with checked_export(file) as source, Ledger(db, config=load_config(config)) as ledger:
        _report_moved("Imported", transfer.restore(context_of(ledger), source), json)


@contextmanager
def _tidy_on_sigterm() -> Iterator[None]:
    """Exit by an exception, so that an unfinished export's temporary file is removed."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    before = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)


def _report_moved(verb: str, moved: Transferred, json: bool) -> None:
    text = f"{verb} {plural(moved.events, 'event')}, and {moved.blobs:,} payloads and results."
    report(moved, text, json)
