"""`purge`, `prune` and `forget`."""

from typing import Annotated

from retryledger.cli.inputs import Filters, Urls, existing, one_job, selections
from retryledger.cli.options import (
    DEFAULT_DB,
    ConfigFile,
    Db,
    Json,
    Key,
    Kind,
    flag,
    value,
)
from retryledger.cli.output import report
from retryledger.domain.text import plural
from retryledger.services.lookup import UNSET
from retryledger.services.upkeep.erasure import Erased

DryRun = Annotated[bool, flag("--dry-run", "Report, but remove nothing.")]


def purge(
    urls: Urls = None,
    *,
    older_than: Annotated[
        str | None, value("DURATION", "Only what finished at least this long ago, such as 90d.")
    ] = None,
    filters: Filters,
    every: Annotated[bool, flag("--all", "Take every job of a URL that has several.")] = False,
    dry_run: DryRun = False,
    db: Db = DEFAULT_DB,
    config: ConfigFile = None,
    json: Json = False,
) -> None:
    """Delete jobs and imported history whole, events included.

    By age, only finished jobs go, and their daily counts stay for audits. By URL, id, key or tag,
    with no age, jobs go at once and leave no counts, even if they have still to be sent.
    """
    age = UNSET if older_than is None else older_than
    with existing(db, config) as ledger:
        done = ledger.purge(selections(urls, every, filters), older_than=age, dry_run=dry_run)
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
        str | None, value("DURATION", "Erase only what is older than this, such as 30d.")
    ] = None,
    keep: Annotated[
        int | None, value("N", "Keep each job's N newest payloads and N newest results.", min=0)
    ] = None,
    finished: Annotated[
        bool, flag("--finished", "Erase all that a finished job has, once idle for --older-than.")
    ] = False,
    dry_run: DryRun = False,
    db: Db = DEFAULT_DB,
    config: ConfigFile = None,
    json: Json = False,
) -> None:
    """Erase old payloads and results that no job uses."""
    age, count = UNSET if older_than is None else older_than, UNSET if keep is None else keep
    with existing(db, config) as ledger:
        erased = ledger.prune(older_than=age, keep=count, finished=finished, dry_run=dry_run)
    _report_erased(erased, dry_run, json)


def forget(
    urls: Urls = None,
    kind: Kind = None,
    key: Key = None,
    db: Db = DEFAULT_DB,
    config: ConfigFile = None,
    json: Json = False,
) -> None:
    """Erase these jobs' payloads and results, cancelling them if need be."""
    targets = [one_job(url, kind, key) for url in urls or ()] or [one_job(None, kind, key)]
    with existing(db, config) as ledger:
        _report_erased(ledger.forget(targets), False, json)


def _report_erased(erased: Erased, dry_run: bool, json: bool) -> None:
    text = (
        f"{'Would erase' if dry_run else 'Erased'} {plural(erased.payloads, 'payload')} and "
        f"{plural(erased.results, 'result')} of {plural(erased.jobs, 'job')}: "
        f"{plural(erased.bytes, 'byte')}."
    )
    report(vars(erased) | {"dry_run": dry_run}, text, json)
