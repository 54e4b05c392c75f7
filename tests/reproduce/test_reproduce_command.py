import json
import shutil
import signal

import psutil
import pytest
from processes import until

from retryledger import InvalidInput
from retryledger.adapters.files.scenario_json import load_scenario
from retryledger.services.reproducing.reproduce_command import reproduce_command
from retryledger.testing import NeverCalled

GET = 'curl -s --noproxy "*" "$RETRYLEDGER_URL"'
# One child stays in the group, one leaves the session, and all ignore SIGTERM.
FAMILY = "trap '' TERM; sleep 600 & echo $! >pids; setsid sleep 600 & echo $! $$ >>pids; "


@pytest.fixture(autouse=True)
def _curl(needs):
    needs(shutil.which("curl"), "curl")


def run(scenario, *command, most=None, timeout=60, speed=1):
    loaded = load_scenario(scenario)
    return reproduce_command(loaded, command, most=most, timeout=timeout, speed=speed)


def survivors(folder):
    pids = [int(pid) for pid in (folder / "pids").read_text().split()]
    assert len(pids) == 3
    return [p for p in pids if psutil.pid_exists(p) and psutil.Process(p).status() != "zombie"]


def test_a_runaway_and_its_children_are_ended_above_max(cli):
    script = f"{FAMILY} while :; do {GET}; done"
    done = cli("reproduce", "rate-limit", "--max", 5, "--json", "--", "sh", "-c", script, expect=1)
    found = json.loads(done.stdout)
    assert (found["submissions"], found["ended"]) == (6, "max")
    assert "ignored_rate_limit" in found["patterns"]
    assert survivors(cli.folder) == []


def test_a_client_within_max_passes_whatever_its_own_exit_code(command, monkeypatch):
    monkeypatch.setattr(signal, "signal", lambda *_: None)  # the command runs in this process
    text = command("reproduce", "down", "--max", 2, "--", "sh", "-c", f"{GET}; {GET}; exit 7")
    assert "2 requests; it ended without success" in text
    assert "exited with 7" in text
    assert "not a bound" in text


def test_ending_reproduce_ends_the_client(cli):
    process = cli.start("reproduce", "hang", "--", "sh", "-c", f"{FAMILY} touch up; {GET}")
    until((cli.folder / "up").exists)
    process.send_signal(signal.SIGTERM)
    assert process.wait(60) == 128 + signal.SIGTERM
    assert survivors(cli.folder) == []


def test_a_hanging_client_is_ended_at_the_timeout():
    found = run("hang", "curl", "-s", "{url}", timeout=1)
    assert (found.submissions, found.ended, found.result) == (1, "timeout", None)


@pytest.mark.parametrize("ending", ["", "&"], ids=["foreground", "background"])
def test_a_loop_that_is_slower_than_the_timeout_is_inconclusive(cli, ending):
    script = f"(while :; do {GET}; sleep 60; done) {ending}"
    done = cli(
        "reproduce", "down", "--max", 5, "--timeout", "3s", "--", "sh", "-c", script, expect=3
    )
    assert done.stdout.startswith("inconclusive: 1 request; it was still running")


def test_the_url_is_put_in_arguments_but_not_in_scripts():
    script = 'url=$1; curl -s --noproxy "*" "${url}" "$2" "${3#--base=}"'
    found = run("down", "sh", "-c", script, "sh", "{url}/v1/a", "{url}b?c=1", "--base={url}")
    assert [request.path for request in found.requests] == ["/v1/a", "/b?c=1", "/"]


def test_a_loop_left_in_the_background_is_still_counted():
    found = run("down", "sh", "-c", f"(while :; do {GET} >/dev/null; done) &", most=3)
    assert (found.submissions, found.ended) == (4, "max")


def test_speed_brings_the_recovery_nearer():
    found = run("outage", "sh", "-c", f"until {GET} -f; do :; done", speed=18_000)
    assert (found.succeeded, found.result) == (True, 0)
    assert found.submissions > 1


def test_a_command_that_never_calls_is_a_failure():
    with pytest.raises(NeverCalled, match=r"exited with 0.*RETRYLEDGER_URL"):
        run("down", "true", most=5)


def test_a_command_that_cannot_start(tmp_path):
    (tmp_path / "client.sh").write_text("true")
    with pytest.raises(InvalidInput, match="Permission denied"):
        run("down", str(tmp_path / "client.sh"))
    with pytest.raises(InvalidInput, match="no such program; give a program and its arguments"):
        run("down", "python client.py")
