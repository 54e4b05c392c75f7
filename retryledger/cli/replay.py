"""`retryledger replay`."""

import dataclasses
from pathlib import Path
from typing import Annotated

import typer

from retryledger.cli import findings
from retryledger.cli import replay_options as reading
from retryledger.cli.options import ConfigFile, Json, PolicyName, Top
from retryledger.cli.replay_options import value


def replay(
    logs: reading.Logs,
    follow: Annotated[
        bool,
        typer.Option(
            "--follow", "-f", help="Keep reading, and report each loop as it starts and ends."
        ),
    ] = False,
    metrics_port: Annotated[
        int | None,
        typer.Option(
            min=0, max=65_535, metavar="N", help="With --follow: serve Prometheus metrics here."
        ),
    ] = None,
    metrics_host: Annotated[
        str | None, value("ADDRESS", "Where to serve metrics. Default: 127.0.0.1.")
    ] = None,
    policy: PolicyName = None,
    config: ConfigFile = None,
    top: Top = 10,
    json: Json = False,
    every_job: Annotated[
        bool, typer.Option("--all", help="Simulate every job, not only the loops.")
    ] = False,
    fail_on_loop: findings.FailOnLoop = False,
    html: Annotated[Path | None, value("FILE", "Also write an incident report.")] = None,
    scenario: Annotated[
        Path | None, value("FILE", "Write one loop or storm as a scenario.")
    ] = None,
    loop: Annotated[int | None, value("N", "Which loop to write. Default: the first.")] = None,
    storm: Annotated[int | None, value("N", "Which storm to write, in place of a loop.")] = None,
    db: Annotated[str | None, value("DB", "Also store the submissions in this ledger.")] = None,
    source: Annotated[
        str, value("NAME", "With --db: name the server, to keep its lines apart from others'.")
    ] = "",
    replace: Annotated[
        bool,
        typer.Option(
            "--replace", help="With --db: first take back earlier imports of these files."
        ),
    ] = False,
    show_secrets: Annotated[
        bool, typer.Option("--show-secrets", help="Print URLs unmasked. Stored ones stay masked.")
    ] = False,
    *,
    period: reading.Period,
    options: reading.Reading,
    loop_failures: findings.LoopFailures = None,
    loop_gap: findings.LoopGap = None,
    loop_daily_failures: findings.LoopDailyFailures = None,
    loop_daily_successes: findings.LoopDailySuccesses = None,
    merge_clients: findings.MergeClients = False,
) -> None:
    """Find the loops and retry storms in logs, and what a policy would have sent instead."""
    from retryledger.adapters.config.settings import load_config, load_policy
    from retryledger.cli import replay_steps as steps
    from retryledger.cli.output import warn
    from retryledger.domain.errors import InvalidInput
    from retryledger.services.logs.log_replay import investigate

    since, until = period
    if (loop, storm) != (None, None) and scenario is None:
        raise InvalidInput("--loop and --storm pick what --scenario FILE writes, which is missing")
    if loop is not None and storm is not None:
        raise InvalidInput("a scenario holds one loop or one storm; drop --loop or --storm")
    if source and db is None:
        raise InvalidInput("--source labels an import, so it needs --db")
    if replace and db is None:
        raise InvalidInput("--replace corrects an import, so it needs --db")
    if metrics_port is not None and not follow:
        raise InvalidInput("--metrics-port needs --follow")
    if metrics_host is not None and metrics_port is None:
        raise InvalidInput("--metrics-host needs --metrics-port")
    of_a_whole_log = {
        "--until": until, "--all": every_job, "--html": html, "--scenario": scenario,
        "--replace": replace, "--show-secrets": show_secrets,
    }  # fmt: skip
    if follow and (given := [name for name, chosen in of_a_whole_log.items() if chosen]):
        raise InvalidInput(f"{given[0]} is for a whole log, and does not go with --follow")
    if html:
        from retryledger.services.logs.html_report import check_destination, write_replay

        check_destination(html, [*logs, db, config, policy])
    options = dataclasses.replace(options, true_times=(db, since, until) != (None, None, None))
    thresholds = findings.thresholds_from(
        loop_failures, loop_gap, loop_daily_failures, loop_daily_successes, merge_clients
    )
    chosen = load_config(config).policy_for() if policy is None else load_policy(policy)
    if follow:
        from retryledger.cli.replay_follow import keep_watch
        from retryledger.services.logs.log_watch import watching

        with watching(logs, options, chosen, thresholds, db, source, since) as watch:
            seen = keep_watch(watch, json, fail_on_loop, metrics_host, metrics_port)
        raise typer.Exit(int(seen and fail_on_loop))
    with steps.progress("Reading", steps.size_of(logs)) as advance:
        found = investigate(
            logs,
            options,
            chosen,
            thresholds,
            top=top,
            every_job=every_job,
            since=since,
            until=until,
            advance=advance,
        )
    if db is not None:
        from retryledger.services.logs import log_import

        log_import.check_storable(found.log)
    what_if = policy is not None or every_job
    if html:
        write_replay(html, found, logs, what_if)
        warn(f"the report is in {html}", "written")
    looped = found.replay.loops or found.replay.storms
    # In CI, a healthy log is a pass and not a missing scenario.
    if scenario is not None and (looped or not fail_on_loop):
        steps.save_scenario(found, loop, storm, scenario, logs)
    imported = None
    if db is not None:
        with steps.progress("Storing", found.frame.height) as advance:
            imported = log_import.import_log(
                db, found.log, found.analysis, logs, label=source, replace=replace, advance=advance
            )
    shown = found.with_secrets() if show_secrets else found
    steps.report(shown, imported, top, json, what_if)
    if fail_on_loop and looped:
        raise typer.Exit(1)
