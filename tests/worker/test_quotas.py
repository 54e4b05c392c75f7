"""Rates, wildcards, a server's "none remaining", and a kind's budget for each URL."""

import asyncio
from datetime import timedelta
from types import SimpleNamespace

import httpx
import pytest
import time_machine
from aiohttp import web
from driving import DAY, HOUR, START
from hypothesis import given
from hypothesis import strategies as st

from retryledger import AsyncLedger, Config, HostLimits, InvalidInput, Kind, Ledger, NotDue, Request
from retryledger.cli import url_check
from retryledger.domain.limits import HostTable, Rate
from retryledger.domain.standing import RecentSends
from retryledger.services.enqueueing.enqueue import check_all
from retryledger.services.limiter import Limiter, Subject
from retryledger.testing import Harness

URL = "https://api.example/report"
NONE_LEFT = {"x-ratelimit-remaining": "0", "x-ratelimit-reset": "90"}


@pytest.fixture
def db(shared_db):
    return shared_db


def times(h, host=None):
    return [
        (at - START).total_seconds()
        for at, request in h.requests
        if host in (None, request.url.host)
    ]


def urls(host, count):
    return [f"https://{host}/{n}" for n in range(count)]


def stored_hosts(h):
    return h.ledger._store.read(lambda t: t.session.execute("SELECT name FROM rl_limits"))


@pytest.mark.parametrize(
    ("text", "rate"),
    [("60/1m", (60, 60)), ("5/s", (5, 1)), (" 5000 / 1h ", (5000, HOUR)), ("1/0.5s", (1, 0.5))],
)
def test_a_rate_is_a_count_and_a_period(text, rate):
    assert HostLimits(rate=text).quota == rate


@pytest.mark.parametrize(
    "rate", ["60", 60, "0/1m", "60/0s", "-1/m", "1.5/m", "60/1x", "60/1", True]
)
def test_a_bad_rate_is_refused_with_an_example(rate):
    with pytest.raises(InvalidInput, match=r'rate: .* such as "60/1m"'):
        HostLimits(rate=rate)


@pytest.mark.parametrize("name", ["*api.example", "api.*", "*.*", "a.*.example", "*.", ""])
def test_a_star_stands_only_for_leading_labels(name):
    with pytest.raises(InvalidInput, match="name a host as"):
        Config(hosts={name: HostLimits()})


@pytest.mark.parametrize(
    ("host", "entry", "counted_as"),
    [
        ("api.example:8443", "api.example:8443", "api.example:8443"),
        ("api.example:8000", "api.example", "api.example"),
        ("API.example.:443", "api.example", "api.example"),
        ("a.eu.example:443", "*.eu.example", "a.eu.example"),
        ("a.b.example:80", "*.example", "a.b.example"),
        ("eu.example:443", "*.example", "eu.example"),
        ("example:443", "*", "example"),
        ("notexample:8000", "*", "notexample:8000"),
        ("[::1]:80", "*", "[::1]"),
        ("xn--bcher-kva.example:443", "bücher.example", "bücher.example"),
    ],
)
def test_the_most_specific_entry_covers_a_host(host, entry, counted_as):
    names = ["*", "*.example", "*.eu.example", "api.example", "api.example:8443", "bücher.example"]
    entries = {name: HostLimits(max_in_flight=n) for n, name in enumerate(names, 1)}
    limit = HostTable(entries).limit(host)
    assert (limit.name, limit.rules) == (counted_as, entries[entry])


@given(st.sampled_from([1, 7, 100, 101, 900]), st.lists(st.floats(0, 3), max_size=300))
def test_no_period_holds_more_than_the_rate_and_the_window_stays_small(most, gaps):
    rate, window, now, sent = Rate(most, 60), RecentSends(), START, []
    for gap in gaps:
        now += timedelta(seconds=gap)
        room = window.room(rate, now)
        assert bool(room) == (window.frees_at(rate) <= now)
        recent = [sum(at > now - timedelta(seconds=s) for at in sent) for s in (60, 60.6)]
        assert most - recent[1] <= room <= most - recent[0]
        for _ in range(min(room, 20)):
            window = window.add(rate, now)
            sent.append(now)
        assert len(window.sends) <= 101


def test_a_rate_holds_each_wildcard_host_apart_and_waiting_writes_nothing(harness):
    h = harness(hosts={"*.example": {"rate": "3/1m"}})
    h.ledger.enqueue_many([*urls("a.example", 7), *urls("b.example", 4), *urls("other.test", 5)])
    h.run("1h")
    assert times(h, "a.example") == [0, 0, 0, 60, 60, 60, 120]
    assert times(h, "b.example") == [0, 0, 0, 60]
    assert times(h, "other.test") == [0] * 5
    assert {job.version for job in h.ledger.jobs()} == {3}


def test_a_rate_slides_and_outlives_its_worker():
    with Harness(config=Config(hosts={"*": {"rate": "2/1m"}})) as h:
        for url, wait in zip(urls("a.example", 4), (50, 20, 0, 300), strict=True):
            h.ledger.enqueue(url)
            h.run(wait)
        assert times(h) == [0, 50, 70, 110]


def test_once_and_submit_do_not_wait_long_for_a_rate():
    with Harness(config=Config(hosts={"*": {"rate": "2/1h"}})) as h:
        h.ledger.enqueue_many(urls("api.example", 3))
        report = h.ledger.work(once=True)
        assert (report.submissions, report.left) == (2, {"waiting": 1})
        assert h.ledger.submit(URL).status == "deferred"


def test_check_keeps_to_a_rate_and_still_probes_every_url_once(server, monkeypatch):
    async def refuse(request):
        return web.Response(status=429, headers={"retry-after": "1", **NONE_LEFT})

    server.routes["a"] = refuse
    config = Config(hosts={"*": {"rate": "2/1h"}})
    requests = check_all([server.url(f"/a/{n}") for n in range(3)], config)
    with time_machine.travel(START) as clock:
        monkeypatch.setattr(url_check, "time", SimpleNamespace(sleep=lambda _: clock.shift(HOUR)))
        found = url_check.check(requests, config, 30, 4)
    assert ([health.status for health in found], len(server.seen)) == ([429] * 3, 3)


def test_a_rate_counts_a_kinds_requests_for_its_endpoint():
    kinds = {"css": Kind(endpoint="https://api.example/v1?key=hunter2", form={"url": "{url}"})}
    with Harness(config=Config(kinds=kinds, hosts={"*": {"rate": "2/1m"}})) as h:
        h.ledger.enqueue_many(Request(f"https://site-{n}.example/", kind="css") for n in range(3))
        h.run("1h")
        assert times(h) == [0, 0, 60]
        claimed = h.ledger.history("https://site-0.example/").events[1]
        assert claimed.data["endpoint"] == "https://api.example/v1"


def test_workers_share_a_rate_as_the_server_sees_it(shared_db, server):
    async def scenario():
        config = Config(hosts={"*": {"rate": "4/200ms"}})
        async with AsyncLedger(shared_db, config=config) as ledger:
            await ledger.enqueue_many(server.url(f"/{n}") for n in range(12))
            await asyncio.gather(*(ledger.work(drain=True, concurrency=2) for _ in range(3)))
            return [(await ledger.history(job)).events[1].at for job in await ledger.jobs()]

    claims = sorted(asyncio.run(scenario()))
    assert len(server.seen) == 12
    assert min((b - a).total_seconds() for a, b in zip(claims, claims[4:], strict=False)) >= 0.2


def test_a_request_that_no_worker_sends_shares_the_rate(harness):
    h = harness(hosts={"*": {"rate": "3/1m"}})

    def ask(transaction):
        limiter = Limiter(transaction, h.ledger.config)
        wait = limiter.admit(Subject("default", URL))
        limiter.save()
        return wait

    def admit():
        return h.ledger._store.write(ask)

    assert [admit(), admit()] == [None, None]
    h.ledger.enqueue_many(urls("api.example", 2))
    h.run()
    until, reason, *_ = admit()
    assert (until - START, reason) == (
        timedelta(minutes=1),
        "the rate of 3/1m for api.example is used up",
    )
    h.run("1h")
    assert times(h) == [0, 60]


def test_a_guard_holds_a_whole_host_on_a_retry_after_if_asked():
    refuse = httpx.MockTransport(lambda _: httpx.Response(429, headers={"retry-after": "500"}))
    config = Config(hosts={"api.example": {"hold_on_retry_after": True}})
    with Ledger(":memory:", config=config) as ledger:
        client = ledger.guard(httpx.Client(transport=refuse))
        assert client.get("https://api.example/a").status_code == 429
        ledger.audit()  # which waits until the call is stored
        with pytest.raises(NotDue, match="has asked for no more requests"):
            client.get("https://api.example/b")


def test_a_host_that_has_gone_quiet_is_forgotten(harness):
    h = harness(hosts={"*": {"rate": "3/1m"}})
    h.ledger.enqueue("https://a.example/")
    h.run(61)
    assert stored_hosts(h) == [("a.example",)]
    h.ledger.enqueue("https://b.example/")
    h.run()
    assert stored_hosts(h) == [("b.example",)]


@pytest.mark.parametrize(
    ("config", "second"),
    [
        ({}, 90),
        ({"policy": {"retry_after_min": 10, "retry_after_max": 30}}, 30),
        ({"hosts": {"*": {"hold_on_none_remaining": False}}}, 0),
        ({"policy": "rapidload"}, 0),
    ],
)
def test_none_remaining_holds_the_host_before_it_has_to_refuse(config, second):
    replies = {URL: [httpx.Response(200, headers=NONE_LEFT)], "*": [200]}
    with Harness(replies, config=Config(**config)) as h:
        h.ledger.enqueue(URL)
        h.run()
        h.ledger.enqueue_many(["https://api.example/next", "https://other.example/"])
        h.run("1h")
        assert (times(h, "api.example"), times(h, "other.example")) == ([0, second], [0])


@pytest.mark.parametrize(
    "limits",
    [
        {"min_interval": 10},
        {"rate": "1/10s"},
        {"circuit_failures": 1, "circuit_open": 10},
        {"hold_on_retry_after": True},
        {},
    ],
)
def test_a_clock_that_jumps_a_year_and_is_put_back_leaves_no_host_shut(limits):
    refusal = httpx.Response(429, headers={"retry-after": "10", **({} if limits else NONE_LEFT)})
    config = Config(hosts={"api.example": limits}, policy={"retry_after_min": 10})
    with Harness({URL: [refusal], "*": [200]}, config=config) as h:
        h.clock.advance(365 * DAY)
        h.ledger.enqueue(URL)
        h.run()
        h.clock.now = START
        h.ledger.enqueue("https://api.example/next")
        h.run(10)
        assert h.ledger.job("https://api.example/next").state == "succeeded"


def test_a_limit_that_is_relaxed_takes_effect_at_once(tmp_path, server):
    for interval in ("1d", 0.01):
        config = Config(hosts={"127.0.0.1": {"min_interval": interval}})
        with Ledger(tmp_path / "ledger.db", config=config) as ledger:
            assert ledger.submit(server.url(f"/{interval}")).status == "succeeded"


def changing(count, url=URL):
    return [Request(url, kind="report", json={"at": n}) for n in range(count)]


def test_a_url_budget_holds_jobs_whose_bodies_differ(harness):
    h = harness(kinds={"report": Kind(url_budget=2), "free": Kind()})
    h.ledger.enqueue_many([*changing(5), *changing(2, "https://other.example/")])
    h.ledger.enqueue(URL, kind="free")
    h.run("1h")
    waiting = [job for job in h.ledger.jobs() if job.state == "deferred"]
    assert [(job.hold, job.failures) for job in waiting] == [("budget", 0)] * 3
    assert "2 submissions in 24 h for this URL" in h.ledger.history(waiting[0]).explanation
    h.run("3d")
    assert times(h, "api.example") == [0, 0, 0, DAY, DAY, 2 * DAY]
    assert times(h, "other.example") == [0, 0]


def test_retries_use_a_url_budget_and_a_forced_request_passes_it():
    config = Config(kinds={"report": Kind(url_budget=2)}, policy={"jitter": 0})
    with Harness([500], config=config) as h:
        (receipt,) = h.ledger.enqueue_many(changing(1))
        h.run("12h")
        h.ledger.retry(receipt.job, force=True)
        h.run("13h")
        assert times(h) == [0, 120, 12 * HOUR, DAY + 120]


def test_a_new_url_budget_counts_what_was_sent_before_it_was_set(shared_db):
    for kind, sent in ((Kind(), 3), (Kind(url_budget=4), 1)):
        with Harness(config=Config(kinds={"report": kind}), db=shared_db) as h:
            h.ledger.enqueue_many(Request(URL, kind="report", json=[sent, n]) for n in range(3))
            assert h.run("1h").submissions == sent


def test_a_backlog_behind_a_url_budget_is_not_woken_for_every_free_place():
    with Harness(config=Config(kinds={"report": Kind(url_budget=10)})) as h:
        for request in changing(10):
            h.ledger.enqueue_many([request])
            h.run("1h")
        h.ledger.enqueue_many(changing(40)[10:])
        h.run("5d")
        assert times(h) == [day * DAY + hour * HOUR for day in range(4) for hour in range(10)]
        # Created, claimed and succeeded, and a deferral for each day of waiting.
        assert max(job.version for job in h.ledger.jobs()) <= 3 + 3
