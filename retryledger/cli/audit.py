"""`audit`."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from retryledger.cli import findings, options
from retryledger.cli.options import DEFAULT_DB, ConfigFile, Db, Json, PolicyName

if TYPE_CHECKING:
    from retryledger.projections.audit.questions import Scope
    from retryledger.projections.loops.analysis import Analysis
    from retryledger.projections.loops.thresholds import Thresholds
    from retryledger.services.context import Context


def _only(metavar: str, what: str) -> Any:
    return typer.Option(metavar=metavar, help=f"Count only {what}.")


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
    since: Annotated[str | None, options.moment("Count from this time on.")] = None,
    until: Annotated[str | None, options.moment("Count only what came before this time.")] = None,
    by: Annotated[
        str,
        typer.Option(
            metavar="FIELDS",
            help="Group by any of these, with commas between: url, job, host, endpoint, kind, "
            "client, outcome, status, tag, day, hour.",
        ),
    ] = "url",
    url: Annotated[str | None, _only("URL", "this URL, or the job with this id")] = None,
    host: Annotated[str | None, _only("HOST", "jobs of this host, and requests sent to it")] = None,
    kind: Annotated[str | None, _only("KIND", "this kind")] = None,
    client: Annotated[str | None, _only("CLIENT", "this client, as a log named it")] = None,
    tag: Annotated[str | None, _only("TAG", "jobs with this tag")] = None,
    outcome: Annotated[str | None, _only("OUTCOME", "this outcome, such as timeout")] = None,
    status: Annotated[int | None, _only("N", "this HTTP status")] = None,
    quota: Annotated[
        str | None,
        typer.Option(
            metavar="N/WINDOW",
            help="Exit 1 if a URL was submitted over N times in any WINDOW, as in 24/24h.",
        ),
    ] = None,
    compare: Annotated[str | None, options.moment("Compare before and after this time.")] = None,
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
    """Count what was sent, by workers and guarded clients or in imported logs."""
    from contextlib import closing
    from datetime import UTC, datetime

    from retryledger.adapters.config.settings import load_config
    from retryledger.adapters.store.queries.audit import map_into_memory
    from retryledger.adapters.store.store import Store
    from retryledger.cli import audit_output
    from retryledger.cli.output import print_json, warn
    from retryledger.domain.errors import InvalidInput
    from retryledger.domain.time import read_moment
    from retryledger.projections.audit.questions import groupings
    from retryledger.services import audit
    from retryledger.services.context import Context

    loops, fields = loops or fail_on_loop, groupings(by)
    if top is None:  # a series in time with its quiet hours missing would mislead
        top = sys.maxsize if csv or {"day", "hour"}.issuperset(fields) else 20
    if csv and (json or loops):
        raise InvalidInput("--csv prints one table alone; leave out --json and --loops")
    thresholds = analysis = None
    if loops or html:
        thresholds = findings.thresholds_from(
            loop_failures, loop_gap, loop_daily_failures, loop_daily_successes, merge_clients
        )
    start, end, moment = (
        None if text is None else read_moment(text, datetime.now(UTC))
        for text in (since, until, compare)
    )
    settings = load_config(config)
    # A Ledger would load the HTTP client, which takes as long as a filtered audit does.
    with closing(Store(db, create=False)) as store:
        context = Context(store, settings)
        store.read(lambda t: map_into_memory(t.session))
        if html:
            from retryledger.services.html_report import check_destination

            check_destination(html, [context.store.backend.name, config, policy])
        scope = audit.scope_of(
            *(settings, start, end),
            url=url,
            host=host,
            kind=kind,
            client=client,
            tag=tag,
            outcome=outcome,
            status=status,
        )
        found = audit.ask(context, scope, fields, top, quota, moment)
        if thresholds:
            analysed = _diagnose(context, scope, thresholds, policy, html, top)
            analysis = analysed if loops else None

    if json:
        print_json(audit_output.as_json(found) | (analysis.summary() if analysis else {}))
    elif csv:
        audit_output.print_as_csv(found, fields)
    else:
        audit_output.print_audit(found, fields, quota, top, filtered=bool(scope.filters))
        if analysis:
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
) -> "Analysis":
    from dataclasses import replace

    from retryledger.adapters.config.settings import load_policy
    from retryledger.adapters.store.queries.audit import SqlReader
    from retryledger.cli.output import warn
    from retryledger.projections.audit.auditor import unseen_by
    from retryledger.projections.loops.analysis import analyse
    from retryledger.services.audit_frames import for_diagnosis
    from retryledger.services.html_report import write_report

    config = context.config
    frame, unseen = context.store.read(
        lambda t: (
            for_diagnosis(t.session, scope),
            unseen_by("the search for loops", SqlReader(t.session), scope),
        )
    )
    chosen = load_policy(policy) if policy else config.policy_for()
    own = None if policy else {kind: config.policy_for(kind) for kind in config.kinds}
    analysis = analyse(frame, chosen, thresholds, by_kind=own)
    analysis = replace(analysis, warnings=(*analysis.warnings, *unseen))
    if html:
        sources = [context.store.backend.name]
        write_report(html, frame, analysis, sources=sources, top=top, notes=_left_out(scope))
        warn(f"the report is in {html}", "written")
    return analysis


def _left_out(scope: "Scope") -> list[str]:
    from retryledger.domain.time import from_micros, iso

    notes = [
        f"Submissions {word} {iso(from_micros(at), 'seconds')} are left out."
        for word, at in (("before", scope.since), ("at or after", scope.until))
        if at is not None
    ]
    for name in scope.filters:
        value = scope.url[0] if scope.url and name == "url" else getattr(scope, name)
        notes.append(f"Only submissions whose {name} is {value} are counted.")
    return notes
