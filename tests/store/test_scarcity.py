"""A store that is short of time, room or file descriptors."""

import resource
import signal
import sqlite3
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
from chaos_faults import small_disk
from processes import Cli, until

from retryledger import Ledger, StoreUnavailable

A = "https://api.example/a"


def test_a_time_limit_ends_the_wait_for_the_write_lock(db):
    holding, let_go = threading.Event(), threading.Event()
    with Ledger(db) as ledger, ThreadPoolExecutor(1) as pool:
        pool.submit(ledger._store.write, lambda _: holding.set() or let_go.wait(10), exclusive=True)
        holding.wait()
        try:
            with pytest.raises(StoreUnavailable, match=r"lock|busy|time limit"):
                ledger.enqueue(A, timeout=0.1)
        finally:
            let_go.set()
        assert ledger.enqueue(A).status == "queued"


def test_running_out_of_descriptors_is_waited_out(shared_db, caplog):
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)

    def allow_more(record):
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
        return True

    with Ledger(shared_db) as ledger:
        ledger.enqueue(f"{A}/first")
        ledger.close()  # so that the next call has to connect
        caplog.handler.addFilter(allow_more)
        resource.setrlimit(resource.RLIMIT_NOFILE, (3, limits[1]))  # the standard streams have all
        try:
            assert ledger.enqueue(A).status == "queued"
        finally:
            caplog.handler.removeFilter(allow_more)
            allow_more(None)
    assert "too many" in caplog.text.lower()


@pytest.fixture
def volume(tmp_path):
    folder = tmp_path / "volume"
    folder.mkdir()
    with small_disk(folder, "6m") as mounted:
        if not mounted:
            pytest.skip("mounting a small volume takes root")
        yield folder


def fill(volume):
    with (volume / "filler").open("wb", buffering=0) as file, suppress(OSError):
        while True:
            file.write(bytes(2**16))
    return volume / "filler"


def test_the_log_never_outgrows_a_small_volume(volume, caplog):
    with Ledger(volume / "ledger.db") as ledger:
        for number in range(300):  # about 18 MB of commits
            ledger.enqueue(f"{A}/{number}", timeout=5)
    assert "decision=retry" not in caplog.text


def test_a_log_that_a_reader_made_fill_the_volume_recovers_once_there_is_room(volume):
    def enqueue_until_full():
        for number in range(1000):
            stored.append(ledger.enqueue(f"{A}/{number}", timeout=0.5))

    (volume / "other").write_bytes(bytes(2 * 10**6))
    with Ledger(volume / "ledger.db") as ledger:
        reader, stored = sqlite3.connect(volume / "ledger.db"), []
        reader.executescript("BEGIN; SELECT count(*) FROM rl_jobs")
        with pytest.raises(StoreUnavailable, match=f"is full; free at least 2 MB .* {volume}"):
            enqueue_until_full()
        reader.close()
        (volume / "other").unlink()
        assert ledger.enqueue(A).status == "queued"
        assert (ledger.counts()["queued"], ledger.verify()) == (len(stored) + 1, {})


@pytest.mark.parametrize("then", ["room is made", "SIGTERM"])
def test_a_worker_on_a_full_volume_goes_on_or_stops(volume, tmp_path, server, then):
    cli, release = Cli(tmp_path, str(volume / "ledger.db")), server.hold("slow")
    with Ledger(cli.db) as ledger:
        ledger.enqueue(server.url("/slow"))
        code = "import retryledger.worker.shift as r; r.STOP_GRACE = 0; import retryledger.__main__"
        worker = cli.spawn([sys.executable, "-c", code, "work", "--drain"])
        try:
            until(lambda: server.seen)
            ledger._store.scrub()
            filler = fill(volume)
            release()
            until(lambda: "free at least" in worker.log.read_text())
            filler.unlink() if then == "room is made" else worker.send_signal(signal.SIGTERM)
            assert bool(worker.wait(30)) == (then == "SIGTERM"), worker.log.read_text()
        finally:
            cli.close()
        state = "submitting" if then == "SIGTERM" else "succeeded"
        assert (ledger.counts()[state], len(server.seen)) == (1, 1)
