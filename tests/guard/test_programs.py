"""Whole programs in real time, with and without `retryledger run`. They mostly sleep, so many run
at once."""

import ast
import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from processes import COMMAND

from retryledger import Ledger

PROGRAMS = Path(__file__).with_name("programs")
# Its rows cannot be told from the tries of a loop, so it is slowed. Each gets its true answer.
MAY_BE_SLOWED = {"a_batch_begins_with_bad_rows"}


def programs_in(file):
    defined = ast.parse((PROGRAMS / file).read_text()).body
    names = [each.name for each in defined if isinstance(each, ast.FunctionDef)]
    return [name for name in names if name != "client" and not name.startswith("_")]


def in_groups(names, quick):
    """The quick ones run with every test. Each group shares a process."""
    rest = [name for name in names if name not in quick]
    groups = [rest[start :: len(rest) // 12 + 1] for start in range(len(rest) // 12 + 1)]
    slow = [pytest.param(g, id=f"group {n}", marks=pytest.mark.slow) for n, g in enumerate(groups)]
    return [pytest.param(quick, id="core"), *slow]


def run(folder, file, names, *, guarded):
    folder.mkdir(exist_ok=True)
    launcher = [*COMMAND, "run", "--db", "ledger.db", "--"] * guarded
    command = [*launcher, sys.executable, PROGRAMS / file, *names]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=180)
    assert (done.returncode, "Traceback" in done.stdout + done.stderr) == (0, False), done
    return json.loads(done.stdout)


def both_ways(folder, file, names):
    with ThreadPoolExecutor(2) as pool:
        return list(pool.map(lambda on: run(folder / str(on), file, names, guarded=on), (0, 1)))


CORE = [
    "retries_ten_times_a_second_through_a_blip",
    "tries_twenty_times_with_no_wait",
    "threads_meet_one_expired_token",
    "another_tenant_calls_after_a_429",
    "a_one_threaded_server_has_one_failing_page",
    "sends_each_message_though_attachments_fail",
    "tasks_retry_through_a_blip_with_their_own_time_limit",
]


@pytest.mark.parametrize("names", in_groups(programs_in("healthy.py"), CORE))
def test_a_healthy_program_gets_the_same_results_and_is_not_much_later(tmp_path, names):
    def is_late(plain, guarded):
        return guarded["seconds"] > 1.25 * plain["seconds"] + 2

    plain, guarded = both_ways(tmp_path, "healthy.py", names)
    for name in names:
        assert guarded[name]["result"] == plain[name]["result"], name
        # Beside the others, on a busy machine, a program can be late for reasons of its own.
        if name not in MAY_BE_SLOWED and is_late(plain[name], guarded[name]):
            alone = both_ways(tmp_path, "healthy.py", [name])
            assert not is_late(*(each[name] for each in alone)), (name, alone)


LOOPS = ["a_new_nonce_in_each_body", "a_new_id_in_each_path", "tries_that_end_by_asyncio_timeout"]


@pytest.mark.parametrize("names", in_groups(programs_in("loops.py"), LOOPS))
def test_a_tight_loop_sends_at_most_30_requests_in_5_s(tmp_path, names):
    sent = {name: it["result"] for name, it in run(tmp_path, "loops.py", names, guarded=1).items()}
    assert {name: count for name, count in sent.items() if not 10 < count <= 30} == {}
    with Ledger(tmp_path / "ledger.db") as ledger:
        assert ledger.audit().slowed > 0
        # A loop's first three tries are counted under the line that sends them.
        named = [group.site for group in ledger.audit(by="site").top if group.submissions > 10]
        assert {site.partition(":")[0] for site in named} == {"loops.py"}
        assert ledger.verify() == {}


@pytest.mark.slow
def test_thirty_celery_tasks_survive_a_blip(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(PROGRAMS), prepend=":")
    plain, guarded = both_ways(tmp_path, "tasks.py", ["thirty_tasks_through_a_blip"])
    assert (plain[0], guarded[0]) == (30, 30)
    assert guarded[2] <= 1.25 * plain[2] + 2
    with Ledger(tmp_path / "1" / "ledger.db") as ledger:
        assert ledger.audit().submissions == guarded[1]


@pytest.mark.slow
def test_a_celery_task_that_retries_at_once_is_slowed(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(PROGRAMS), prepend=":")
    assert run(tmp_path, "tasks.py", ["one_task_that_retries_at_once"], guarded=1) <= 30
