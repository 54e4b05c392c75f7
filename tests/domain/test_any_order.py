"""What holds over any order of commands and replies."""

from datetime import timedelta

from driving import Driver, pauses, replies, reply
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from retryledger import domain
from retryledger.domain import Policy

policies = st.builds(
    Policy.of,
    st.sampled_from(["default", "rapidload", "delivery"]),
    max_attempts=st.integers(1, 4),
    budget=st.sampled_from([1, 3, 24]),
    change_interval=st.sampled_from([0, 3600]),
    circuit=st.sampled_from([None, 900]),
)


class AnyOrder(RuleBasedStateMachine):
    @initialize(policy=policies)
    def start(self, policy):
        self.driver = Driver(policy)
        self.tokens = []
        self.newest = "p1"
        self.owed = True  # a change that no claim has carried yet

    @rule(seconds=pauses)
    def time_passes(self, seconds):
        self.driver.wait(seconds)
        self.driver.advance()

    @rule()
    def claim(self):
        if self.driver.job.run_at:
            self.driver.now = max(self.driver.now, self.driver.job.run_at)
        step = self.driver.claim()
        if step.status in ("claimed", "polling"):
            self.tokens.append(step.job.claim.token)
        if step.status == "claimed":
            assert step.job.claim.payload == self.newest
            self.owed = False

    @rule(answer=replies | st.just(reply("pending")))
    def send(self, answer):
        self.claim()
        if self.tokens:
            self.driver.answer(answer, token=self.tokens[-1])

    @precondition(lambda self: self.tokens)
    @rule(answer=replies, which=st.integers(0, 5))
    def any_claim_reports(self, answer, which):
        self.driver.answer(answer, token=self.tokens[-1 - which % len(self.tokens)])

    @rule(payload=st.sampled_from(["p1", "p2", "p3"]))
    def change(self, payload):
        self.driver.ask("change", payload=payload)
        self.newest, self.owed = payload, True

    @rule(trigger=st.sampled_from(["auto", "explicit"]))
    def ask(self, trigger):
        self.driver.ask(trigger)

    @rule(command=st.sampled_from([domain.pause, domain.resume, domain.hit, domain.cancel]))
    def operate(self, command):
        self.driver.do(command)
        self.owed &= command is not domain.cancel

    @invariant()
    def the_fold_of_the_stored_events_equals_the_live_state(self):
        stored = [domain.dump_event(event) for event in self.driver.events]
        assert domain.fold(domain.load_event(*pair) for pair in stored) == self.driver.job

    @invariant()
    def no_episode_passes_its_cap(self):
        failures = 0
        for event in self.driver.events:
            if event.type in ("requeued", "succeeded") or getattr(event, "hold", "") == "circuit":
                failures = 0
            elif event.type == "retry_scheduled" or getattr(event, "ending", "") == "exhausted":
                failures += 1
            elif event.type == "reclaimed":
                failures -= 1
            elif event.type == "claimed":
                assert failures < self.driver.policy.max_attempts

    @invariant()
    def no_24_hours_pass_the_budget(self):
        claims = self.driver.claims
        for first, extra in zip(claims, claims[self.driver.policy.budget :], strict=False):
            assert extra - first >= timedelta(hours=24)

    def teardown(self):
        """No change is lost: left alone with a healthy server, the job sends what it owes."""
        if not hasattr(self, "driver"):
            return
        self.driver.do(domain.resume)
        for _ in range(20):
            self.send(reply(200))
        assert not self.owed
        assert self.driver.job.run_at is None


TestAnyOrder = AnyOrder.TestCase
TestAnyOrder.settings = settings(max_examples=80, stateful_step_count=40)
