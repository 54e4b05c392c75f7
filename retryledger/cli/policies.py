"""`simulate` and `bound`."""

from pathlib import Path
from typing import Annotated

import typer

from retryledger.adapters.config.settings import load_config, load_policy
from retryledger.adapters.files.scenario_json import load_scenario, scenario_data, write_scenario
from retryledger.cli.options import ConfigFile, Json, PolicyName
from retryledger.cli.output import print_json, print_table, say, warn
from retryledger.domain.errors import InvalidInput
from retryledger.domain.policy import Policy, spelled_out
from retryledger.domain.simulation import simulator, worst_case
from retryledger.domain.simulation.scenario import Scenario, Turn
from retryledger.domain.text import plural
from retryledger.domain.time import spoken

KindPolicy = Annotated[
    str | None, typer.Option(metavar="KIND", help="Use this kind's policy from the configuration.")
]
Most = Annotated[
    int | None,
    typer.Option("--max", min=0, metavar="N", help="Exit 1 above N submissions in any 24 h."),
]

_COLUMNS = ("policy", "submissions", "most in 24 h", "loops", "ends", "given up", "delayed", "by")
_TURNS_SHOWN = 12


def simulate(
    scenario: Annotated[
        str,
        typer.Argument(
            metavar="SCENARIO",
            help="A file from `replay --scenario` or `bound --witness`, or a built-in name such as "
            "outage.",
        ),
    ],
    policy: Annotated[
        list[str] | None,
        typer.Option(metavar="POLICY", help="A preset or TOML file. Repeat it to compare."),
    ] = None,
    kind: KindPolicy = None,
    most: Most = None,
    fail_on_loop: Annotated[
        bool, typer.Option("--fail-on-loop", help="Exit 1 if any policy loops.")
    ] = False,
    config: ConfigFile = None,
    json: Json = False,
) -> None:
    """Run a scenario under one or more policies, side by side."""
    loaded = load_scenario(scenario)
    names = [name for given in policy or () for name in _policy_names(given)]
    policies = [_policy(name, kind, config) for name in names or [""]]
    runs = [simulator.simulate(loaded, each) for each in policies]
    loops = [_loops(loaded, each, run) for each, run in zip(policies, runs, strict=True)]
    if json:
        results = [vars(run) | {"loop": loop} for run, loop in zip(runs, loops, strict=True)]
        print_json({"url": loaded.url, "observed": loaded.observed, "results": results})
    else:
        say(_title(loaded), "bold")
        say()
        print_table(_COLUMNS, map(_run_row, runs, loops))
        say()
        for each in policies:
            say(f"{each.name}: {spelled_out(each)}.")
        if loaded.successes or loaded.jobs:
            say("Given up and delayed count the work that the real system got done.", "dim")
    if fail_on_loop and any(loops):
        warn("a policy loops", "failed")
        raise typer.Exit(1)
    if most is not None and any(run.peak > most for run in runs):
        warn(f"a policy makes more than {plural(most, 'submission')} in 24 h", "failed")
        raise typer.Exit(1)


def _title(scenario: Scenario) -> str:
    if scenario.note and not (scenario.phases and "url" in scenario.model_fields_set):
        return scenario.note
    jobs = f"{len(scenario.jobs):,} jobs such as " if scenario.jobs else ""
    seen = "" if scenario.observed is None else f"; {scenario.observed:,} submissions were observed"
    return f"{jobs}{scenario.url} over {spoken(scenario.duration)}{seen}"


def _run_row(run: simulator.Simulation, loops: bool) -> tuple[object, ...]:
    ends = f"{run.state}, pending" if run.pending else run.state
    cost = run.given_up, run.delayed, f"up to {spoken(run.delay)}" if run.delay else ""
    return run.policy, run.submissions, run.peak, "yes" if loops else "no", ends, *cost


def _loops(scenario: Scenario, policy: Policy, run: simulator.Simulation) -> bool:
    """Whether `replay` would call the run a loop, if its requests were POSTs."""
    # These load Polars, which `bound` does not need.
    from retryledger.projections.loops.analysis import analyse
    from retryledger.projections.loops.frames import frame_of
    from retryledger.projections.submission import SECOND, Submission

    if scenario.jobs:  # a storm is judged by the job that fails for longest
        longest = max(
            scenario.jobs, key=lambda job: (job.accepted_from or scenario.duration) - job.at
        )
        run = simulator.simulate(scenario.alone(longest), policy)
    job = Submission(0, "job", "job", "job", "POST", "", work="job", payload="same")
    # A time of zero stands for a log that has no times.
    rows = (job._replace(at=round((s.at + 1) * SECOND), outcome=s.outcome) for s in run.sends)
    return bool(analyse(frame_of(rows), None).loops)


def bound(
    policy: PolicyName = None,
    kind: KindPolicy = None,
    replies: Annotated[
        str | None,
        typer.Option(
            metavar="A,B",
            help="The replies that the server may give: ok, degraded, retry-after, stale (a "
            "closed connection), or failure classes such as http_5xx. Default: all.",
        ),
    ] = None,
    triggers: Annotated[
        str,
        typer.Option(
            metavar="A,B", help="How the job may be asked for again: change, auto or none."
        ),
    ] = "change,auto",
    most: Most = None,
    witness: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE", help="Write a scenario that reaches the bound, for `simulate`."
        ),
    ] = None,
    config: ConfigFile = None,
    json: Json = False,
) -> None:
    """Find the most submissions that one job can make in 24 h."""
    chosen = _policy(policy, kind, config)
    found = worst_case.bound(
        chosen,
        replies=worst_case.REPLIES if replies is None else _names(replies),
        triggers=[name for name in _names(triggers) if name != "none"],
    )
    if witness:
        write_scenario(found.witness, witness)
    if json:
        print_json(vars(found) | {"witness": scenario_data(found.witness)})
    else:
        _print_bound(found, chosen)
    if most is not None and (found.max_submissions is None or found.max_submissions > most):
        warn(f"the bound is above {most:,}", "failed")
        raise typer.Exit(1)


def _print_bound(found: worst_case.Bound, policy: Policy) -> None:
    assumptions = list(found.assumptions)
    if found.max_submissions is None:
        why = "nothing holds such a loop" if policy.guarded else "it can resend without waiting"
        say(f"The policy {found.policy} has no finite bound: {why}.", "bold")
    else:
        most = plural(found.max_submissions, "submission")
        promise = f"one job makes at most {most} in 24 h"
        if policy.guarded and not policy.count_successes:
            promise = f"a request that meets an outage makes at most {most} in 24 h"
        say(f"Under the policy {found.policy}, {promise}.", "bold")
        if policy.guarded and not policy.budget:  # what usual callers reach, which is far less
            say(assumptions.pop())
    turns = found.witness.turns
    print_table(("times", "reply", "then"), map(_turn_row, turns[:_TURNS_SHOWN]), "Witness")
    if len(turns) > _TURNS_SHOWN:
        say(f"... and {len(turns) - _TURNS_SHOWN:,} more; --witness FILE writes them all")
    say()
    say("Assumptions", "bold")
    for assumption in assumptions:
        say(f"- {assumption}")


def _turn_row(turn: Turn) -> tuple[int, str, str]:
    reply = turn.outcome + ("" if turn.retry_after is None else " with Retry-After")
    reply += " (stale)" * bool(turn.unsent) + f" ({turn.status})" * bool(turn.status)
    reply += {True: ", told to retry", False: ", told not to", None: ""}[turn.should_retry]
    then = [
        f"after {spoken(turn.wait)}" if turn.wait else "",
        turn.then or "",
        f"the next try is {spoken(turn.late)} late" if turn.late else "",
    ]
    return turn.times, reply, ", ".join(filter(None, then))


def _policy_names(given: str) -> list[str]:
    """Several may be given at once, unless the comma is part of a file's name."""
    return [given] if Path(given).exists() else given.split(",")


def _policy(name: str | None, kind: str | None, config: Path | None) -> Policy:
    if name and kind:
        raise InvalidInput("give --policy or --kind, not both")
    if name:
        return load_policy(name)
    settings = load_config(config)
    if kind and kind not in settings.kinds:
        raise InvalidInput(f"the configuration has no kind called {kind!r}")
    return settings.policy_for(kind)


def _names(text: str) -> list[str]:
    return [name.strip().lower() for name in text.split(",") if name.strip()]
