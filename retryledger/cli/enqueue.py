"""`enqueue` and `check`."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated, Any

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
    Tag,
)
from retryledger.cli.replay_options import Encoding

if TYPE_CHECKING:
    from retryledger.adapters.config.settings import Config
    from retryledger.adapters.files.spool import Spool
    from retryledger.services.enqueueing.bulk_enqueue import Problem, Sheet
    from retryledger.services.enqueueing.job_requests import Checked

Urls = Annotated[list[str] | None, typer.Argument(metavar="URL", show_default=False)]

_LINES_SHOWN = 20


def enqueue(
    urls: Urls = None,
    kind: Kind = None,
    key: Key = None,
    data: Annotated[str | None, typer.Option(metavar="BODY", help="The body to send.")] = None,
    content_type: Annotated[
        str | None,
        typer.Option(metavar="TYPE", help="The body's type. Default: application/json for JSON."),
    ] = None,
    header: Annotated[
        list[str] | None,
        typer.Option(metavar='"NAME: VALUE"', help="A header to send. It may be repeated."),
    ] = None,
    method: Annotated[
        str | None, typer.Option(metavar="METHOD", help="Default: POST with a body, else GET.")
    ] = None,
    delay: Annotated[
        str | None, typer.Option(metavar="DURATION", help="Do not send for this long.")
    ] = None,
    at: Annotated[
        str | None, typer.Option(metavar="TIME", help="Do not send before this time, in ISO 8601.")
    ] = None,
    tag: Tag = None,
    priority: Annotated[
        int | None,
        typer.Option(metavar="N", help="Among jobs that are due, a higher one goes first."),
    ] = None,
    ordering_key: Annotated[
        str | None,
        typer.Option(metavar="KEY", help="Jobs with the same one go one at a time, in order."),
    ] = None,
    file: FromFile = None,
    encoding: Encoding = None,
    trigger: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            help="Why an existing job is asked for again: change (its content changed), auto (your "
            "code found its result missing or bad) or explicit (an operator wants it sent). "
            "Default: change.",
        ),
    ] = None,
    force: Annotated[
        bool,
        typer.Option(
            "--force", help="With --trigger explicit, bypass the budget and a Retry-After."
        ),
    ] = False,
    if_new: Annotated[bool, typer.Option("--if-new", help="Leave existing jobs alone.")] = False,
    db: Db = DEFAULT_DB,
    config: ConfigFile = None,
    json: Json = False,
) -> None:
    """Store jobs for a worker to send."""
    from collections import Counter
    from itertools import tee

    from retryledger.adapters.config.settings import load_config
    from retryledger.adapters.files.job_list import headers_of
    from retryledger.adapters.files.spool import Spool
    from retryledger.cli.inputs import moment
    from retryledger.cli.output import print_long_json, say
    from retryledger.domain.errors import InvalidInput
    from retryledger.domain.time import iso
    from retryledger.ledger import Ledger
    from retryledger.services.context import context_of
    from retryledger.services.enqueueing.bulk_enqueue import Problem, Sheet
    from retryledger.services.enqueueing.enqueue import enqueue_checked

    if key is not None and (file or len(urls or ()) > 1):
        raise InvalidInput("a key names one job, so --key goes with one URL")
    settings, sheet = load_config(config), Sheet()
    options = {
        "kind": kind,
        "key": key,
        "body": data,
        "content_type": content_type,
        "headers": header and headers_of(header),
        "method": method,
        "delay": delay,
        "at": moment(at, ages=False),
        "tag": tag,
        "priority": priority,
        "ordering_key": ordering_key,
        "trigger": trigger,
        "force": force or None,
        "if_new": if_new or None,
    }
    rows, storing = tee(_gather(sheet, urls, file, encoding, options, settings))
    statuses: Counter[str] = Counter()
    jobs: Spool[dict[str, object]] = Spool()
    with Ledger(db, config=settings) as ledger:
        store = context_of(ledger).store
        receipts = enqueue_checked(store, settings, (checked for _, checked in storing))
        for (line, _), receipt in zip(rows, receipts, strict=True):
            job, status, reason = receipt.job, receipt.status, receipt.reason
            statuses[status] += 1
            if status != "queued":
                problems = sheet.rejected if status == "refused" else sheet.duplicates
                problems.append(Problem(line, f"{job.url}: {reason}"))
            if json:
                said = {"status": status, "reason": reason, "replaced": receipt.replaced}
                jobs.append(job_json(job) | said)
            elif not file:
                when = f"; runs at {iso(receipt.run_at, 'seconds')}" if receipt.run_at else ""
                say(f"{status} {job.url}: {reason}{when}")
    queued, merged, rejected = statuses["queued"], len(sheet.duplicates), len(sheet.rejected)
    if json:
        print_long_json(
            {
                "queued": queued,
                "merged": merged,
                "rejected": rejected,
                "throttled": statuses["throttled"],
                "notes": sheet.notes,
            },
            {"duplicates": sheet.duplicates, "rejections": sheet.rejected, "jobs": jobs},
        )
    elif file:
        _list_problems("duplicate", sheet.duplicates, _LINES_SHOWN)
        _list_problems("rejected", sheet.rejected, None)
        say(f"{queued:,} imported, {merged:,} duplicate, {rejected:,} rejected", "bold")


def check(
    urls: Urls = None,
    kind: Kind = None,
    file: FromFile = None,
    encoding: Encoding = None,
    timeout: Annotated[
        str, typer.Option(metavar="DURATION", help="The time limit for each request.")
    ] = "30s",
    concurrency: Concurrency = 16,
    config: ConfigFile = None,
    json: Json = False,
) -> None:
    """Probe each URL once with a GET, storing nothing. Exit 1 if any is unhealthy."""
    from retryledger.adapters.config.settings import load_config
    from retryledger.adapters.logger import logger
    from retryledger.cli import url_check
    from retryledger.cli.output import print_json, print_table, say
    from retryledger.domain.time import seconds
    from retryledger.services.enqueueing.bulk_enqueue import Sheet

    settings, sheet = load_config(config), Sheet()
    rows = _gather(sheet, urls, file, encoding, {"kind": kind}, settings)
    logger.disabled = True  # the report says all that the worker's log would
    requests = [checked.request for _, checked in rows]
    found = url_check.check(requests, settings, seconds(timeout), concurrency)
    healthy = sum(health.healthy for health in found)
    if json:
        counts = {"healthy": healthy, "unhealthy": len(found) - healthy}
        print_json(counts | {"results": found, "rejections": list(sheet.rejected)})
    else:
        table = (
            (h.outcome, h.status, round((h.duration or 0) * 1000), h.url, h.detail) for h in found
        )
        print_table(("outcome", "status", "ms", "url", ""), table)
        _list_problems("rejected", sheet.rejected, None)
        say(f"{healthy:,} of {len(found):,} healthy", "bold")
    if healthy < len(found) or sheet.rejected:
        raise typer.Exit(1)


def _gather(
    sheet: "Sheet",
    urls: list[str] | None,
    file: str | None,
    encoding: str | None,
    options: dict[str, Any],
    config: "Config",
) -> "Iterator[tuple[int | None, Checked]]":
    """A bad URL among the arguments stops the command; a bad row in a file is only reported."""
    from itertools import chain

    from retryledger.cli.output import warn
    from retryledger.domain.errors import InvalidInput
    from retryledger.services.enqueueing import job_requests

    if not urls and not file:
        raise InvalidInput("give at least one URL, or --from FILE")
    defaults = {name: value for name, value in options.items() if value is not None}
    typed = [
        (None, job_requests.check(job_requests.Request(url, **defaults), config))
        for url in urls or ()
    ]
    if file:
        sheet.read(file, encoding)
    for note in sheet.notes:
        warn(note)
    rows: Iterator[tuple[int | None, Checked]] = chain(typed, sheet.requests(defaults, config))
    if (first := next(rows, None)) is None:
        worst = min(sheet.rejected, key=lambda problem: problem.line or 0, default=None)
        why = f"; line {worst.line}: {worst.reason}" if worst else ""
        raise InvalidInput(f"{file} holds no usable job{why}")
    return chain([first], rows)


def _list_problems(label: str, problems: "Spool[Problem]", most: int | None) -> None:
    from heapq import nsmallest

    from retryledger.cli.output import say

    for problem in nsmallest(most or len(problems), problems, key=lambda it: it.line or 0):
        say(f"{label}{f', line {problem.line}' if problem.line else ''}: {problem.reason}")
    if most and len(problems) > most:
        say(f"... and {len(problems) - most:,} more (--json lists them)")
