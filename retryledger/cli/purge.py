"""`purge`."""

from typing import Annotated

import typer

from retryledger.cli.control import Urls
from retryledger.cli.options import DEFAULT_DB, ConfigFile, Db, Host, Json, Key, Kind, State, Tag


def purge(
    urls: Urls = None,
    older_than: Annotated[
        str | None,
        typer.Option(
            metavar="DURATION", help="Only what finished at least this long ago, such as 90d."
        ),
    ] = None,
    tag: Tag = None,
    key: Key = None,
    kind: Kind = None,
    host: Host = None,
    state: State = None,
    every: Annotated[
        bool, typer.Option("--all", help="Take every job of a URL that has several.")
    ] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Report, but delete nothing.")] = False,
    db: Db = DEFAULT_DB,
    config: ConfigFile = None,
    json: Json = False,
) -> None:
    """Delete jobs and imported history whole, events included.

    By age, only finished jobs go, and their daily counts stay for audits. By URL, id, key or tag,
    with no age, jobs go at once and leave no counts, even if they have still to be sent.
    """
    from retryledger.cli.inputs import existing
    from retryledger.cli.output import report
    from retryledger.domain.text import plural
    from retryledger.services.lookup import Select, Target

    def select(url: str | None) -> Target:
        chosen = Select(url=url, tag=tag, key=key, kind=kind, host=host, state=state)
        return url if url and not every and chosen == Select(url=url) else chosen

    with existing(db, config) as ledger:
        targets = [select(url) for url in urls] if urls else select(None)
        done = ledger.purge(targets, older_than=older_than, dry_run=dry_run)
    text = (
        f"{'Would purge' if dry_run else 'Purged'} {plural(done.jobs, 'job')} and "
        f"{plural(done.imported, 'recorded request')}: {plural(done.events, 'event')}."
    )
    if done.cancelled:
        verb = "Would cancel" if dry_run else "Cancelled"
        text += f" {verb} {plural(done.cancelled, 'live job')}."
    if done.spared:
        text += f" Spared {plural(done.spared, 'job')}, still live or counting against a limit."
    report(vars(done) | {"dry_run": dry_run}, text, json)
