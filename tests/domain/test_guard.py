"""What the guard's rules promise, whatever the order of callers and replies."""

from datetime import timedelta

from driving import START
from hypothesis import given, settings
from hypothesis import strategies as st

from retryledger import bound
from retryledger.domain import Outcome, Policy, Reply, create, fold
from retryledger.domain.commands import guard
from retryledger.domain.guard import next_turn

POLICY = Policy.of("guard")
FAILURE = Reply(outcome=Outcome.HTTP_5XX, status=500)


class Callers:
    """Each asks about the same request before it sends, as it does once it has heard of the job."""

    def __init__(self, policy):
        step = create("http://h/a", START, guarded=True)
        self.policy, self.job, self.events = policy, step.job, list(step.events)
        self.now, self.sent, self.out = START, [], {}

    def act(self, caller, reply=FAILURE):
        """The caller's request is answered or, if it has none out, it tries to send one."""
        if tried := self.out.pop(caller, None):
            duration = (self.now - tried.sent_at).total_seconds()
            reply = reply.model_copy(update={"duration": duration})
            if guard.concerns(self.job, tried, reply, self.policy):
                self._keep(guard.settle(self.job, tried, reply, self.now, self.policy))
        elif refusal := guard.refusal(self.job, self.now, self.policy):
            assert refusal.run_at > self.now
        else:
            tried = guard.Try(self.now)
            if guard.must_claim(self.job, self.policy):
                step, tried = guard.admit(self.job, tried, self.policy)
                self._keep(step)
            self.out[caller] = tried
            self.sent.append(self.now)

    def _keep(self, step):
        self.job = step.job
        self.events += step.events


@settings(max_examples=20)
@given(st.integers(1, 6), st.randoms(use_true_random=True))
def test_a_held_request_goes_once_after_each_wait_however_many_callers_it_has(count, chance):
    callers = Callers(POLICY)
    for _ in range(600):
        callers.now += timedelta(seconds=chance.choice([0, 0, 0.1, 1, 3]))
        callers.act(chance.randrange(count))
    ages = [(at - START).total_seconds() for at in callers.sent]
    held = [age for age in ages if age > 100]
    assert len(held) > 5
    assert all(later - age >= 0.09 * age for age, later in zip(held, held[1:], strict=False))  # noqa: RUF007


@settings(max_examples=40)
@given(st.sampled_from([None, False, True]), st.randoms(use_true_random=True))
def test_any_order_of_replies_and_retries_folds_and_keeps_the_budget(counts_successes, chance):
    budget = {} if counts_successes is None else {"budget": 9, "count_successes": counts_successes}
    callers = Callers(Policy.of(POLICY, **budget))
    replies = [
        *(FAILURE, FAILURE, Reply(outcome=Outcome.OK), Reply(outcome=Outcome.UNKNOWN)),
        Reply(outcome=Outcome.HTTP_4XX, status=404),
        Reply(outcome=Outcome.HTTP_429, status=429, retry_after=30),
    ]
    for _ in range(80):
        callers.now += timedelta(seconds=chance.choice([0, 0, 1, 5, 130]))
        callers.act(chance.randrange(4), chance.choice(replies))
        if not counts_successes and chance.random() < 0.05:
            callers._keep(guard.lift(callers.job, callers.now))
    assert fold(callers.events) == callers.job
    if counts_successes:
        assert len(callers.sent) == callers.job.submissions <= 9


@given(st.lists(st.sampled_from([0, 0, 0, 0.01, 0.1, 0.3]), min_size=60, max_size=60))
def test_a_loop_sends_at_most_30_in_its_first_5_s_and_never_waits_long(pauses):
    now = turn = 0
    for tries, pause in enumerate(pauses, 1):
        assert turn - now <= 0.5001
        now = max(now, turn)
        assert tries <= 30 or now > 5
        turn = next_turn(turn, now, tries, POLICY)
        now += pause


def test_the_bound_is_reached_and_no_other_rhythm_beats_it():
    policy = Policy.of(POLICY, abandon_after="6h", hold_after=10)
    most = bound(policy).max_submissions

    def sent_in_a_day(burst):
        callers, end = Callers(policy), START + timedelta(days=1)
        while callers.now < end:
            callers.act(0)
            callers.act(0)
            tries = callers.job.episode.submissions
            wait = next_turn(0, 0, tries, policy)
            callers.now = max(callers.now + timedelta(seconds=wait), callers.job.due_at)
            if tries >= burst:
                callers.now = callers.job.due_at + timedelta(seconds=policy.abandon_after)
        return len(callers.sent)

    assert 0.9 * most < max(map(sent_in_a_day, (20, 60, 110, 125, 1000))) <= most
