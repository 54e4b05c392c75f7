"""`retry`, `cancel`, `pause` and `resume`."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from retryledger.cli.jobs import job_json
from retryledger.cli.options import (
    DEFAULT_DB,
    ActiveSince,
    ActiveUntil,
    ConfigFile,
    Db,
    Hosts,
    Json,
    Keys,
    Kinds,
    States,
    Tags,
    Urls,
)

if TYPE_CHECKING:
    from retryledger.services.enqueueing.enqueue import Receipt
    from retryledger.services.lookup import Select

All = Annotated[
    bool, typer.Option("--all", help="Act on every match, or with no filter on every job.")
]

_LINES_SHOWN = 20


def retry(
    urls: Urls = None,
    every: All = False,
    state: States = None,
    host: Hosts = None,
    kind: Kinds = None,
    key: Keys = None,
    tag: Tags = None,
    since: ActiveSince = None,
    until: ActiveUntil = None,
    force: Annotated[
        bool,
        typer.Option("--force", help="Send once in spite of the budget, a Retry-After or a delay."),
    ] = False,
    cancelled: Annotated[
        bool, typer.Option("--cancelled", help="Revive the cancelled jobs in the selection too.")
    ] = False,
    db: Db = DEFAULT_DB,
    config: ConfigFile = None,
    json: Json = False,
) -> None:
    """Reset jobs and make them due now.

    Filters and --all leave succeeded, cancelled and delayed jobs alone. To take those too, give
    --state succeeded, --cancelled or --force.
    """
    filters = {"state": state, "host": host, "kind": kind, "key": key, "tag": tag}
    targets = _targets(urls, every, **filters, since=since, until=until)
    _operate("retry", targets, db, config, json, force=force, cancelled=cancelled)


def _command(name: str, help: str) -> Callable[..., None]:
    def command(
        urls: Urls = None,
        every: All = False,
        state: States = None,
        host: Hosts = None,
        kind: Kinds = None,
        key: Keys = None,
        tag: Tags = None,
        since: ActiveSince = None,
        until: ActiveUntil = None,
        db: Db = DEFAULT_DB,
        config: ConfigFile = None,
        json: Json = False,
    ) -> None:
        filters = {"state": state, "host": host, "kind": kind, "key": key, "tag": tag}
        _operate(name, _targets(urls, every, **filters, since=since, until=until), db, config, json)

    command.__name__, command.__doc__ = name, help
    return command


cancel = _command("cancel", "End jobs as failed, and drop their follow-ups and schedules.")
pause = _command(
    "pause", "Hold jobs until they are resumed. --tag or --host alone holds later jobs too."
)
resume = _command("resume", "Put paused jobs back as they were.")

_DONE = {"retry": "retried", "cancel": "cancelled", "pause": "paused", "resume": "resumed"}


def _targets(urls: list[str] | None, every: bool, **filters: Any) -> "list[Select]":
    from retryledger.cli.inputs import selection
    from retryledger.domain.errors import InvalidInput

    targets = selection(urls, every, **filters)
    if not (every or targets[0].given):
        raise InvalidInput("name the jobs, or give --all or a filter such as --state or --tag")
    return targets


def _operate(
    name: str, targets: "list[Select]", db: str, config: Path | None, json: bool, **options: bool
) -> None:
    from retryledger.cli.inputs import existing
    from retryledger.cli.output import print_json, say
    from retryledger.domain.time import iso
    from retryledger.services.jobs.control import lasts, stays_held

    with existing(db, config) as ledger:
        receipts = getattr(ledger, name)(targets, **options)
    groups: dict[str, list[Receipt]] = {_DONE[name]: [], "held": [], "skipped": []}
    for receipt in receipts:
        done = "held" if stays_held(receipt) else _DONE[name]
        groups["skipped" if receipt.status == "skipped" else done].append(receipt)
    counts = {label: len(group) for label, group in groups.items()}
    if json:
        jobs = [job_json(r.job) | {"status": r.status, "reason": r.reason} for r in receipts]
        print_json(counts | {"jobs": jobs})
        return
    for label, group in groups.items():
        for receipt in group[:_LINES_SHOWN]:
            note = "" if receipt.reason == label else f": {receipt.reason}"
            run_at = label != "skipped" and receipt.run_at
            when = f"; runs at {iso(run_at, 'seconds')}" if run_at else ""
            say(f"{label} {receipt.job.url}{note}{when}")
    say(", ".join(f"{n:,} {label}" for label, n in counts.items() if n or label != "held"), "bold")
    if any(receipt.job.state == "deferred" for receipt in groups["held"]):
        say("Give --force to send them in spite of their budget, Retry-After or pause.")
    if name == "pause" and lasts(targets[0]):
        for field in targets[0].given:
            say(f"Later jobs with this {field} will be paused too, until the {field} is resumed.")
