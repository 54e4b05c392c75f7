import json
import runpy
import socket

import pytest
from logs_samples import INCIDENT, ROOT, access_line, access_log, write
from typer.testing import CliRunner
from web_client import words

from retryledger.adapters.files.scenario_json import load_scenario
from retryledger.cli import application
from retryledger.domain.errors import InvalidInput
from retryledger.domain.simulation.simulator import simulate
from retryledger.services.logs import log_replay


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run(*arguments, stdin=None):
    command = ["replay", *map(str, arguments)]
    return CliRunner().invoke(application("replay"), command, stdin, catch_exceptions=False)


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


def test_the_text_gives_one_recommendation_with_one_total():
    text = run(INCIDENT).stdout
    assert "21 requests in place of 1,475" in text
    assert "simulated" not in text


def test_a_chosen_policy_shows_its_cost_and_the_assumptions_beside_the_saving():
    text = run(INCIDENT, "--policy", "default").stdout
    assert "Recommended" not in text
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


def test_since_and_until_narrow_the_counts_and_the_loops(tmp_path):
    log = write(tmp_path, access_log(30))
    found = report(log, "--since", "2025-03-14T13:10:07Z", "--until", "2025-03-14T13:20:07Z")
    assert (found["submissions"], found["loops"][0]["first"]) == (10, "2025-03-14T13:10:07Z")
    assert found["lines"] == found["submissions"] + found["skipped"]
    empty = report(log, "--since", "1h", "--html", "report.html", "--db", "ledger.db")
    assert (empty["submissions"], empty["first"]) == (0, None)
    assert "the log covers 2025-03-14 13:00:07" in empty["warnings"][0]


def test_times_with_no_date_are_analysed_and_shown_as_they_are(tmp_path):
    lines = (f"10:00:{n:02},/a,503\n" for n in range(0, 50, 5))
    log = write(tmp_path, "time,url,status\n" + "".join(lines), "a.csv")
    text = run(log, "--html", "report.html").stdout
    assert "10:00:00 to 10:00:45 (45 s)" in text
    assert "1970" not in text
    assert "1970-01-01 10:" not in (tmp_path / "report.html").read_text()
    with pytest.raises(InvalidInput, match="--date"):
        run(log, "--since", "2025-03-14")


def test_a_log_with_no_times_gets_counts_and_no_verdict(tmp_path):
    log = write(tmp_path, 'INFO:     192.0.2.1:5000 - "GET /a HTTP/1.1" 500 Oops\n' * 9)
    found = report(log, "--html", "report.html", "--all")
    assert (found["submissions"], found["failures"], found["first"]) == (9, 9, None)
    assert (found["loops"], found["set_aside"][0]["code"]) == ([], "no_clock")
    assert "No loops" not in run(log).stdout


def test_tasks_are_not_called_urls_and_keep_their_cause(tmp_path):
    line = "[2025-03-14 13:00:0{0},000: ERROR/Main] Task shop.send[id-{0}] raised unexpected: {1}\n"
    text = run(write(tmp_path, "".join(line.format(n, "OSError('down')") for n in range(3)))).stdout
    assert "3 submissions of 3 jobs (1 job name)" in text
    assert "OSError('down')" in text
    assert "URL" not in text


def test_a_storm_fails_the_check_and_is_kept_as_a_scenario(tmp_path):
    lines = (access_line(job + n, f"/orders/{job}") for job in range(12) for n in range(4))
    log = write(tmp_path, "\n".join(lines))
    assert run(log, "--fail-on-loop", "--scenario", "storm.json", "--html", "r.html").exit_code == 1
    assert len(load_scenario("storm.json").jobs) == 12
    assert words((tmp_path / "r.html").read_text()).startswith("1 retry storm made all 48")


def test_an_id_or_a_key_says_which_requests_are_one_piece_of_work(tmp_path):
    lines = (f"2025-03-14 10:00:{n:02},job-7,500\n" for n in range(12))
    by_id = write(tmp_path, "time,id,status\n" + "".join(lines), "a.csv")
    assert [loop["identified"] for loop in report(by_id)["loops"]] == [True]
    resent = write(tmp_path, access_log(30, status=200))
    assert report(resent)["loops"] == []
    assert report(resent, "--key", "url")["loops"][0]["pattern"] == "resubmission_after_success"
