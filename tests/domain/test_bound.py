import random

import pytest
from driving import DAY, Driver, reply
from hypothesis import given, settings
from hypothesis import strategies as st

from retryledger import InvalidInput, Policy, bound, simulate
from retryledger.domain import Reply
from retryledger.domain.commands import schedule
from retryledger.domain.simulation.longest_walk import Edge, fastest_walk
from retryledger.domain.simulation.simulator import peak
from retryledger.domain.simulation.worst_case import REPLIES


@pytest.mark.parametrize(
    ("policy", "replies", "triggers", "most"),
    [
        ("rapidload-legacy", ["unexpected"], [], 1440),
        ("rapidload", ["http_5xx"], ["auto"], 3),
        ("rapidload", ["degraded"], ["auto"], 4),
        ("rapidload", ["ok"], ["change"], 24),
        ("rapidload", ["http_5xx"], ["change"], 66),
        ("rapidload", ["retry-after"], [], 1440),
        ("source-monitor", ["timeout"], [], 69),
        ("source-monitor", ["connection"], [], 79),
        ("default", REPLIES, ["change", "auto"], 24),
        ("default", ["http_5xx"], [], 3),
        ("default", ["http_4xx"], [], 3),  # by way of a 408
        ("rapidload", ["http_4xx"], [], 1),
        (Policy.of("rapidload", change_interval="2h"), ["ok"], ["change"], 12),
        (Policy.of(every="5h"), ["ok"], [], 5),
        (Policy.of(max_attempts=1000, budget=50), REPLIES, ["change", "auto"], 50),
        ("rapidload", REPLIES, ["change", "auto"], 1440),
        ("source-monitor", REPLIES, ["change", "auto"], 126),
        ("webhook", REPLIES, ["change", "auto"], 24),
        ("default", ["stale"], [], 9),  # two free resends with each of three attempts
        ("rapidload", ["stale"], [], 3),
        ("default", ["authentication"], [], 3),  # by way of x-should-retry
        ("guard", REPLIES, [], 6159),
        (Policy.of("guard", budget=24), REPLIES, [], 24),
        (Policy.of("guard", budget=24, count_successes=True), ["ok"], ["change"], 24),
        (Policy.of("rapidload-legacy", budget=7), ["ok"], ["change"], 7),
    ],
)
def test_the_bound_and_its_witness(policy, replies, triggers, most):
    found = bound(policy, replies=replies, triggers=triggers)
    assert found.max_submissions == most
    assert simulate(found.witness, policy).peak == most


def test_a_policy_that_can_resend_without_waiting_has_no_bound():
    found = bound("rapidload-legacy")
    assert found.max_submissions is None
    assert {send.at for send in simulate(found.witness, "rapidload-legacy").sends} == {0}


def test_a_broken_budget_would_show_in_the_bound(monkeypatch):
    monkeypatch.setattr(schedule, "budget_frees_at", lambda job, policy: None)
    assert bound("default").max_submissions > 24


def test_the_window_may_straddle_the_end_of_a_run_of_deferrals():
    policy = Policy.of(budget=None)
    found = bound(policy, replies=["retry-after"], triggers=["auto"])
    assert (
        found.max_submissions > bound(policy, replies=["retry-after"], triggers=[]).max_submissions
    )
    assert simulate(found.witness, policy).peak == found.max_submissions


def test_unknown_names_are_refused():
    with pytest.raises(InvalidInput, match="no trigger is called 'explicit'"):
        bound(triggers=["explicit"])


@given(
    st.lists(
        st.lists(st.tuples(st.integers(0, 3), st.integers(1, 9)), max_size=3),
        min_size=4,
        max_size=4,
    ),
    st.integers(1, 300),
)
def test_skipping_repeated_steps_finds_the_same_walk_as_taking_each(graph, limit):
    longest = [[0] * 4]  # by the time left, then by node
    for left in range(1, limit):
        longest.append(
            [
                max((1 + longest[left - c][to] for to, c in out if c <= left), default=0)
                for out in graph
            ]
        )
    edges = [[Edge(to, cost, (to, cost)) for to, cost in out] for out in graph]
    node, walk, _ = fastest_walk(edges, range(4), limit, None)
    assert len(walk) == max(longest[-1])
    assert sum(cost for _, cost in walk) < limit
    for step in walk:
        assert step in graph[node]
        node = step[0]


random_policies = st.builds(
    Policy.of,
    st.sampled_from(["default", "rapidload", "source-monitor"]),
    max_attempts=st.integers(1, 4),
    base_delay=st.sampled_from([300, 1000, 4000]),
    multiplier=st.sampled_from([1, 2, 3]),
    retry_after_min=st.sampled_from([600, 2000]),
    retry_after_growth=st.sampled_from([None, 9000]),
    deferral_limit=st.sampled_from([None, 7000, 3 * DAY]),
    change_interval=st.sampled_from([900, 3600, 20_000]),
    auto_failed_limit=st.integers(0, 3),
    auto_refresh_after=st.sampled_from([5000, DAY]),
    budget=st.sampled_from([None, None, 10, 60]),
    every=st.sampled_from([None, None, 9000]),
)


@settings(max_examples=20)
@given(
    random_policies,
    st.lists(st.sampled_from(REPLIES), min_size=1, max_size=3, unique=True),
    st.lists(st.sampled_from(["change", "auto"]), unique=True),
    st.integers(),
)
def test_no_random_schedule_beats_the_bound(policy, replies, triggers, seed):
    most = bound(policy, replies=replies, triggers=triggers).max_submissions
    chance = random.Random(seed)
    for lateness in (0, 0, 0.05, 0.3):
        job = Driver(policy)

        def dawdle(job=job, lateness=lateness):
            if chance.random() < lateness:
                job.wait(chance.choice([1, 900, 3600, chance.uniform(0, 3 * DAY)]))
            for trigger in chance.sample(triggers, len(triggers)):
                if chance.random() < 0.8:
                    job.ask(trigger)

        for _ in range(min(3 * most + 20, 400)):
            dawdle()
            if job.job.run_at is None:
                continue
            job.claim_when_due()
            dawdle()
            name = chance.choice(replies)
            if name == "retry-after":
                job.answer(429, chance.choice([0, 0, 0, chance.uniform(0, DAY)]))
            elif name == "http_4xx":
                job.answer(chance.choice([404, 408, 410]))
            elif name == "stale":
                job.answer(Reply(outcome="connection", unsent="stale"))
            elif name in ("ok", "degraded", "timeout", "connection", "claim_expired"):
                job.answer(reply(name))
            else:
                job.answer(Reply(outcome=name, should_retry=chance.choice([None, True, False])))
        assert peak(job.claims) <= most
