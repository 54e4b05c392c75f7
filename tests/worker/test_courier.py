"""A busy `work` command hands its requests to a second process, and nothing else changes."""

import os
import re
import signal
import sys
from contextlib import suppress
from pathlib import Path

import pytest
from processes import finish, until

from retryledger import Ledger, Request

pytestmark = pytest.mark.slow

ALWAYS_BUSY = """
from retryledger.cli import main
from retryledger.worker import command
command.BUSY_SHARE = command.BUSY_FOR = 0
command._has_second_core = lambda: True
main()
"""
CONFIG = """
[policy]
base_delay = 0.05
[kinds.signed]
sign = "whsec_c2VjcmV0"
[kinds.hooked]
auth = "hooks:process_id"
"""


def is_running(pid):
    with suppress(FileNotFoundError, ProcessLookupError):
        return Path(f"/proc/{pid}/stat").read_text().split()[2] != "Z"
    return False


@pytest.fixture
def started(cli, server):
    """A worker, its ledger, and its courier once that is ready."""
    cli.configure(CONFIG)
    (cli.folder / "hooks.py").write_text("import os\ndef process_id(job): return str(os.getpid())")
    worker = cli.spawn([sys.executable, "-c", ALWAYS_BUSY, "work"], start_new_session=True)

    with Ledger(cli.db, config=cli.folder / "retryledger.toml") as ledger:
        ledger.enqueue(server.url("/first"))
        courier = until(lambda: re.search(r"so process (\d+)", worker.log.read_text()))
        yield worker, ledger, int(courier[1])


def test_it_signs_leaves_hooks_to_the_worker_and_finishes_on_a_signal_to_both(started, server):
    worker, ledger, courier = started
    release = server.hold("slow")
    ledger.enqueue_many(Request(server.url(f"/slow/{k}"), kind=k) for k in ("signed", "hooked"))
    until(lambda: {"/slow/signed", "/slow/hooked"} <= server.counts().keys())
    os.killpg(worker.pid, signal.SIGTERM)
    until(lambda: "decision=stop " in worker.log.read_text())
    release()
    finish(worker)
    headers = {seen.path: seen.headers for seen in server.seen}
    assert headers["/slow/signed"]["webhook-signature"].startswith("v1,")
    assert headers["/slow/hooked"]["authorization"] == f"Bearer {worker.pid}"
    assert {job.state for job in ledger.jobs()} == {"succeeded"}
    assert not is_running(courier)


def test_it_ends_with_a_worker_that_is_killed(started, server):
    worker, ledger, courier = started
    server.hold("slow")
    ledger.enqueue(server.url("/slow"))
    until(lambda: "/slow" in server.counts())
    worker.kill()
    until(lambda: not is_running(courier))


def test_a_worker_whose_courier_is_killed_counts_a_failure_and_goes_on_alone(started, server):
    worker, ledger, courier = started
    release = server.hold("slow")
    job = ledger.enqueue(server.url("/slow")).job
    until(lambda: "/slow" in server.counts())
    os.kill(courier, signal.SIGKILL)
    until(lambda: server.counts()["/slow"] == 2)
    release()
    until(lambda: ledger.job(job).state == "succeeded")
    assert ledger.job(job).submissions == 2
    assert "decision=no_courier" in worker.log.read_text()
