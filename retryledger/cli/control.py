"""`retry`, `cancel`, `pause` and `resume`."""

from collections.abc import Callable
from typing import Annotated, Any

from retryledger.cli.inputs import Active, Filters, Urls, existing, selections
from retryledger.cli.jobs import job_json, runs_at
from retryledger.cli.options import DEFAULT_DB, ConfigFile, Db, Json, flag
from retryledger.cli.output import print_json, say
from retryledger.domain.errors import InvalidInput
from retryledger.services.enqueueing.enqueue import Receipt
from retryledger.services.jobs.control import lasts
from retryledger.services.lookup import Select

All = Annotated[bool, flag("--all", "Act on every match, or with no filter on every job.")]

_LINES_SHOWN = 20


def retry(
    urls: Urls = None,
    *,
    every: All = False,
    filters: Filters,
    active: Active,
    force: Annotated[
        bool, flag("--force", "Send once in spite of the budget, a Retry-After or a delay.")
    ] = False,
    cancelled: Annotated[
        bool, flag("--cancelled", "Revive the cancelled jobs in the selection too.")
    ] = False,
    db: Db = DEFAULT_DB,
    config: ConfigFile = None,
    json: Json = False,
) -> None:
    """Reset jobs and make them due now.

    Filters and --all leave succeeded, cancelled and delayed jobs alone. To take those too, give
    --state succeeded, --cancelled or --force.
    """
    targets = _targets(urls, every, filters | active)
    with existing(db, config) as ledger:
        _report(ledger.retry(targets, force=force, cancelled=cancelled), "retried", json)


def _command(name: str, done: str, help: str) -> Callable[..., None]:
    def command(
        urls: Urls = None,
        *,
        every: All = False,
        filters: Filters,
        active: Active,
        db: Db = DEFAULT_DB,
        config: ConfigFile = None,
        json: Json = False,
    ) -> None:
        targets = _targets(urls, every, filters | active)
        with existing(db, config) as ledger:
            _report(getattr(ledger, name)(targets), done, json)
        if name == "pause" and lasts(targets[0]) and not json:
            for field in targets[0].given:
                say(f"Later jobs with this {field} will be paused too, until it is resumed.")

    command.__doc__ = help
    return command


cancel = _command(
    "cancel", "cancelled", "End jobs as failed, and drop their follow-ups and schedules."
)
pause = _command(
    "pause",
    "paused",
    "Hold jobs until they are resumed. --tag or --host alone holds later jobs too.",
)
resume = _command("resume", "resumed", "Put paused jobs back as they were.")


def _targets(urls: list[str] | None, every: bool, filters: dict[str, Any]) -> list[Select]:
    if not (urls or every or any(filters.values())):
        raise InvalidInput("name the jobs, or give --all or a filter such as --state or --tag")
    return selections(urls, every, filters)


def _report(receipts: list[Receipt], done: str, json: bool) -> None:
    groups: dict[str, list[Receipt]] = {done: [], "held": [], "skipped": []}
    for receipt in receipts:
        label = "skipped" if receipt.status == "skipped" else "held" if receipt.held else done
        groups[label].append(receipt)
    counts = {label: len(group) for label, group in groups.items()}
    if json:
        jobs = [job_json(r.job) | {"status": r.status, "reason": r.reason} for r in receipts]
        print_json(counts | {"jobs": jobs})
        return
    for label, group in groups.items():
        for receipt in group[:_LINES_SHOWN]:
            note = "" if receipt.reason == label else f": {receipt.reason}"
            say(f"{label} {receipt.job.url}{note}{runs_at(receipt)}")
    say(", ".join(f"{n:,} {label}" for label, n in counts.items() if n or label != "held"), "bold")
    if any(receipt.job.state == "deferred" for receipt in groups["held"]):
        say("Give --force to send them in spite of their budget, Retry-After or pause.")
