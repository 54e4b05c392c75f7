"""`enqueue` and `check`."""

import gc
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from heapq import nsmallest
from itertools import tee
from typing import Annotated, Any

import typer

from retryledger.adapters.config.settings import load_config
from retryledger.adapters.files.job_fields import headers_of
from retryledger.adapters.files.spool import Spool
from retryledger.adapters.logger import logger
from retryledger.cli import options, url_check
from retryledger.cli.groups import OptionGroup
from retryledger.cli.inputs import moment
from retryledger.cli.jobs import job_json, runs_at
from retryledger.cli.options import DEFAULT_DB, ConfigFile, Db, Json, Key, Kind, flag, value
from retryledger.cli.output import print_json, print_long_json, print_table, say, warn
from retryledger.domain.errors import InvalidInput
from retryledger.domain.time import seconds
from retryledger.ledger import Ledger
from retryledger.services.context import context_of
from retryledger.services.enqueueing.bulk_enqueue import Problem, Sheet
from retryledger.services.enqueueing.enqueue import enqueue_checked

_LINES_SHOWN = 20
_TRIGGERS = (
    "Why an existing job is asked for again: change (its content changed), auto (your code found "
    "its result missing or bad) or explicit (an operator wants it sent). Default: change."
)

Text = str | None


def _sheet(
    urls: Annotated[list[str] | None, options.argument("URL")] = None,
    file: Annotated[
        Text, value("FILE", "A URL list, CSV, JSON Lines or OPML; - is stdin.", "--from")
    ] = None,
    encoding: options.Encoding = None,
) -> Sheet:
    sheet = Sheet(urls or (), file, encoding)
    for note in sheet.notes:
        warn(note)
    return sheet


def _fields(
    kind: Kind = None,
    key: Key = None,
    body: Annotated[Text, value("BODY", "The body to send.", "--data")] = None,
    content_type: Annotated[
        Text, value("TYPE", "The body's type. Default: application/json for JSON.")
    ] = None,
    headers: Annotated[
        list[str] | None,
        value('"NAME: VALUE"', "A header to send. It may be repeated.", "--header"),
    ] = None,
    method: Annotated[Text, value("METHOD", "Default: POST with a body, else GET.")] = None,
    delay: Annotated[Text, value("DURATION", "Do not send for this long.")] = None,
    at: Annotated[Text, value("TIME", "Do not send before this time, in ISO 8601.")] = None,
    tag: Annotated[Text, value("TAG", "The job's tag, such as a customer.")] = None,
    priority: Annotated[
        int | None, value("N", "Among jobs that are due, a higher one goes first.")
    ] = None,
    ordering_key: Annotated[
        Text, value("KEY", "Jobs with the same one go one at a time, in order.")
    ] = None,
    trigger: Annotated[Text, value("NAME", _TRIGGERS)] = None,
    force: Annotated[
        bool, flag("--force", "With --trigger explicit, bypass the budget and a Retry-After.")
    ] = False,
    if_new: Annotated[bool, flag("--if-new", "Leave existing jobs alone.")] = False,
) -> dict[str, Any]:
    """The options that were given, as the arguments of a Request."""
    fields = locals() | {"headers": headers and headers_of(headers), "at": moment(at, ages=False)}
    return {
        name: given for name, given in fields.items() if given is not None and given is not False
    }


Jobs = Annotated[Sheet, OptionGroup(_sheet)]


def enqueue(
    sheet: Jobs,
    fields: Annotated[dict[str, Any], OptionGroup(_fields)],
    db: Db = DEFAULT_DB,
    config: ConfigFile = None,
    json: Json = False,
) -> None:
    """Store jobs for a worker to send."""
    if "key" in fields and (sheet.file or len(sheet.urls) > 1):
        raise InvalidInput("a key names one job, so --key goes with one URL")
    settings, statuses, jobs = load_config(config), Counter[str](), Spool[object]()
    rows, storing = tee(sheet.requests(fields, settings))
    with Ledger(db, config=settings) as ledger, _collecting_rarely():
        store = context_of(ledger).store
        receipts = enqueue_checked(store, settings, (asked for _, asked in storing))
        for (line, _), receipt in zip(rows, receipts, strict=True):
            job, status, reason = receipt.job, receipt.status, receipt.reason
            statuses[status] += 1
            if status != "queued":
                problems = sheet.rejected if status == "refused" else sheet.duplicates
                problems.append(Problem(line, f"{job.url}: {reason}"))
            if json:
                said = {"status": status, "reason": reason, "replaced": receipt.replaced}
                jobs.append(job_json(job) | said)
            elif not sheet.file:
                say(f"{status} {job.url}: {reason}{runs_at(receipt)}")
    queued, merged, rejected = statuses["queued"], len(sheet.duplicates), len(sheet.rejected)
    if json:
        counts = {"queued": queued, "merged": merged, "rejected": rejected}
        head = counts | {"throttled": statuses["throttled"], "notes": sheet.notes}
        print_long_json(head, duplicates=sheet.duplicates, rejections=sheet.rejected, jobs=jobs)
    elif sheet.file:
        _list_problems("duplicate", sheet.duplicates, _LINES_SHOWN)
        _list_problems("rejected", sheet.rejected, rejected)
        say(f"{queued:,} imported, {merged:,} duplicate, {rejected:,} rejected", "bold")


def check(
    sheet: Jobs,
    kind: Kind = None,
    timeout: Annotated[str, value("DURATION", "The time limit for each request.")] = "30s",
    concurrency: options.Concurrency = 16,
    config: ConfigFile = None,
    json: Json = False,
) -> None:
    """Probe each URL once with a GET, storing nothing. Exit 1 if any is unhealthy."""
    settings = load_config(config)
    requests = [asked for _, asked in sheet.requests(_fields(kind), settings)]
    logger.disabled = True  # the report says all that the worker's log would
    found = url_check.check(requests, settings, seconds(timeout), concurrency)
    healthy = sum(health.healthy for health in found)
    if json:
        counts = {"healthy": healthy, "unhealthy": len(found) - healthy}
        print_json(counts | {"results": found, "rejections": list(sheet.rejected)})
    else:
        rows = (
            (h.outcome, h.status, round((h.duration or 0) * 1e3), h.url, h.detail) for h in found
        )
        print_table(("outcome", "status", "ms", "url", ""), rows)
        _list_problems("rejected", sheet.rejected, len(sheet.rejected))
        say(f"{healthy:,} of {len(found):,} healthy", "bold")
    if healthy < len(found) or sheet.rejected:
        raise typer.Exit(1)


@contextmanager
def _collecting_rarely() -> Iterator[None]:
    """A commit's objects are freed together, and looking for cycles in them took a tenth longer."""
    before = gc.get_threshold()
    gc.set_threshold(1_000_000)
    try:
        yield
    finally:
        gc.set_threshold(*before)


def _list_problems(label: str, problems: Spool[Problem], most: int) -> None:
    for problem in nsmallest(most, problems, key=lambda it: it.line or 0):
        say(f"{label}{f', line {problem.line}' if problem.line else ''}: {problem.reason}")
    if len(problems) > most:
        say(f"... and {len(problems) - most:,} more (--json lists them)")
