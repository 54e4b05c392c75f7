"""Checking each call of one kind before it leaves, and passing on how it ended."""

import time
from collections.abc import Generator
from dataclasses import dataclass
from typing import Protocol

from retryledger.adapters.clients.replies import CANCELLED
from retryledger.domain.commands import guard as commands
from retryledger.domain.commands.guard import Refusal
from retryledger.domain.errors import NotDue
from retryledger.domain.events import RefusalReason
from retryledger.domain.guard import Aims, Mode, url_mark
from retryledger.domain.masking import mask
from retryledger.domain.outcomes import FAILURES, Outcome, Reply
from retryledger.domain.policy import Policy
from retryledger.domain.time import spoken
from retryledger.domain.urls import digest, route
from retryledger.guarding.call import Call, Held, Stop
from retryledger.guarding.counts import Repeats
from retryledger.guarding.recorder import Recorder
from retryledger.guarding.runs import Run, Runs
from retryledger.guarding.waiting import Wait, Waits

# A host's rate, or the end of a wait that a server named, is waited out for this many seconds.
_LONGEST_WAIT = 1.05
# A failure is stored before its caller goes on, in case the process ends, but only this often.
_STORED_EVERY = 5.0
_MOST_FAILING = 1_000
_OK = Outcome.OK


class Request(Protocol):
    """What only some calls need to know about themselves."""

    def id(self) -> str | None: ...

    def aims(self) -> Aims: ...


@dataclass(slots=True)
class Failing:
    """What this process has seen of a request's failures."""

    since: float
    stored_at: float
    sample: object = None
    """The latest response or error, from which a held call's is made."""


class Checker:
    """`before` and `after` return what to wait for, which for a healthy call is nothing.

    mode: the most that these calls' guards may do. is_fixed: the ledger's mode cannot lower it.
    """

    def __init__(self, recorder: Recorder, policy: Policy, mode: Mode, *, is_fixed: bool) -> None:
        self.recorder = recorder
        self.policy = policy
        self.runs = Runs()
        self.repeats = Repeats()
        self.failing: dict[str, Failing] = {}
        self._mode = mode
        self._is_fixed = is_fixed
        self._stored_at = 0.0
        recorder.sweeps += self.runs.sweep, self.repeats.sweep

    @property
    def mode(self) -> Mode:
        ledgers = self.recorder.mode
        return self._mode if self._is_fixed or ledgers == "enforce" else ledgers

    def is_off(self) -> bool:
        if self._mode != "off" and (self._is_fixed or self.recorder.mode != "off"):
            return False
        if not self._is_fixed:
            self.recorder.start()  # or a forked child would never hear that it is on again
        return True

    def before(self, call: Call, request: Request) -> Waits | None:
        """Afterwards, a call that has a `refusal` and no `would_stop` should not be sent."""
        run = self.runs.current(call.started) if self.runs.of_caller else None
        pause = self.runs.enter(run, call, request.aims()) if run else None
        if pause is not None or not self.recorder.is_ready or self._must_ask(call, request):
            return self._wait(call, request, run, pause)
        return None

    def after(
        self,
        call: Call,
        request: Request,
        reply: Reply,
        redirect: tuple[str | None, str] | None = None,
    ) -> Waits | None:
        recorder = self.recorder
        call.reply, call.elapsed = reply, recorder.time() - call.started
        if reply.outcome is _OK and not (
            redirect or call.id or call.stored or self.runs.of_caller or recorder.is_down
        ):
            recorder.add(call)
            return None
        if call.would_stop:
            recorder.count(call.would_stop, succeeded=reply.outcome is Outcome.OK)
        run, failed = self.runs.current(call.started), reply.outcome in FAILURES
        if failed or redirect:
            self.runs.leave(run, call, request.aims(), redirect)
        elif run and reply.outcome is Outcome.OK:
            self.runs.succeed(run, call, request.aims())
        is_urgent = call.stored is not None and call.stored.is_counted
        if failed:
            is_urgent |= self._note_failure(call, request, reply)
        elif call.id in self.failing:
            self.failing.pop(call.id, None)
        if recorder.is_down:
            recorder.stand_in.leave(call)
        elif is_urgent:
            recorded = recorder.add_now(call)
            # A task that is being cancelled must not wait.
            is_cut_off = reply is CANCELLED or reply.outcome is Outcome.UNKNOWN
            return None if is_cut_off else _briefly(Wait(self.policy.store_timeout, recorded, True))
        recorder.add(call)
        return None

    def nears_a_hold(self, call: Call) -> bool:
        failing = self.failing.get(call.id or "")
        is_old = failing is not None and call.started - failing.since >= self.policy.hold_after / 2
        return is_old or call.stored is not None

    def keep(self, call: Call, sample: object) -> None:
        if failing := self.failing.get(call.id or ""):
            failing.sample = sample

    def sample(self, call: Call) -> object:
        failing = self.failing.get(call.id or "")
        return failing and failing.sample

    def held(self, call: Call) -> Held:
        refusal = call.refusal
        assert refusal
        left = max(0.0, (refusal.run_at - self.recorder.now()).total_seconds())
        what = " ".join(filter(None, (call.method, mask(call.url, None))))
        message = f"retryledger refused {what}: {refusal.why}; try again in {spoken(left)}"
        return Held(NotDue(message, refusal.run_at, refusal.reason, _job_id(call)), left)

    def refuse(self, call: Call, request: Request) -> None:
        """Take note of a call that was not sent. A caller that spins on these is slowed too."""
        assert call.refusal
        self.recorder.count(self._stop(call, call.refusal))
        if call.gave_up:
            self.recorder.withdraw(call)
        seen = Call(call.kind, call.method, call.url, call.site, call.policy, call.started, call.id)
        seen.is_retry, seen.refusal = call.is_retry, call.refusal
        seen.reply = call.refusal.failure or Reply(outcome=Outcome.UNEXPECTED)
        self.runs.leave(self.runs.current(call.started), seen, request.aims(), None)

    def _must_ask(self, call: Call, request: Request) -> bool:
        """This also finds the id of a call whose success would end a job's episode."""
        known, policy = self.recorder.known, self.policy
        is_counted = call.is_limited or policy.count_successes
        if not (is_counted or known.jobs):
            return False
        if call.id is None and (is_counted or url_mark(call.url) in known.marks):
            call.id = request.id()
        status, is_stale = known.jobs.get(call.id or ""), self.recorder.is_stale
        return is_counted or (status is not None and bool(status or policy.budget or is_stale))

    def _wait(self, call: Call, request: Request, run: Run | None, pause: float | None) -> Waits:
        if not self.recorder.is_ready:
            yield self.recorder.first_read(self.policy.store_timeout)
        if self.mode == "off":
            return
        if run and pause is not None:
            yield from self._slow(call, request, run, pause)
        if not call.refusal and self._must_ask(call, request):
            yield from self._ask(call)
        if call.refusal and self.mode != "enforce":
            call.would_stop, call.is_jobless = self._stop(call, call.refusal), True
        elif call.refusal and (last := call.refusal.failure) and last.detail == CANCELLED.detail:
            # Its caller stopped waiting last time. If it does not this time, the call goes.
            self.recorder.count(self._stop(call, call.refusal))
            call.refusal = None
            yield Wait((last.duration or 0) + 1)
        tried = call.remembered or call.stored
        call.started = tried.sent_at.timestamp() if tried else self.recorder.time()

    def _slow(self, call: Call, request: Request, run: Run, pause: float) -> Waits:
        recorder, enforced = self.recorder, self.mode == "enforce"
        if not run.was_refused:
            call.id = call.id or request.id()
            is_same = call.id is not None and call.id == run.latest.id
            call.is_jobless |= not is_same  # or a loop would leave a job for each of its tries
            url = call.url if call.url == run.latest.url else route(call.url)
            run.stop = Stop(call.kind, url, call.site, "slowed", enforced)
            run.job_id = call.id if is_same else digest("loop", call.kind, call.site or "", url)
        job = recorder.loop_job(run.job_id) if run.job_id else None
        if job and job.paused:
            call.id, call.refusal = job.id, commands.paused(recorder.now(), self.policy)
        elif run.stop and run.job_id and not run.was_refused:
            if commands.is_lifted(job):
                return
            why = "it keeps coming straight back after each failure"
            recorder.warn(run.stop, run.job_id, call, why)
            if enforced:
                recorder.count(run.stop)
            else:
                call.would_stop = run.stop
        if enforced:
            try:
                yield Wait(pause)
            finally:
                run.ended_at = recorder.time()

    def _ask(self, call: Call) -> Waits:
        deadline = time.monotonic() + _LONGEST_WAIT
        while refusal := (yield from self._decide(call)):
            left = (refusal.run_at - self.recorder.now()).total_seconds()
            is_brief = refusal.reason in ("rate", "retry_after") and not call.gave_up
            if not is_brief or time.monotonic() + left > deadline:
                call.refusal = refusal
            if call.refusal or self.mode != "enforce":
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

    def _stop(self, call: Call, refusal: Refusal) -> Stop:
        # A URL that changes at each try must not get a count, and so an event, each time.
        shared: tuple[RefusalReason, ...] = ("circuit", "rate")
        url = route(call.url) if refusal.reason in shared or call.key else call.url
        stop = Stop(call.kind, url, call.site, refusal.reason, self.mode == "enforce")
        self.recorder.warn(stop, _job_id(call), call, refusal.why)
        return stop

    def _note_failure(self, call: Call, request: Request, reply: Reply) -> bool:
        """Whether it has to be stored at once."""
        if reply.status != 404 or call.is_retry or self.policy.budget:
            call.id = call.id or request.id()
        if call.id is None or call.is_jobless or not commands.counts_against(reply, self.policy):
            return call.is_limited
        self.recorder.known.add(call.id)
        now = call.started + call.elapsed
        if len(self.failing) >= _MOST_FAILING and call.id not in self.failing:
            self.failing = dict(list(self.failing.copy().items())[_MOST_FAILING // 2 :])
        failing = self.failing.get(call.id)
        if failing is None or now - failing.stored_at > self.policy.abandon_after:
            failing = self.failing[call.id] = Failing(now, now)
        is_due = abs(now - min(failing.stored_at, self._stored_at)) >= _STORED_EVERY
        if is_due:
            failing.stored_at = self._stored_at = now
        policy = self.policy
        may_hold = now - failing.since >= policy.hold_after or commands.named_wait(reply, policy)
        return is_due or call.is_limited or bool(may_hold or policy.budget)


def _job_id(call: Call) -> str:
    return call.id or digest("upload", call.kind, call.url)


def _briefly(wait: Wait) -> Waits:
    yield wait
