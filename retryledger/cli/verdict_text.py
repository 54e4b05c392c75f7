"""Loops and storms as text, for every command that reports them."""

from collections.abc import Sequence

from retryledger.cli.output import say
from retryledger.domain.text import plural
from retryledger.domain.time import spoken
from retryledger.projections.loops import summary
from retryledger.projections.loops.verdicts import Loop, SetAside, WhatIf

_MOST_ALIKE, _MOST_LINES = 3, 5


def print_verdicts(
    found: summary.Verdicts,
    submissions: int,
    top: int,
    advice: Sequence[str] = (),
    policy: str = "",
    timed: bool = True,
    what_if: bool = True,
    lines: int = 0,
) -> None:
    """The `top` largest incidents, then what was set aside and what was not understood.

    `advice` comes after the largest incident that it would help. With `what_if`, the saving and
    cost of the simulated policy are shown too, and `policy` spells that out.
    """
    every = summary.incidents(found)
    clean = timed and not (every or summary.doubts(found))
    say(summary.headline(found, submissions, timed, lines), "bold green" if clean else "bold")
    advised = next((it for it in every if it.wants_a_policy), None)
    for place, incident in enumerate(every):
        if place < top:
            print_incident(incident, top, what_if)
        if advice and incident is advised:
            _heading(advice[0])
            for line in advice[1:]:
                say(f"  {line}")
    if len(every) > top:
        _heading(f"... and {len(every) - top:,} more (see --top, or --json)", "")
    if what_if and found.what_if.jobs:
        _print_what_if(found.what_if, policy)
    if top and found.set_aside:
        _print_set_aside(found.set_aside, top)
    if top and found.unexplained and (words := summary.not_understood(found)):
        _heading(f"{words}. The commonest:")
        for each in found.unexplained[:top]:
            say(f"  {each.lines:>7,}  {each.message}")
            say(f"           see {each.source}, line {each.line}", "dim")


def print_incident(incident: summary.Incident, top: int, what_if: bool = False) -> None:
    def size(loop: Loop) -> str:
        if not what_if or loop.simulated is None:
            return f"{loop.submissions:,} observed"
        waiting = ", with work still pending" if loop.pending else ""
        return f"{loop.submissions:,} observed, {loop.simulated:,} simulated{waiting}"

    _heading(f"{incident.label}: {incident.name}", "bold red")
    for name in ("what", "message", "cause", "when", "who"):
        _tell(name.title(), getattr(incident, name))
    _tell("Change", incident.change, style="bold")
    if not incident.loops:
        return
    largest = incident.loops[0][1]
    findings = largest.findings
    _tell("Evidence", *(f"{it.pattern.replace('_', ' ')}: {it.evidence}" for it in findings))
    if lines := findings[0].lines:
        numbers = ", ".join(map(str, lines[:_MOST_LINES])) + (", ..." * (len(lines) > _MOST_LINES))
        _tell("", f"see {findings[0].source}, lines {numbers}", style="dim")
    _tell("Client", str(largest.estimate) if largest.estimate else None)
    if len(incident.loops) > 1:
        shown = incident.loops[: min(top, _MOST_ALIKE)]
        rest = len(incident.loops) - len(shown)
        names = [summary.name_of(loop) for _, loop in shown]
        if set(names) == {incident.name}:
            names = [summary.period(loop.first, loop.last) for _, loop in shown]
        each = (f"{n}. {name}: {size(loop)}" for (n, loop), name in zip(shown, names, strict=True))
        _tell("Loops", *each, f"... and {rest:,} more (see --json)" if rest else None)
    elif what_if and largest.retries:
        unknown = "none, because these may be many pieces of work"
        _tell("What if", size(largest) if largest.identified else unknown)


def _print_set_aside(entries: Sequence[SetAside], top: int) -> None:
    """Jobs that were set aside for one reason are told once, in the words of the largest."""
    groups: dict[tuple[object, ...], list[SetAside]] = {}
    for it in entries:
        groups.setdefault((it.code, it.failures > 0, it.change, not it.message), []).append(it)
    _heading("Set aside: repeated, but not a loop")
    for same in list(groups.values())[:top]:
        largest, others = same[0], f" and {len(same) - 1:,} more" if len(same) > 1 else ""
        count = sum(it.submissions for it in same)
        size = plural(count, "line" if largest.message else "submission")
        differ = any(it.reason != largest.reason for it in same)
        name = largest.message or summary.name_of(largest)
        say(f"  {name}{others}: {size}")
        say(f"    {'for example, ' if differ else ''}{largest.reason}", "dim")
        if largest.cause not in (None, name):
            say(f"    Cause: {largest.cause}")
        if largest.change:
            say(f"    Change: {largest.change}")


def _print_what_if(what_if: WhatIf, policy: str) -> None:
    change = what_if.simulated / what_if.observed - 1
    saving = f"{abs(change):.1%} {'more' if change > 0 else 'fewer'}" if change else "no change"
    longest = f" (by up to {spoken(what_if.delay)})" if what_if.delay else ""
    scope = plural(what_if.jobs, "loop" if what_if.scope == "loops" else "job")
    _heading(f"What if: the {what_if.policy} policy, over {scope}")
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


def _heading(text: str, style: str = "bold") -> None:
    say()
    say(text, style)


def _tell(label: str, *lines: str | None, style: str = "") -> None:
    for line in filter(None, lines):
        say(f"  {label:<9}{line}", style)
        label = ""
