"""What the guard promises when several callers fail at once, in any order."""

from datetime import timedelta

from driving import START
from hypothesis import given, settings
from hypothesis import strategies as st

from retryledger.domain import Outcome, Policy, Reply, fold, guard
from retryledger.domain.commands.guard import Refusal, Try
from retryledger.domain.guard import Standing, Subject
from retryledger.domain.guard_limits import Circuit, Traffic

POLICY = Policy.of("guard", jitter=0, retry_share=False)
FAILURE = Reply(outcome=Outcome.HTTP_5XX, status=500)


class Callers:
    """Each is in a process of its own, which hears of the trouble only when it fails itself."""

    def __init__(self, policy, same_request):
        self.policy, self.same_request = policy, same_request
        self.now, self.sent, self.out, self.aware = START, 0, {}, set()
        self.jobs, self.events, self.circuit = {}, {}, Circuit()

    def act(self, caller, reply=FAILURE):
        """The caller's request is answered or, if it has none out, it tries to send one."""
        if caller in self.out:
            subject, tried = self.out.pop(caller)
            duration = (self.now - tried.sent_at).total_seconds()
            reply = reply.model_copy(update={"duration": duration})
            before = self._standing(subject)
            self._keep(guard.leave(subject, before, tried, reply, self.now, self.policy))
            self.aware.add(caller)
            return
        subject = Subject("a" if self.same_request else str(self.sent), "k", "POST", "http://h/a")
        tried = Try(self.now)
        if caller in self.aware or self.policy.count_successes:
            decided = guard.enter(subject, self._standing(subject), self.now, self.policy)
            if isinstance(decided, Refusal):
                assert decided.run_at > self.now
                return
            self._keep(decided[0])
            tried = decided[1]
        self.out[caller] = subject, tried
        self.sent += 1

    def _standing(self, subject):
        return Standing(self.jobs.get(subject.id), self.circuit, Traffic())

    def _keep(self, standing):
        self.circuit = standing.circuit
        for step in standing.steps:
            self.jobs[step.job.id] = step.job
            self.events.setdefault(step.job.id, []).extend(step.events)


@settings(max_examples=60)
@given(st.integers(1, 6), st.booleans(), st.randoms(use_true_random=True))
def test_each_other_caller_adds_at_most_one_request(count, same_request, chance):
    callers = Callers(POLICY, same_request)
    for _ in range(200):
        callers.now += timedelta(seconds=chance.choice([0, 0, 0, 0, 0.001, 0.01, 0.3]))
        callers.act(chance.randrange(count))
        waits = (int((callers.now - START).total_seconds()) + 1).bit_length() - 1
        assert callers.sent <= (4 if same_request else 20) + (count - 1) + waits


@settings(max_examples=60)
@given(st.booleans(), st.randoms(use_true_random=True))
def test_any_order_of_replies_folds_and_keeps_the_budget(counts_successes, chance):
    callers = Callers(Policy.of(POLICY, budget=9, count_successes=counts_successes), True)
    replies = [
        FAILURE,
        Reply(outcome=Outcome.OK),
        Reply(outcome=Outcome.UNKNOWN),
        Reply(outcome=Outcome.HTTP_429, status=429, retry_after=3),
    ]
    for _ in range(80):
        callers.now += timedelta(seconds=chance.choice([0, 0, 1, 5, 130]))
        callers.act(chance.randrange(4), chance.choice(replies))
    assert {id: fold(events) for id, events in callers.events.items()} == callers.jobs
    if counts_successes:
        assert callers.sent == callers.jobs["a"].submissions <= 9
