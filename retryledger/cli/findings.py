"""Loop thresholds as options, and loops as text, for every command that reports them."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated

import typer

if TYPE_CHECKING:
    from retryledger.projections.loops.summary import Incident, Verdicts
    from retryledger.projections.loops.thresholds import Thresholds
    from retryledger.projections.loops.verdicts import Finding, Loop, WhatIf

_MOST_ALIKE = 3
_NO_WHAT_IF = "none, because these may be many pieces of work"

LoopFailures = Annotated[
    int | None,
    typer.Option(
        min=2,
        metavar="N",
        help="Look for a loop after this many quick failures in a row. Default: 8.",
    ),
]
LoopGap = Annotated[
    str | None,
    typer.Option(
        metavar="DURATION",
        help="Failures are quick if their median gap is under this. Default: 10m.",
    ),
]
LoopDailyFailures = Annotated[
    int | None,
    typer.Option(
        min=1,
        metavar="N",
        help="Look for a loop above this many failures in a row in 24 h. Default: 24.",
    ),
]
LoopDailySuccesses = Annotated[
    int | None,
    typer.Option(
        min=1,
        metavar="N",
        help="Look for a loop above this many successful writes in 24 h. Default: 24.",
    ),
]
MergeClients = Annotated[
    bool, typer.Option("--merge-clients", help="Take all clients as one, such as a worker fleet.")
]
FailOnLoop = Annotated[
    bool, typer.Option("--fail-on-loop", help="Exit 1 if there is a loop or a storm.")
]


def thresholds_from(
    failures: int | None,
    gap: str | None,
    daily_failures: int | None,
    daily_successes: int | None,
    merge_clients: bool = False,
) -> "Thresholds":
    from retryledger.domain.time import seconds
    from retryledger.projections.loops.thresholds import Thresholds

    usual = Thresholds()
    return Thresholds(
        failures=failures or usual.failures,
        gap=usual.gap if gap is None else seconds(gap),
        daily_failures=daily_failures or usual.daily_failures,
        daily_successes=daily_successes or usual.daily_successes,
        per_client=not merge_clients,
    )


def print_verdicts(
    found: "Verdicts",
    submissions: int,
    top: int,
    advice: Sequence[str] = (),
    policy: str = "",
    timed: bool = True,
) -> None:
    """The `top` largest incidents, then the policy's saving and cost, and what was set aside.

    `advice` comes after the largest incident, so that it is on the first screen. `policy` spells
    out the one that was simulated.
    """
    from retryledger.cli.output import say
    from retryledger.projections.loops.summary import dismissals, headline, incidents

    every = incidents(found)
    say(headline(found, submissions, timed), "bold" if every or not timed else "bold green")
    for incident in every[: min(top, 1)]:
        _print_incident(incident, top)
    if advice:
        say()
        say(advice[0], "bold")
        for line in advice[1:]:
            say(f"  {line}")
    for incident in every[1:top]:
        _print_incident(incident, top)
    if len(every) > top:
        say()
        say(f"... and {len(every) - top:,} more (see --top, or --json)")
    if found.what_if.jobs:
        _print_what_if(found.what_if, policy)
    if found.set_aside and top:
        say()
        say("Set aside: repeated, but not a loop", "bold")
        for same in dismissals(found.set_aside):
            others = f" and {same.jobs - 1:,} more" if same.jobs > 1 else ""
            say(f"  {same.name}{others}: {same.submissions:,} submissions")
            say(f"    {same.reason}", "dim")


def _print_incident(incident: "Incident", top: int) -> None:
    from retryledger.cli.output import say
    from retryledger.projections.loops.summary import name_of

    def tell(label: str, *lines: str | None, style: str = "") -> None:
        for line in filter(None, lines):
            say(f"  {label:<9}{line}", style)
            label = ""

    say()
    say(f"{incident.label}: {incident.name}", "bold red")
    tell("What", incident.what)
    tell("When", incident.when)
    tell("Who", incident.who)
    tell("Change", incident.change, style="bold")
    if not incident.loops:
        return
    largest = incident.loops[0][1]
    tell("Evidence", *(f"{_words(each.pattern)}: {each.evidence}" for each in largest.findings))
    tell("", _where(largest.findings[0]), style="dim")
    tell("Client", str(largest.estimate) if largest.estimate else None)
    if len(incident.loops) == 1:
        tell("What if", _sizes(largest) if largest.identified else _NO_WHAT_IF)
        return
    shown = incident.loops[: min(top, _MOST_ALIKE)]
    rest = len(incident.loops) - len(shown)
    tell(
        "Loops",
        *(f"{number}. {name_of(loop)}: {_sizes(loop)}" for number, loop in shown),
        f"... and {rest:,} more (see --json)" if rest else None,
    )


def _sizes(loop: "Loop") -> str:
    waiting = ", with work still pending" if loop.pending else ""
    simulated = "" if loop.simulated is None else f", {loop.simulated:,} simulated{waiting}"
    return f"{loop.submissions:,} observed{simulated}"


def _print_what_if(what_if: "WhatIf", policy: str) -> None:
    from retryledger.cli.output import say
    from retryledger.domain.text import plural
    from retryledger.domain.time import spoken

    change = what_if.simulated / what_if.observed - 1
    saving = f"{abs(change):.1%} {'more' if change > 0 else 'fewer'}" if change else "no change"
    longest = f" (by up to {spoken(what_if.delay)})" if what_if.delay else ""
    scope = plural(what_if.jobs, "loop" if what_if.scope == "loops" else "job")
    say()
    say(f"What if: the {what_if.policy} policy, over {scope}", "bold")
    if policy:
        say(f"  Policy: {policy}")
    say(f"  Submissions: {what_if.observed:,} observed, {what_if.simulated:,} simulated ({saving})")
    say(
        f"  Cost: of the work that really succeeded, {what_if.given_up:,} given up and "
        f"{what_if.delayed:,} delayed{longest}; {plural(what_if.pending, 'job')} still pending"
    )
    if what_if.left_out:
        say(f"  Left out: {what_if.left_out:,} submissions that may be many pieces of work")
    say("  Assumptions:", "dim")
    for assumption in what_if.assumptions:
        say(f"  - {assumption}", "dim")


def _where(found: "Finding") -> str:
    if not found.lines:
        return ""
    more = ", ..." if len(found.lines) > 5 else ""
    return f"see {found.source}, lines {', '.join(map(str, found.lines[:5]))}{more}"


def _words(pattern: str) -> str:
    return pattern.replace("_", " ")
