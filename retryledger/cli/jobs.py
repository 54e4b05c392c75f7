"""`jobs`, `history` and `result`."""

import sys
from typing import TYPE_CHECKING, Annotated

import typer

from retryledger.cli import options
from retryledger.cli.options import (
    DEFAULT_DB,
    ActiveSince,
    ActiveUntil,
    ConfigFile,
    Db,
    Hosts,
    Json,
    Key,
    Kind,
    Kinds,
    States,
    Tags,
    Target,
)

if TYPE_CHECKING:
    from retryledger.domain.job import Job
    from retryledger.services.jobs.exchanges import Exchange
    from retryledger.services.jobs.history import History

_EVENTS_SHOWN = 50


def job_json(job: "Job") -> dict[str, object]:
    return {
        "id": job.id,
        "url": job.url,
        "kind": job.kind,
        "key": job.key,
        "tag": job.tag,
        "priority": job.priority,
        "ordering_key": job.ordering_key,
        "site": job.site,
        "state": job.state,
        "reason": job.reason,
        "run_at": job.run_at,
        "updated_at": job.updated_at,
        "submissions": job.submissions,
        "failures": job.failures,
        "lifetime": job.lifetime,
        "last_outcome": job.last_reply and job.last_reply.outcome,
        "follow_up": job.follow_up,
        "paused": job.paused,
        "cancelled": job.cancelled,
    }


def jobs(
    state: States = None,
    kind: Kinds = None,
    host: Hosts = None,
    tag: Tags = None,
    since: ActiveSince = None,
    until: ActiveUntil = None,
    limit: Annotated[
        int | None,
        typer.Option(min=0, metavar="N", help="How many to list. Default: 100; in JSON, all."),
    ] = None,
    offset: Annotated[int, typer.Option(min=0, metavar="N", help="How many to skip.")] = 0,
    db: Db = DEFAULT_DB,
    config: ConfigFile = None,
    json: Json = False,
) -> None:
    """List jobs, and count them by state."""
    from dataclasses import replace

    from retryledger.cli.inputs import existing, selection
    from retryledger.cli.output import print_json, print_table, say
    from retryledger.services.context import context_of
    from retryledger.services.jobs.history import holds

    limit = (sys.maxsize if json else 100) if limit is None else limit
    filters = {"state": state, "kind": kind, "host": host, "tag": tag}
    [select] = selection(None, True, **filters, since=since, until=until)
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
    url: Target,
    kind: Kind = None,
    key: Key = None,
    as_of: Annotated[str | None, options.moment("Show the job as it was at this time.")] = None,
    limit: Annotated[
        int | None,
        typer.Option(
            min=1, metavar="N", help="Show the latest N events. Default: 50; in JSON, all."
        ),
    ] = None,
    db: Db = DEFAULT_DB,
    config: ConfigFile = None,
    json: Json = False,
) -> None:
    """Show a job's events and episodes, and why it is waiting."""
    from retryledger.cli.inputs import existing, moment, target
    from retryledger.cli.output import print_json

    limit = limit or (None if json else _EVENTS_SHOWN)
    with existing(db, config) as ledger:
        found = ledger.history(target(url, kind, key), as_of=moment(as_of), limit=limit)
    if json:
        print_json(vars(found) | {"job": found.job and job_json(found.job)})
    else:
        _print_history(found, limit)


def _print_history(found: "History", limit: int | None) -> None:
    from retryledger.cli.output import print_table, say

    say(found.url, "bold")
    if job := found.job:
        named = {"kind": job.kind, "job": job.id, "tag": job.tag, "priority": job.priority}
        named["ordering key"] = job.ordering_key
        say("; ".join([job.state, *(f"{name} {it}" for name, it in named.items() if it)]))
    say(found.explanation)
    if found.events:
        title = (
            f"The latest {limit} events (see --limit)" if len(found.events) == limit else "Events"
        )
        rows = ((entry.version, entry.at, entry.type, entry.summary) for entry in found.events)
        print_table(("#", "at", "event", ""), rows, title)
    if found.episodes:
        print_table(
            ("#", "started", "submissions", "failures", "ending"),
            (
                (e.number, e.started_at, e.submissions, e.failures, e.ending or "still open")
                for e in found.episodes
            ),
            "Episodes",
        )
    if found.others:
        say()
        say(f"Other jobs match too; give an id to see one: {', '.join(found.others)}")


def result(
    url: Target,
    kind: Kind = None,
    key: Key = None,
    last_reply: Annotated[
        bool, typer.Option("--last-reply", help="Print the latest reply, even if it was a failure.")
    ] = False,
    attempt: Annotated[
        int | None,
        typer.Option(min=1, metavar="N", help="Print the reply to the job's Nth submission."),
    ] = None,
    sent: Annotated[
        bool,
        typer.Option("--sent", help="Print the request instead: the latest, or that of --attempt."),
    ] = False,
    db: Db = DEFAULT_DB,
    config: ConfigFile = None,
    json: Json = False,
) -> None:
    """Print the body of a job's latest successful reply, another reply, or what was sent."""
    from base64 import b64encode

    from retryledger.cli.inputs import existing, target
    from retryledger.cli.output import print_json, say, write
    from retryledger.domain.errors import NotFound
    from retryledger.domain.masking import mask, mask_text
    from retryledger.domain.text import plural

    with existing(db, config) as ledger:
        job = ledger.job(target(url, kind, key))
        if attempt or sent:
            number = attempt or job.submissions
            if not 1 <= number <= job.submissions:
                raise NotFound(f"the job has made {plural(job.submissions, 'submission')}")
            latest = ledger.exchanges(job, limit=job.submissions - number + 2)
            exchange = next(each for each in latest if each.number == number)
            if sent:
                _print_sent(exchange, json)
                return
            found, last_reply = exchange.result, True
        else:
            found = ledger.result(job, last_reply=last_reply)
    if found is None:
        hint = "" if last_reply else "; --last-reply shows a failure's"
        raise NotFound(f"the job has no stored reply body{hint}")
    if json:
        headers = {name: mask_text(value) for name, value in found.headers.items()}
        encoded = b64encode(found.body).decode()
        head = {
            "status": found.status,
            "url": found.url and mask(found.url, None),
            "headers": headers,
        }
        print_json(head | {"complete": found.complete, "text": found.text, "base64": encoded})
    elif sys.stdout.isatty():
        for line in found.text.splitlines():
            say(line.expandtabs())
    else:
        write(found.body)


def _print_sent(exchange: "Exchange", as_json: bool) -> None:
    from base64 import b64encode

    from retryledger.cli.output import print_json, say
    from retryledger.domain.errors import NotFound
    from retryledger.domain.masking import mask_header

    if exchange.headers is None:
        raise NotFound("what that submission sent is not stored, or was erased")
    headers = {"idempotency-key": exchange.idempotency_key}
    headers |= {name: mask_header(name, value) for name, value in exchange.headers.items()}
    body = exchange.body or b""
    text = body.decode(errors="replace")
    if as_json:
        request = {"at": exchange.at, "method": exchange.method, "url": exchange.url}
        print_json(request | {"headers": headers, "text": text, "base64": b64encode(body).decode()})
        return
    head = [f"{exchange.method} {exchange.url}", *(f"{n}: {v}" for n, v in headers.items())]
    for line in (*head, "", *text.splitlines()):
        say(line.expandtabs())
