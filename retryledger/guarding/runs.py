"""Following each caller's run of failures, to slow the ones that are loops. It needs no store."""

import time
from collections import deque
from collections.abc import Hashable
from dataclasses import dataclass, field

from retryledger.adapters.clients import replies, stacks
from retryledger.domain.guard import RUN_ENDS_AFTER, Aims, is_long_poll, next_turn
from retryledger.domain.outcomes import FAILURES, Reply
from retryledger.guarding.call import Call, Stop

# Stacks keep their variables alive, so one is kept from this try on, for only this many seconds.
_COMPARED_FROM, _STACK_LASTS = 3, 1.0
_LONGEST_CYCLE = 4


@dataclass(slots=True, eq=False)
class Run:
    """What one caller has done since its last success."""

    turn: float
    """When its next try may go, if it is a loop."""
    latest: Call
    ended_at: float
    reply: Reply = replies.NOT_SENT
    tries: int = 0
    has_retried: bool = False
    failed: deque[Hashable] = field(default_factory=lambda: deque(maxlen=_LONGEST_CYCLE))
    redirected_to: tuple[str | None, str] | None = None
    renews_at: str | None = None
    """Where it fetches a credential between its 401s."""
    stack: stacks.Stack | None = None
    loop: stacks.Loop | None = None
    touched: float = 0.0
    unplaced: list[Call] = field(default_factory=list)
    """Its first calls, made before the line that loops was known."""
    stop: Stop | None = None
    job_id: str | None = None
    """How its slowing is counted, and the job by which an operator can lift it or pause it."""

    @property
    def was_refused(self) -> bool:
        return self.latest.refusal is not None and not self.latest.would_stop

    def restart(self, now: float) -> None:
        self.turn, self.tries, self.has_retried, self.unplaced = now, 0, False, []
        self.stack = self.loop = self.stop = self.job_id = None


class Runs:
    """A caller makes one call at a time, so no run needs a lock."""

    def __init__(self) -> None:
        self.of_caller: dict[Hashable, Run] = {}

    def current(self, now: float) -> Run | None:
        run = self.of_caller.get(stacks.caller())
        return run if run and now - run.ended_at < RUN_ENDS_AFTER else None

    def enter(self, run: Run, call: Call, aims: Aims) -> float | None:
        """How many seconds the call has to wait, if it is one of a loop that is too fast."""
        call.is_retry = any(aim in run.failed for aim in aims)
        if not call.is_retry:
            return None
        took = run.latest.elapsed
        call.is_jobless = is_long_poll(run.reply, took, call.started - run.ended_at)
        if run.tries + 1 < _COMPARED_FROM:
            return None
        before, now = run.stack, stacks.stack()
        run.stack, run.touched = now, time.monotonic()
        if before is None:
            return None
        loop = stacks.loop_between(before, now)
        if loop is None:
            run.restart(call.started)
            return None
        # An inner loop that ends is harmless, so the outermost is named, and keeps its name.
        if run.loop is None or (loop.height < run.loop.height and not run.stop):
            run.loop = loop
        for each in (call, *run.unplaced):
            each.site = run.loop.site
        run.unplaced.clear()
        wait = run.turn - call.started
        if wait <= 0 or run.tries < call.policy.slow_after:
            return None
        if run.was_refused:
            return call.policy.refusal_pause
        # A try that left just before its caller's time ran out would be of no use to anyone.
        return max(wait, took * 1.2) if run.reply is replies.CANCELLED else wait

    def leave(
        self, run: Run | None, call: Call, aims: Aims, redirect: tuple[str | None, str] | None
    ) -> None:
        """Take note of a failure or a redirect."""
        reply, ended_at = call.reply, call.started + call.elapsed
        assert reply
        if run is None:
            run = self.of_caller[stacks.caller()] = Run(call.started, call, ended_at)
        # One redirect is routine. It is a try like any other once it leads to more.
        if reply.outcome in FAILURES or run.failed or run.redirected_to == (call.method, call.url):
            _count(run, call, aims.failed(reply.status))
            run.reply = reply
        run.latest, run.ended_at, run.redirected_to = call, ended_at, redirect
        run.touched = time.monotonic()

    def succeed(self, run: Run, call: Call, aims: Aims) -> None:
        """Any success is progress and ends the run, except fetching a credential after a 401."""
        is_elsewhere = aims.route not in run.failed or run.renews_at == call.url
        if run.reply.status == 401 and is_elsewhere and run.renews_at in (None, call.url):
            run.renews_at, run.ended_at = call.url, call.started + call.elapsed
            call.is_retry = True
            _count(run, call, aims.request if call.method == "GET" else aims.path)
        else:
            self.of_caller.pop(stacks.caller(), None)

    def sweep(self) -> None:
        now = time.monotonic()
        for caller, run in self.of_caller.copy().items():
            if now - run.touched > _STACK_LASTS:
                run.stack = None
            if now - run.touched > 2 * RUN_ENDS_AFTER:
                self.of_caller.pop(caller, None)


def _count(run: Run, call: Call, aim: Hashable) -> None:
    # The first round of a cycle counts. But to give up on one thing and try another is progress.
    if not call.is_retry and (run.has_retried or run.tries >= _LONGEST_CYCLE):
        run.restart(call.started)
    run.has_retried |= call.is_retry
    run.tries += 1
    run.turn = next_turn(run.turn, call.started, run.tries, call.policy)
    if run.loop is None and run.tries <= _LONGEST_CYCLE + _COMPARED_FROM:
        run.unplaced.append(call)
    if aim not in run.failed:
        run.failed.append(aim)
