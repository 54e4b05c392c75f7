"""Loop thresholds as options, and loops as text, for every command that reports them."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated

import typer

if TYPE_CHECKING:
    from retryledger.projections.loops.thresholds import Thresholds
    from retryledger.projections.loops.verdicts import Finding, Loop, WhatIf

LoopFailures = Annotated[
    int | None,
    typer.Option(min=2, metavar="N", help="Quick failures running that are a loop. Default: 8."),
]
LoopGap = Annotated[
    str | None,
    typer.Option(metavar="DURATION", help="A median gap under this is quick. Default: 10m."),
]
LoopDailyFailures = Annotated[
    int | None,
    typer.Option(min=1, metavar="N", help="Failures running allowed in 24 h. Default: 24."),
]
LoopDailySuccesses = Annotated[
    int | None,
    typer.Option(min=1, metavar="N", help="Successful writes allowed in 24 h. Default: 24."),
]
MergeClients = Annotated[
    bool, typer.Option("--merge-clients", help="Take all clients as one, such as a worker fleet.")
]
FailOnLoop = Annotated[bool, typer.Option("--fail-on-loop", help="Exit 1 if there is a loop.")]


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


def print_findings(loops: Sequence["Loop"], what_if: "WhatIf", top: int = 10) -> None:
    """The `top` largest loops with their evidence, then the policy's saving and cost."""
    from retryledger.cli.output import say
    from retryledger.domain.text import plural

    say()
    if loops:
        say(
            f"{plural(len(loops), 'loop')} (patterns are inferred from outcomes and timing)", "bold"
        )
    else:
        say("No loops.", "bold green")
    for number, loop in enumerate(loops[:top], 1):
        _print_loop(number, loop)
    if len(loops) > top:
        say()
        say(f"... and {len(loops) - top:,} more (see --top, or --json)")
    remedies = {found.pattern: found for loop in loops for found in loop.findings}
    if remedies:
        say()
        say("Policy settings that stop them", "bold")
    for pattern, found in remedies.items():
        say(f"  {_words(pattern)}: {found.setting} ({found.remedy})")
    if what_if.jobs:
        _print_what_if(what_if)


def _print_loop(number: int, loop: "Loop") -> None:
    from retryledger.cli.output import say
    from retryledger.projections.submission import DEFAULT_KIND

    about = [
        f"job {loop.job}" if loop.job != loop.url else "",
        f"kind {loop.kind}" if loop.kind != DEFAULT_KIND else "",
        f"from {loop.client}" if loop.client else "",
        "suspected" if loop.suspected else "",
    ]
    details = ", ".join(filter(None, about))
    say()
    say(f"{number}. {loop.url}" + (f" ({details})" if details else ""), "bold red")
    waiting = ", with work still pending" if loop.pending else ""
    simulated = "" if loop.simulated is None else f", {loop.simulated:,} simulated{waiting}"
    say(f"   {loop.submissions:,} observed{simulated}")
    for found in loop.findings:
        say(f"   {_words(found.pattern)}: {found.evidence}")
    if where := _where(loop.findings[0]):
        say(f"   {where}", "dim")


def _print_what_if(what_if: "WhatIf") -> None:
    from retryledger.cli.output import say
    from retryledger.domain.text import plural
    from retryledger.domain.time import spoken

    change = what_if.simulated / what_if.observed - 1
    saving = f"{abs(change):.1%} {'more' if change > 0 else 'fewer'}" if change else "no change"
    longest = f" (by up to {spoken(what_if.delay)})" if what_if.delay else ""
    scope = plural(what_if.jobs, "loop" if what_if.scope == "loops" else "job")
    say()
    say(f"What if: the {what_if.policy} policy, over {scope}", "bold")
    say(f"  Submissions: {what_if.observed:,} observed, {what_if.simulated:,} simulated ({saving})")
    say(
        f"  Cost: of the work that really succeeded, {what_if.given_up:,} given up and "
        f"{what_if.delayed:,} delayed{longest}; {plural(what_if.pending, 'job')} still pending"
    )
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
