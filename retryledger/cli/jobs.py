"""`jobs`, `history` and `result`."""

import sys
from base64 import b64encode
from dataclasses import replace
from typing import Annotated

from retryledger.adapters.payloads import Result
from retryledger.cli import options
from retryledger.cli.inputs import Active, Filters, OneJob, existing, moment
from retryledger.cli.options import DEFAULT_DB, ConfigFile, Db, Json, flag, value
from retryledger.cli.output import print_json, print_table, say, write
from retryledger.domain.errors import NotFound
from retryledger.domain.job import Job
from retryledger.domain.masking import mask, mask_header, mask_text
from retryledger.domain.text import plural
from retryledger.domain.time import iso
from retryledger.ledger import Ledger
from retryledger.services.context import context_of
from retryledger.services.enqueueing.enqueue import Receipt
from retryledger.services.jobs.exchanges import Exchange
from retryledger.services.jobs.history import History, holds
from retryledger.services.lookup import Select

_JOBS_SHOWN = 100
_EVENTS_SHOWN = 50
_JSON_FIELDS = (
    *("id", "url", "kind", "key", "tag", "priority", "ordering_key", "site", "state", "reason"),
    *("run_at", "updated_at", "submissions", "failures", "lifetime"),
    *("follow_up", "paused", "cancelled"),
)


def job_json(job: Job) -> dict[str, object]:
    fields = {name: getattr(job, name) for name in _JSON_FIELDS}
    return fields | {"last_outcome": job.last_reply and job.last_reply.outcome}


def runs_at(receipt: Receipt) -> str:
    if receipt.run_at is None or receipt.status in ("skipped", "refused"):
        return ""
    return f"; runs at {iso(receipt.run_at, 'seconds')}"


def jobs(
    filters: Filters,
    active: Active,
    limit: Annotated[
        int | None, value("N", "How many to list. Default: 100; in JSON, all.", min=0)
    ] = None,
    offset: Annotated[int, value("N", "How many to skip.", min=0)] = 0,
    db: Db = DEFAULT_DB,
    config: ConfigFile = None,
    json: Json = False,
) -> None:
    """List jobs, and count them by state."""
    select = Select.of(**filters, **active)
    limit = (sys.maxsize if json else _JOBS_SHOWN) if limit is None else limit
    with existing(db, config) as ledger:
        found = ledger.jobs(select, limit=limit, offset=offset)
        counts = ledger.counts(replace(select, state=None))
        waits, paused = holds(context_of(ledger), found)
    total = sum(counts[name] for name in set(select.values("state") or counts))
    if json:
        listed = [job_json(job) | {"waits_for": waits.get(job.id)} for job in found]
        print_json({"counts": counts, "total": total, "paused": paused, "jobs": listed})
        return
    say(", ".join(f"{count:,} {name}" for name, count in counts.items()))
    for field, names in paused.items():
        if names:
            say(f"Paused {field}: {', '.join(names)}")
    if found:
        say()
        why = {job.id: "paused" if job.paused else job.reason for job in found} | waits
        print_table(
            ("id", "state", "sent", "next", "kind", "url", "why"),
            ((j.id[:8], j.state, j.submissions, j.run_at, j.kind, j.url, why[j.id]) for j in found),
        )
    if offset + len(found) < total:
        say(f"... and {total - offset - len(found):,} more (see --limit and --offset)")


def history(
    target: OneJob,
    as_of: Annotated[str | None, options.moment("Show the job as it was at this time.")] = None,
    limit: Annotated[
        int | None, value("N", "Show the latest N events. Default: 50; in JSON, all.", min=1)
    ] = None,
    db: Db = DEFAULT_DB,
    config: ConfigFile = None,
    json: Json = False,
) -> None:
    """Show a job's events and episodes, and why it is waiting."""
    limit = limit or (None if json else _EVENTS_SHOWN)
    with existing(db, config) as ledger:
        found = ledger.history(target, as_of=moment(as_of), limit=limit)
    if json:
        print_json(vars(found) | {"job": found.job and job_json(found.job)})
    else:
        _print_history(found, limit)


def _print_history(found: History, limit: int | None) -> None:
    say(found.url, "bold")
    if job := found.job:
        named = {"kind": job.kind, "job": job.id, "tag": job.tag, "priority": job.priority}
        named["ordering key"] = job.ordering_key
        say("; ".join([job.state, *(f"{name} {it}" for name, it in named.items() if it)]))
    say(found.explanation)
    if found.events:
        is_cut = len(found.events) == limit
        title = f"The latest {limit} events (see --limit)" if is_cut else "Events"
        rows = ((entry.version, entry.at, entry.type, entry.summary) for entry in found.events)
        print_table(("#", "at", "event", ""), rows, title)
    if found.episodes:
        episodes = (
            (e.number, e.started_at, e.submissions, e.failures, e.ending or "still open")
            for e in found.episodes
        )
        print_table(("#", "started", "submissions", "failures", "ending"), episodes, "Episodes")
    if found.others:
        say()
        say(f"Other jobs match too; give an id to see one: {', '.join(found.others)}")


def result(
    target: OneJob,
    last_reply: Annotated[
        bool, flag("--last-reply", "Print the latest reply, even if it was a failure.")
    ] = False,
    attempt: Annotated[
        int | None, value("N", "Print the reply to the job's Nth submission.", min=1)
    ] = None,
    sent: Annotated[
        bool, flag("--sent", "Print the request instead: the latest, or that of --attempt.")
    ] = False,
    db: Db = DEFAULT_DB,
    config: ConfigFile = None,
    json: Json = False,
) -> None:
    """Print the body of a job's latest successful reply, another reply, or what was sent."""
    with existing(db, config) as ledger:
        job = ledger.job(target)
        if sent:
            _print_sent(_exchange(ledger, job, attempt or job.submissions), json)
        elif attempt:
            _print_reply(_exchange(ledger, job, attempt).result, json)
        else:
            hint = "" if last_reply else "; --last-reply shows a failure's"
            _print_reply(ledger.result(job, last_reply=last_reply), json, hint)


def _exchange(ledger: Ledger, job: Job, number: int) -> Exchange:
    if not 1 <= number <= job.submissions:
        raise NotFound(f"the job has made {plural(job.submissions, 'submission')}")
    latest = ledger.exchanges(job, limit=job.submissions - number + 2)  # one may have just begun
    return next(each for each in latest if each.number == number)


def _print_reply(reply: Result | None, json: bool, hint: str = "") -> None:
    if reply is None:
        raise NotFound(f"the job has no stored reply body{hint}")
    if json:
        headers = {name: mask_text(text) for name, text in reply.headers.items()}
        head = {"status": reply.status, "url": reply.url and mask(reply.url, None)}
        body = {"text": reply.text, "base64": b64encode(reply.body).decode()}
        print_json(head | {"headers": headers, "complete": reply.complete} | body)
    elif sys.stdout.isatty():
        for line in reply.text.splitlines():
            say(line.expandtabs())
    else:
        write(reply.body)


def _print_sent(exchange: Exchange, json: bool) -> None:
    if exchange.headers is None:
        raise NotFound("what that submission sent is not stored, or was erased")
    headers = {"idempotency-key": exchange.idempotency_key}
    headers |= {name: mask_header(name, text) for name, text in exchange.headers.items()}
    body = exchange.body or b""
    text = body.decode(errors="replace")
    if json:
        request = {"at": exchange.at, "method": exchange.method, "url": exchange.url}
        print_json(request | {"headers": headers, "text": text, "base64": b64encode(body).decode()})
        return
    head = [f"{exchange.method} {exchange.url}", *(f"{n}: {v}" for n, v in headers.items())]
    for line in (*head, "", *text.splitlines()):
        say(line.expandtabs())
