"""The `work` command hands its requests to a second process, and nothing else changes."""

import os
import signal
from contextlib import suppress

import psutil
import pytest
from processes import COMMAND, finish, until

from retryledger import Ledger

pytestmark = pytest.mark.slow

CONFIG = """
[policy]
base_delay = 0.05
[kinds.default]
sign = "whsec_c2VjcmV0"
"""


def is_running(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


@pytest.fixture
def sending(cli, server):
    """A worker whose courier has one request out, its ledger, and what lets the reply go."""
    cli.configure(CONFIG)
    release = server.hold("slow")
    with Ledger(cli.db, config=cli.folder / "retryledger.toml") as ledger:
        ledger.enqueue(server.url("/slow"))
        worker = cli.spawn([*COMMAND, "work"], start_new_session=True)
        until(lambda: server.seen)
        (courier,) = psutil.Process(worker.pid).children()
        assert server.port in [it.raddr.port for it in courier.net_connections()]
        yield worker, courier, ledger, release


def test_it_signs_and_finishes_its_requests_on_a_signal_to_both(sending, server):
    worker, courier, ledger, release = sending
    os.killpg(worker.pid, signal.SIGTERM)
    until(lambda: "decision=stop " in worker.log.read_text())
    release()
    finish(worker)
    assert [seen.headers["webhook-signature"][:3] for seen in server.seen] == ["v1,"]
    assert (ledger.counts()["succeeded"], is_running(courier)) == (1, False)


def test_it_ends_with_a_worker_that_is_killed(sending):
    worker, courier, *_ = sending
    worker.kill()
    until(lambda: not is_running(courier))


def test_a_worker_whose_courier_is_killed_counts_a_failure_and_goes_on_alone(sending, server):
    worker, courier, ledger, release = sending
    courier.kill()
    until(lambda: len(server.seen) == 2)
    release()
    until(lambda: ledger.counts()["succeeded"])
    assert ledger.job(server.url("/slow")).submissions == 2
    assert "decision=no_courier" in worker.log.read_text()


@pytest.mark.parametrize("setting", ['auth = "hooks:note"', 'parse = "hooks.note"'])
def test_the_users_code_runs_in_the_worker_itself(cli, server, setting):
    cli.configure(f"[kinds.default]\n{setting}")
    noted = cli.folder / "pid"
    hook = f"def note(_): open({str(noted)!r}, 'w').write(str(os.getpid())); return 'token'"
    (cli.folder / "hooks.py").write_text(f"import os\n{hook}")
    with Ledger(cli.db) as ledger:
        ledger.enqueue(server.url())
    finish(worker := cli.start("work", "--drain"))
    assert noted.read_text() == str(worker.pid)
