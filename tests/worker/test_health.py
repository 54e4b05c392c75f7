"""A background worker that dies is noticed, and one whose process forks is not disturbed."""

import asyncio
import json
import logging
import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest
from aiohttp import web
from processes import until

from retryledger import AsyncLedger, LogFormatter, StoreError, Worker
from retryledger.adapters.logger import log


async def soon(condition):
    await asyncio.to_thread(until, condition)


@pytest.mark.parametrize("callback", ["plain", "async", "broken"])
def test_a_worker_that_dies_says_so_before_its_block_ends(tmp_path, caplog, callback):
    told, path = [], tmp_path / "ledger.db"

    async def awaited(error):
        told.append(error)

    def broken(error):
        told.append(error)
        raise RuntimeError("the pager is down")

    async def scenario():
        on_error = {"plain": told.append, "async": awaited, "broken": broken}[callback]
        async with AsyncLedger(path) as ledger:
            worker = Worker(ledger, on_error=on_error)
            assert worker.health().state == "stopped"
            async with worker:
                assert worker.health()
                with sqlite3.connect(path) as connection:
                    connection.execute("DROP TABLE rl_kinds")
                await soon(lambda: told)
                health = worker.health()
                assert (bool(health), health.state, [health.error]) == (False, "dead", told)
                assert "rl_kinds" in health.reason

    with pytest.raises(StoreError, match="rl_kinds"):
        asyncio.run(scenario())
    logged = [record.exc_info[0] for record in caplog.records if record.levelno == logging.ERROR]
    assert logged == [StoreError, RuntimeError][: 1 + (callback == "broken")]


def test_a_worker_is_healthy_on_standby_and_not_once_it_has_stopped():
    async def scenario():
        async with AsyncLedger(":memory:") as ledger, Worker(ledger, exclusive=True) as first:
            await soon(lambda: first.health().state == "running")
            async with Worker(ledger, exclusive=True) as second:
                assert (second.health().state, second.health().healthy) == ("standing_by", True)
            assert (second.health().state, second.health().healthy) == ("stopped", False)

    asyncio.run(scenario())


def test_a_worker_that_died_can_be_started_again(tmp_path, server):
    def rename(old, new):
        with closing(sqlite3.connect(tmp_path / "ledger.db")) as connection:
            connection.execute(f"ALTER TABLE {old} RENAME TO {new}")

    async def die(worker):
        async with worker:
            rename("rl_kinds", "gone")
            await soon(lambda: worker.health().state == "dead")

    async def scenario():
        async with AsyncLedger(tmp_path / "ledger.db") as ledger:
            with pytest.raises(StoreError):
                await die(worker := Worker(ledger))
            rename("gone", "rl_kinds")
            await ledger.enqueue(server.url())
            return await worker.run(drain=True)

    assert asyncio.run(scenario()).succeeded == 1


def test_a_traceback_is_logged_without_secrets_and_cannot_forge_a_record(caplog):
    secret = "hunter" + "2"
    try:
        raise ValueError(f"https://api.example/?token={secret}\ntime=0 level=info \x1b[2J")
    except ValueError as error:
        log("error", "worker", "run", decision="stopped", error=error)
    text = LogFormatter().format(caplog.records[0])
    trace = json.loads(LogFormatter(json=True).format(caplog.records[0]))["traceback"]
    assert "test_health.py" in text
    assert "test_health.py" in trace
    assert secret not in text + trace
    assert "\x1b" not in text
    assert all(line.startswith("  ") for line in text.splitlines()[1:])


def test_a_secret_in_a_reason_or_in_another_librarys_record_is_masked(caplog):
    text = "cannot reach https://api.example/?token=hunter2"
    log("warning", "store", "contention", decision="retry", reason=text)
    logging.getLogger("library").warning(text)
    lines = [LogFormatter().format(record) for record in caplog.records]
    assert [("api.example" in line, "hunter2" in line) for line in lines] == [(True, False)] * 2


FORKING = """
import asyncio, multiprocessing, os, sys, threading, time, urllib.request
from retryledger import Ledger, Worker

db, base, how = sys.argv[1:]

def child(ledger, worker):
    assert not worker.health()
    ledger.enqueue(f"{base}/child")
    worker.stop()

def fork(ledger, worker):
    urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"{base}/ready").close()
    if how == "multiprocessing":
        process = multiprocessing.get_context("fork").Process(target=child, args=(ledger, worker))
        process.start()
        process.join()
        assert process.exitcode == 0
    elif pid := os.fork():
        assert os.waitpid(pid, 0)[1] == 0
    else:
        child(ledger, worker)
        sys.exit()
    urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"{base}/release").close()

async def main(ledger):
    async with Worker(ledger, exclusive=True) as worker:
        while not worker.health().reason.startswith("3 "):
            await asyncio.sleep(0.01)
        await asyncio.sleep(0.1)
        fork(ledger, worker)
        while ledger.counts()["succeeded"] < 4:
            assert worker.health()
            await asyncio.sleep(0.01)

with Ledger(db) as ledger:
    ledger.enqueue_many(f"{base}/slow/{n}" for n in range(3))
    if how == "thread":
        worker = Worker(ledger, exclusive=True)
        thread = threading.Thread(target=lambda: asyncio.run(worker.run()))
        thread.start()
        fork(ledger, worker)
        while ledger.counts()["succeeded"] < 4:
            time.sleep(0.01)
        worker.stop()
        thread.join()
    else:
        asyncio.run(main(ledger))
"""


@pytest.mark.parametrize("how", ["multiprocessing", "thread"])
def test_a_fork_leaves_the_parents_requests_and_sends_nothing_twice(shared_db, server, how):
    release = server.hold("slow")

    async def ready(request):
        await soon(lambda: sum(seen.path.startswith("/slow") for seen in server.seen) == 3)
        return web.Response()

    async def released(request):
        release()
        return web.Response()

    server.routes |= {"ready": ready, "release": released}
    command = [sys.executable, "-c", FORKING, shared_db, server.url(""), how]
    done = subprocess.run(command, capture_output=True, text=True, timeout=30)
    assert done.returncode == 0, done.stderr
    assert list(server.counts().values()) == [1] * 6
