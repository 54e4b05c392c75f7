"""`retryledger reproduce`."""

import signal
import sys
from typing import Annotated

import typer

from retryledger.adapters.files.scenario_json import load_scenario
from retryledger.cli.options import Json
from retryledger.cli.output import print_json, say, warn
from retryledger.domain.errors import InvalidInput
from retryledger.domain.outcomes import SUCCESSES
from retryledger.domain.simulation.scenario import Scenario
from retryledger.domain.text import plural
from retryledger.domain.time import seconds, spoken
from retryledger.services.reproducing.reproduce_command import reproduce_command
from retryledger.services.reproducing.reproduction import Reproduction

_INCONCLUSIVE = 3  # the exit code


def reproduce(
    scenario: Annotated[
        str,
        typer.Argument(
            metavar="SCENARIO",
            help="A file from `replay --scenario`, or outage, down, rate-limit, hang, drop or "
            "soft-limit.",
        ),
    ],
    command: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="-- COMMAND",
            help="Your client. It finds the server in RETRYLEDGER_URL, or in an argument {url}.",
            show_default=False,
        ),
    ] = None,
    most: Annotated[
        int | None,
        typer.Option(
            "--max", min=0, metavar="N", help="Above N requests, stop the client and exit 1."
        ),
    ] = None,
    timeout: Annotated[
        str, typer.Option(metavar="T", help="After this long, stop the client and exit 3.")
    ] = "60s",
    speed: Annotated[
        float,
        typer.Option(metavar="N", help="Play the scenario N times as fast."),
    ] = 1,
    json: Json = False,
) -> None:
    """Run your client against a local server that plays a scenario, and count its requests."""
    loaded = load_scenario(scenario)
    if not command or not command[0]:
        raise InvalidInput(f"name the client's command: reproduce {scenario} -- python client.py")
    try:
        limit = seconds(timeout)
    except InvalidInput as error:
        raise InvalidInput(f"--timeout: {error}") from None
    if not limit:
        raise InvalidInput("--timeout must be longer than 0 s")
    if not 1 <= speed <= 1e9:
        raise InvalidInput("--speed must be from 1 to 1e9")
    # The client has a session of its own, so it is ended only if our own ending is orderly.
    for name in ("SIGTERM", "SIGHUP"):
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), lambda number, _: sys.exit(128 + number))

    run = reproduce_command(loaded, command, most=most, timeout=limit, speed=speed)
    if json:
        fields = {
            name: value for name, value in vars(run).items() if name not in ("result", "error")
        }
        requests = [request._asdict() for request in run.requests]
        print_json(fields | {"requests": requests, "exit_code": run.result})
    else:
        _print(run)
    if run.ended == "timeout" and (recovery := _recovery(loaded)) > run.seconds * speed:
        warn(
            f"the server recovers after {spoken(recovery)}, which this run did not reach; "
            "raise --timeout or --speed",
            "note",
        )
    if run.ended == "max":
        warn(f"the client sent more than {plural(run.submissions - 1, 'request')}", "failed")
        raise typer.Exit(1)
    if run.inconclusive:
        unfinished = f"the client had not finished after {spoken(limit)}, and may send more"
        untested = "the client met no failure; use a scenario that fails from its start"
        warn(
            f"{unfinished}; raise --timeout" if run.ended == "timeout" else untested, "inconclusive"
        )
        raise typer.Exit(_INCONCLUSIVE)


def _print(run: Reproduction) -> None:
    say(run.summary, "bold")
    if run.estimate:
        say(f"The client seems to make {run.estimate}.")
    for finding in run.findings:
        say(f"  {finding.pattern.replace('_', ' ')}: {finding.evidence}")
        say(f"    fix: {finding.remedy}")
    if run.result:
        say(f"The command exited with {run.result}.")
    say("This is a measurement of one run, not a bound.", "dim")


def _recovery(scenario: Scenario) -> float:
    return min((each.at for each in scenario.phases if each.outcome in SUCCESSES), default=0)
