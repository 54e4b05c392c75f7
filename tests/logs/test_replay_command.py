import json
import runpy
import socket

import pytest
import typer
from logs_samples import INCIDENT, ROOT, access_log, write
from typer.testing import CliRunner

from retryledger.adapters.files.scenario_json import load_scenario
from retryledger.cli.replay import replay
from retryledger.domain.errors import InvalidInput
from retryledger.domain.simulation.simulator import simulate
from retryledger.services import log_replay

app = typer.Typer()
app.command()(replay)


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run(*arguments, stdin=None):
    return CliRunner().invoke(app, list(map(str, arguments)), stdin, catch_exceptions=False)


def report(*arguments, stdin=None):
    return json.loads(run(*arguments, "--json", stdin=stdin).stdout)


def test_the_incident_gives_seven_loops_and_21_simulated_submissions():
    found = report(INCIDENT)
    assert (found["submissions"], found["urls"], found["skipped"]) == (1475, 7, 1)
    assert found["repeat_share"] == (1475 - 7) / 1475
    assert found["top"][0].keys() == {"url", "submissions", "failures"}
    assert [loop["simulated"] for loop in found["loops"]] == [3] * 7
    what_if = found["what_if"]
    assert (what_if["policy"], what_if["observed"], what_if["simulated"]) == ("default", 1475, 21)
    assert found["warnings"] == []


def test_the_bundled_log_is_what_its_generator_writes_and_says_it_is_synthetic():
    lines = runpy.run_path(str(INCIDENT.with_name("generate.py")))["lines"]()
    assert INCIDENT.read_text().splitlines() == lines
    assert "SYNTHETIC" in lines[0]


def test_the_benchmark_log_loops_in_one_line_of_fifty(tmp_path):
    runpy.run_path(str(ROOT / "benchmarks" / "replay_log.py"))["write_log"]("big.log", 100_000)
    found = log_replay.replay("big.log")
    assert found.what_if.observed / found.submissions == pytest.approx(0.02, abs=0.002)


def test_the_text_shows_the_cost_and_the_assumptions_beside_the_saving():
    text = run(INCIDENT).stdout
    for part in ("99.5% are repeats", "7 loops", "21 simulated", "0 given up", "Assumptions"):
        assert part in text


def test_replay_opens_no_connection_and_stores_nothing_unasked(tmp_path, monkeypatch):
    monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("it connected"))
    monkeypatch.setenv("RETRYLEDGER_DB", str(tmp_path / "ledger.db"))
    assert run(INCIDENT).exit_code == 0
    assert list(tmp_path.iterdir()) == []


def test_standard_input_is_read_for_a_dash():
    assert report("-", stdin=access_log(9))["loops"][0]["findings"][0]["source"] == "stdin"


def test_only_a_loop_fails_the_check_and_only_on_request(tmp_path):
    healthy = write(tmp_path, access_log(9, status=200))
    assert run(INCIDENT, "--fail-on-loop").exit_code == 1
    assert run(healthy, "--fail-on-loop", "--scenario", "loop.json").exit_code == 0


def test_thresholds_are_the_users_to_set(tmp_path):
    log = write(tmp_path, access_log(5))
    assert report(log)["loops"] == []
    assert len(report(log, "--loop-failures", 5)["loops"]) == 1
    assert report(log, "--loop-failures", 5, "--loop-gap", "1m")["loops"] == []


def test_the_policy_comes_from_the_configuration_unless_one_is_named(tmp_path):
    write(tmp_path, "[policy]\nmax_attempts = 2\n", "retryledger.toml")
    assert report(INCIDENT)["what_if"]["simulated"] == 14
    assert report(INCIDENT, "--policy", "rapidload")["what_if"]["simulated"] == 21


def test_a_written_loop_is_reproduced_by_the_legacy_policy_and_stopped_by_the_default(tmp_path):
    run(write(tmp_path, access_log(1440)), "--scenario", "loop.json")
    scenario = load_scenario("loop.json")
    assert simulate(scenario, "rapidload-legacy").submissions == scenario.observed == 1440
    assert simulate(scenario, "default").submissions == 3


def test_secrets_are_shown_only_on_request_and_never_written(tmp_path):
    log = write(tmp_path, access_log(9, path="/a?token=hunter2"))
    assert "hunter2" not in run(log).output + run(log, "--json").output
    shown = report(log, "--show-secrets", "--scenario", "loop.json", "--db", "ledger.db")
    assert shown["top"][0]["url"] == shown["loops"][0]["url"] == "/a?token=hunter2"
    assert not any(b"hunter2" in path.read_bytes() for path in tmp_path.iterdir() if path != log)


def test_an_import_adds_only_lines_that_are_new(tmp_path):
    def imported(text, *arguments):
        found = report(write(tmp_path, text), "--db", "ledger.db", *arguments)["imported"]
        return found["added"], found["already_stored"]

    assert imported(access_log(5) * 2) == (10, 0)
    assert imported(access_log(5) * 2) == (0, 10)
    assert imported(access_log(5) + access_log(8)) == (3, 10)
    assert imported(access_log(5), "--source", "web-2") == (5, 0)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["missing.log"], "missing.log"),
        (["--policy", "nonsense"], "nonsense"),
        (["--format", "nonsense"], "combined"),
        (["--format", "har"], "not valid JSON"),
        (["--column", "url"], "FIELD=NAME"),
        (["--column", "colour=red"], "no such field"),
        (["--scenario", "loop.json", "--loop", 8], "7 loops"),
        (["--loop", 1], "--scenario"),
    ],
)
def test_bad_input_names_its_cause_and_leaves_no_store(tmp_path, arguments, cause):
    with pytest.raises(InvalidInput, match=cause):
        run(INCIDENT, *arguments, "--db", "ledger.db")
    assert list(tmp_path.iterdir()) == []


def test_a_scenario_never_overwrites_the_log(tmp_path):
    log = write(tmp_path, access_log(9))
    with pytest.raises(InvalidInput, match="overwrite"):
        run(log, "--scenario", log.name)
    assert log.read_text() == access_log(9)


def test_a_top_past_any_table_size_lists_every_url(tmp_path):
    found = log_replay.replay(write(tmp_path, access_log(5)), top=10**20)
    assert sum(each.submissions for each in found.top) == 5
