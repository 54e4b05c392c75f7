"""`purge`, `prune` and `forget`."""

from typing import TYPE_CHECKING, Annotated, Any

import typer

from retryledger.cli.options import (
    DEFAULT_DB,
    ConfigFile,
    Db,
    DryRun,
    Hosts,
    Json,
    Key,
    Keys,
    Kind,
    Kinds,
    States,
    Tags,
    Urls,
)

if TYPE_CHECKING:
    from retryledger.services.upkeep.erasure import Erased


def purge(
    urls: Urls = None,
    older_than: Annotated[
        str | None,
        typer.Option(
            metavar="DURATION", help="Only what finished at least this long ago, such as 90d."
        ),
    ] = None,
    tag: Tags = None,
    key: Keys = None,
    kind: Kinds = None,
    host: Hosts = None,
    state: States = None,
    every: Annotated[
        bool, typer.Option("--all", help="Take every job of a URL that has several.")
    ] = False,
    dry_run: DryRun = False,
    db: Db = DEFAULT_DB,
    config: ConfigFile = None,
    json: Json = False,
) -> None:
    """Delete jobs and imported history whole, events included.

    By age, only finished jobs go, and their daily counts stay for audits. By URL, id, key or tag,
    with no age, jobs go at once and leave no counts, even if they have still to be sent.
    """
    from retryledger.cli.inputs import existing, selection
    from retryledger.cli.output import report
    from retryledger.domain.text import plural

    targets = selection(urls, every, tag=tag, key=key, kind=kind, host=host, state=state)
    with existing(db, config) as ledger:
        done = ledger.purge(targets, dry_run=dry_run, **_given(older_than=older_than))
    text = (
        f"{'Would purge' if dry_run else 'Purged'} {plural(done.jobs, 'job')} and "
        f"{plural(done.imported, 'recorded request')}: {plural(done.events, 'event')}."
    )
    if done.cancelled:
        verb = "Would cancel" if dry_run else "Cancelled"
        text += f" {verb} {plural(done.cancelled, 'live job')}."
    if done.spared:
        text += f" Spared {plural(done.spared, 'job')}, still live, limited or being asked for."
    report(vars(done) | {"dry_run": dry_run}, text, json)


def prune(
    older_than: Annotated[
        str | None,
        typer.Option(metavar="DURATION", help="Erase only what is older than this, such as 30d."),
    ] = None,
    keep: Annotated[
        int | None,
        typer.Option(
            min=0, metavar="N", help="Keep each job's N newest payloads and N newest results."
        ),
    ] = None,
    finished: Annotated[
        bool,
        typer.Option(
            "--finished",
            help="Also erase the last payload and result of a finished job that has been idle for "
            "--older-than.",
        ),
    ] = False,
    dry_run: DryRun = False,
    db: Db = DEFAULT_DB,
    config: ConfigFile = None,
    json: Json = False,
) -> None:
    """Erase old payloads and results that no job uses."""
    from retryledger.cli.inputs import existing

    limits = _given(older_than=older_than, keep=keep)
    with existing(db, config) as ledger:
        erased = ledger.prune(finished=finished, dry_run=dry_run, **limits)
    _report_erased(erased, dry_run, json)


def forget(
    urls: Annotated[list[str], typer.Argument(metavar="URL", help="Jobs' URLs, or ids.")],
    kind: Kind = None,
    key: Key = None,
    db: Db = DEFAULT_DB,
    config: ConfigFile = None,
    json: Json = False,
) -> None:
    """Erase these jobs' payloads and results, cancelling them if need be."""
    from retryledger.cli.inputs import existing, target

    with existing(db, config) as ledger:
        _report_erased(ledger.forget([target(url, kind, key) for url in urls]), False, json)


def _given(**options: object) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}


def _report_erased(erased: "Erased", dry_run: bool, json: bool) -> None:
    from retryledger.cli.output import report
    from retryledger.domain.text import plural

    text = (
        f"{'Would erase' if dry_run else 'Erased'} {plural(erased.payloads, 'payload')} and "
        f"{plural(erased.results, 'result')} of {plural(erased.jobs, 'job')}: "
        f"{plural(erased.bytes, 'byte')}."
    )
    report(vars(erased) | {"dry_run": dry_run}, text, json)
