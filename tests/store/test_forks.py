"""An acknowledged write survives whatever the host program does with processes."""

import gc
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from retryledger import Ledger

HOSTS = [sys.executable, Path(__file__).parent.parent / "support" / "forking_hosts.py"]
ANY_STORE = [
    *("parent_closes", "child_opens_its_own", "child_closes", "fork_in_c", "daemon"),
    *("pool_beside_a_busy_thread", "thread_stuck_in_a_transaction"),
]
FILES_ON_LINUX = [
    *("copies_the_file", "own_connection_crosses_the_fork", "own_connection_outlives_the_log")
]


def test_every_acknowledged_job_is_stored(shared_db):
    on_server = shared_db.startswith("postgres")
    names = ANY_STORE + FILES_ON_LINUX * (not on_server and sys.platform == "linux")
    dbs = {name: f"{shared_db}_{number}" for number, name in enumerate(names)}
    arguments = [f"{name}={db}" for name, db in dbs.items()]
    done = subprocess.run([*HOSTS, *arguments], capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stderr) == (0, "")
    lost = {}
    for (name, db), output in zip(dbs.items(), done.stdout.split("end\n")[:-1], strict=True):
        promised = set(output.split())
        with Ledger(db) as ledger:
            assert (len(promised) >= 7, ledger.verify()) == (True, {}), name
            lost[name] = len(promised - {job.url for job in ledger.jobs(limit=10**6)})
    assert lost == dict.fromkeys(names, 0)


DIES_HOLDING_THE_LOCK = """
import os, signal, sys
from retryledger import Ledger

def fork_and_die(transaction):
    if os.fork() == 0:
        print(os.getpid(), flush=True)
        signal.pause()
    os._exit(0)

Ledger(sys.argv[1])._store.write(fork_and_die, exclusive=True)
"""


def test_a_child_does_not_keep_its_dead_parents_lock(shared_db):
    command = [sys.executable, "-c", DIES_HOLDING_THE_LOCK, shared_db]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as parent:
        child = int(parent.stdout.readline())
        try:
            parent.wait()
            with Ledger(shared_db) as ledger:
                assert ledger.enqueue("https://api.example/", timeout=10).status == "queued"
        finally:
            os.kill(child, signal.SIGKILL)


@pytest.mark.skipif(sys.platform != "linux", reason="it counts /proc/self/fd")
def test_a_ledger_leaves_no_descriptor_and_one_file_even_if_never_closed(tmp_path):
    def ours():
        links = (os.path.realpath(entry) for entry in Path("/proc/self/fd").iterdir())
        return [link for link in links if link.startswith(str(tmp_path))]

    with Ledger(tmp_path / "closed.db") as ledger:
        ledger.enqueue("https://api.example/")
        assert ours()
    script = "import retryledger as r; left = r.Ledger('left.db'); left.enqueue('http://a.example')"
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True)
    assert (done.returncode, done.stderr) == (0, b"")
    assert (ours(), sorted(path.name for path in tmp_path.iterdir())) == (
        [],
        ["closed.db", "left.db"],
    )


def test_a_ledger_that_the_garbage_collector_takes_lets_go_of_its_log(tmp_path):
    cycle = [Ledger(tmp_path / "ledger.db")]
    cycle.append(cycle)
    del cycle
    gc.collect()
    assert [path.name for path in tmp_path.iterdir()] == ["ledger.db"]
