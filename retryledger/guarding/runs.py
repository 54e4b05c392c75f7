"""Following each caller's run of failures, to slow the ones that are loops. It needs no store."""

from collections import deque
from collections.abc import Hashable
from dataclasses import dataclass, field

from retryledger.adapters.clients import replies, stacks, tasks
from retryledger.domain.guard import RUN_ENDS_AFTER, asks_for_a_credential, is_long_poll, next_turn
from retryledger.domain.job import Job
from retryledger.domain.outcomes import FAILURES, Outcome, Reply
from retryledger.guarding.call import Call

# Stacks keep their variables alive, so one is kept from this try on, for only this many seconds.
_COMPARED_FROM, _STACK_LASTS = 3, 1.0
_LONGEST_CYCLE = 4
# A pause leaves at least this many seconds of a try's own time limit.
_SPARE = 0.1


@dataclass(slots=True, eq=False)
class Run:
    """What one caller has done since its last success."""

    latest: Call
    ended_at: float
    turn: float = 0.0
    """When its next try may go, if it is a loop."""
    reply: Reply = replies.NOT_SENT
    """The latest that counted as a failure."""
    tries: int = 0
    has_retried: bool = False
    failed: deque[Hashable] = field(default_factory=lambda: deque(maxlen=_LONGEST_CYCLE))
    """What its latest failures were after."""
    renews_at: str | None = None
    """Where it fetches a credential between its 401s."""
    stack: stacks.Stack | None = None
    loop: stacks.LoopingFrame | None = None
    time_limits: dict[int, float] = field(default_factory=dict)
    name: tuple[str, str] | None = None
    """The id and URL of the job by which an operator can lift its slowing, or pause it."""
    job: Job | None = None
    """That job, as of the last look at the store."""

    def restart(self) -> None:
        self.tries, self.has_retried = 0, False
        self.stack = self.loop = self.name = self.job = None

    def pause_for(self, call: Call) -> float | None:
        """How many seconds the call has to wait, if it is one of a loop that is too fast."""
        call.follows_a_failure = True
        call.is_retry = any(aim in self.failed for aim in call.aims())
        if not call.is_retry:
            return None
        took = self.latest.elapsed
        call.is_jobless = is_long_poll(self.reply, took, call.started - self.ended_at)
        if self.tries + 1 < _COMPARED_FROM or not (loop := self._find_loop(call)):
            return None
        call.site, policy = loop.site, call.policy
        if self.tries + 1 < policy.slow_after:
            return None
        known, self.time_limits = self.time_limits, tasks.time_limits()
        pause = min(self.turn - call.started, 2 * policy.slow_gap)  # the clock may be put back
        if pause <= 0 or self.tries < policy.slow_after:
            return None
        if self.reply is replies.CANCELLED:  # a try that left just before its end would be useless
            return max(pause, took * 1.2)
        pause = policy.refusal_pause if self.latest.refusal else pause
        # A time limit that is new at each try covers the pause too, and must not end because of it.
        own = [left for timer, left in self.time_limits.items() if timer not in known]
        return max(0, min([pause, *(left - max(_SPARE, 3 * took) for left in own)]))

    def count(self, call: Call, aim: Hashable) -> None:
        # The first round of a cycle counts. But to give up one thing and try another is progress.
        if not call.is_retry and (self.has_retried or self.tries >= _LONGEST_CYCLE):
            self.restart()
        self.has_retried |= call.is_retry
        self.tries += 1
        sent_at = call.started
        if self.tries == 1:  # it may have left late, while its client loaded and connected
            self.turn = sent_at = call.started + call.elapsed
        self.turn = next_turn(self.turn, sent_at, self.tries, call.policy)
        if aim not in self.failed:
            self.failed.append(aim)

    def renews_a_credential(self, call: Call) -> bool:
        if not asks_for_a_credential(self.reply):
            return False
        return (
            call.url == self.renews_at if self.renews_at else call.aims().route not in self.failed
        )

    def _find_loop(self, call: Call) -> stacks.LoopingFrame | None:
        before, now = self.stack, stacks.stack()
        self.stack = now
        if before is None:
            return None
        if (loop := stacks.loop_between(before, now)) is None:
            self.restart()
        # An inner loop that ends is harmless, so the outermost is named, and keeps its name.
        elif self.loop is None or (loop.height < self.loop.height and not self.name):
            self.loop = loop
        return self.loop


class Runs(dict[Hashable, Run]):
    """Each caller's. A caller makes one call at a time, so no run needs a lock."""

    def current(self, call: Call) -> Run | None:
        run = self.get(_caller(call)) if self else None
        return run if run and call.started - run.ended_at < RUN_ENDS_AFTER else None

    def leave(self, call: Call, reply: Reply) -> None:
        run = self.current(call)
        if reply.outcome in FAILURES or call.redirect:
            if run is None:
                run = self[_caller(call)] = Run(call, call.started)
            # One redirect is routine. It is a try like any other once it leads to more.
            is_led_here = run.latest is not call and run.latest.redirect == (call.method, call.url)
            if not call.redirect or run.failed or is_led_here:
                aims, is_hop = call.aims(), call.redirect and is_led_here
                run.count(call, aims.route if is_hop else aims.failed(reply.status))
                run.reply = reply
            run.latest = call
        elif run is None or reply.outcome is not Outcome.OK:
            return
        elif run.renews_a_credential(call):
            run.renews_at, call.is_retry = call.url, True
            run.count(call, call.aims().path)
        else:  # any other success is progress
            self.pop(call.caller, None)
        run.ended_at = call.started + call.elapsed

    def sweep(self, now: float) -> list[Run]:
        """Let go of what is old, and return the rest."""
        for caller, run in self.copy().items():
            if abs(now - run.ended_at) > _STACK_LASTS:
                run.stack = None
            if abs(now - run.ended_at) > 2 * RUN_ENDS_AFTER:
                self.pop(caller, None)
        return list(self.values())


def _caller(call: Call) -> Hashable:
    """It is found once, since a task may begin or cease to wait for a call that is under way."""
    call.caller = call.caller or stacks.caller()
    return call.caller
