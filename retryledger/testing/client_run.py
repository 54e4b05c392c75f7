"""Reproducing a scenario against a Python function, with its waits skipped."""

import asyncio
import builtins
import inspect
import os
import threading
import time
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import copy_context
from os import PathLike
from typing import Any

from retryledger.adapters.files.scenario_json import load_scenario
from retryledger.adapters.stand_in import StandIn
from retryledger.domain.errors import InvalidInput
from retryledger.domain.simulation.scenario import Scenario
from retryledger.domain.text import storable
from retryledger.domain.time import DAY, seconds, spoken
from retryledger.services.reproduction import (
    Ended,
    Reproduction,
    default_limit,
    environment,
    measure,
    never_called,
)
from retryledger.testing.harness import Duration
from retryledger.testing.timeline import Stopped, Timeline, real_time

_LOOK_EVERY = 0.001
_TO_UNWIND = 1.0  # real seconds that a stopped client gets to run its `finally` blocks
_PLAINLY_A_RUNAWAY = 1000  # requests

_patching = threading.Lock()  # the patches are the whole process's, so runs take turns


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
    sleeps and its timeouts. For a storm it is called once for each job, at that job's time.

    Args:
        scenario: A file, a `Scenario`, or the name of a ready one, such as "outage".
        max: Stop the client when it has sent more requests than this. By default that is 10,000,
            or more for a large storm.
        duration: Stop it after this long on its own clock. By default that is the scenario's
            duration, and at least a day if the scenario came from a log.
        timeout: Stop it after this long in real time.

    Raises:
        NeverCalled: The client sent no request to the URL.
        TimeoutError: The client waits in a way that cannot be skipped, or is stuck.
        InvalidInput: The scenario or an argument is not valid.
    """
    import time_machine

    from retryledger.testing.patches import patched

    if not isinstance(scenario, Scenario | str | PathLike):
        raise InvalidInput(
            "the scenario must be a file's path, a ready scenario's name or a Scenario, "
            f"not {type(scenario).__name__}"
        )
    played = scenario if isinstance(scenario, Scenario) else load_scenario(scenario)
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
        timeline = Timeline(calendar.shift, horizon)
        began = timeline.now()
        with (
            StandIn(played, timeline.now, most) as stand_in,
            _variables(environment(stand_in.url, len(played.jobs))),
            patched(timeline, stand_in),
        ):
            calls = _Calls(client, played, stand_in.url)
            try:
                ended = _watch(calls, timeline, stand_in, patience)
            finally:
                stand_in.stop_counting()
                end, result, error = timeline.now(), calls.result, calls.error
                _stop(timeline, calls.thread)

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
    run = measure(
        stand_in.arrivals, ended, took, storm=bool(played.jobs), result=result, error=error
    )
    # A low count from an unfinished run would pass a test. A high one has shown the loop.
    if ended == "timeout" and run.submissions < _PLAINLY_A_RUNAWAY:
        raise TimeoutError(
            f"the client was still running after {spoken(patience)} of real time, so its count "
            f"is not complete ({run.summary}). Raise `timeout`, or lower `max`. Waits in a "
            "subprocess, in C code or under uvloop are not skipped"
        )
    return run


def _span(scenario: Scenario) -> float:
    """Where a log ends says nothing of how long a client would have gone on."""
    return scenario.duration if scenario.observed is None else max(scenario.duration, DAY)


class _Calls:
    """The calls of the client: one, or one for each job of a storm."""

    def __init__(self, client: Callable[[str], Any], scenario: Scenario, url: str) -> None:
        self.result: Any = None
        self.error: BaseException | None = None
        self._client = client
        starts = sorted(job.at for job in scenario.jobs)
        self._jobs = [(at - starts[0], f"{url}jobs/{n}") for n, at in enumerate(starts, 1)]
        self._url = url
        self.returned_at = 0.0
        self.thread = _thread(self._main)

    def _main(self) -> None:
        self._guarded(self._run)
        self.returned_at = time.monotonic()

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

    def _guarded(self, function: Callable[..., None], *args: Any) -> None:
        try:
            function(*args)
        except Stopped:
            pass
        except BaseException as error:
            self.error = error

    def _storm_of_threads(self) -> None:
        start, threads = time.monotonic(), []
        for at, url in self._jobs:
            time.sleep(max(0.0, start + at - time.monotonic()))
            threads.append(_thread(self._guarded, self._call, url))
            threads[-1].start()
        for thread in threads:
            thread.join()

    async def _storm_of_tasks(self) -> None:
        async def job(at: float, url: str) -> None:
            await asyncio.sleep(at)
            try:
                self.result = await self._client(url)
            except Exception as error:
                self.error = error

        await asyncio.gather(*(job(at, url) for at, url in self._jobs))


def _thread(function: Callable[..., None], *args: Any) -> threading.Thread:
    run = copy_context().run
    return threading.Thread(target=lambda: run(function, *args), name="client", daemon=True)


def _run_async(work: Awaitable[Any]) -> Any:
    async def main() -> Any:
        return await work

    # Not the default loop, which may be uvloop's, whose waits are out of Python's reach.
    with asyncio.Runner(loop_factory=asyncio.SelectorEventLoop) as runner:
        return runner.run(main())


def _watch(calls: _Calls, timeline: Timeline, stand_in: StandIn, patience: float) -> Ended:
    deadline = real_time() + patience
    timeline.adopt(calls.thread)
    calls.thread.start()
    while True:
        # A lone thread skips its own waits, and each look here only slows it down.
        time.sleep(_LOOK_EVERY * (10 if len(timeline.threads) == 1 else 1))
        if stand_in.full:
            return "max"
        returned = not calls.thread.is_alive()
        # A client may return at once, and leave its retries to a timer or a thread.
        if not timeline.look() and returned:
            return "max" if stand_in.full else "finished"
        if timeline.at_horizon:
            return "duration"
        if real_time() > deadline:
            return "timeout"


def _stop(timeline: Timeline, caller: threading.Thread) -> None:
    timeline.stop(caller)
    deadline = real_time() + _TO_UNWIND
    while (timeline.look() or caller in timeline.threads) and real_time() < deadline:
        time.sleep(_LOOK_EVERY)
    timeline.threads.clear()


@contextmanager
def _variables(values: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
