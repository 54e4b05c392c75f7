"""Which requests are held, for how long, and what lifts a hold. The clock is moved by hand."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from threading import Event

import httpx
import pytest
from guard_loops import fail, mocked, refusal, succeed, until_held

from retryledger import HostLimits, Kind, Select

URL = "https://api.example/orders"
HELD = "X-Retryledger-Refused"


def test_a_failure_each_minute_goes_at_most_400_times_a_day(ledger, clock):
    client, sent = mocked(ledger, 500)
    for _ in range(24 * 60):
        assert client.post(URL).status_code == 500
        clock.wait(60)
    assert 250 < len(sent) <= 400
    audit = ledger.audit()
    assert (audit.submissions, audit.refused) == (len(sent), 24 * 60 - len(sent))


def test_new_processes_share_a_hold_and_any_of_them_ends_it(open_ledger, shared_db, clock):
    def in_a_new_process(status):
        with open_ledger(shared_db) as ledger:
            return mocked(ledger, status)[0].post(URL)

    until_held(lambda: in_a_new_process(503), clock)
    held = in_a_new_process(200)
    assert (held.status_code, held.headers["Retry-After"]) == (503, "7")
    assert "it has been failing for 1 min 10 s" in held.json()["error"]["message"]
    clock.wait(7)
    statuses = [in_a_new_process(status).status_code for status in (200, 500, 200)]
    assert statuses == [200, 500, 200]


def test_a_success_in_any_process_ends_a_run_of_failures(open_ledger, clock):
    for _ in range(10):
        for status in (500, 200):
            with open_ledger() as ledger:
                assert HELD not in mocked(ledger, status)[0].get(URL).headers
        clock.wait(60)


def test_a_caller_is_at_most_a_tenth_later_than_the_outage(ledger, clock):
    start = clock.now
    client, _ = mocked(ledger, lambda _: 503 if -clock.until(start) < 1000 else 200)
    while client.get(URL).status_code != 200:
        clock.wait(6)
    assert 1000 < -clock.until(start) <= 1106


def test_nothing_is_held_in_its_first_minute_however_often_it_fails(ledger, clock):
    client, sent = mocked(ledger, 500)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: client.get(URL), range(100)))
    clock.wait(59)
    client.get(URL)
    assert len(sent) == 101


@pytest.mark.parametrize("status", [400, 401, 403, 404, 409])
def test_an_answer_is_never_repeated_from_memory(ledger, clock, status):
    client, sent = mocked(ledger, status)
    for _ in range(30):
        client.get(URL)
        clock.wait(6)
    assert (len(sent), ledger.jobs()) == (30, [])


def test_an_answer_ends_an_outage(ledger, clock):
    statuses = [500] * 8 + [404, 500, 200]
    client, sent = mocked(ledger, lambda _: statuses[len(sent) - 1])
    until_held(lambda: client.get(URL), clock)
    clock.wait(7)
    assert [client.get(URL).status_code for _ in range(3)] == [404, 500, 200]


@pytest.mark.parametrize(
    ("name", "one", "other", "is_same"),
    [
        ("Authorization", "Bearer a", "Bearer b", False),
        ("Cookie", "user=a", "user=b", False),
        ("X-Tenant", "a", "b", False),
        ("Idempotency-Key", "a", "b", False),
        (
            "Authorization",
            'Digest username="a", nonce="1"',
            'Digest username="b", nonce="1"',
            False,
        ),
        ("Authorization", 'Digest username="a", nonce="1"', 'Digest username="a", nonce="2"', True),
        (
            "Authorization",
            "AWS4-HMAC-SHA256 Credential=AK/20260101/eu/s3/aws4_request, Signature=1a",
            "AWS4-HMAC-SHA256 Credential=AK/20260102/eu/s3/aws4_request, Signature=2b",
            True,
        ),
        ("traceparent", "00-a-a-01", "00-b-b-01", True),
        ("X-Amz-Date", "1", "2", True),
    ],
)
def test_which_requests_are_the_same(ledger, name, one, other, is_same):
    client, _ = mocked(ledger, (429, {"Retry-After": "60"}))
    client.get(URL, headers={name: one})
    assert (HELD in client.get(URL, headers={name: other}).headers) == is_same


def test_a_key_or_a_kind_says_which_requests_are_the_same(open_ledger):
    ledger = open_ledger(kinds={"feed": Kind(drop_params=["at"])})
    for guard in ({"kind": "feed"}, {"key": lambda request: request.url.path}):
        client, sent = mocked(ledger, (429, {"Retry-After": "60"}), **guard)
        for number in range(3):
            client.get(URL, params={"at": number})
        assert len(sent) == 1


def test_a_named_wait_holds_exactly_and_then_lets_every_caller_go(ledger, clock):
    inside, release = Event(), Event()

    def answer(_):
        if len(sent) == 2:
            inside.set()
            release.wait(20)
        return (429, {"Retry-After": "40"}) if len(sent) == 1 else 200

    client, sent = mocked(ledger, answer)
    client.get(URL)
    clock.wait(30)
    assert client.get(URL).headers["Retry-After"] == "10"
    clock.wait(10)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(client.get, URL)
        inside.wait(20)
        assert client.get(URL).status_code == 200
        release.set()


def test_the_wait_that_comes_with_a_5xx_is_checked_each_second(ledger, clock):
    client, sent = mocked(ledger, (503, {"Retry-After": "600"}))
    for _ in range(12):
        client.get(URL)
    assert len(sent) == 8
    clock.wait(1)
    assert HELD not in client.get(URL).headers


def test_one_try_goes_after_each_wait_and_a_lost_one_holds_nobody_for_long(ledger, clock):
    until_held(lambda: fail(ledger), clock)
    clock.wait(7)
    ledger.attempt("work").__enter__()  # its process dies
    assert refusal(lambda: succeed(ledger)).reason == "backoff"
    clock.wait(8)
    assert refusal(lambda: succeed(ledger)) is None


def test_a_long_poll_is_never_held(ledger, clock):
    def no_news(request):
        clock.wait(30)
        raise httpx.ReadTimeout("no news", request=request)

    client, sent = mocked(ledger, no_news)
    for _ in range(100):
        with suppress(httpx.ReadTimeout):
            client.get(URL)
        clock.wait(1)
    assert len(sent) == ledger.audit().submissions == 100


def test_a_request_that_was_left_alone_starts_afresh(open_ledger, clock):
    with open_ledger() as ledger:
        until_held(lambda: fail(ledger, key=1), clock)
        fail(ledger, key=2)
    clock.wait(3700)
    ledger = open_ledger()
    assert [refusal(lambda: fail(ledger, key=1)) for _ in range(10)] == [None] * 10
    ledger.audit()
    assert ledger.job(Select(key="2")).state == "failed"


def test_a_failure_long_ago_does_not_make_a_blip_an_outage(ledger, clock):
    client, sent = mocked(ledger, 503)
    client.get(URL)
    clock.wait(1800)
    for _ in range(20):
        client.get(URL)
        clock.wait(1)
    assert len(sent) == 21


def test_a_status_can_be_declared_healthy(open_ledger, clock):
    ledger = open_ledger(healthy_statuses=[503])
    client, sent = mocked(ledger, 503)
    until_held(lambda: client.get(URL), clock)
    client.get(URL)
    assert (len(sent), ledger.audit().top[0].failures) == (9, 0)


# The limits that a user sets


def test_a_budget_refuses_a_failing_request_for_the_day(open_ledger, clock):
    ledger, start = open_ledger(budget=6), clock.now
    client, sent = mocked(ledger, 404)
    for _ in range(20):
        refused = refusal(lambda: client.get(URL))
        clock.wait(1800)
    assert (len(sent), refused.reason, (refused.run_at - start).days) == (6, "budget", 1)


def test_a_budget_can_count_successes_however_many_call_at_once(open_ledger, shared_db, clock):
    kinds = {"work": Kind(policy={"budget": 24, "count_successes": True})}
    ledger = open_ledger(shared_db, kinds=kinds)
    with ThreadPoolExecutor(8) as pool:
        refusals = list(pool.map(lambda _: refusal(lambda: succeed(ledger)), range(40)))
    assert [each.reason for each in refusals if each] == ["budget"] * 16
    ledger.retry(ledger.jobs()[0])
    assert [bool(refusal(lambda: succeed(ledger))) for _ in range(2)] == [False, True]
    clock.wait(86_400)
    assert refusal(lambda: succeed(ledger)) is None
    assert ledger.audit().submissions == 26


@pytest.mark.parametrize(
    ("limit", "status", "reason"),
    [
        ({"hosts": {"api.example": HostLimits(rate="3/1m")}}, 200, "rate"),
        ({"hosts": {"api.example": HostLimits(circuit_failures=3)}}, 500, "circuit"),
        ({"kinds": {"guard": Kind(url_budget=3)}}, 200, "budget"),
        ({"endpoint_failures": 3}, 500, "circuit"),
    ],
)
def test_each_limit_applies_alone_is_shared_and_is_lifted_by_retry(
    open_ledger, shared_db, limit, status, reason
):
    ledgers = [open_ledger(shared_db, **limit) for _ in range(2)]
    clients = [mocked(ledger, status)[0] for ledger in ledgers]
    refusals = [refusal(lambda n=n: clients[n % 2].post(URL, json=n)) for n in range(5)]
    assert [each and each.reason for each in refusals] == [None] * 3 + [reason] * 2
    ledgers[0].audit()
    ledgers[0].retry(refusals[-1].job_id)
    assert refusal(lambda: clients[0].post(URL, json=4)) is None


def test_a_pause_refuses_until_resumed(ledger, clock):
    fail(ledger)
    [job] = ledger.jobs()
    ledger.pause(job)
    clock.wait(86_400)
    assert refusal(lambda: succeed(ledger)).reason == "paused"
    ledger.resume(job)
    assert refusal(lambda: succeed(ledger)) is None
