"""Host limits and fairness."""

import asyncio

import httpx
import pytest
from aiohttp import web

from retryledger import AsyncLedger, Config, Kind, Request

URLS = [f"https://api.example:{8000 + n % 2}/{n}" for n in range(6)]
OTHER = "https://other.example/"
CIRCUIT = {"api.example": {"circuit_failures": 2, "circuit_open": "1h", "max_in_flight": 1}}


@pytest.fixture
def db(shared_db):
    return shared_db


def seconds_of(h, start):
    return [
        (at - start).total_seconds()
        for at, request in h.requests
        if request.url.host == "api.example"
    ]


def test_a_minimum_interval_spans_ports_and_waiting_writes_nothing(harness):
    h = harness(hosts={"api.example": {"min_interval": 10}})
    start = h.clock.now
    h.ledger.enqueue_many([*URLS, OTHER])
    h.run()
    assert h.ledger.job(OTHER).state == "succeeded"
    h.run("1h")
    assert seconds_of(h, start) == [0, 10, 20, 30, 40, 50]
    assert {job.version for job in h.ledger.jobs()} == {3}


def test_a_limit_applies_to_the_endpoint_and_not_to_the_urls_in_the_body(harness):
    kinds = {"css": Kind(endpoint="https://api.example/", form={"url": "{url}"})}
    h = harness(hosts={"api.example:443": {"min_interval": 10}}, kinds=kinds)
    start = h.clock.now
    h.ledger.enqueue_many(Request(f"https://site-{n}.example/", kind="css") for n in range(3))
    h.run("1h")
    assert seconds_of(h, start) == [0, 10, 20]


def test_an_open_circuit_lets_one_probe_through_and_a_success_closes_it(harness):
    h = harness([500], hosts=CIRCUIT)
    start = h.clock.now
    h.ledger.enqueue_many(URLS)
    h.run("150m")
    assert seconds_of(h, start) == [0, 0, 3600, 7200]
    assert h.ledger.work(drain=True).left == {"host_circuit_open": 6}
    assert "circuit of its host, api.example, is open" in h.ledger.history(URLS[5]).explanation
    h.replies = [200]
    h.run("30m")
    assert h.ledger.counts()["succeeded"] == 6


def test_a_half_open_circuit_has_one_probe_and_a_new_one_after_its_worker_dies(harness):
    h = harness([500], hosts={"api.example": {"circuit_failures": 2, "circuit_open": "1h"}})
    h.ledger.enqueue_many(URLS)
    h.run("59m")

    async def die_holding_the_probe():
        probing = asyncio.Event()

        async def hang(request):
            probing.set()
            await asyncio.Event().wait()

        h.replies = [hang]
        worker = asyncio.create_task(h.run_async("1h"))
        await probing.wait()
        worker.cancel()
        await asyncio.gather(worker, return_exceptions=True)

    asyncio.run(die_holding_the_probe())
    h.replies = [200]
    h.run(599)
    assert len(h.requests) == 6 + 1
    h.run(1)
    assert h.ledger.counts()["succeeded"] == 5


def test_a_404_says_nothing_against_the_host(harness):
    h = harness([404], hosts=CIRCUIT)
    h.ledger.enqueue_many(URLS)
    assert h.run().submissions == 6


@pytest.mark.parametrize(("hold", "second"), [(True, 500), (False, 0)])
def test_a_retry_after_holds_the_whole_host_if_asked(harness, hold, second):
    h = harness(
        [httpx.Response(429, headers={"retry-after": "500"})],
        hosts={"api.example": {"max_in_flight": 1, "hold_on_retry_after": hold}},
    )
    start = h.clock.now
    h.ledger.enqueue_many(URLS)
    h.run(500)
    assert seconds_of(h, start)[:2] == [0, second]


def test_jobs_go_oldest_first_and_hosts_take_turns(harness):
    h = harness()
    urls = [f"https://{host}.example/{n}" for host in "ab" for n in range(3)]
    for url in urls:
        h.ledger.enqueue(url)
        h.clock.advance(1)
    h.ledger.work(once=True, concurrency=1)
    assert [str(request.url) for _, request in h.requests] == [urls[n] for n in (0, 3, 1, 4, 2, 5)]


def test_max_in_flight_is_shared_by_all_workers(db, server):
    out = []

    async def slowly(request):
        out.append(len(server.seen) - done[0])
        await asyncio.sleep(0.02)
        done[0] += 1
        return web.Response()

    async def scenario():
        async with AsyncLedger(
            db, config=Config(hosts={"127.0.0.1": {"max_in_flight": 2}})
        ) as ledger:
            await ledger.enqueue_many(server.url(f"/slow/{n}") for n in range(20))
            await asyncio.gather(*(ledger.work(drain=True) for _ in range(3)))

    done, server.routes["slow"] = [0], slowly
    asyncio.run(scenario())
    assert (len(out), max(out)) == (20, 2)
