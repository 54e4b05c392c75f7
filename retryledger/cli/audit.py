"""`audit`."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from retryledger.cli import findings
from retryledger.cli.options import DEFAULT_DB, ConfigFile, Db, Json, PolicyName

if TYPE_CHECKING:
    from retryledger.projections.audit.questions import Scope
    from retryledger.projections.loops.analysis import Analysis
    from retryledger.projections.loops.thresholds import Thresholds
    from retryledger.services.context import Context


Many = list[str] | None


def _only(metavar: str, what: str) -> Any:
    return typer.Option(metavar=metavar, help=f"Only {what}.")


def _time(help: str) -> Any:
    return typer.Option(metavar="TIME", help=f"{help} A date, ISO 8601, or an age like 24h.")


def audit(
    top: Annotated[
        int | None,
        typer.Option(
            min=0,
            metavar="N",
            help="How many groups to list. Default: 20, but all of them in CSV or when grouping "
            "by time alone.",
        ),
    ] = None,
    since: Annotated[str | None, _time("Count from this time on.")] = None,
    until: Annotated[str | None, _time("Count only what came before this time.")] = None,
    timezone: Annotated[
        str,
        typer.Option(
            metavar="ZONE",
            help="Such as Europe/Paris. Days, hours and times without an offset are in it.",
        ),
    ] = "UTC",
    by: Annotated[
        Many,
        typer.Option(
            metavar="FIELDS",
            help="Group by any of these, with commas between: url (the default), route, prefix, "
            "job, host, endpoint, kind, tag, client, user, site, method, outcome, status, "
            "status_class, day, hour.",
        ),
    ] = None,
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
    rows: Annotated[
        bool,
        typer.Option(
            "--rows", help="Print each submission as CSV, or with --json as one object a line."
        ),
    ] = False,
    quota: Annotated[
        str | None,
        typer.Option(
            metavar="N/WINDOW",
            help="Exit 1 if a URL was submitted over N times in any WINDOW, as in 24/24h.",
        ),
    ] = None,
    compare: Annotated[str | None, _time("Compare before and after this time.")] = None,
    csv: Annotated[
        bool, typer.Option("--csv", help="Print the groups, or the URLs over --quota, as CSV.")
    ] = False,
    loops: Annotated[bool, typer.Option("--loops", help="Find and explain loops too.")] = False,
    html: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Also write an incident report.")
    ] = None,
    fail_on_loop: findings.FailOnLoop = False,
    policy: PolicyName = None,
    loop_failures: findings.LoopFailures = None,
    loop_gap: findings.LoopGap = None,
    loop_daily_failures: findings.LoopDailyFailures = None,
    loop_daily_successes: findings.LoopDailySuccesses = None,
    merge_clients: findings.MergeClients = False,
    db: Db = DEFAULT_DB,
    config: ConfigFile = None,
    json: Json = False,
) -> None:
    """Count what was sent, by workers and guarded clients or in imported logs.

    A submission must match every filter. Repeat a filter to mean any of its values.
    """
    from contextlib import closing
    from datetime import UTC, datetime

    from retryledger.adapters.config.settings import load_config
    from retryledger.adapters.store.queries.audit import map_into_memory
    from retryledger.adapters.store.store import Store
    from retryledger.cli import audit_output
    from retryledger.cli.output import print_json, say, warn
    from retryledger.domain.errors import InvalidInput
    from retryledger.domain.time import read_moment
    from retryledger.projections.audit.questions import groupings
    from retryledger.services.auditing import audit
    from retryledger.services.context import Context

    loops, fields = loops or fail_on_loop, groupings(by or "url")
    if top is None:  # a series in time with its quiet hours missing would mislead
        top = sys.maxsize if csv or {"day", "hour"}.issuperset(fields) else 20
    if csv and (json or loops):
        raise InvalidInput("--csv prints one table alone; leave out --json and --loops")
    if rows and (loops or html or quota or compare):
        raise InvalidInput("--rows prints the submissions alone; ask for the rest separately")
    filters = audit.Filters(
        url=url, route=route, prefix=prefix, host=host, kind=kind, tag=tag, client=client,
        user=user, site=site, method=method, outcome=outcome, status=status, timezone=timezone,
    )  # fmt: skip
    thresholds = analysis = None
    if loops or html:
        thresholds = findings.thresholds_from(
            loop_failures, loop_gap, loop_daily_failures, loop_daily_successes, merge_clients
        )
    zone, now = audit.zone_of(filters), datetime.now(UTC)
    start, end, moment = (
        None if text is None else read_moment(text, now, zone) for text in (since, until, compare)
    )
    if start and start == end:
        raise InvalidInput("--until is not counted, so this period is empty; name a later time")
    period = " ".join(
        f"{word} {at.astimezone(zone):%Y-%m-%d %H:%M:%S %Z}"
        for word, at in (("from", start), ("up to", end))
        if at
    )
    settings = load_config(config)
    # A Ledger would load the HTTP client, which takes as long as a filtered audit does.
    with closing(Store(db, create=False)) as store:
        context = Context(store, settings)
        scope = audit.scope_for(context, start, end, filters)
        if rows:
            audit_output.print_rows(audit.pages(context, start, end, **filters), json)
            for note in audit.without_rows(context, scope):
                warn(note, "note")
            return
        store.read(lambda t: map_into_memory(t.session))
        if html:
            from retryledger.services.logs.html_report import check_destination

            check_destination(html, [context.store.backend.name, config, policy])
        found = audit.count(
            context, since=start, until=end, by=fields, top=top, quota=quota, compare=moment,
            **filters,
        )  # fmt: skip
        if thresholds:
            analysed = _diagnose(context, scope, thresholds, policy, html, top, period)
            analysis = analysed if loops else None

    if json:
        print_json(audit_output.as_json(found) | (analysis.summary() if analysis else {}))
    elif csv:
        audit_output.print_as_csv(found, fields)
    else:
        audit_output.print_audit(
            found, fields, quota, top, period=period, filtered=bool(scope.filters)
        )
        if analysis:
            say()
            findings.print_verdicts(analysis, found.submissions - found.purged, top)
            for warning in analysis.warnings:
                warn(warning)
    if found.over_quota or (fail_on_loop and analysis and (analysis.loops or analysis.storms)):
        raise typer.Exit(1)


def _diagnose(
    context: "Context",
    scope: "Scope",
    thresholds: "Thresholds",
    policy: str | None,
    html: Path | None,
    top: int,
    period: str,
) -> "Analysis":
    from dataclasses import replace

    from retryledger.adapters.config.settings import load_policy
    from retryledger.adapters.store.queries.audit import submissions, within
    from retryledger.cli.output import warn
    from retryledger.projections.loops.analysis import analyse
    from retryledger.projections.loops.frames import frame_of
    from retryledger.services.auditing.auditor import unseen_by
    from retryledger.services.logs.html_report import write_report

    config = context.config
    frame, unseen = context.store.read(
        lambda t: (
            frame_of(submissions(t.session, within(t.session, scope))),
            unseen_by("the search for loops", t.session, scope),
        )
    )
    chosen = load_policy(policy) if policy else config.policy_for()
    own = None if policy else {kind: config.policy_for(kind) for kind in config.kinds}
    analysis = analyse(frame, chosen, thresholds, by_kind=own)
    analysis = replace(analysis, warnings=(*analysis.warnings, *unseen))
    if html:
        notes = [f"Only submissions {period} are counted."] if period else []
        notes += [
            f"Only submissions whose {name} is {' or '.join(getattr(scope, name))} are counted."
            for name in scope.filters
        ]
        sources = [context.store.backend.name]
        write_report(html, frame, analysis, sources=sources, top=top, notes=notes, policy=chosen)
        warn(f"the report is in {html}", "written")
    return analysis
