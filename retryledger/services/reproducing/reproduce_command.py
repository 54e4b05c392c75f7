"""Reproducing a scenario against a command, in real time."""

import os
import re
import time
from collections.abc import Sequence

from retryledger.adapters.process_tree import ProcessTree
from retryledger.adapters.stand_in import StandIn
from retryledger.domain.simulation.scenario import Scenario
from retryledger.domain.time import spoken
from retryledger.services.reproducing.reproduction import (
    Ended,
    Reproduction,
    default_limit,
    environment,
    measure,
    never_called,
)

_LOOK_EVERY = 0.05


def reproduce_command(
    scenario: Scenario, command: Sequence[str], *, most: int | None, timeout: float, speed: float
) -> Reproduction:
    """`speed` says how many times faster than written the scenario's phases pass."""
    phases = tuple(each.model_copy(update={"at": each.at / speed}) for each in scenario.phases)
    scenario = scenario.model_copy(update={"phases": phases})
    most = default_limit(scenario) if most is None else most
    with StandIn(scenario, time.monotonic, most) as stand_in:
        env = {**os.environ, **environment(stand_in.url, len(scenario.jobs))}
        words = [_with_url(word, stand_in.url) for word in command]
        with ProcessTree(words, env) as tree:
            ended = _watch(tree, stand_in, time.monotonic() + timeout)
            stand_in.stop_counting()
            end, code = time.monotonic(), tree.exit_code
    if stand_in.started is None:
        happened = f"ran for {spoken(timeout)}" if code is None else f"exited with {code}"
        raise never_called(stand_in, happened, "send its requests to the URL in $RETRYLEDGER_URL")
    seconds = end - stand_in.started
    return measure(scenario, stand_in.arrivals, ended, seconds, result=code)


def _with_url(word: str, url: str) -> str:
    """A script given as an argument is left alone, since `{url}` may be its own variable."""
    found = re.fullmatch(r"([\w-]+=)?\{url\}/?(\S*)", word)
    return f"{found[1] or ''}{url}{found[2]}" if found else word


def _watch(tree: ProcessTree, stand_in: StandIn, deadline: float) -> Ended:
    while True:
        # A script may exit, and leave the real client running in the background.
        exited, running = tree.exit_code is not None, tree.running()
        if stand_in.full:
            return "max"
        if exited and not running:
            return "finished"
        if time.monotonic() >= deadline:
            return "timeout"
        time.sleep(_LOOK_EVERY)
