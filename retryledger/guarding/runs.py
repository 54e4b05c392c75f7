"""Following each caller's run of failures, to slow the ones that are loops. It needs no store."""

import time
from collections import deque
from collections.abc import Hashable
from dataclasses import dataclass, field

from retryledger.adapters.clients import replies, stacks
from retryledger.domain.guard import RUN_ENDS_AFTER, asks_for_a_credential, is_long_poll, next_turn
from retryledger.domain.outcomes import FAILURES, Outcome, Reply
from retryledger.guarding.call import Call

# Stacks keep their variables alive, so one is kept from this try on, for only this many seconds.
_COMPARED_FROM, _STACK_LASTS = 3, 1.0
_LONGEST_CYCLE = 4
_SPARE = 0.1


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
    renews_at: str | None = None
    """Where it fetches a credential between its 401s."""
    stack: stacks.Stack | None = None
    loop: stacks.Loop | None = None
    deadlines: dict[float, float] = field(default_factory=dict)
    touched: float = 0.0
    unplaced: list[Call] = field(default_factory=list)
    """Its first calls, made before the line that loops was known."""
    job_id: str | None = None
    """The job by which an operator can lift its slowing, or pause it."""

    def restart(self, now: float) -> None:
        self.turn, self.tries, self.has_retried, self.unplaced = now, 0, False, []
        self.stack = self.loop = self.job_id = None


class Runs:
    """A caller makes one call at a time, so no run needs a lock."""

    def __init__(self) -> None:
        self._runs: dict[Hashable, Run] = {}

    def current(self, now: float) -> Run | None:
        run = self._runs.get(stacks.caller()) if self._runs else None
        return run if run and now - run.ended_at < RUN_ENDS_AFTER else None

    def enter(self, run: Run, call: Call) -> float | None:
        """How many seconds the call has to wait, if it is one of a loop that is too fast."""
        call.is_retry = any(aim in run.failed for aim in call.aims())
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
        if run.loop is None or (loop.height < run.loop.height and not run.job_id):
            run.loop = loop
        for each in (call, *run.unplaced):
            each.site = run.loop.site
        run.unplaced.clear()
        return _pause(run, call) if run.tries + 1 >= call.policy.slow_after else None

    def leave(self, call: Call) -> None:
        reply, run = call.reply, self.current(call.started)
        assert reply
        if reply.outcome in FAILURES or call.redirect:
            if run is None:
                run = self._runs[stacks.caller()] = Run(call.started, call, call.started)
            # One redirect is routine. It is a try like any other once it leads to more.
            is_led_here = run.latest is not call and run.latest.redirect == (call.method, call.url)
            if not call.redirect or run.failed or is_led_here:
                _count(run, call, call.aims().failed(reply.status))
                run.reply = reply
            run.latest = call
        elif run is None or reply.outcome is not Outcome.OK:
            return
        elif _renews_a_credential(run, call):
            run.renews_at, call.is_retry = call.url, True
            _count(run, call, call.aims().path)
        else:  # any other success is progress
            self._runs.pop(stacks.caller(), None)
        run.ended_at, run.touched = call.started + call.elapsed, time.monotonic()

    def sweep(self) -> None:
        now = time.monotonic()
        for caller, run in self._runs.copy().items():
            if now - run.touched > _STACK_LASTS:
                run.stack = None
            if now - run.touched > 2 * RUN_ENDS_AFTER:
                self._runs.pop(caller, None)


def _pause(run: Run, call: Call) -> float | None:
    known, run.deadlines = run.deadlines, stacks.deadlines(RUN_ENDS_AFTER)
    pause, took = run.turn - call.started, run.latest.elapsed
    if pause <= 0 or run.tries < call.policy.slow_after:
        return None
    if run.reply is replies.CANCELLED:  # a try that left just before its end would be of no use
        return max(pause, took * 1.2)
    pause = call.policy.refusal_pause if run.latest.is_refused else pause
    # A time limit that is new at each try covers the pause too, and must not end because of it.
    own = [left for end, left in run.deadlines.items() if end not in known]
    return max(0, min([pause, *(left - max(_SPARE, 3 * took) for left in own)]))


def _renews_a_credential(run: Run, call: Call) -> bool:
    if not asks_for_a_credential(run.reply):
        return False
    return call.url == run.renews_at if run.renews_at else call.aims().route not in run.failed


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
