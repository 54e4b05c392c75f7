"""`retryledger recommend`."""

import math
from collections.abc import Callable
from typing import Annotated, TypeVar

import typer

from retryledger.cli import findings
from retryledger.cli import replay_options as reading
from retryledger.cli import replay_steps as steps
from retryledger.cli.options import Json, value
from retryledger.cli.output import print_json, print_table, say, warn, write
from retryledger.domain.errors import InvalidInput
from retryledger.domain.limits import Rate
from retryledger.domain.policy import Policy
from retryledger.domain.time import seconds, spoken
from retryledger.projections.loops.analysis import Analysis
from retryledger.projections.loops.verdicts import Excuse
from retryledger.projections.recommendation import search
from retryledger.projections.recommendation.search import Advice
from retryledger.projections.recommendation.snippets import LONGEST_WAITS, TARGETS, snippet
from retryledger.services.logs.log_replay import investigate

_LOOPS_SHOWN = 3
_Value = TypeVar("_Value")


def recommend(
    logs: reading.Logs,
    target: Annotated[
        str | None,
        typer.Option(
            "--for",
            metavar="LIBRARY",
            help="Print settings to paste: toml, tenacity, urllib3, celery or sidekiq.",
        ),
    ] = None,
    quota: Annotated[
        str | None, value("N/PERIOD", "The most requests that one job may make, such as 24/24h.")
    ] = None,
    outlast: Annotated[
        str | None, value("DURATION", "Survive an outage this long, whatever the log shows.")
    ] = None,
    json: Json = False,
    *,
    period: reading.Period,
    options: reading.Reading,
    thresholds: findings.Judging,
) -> None:
    """Find the retry settings that send least without losing work, from an incident's logs."""
    target = target if target is None else target.strip().lower()
    if target is not None and target not in TARGETS:
        raise InvalidInput(f"--for {target}: choose from {', '.join(TARGETS)}")
    rate = _parsed("--quota", Rate.parse, quota)
    span = _parsed("--outlast", seconds, outlast)
    start, end = period
    with steps.progress("Reading", steps.size_of(logs)) as advance:
        found = investigate(
            logs, options, Policy(), thresholds, since=start, until=end, advance=advance
        )
    analysis = found.analysis
    longest = LONGEST_WAITS.get(target or "", math.inf)
    advice = search.recommend(
        analysis.of_retries(), quota=rate, outlast=span, longest_wait=longest, thorough=True
    )
    if advice is None:
        _refuse_if_unclear(analysis)
        nothing = "the log shows no loop and no storm, so there is nothing to recommend"
        if analysis.loops:
            first = analysis.loops[0]
            nothing = f"no policy can be tried on the loop of {first.url}. Change: {first.change}"
        elif aside := sum(each.submissions for each in analysis.set_aside if each.failures):
            nothing += f"; `retryledger replay` says why {aside:,} repeated requests are no loop"
        if json:
            none: dict[str, object] = {"recommended": None, "candidates": [], "notes": [nothing]}
            print_json(none | {"warnings": found.replay.warnings})
        elif target:  # an empty file must not pass for settings
            raise InvalidInput(nothing)
        else:
            say(f"{nothing[0].upper()}{nothing[1:]}.")
    elif json:
        pasted = vars(snippet(advice, target)) if target else {}
        print_json(vars(advice) | {"warnings": found.replay.warnings} | pasted)
    elif target:
        write(snippet(advice, target).code)
    else:
        _print(advice, analysis)
    for warning in () if json else found.replay.warnings:
        warn(warning)


def _parsed(option: str, parse: Callable[[str], _Value], text: str | None) -> _Value | None:
    try:
        return None if text is None else parse(text)
    except InvalidInput as error:
        raise InvalidInput(f"{option}: {error}") from None


def _refuse_if_unclear(analysis: Analysis) -> None:
    """A log that cannot tell is not a healthy log."""
    failing = [each for each in analysis.set_aside if each.failures]
    unknown = [each for each in failing if each.code == Excuse.UNKNOWN_WORK]
    retried = [loop for loop in analysis.loops if loop.retries and not loop.message]
    for first in retried[:1] or ([] if analysis.loops else unknown[:1]):
        raise InvalidInput(
            f"the log has no identity for the {first.submissions:,} requests to {first.url}: it "
            "does not show which were the same work, so no policy can be tried on them. Name "
            "the field that tells jobs apart with --key or --url-in, or measure the client "
            "with `retryledger reproduce`"
        )
    for each in failing:
        if each.code == Excuse.NO_CLOCK:
            raise InvalidInput(f"no policy can be tried on {each.url}: {each.reason}")


def _print(advice: Advice, analysis: Analysis) -> None:
    headline, *rest = advice.lines()
    say(headline, "bold")
    for line in (*rest, *advice.notes):
        say(line)
    leaders = [
        loop for n, loop in enumerate(analysis.loops, 1) if loop.group == n and loop.estimate
    ]
    if leaders:
        say()
        say("What the client seems to do now", "bold")
    for loop in leaders[:_LOOPS_SHOWN]:
        say(f"{loop.url}: {loop.estimate}")
    print_table(
        ("policy", "attempts", "waits", "outlasts", "requests", "given up", "delayed", "by"),
        (
            (
                each.name,
                each.settings["max_attempts"],
                " to ".join(
                    dict.fromkeys(spoken(each.settings[n]) for n in ("base_delay", "max_delay"))
                ),
                spoken(each.outlasts),
                each.total,
                each.given_up,
                each.delayed,
                f"up to {spoken(each.delay)}" if each.delay else "",
            )
            for each in advice.candidates
        ),
        f"Each policy against the {advice.observed:,} requests that were sent",
    )
    say()
    if advice.sampled:
        say(f"The figures are scaled up from {advice.sampled:,} of {advice.jobs:,} jobs.")
    say("For settings to paste, add --for toml, tenacity, urllib3, celery or sidekiq.", "dim")
