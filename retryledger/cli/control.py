"""`retry`, `cancel`, `pause` and `resume`."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from retryledger.cli.jobs import job_json
from retryledger.cli.options import (
    DEFAULT_DB,
    ActiveSince,
    ActiveUntil,
    ConfigFile,
    Db,
    Host,
    Json,
    Key,
    Kind,
    State,
    Tag,
)

Urls = Annotated[list[str] | None, typer.Argument(metavar="[URL]...", help="Jobs' URLs, or ids.")]
All = Annotated[
    bool, typer.Option("--all", help="Act on every match, or with no filter on every job.")
]

_LINES_SHOWN = 20


def retry(
    urls: Urls = None,
    every: All = False,
    state: State = None,
    host: Host = None,
    kind: Kind = None,
    key: Key = None,
    tag: Tag = None,
    since: ActiveSince = None,
    until: ActiveUntil = None,
    force: Annotated[
        bool, typer.Option("--force", help="Send once in spite of the budget and any Retry-After.")
    ] = False,
    cancelled: Annotated[
        bool, typer.Option("--cancelled", help="Revive the cancelled jobs in the selection too.")
    ] = False,
    db: Db = DEFAULT_DB,
    config: ConfigFile = None,
    json: Json = False,
) -> None:
    """Reset jobs and make them due now.

    Filters and --all spare succeeded jobs unless you give --state succeeded, and cancelled jobs
    unless you give --cancelled.
    """
    filters = {"state": state, "host": host, "kind": kind, "key": key, "tag": tag}
    _operate(
        "retry",
        urls,
        every,
        filters,
        (since, until),
        db,
        config,
        json,
        force=force,
        cancelled=cancelled,
    )


def _command(name: str, help: str) -> Callable[..., None]:
    def command(
        urls: Urls = None,
        every: All = False,
        state: State = None,
        host: Host = None,
        kind: Kind = None,
        key: Key = None,
        tag: Tag = None,
        since: ActiveSince = None,
        until: ActiveUntil = None,
        db: Db = DEFAULT_DB,
        config: ConfigFile = None,
        json: Json = False,
    ) -> None:
        filters = {"state": state, "host": host, "kind": kind, "key": key, "tag": tag}
        _operate(name, urls, every, filters, (since, until), db, config, json)

    command.__name__, command.__doc__ = name, help
    return command


cancel = _command("cancel", "End jobs as failed, and drop their follow-ups and schedules.")
pause = _command("pause", "Hold jobs until they are resumed. --tag alone holds later jobs too.")
resume = _command("resume", "Put paused jobs back as they were.")

_DONE = {"retry": "retried", "cancel": "cancelled", "pause": "paused", "resume": "resumed"}


def _operate(
    name: str,
    urls: list[str] | None,
    every: bool,
    filters: dict[str, Any],
    period: tuple[str | None, str | None],
    db: str,
    config: Path | None,
    json: bool,
    **options: Any,
) -> None:
    from retryledger.cli.inputs import existing, moment
    from retryledger.cli.output import print_json, say
    from retryledger.domain.errors import InvalidInput
    from retryledger.domain.time import iso
    from retryledger.services.lookup import Select, Target

    filters |= {"since": moment(period[0]), "until": moment(period[1])}
    if not (urls or every or any(filters.values())):
        raise InvalidInput("name the jobs, or give --all or a filter such as --state or --tag")
    with existing(db, config) as ledger:
        targets: list[Target] = [] if urls else [Select(**filters)]
        for url in urls or ():
            select = Select(url=url, **filters)
            # One URL can have many jobs, such as webhooks; it takes --all to mean them all.
            targets.append(select if every else ledger.job(select))
        receipts = getattr(ledger, name)(targets, **options)
    skipped = [receipt for receipt in receipts if receipt.status == "skipped"]
    done = [receipt for receipt in receipts if receipt.status != "skipped"]
    if json:
        jobs = [job_json(r.job) | {"status": r.status, "reason": r.reason} for r in receipts]
        print_json({_DONE[name]: len(done), "skipped": len(skipped), "jobs": jobs})
        return
    for label, group in ((_DONE[name], done), ("skipped", skipped)):
        for receipt in group[:_LINES_SHOWN]:
            job = receipt.job
            note = "" if receipt.reason == label else f": {receipt.reason}"
            when = f"; runs at {iso(job.run_at, 'seconds')}" if job.run_at and group is done else ""
            say(f"{label} {job.url}{note}{when}")
    say(f"{len(done):,} {_DONE[name]}, {len(skipped):,} skipped", "bold")
    if name == "pause" and targets == [Select(tag=filters["tag"])] and filters["tag"]:
        say("Later jobs with this tag will be paused too, until the tag is resumed.")
