"""`audit`."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from retryledger.cli import findings, options
from retryledger.cli.options import DEFAULT_DB, ConfigFile, Db, Json, PolicyName

if TYPE_CHECKING:
    from datetime import datetime

    from retryledger.services.audit import Audit


def audit(
    top: Annotated[
        int | None,
        typer.Option(min=0, metavar="N", help="How many groups. Default: 20; in CSV, all."),
    ] = None,
    since: Annotated[str | None, options.moment("Count from then on.")] = None,
    until: Annotated[str | None, options.moment("Count up to, but not at, then.")] = None,
    by: Annotated[str, typer.Option(metavar="FIELD", help="url, job, host or kind.")] = "url",
    csv: Annotated[bool, typer.Option("--csv", help="Print the groups as CSV.")] = False,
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
    """Count what was sent, by the worker or in imported logs."""
    from typing import cast

    from retryledger.adapters.config.settings import load_policy
    from retryledger.cli.inputs import existing, moment
    from retryledger.cli.output import print_csv, print_json, warn
    from retryledger.domain.errors import InvalidInput
    from retryledger.services import audit
    from retryledger.services.context import context_of

    loops = loops or fail_on_loop
    top = (sys.maxsize if csv else 20) if top is None else top
    if csv and (json or loops):
        raise InvalidInput("--csv prints the groups alone; leave out --json and --loops")
    start, end, analysis = moment(since), moment(until), None
    thresholds = None
    if loops or html:
        thresholds = findings.thresholds_from(
            loop_failures, loop_gap, loop_daily_failures, loop_daily_successes, merge_clients
        )
    with existing(db, config) as ledger:
        if html:
            from retryledger.services.html_report import check_destination, write_report

            check_destination(html, [context_of(ledger).store.backend.name, config, policy])
        found = ledger.audit(since=start, until=end, by=cast(audit.Grouping, by), top=top)
        if thresholds:
            from retryledger.projections.loops.what_if import analyse

            frame = context_of(ledger).store.read(
                lambda t: audit.frame(t.session, audit.period(start, end))
            )
            chosen = load_policy(policy) if policy else ledger.config.policy_for()
            own = {kind: ledger.config.policy_for(kind) for kind in ledger.config.kinds}
            analysed = analyse(frame, chosen, thresholds, by_kind=None if policy else own)
            analysis = analysed if loops else None
            if html:
                name, notes = context_of(ledger).store.backend.name, _period(start, end)
                write_report(html, frame, analysed, sources=[name], top=top, notes=notes)
                warn(f"the report is in {html}", "written")

    columns = [by, *(["kind", "url"] if by == "job" else []), "submissions", "failures"]
    rows = [[getattr(group, name) for name in columns] for group in found.top]
    if json:
        more = ("loops", "what_if", "warnings") if analysis else ()
        print_json(vars(found) | {name: getattr(analysis, name) for name in more})
    elif csv:
        print_csv(columns, rows)
    else:
        _print_audit(found, columns, rows)
        if analysis:
            findings.print_findings(analysis.loops, analysis.what_if, top)
            for warning in analysis.warnings:
                warn(warning)
    if fail_on_loop and analysis and analysis.loops:
        raise typer.Exit(1)


def _period(start: "datetime | None", end: "datetime | None") -> list[str]:
    from retryledger.domain.time import iso

    limits = (("before", start), ("at or after", end))
    return [f"Submissions {word} {iso(at, 'seconds')} are left out." for word, at in limits if at]


def _print_audit(found: "Audit", columns: list[str], rows: list[list[object]]) -> None:
    from retryledger.cli.output import print_table, say
    from retryledger.domain.text import plural

    sent, urls = plural(found.submissions, "submission"), plural(found.urls, "URL")
    say(f"{sent} of {urls}; {found.repeat_share:.1%} were repeats", "bold")
    notes = (
        (found.imported, f"{found.imported:,} from imported logs"),
        (found.forced, f"{found.forced:,} forced"),
        (found.polls, f"also {plural(found.polls, 'poll')}"),
        (found.redirects, f"also {plural(found.redirects, 'redirect hop')}"),
    )
    if shown := [text for count, text in notes if count]:
        say("; ".join(shown))
    if rows:
        say()
        print_table(columns[-2:] + columns[:-2], [row[-2:] + row[:-2] for row in rows])
