"""`retryledger replay`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from retryledger.cli import findings
from retryledger.cli.options import ConfigFile, Json, PolicyName, Top


def _value(metavar: str, help: str, *names: str) -> Any:
    return typer.Option(*names, metavar=metavar, help=help, show_default=False)


def replay(
    logs: Annotated[
        list[str],
        typer.Argument(metavar="LOG...", help="Log files, compressed or not; - is standard input."),
    ],
    policy: PolicyName = None,
    config: ConfigFile = None,
    top: Top = 10,
    json: Json = False,
    every_job: Annotated[
        bool, typer.Option("--all", help="Simulate every job, not only the loops.")
    ] = False,
    fail_on_loop: findings.FailOnLoop = False,
    html: Annotated[Path | None, _value("FILE", "Also write an incident report.")] = None,
    scenario: Annotated[Path | None, _value("FILE", "Write one loop as a scenario.")] = None,
    loop: Annotated[int | None, _value("N", "Which loop to write. Default: the first.")] = None,
    db: Annotated[str | None, _value("DB", "Also store the submissions in this ledger.")] = None,
    source: Annotated[
        str, _value("NAME", "With --db: keeps identical lines of different servers apart.")
    ] = "",
    show_secrets: Annotated[
        bool, typer.Option("--show-secrets", help="Print URLs unmasked. They are never stored so.")
    ] = False,
    format: Annotated[
        str | None,
        _value(
            "FORMAT",
            "combined, alb, traefik, caddy, har, httpx, urllib3, logfmt, app, json, csv, "
            "rapidload, source-monitor or retryledger. Default: detected.",
        ),
    ] = None,
    pattern: Annotated[
        str | None, _value("REGEX", "Read lines by named groups: url or id, time, status, ...")
    ] = None,
    column: Annotated[
        list[str] | None, _value("FIELD=NAME", "The CSV column or JSON path that holds a field.")
    ] = None,
    method: Annotated[str | None, _value("METHOD", "The method, where none is logged.")] = None,
    timezone: Annotated[
        str | None, _value("ZONE", "The zone of times that have none. Default: UTC.")
    ] = None,
    date_order: Annotated[str | None, _value("ORDER", "For 01/02/24: dmy, mdy or ymd.")] = None,
    year: Annotated[int | None, _value("YEAR", "The first line's year, if none is logged.")] = None,
    key: Annotated[
        list[str] | None, _value("FIELD,...", "The fields that tell jobs apart. Default: url.")
    ] = None,
    url_in: Annotated[
        str | None, _value("NAME", "The payload field or query parameter with the job's URL.")
    ] = None,
    ignore_param: Annotated[
        list[str] | None, _value("NAME,...", "Query parameters that do not change the job.")
    ] = None,
    ignore_query: Annotated[
        bool, typer.Option("--ignore-query", help="Ignore the whole query.")
    ] = False,
    fold_slash: Annotated[
        bool, typer.Option("--fold-slash", help="Take /a/ and /a as one URL.")
    ] = False,
    loop_failures: findings.LoopFailures = None,
    loop_gap: findings.LoopGap = None,
    loop_daily_failures: findings.LoopDailyFailures = None,
    loop_daily_successes: findings.LoopDailySuccesses = None,
    merge_clients: findings.MergeClients = False,
) -> None:
    """Find the loops in logs, and what a policy would have sent instead."""
    from retryledger.adapters.config.settings import load_config, load_policy
    from retryledger.adapters.logs.options import ReadOptions
    from retryledger.cli import replay_steps as steps
    from retryledger.cli.output import warn
    from retryledger.domain.errors import InvalidInput
    from retryledger.services.log_replay import investigate

    if loop is not None and scenario is None:
        raise InvalidInput("--loop picks the loop for --scenario FILE, which is missing")
    if source and db is None:
        raise InvalidInput("--source labels an import, so it needs --db")
    if html:
        from retryledger.services.html_report import check_destination, write_replay

        check_destination(html, [*logs, db, config, policy])
    options = ReadOptions(
        format=format and format.lower(),
        pattern=pattern,
        columns=steps.pairs(column),
        method=method,
        timezone=timezone,
        date_order=date_order,
        year=year,
        key=steps.listed(key),
        url_in=url_in,
        ignore_params=steps.listed(ignore_param),
        ignore_query=ignore_query,
        fold_slash=fold_slash,
    )
    thresholds = findings.thresholds_from(
        loop_failures, loop_gap, loop_daily_failures, loop_daily_successes, merge_clients
    )
    chosen = load_config(config).policy_for() if policy is None else load_policy(policy)
    with steps.progress("Reading", steps.size_of(logs)) as advance:
        found = investigate(
            logs, options, chosen, thresholds, top=top, every_job=every_job, advance=advance
        )
    if html:
        write_replay(html, found, logs, top)
        warn(f"the report is in {html}", "written")
    # In CI, a healthy log is a pass and not a missing scenario.
    if scenario is not None and (found.cases or not fail_on_loop):
        steps.write_loop(found, 1 if loop is None else loop, scenario, logs)
    imported = None if db is None else steps.store(found, db, source)
    steps.report(found.with_secrets() if show_secrets else found.replay, imported, top, json)
    if fail_on_loop and found.cases:
        raise typer.Exit(1)
