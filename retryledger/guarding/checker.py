"""Checking each call of one kind before it leaves, and passing on how it ended."""

import time
from collections.abc import Generator
from dataclasses import dataclass, replace
from functools import lru_cache, partial

from retryledger.adapters.clients import stacks
from retryledger.adapters.clients.held import Held
from retryledger.adapters.clients.replies import CANCELLED, NOT_SENT
from retryledger.adapters.logger import log
from retryledger.domain.commands import guard
from retryledger.domain.commands.guard import Refusal, Try
from retryledger.domain.errors import NotDue
from retryledger.domain.guard import Mode, url_mark
from retryledger.domain.masking import mask
from retryledger.domain.outcomes import FAILURES, Outcome, Reply
from retryledger.domain.text import guarded_url
from retryledger.domain.time import spoken
from retryledger.domain.urls import digest, route
from retryledger.guarding.batch import ErrandBatch
from retryledger.guarding.call import Call, Stop
from retryledger.guarding.counts import origin
from retryledger.guarding.recorder import Recorder
from retryledger.guarding.runs import Run
from retryledger.guarding.waiting import WaitFor, Waits
from retryledger.services.limiter import Limiter

# A host's rate, or the end of a wait that a server named, is waited out for this many seconds.
_LONGEST_WAIT = 1.05
# A failure is stored before its caller goes on, in case the process ends, but only this often.
_STORED_EVERY = 5.0
_WARN_EVERY = 60.0
_MOST_KEPT = 1_000
_VERBS = {"slowed": "slow", "backoff": "hold", "retry_after": "hold"}


@dataclass(slots=True)
class Failing:
    """What this process has seen of a request's failures."""

    since: float
    may_be_held: bool = False
    sample: object = None
    """The latest response or error, from which a held call's is made."""


class Checker:
    """`before` and `after` return what to wait for, which for a healthy call is nothing.

    mode: the most that these calls' guards may do. is_fixed: the ledger's mode cannot lower it.
    """

    def __init__(self, recorder: Recorder, kind: str, mode: Mode, *, is_fixed: bool) -> None:
        self.recorder = recorder
        self.kind = kind
        self.policy, self._runs = recorder.kinds[kind]
        self.failing: dict[str | None, Failing] = {}
        self._mode = mode
        self._is_fixed = is_fixed
        self._stored_at = 0.0
        self._warned_at: dict[Stop, float] = {}
        applies = partial(Limiter.applies, recorder.config, kind, policy=self.policy)
        self._is_limited = lru_cache(_MOST_KEPT)(applies)
        self._has_limits = bool(recorder.config.hosts) or applies("http://any.example")

    @property
    def mode(self) -> Mode:
        ledgers = self.recorder.mode
        return self._mode if self._is_fixed or ledgers == "enforce" else ledgers

    def begin(self, method: str | None, url: str) -> Call | None:
        """None while guards are off."""
        recorder = self.recorder
        # A forked child has no thread yet, and would never hear that guards are on again.
        if self.mode == "off" and (self._is_fixed or recorder.is_ready):
            return None
        is_limited = self._has_limits and self._is_limited(origin(url))
        return Call(self.kind, method, url, stacks.site(), self.policy, is_limited, recorder.time())

    def before(self, call: Call) -> Waits | None:
        """Afterwards, a call that has a `refusal` should not be sent."""
        run = self._runs.current(call) if self._runs else None
        pause = run.pause_for(call) if run else None
        if pause is not None or not self.recorder.is_ready or self._must_ask(call):
            return self._wait(call, run, pause)
        return None

    def after(self, call: Call, reply: Reply) -> Waits | None:
        if call.is_ignored:
            call.intercepted = None
            return None
        recorder = self.recorder
        call.reply, call.elapsed = reply, recorder.time() - call.started
        is_special = call.id or call.is_limited or call.follows_a_failure or call.redirect
        if reply.outcome is Outcome.OK and not is_special:
            recorder.counts.add(call)  # nothing else has to hear of most calls
            call.intercepted = None
            return None
        self._runs.leave(call, reply)
        if call.would_stop:
            succeeded = reply.outcome is Outcome.OK
            recorder.counts.add_stop(call.would_stop, call.started, succeeded=succeeded)
        is_urgent = call.answer is not None and call.tried.is_counted
        if reply.outcome in FAILURES:
            is_urgent |= self._note_failure(call, reply)
        elif call.id:
            self.failing.pop(call.id, None)
        if recorder.is_down:
            recorder.stand_in.end(call)
        recorder.add(call)
        call.intercepted = None
        if not is_urgent or recorder.is_down:
            return None
        stored = WaitFor(self.policy.store_timeout, recorder.wake(), is_optional=True)
        is_cut_off = reply is CANCELLED or reply.outcome is Outcome.UNKNOWN
        return None if is_cut_off else (each for each in [stored])  # a cancelled task must not wait

    def held(self, call: Call) -> Held:
        refusal, failing = call.refusal, self.failing.get(call.id)
        assert refusal
        left = max(0.0, (refusal.run_at - self.recorder.now()).total_seconds())
        what = " ".join(filter(None, (call.method, mask(call.url, None))))
        message = f"retryledger refused {what}: {refusal.why}; try again in {spoken(left)}"
        not_due = NotDue(message, refusal.run_at, refusal.reason, _job_id(call))
        return Held(not_due, left, refusal.failure, failing and failing.sample)

    def refuse(self, call: Call) -> None:
        """Take note of a call that was not sent. A caller that spins on these is slowed too."""
        assert call.refusal
        self._report_refusal(call, call.refusal)
        self._runs.leave(call, call.refusal.failure or Reply(outcome=Outcome.UNEXPECTED))
        call.intercepted = None
        if call.gave_up:
            self._withdraw(call)

    def _must_ask(self, call: Call) -> bool:
        """This also finds the id of a call whose success would end a job's episode."""
        known, policy = self.recorder.known, self.policy
        is_counted = call.is_limited or policy.count_successes
        if is_counted or (known.marks and url_mark(call.url) in known.marks):
            call.identify()
        if is_counted or call.id is None or (hold := known.jobs.get(call.id)) is None:
            return is_counted
        failing = self.failing.get(call.id)  # its last failure may not be stored yet
        return bool(hold or policy.budget or (failing and failing.may_be_held))

    def _wait(self, call: Call, run: Run | None, pause: float | None) -> Waits:
        recorder = self.recorder
        if not recorder.is_ready:  # a new process has to hear of holds before its first call
            yield WaitFor(self.policy.store_timeout, recorder.wake(is_flush=True), is_optional=True)
            recorder.is_ready = True
        if self.mode == "off":
            call.is_ignored = True
            return
        if run and pause is not None:
            yield from self._slow(call, run, pause)
        if not call.refusal and self._must_ask(call):
            call.refusal = yield from self._ask(call)
        if (refusal := call.refusal) and self.mode != "enforce":
            self._report_refusal(call, refusal)
            call.refusal = None
        elif refusal and (last := refusal.failure) and last.detail == CANCELLED.detail:
            # Its caller stopped waiting last time. If it does not this time, the call goes.
            self._report_refusal(call, refusal)
            call.refusal = None
            yield WaitFor((last.duration or 0) + 1)
        call.started = recorder.time()

    def _slow(self, call: Call, run: Run, pause: float) -> Waits:
        if run.job and run.job.paused:
            call.id, call.refusal = run.job.id, guard.paused(self.recorder.now(), self.policy)
        elif not run.latest.refusal:  # one that spins on refusals is reported for those
            is_same = call.identify() is not None and call.id == run.latest.id
            call.is_jobless |= not is_same  # or a loop would leave a job for each of its tries
            if guard.is_lifted(run.job):
                return
            if run.name is None:
                url = call.url if call.url == run.latest.url else route(call.url)
                of_loop = digest("loop", call.kind, call.site or "", url)
                run.name = _job_id(call) if is_same else of_loop, url
            id, url = run.name
            stop = Stop(call.kind, url, call.site, "slowed", self.mode == "enforce")
            self._report(call, stop, id, "it keeps coming straight back after each failure")
        if self.mode == "enforce":
            try:
                yield WaitFor(pause, is_for_a_task=bool(run.loop and run.loop.is_async))
            finally:
                run.ended_at = self.recorder.time()

    def _ask(self, call: Call) -> Generator[WaitFor, None, Refusal | None]:
        deadline = time.monotonic() + _LONGEST_WAIT
        while isinstance(answer := (yield from self._answer(call)), Refusal):
            left = (answer.run_at - self.recorder.now()).total_seconds()
            is_brief = answer.reason in ("rate", "retry_after") and not call.gave_up
            if not is_brief or time.monotonic() + left > deadline:
                return answer
            if self.mode != "enforce":
                break
            yield WaitFor(max(left, 0.001))
        return None

    def _answer(self, call: Call) -> Generator[WaitFor, None, Refusal | Try]:
        recorder, limit = self.recorder, self.policy.store_timeout
        call.answer = None
        if not recorder.is_down:
            try:
                yield WaitFor(limit, recorder.do((ErrandBatch.ask, call)))
            except GeneratorExit:
                self._withdraw(call)
                raise
            if call.answer:
                return call.answer
            call.gave_up = True
            recorder.mark_down(f"it did not answer within {spoken(limit)}")
        return recorder.stand_in.ask(call)

    def _withdraw(self, call: Call) -> None:
        """Give back whatever the store may still grant to a call that will not be made."""
        call.gave_up, call.reply = True, NOT_SENT
        self.recorder.do((ErrandBatch.end, call))

    def _note_failure(self, call: Call, reply: Reply) -> bool:
        """Whether it has to be stored at once."""
        policy, now, known = self.policy, call.started + call.elapsed, self.recorder.known
        if not call.is_routine or policy.budget:
            call.identify()
        if call.id is None or call.is_jobless or not guard.counts_against(reply, policy):
            return call.is_limited
        if call.id not in known.jobs:
            known.hear([(call.id, "")])
            self.failing.pop(call.id, None)
        if call.id not in self.failing and len(self.failing) >= _MOST_KEPT:
            self.failing = dict(list(self.failing.copy().items())[_MOST_KEPT // 2 :])
        failing = self.failing.setdefault(call.id, Failing(now))
        is_old = now - failing.since >= policy.hold_after
        failing.may_be_held = bool(is_old or call.answer or guard.named_wait(reply, policy))
        if is_due := abs(now - self._stored_at) >= _STORED_EVERY:
            self._stored_at = now
        return is_due or failing.may_be_held or call.is_limited or bool(policy.budget)

    def _report_refusal(self, call: Call, refusal: Refusal) -> None:
        # A URL that changes at each try must not get a count, and so an event, each time.
        url = route(call.url) if refusal.reason in ("circuit", "rate") or call.key else call.url
        stop = Stop(call.kind, url, call.site, refusal.reason, self.mode == "enforce")
        call.is_jobless |= not stop.enforced
        self._report(call, stop, _job_id(call), refusal.why)

    def _report(self, call: Call, stop: Stop, id: str, why: str) -> None:
        """Count the call, and warn once a minute for each line, route and reason."""
        if stop.enforced:
            self.recorder.counts.add_stop(stop, call.started)
        else:  # it is counted once its outcome is known
            call.would_stop = stop
        like, now = stop._replace(url=route(stop.url)), time.monotonic()
        if now < self._warned_at.get(like, -_WARN_EVERY) + _WARN_EVERY:
            return
        if len(self._warned_at) >= _MOST_KEPT:
            self._warned_at = {}
        self._warned_at[like] = now
        named = replace(call, id=id, url=stop.url, intercepted=None, is_limited=False)
        self.recorder.do((ErrandBatch.slow if stop.reason == "slowed" else ErrandBatch.name, named))
        verb = _VERBS.get(stop.reason, "refuse")
        log(
            "warning",
            "guard",
            "call",
            job=id,
            decision=verb if stop.enforced else f"would {verb}",
            reason=why,
            site=stop.site,
            url=guarded_url(stop.url, self.recorder.secret),
            kind=stop.kind,
            lift=f"retryledger retry {id}",
        )


def _job_id(call: Call) -> str:
    return call.id or digest("upload", call.kind, call.url)
