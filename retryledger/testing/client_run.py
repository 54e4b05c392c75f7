"""Playing a scenario to a policy, or to a Python function with its sleeps skipped."""

import asyncio
import builtins
import inspect
import os
import threading
import time
from collections.abc import Awaitable, Callable
from contextvars import copy_context
from os import PathLike
from typing import Any
from unittest.mock import patch

from retryledger.adapters.files.scenario_json import load_scenario
from retryledger.adapters.stand_in import StandIn
from retryledger.domain.errors import InvalidInput
from retryledger.domain.policy import Policy
from retryledger.domain.simulation.scenario import Scenario
from retryledger.domain.simulation.simulator import Simulation, simulate
from retryledger.domain.text import storable
from retryledger.domain.time import DAY, seconds
from retryledger.projections.loops.verdicts import Pattern
from retryledger.services.reproducing.reproduction import (
    Ended,
    Inconclusive,
    Reproduction,
    default_limit,
    environment,
    measure,
    never_called,
)
from retryledger.testing.harness import Duration
from retryledger.testing.patches import patched
from retryledger.testing.skipping_clock import CallingThread, SkippingClock, Stopped

_LOOK_EVERY = 0.005
_AT_REST = 10  # looks in a row at which the process has done no work
_TO_UNWIND = 1.0  # real seconds that a stopped client gets to run its `finally` blocks
_ADVICE = {
    "timeout": "Raise `timeout`, or lower `max`. Only time.sleep and asyncio's waits are skipped",
    "duration": "Raise `duration`, or give the client a timeout and a cap",
    "finished": "Use a scenario that fails from its start",
}

_patching = threading.Lock()  # the patches are the whole process's, so runs take turns


def run_scenario(
    scenario: Scenario | str | PathLike[str], policy: Policy | str = "default"
) -> Simulation:
    """Simulate a policy against a scenario, which is given as it is to `reproduce`."""
    return simulate(_loaded(scenario), policy)


def _loaded(scenario: Scenario | str | PathLike[str]) -> Scenario:
    if not isinstance(scenario, Scenario | str | PathLike):
        raise InvalidInput(
            "the scenario must be a file's path, a ready scenario's name or a Scenario, "
            f"not {type(scenario).__name__}"
        )
    return scenario if isinstance(scenario, Scenario) else load_scenario(scenario)


def reproduce(
    scenario: Scenario | str | PathLike[str],
    client: Callable[[str], Any],
    *,
    max: int | None = None,
    duration: Duration | None = None,
    timeout: Duration = 60,
) -> Reproduction:
    """Call `client(url)` against a loopback server that plays the scenario, and count requests.

    The client may be sync or async. It runs in a thread of its own, on a clock that skips its
    sleeps. For a storm it is called once for each job, at that job's time.

    Args:
        scenario: A file, a `Scenario`, or the name of a ready one, such as "outage".
        max: Stop the client when it has sent more requests than this. By default that is 10,000,
            or more for a large storm.
        duration: Stop it after this long on its own clock. By default that is the scenario's
            duration, and at least a day if the scenario came from a log.
        timeout: Stop it after this long in real time.

    Raises:
        NeverCalled: The client sent no request to the URL.
        Inconclusive: The run ended before it could tell a loop from a good client.
        InvalidInput: The scenario or an argument is not valid.
    """
    import time_machine

    played = _loaded(scenario)
    if not callable(client):
        raise InvalidInput("pass the client as a function that takes a URL, without calling it")
    most = default_limit(played) if max is None else max
    if not isinstance(most, int) or most < 0:
        raise InvalidInput("max must be a whole number, 0 or more")
    span, patience = _span(played) if duration is None else seconds(duration), seconds(timeout)

    def horizon() -> float:
        # The scenario starts with the first request, and a client may wait before that.
        return began + DAY + span if stand_in.started is None else stand_in.started + span

    with _patching, time_machine.travel(time.time()) as calendar:
        clock = SkippingClock(calendar.shift)
        began = clock.now()
        with StandIn(played, clock.note_request, most) as stand_in:
            clock.begin(horizon)
            variables = environment(stand_in.url, len(played.jobs))
            with patch.dict(os.environ, variables), patched(clock, stand_in):
                calls = _Calls(client, played, stand_in.url, clock)
                try:
                    ended = _watch(clock, stand_in, patience)
                finally:
                    stand_in.stop_counting()
                    end, result, error = clock.now(), calls.result, calls.error
                    _stop(clock)

    if stand_in.started is None:
        happened = "returned" if ended == "finished" else "was still running"
        if error:
            happened = f"raised {type(error).__name__}: {storable(str(error))}"
        raise never_called(stand_in, happened, "it must use the URL that it is given") from error
    if isinstance(error, NameError | ImportError):  # a bug, which must not pass for giving up
        raise error
    if ended == "finished":  # the clock may have run on for background threads
        end = calls.returned_at
    took = builtins.max(end - stand_in.started, stand_in.arrivals[-1].at)
    run = measure(played, stand_in.arrivals, ended, took, result=result, error=error)
    # A low count would pass a test, unless it already shows the loop.
    if run.inconclusive and Pattern.NO_CAP not in run.patterns:
        raise Inconclusive(run, _ADVICE[ended])
    return run


def _span(scenario: Scenario) -> float:
    """Where a log ends says nothing of how long a client would have gone on."""
    return scenario.duration if scenario.observed is None else max(scenario.duration, DAY)


class _Calls:
    """The calls of the client: one, or one for each job of a storm."""

    def __init__(
        self, client: Callable[[str], Any], scenario: Scenario, url: str, clock: SkippingClock
    ) -> None:
        self.result: Any = None
        self.error: BaseException | None = None
        self._client, self._clock = client, clock
        starts = sorted(job.at for job in scenario.jobs)
        self._jobs = [(at - starts[0], f"{url}jobs/{n}") for n, at in enumerate(starts, 1)]
        self._url = url
        self.returned_at = 0.0
        self._start(self._run)

    def _start(self, function: Callable[..., None], *args: Any) -> None:
        run = copy_context().run
        CallingThread(target=lambda: run(self._keep_error, function, *args), daemon=True).start()

    def _run(self) -> None:
        if not self._jobs:
            self._call(self._url)
        elif inspect.iscoroutinefunction(self._client):
            _run_async(self._storm_of_tasks())
        else:
            self._storm_of_threads()

    def _call(self, url: str) -> None:
        result = self._client(url)
        self.result = _run_async(result) if inspect.isawaitable(result) else result

    def _keep_error(self, function: Callable[..., None], *args: Any) -> None:
        try:
            function(*args)
        except Stopped:
            pass
        except BaseException as error:
            self.error = error
        self.returned_at = self._clock.now()

    def _storm_of_threads(self) -> None:
        start = self._clock.now()
        for at, url in self._jobs:
            self._clock.sleep(start + at - self._clock.now())
            self._start(self._call, url)

    async def _storm_of_tasks(self) -> None:
        async def job(at: float, url: str) -> None:
            await asyncio.sleep(at)
            try:
                self.result = await self._client(url)
            except Exception as error:
                self.error = error

        await asyncio.gather(*(job(at, url) for at, url in self._jobs))


def _run_async(work: Awaitable[Any]) -> Any:
    async def main() -> Any:
        return await work

    # Not the default loop, which may be uvloop's, whose waits are out of Python's reach.
    with asyncio.Runner(loop_factory=asyncio.SelectorEventLoop) as runner:
        return runner.run(main())


def _watch(clock: SkippingClock, stand_in: StandIn, patience: float) -> Ended:
    deadline, at_rest = time.monotonic() + patience, 0
    while True:
        used = time.process_time() - time.thread_time()
        time.sleep(_LOOK_EVERY)
        working = time.process_time() - time.thread_time() - used > _LOOK_EVERY / 5
        at_rest = 0 if working else at_rest + 1
        threads = clock.threads()  # read first, since the last of them may yet fill the stand-in
        if stand_in.full:
            return "max"
        going = clock.will_wake() or _calls_in(clock)
        if not threads or (not going and (at_rest >= _AT_REST or clock.at_horizon)):
            return "finished"
        if clock.at_horizon:
            return "duration"
        if time.monotonic() > deadline:
            return "timeout"
        if at_rest >= _AT_REST:  # the threads that do not sleep must be waiting for those that do
            clock.skip()
            at_rest = 0
        else:
            clock.skip_if_all_sleep()


def _stop(clock: SkippingClock) -> None:
    clock.stop()
    deadline = time.monotonic() + _TO_UNWIND
    while (calls := _calls_in(clock)) and time.monotonic() < deadline:
        for thread in calls:
            if isinstance(thread, threading.Timer):
                thread.cancel()
        time.sleep(_LOOK_EVERY)


def _calls_in(clock: SkippingClock) -> list[threading.Thread]:
    """A client may return at once, and leave its next try to a timer."""
    return [each for each in clock.threads() if isinstance(each, CallingThread | threading.Timer)]
