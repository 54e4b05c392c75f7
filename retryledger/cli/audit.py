"""`audit`."""

import sys
from contextlib import closing
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated, Any

import typer

from retryledger.adapters.config.settings import load_config
from retryledger.adapters.store.queries.audit import map_into_memory
from retryledger.adapters.store.store import Store
from retryledger.cli import audit_output, findings
from retryledger.cli.groups import OptionGroup
from retryledger.cli.options import DEFAULT_DB, ConfigFile, Db, Json, PolicyName
from retryledger.cli.output import print_json, say, warn
from retryledger.domain.errors import InvalidInput
from retryledger.domain.time import read_moment, zone_named
from retryledger.projections.audit.questions import GROUPINGS, TIMES, groupings
from retryledger.services.auditing import auditor
from retryledger.services.auditing.filters import Filters, scope_of
from retryledger.services.auditing.rows import notes_on, rows_of
from retryledger.services.context import Context

Many = list[str] | None


def _only(metavar: str, what: str) -> Any:
    return typer.Option(metavar=metavar, help=f"Only {what}.")


def _time(help: str) -> Any:
    return typer.Option(metavar="TIME", help=f"{help} A date, ISO 8601, or an age like 24h.")


def _filters(
    url: Annotated[Many, _only("URL", "this URL, or the job with this id")] = None,
    route: Annotated[Many, _only("ROUTE", "URLs of this shape, such as /orders/{id}")] = None,
    prefix: Annotated[Many, _only("TEXT", "URLs, or paths, that begin so")] = None,
    host: Annotated[Many, _only("HOST", "jobs of this host, and requests sent to it")] = None,
    kind: Annotated[Many, _only("KIND", "this kind")] = None,
    tag: Annotated[Many, _only("TAG", "jobs with this tag")] = None,
    client: Annotated[Many, _only("CLIENT", "this client, as a log named it")] = None,
    user: Annotated[Many, _only("USER", "this authenticated user, as a log named it")] = None,
    site: Annotated[Many, _only("FILE:LINE", "guarded calls from this line")] = None,
    method: Annotated[Many, _only("METHOD", "this HTTP method")] = None,
    outcome: Annotated[Many, _only("OUTCOME", "this outcome, such as timeout")] = None,
    status: Annotated[Many, _only("STATUS", "this HTTP status, or a class such as 5xx")] = None,
) -> Filters:
    return Filters(
        url=url, route=route, prefix=prefix, host=host, kind=kind, tag=tag, client=client,
        user=user, site=site, method=method, outcome=outcome, status=status,
    )  # fmt: skip


Top = Annotated[
    int | None,
    typer.Option(
        min=0,
        metavar="N",
        help="How many groups to list. Default: 20, but all in CSV or by time alone.",
    ),
]
Zone = Annotated[
    str,
    typer.Option(
        metavar="ZONE", help="Such as Europe/Paris. Days, hours and times with no offset are in it."
    ),
]
By = Annotated[
    Many,
    typer.Option(
        metavar="FIELDS",
        help=f"Group by any of these, with commas between: {', '.join(GROUPINGS)}. Default: url.",
    ),
]
Rows = Annotated[
    bool,
    typer.Option("--rows", help="Print each submission as CSV, or with --json one object a line."),
]
Quota = Annotated[
    str | None,
    typer.Option(
        metavar="N/WINDOW",
        help="Exit 1 if a URL was submitted over N times in any WINDOW, as in 24/24h.",
    ),
]
Csv = Annotated[
    bool, typer.Option("--csv", help="Print the groups, or the URLs over --quota, as CSV.")
]
Html = Annotated[Path | None, typer.Option(metavar="FILE", help="Also write an incident report.")]


def audit(
    top: Top = None,
    since: Annotated[str | None, _time("Count from this time on.")] = None,
    until: Annotated[str | None, _time("Count only what came before this time.")] = None,
    timezone: Zone = "UTC",
    by: By = None,
    *,
    filters: Annotated[Filters, OptionGroup(_filters)],
    rows: Rows = False,
    quota: Quota = None,
    compare: Annotated[str | None, _time("Compare before and after this time.")] = None,
    csv: Csv = False,
    loops: Annotated[bool, typer.Option("--loops", help="Find and explain loops too.")] = False,
    html: Html = None,
    fail_on_loop: findings.FailOnLoop = False,
    policy: PolicyName = None,
    thresholds: findings.Judging,
    db: Db = DEFAULT_DB,
    config: ConfigFile = None,
    json: Json = False,
) -> None:
    """Count what was sent, by workers and guarded clients or in imported logs.

    A submission must match every filter. Repeat a filter to mean any of its values.
    """
    loops, fields = loops or fail_on_loop, groupings(by or "url")
    if top is None:  # a series in time with its quiet hours missing would mislead
        top = sys.maxsize if csv or TIMES.issuperset(fields) else 20
    if csv and (json or loops):
        raise InvalidInput("--csv prints one table alone; leave out --json and --loops")
    if rows and (loops or html or quota or compare):
        raise InvalidInput("--rows prints the submissions alone; ask for the rest separately")
    zone, now = zone_named(timezone), datetime.now(UTC)
    start, end, moment = (
        None if text is None else read_moment(text, now, zone) for text in (since, until, compare)
    )
    if start and start == end:
        raise InvalidInput("--until is not counted, so this period is empty; name a later time")

    settings, analysis = load_config(config), None
    # A Ledger would load the HTTP client, which takes as long as a filtered audit does.
    with closing(Store(db, create=False)) as store:
        context = Context(store, settings)
        scope = scope_of(context, start, end, filters | {"timezone": zone})
        if rows:
            audit_output.print_rows(rows_of(context, scope), notes_on(context, scope), json)
            return
        store.read(lambda t: map_into_memory(t.session))
        found = auditor.answer(context, scope, fields, top, quota, moment)
        if loops or html:
            from retryledger.services.auditing.loops import find  # Polars is slow to load

            analysed = find(context, scope, thresholds, policy, report=html, top=top)
            analysis = analysed if loops else None
    if html:
        warn(f"the report is in {html}", "written")

    if json:
        print_json(audit_output.as_json(found) | (analysis.summary() if analysis else {}))
    elif csv:
        audit_output.print_as_csv(found, fields)
    else:
        audit_output.print_audit(found, scope, fields, quota, top)
        if analysis:
            from retryledger.cli.verdict_text import print_verdicts

            say()
            print_verdicts(analysis, found.submissions - found.purged, top)
            for warning in analysis.warnings:
                warn(warning)
    if found.over_quota or (fail_on_loop and analysis and (analysis.loops or analysis.storms)):
        raise typer.Exit(1)
