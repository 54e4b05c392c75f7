"""A store that is out, silent or held by another costs no job a second delivery."""

import asyncio
import signal
import sqlite3
import threading

import pytest
from processes import finish, until
from proxy import Proxy

from retryledger import Config, Ledger, Request, Worker
from retryledger.services.limiter import Limiter, Subject
from retryledger.testing import VirtualClock

URGENT = Config(policy={"base_delay": 0, "jitter": 0})


async def soon(condition):
    await asyncio.to_thread(until, condition)


def test_replies_that_arrive_while_the_store_is_out_are_stored_and_never_expired(tmp_path, server):
    path, clock = tmp_path / "ledger.db", VirtualClock()
    release_first, release_rest = server.hold("first"), server.hold("rest")

    async def scenario(ledger):
        async with Worker(ledger) as worker:
            await soon(lambda: len(server.seen) == 10)
            outage = sqlite3.connect(path, isolation_level=None)
            outage.execute("BEGIN IMMEDIATE")
            release_first()
            await soon(lambda: worker.health().reason.startswith("9 "))
            await asyncio.sleep(0.05)  # it has taken the first reply to the store
            release_rest()
            await soon(lambda: worker.health().reason.startswith("0 "))
            clock.advance("1h")
            outage.close()
            await soon(lambda: ledger.counts()["succeeded"] == 10)

    with Ledger(path, clock=clock, config=URGENT) as ledger:
        ledger.enqueue_many([server.url("/first"), *(server.url(f"/rest/{n}") for n in range(9))])
        asyncio.run(scenario(ledger))
        assert {job.version for job in ledger.jobs()} == {3}
    assert len(server.seen) == 10


@pytest.mark.slow
def test_the_first_worker_back_from_an_outage_leaves_another_time_to_store_its_replies(
    postgres, postgres_db, server, caplog
):
    clock, release = VirtualClock(), server.hold("slow")

    async def scenario(holder, other):
        async with Worker(holder) as worker:
            await soon(lambda: len(server.seen) == 5)
            async with Worker(other) as other_worker:
                await asyncio.sleep(0.2)
                for proxy in (far, near):
                    proxy.silence()
                release()
                await soon(lambda: worker.health().reason.startswith("0 "))
                clock.advance("1h")
                await soon(lambda: other_worker._shift.contact.waited() > 1)
                near.cut()
                near.resume()
                ledger.enqueue(server.url("/next"))
                await soon(lambda: server.counts()["/next"])
                await asyncio.sleep(0.3)
                far.resume()
                await soon(lambda: ledger.counts()["succeeded"] == 6)

    with (
        Proxy(postgres.port) as far,
        Proxy(postgres.port) as near,
        Ledger(postgres_db, clock=clock, config=URGENT) as ledger,
        Ledger(far.url(postgres_db), clock=clock, config=URGENT) as holder,
        Ledger(near.url(postgres_db), clock=clock, config=URGENT) as other,
    ):
        ledger.enqueue_many(server.url(f"/slow/{n}") for n in range(5))
        asyncio.run(scenario(holder, other))
    assert list(server.counts().values()) == [1] * 6
    assert "claim_expired" not in caplog.text


def test_a_worker_that_starts_after_an_outage_leaves_another_time_to_store_its_replies(
    postgres, postgres_db, server
):
    clock, release = VirtualClock(), server.hold("slow")

    async def scenario(holder):
        async with Worker(holder) as worker:
            await soon(lambda: len(server.seen) == 5)
            far.silence()
            release()
            await soon(lambda: worker.health().reason.startswith("0 "))
            clock.advance("1h")
            ledger.enqueue(server.url("/next"))
            async with Worker(ledger):
                await soon(lambda: server.counts()["/next"])
                await asyncio.sleep(0.3)
                far.resume()
                await soon(lambda: ledger.counts()["succeeded"] == 6)

    with (
        Proxy(postgres.port) as far,
        Ledger(postgres_db, clock=clock, config=URGENT) as ledger,
        Ledger(far.url(postgres_db), clock=clock, config=URGENT) as holder,
    ):
        ledger.enqueue_many(server.url(f"/slow/{n}") for n in range(5))
        asyncio.run(scenario(holder))
    assert list(server.counts().values()) == [1] * 6


@pytest.mark.slow
def test_a_worker_on_a_silent_connection_logs_goes_on_and_stops_when_told(
    cli, postgres, postgres_db, server
):
    release = server.hold("slow")
    with Proxy(postgres.port) as first, Proxy(postgres.port) as second:
        with Ledger(postgres_db) as ledger:
            ledger.enqueue_many(server.url(f"/slow/{n}") for n in range(2))
            workers = [
                cli.start("work", "--concurrency", 1, "--db", proxy.url(postgres_db))
                for proxy in (first, second)
            ]
            until(lambda: len(server.seen) == 2)
            first.silence(new=False)
            second.silence()
            release()
            workers[1].send_signal(signal.SIGTERM)
            ledger.enqueue(server.url("/next"))
            until(lambda: ledger.counts()["succeeded"] == 2)
        assert "level=warning logger=retryledger component=store" in workers[0].log.read_text()
        assert workers[1].wait(60) == 2
        assert "without storing 1 result" in workers[1].log.read_text()
        workers[0].terminate()
        finish(workers[0])
    assert list(server.counts().values()) == [1] * 3


def test_a_writer_that_freezes_holds_up_only_the_jobs_and_limits_in_its_hand(postgres_db, server):
    config = Config(hosts={"localhost": {"rate": "100/1m"}})
    release, holding, thaw = server.hold("out"), threading.Event(), threading.Event()

    def freeze(transaction):
        limiter = Limiter(transaction, config)
        transaction.jobs(in_hand)
        limiter.admit(Subject("default", server.url(host="localhost")))
        holding.set()
        thaw.wait()

    async def scenario(ledger):
        async with Worker(ledger, concurrency=1):
            await soon(lambda: server.seen)
            frozen = asyncio.create_task(asyncio.to_thread(ledger._store.write, freeze))
            try:
                await soon(holding.is_set)
                release()
                clock.advance(60)
                ledger.enqueue_many([server.url("/limited", "localhost"), server.url("/free")])
                await soon(lambda: ledger.counts()["succeeded"] == 1)
                assert server.counts() == {"/out": 1, "/free": 1}
            finally:
                thaw.set()
                await frozen
            await soon(lambda: ledger.counts()["succeeded"] == 4)

    clock = VirtualClock()
    with Ledger(postgres_db, config=config, clock=clock) as ledger:
        requests = [Request(server.url("/out")), Request(server.url("/due"), delay=60)]
        in_hand = [receipt.job.id for receipt in ledger.enqueue_many(requests)]
        asyncio.run(scenario(ledger))
    assert list(server.counts().values()) == [1] * 4
