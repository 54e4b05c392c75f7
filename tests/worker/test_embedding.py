"""The async API and the worker inside someone else's event loop."""

import asyncio
import sqlite3
from datetime import UTC, datetime, timedelta

import httpx
import pytest
import time_machine
from aiohttp import web
from processes import until

from retryledger import AsyncLedger, Config, InvalidInput, Kind, Ledger, Worker
from retryledger.adapters.store.backends.postgres import PostgresBackend
from retryledger.testing import Harness, VirtualClock
from retryledger.worker.peers import LEASE_LIFETIME, Lease
from retryledger.worker.shift import Shift


@pytest.fixture
def db(shared_db):
    return shared_db


def test_a_locked_store_does_not_block_the_event_loop(tmp_path, server, caplog):
    async def scenario():
        async with AsyncLedger(tmp_path / "ledger.db") as ledger:
            holder = sqlite3.connect(tmp_path / "ledger.db")
            holder.execute("BEGIN IMMEDIATE")
            submitting = asyncio.create_task(ledger.submit(server.url()))
            await asyncio.to_thread(until, lambda: "contention" in caplog.text)
            holder.close()  # reached only if the loop is free
            return await submitting

    assert asyncio.run(scenario()).status == "succeeded"


def test_submit_skips_a_submitting_job_and_leaving_the_block_stores_what_is_in_flight(db, server):
    release, url = server.hold("a"), server.url("/a")

    async def scenario():
        async with AsyncLedger(db) as ledger:
            async with Worker(ledger):
                await ledger.enqueue(url)
                await asyncio.to_thread(until, lambda: server.seen)
                assert (await ledger.submit(url)).status == "skipped"
                assert (await ledger.retry(url))[0].reason == "it is submitting"
                asyncio.get_running_loop().call_soon(release)
            return await ledger.job(url)

    assert (asyncio.run(scenario()).state, len(server.seen)) == ("succeeded", 1)


def test_submit_waits_through_polling_and_runs_the_handlers(db, server):
    async def accept(request):
        return web.Response(status=202, headers={"location": "/ticket"})

    server.routes["a"], handled = accept, []
    kind = Kind(poll="location", policy={"poll_min": 0.01}, handlers=[handled.append])
    with Ledger(db, config=Config(kinds={"default": kind})) as ledger:
        done = ledger.submit(server.url("/a"))
    assert (done.status, done.result.text, len(handled)) == ("succeeded", "status 200", 1)


def test_a_users_client_serves_many_sync_calls(server):
    with Ledger(":memory:", client=httpx.AsyncClient(trust_env=False)) as ledger:
        assert [ledger.submit(server.url(f"/{n}")).status for n in range(3)] == ["succeeded"] * 3


def test_a_sync_call_that_would_block_a_loop_says_so(server):
    async def misuse():
        with Ledger(":memory:") as ledger:
            ledger.submit(server.url())

    with pytest.raises(InvalidInput, match="use AsyncLedger"):
        asyncio.run(misuse())


def test_once_does_what_is_due_now_and_no_more(db, server):
    server.routes["bad"] = 500
    config = Config(policy={"base_delay": 0}, hosts={"127.0.0.1": {"min_interval": 0.02}})
    with Ledger(db, config=config) as ledger:
        ledger.enqueue_many(server.url(f"/bad/{n}") for n in range(4))
        report = ledger.work(once=True)
    assert (report.submissions, report.left) == (4, {"waiting": 4})


def test_drain_lists_and_does_not_wait_for_pauses_circuits_and_follow_ups(harness):
    urls = [f"https://api.example/{name}" for name in ("paused", "dead", "changed")]
    h = harness({urls[1]: [500], "*": [200]}, policy={"max_attempts": 1, "circuit": "1h"})
    h.ledger.enqueue_many(urls)
    h.ledger.pause(urls[0])
    h.run()
    h.ledger.enqueue(urls[2])
    assert h.ledger.work(drain=True).left == {"paused": 1, "circuit_open": 1, "not_yet_due": 1}


def test_a_lease_expires_and_only_its_holder_refreshes_or_releases_it(db):
    clock, first, second = VirtualClock(), Lease(), Lease()
    with Ledger(db, clock=clock) as ledger:
        write = ledger._store.write
        assert (write(first.hold), write(second.hold)) == (True, False)
        write(second.release)
        clock.advance(LEASE_LIFETIME - 1)
        assert (write(second.hold), write(first.hold)) == (False, True)
        clock.advance(LEASE_LIFETIME - 1)
        assert not write(second.hold)
        clock.advance(1)
        assert write(second.hold)
        write(first.release)
        assert not write(first.hold)
        write(second.release)
        assert write(first.hold)


def test_an_idle_worker_on_postgres_wakes_by_notification(postgres_db, server, monkeypatch):
    monkeypatch.setattr(PostgresBackend, "poll_interval", 3600)
    waits, wait = [], Shift._wait

    async def counted(shift, plan, idle):
        waits.append(plan)
        await wait(shift, plan, idle)

    async def scenario():
        async with (
            AsyncLedger(postgres_db) as ours,
            AsyncLedger(postgres_db) as theirs,
            Worker(ours),
        ):
            for count in (1, 2, 3):
                await asyncio.to_thread(until, lambda: waits and waits[-1].next_at is None)
                await theirs.enqueue(server.url(f"/{count}"))
                await asyncio.to_thread(until, lambda count=count: len(server.seen) == count)

    monkeypatch.setattr(Shift, "_wait", counted)
    asyncio.run(scenario())
    assert len(server.seen) == 3


@pytest.mark.parametrize("skew", [timedelta(minutes=20), timedelta(hours=25)])
def test_on_postgres_a_worker_whose_clock_is_off_expires_no_claim_and_keeps_the_budget(
    postgres_db, server, skew
):
    release, config = server.hold("slow"), Config(policy={"budget": 1})

    async def scenario():
        async with AsyncLedger(postgres_db, config=config) as ledger:
            await ledger.submit(server.url("/spent"))
            slow = asyncio.create_task(ledger.submit(server.url("/slow")))
            await asyncio.to_thread(until, lambda: len(server.seen) == 2)
            with time_machine.travel(datetime.now(UTC) + skew):
                async with AsyncLedger(postgres_db, config=config) as skewed:
                    await skewed.retry(server.url("/spent"))
                    await skewed.work(once=True)
            release()
            return await slow

    assert (asyncio.run(scenario()).status, len(server.seen)) == ("succeeded", 2)


def test_the_harness_says_when_a_reply_is_not_scripted():
    with Harness({"https://api.example/": [httpx.Response(200)]}) as h:
        h.ledger.enqueue("https://other.example/")
        with pytest.raises(InvalidInput, match=r"no reply is scripted for https://other\.example/"):
            h.run()
