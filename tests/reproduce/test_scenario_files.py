import json

import pytest

from retryledger import InvalidInput, Policy, Scenario, simulate
from retryledger.adapters.files.scenario_json import load_scenario, write_scenario
from retryledger.domain.simulation.ready_scenarios import READY

FAILS = {"outcome": "http_5xx"}


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ({"turns": [FAILS | {"times": 10**9}]}, "`times` of the turns add up to more than"),
        ({"turns": [FAILS | {"times": 10**30}]}, "`times` of the turns add up to more than"),
        ({"turns": [FAILS | {"times": 600_000}] * 2}, "`times` of the turns add up to more than"),
        ({"turns": [FAILS | {"wait": 10**400}]}, "turns.0.wait: .* from 0 to 100 years"),
        ({"phases": [FAILS], "duration": 1e30}, "duration: .* from 0 to 100 years"),
        ({"phases": [FAILS | {"status": 10**30}]}, "phases.0.status"),
        ({"phases": [FAILS], "jobs": [{"at": 0}] * 10_001}, "at most 10,000 `jobs`"),
        ('{"turns": [{"times": 1' + "0" * 5000 + "}]}", "thousands of digits"),
        ("[" * 100_000, "nested too deeply"),
        ({"phases": [{"at": 0}]}, "phases.0: give an `outcome`, or a `status`"),
        (
            {"phases": [FAILS | {"headers": {"A": "b\r\nC: d"}}]},
            "A must be printable ASCII text on one line",
        ),
        (
            {"phases": [FAILS | {"headers": {"Content-Length": 5}}]},
            "Content-Length is worked out from the body; leave it out",
        ),
        ({"turns": [FAILS], "jobs": [{"at": 0}]}, "go with `phases`"),
        ({"format": 2}, "newer retryledger"),
        ([FAILS], "one JSON object"),
        ('{"phases": [', "not a JSON scenario: .* line 1 .* cut short"),
        ('{"phases": [{"status": 500},]}', "comma"),
        ('// mine\n{"phases": []}', "no comments"),
        ("", "it is empty"),
        ('{"status": 500}\n{"status": 500}\n', "if it is a log, save a scenario"),
        ("[2025-03-04 10:00] GET / 500", "if it is a log, save a scenario"),
    ],
    ids=range(21),
)
def test_a_bad_file_is_refused_with_the_cause(tmp_path, content, cause):
    path = tmp_path / "s.json"
    path.write_text(content if isinstance(content, str) else json.dumps(content))
    with pytest.raises(InvalidInput, match=cause):
        load_scenario(path)


def test_a_run_of_millions_is_refused_once_its_pace_is_known(monkeypatch):
    monkeypatch.setattr("retryledger.domain.simulation.simulator._PACE_SAMPLE", 200)
    century = Scenario(phases=[FAILS], duration="36500d")
    with pytest.raises(InvalidInput, match="more than 1,000,000 submissions; shorten"):
        simulate(century, "rapidload-legacy")
    assert simulate(century, Policy.of("rapidload-legacy", max_attempts=201)).submissions == 201


@pytest.mark.parametrize("name", READY)
def test_a_ready_scenario_can_be_saved_and_simulated(tmp_path, name):
    write_scenario(load_scenario(name), tmp_path / "s.json")
    assert load_scenario(tmp_path / "s.json") == READY[name]
    assert simulate(load_scenario(name)).submissions >= 3


def test_a_file_wins_over_a_ready_name_and_a_wrong_name_lists_them(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "outage").write_text('{"phases": [{"status": 418}]}')
    assert load_scenario("outage").phases[0].outcome == "http_4xx"
    with pytest.raises(InvalidInput, match=r"neither a file nor a ready scenario \(outage, "):
        load_scenario("outtage")


def test_a_storm_is_the_sum_of_its_jobs():
    storm = Scenario(
        phases=[FAILS, {"at": 1000, "status": 200}],
        jobs=[{"at": 0, "done": 1000}, {"at": 10, "done": 20}, {"at": 950}],
        jitter=False,
    )
    run = simulate(storm)
    assert [send.at for send in run.sends] == [0, 10, 120, 130, 360, 950, 1070]
    assert (run.given_up, run.delayed, run.delay, run.peak) == (1, 1, 110, 3)
