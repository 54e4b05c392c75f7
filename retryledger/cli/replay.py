"""`retryledger replay`."""

import dataclasses
from pathlib import Path
from typing import Annotated

import typer

from retryledger.adapters.config.settings import load_config, load_policy
from retryledger.adapters.files.disk import REPORT, check_destination
from retryledger.cli import findings
from retryledger.cli import replay_steps as steps
from retryledger.cli.options import ConfigFile, Json, PolicyName, Top, flag, value
from retryledger.cli.output import warn
from retryledger.cli.replay_options import Logs, Period, Reading
from retryledger.domain.errors import InvalidInput
from retryledger.services.logs.log_replay import investigate

_NEEDS = {
    "--loop": "--scenario",
    "--storm": "--scenario",
    "--source": "--db",
    "--replace": "--db",
    "--metrics-port": "--follow",
    "--metrics-host": "--metrics-port",
}
_OF_A_WHOLE_LOG = {"--until", "--all", "--html", "--scenario", "--replace", "--show-secrets"}


def replay(
    logs: Logs,
    follow: Annotated[
        bool,
        typer.Option(
            "--follow", "-f", help="Keep reading, and report each loop as it starts and ends."
        ),
    ] = False,
    metrics_port: Annotated[
        int | None, value("N", "With --follow: serve Prometheus metrics here.", min=0, max=65_535)
    ] = None,
    metrics_host: Annotated[
        str | None, value("ADDRESS", "Where to serve metrics. Default: 127.0.0.1.")
    ] = None,
    policy: PolicyName = None,
    config: ConfigFile = None,
    top: Top = 10,
    json: Json = False,
    every_job: Annotated[bool, flag("--all", "Simulate every job, not only the loops.")] = False,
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
        bool, flag("--replace", "With --db: first take back earlier imports of these files.")
    ] = False,
    show_secrets: Annotated[
        bool, flag("--show-secrets", "Print URLs unmasked. Stored ones stay masked.")
    ] = False,
    *,
    period: Period,
    options: Reading,
    thresholds: findings.Judging,
) -> None:
    """Find the loops and retry storms in logs, and what a policy would have sent instead."""
    since, until = period
    _check_combination({
        "--follow": follow, "--metrics-port": metrics_port, "--metrics-host": metrics_host,
        "--until": until, "--all": every_job, "--html": html, "--scenario": scenario,
        "--loop": loop, "--storm": storm, "--db": db, "--source": source or None,
        "--replace": replace, "--show-secrets": show_secrets,
    })  # fmt: skip
    options = dataclasses.replace(options, true_times=(db, since, until) != (None, None, None))
    chosen = load_config(config).policy_for() if policy is None else load_policy(policy)
    # The store, the templates and the metrics are slow to import, and most replays need none.
    if follow:
        from retryledger.cli.replay_follow import keep_watch, note
        from retryledger.services.logs.log_watch import watching

        with watching(logs, options, chosen, thresholds, note, db, source, since) as watch:
            keep_watch(watch, json, fail_on_loop, metrics_host, metrics_port)
        raise typer.Exit(int(fail_on_loop and bool(watch.reported)))
    if html:
        from retryledger.services.logs.html_report import write_replay

        check_destination(html, REPORT)
    with steps.progress("Reading", steps.size_of(logs)) as advance:
        found = investigate(
            logs, options, chosen, thresholds,
            top=top, every_job=every_job, since=since, until=until, advance=advance,
        )  # fmt: skip
    if db is not None:
        from retryledger.services.logs.log_import import check_storable, import_log

        check_storable(found.log)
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
            imported = import_log(
                db, found.log, found.analysis, logs, label=source, replace=replace, advance=advance
            )
    steps.report(found.with_secrets() if show_secrets else found, imported, top, json, what_if)
    if fail_on_loop and looped:
        raise typer.Exit(1)


def _check_combination(values: dict[str, object]) -> None:
    given = {name for name, chosen in values.items() if chosen is not None and chosen is not False}
    for name, needed in _NEEDS.items():
        if name in given and needed not in given:
            raise InvalidInput(f"{name} needs {needed}")
    if given >= {"--loop", "--storm"}:
        raise InvalidInput("a scenario holds one loop or one storm; drop --loop or --storm")
    if "--follow" in given and (whole := given & _OF_A_WHOLE_LOG):
        raise InvalidInput(f"{min(whole)} is for a whole log, and does not go with --follow")
