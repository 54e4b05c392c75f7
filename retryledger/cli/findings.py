"""Loop thresholds as options, and loops as text, for every command that reports them."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated

import typer

if TYPE_CHECKING:
    from retryledger.projections.loops.summary import Incident, Verdicts
    from retryledger.projections.loops.thresholds import Thresholds
    from retryledger.projections.loops.verdicts import Finding, Loop, SetAside, WhatIf

_MOST_ALIKE = 3
_NO_WHAT_IF = "none, because these may be many pieces of work"

LoopFailures = Annotated[
    int | None,
    typer.Option(
        min=2,
        metavar="N",
        help="Look for a loop after this many quick failures. Default: 8.",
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
        help="Look for a loop above this many failures in 24 h. Default: 24.",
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
    what_if: bool = True,
    lines: int = 0,
) -> None:
    """The `top` largest incidents, then what was set aside and what was not understood.

    `advice` comes after the largest incident, so that it is on the first screen. With `what_if`,
    the saving and cost of the simulated policy are shown too, and `policy` spells that out.
    """
    from retryledger.cli.output import say
    from retryledger.projections.loops.summary import doubts, headline, incidents

    every = incidents(found)
    clean = timed and not (every or doubts(found))
    say(headline(found, submissions, timed, lines), "bold green" if clean else "bold")
    for incident in every[: min(top, 1)]:
        print_incident(incident, top, what_if)
    if advice:
        say()
        say(advice[0], "bold")
        for line in advice[1:]:
            say(f"  {line}")
    for incident in every[1:top]:
        print_incident(incident, top, what_if)
    if len(every) > top:
        say()
        say(f"... and {len(every) - top:,} more (see --top, or --json)")
    if what_if and found.what_if.jobs:
        _print_what_if(found.what_if, policy)
    if top:
        _print_set_aside(found.set_aside, top)
        _print_unexplained(found, top)


def print_incident(incident: "Incident", top: int, what_if: bool = False) -> None:
    from retryledger.cli.output import say
    from retryledger.projections.loops.summary import name_of

    def tell(label: str, *lines: str | None, style: str = "") -> None:
        for line in filter(None, lines):
            say(f"  {label:<9}{line}", style)
            label = ""

    def size(loop: "Loop") -> str:
        if not what_if or loop.simulated is None:
            return f"{loop.submissions:,} observed"
        waiting = ", with work still pending" if loop.pending else ""
        return f"{loop.submissions:,} observed, {loop.simulated:,} simulated{waiting}"

    say()
    say(f"{incident.label}: {incident.name}", "bold red")
    tell("What", incident.what)
    tell("Message", incident.message)
    tell("Cause", incident.cause)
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
        if what_if and largest.retries:
            tell("What if", size(largest) if largest.identified else _NO_WHAT_IF)
        return
    shown = incident.loops[: min(top, _MOST_ALIKE)]
    rest = len(incident.loops) - len(shown)
    tell(
        "Loops",
        *(f"{number}. {name_of(loop)}: {size(loop)}" for number, loop in shown),
        f"... and {rest:,} more (see --json)" if rest else None,
    )


def _print_set_aside(entries: Sequence["SetAside"], top: int) -> None:
    from retryledger.cli.output import say
    from retryledger.domain.text import plural
    from retryledger.projections.loops.summary import dismissals

    if entries:
        say()
        say("Set aside: repeated, but not a loop", "bold")
    for same in dismissals(entries)[:top]:
        others = f" and {same.jobs - 1:,} more" if same.jobs > 1 else ""
        say(f"  {same.name}{others}: {plural(same.submissions, same.noun)}")
        say(f"    {same.reason}", "dim")
        if same.change:
            say(f"    Change: {same.change}")


def _print_unexplained(found: "Verdicts", top: int) -> None:
    from retryledger.cli.output import say
    from retryledger.projections.loops.summary import not_understood

    if (words := not_understood(found)) and found.unexplained:
        say()
        say(f"{words}. The commonest:", "bold")
        for each in found.unexplained[:top]:
            say(f"  {each.lines:>7,}  {each.message}")
            say(f"           see {each.source}, line {each.line}", "dim")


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
