"""Checking each call of one kind before it leaves, and passing on how it ended."""

import time
from collections.abc import Generator

from retryledger.adapters.clients.replies import NOT_SENT
from retryledger.domain.commands.guard import Refusal
from retryledger.domain.errors import NotDue
from retryledger.domain.outcomes import Outcome, Reply
from retryledger.domain.policy import Policy
from retryledger.domain.time import spoken
from retryledger.guarding.call import Call
from retryledger.guarding.challenges import Challenges
from retryledger.guarding.recorder import Recorder
from retryledger.guarding.sightings import Refused, Tally, masked
from retryledger.guarding.waiting import Wait, Waits

# A host's rate, or a wait that a client has obeyed and we have rounded up, is waited out for
# this many seconds rather than refused.
_LONGEST_WAIT = 1.05
# Refusals that come closer together than this many seconds are a loop that has to be slowed.
_REPEAT = 1.0
_MOST_PACED = 1_000


class Checker:
    """`before` and `after` return what to wait for, which for a healthy call is nothing."""

    def __init__(self, recorder: Recorder, policy: Policy, *, enforces: bool) -> None:
        self.recorder = recorder
        self.policy = policy
        self.challenges = Challenges()
        """Kept here, since a program may make a new client for each call."""
        self._enforces = enforces
        self._refused_at: dict[str, float] = {}

    def before(self, call: Call) -> Waits | None:
        """The waits end in NotDue if the call is refused."""
        recorder = self.recorder
        is_known = recorder.is_current or recorder.is_down
        is_counted = call.is_paced or self.policy.count_successes
        if is_known and not is_counted and not recorder.memory.is_troubled(call):
            return None
        return self._ask(call)

    def after(self, call: Call, reply: Reply) -> Waits | None:
        recorder = self.recorder
        if reply.status in self.policy.healthy_statuses:
            reply = Reply(outcome=Outcome.OK, status=reply.status)
        call.reply, call.elapsed = reply, recorder.time() - call.started
        has_claim = call.stored is not None and call.stored.is_counted
        if call.would_be_refused:
            recorder.add(call)
        elif recorder.is_down:
            recorder.add(call)
            recorder.memory.leave(call, recorder.now())
        elif (
            reply.outcome is Outcome.OK and not has_claim and not recorder.memory.is_troubled(call)
        ):
            recorder.add(call)
        elif reply.outcome is Outcome.UNKNOWN:  # a task that is being cancelled must not wait
            recorder.add_now(call)
        else:
            return self._await_record(call, Wait(self.policy.store_timeout, recorder.add_now(call)))
        return None

    def _await_record(self, call: Call, wait: Wait) -> Waits:
        """Wait, so that the failure counts even if the program then dies or another retries."""
        yield wait
        assert call.recorded
        if not (call.recorded.done() and call.recorded.result()):
            self._mark_slow()
            self.recorder.memory.leave(call, self.recorder.now())

    def _ask(self, call: Call) -> Waits:
        deadline = time.monotonic() + _LONGEST_WAIT
        while refusal := (yield from self._decide(call)):
            left = (refusal.run_at - self.recorder.now()).total_seconds()
            is_waited_out = refusal.reason == "rate" or (
                refusal.reason == "retry_after" and call.is_sdk_retry
            )
            if not is_waited_out or call.gave_up or time.monotonic() + left > deadline:
                yield from self._refuse(call, refusal, left)
                break
            if not self._enforces:
                break
            yield Wait(max(left, 0.001))
        tried = call.remembered or call.stored
        call.started = tried.sent_at.timestamp() if tried else self.recorder.time()

    def _decide(self, call: Call) -> Generator[Wait, None, Refusal | None]:
        recorder = self.recorder
        if not recorder.is_down:
            answer = recorder.ask(call)
            try:
                yield Wait(self.policy.store_timeout, answer)
            except GeneratorExit:
                self._withdraw(call)
                raise
            if answer.done() and (decided := answer.result()):
                return decided if isinstance(decided, Refusal) else None
            call.gave_up = True
            self._mark_slow()
        return recorder.memory.enter(call, recorder.now())

    def _refuse(self, call: Call, refusal: Refusal, left: float) -> Waits:
        subject = call.subject
        # A URL that changes at each try must not get a count, and so an event, each time.
        is_own = refusal.reason not in ("circuit", "retries", "rate") and subject.key is None
        url = masked(subject.url if is_own else call.endpoint)
        refused = Refused(subject.kind, url, refusal.reason, self._enforces)
        self.recorder.count(refused, Tally(self.recorder.now(), 1))
        if not self._enforces:
            call.would_be_refused = not call.gave_up  # or the store may yet grant it a claim
            return
        if call.gave_up:
            self._withdraw(call)
        if pause := self._pause(subject.id if is_own else url, left):
            yield Wait(pause)
            left -= pause
        what = " ".join(filter(None, (subject.method, masked(subject.url))))
        when = f"try again in {spoken(max(left, 0))}"
        message = f"retryledger refused {what}: {refusal.why}; {when}"
        raise NotDue(message, refusal.run_at, refusal.reason, subject.id)

    def _pause(self, name: str, left: float) -> float:
        """Some retry layers never stop or wait, and would otherwise spin on refusals."""
        if len(self._refused_at) >= _MOST_PACED:
            self._refused_at = {}
        now, pause = time.monotonic(), 0.0
        if now < self._refused_at.get(name, -_REPEAT) + _REPEAT:
            pause = max(0.0, min(self.policy.refusal_pause, left))
        self._refused_at[name] = now + pause
        return pause

    def _withdraw(self, call: Call) -> None:
        """Give back whatever the store may still grant to a call that will not be made."""
        call.gave_up, call.reply = True, NOT_SENT
        self.recorder.add_now(call)

    def _mark_slow(self) -> None:
        self.recorder.mark_down(f"it did not answer within {spoken(self.policy.store_timeout)}")
