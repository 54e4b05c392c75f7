"""What goes next: ordering keys, priorities and fair turns."""

import asyncio
import sqlite3
from collections import Counter
from datetime import timedelta

import httpx
import psycopg
import pytest
from aiohttp import web
from driving import START
from processes import until
from servers import Server

from retryledger import AsyncLedger, Config, Kind, Ledger, Request, Select, Worker
from retryledger.testing import Harness

API = "https://api.example"


@pytest.fixture
def db(shared_db):
    return shared_db


def paths(h):
    return [request.url.path[1:] for _, request in h.requests]


def keyed(*names, key="order-42", **more):
    return [Request(f"{API}/{name}", ordering_key=key, **more) for name in names]


def one_by_one(h):
    h.ledger.work(once=True, concurrency=1)
    return paths(h)


def test_jobs_with_one_key_go_in_the_order_enqueued_across_retries(harness):
    h = harness({f"{API}/created": [500, 500, 200], f"{API}/paid": [503, 200], "*": [200]})
    h.ledger.enqueue_many(keyed("created", "paid"))
    h.ledger.enqueue_many([*keyed("deleted", priority=9), *keyed("other", key="order-43")])
    h.run()
    assert sorted(paths(h)) == ["created", "other"]
    head = h.ledger.job(f"{API}/created").id
    assert f"waits for job {head}" in h.ledger.history(f"{API}/deleted").explanation
    h.run("1d")
    assert paths(h)[2:] == ["created", "created", "paid", "paid", "deleted"]


@pytest.mark.parametrize("ending", ["given up", "cancelled", "purged"])
def test_a_job_that_ends_in_any_way_releases_the_next(harness, ending):
    h = harness({f"{API}/a": [500], "*": [200]})
    first = h.ledger.enqueue_many([*keyed("a", tag="gone"), *keyed("b", "c")])[0].job
    h.run()
    if ending != "given up":
        h.ledger.cancel(first)
    if ending == "purged":
        h.ledger.purge(Select(tag="gone"))
    h.run("1d")
    assert paths(h) == ["a"] * (3 if ending == "given up" else 1) + ["b", "c"]


def test_purging_a_first_job_that_is_unfinished_releases_the_next(harness):
    h = harness()
    h.ledger.enqueue_many([*keyed("a", tag="gone", delay="1h"), *keyed("b")])
    h.run()
    h.ledger.purge(Select(tag="gone"))
    h.run()
    assert paths(h) == ["b"]


def test_a_job_that_is_sent_again_joins_the_end_of_its_line(harness):
    h = harness({f"{API}/a": [404, 200], f"{API}/b": [500, 200], "*": [200]})
    first = h.ledger.enqueue_many(keyed("a", "b", "c"))[0].job
    h.run()
    h.ledger.retry(first)
    h.ledger.rebuild()
    h.run("1d")
    assert paths(h) == ["a", "b", "b", "c", "a"]


def test_a_paused_or_delayed_job_holds_its_line_and_a_drain_says_so(harness):
    h = harness()
    first = h.ledger.enqueue_many([*keyed("a"), *keyed("b", delay="1h"), *keyed("c")])[0].job
    h.ledger.pause(first)
    assert h.ledger.work(drain=True).left == {"paused": 1, "in_line": 2}
    h.ledger.resume(first)
    h.run("1d")
    assert [(at - START, r.url.path) for at, r in h.requests] == [
        (timedelta(0), "/a"),
        (timedelta(hours=1), "/b"),
        (timedelta(hours=1), "/c"),
    ]


def test_accepted_work_holds_its_line_until_its_polling_ends(harness):
    accepted = httpx.Response(202, headers={"location": "/ticket"})
    replies = {f"{API}/a": [accepted], f"{API}/ticket": [202, 200], "*": [200]}
    h = harness(replies, kinds={"default": Kind(poll="location")})
    h.ledger.enqueue_many(keyed("a", "b"))
    h.run("1d")
    assert paths(h) == ["a", "ticket", "ticket", "b"]


def test_submit_does_not_jump_the_line(harness):
    h = harness()
    h.ledger.enqueue_many(keyed("a"))
    submitted = h.ledger.submit(keyed("b")[0])
    assert (submitted.status, paths(h)) == ("deferred", [])
    assert "order-42" in submitted.reason


def test_the_order_of_a_line_outlives_an_export(harness, tmp_path):
    h, names = harness(), list("qwertyuiop")
    h.ledger.enqueue_many(keyed(*names))
    h.ledger.export(tmp_path / "ledger.jsonl")
    with Harness() as moved:
        moved.ledger.restore(tmp_path / "ledger.jsonl")
        moved.run()
        assert paths(moved) == names


def test_order_and_priority_hold_for_jobs_from_the_callers_own_transactions(shared_db, server):
    on_postgres = shared_db.startswith("postgresql")
    with Ledger(shared_db) as ledger:
        own = psycopg.connect(shared_db.partition("?")[0]) if on_postgres else None
        own = own or sqlite3.connect(shared_db)
        for name in "cba":
            ledger.enqueue(server.url(f"/{name}"), ordering_key="k", connection=own)
            own.commit()
        ledger.enqueue(server.url("/last"), ordering_key="k")
        ledger.enqueue(server.url("/urgent"), priority=1, connection=own)
        own.commit()
        own.close()
        ledger.work(drain=True, concurrency=1)
    assert [seen.path for seen in server.seen] == ["/urgent", "/c", "/b", "/a", "/last"]


def test_a_higher_priority_goes_first_whatever_its_host_tag_or_kind(harness):
    h = harness()
    h.ledger.enqueue_many(Request(f"https://h{n}.example/bulk", tag=f"t{n}") for n in range(40))
    h.ledger.enqueue(f"{API}/low", priority=-1)
    h.ledger.enqueue_many(Request(f"https://z.example/{n}", tag="z", priority=n) for n in (1, 3))
    h.ledger.enqueue("https://z.example/2", tag="z", kind="other", priority=2)
    assert one_by_one(h) == ["3", "2", "1", *["bulk"] * 40, "low"]


def test_an_urgent_retry_goes_first_once_it_is_due(harness):
    h = harness({f"{API}/urgent": [500, 200], "*": [200]})
    h.ledger.enqueue(f"{API}/urgent", priority=1)
    h.run()
    h.ledger.enqueue_many([f"{API}/a", f"{API}/b"])
    h.clock.advance("1h")
    assert one_by_one(h) == ["urgent", "urgent", "a", "b"]


def test_urgent_jobs_for_a_host_that_must_wait_hold_up_no_other(harness):
    h = harness(hosts={"api.example": {"rate": "1/1h"}})
    h.ledger.enqueue_many(Request(f"{API}/{n}", priority=1) for n in range(200))
    h.ledger.enqueue("https://other.example/other")
    h.run()
    assert paths(h) == ["0", "other"]


def test_jobs_with_nothing_in_common_go_oldest_first(harness):
    h, names = harness(), [str(n * 37 % 50) for n in range(50)]
    h.ledger.enqueue_many(Request(f"https://h{n}.example/{n}", tag=f"t{n}") for n in names)
    assert one_by_one(h) == names


@pytest.mark.parametrize("small", ["small", None])
def test_tags_take_turns_at_one_host(harness, small):
    h = harness()
    h.ledger.enqueue_many(Request(f"{API}/big?{n}", tag="big") for n in range(30))
    h.ledger.enqueue_many(Request(f"{API}/small?{n}", tag=small) for n in range(3))
    assert one_by_one(h)[:7] == ["big", "small"] * 3 + ["big"]


def test_a_tag_with_many_hosts_gets_no_more_turns_than_one_with_a_single_host(harness):
    h = harness()
    h.ledger.enqueue_many(Request(f"https://h{n}.example/many", tag="many") for n in range(40))
    h.ledger.enqueue_many(Request(f"https://z.example/one?{n}", tag="one") for n in range(5))
    assert one_by_one(h)[:10] == ["many", "one"] * 5


@pytest.mark.parametrize("by", ["tag", "host"])
def test_each_of_more_backlogs_than_one_plan_weighs_soon_has_a_turn(by):
    with Harness() as h:
        h.ledger.enqueue_many(
            Request(f"https://h{who}.example/{who}?{n}")
            if by == "host"
            else Request(f"{API}/{who}?{n}", tag=str(who))
            for who in range(40)
            for n in range(10)
        )
        h.ledger.work(once=True, concurrency=4)
        assert len(Counter(paths(h)[:60])) == 40


def test_one_open_host_among_hundreds_that_must_wait_is_found(harness):
    h = harness(hosts={"*.example": {"rate": "1/1h"}})
    h.ledger.enqueue_many(f"https://h{n // 2}.example/{n}" for n in range(400))
    h.run()
    h.ledger.enqueue_many(f"https://h99.test/{n}" for n in range(100))
    assert h.run().submissions == 100
    assert h.run("1h").submissions == 200


@pytest.mark.parametrize("who", ["host", "endpoint", "tag"])
def test_whoever_hangs_leaves_most_slots_to_the_others(tmp_path, server, who):
    hanging = Server()
    release, release_others = hanging.hold("hang"), server.hold("slow")
    kinds = {"slow": Kind(endpoint=hanging.url("/hang") if who == "endpoint" else None)}
    requests = [
        Request(f"https://site-{n}.example/", kind="slow")
        if who == "endpoint"
        else Request(hanging.url(f"/hang/{n}"), kind="slow", tag="a" if who == "tag" else None)
        for n in range(300)
    ]

    async def scenario():
        config = Config(kinds=kinds)
        async with AsyncLedger(tmp_path / "ledger.db", config=config) as ledger, Worker(ledger):
            try:
                await ledger.enqueue_many(requests)
                await asyncio.to_thread(until, lambda: len(hanging.seen) >= 22)
                await ledger.enqueue_many(server.url(f"/slow/{n}") for n in range(10))
                await asyncio.to_thread(until, lambda: len(server.seen) == 10)
                assert len(hanging.seen) == 22
            finally:
                release()
                release_others()

    try:
        asyncio.run(scenario())
    finally:
        hanging.close()


def test_a_host_that_answers_and_then_hangs_leaves_half_to_the_others(tmp_path, server):
    failing = Server()
    release, release_others = failing.hold("hang"), server.hold("slow")

    async def scenario():
        async with AsyncLedger(tmp_path / "ledger.db") as ledger, Worker(ledger):
            try:
                await ledger.enqueue(server.url("/ok"))
                await asyncio.to_thread(until, lambda: server.seen)
                paths = ["/ok", *(f"/hang/{n}" for n in range(300))]
                await ledger.enqueue_many(map(failing.url, paths))
                await asyncio.to_thread(until, lambda: len(failing.seen) >= 1 + 22)
                await ledger.enqueue_many(server.url(f"/slow/{n}") for n in range(10))
                await asyncio.to_thread(until, lambda: len(server.seen) == 1 + 10)
                assert len(failing.seen) <= 1 + 32
            finally:
                release()
                release_others()

    try:
        asyncio.run(scenario())
    finally:
        failing.close()


def test_a_lone_host_that_answers_may_use_every_slot(tmp_path, server):
    all_out, out = asyncio.Event(), set()

    async def reply(request):
        out.add(request.path)
        if len(out) == 8:
            all_out.set()
        if len(server.seen) > 3:  # the first few show that it is healthy
            await asyncio.wait_for(all_out.wait(), 30)
        out.remove(request.path)
        return web.Response()

    server.routes["a"] = reply
    with Ledger(tmp_path / "ledger.db") as ledger:
        ledger.enqueue_many(server.url(f"/a/{n}") for n in range(20))
        ledger.work(once=True, concurrency=8)
    assert all_out.is_set()


@pytest.mark.parametrize("waits_for", ["nothing", "a retry", "its next run"])
def test_a_job_dated_by_a_clock_that_was_a_year_ahead_does_not_wait_a_year(harness, waits_for):
    every = {"default": Kind(every="1h")} if waits_for == "its next run" else {}
    h = harness([500 if waits_for == "a retry" else 200, 200], kinds=every)
    h.clock.advance("365d")
    h.ledger.enqueue(f"{API}/a")
    if waits_for != "nothing":
        h.run()
    h.clock.now = START
    assert h.run(0 if waits_for == "nothing" else "90m").succeeded == 1


def test_a_drain_does_not_wait_for_the_first_run_of_a_cron_job(harness):
    h = harness(kinds={"default": Kind(cron="0 4 * * *")})
    h.ledger.enqueue(f"{API}/a")
    assert h.ledger.work(drain=True).left == {"not_yet_due": 1}


def test_a_request_that_is_made_again_goes_after_those_made_in_between(harness):
    h = harness()
    for name in ("on", "off", "on"):
        h.ledger.enqueue_many(keyed(name))
    h.run()
    assert paths(h) == ["off", "on"]


def test_one_that_is_made_again_while_it_is_in_flight_is_sent_again_after_them(harness):
    def slowly(request):
        if len(h.requests) == 1:
            h.ledger.enqueue_many(keyed("off", "on"))
        return httpx.Response(200)

    h = harness([slowly])
    h.ledger.enqueue_many(keyed("on"))
    h.run("1h")
    assert paths(h) == ["on", "off", "on"]


@pytest.mark.parametrize("first_reply", [200, 500])
@pytest.mark.parametrize("then", [("v2", "deleted"), ("deleted", "v2")])
@pytest.mark.parametrize("when", ["in flight", "afterwards"])
def test_a_change_keeps_the_place_at_which_it_was_asked_for(harness, when, then, first_reply):
    def ask(*bodies):
        for body in bodies:
            key = "deletion" if body == "deleted" else "stock"
            h.ledger.enqueue(f"{API}/hook", key=key, body=body, ordering_key="product-7")

    def first(request):
        if when == "in flight":
            ask(*then)
        return httpx.Response(first_reply)

    h = harness([first, 200])
    ask("v1")
    h.run()
    if when == "afterwards":
        ask(*then)
    h.run("1d")
    assert [request.content.decode() for _, request in h.requests] == ["v1", *then]


def test_a_paused_job_that_has_nothing_to_send_holds_no_line(harness):
    h = harness()
    [done] = h.ledger.enqueue_many(keyed("a"))
    h.run()
    h.ledger.pause(done.job)
    h.ledger.enqueue_many(keyed("b"))
    h.run()
    assert paths(h) == ["a", "b"]


def test_a_cron_job_joins_its_line_only_when_its_time_comes(harness):
    h = harness(kinds={"nightly": Kind(cron="0 4 * * *")})
    h.ledger.enqueue_many([*keyed("report", kind="nightly"), *keyed("a")])
    assert h.ledger.work(drain=True).left == {"not_yet_due": 1}
    h.ledger.enqueue_many(keyed("late", delay="5h"))
    h.run("29h")
    assert [((at - START) / timedelta(hours=1), r.url.path) for at, r in h.requests] == [
        (0, "/a"),
        (5, "/late"),
        (5, "/report"),
        (28, "/report"),
    ]


@pytest.mark.parametrize("key", [None, "order-42"])
def test_a_first_run_that_was_dated_by_a_wrong_clock_comes_on_time(harness, key):
    h = harness(kinds={"default": Kind(cron="0 4 * * *")})
    h.clock.advance("400d")
    h.ledger.enqueue(f"{API}/a", ordering_key=key)
    h.clock.now = START
    h.run("5h")
    assert [at - START for at, _ in h.requests] == [timedelta(hours=4)]


@pytest.mark.parametrize("ending", ["given up", "cancelled"])
def test_jobs_that_are_retried_together_go_in_the_order_asked_for(harness, ending):
    h, names = harness([404]), list("qwertyuiop")
    h.ledger.enqueue_many(keyed("p", *names))
    if ending == "cancelled":
        h.ledger.cancel(Select(state="queued"))
    h.run()
    h.requests.clear()
    jobs = sorted(h.ledger.jobs(), key=lambda job: job.id)
    assert [receipt.job.id for receipt in h.ledger.retry(jobs)] == [job.id for job in jobs]
    h.run()
    h.ledger.retry(Select(state="failed"))
    h.run()
    assert paths(h) == names * 2


def test_a_row_that_a_job_list_repeats_goes_to_the_end_of_its_line(quick_cli, server, tmp_path):
    rows = "".join(f"{server.url('/' + name)},lamp\n" for name in ("on", "off", "on"))
    (tmp_path / "jobs.csv").write_text(f"url,ordering_key\n{rows}")
    quick_cli("enqueue", "--from", tmp_path / "jobs.csv")
    quick_cli("work", "--drain")
    assert [seen.path for seen in server.seen] == ["/off", "/on"]
