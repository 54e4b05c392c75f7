"""`enqueue` and `check`."""

from typing import TYPE_CHECKING, Annotated

import typer

from retryledger.cli.jobs import job_json
from retryledger.cli.options import (
    DEFAULT_DB,
    Concurrency,
    ConfigFile,
    Db,
    FromFile,
    Json,
    Key,
    Kind,
)

if TYPE_CHECKING:
    from retryledger.adapters.config.settings import Config
    from retryledger.services.bulk_enqueue import Problem, Sheet
    from retryledger.services.enqueue import Request

Urls = Annotated[list[str] | None, typer.Argument(metavar="[URL]...", show_default=False)]

_LINES_SHOWN = 20


def enqueue(
    urls: Urls = None,
    kind: Kind = None,
    key: Key = None,
    data: Annotated[str | None, typer.Option(metavar="BODY", help="The body to POST.")] = None,
    content_type: Annotated[
        str | None, typer.Option(metavar="TYPE", help="Default: application/json for JSON.")
    ] = None,
    file: FromFile = None,
    trigger: Annotated[
        str, typer.Option(metavar="NAME", help="change, auto or explicit.")
    ] = "change",
    force: Annotated[
        bool, typer.Option("--force", help="With explicit: pass the budget and a Retry-After.")
    ] = False,
    if_new: Annotated[bool, typer.Option("--if-new", help="Leave existing jobs alone.")] = False,
    db: Db = DEFAULT_DB,
    config: ConfigFile = None,
    json: Json = False,
) -> None:
    """Ask for jobs."""
    from typing import cast

    from retryledger.adapters.config.settings import load_config
    from retryledger.cli.output import print_json, say
    from retryledger.domain.commands.enqueue import DEFAULT_KIND, Trigger
    from retryledger.domain.errors import InvalidInput
    from retryledger.domain.time import iso
    from retryledger.ledger import Ledger
    from retryledger.services.bulk_enqueue import Problem
    from retryledger.services.enqueue import Request

    if key is not None and (file or len(urls or ()) > 1):
        raise InvalidInput("a key names one job, so --key goes with one URL")
    settings = load_config(config)
    defaults = Request(
        "",
        kind=kind or DEFAULT_KIND,
        key=key,
        body=data,
        content_type=content_type,
        trigger=cast(Trigger, trigger),
        force=force,
        if_new=if_new,
    )
    sheet = _gather(urls, file, defaults, settings)
    with Ledger(db, config=settings) as ledger:
        receipts = ledger.enqueue_many(request for _, request in sheet.requests)
    queued = 0
    for (line, _), receipt in zip(sheet.requests, receipts, strict=True):
        queued += receipt.status == "queued"
        if receipt.status != "queued":
            problems = sheet.rejected if receipt.status == "refused" else sheet.duplicates
            problems.append(Problem(line, f"{receipt.job.url}: {receipt.reason}"))
    merged, rejected = len(sheet.duplicates), len(sheet.rejected)
    if json:
        print_json(
            {
                "queued": queued,
                "merged": merged,
                "rejected": rejected,
                "throttled": sum(receipt.status == "throttled" for receipt in receipts),
                "duplicates": sheet.duplicates,
                "rejections": sheet.rejected,
                "jobs": [
                    job_json(r.job)
                    | {"status": r.status, "reason": r.reason, "replaced": r.replaced}
                    for r in receipts
                ],
            }
        )
    elif file:
        _list_problems("duplicate", sheet.duplicates, _LINES_SHOWN)
        _list_problems("rejected", sheet.rejected, None)
        say(f"{queued:,} imported, {merged:,} duplicate, {rejected:,} rejected", "bold")
    else:
        for receipt in receipts:
            when = f"; runs at {iso(receipt.run_at, 'seconds')}" if receipt.run_at else ""
            say(f"{receipt.status} {receipt.job.url}: {receipt.reason}{when}")


def check(
    urls: Urls = None,
    kind: Kind = None,
    file: FromFile = None,
    timeout: Annotated[str, typer.Option(metavar="DURATION", help="For each request.")] = "30s",
    concurrency: Concurrency = 16,
    config: ConfigFile = None,
    json: Json = False,
) -> None:
    """Probe each URL once with a GET, storing nothing. Exit 1 if any is unhealthy."""
    from retryledger.adapters.config.settings import load_config
    from retryledger.adapters.logger import logger
    from retryledger.cli import health_check
    from retryledger.cli.output import print_json, print_table, say
    from retryledger.domain.commands.enqueue import DEFAULT_KIND
    from retryledger.domain.time import seconds
    from retryledger.services.enqueue import Request

    settings = load_config(config)
    sheet = _gather(urls, file, Request("", kind=kind or DEFAULT_KIND), settings)
    logger.disabled = True  # the report says all that the worker's log would
    found = health_check.check(
        [r for _, r in sheet.requests], settings, seconds(timeout), concurrency
    )
    healthy = sum(health.healthy for health in found)
    if json:
        counts = {"healthy": healthy, "unhealthy": len(found) - healthy}
        print_json(counts | {"results": found, "rejections": sheet.rejected})
    else:
        rows = (
            (h.outcome, h.status, round((h.duration or 0) * 1000), h.url, h.detail) for h in found
        )
        print_table(("outcome", "status", "ms", "url", ""), rows)
        _list_problems("rejected", sheet.rejected, None)
        say(f"{healthy:,} of {len(found):,} healthy", "bold")
    if healthy < len(found) or sheet.rejected:
        raise typer.Exit(1)


def _gather(
    urls: list[str] | None, file: str | None, defaults: "Request", config: "Config"
) -> "Sheet":
    """A bad URL among the arguments stops the command; a bad row in a file is only reported."""
    from dataclasses import replace

    from retryledger.domain.errors import InvalidInput
    from retryledger.services import enqueue
    from retryledger.services.bulk_enqueue import Sheet, read_sheet

    if not urls and not file:
        raise InvalidInput("give at least one URL, or --from FILE")
    given = [replace(defaults, url=url) for url in urls or ()]
    for request in given:
        enqueue.check(request, config)
    sheet = read_sheet(file, defaults, config) if file else Sheet()
    sheet.requests[:0] = [(None, request) for request in given]
    if not sheet.requests:
        first = (
            f"; line {sheet.rejected[0].line}: {sheet.rejected[0].reason}" if sheet.rejected else ""
        )
        raise InvalidInput(f"{file} holds no usable job{first}")
    return sheet


def _list_problems(label: str, problems: "list[Problem]", most: int | None) -> None:
    from retryledger.cli.output import say

    for problem in sorted(problems, key=lambda problem: problem.line or 0)[:most]:
        say(f"{label}{f', line {problem.line}' if problem.line else ''}: {problem.reason}")
    if most and len(problems) > most:
        say(f"... and {len(problems) - most:,} more (--json lists them)")
