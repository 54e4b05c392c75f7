"""`simulate` and `bound`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from retryledger.cli.options import ConfigFile, Json, PolicyName

if TYPE_CHECKING:
    from retryledger.domain.policy import Policy
    from retryledger.domain.simulation.scenario import Scenario
    from retryledger.domain.simulation.simulator import Simulation
    from retryledger.domain.simulation.worst_case import Bound

KindPolicy = Annotated[
    str | None, typer.Option(metavar="KIND", help="Use this kind's policy from the configuration.")
]
Most = Annotated[
    int | None,
    typer.Option("--max", min=0, metavar="N", help="Exit 1 above N submissions in any 24 h."),
]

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
    from retryledger.adapters.files.scenario_json import load_scenario
    from retryledger.cli.output import print_json, print_table, say
    from retryledger.domain.simulation import simulator
    from retryledger.domain.simulation.wording import spelled_out
    from retryledger.domain.time import spoken

    loaded = load_scenario(scenario)
    names = [
        n for given in policy or () for n in ([given] if Path(given).exists() else given.split(","))
    ]
    policies = [_policy(name, kind, config) for name in names or [""]]
    runs = [simulator.simulate(loaded, each) for each in policies]
    loops = [_loops(loaded, each, run) for each, run in zip(policies, runs, strict=True)]
    if json:
        results = [vars(run) | {"loop": loop} for run, loop in zip(runs, loops, strict=True)]
        print_json({"url": loaded.url, "observed": loaded.observed, "results": results})
    else:
        seen = "" if loaded.observed is None else f"; {loaded.observed:,} submissions were observed"
        jobs = f"{len(loaded.jobs):,} jobs such as " if loaded.jobs else ""
        title = f"{jobs}{loaded.url} over {spoken(loaded.duration)}{seen}"
        named = "url" in loaded.model_fields_set or not loaded.note
        say(title if loaded.phases and named else loaded.note, "bold")
        say()
        print_table(
            ("policy", "submissions", "most in 24 h", "loops", "ends", "given up", "delayed", "by"),
            (
                (
                    *(run.policy, run.submissions, run.peak, "yes" if loop else "no"),
                    f"{run.state}{', pending' if run.pending else ''}",
                    *(run.given_up, run.delayed, f"up to {spoken(run.delay)}" if run.delay else ""),
                )
                for run, loop in zip(runs, loops, strict=True)
            ),
        )
        say()
        for each in policies:
            say(f"{each.name}: {spelled_out(each)}.")
        say("Given up and delayed count the work that the real system got done.", "dim")
    if (fail_on_loop and any(loops)) or (most is not None and any(r.peak > most for r in runs)):
        raise typer.Exit(1)


def _loops(scenario: "Scenario", policy: "Policy", run: "Simulation") -> bool:
    """Whether `replay` would call the run a loop, if its requests were POSTs."""
    from retryledger.domain.simulation import simulator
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
    from retryledger.adapters.files.scenario_json import scenario_data, write_scenario
    from retryledger.cli.output import print_json, warn
    from retryledger.domain.simulation import worst_case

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


def _print_bound(found: "Bound", policy: "Policy") -> None:
    from retryledger.cli.output import print_table, say
    from retryledger.domain.text import plural
    from retryledger.domain.time import spoken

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
    turns, rows = found.witness.turns, []
    for turn in turns[:_TURNS_SHOWN]:
        reply = turn.outcome + ("" if turn.retry_after is None else " with Retry-After")
        reply += " (stale)" * bool(turn.unsent) + f" ({turn.status})" * bool(turn.status)
        reply += {True: ", told to retry", False: ", told not to", None: ""}[turn.should_retry]
        then = [
            f"after {spoken(turn.wait)}" if turn.wait else "",
            turn.then or "",
            f"the next try is {spoken(turn.late)} late" if turn.late else "",
        ]
        rows.append((turn.times, reply, ", ".join(filter(None, then))))
    print_table(("times", "reply", "then"), rows, "Witness")
    if len(turns) > _TURNS_SHOWN:
        say(f"... and {len(turns) - _TURNS_SHOWN:,} more; --witness FILE writes them all")
    say()
    say("Assumptions", "bold")
    for assumption in assumptions:
        say(f"- {assumption}")


def _policy(name: str | None, kind: str | None, config: Path | None) -> "Policy":
    from retryledger.adapters.config.settings import load_config, load_policy
    from retryledger.domain.errors import InvalidInput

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
