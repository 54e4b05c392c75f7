import pytest

from retryledger import InvalidInput, Policy, Scenario, simulate


def test_legacy_resends_once_a_minute_and_default_stops_it():
    scenario = Scenario(duration=86_399, phases=[{"outcome": "unexpected"}])
    legacy = simulate(scenario, "rapidload-legacy")
    assert [send.at for send in legacy.sends] == list(range(0, 86_400, 60))
    assert legacy.pending
    assert simulate(scenario) == simulate(scenario)
    assert (simulate(scenario).submissions, simulate(scenario).pending) == (3, False)


def test_the_cost_is_the_work_given_up_or_delayed():
    phases = [{"outcome": "http_5xx"}, {"at": 1000, "outcome": "ok"}]
    scenario = Scenario(phases=phases, successes=[1000], jitter=False)
    default, delivery = simulate(scenario), simulate(scenario, "delivery")
    assert (default.given_up, default.delayed) == (1, 0)
    assert (delivery.given_up, delivery.delayed, delivery.delay) == (0, 1, 800)


def test_changes_within_the_throttle_are_merged_and_counted_as_delayed():
    scenario = Scenario(
        phases=[{"outcome": "ok"}], demands=[{"at": 60}, {"at": 120}], successes=[0, 60, 120]
    )
    run = simulate(scenario)
    assert ([send.at for send in run.sends], run.delayed, run.delay) == ([0, 3600], 2, 3540)


def test_a_policy_that_never_waits_is_refused_rather_than_run_for_ever():
    with pytest.raises(InvalidInput, match="without waiting"):
        simulate(
            Scenario(phases=[{"outcome": "timeout"}]), Policy.of("rapidload-legacy", base_delay=0)
        )


def test_a_status_saved_with_a_decimal_point_is_that_status():
    (phase,) = Scenario.model_validate({"phases": [{"status": 429.0}]}).phases
    assert (phase.status, phase.outcome) == (429, "http_429")
