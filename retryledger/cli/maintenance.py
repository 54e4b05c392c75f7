"""`prune`, `forget`, `verify`, `rebuild`, `export` and `import`."""

import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from retryledger.cli.options import DEFAULT_DB, ConfigFile, Db, Json, Key, Kind, Target

if TYPE_CHECKING:
    from retryledger.adapters.store.backup import Transferred
    from retryledger.services.retention import Erased

ExportFile = Annotated[Path, typer.Argument(metavar="FILE", help="A JSON Lines file; - is a pipe.")]


def prune(
    older_than: Annotated[
        str | None, typer.Option(metavar="DURATION", help="Only what is older, such as 30d.")
    ] = None,
    keep: Annotated[
        int | None, typer.Option(min=0, metavar="N", help="Spare each job's newest N of each.")
    ] = None,
    finished: Annotated[
        bool, typer.Option("--finished", help="Also all of finished jobs unused for that long.")
    ] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Report, but remove nothing.")] = False,
    db: Db = DEFAULT_DB,
    config: ConfigFile = None,
    json: Json = False,
) -> None:
    """Erase old payloads and results that no job uses."""
    from retryledger.cli.inputs import existing

    with existing(db, config) as ledger:
        erased = ledger.prune(older_than=older_than, keep=keep, finished=finished, dry_run=dry_run)
    _report_erased(erased, dry_run, json)


def forget(
    url: Target,
    kind: Kind = None,
    key: Key = None,
    db: Db = DEFAULT_DB,
    config: ConfigFile = None,
    json: Json = False,
) -> None:
    """Erase one job's payloads and results, cancelling it if need be."""
    from retryledger.cli.inputs import existing, target

    with existing(db, config) as ledger:
        _report_erased(ledger.forget(target(url, kind, key)), False, json)


def verify(db: Db = DEFAULT_DB, config: ConfigFile = None, json: Json = False) -> None:
    """Check the projections against a rebuild. Exit 1 if they differ."""
    from retryledger.cli.inputs import existing
    from retryledger.cli.output import print_json, say
    from retryledger.domain.text import plural

    with existing(db, config) as ledger:
        differences = ledger.verify()
    if json:
        print_json({"ok": not differences, "differences": differences})
    elif differences:
        wrong = ", ".join(f"{plural(n, 'row')} of {table}" for table, n in differences.items())
        say(f"The projections differ from a rebuild: {wrong}. Run `retryledger rebuild`.")
    else:
        say("The projections equal a rebuild.")
    if differences:
        raise typer.Exit(1)


def rebuild(db: Db = DEFAULT_DB, config: ConfigFile = None, json: Json = False) -> None:
    """Rebuild the projections from the events."""
    from retryledger.cli.inputs import existing
    from retryledger.cli.output import report
    from retryledger.domain.text import plural

    with existing(db, config) as ledger:
        events = ledger.rebuild()
    report({"events": events}, f"Rebuilt the projections from {plural(events, 'event')}.", json)


def export(
    file: ExportFile, db: Db = DEFAULT_DB, config: ConfigFile = None, json: Json = False
) -> None:
    """Write the whole ledger to a file, payloads and their secrets included."""
    from retryledger.cli.inputs import existing
    from retryledger.domain.errors import InvalidInput

    piped = str(file) == "-"
    if piped and json:
        raise InvalidInput("the export and --json cannot both go to standard output")
    with existing(db, config) as ledger, _on_disk(file) as path:
        moved = ledger.export(path)
        if piped:
            with path.open("rb") as exported:
                shutil.copyfileobj(exported, sys.stdout.buffer)
        else:
            _report_moved("Exported", moved, json)


def restore(
    file: ExportFile, db: Db = DEFAULT_DB, config: ConfigFile = None, json: Json = False
) -> None:
    """Fill a new ledger from an export: all of it, or none."""
    from retryledger.adapters.config.settings import load_config
    from retryledger.adapters.store.backup import check_export
    from retryledger.ledger import Ledger

    with _on_disk(file) as path:
        if path != file:
            with path.open("wb") as spool:
                shutil.copyfileobj(sys.stdin.buffer, spool)
        check_export(path)  # so that a bad file does not even create the ledger
        with Ledger(db, config=load_config(config)) as ledger:
            _report_moved("Imported", ledger.restore(path), json)


@contextmanager
def _on_disk(file: Path) -> Iterator[Path]:
    """A pipe goes by way of a file, since a transaction may have to start over."""
    if str(file) != "-":
        yield file
        return
    with tempfile.TemporaryDirectory() as folder:
        yield Path(folder, "piped.jsonl")


def _report_erased(erased: "Erased", dry_run: bool, json: bool) -> None:
    from retryledger.cli.output import report
    from retryledger.domain.text import plural

    text = (
        f"{'Would erase' if dry_run else 'Erased'} {plural(erased.payloads, 'payload')} and "
        f"{plural(erased.results, 'result')} of {plural(erased.jobs, 'job')}: "
        f"{plural(erased.bytes, 'byte')}."
    )
    report(vars(erased) | {"dry_run": dry_run}, text, json)


def _report_moved(verb: str, moved: "Transferred", json: bool) -> None:
    from retryledger.cli.output import report
    from retryledger.domain.text import plural

    text = f"{verb} {plural(moved.events, 'event')}, and {moved.blobs:,} payloads and results."
    report(moved, text, json)
