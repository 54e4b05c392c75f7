"""Checking each call of one kind before it leaves, and passing on how it ended."""

import time
from collections.abc import Generator
from dataclasses import dataclass, replace

from retryledger.adapters.clients.replies import CANCELLED
from retryledger.adapters.logger import log
from retryledger.domain.commands import guard as commands
from retryledger.domain.commands.guard import Refusal
from retryledger.domain.errors import NotDue
from retryledger.domain.guard import Mode, url_mark
from retryledger.domain.masking import mask
from retryledger.domain.outcomes import FAILURES, Outcome, Reply
from retryledger.domain.policy import Policy
from retryledger.domain.time import spoken
from retryledger.domain.urls import digest, route
from retryledger.guarding.batch import Warned
from retryledger.guarding.call import Call, Held, Stop
from retryledger.guarding.counts import Repeats, stored_url
from retryledger.guarding.recorder import Recorder
from retryledger.guarding.runs import Run, Runs
from retryledger.guarding.waiting import Wait, Waits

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
    stored_at: float
    may_be_held: bool = False
    sample: object = None
    """The latest response or error, from which a held call's is made."""


class Checker:
    """`before` and `after` return what to wait for, which for a healthy call is nothing.

    mode: the most that these calls' guards may do. is_fixed: the ledger's mode cannot lower it.
    """

    def __init__(self, recorder: Recorder, policy: Policy, mode: Mode, *, is_fixed: bool) -> None:
        self.recorder = recorder
        self.policy = policy
        self.repeats = Repeats()
        self.failing: dict[str | None, Failing] = {}
        self._runs = Runs()
        self._mode = mode
        self._is_fixed = is_fixed
        self._stored_at = 0.0
        self._warned_at: dict[Stop, float] = {}
        recorder.sweeps += self._runs.sweep, self.repeats.sweep

    def mode(self) -> Mode:
        ledgers = self.recorder.mode
        return self._mode if self._is_fixed or ledgers == "enforce" else ledgers

    def is_off(self) -> bool:
        is_off = self.mode() == "off"
        # A forked child has no thread yet, and would never hear that guards are on again.
        return is_off and (self._is_fixed or self.recorder.is_ready)

    def before(self, call: Call) -> Waits | None:
        """Afterwards, a call that `is_refused` should not be sent."""
        run = self._runs.current(call.started)
        pause = self._runs.enter(run, call) if run else None
        if pause is not None or not self.recorder.is_ready or self._must_ask(call):
            return self._wait(call, run, pause)
        return None

    def after(self, call: Call, reply: Reply) -> Waits | None:
        recorder = self.recorder
        call.reply, call.elapsed = reply, recorder.time() - call.started
        if call.would_stop:
            self._count(call.would_stop, succeeded=reply.outcome is Outcome.OK)
        self._runs.leave(call)
        is_urgent = call.stored is not None and call.stored.is_counted
        if reply.outcome in FAILURES:
            is_urgent |= self._note_failure(call, reply)
        elif call.id:
            self.failing.pop(call.id, None)
        call.exchange = None
        if recorder.is_down:
            recorder.stand_in.leave(call)
        elif is_urgent:
            wait = Wait(self.policy.store_timeout, recorder.add_now(call), is_optional=True)
            # A task that is being cancelled must not wait.
            is_cut_off = reply is CANCELLED or reply.outcome is Outcome.UNKNOWN
            return None if is_cut_off else (each for each in [wait])
        recorder.add(call)
        return None

    def held(self, call: Call) -> Held:
        refusal = call.refusal
        assert refusal
        left = max(0.0, (refusal.run_at - self.recorder.now()).total_seconds())
        what = " ".join(filter(None, (call.method, mask(call.url, None))))
        message = f"retryledger refused {what}: {refusal.why}; try again in {spoken(left)}"
        failing = self.failing.get(call.id)
        not_due = NotDue(message, refusal.run_at, refusal.reason, _job_id(call))
        return Held(not_due, left, failing and failing.sample)

    def refuse(self, call: Call) -> None:
        """Take note of a call that was not sent. A caller that spins on these is slowed too."""
        assert call.refusal
        self._count(self._stop(call, call.refusal))
        failure = call.refusal.failure or Reply(outcome=Outcome.UNEXPECTED)
        self._runs.leave(seen := replace(call, reply=failure))
        seen.exchange = call.exchange = None
        if call.gave_up:
            self.recorder.withdraw(call)

    def _must_ask(self, call: Call) -> bool:
        """This also finds the id of a call whose success would end a job's episode."""
        known, policy = self.recorder.known, self.policy
        is_counted = call.is_limited or policy.count_successes
        if is_counted or (known.jobs and url_mark(call.url) in known.marks):
            call.identify()
        hold = known.jobs.get(call.id or "")
        return is_counted or (hold is not None and bool(hold or policy.budget))

    def _wait(self, call: Call, run: Run | None, pause: float | None) -> Waits:
        recorder = self.recorder
        if not recorder.is_ready:  # a new process has to hear of holds before its first call
            yield Wait(self.policy.store_timeout, recorder.catch_up(), is_optional=True)
            recorder.is_ready = True
        if self.is_off():
            return
        if run and pause is not None:
            yield from self._slow(call, run, pause)
        if not call.refusal and self._must_ask(call):
            yield from self._ask(call)
        if call.refusal and self.mode() != "enforce":
            call.would_stop, call.is_jobless = self._stop(call, call.refusal), True
        elif call.refusal and (last := call.refusal.failure) and last.detail == CANCELLED.detail:
            # Its caller stopped waiting last time. If it does not this time, the call goes.
            self._count(self._stop(call, call.refusal))
            call.refusal = None
            yield Wait((last.duration or 0) + 1)
        tried = call.remembered or call.stored
        call.started = tried.sent_at.timestamp() if tried else recorder.time()

    def _slow(self, call: Call, run: Run, pause: float) -> Waits:
        enforced, is_spinning = self.mode() == "enforce", run.latest.is_refused
        url = call.url if call.url == run.latest.url else route(call.url)
        if not is_spinning:
            is_same = call.identify() is not None and call.id == run.latest.id
            call.is_jobless |= not is_same  # or a loop would leave a job for each of its tries
            run.job_id = call.id if is_same else digest("loop", call.kind, call.site or "", url)
        job = self.recorder.loop_job(run.job_id) if run.job_id else None
        if job and job.paused:
            call.id, call.refusal = job.id, commands.paused(self.recorder.now(), self.policy)
        elif run.job_id and not is_spinning:
            if commands.is_lifted(job):
                return
            stop = Stop(call.kind, url, call.site, "slowed", enforced)
            self._warn(stop, run.job_id, "it keeps coming straight back after each failure")
            if enforced:
                self._count(stop)
            else:
                call.would_stop = stop
        if enforced:
            try:
                yield Wait(pause)
            finally:
                run.ended_at = self.recorder.time()

    def _ask(self, call: Call) -> Waits:
        deadline = time.monotonic() + _LONGEST_WAIT
        while refusal := (yield from self._decide(call)):
            left = (refusal.run_at - self.recorder.now()).total_seconds()
            is_brief = refusal.reason in ("rate", "retry_after") and not call.gave_up
            if not is_brief or time.monotonic() + left > deadline:
                call.refusal = refusal
            if call.refusal or self.mode() != "enforce":
                break
            yield Wait(max(left, 0.001))

    def _decide(self, call: Call) -> Generator[Wait, None, Refusal | None]:
        recorder, limit = self.recorder, self.policy.store_timeout
        if not recorder.is_down:
            answer = recorder.ask(call)
            try:
                yield Wait(limit, answer)
            except GeneratorExit:
                recorder.withdraw(call)
                raise
            if answer.done() and (decided := answer.result()):
                return decided if isinstance(decided, Refusal) else None
            call.gave_up = True
            recorder.mark_down(f"it did not answer within {spoken(limit)}")
        return recorder.stand_in.enter(call)

    def _note_failure(self, call: Call, reply: Reply) -> bool:
        """Whether it has to be stored at once."""
        policy, now = self.policy, call.started + call.elapsed
        if not call.is_routine or policy.budget:
            call.identify()
        if call.id is None or call.is_jobless or not commands.counts_against(reply, policy):
            return call.is_limited
        self.recorder.known.add(call.id)
        failing = self.failing.get(call.id)
        if failing is None or now - failing.stored_at > policy.abandon_after:
            if len(self.failing) >= _MOST_KEPT:
                self.failing = dict(list(self.failing.copy().items())[_MOST_KEPT // 2 :])
            failing = self.failing[call.id] = Failing(now, now)
        is_old = now - failing.since >= policy.hold_after
        failing.may_be_held = bool(is_old or call.stored or commands.named_wait(reply, policy))
        is_due = abs(now - min(failing.stored_at, self._stored_at)) >= _STORED_EVERY
        if is_due:
            failing.stored_at = self._stored_at = now
        return is_due or failing.may_be_held or call.is_limited or bool(policy.budget)

    def _stop(self, call: Call, refusal: Refusal) -> Stop:
        # A URL that changes at each try must not get a count, and so an event, each time.
        url = route(call.url) if refusal.reason in ("circuit", "rate") or call.key else call.url
        stop = Stop(call.kind, url, call.site, refusal.reason, self.mode() == "enforce")
        self._warn(stop, _job_id(call), refusal.why)
        return stop

    def _count(self, stop: Stop, *, succeeded: bool = False) -> None:
        self.recorder.backlog.stopped.append((stop, self.recorder.now(), succeeded))

    def _warn(self, stop: Stop, id: str, why: str) -> None:
        """Once a minute for each line, route and reason."""
        like, now = stop._replace(url=route(stop.url)), time.monotonic()
        if now < self._warned_at.get(like, -_WARN_EVERY) + _WARN_EVERY:
            return
        if len(self._warned_at) >= _MOST_KEPT:
            self._warned_at = {}
        self._warned_at[like] = now
        self.recorder.backlog.warned.append(Warned(id, stop, self.policy))
        self.recorder.rouse()
        verb = _VERBS.get(stop.reason, "refuse")
        log(
            "warning",
            "guard",
            "call",
            job=id,
            decision=verb if stop.enforced else f"would {verb}",
            reason=why,
            site=stop.site,
            url=stored_url(self.recorder.secret, stop.url),
            kind=stop.kind,
            lift=f"retryledger retry {id}",
        )


def _job_id(call: Call) -> str:
    return call.id or digest("upload", call.kind, call.url)
