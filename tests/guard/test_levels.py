"""The four levels, through a real client and server, on a clock that the test moves."""

import itertools
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import httpx
import pytest
from aiohttp import web
from guard_loops import fail, hammer, refusal, succeed
from hypothesis import given
from hypothesis import strategies as st
from processes import until

from retryledger import HostLimits, InvalidInput, Kind, Select
from retryledger.domain.commands.enqueue import shown_url
from retryledger.guarding.sightings import masked


@pytest.fixture
def guarded(open_ledger):
    with ExitStack() as clients:

        def make(db=None, guard=None, **settings):
            ledger = open_ledger(db, **settings)
            client = clients.enter_context(httpx.Client(verify=False))  # no certificates to load
            return ledger, ledger.guard(client, **guard or {})

        yield make


def answering(status, **headers):
    async def reply(request):
        return web.Response(status=status, headers=headers)

    return reply


def test_a_failing_request_has_four_free_tries_and_then_waits_that_double(
    guarded, db, server, clock
):
    ledger, client = guarded(db)
    server.routes["a"] = 500
    waits = []
    while len(server.seen) < 15:
        if refused := refusal(lambda: client.post(server.url("/a"), content=b"x")):
            assert refused.reason == "backoff"
            waits.append(clock.until(refused.run_at))
            clock.now = refused.run_at
    assert waits == [1, 2, 4, 8, 16, 32, 64, 128, 256, 300, 300]

    server.routes["a"] = 200
    clock.wait(300)
    assert [client.post(server.url("/a"), content=b"x").status_code for _ in range(5)] == [200] * 5
    history = ledger.history(server.url("/a"))
    assert [(e.submissions, e.failures, e.ending) for e in history.episodes] == [
        (16, 15, "succeeded")
    ]
    assert sum(entry.type == "claimed" for entry in history.events) == 15
    audit = ledger.audit()
    assert (audit.submissions, audit.imported, audit.top[0].failures) == (20, 0, 15)


def test_200_identical_healthy_calls_from_20_threads_all_pass(guarded, db, server):
    ledger, client = guarded(db)
    with ThreadPoolExecutor(20) as pool:
        replies = pool.map(lambda _: client.post(server.url("/a"), json={}), range(200))
        assert [reply.status_code for reply in replies] == [200] * 200
    assert ledger.audit().submissions == len(server.seen) == 200
    assert ledger.jobs() == []


def test_one_blip_refuses_none_of_the_callers_that_overlap(guarded, server):
    ledger, client = guarded()
    server.routes["a"] = 500
    client.get(server.url("/a"))
    release = server.hold("a")
    with ThreadPoolExecutor(20) as pool:
        replies = [pool.submit(client.get, server.url("/a")) for _ in range(20)]
        until(lambda: len(server.seen) == 21)
        assert ledger.audit().submissions == 21  # each was stored before it left
        release()
        assert {reply.result().status_code for reply in replies} == {200}
    assert ledger.job(server.url("/a")).state == "succeeded"
    assert ledger.audit().top[0].failures == 1


def test_calls_that_fail_together_earn_one_wait(guarded, server, clock):
    ledger, client = guarded(endpoint_failures=False)
    release = server.hold("a", 500)
    with ThreadPoolExecutor(30) as pool:
        for _ in range(30):
            pool.submit(client.get, server.url("/a"))
        until(lambda: len(server.seen) == 30)
        release()
    assert clock.until(refusal(lambda: client.get(server.url("/a"))).run_at) == 1
    assert ledger.audit().top[0].failures == 30


def test_only_one_probe_is_out_at_a_time_and_a_lost_one_expires(ledger, clock):
    for _ in range(4):
        fail(ledger)
    clock.wait(1)
    with ledger.attempt("work"):
        assert "another try is out" in str(refusal(lambda: fail(ledger)))
        clock.wait(120 + 2)
        assert refusal(lambda: fail(ledger)) is None
    assert ledger.job(Select(kind="work")).state == "succeeded"  # by the late reply
    assert ledger.audit().submissions == 6


def test_a_request_that_was_left_alone_gets_its_free_tries_back(ledger, clock):
    assert len(hammer(lambda: fail(ledger), clock, 0.75)) == 2
    clock.wait(3601)
    assert len(hammer(lambda: fail(ledger), clock, 0.75)) == 2
    endings = [episode.ending for episode in ledger.history(Select(kind="work")).episodes]
    assert endings == ["abandoned", None]


def test_jobs_that_nobody_pursues_are_finished_by_the_next_guard(open_ledger, clock):
    fail(open_ledger(), key="old")
    clock.wait(3601)
    ledger = open_ledger()
    succeed(ledger, key="other")
    assert ledger.job(Select(key="old")).reason == "its caller stopped trying"


@pytest.mark.parametrize(
    ("status", "headers", "wait"),
    [
        (429, {"Retry-After": "30"}, 30),
        (500, {"Retry-After": "7"}, 7),
        (403, {"x-ratelimit-remaining": "0", "x-ratelimit-reset": "90"}, 90),
        (429, {"retry-after-ms": "2000", "x-ratelimit-reset-tokens": "6m0s"}, 2),
    ],
)
def test_the_servers_word_holds_a_request_exactly(guarded, server, clock, status, headers, wait):
    _, client = guarded(jitter=0.1)
    server.routes["a"] = answering(status, **headers)
    for _ in range(2):  # a first try, and then a claimed one
        client.get(server.url("/a"))
        refused = refusal(lambda: client.get(server.url("/a")))
        assert (refused.reason, clock.until(refused.run_at)) == ("retry_after", wait)
        clock.wait(wait)


def test_other_requests_and_other_credentials_are_not_held(guarded, server, clock):
    _, client = guarded()
    server.routes["a"] = 401

    def call(body=b"1", token="bad", **headers):
        headers["Authorization"] = f"Bearer {token}"
        return refusal(lambda: client.post(server.url("/a"), content=body, headers=headers))

    assert [bool(call(trace=str(n))) for n in range(5)] == [False] * 4 + [True]
    assert call(body=b"2") is None
    assert call(token="good") is None


def test_an_upload_is_the_same_request_whatever_its_boundary(guarded, server, clock):
    _, client = guarded()
    server.routes["a"] = 400
    assert hammer(lambda: client.post(server.url("/a"), files={"f": b"data"}), clock, 0.625)


def test_a_key_or_a_kind_says_which_requests_are_the_same(guarded, server, clock):
    server.routes["a"], numbers = 400, itertools.count()
    ledger, keyed = guarded(guard={"key": lambda request: request.headers.get("order")})
    _, folded = guarded(guard={"kind": "feed"}, kinds={"feed": Kind(drop_params=["t"])})
    hammer(lambda: keyed.post(server.url("/a"), json=next(numbers), headers={"order": "7"}), clock)
    hammer(lambda: folded.get(server.url(f"/a?t={next(numbers)}")), clock)
    assert len(server.seen) == 12
    assert ledger.job(Select(key="7")).submissions == 6


def test_a_status_can_be_declared_healthy(guarded, server, clock):
    ledger, client = guarded(healthy_statuses=[404])
    server.routes["a"] = 404
    assert hammer(lambda: client.get(server.url("/a")), clock, 1) == []
    assert ledger.audit().top[0].failures == 0


def test_a_body_with_a_timestamp_opens_the_endpoints_circuit(guarded, db, server, clock):
    ledger, client = guarded(db)
    server.routes["a"] = 503

    def call():
        return client.post(server.url(f"/a?t={clock.now.timestamp()}"), json=str(clock.now))

    refusals = hammer(call, clock, 4, 1 / 64)
    assert len(server.seen) == 22
    assert {each.reason for each in refusals} == {"circuit"}
    assert client.get(server.url("/a")).status_code == 503  # another method is another endpoint

    server.routes["a"] = 200
    clock.now = refusals[-1].run_at
    assert hammer(call, clock, 1) == []
    assert ledger.audit().submissions == len(server.seen)


def test_a_success_or_a_4xx_ends_an_endpoints_run_of_failures(guarded, server):
    _, client = guarded()
    for number, status in enumerate(([500] * 19 + [200] + [500] * 19 + [404]) + [500] * 19):
        server.routes["a"] = status
        assert client.post(server.url("/a"), json=number).status_code == status


def test_one_bad_request_never_closes_its_endpoint_to_others(ledger, clock):
    for _ in range(30):
        fail(ledger, key="bad")
        clock.now = ledger.job(Select(key="bad")).due_at
    fail(ledger, key="bad")
    assert refusal(lambda: succeed(ledger, key="good")) is None


def test_a_hosts_retries_are_a_share_of_its_first_tries(guarded, server, clock):
    _, client = guarded()
    server.routes["bad"] = 400
    for _ in range(70):
        client.get(server.url("/good"))
    calls = [lambda n=n: client.get(server.url(f"/bad/{n}")) for n in range(30)]
    assert not any(map(refusal, calls))
    assert not any(map(refusal, calls[:29] + calls[:1]))  # 10, and a fifth of 100
    refused = refusal(calls[29])
    assert (refused.reason, clock.until(refused.run_at)) == ("retries", 10)
    assert client.get(server.url("/bad/new")).status_code == 400  # first tries always go
    clock.wait(10)
    assert refusal(calls[29]) is None


def test_a_budget_holds_a_failing_request_for_the_day(open_ledger, clock):
    ledger = open_ledger(budget=6)
    start = clock.now
    refusals = hammer(lambda: fail(ledger), clock, 12 * 3600, 1800)
    assert ledger.audit().submissions == 6
    assert (refusals[-1].reason, (refusals[-1].run_at - start).days) == ("budget", 1)
    assert hammer(lambda: succeed(ledger, key="healthy"), clock, 2) == []


def test_a_budget_can_count_successes_however_many_call_at_once(open_ledger, db, clock):
    kinds = {"work": Kind(policy={"budget": 24, "count_successes": True})}
    ledger = open_ledger(db, kinds=kinds)
    with ThreadPoolExecutor(8) as pool:
        refusals = list(pool.map(lambda _: refusal(lambda: succeed(ledger)), range(40)))
    assert [each.reason for each in refusals if each] == ["budget"] * 16
    ledger.retry(ledger.jobs()[0], force=True)
    assert [bool(refusal(lambda: succeed(ledger))) for _ in range(2)] == [False, True]
    clock.wait(86_400)
    assert refusal(lambda: succeed(ledger)) is None
    assert ledger.audit().submissions == 26


def test_a_hosts_rate_is_shared_with_other_processes(guarded, server, clock):
    clients = [guarded(hosts={"127.0.0.1": HostLimits(rate="5/1m")})[1] for _ in range(2)]
    refusals = [refusal(lambda n=n: clients[n % 2].get(server.url(f"/{n}"))) for n in range(8)]
    assert [each and each.reason for each in refusals] == [None] * 5 + ["rate"] * 3
    clock.now = refusals[-1].run_at
    assert clients[0].get(server.url("/")).status_code == 200


def test_an_observing_guard_refuses_nothing_and_counts_what_it_would_have(guarded, server, clock):
    ledger, client = guarded(guard={"mode": "observe"})
    server.routes["a"] = 500
    assert hammer(lambda: client.post(server.url("/a")), clock) == []
    audit = ledger.audit()
    assert (audit.submissions, audit.refused, audit.would_refuse) == (32, 0, 26)


@given(
    st.sampled_from(["http://h", "https://a.b", "http://H", "http://me:word@h"]),
    st.sampled_from(["", ":80", ":443", ":8080", ":080", ":"]),
    st.lists(st.sampled_from([*"/?&=#._~-aZé% ", "%7e", "token=", "\n"]), max_size=6).map("".join),
)
def test_a_guard_shows_a_url_as_the_rest_of_the_ledger_does(host, port, rest):
    url = f"{host}{port}/{rest}"
    assert masked(url) == shown_url(url)


def test_bad_arguments_are_refused_by_name(open_ledger):
    ledger = open_ledger(kinds={"hook": Kind(policy="webhook")})
    for call, words in (
        (lambda: ledger.guard(httpx.Client), "cannot guard the class Client"),
        (lambda: ledger.guard(object(), mode="dry"), "no mode is called 'dry'"),
        (lambda: ledger.attempt("hook"), "has the policy webhook, which is for workers"),
        (lambda: ledger.attempt("send mail"), "cannot name a kind"),
        (lambda: ledger.attempt(print), "give the attempt a name"),
        (lambda: ledger.attempt("a", key=str).__enter__(), "only when `attempt` is a decorator"),
    ):
        with pytest.raises(InvalidInput, match=words):
            call()
