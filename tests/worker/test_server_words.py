"""What a server says about coming back, from a real reply to the job's next request."""

import json
from datetime import timedelta

import pytest
from aiohttp import web
from sending import Live, answering, in_turn, redirecting

from retryledger.handlers import retention
from retryledger.testing import VirtualClock

NOW = VirtualClock().now
HTTP_NOW = NOW.strftime("%a, %d %b %Y %H:%M:%S GMT")
LATER = NOW + timedelta(seconds=900)
USED_UP = {"X-RateLimit-Remaining": "0", "X-RateLimit-Reset": str(int(LATER.timestamp()))}
HINTS = [
    (403, {"Retry-After": "900"}),
    (403, USED_UP),
    (429, USED_UP),
    (529, {"Retry-After": "900"}),
    (503, {"Retry-After": LATER.strftime("%a, %d %b %Y %H:%M:%S GMT")}),
    (429, {"x-ratelimit-remaining-requests": "0", "x-ratelimit-reset-requests": "15m0s"}),
    (429, {"anthropic-ratelimit-tokens-reset": LATER.isoformat()}),
    (429, {"RateLimit": '"day";r=0;t=900'}),
    (429, {"retry-after-ms": "900000"}),
    (403, {"X-RateLimit-Remaining": "0, 0, 7", "X-RateLimit-Reset": "1, 900, 86400"}),
]


def saying(status, headers):
    return answering(status, headers={"Date": HTTP_NOW} | headers)


@pytest.mark.parametrize(("status", "headers"), HINTS)
def test_a_wait_is_heeded_in_any_form_except_under_presets_with_published_rules(
    server, status, headers
):
    server.routes["a"] = saying(status, headers)
    with Live() as live:
        job = live.send(server.url("/a"), hours=0)
        assert (job.state, job.failures, 900 <= live.waits(job) <= 990) == ("deferred", 0, True)
    server.routes["plain"] = status
    for preset in ("rapidload", "source-monitor"):
        with Live(policy=preset) as live:
            told, plain = (live.send(server.url(path), hours=0) for path in ("/a", "/plain"))
        assert (told.state, told.run_at) == (plain.state, plain.run_at)


@pytest.mark.parametrize(("remaining", "state"), [("0", "deferred"), ("59", "failed")])
def test_a_403_is_a_rate_limit_only_if_none_remain(server, remaining, state):
    server.routes["a"] = saying(403, {"X-RateLimit-Remaining": remaining})
    with Live() as live:
        assert live.send(server.url("/a"), hours=0).state == state


THROTTLED = {"errors": [{"message": "Throttled", "extensions": {"code": "THROTTLED"}}]}
BUCKET = {"maximumAvailable": 2000, "currentlyAvailable": 100, "restoreRate": 2}
COST = {"extensions": {"cost": {"requestedQueryCost": 1900, "throttleStatus": BUCKET}}}


def in_body(status, body, headers=None):
    return answering(status, text=json.dumps(body), headers={"Date": HTTP_NOW} | (headers or {}))


@pytest.mark.parametrize(
    ("reply", "least"),
    [
        (in_body(429, {"retry_after": 899.5, "global": True}), 900),
        (in_body(429, {"ok": False, "parameters": {"retry_after": 900}}), 900),
        (in_body(429, {"retry_after": 900_000}, {"Retry-After": "900"}), 900),
        (in_body(429, {}, {"Retry-After": "900", "Retry-After-Ms": "900400"}), 900.4),
        (in_body(200, THROTTLED | COST), 900),
        (in_body(200, THROTTLED | {"extensions": {"cost": {"throttleStatus": None}}}), 60),
        (in_body(200, {"errors": [{"type": "RATE_LIMITED"}]}, USED_UP), 900),
    ],
)
def test_a_wait_in_the_body_is_heeded_too(server, reply, least):
    server.routes["a"] = reply
    with Live(policy={"jitter": 0}) as live:
        job = live.send(server.url("/a"), hours=0, json={})
        assert (job.state, job.failures, live.waits(job)) == ("deferred", 0, least)


@pytest.mark.parametrize(
    ("body", "preset"),
    [
        (THROTTLED | {"data": {"orderCreate": {"id": 7}}}, "default"),
        ({"errors": [*THROTTLED["errors"], "THROTTLED"]}, "default"),
        (["THROTTLED"], "default"),
        (THROTTLED, "webhook"),
        (THROTTLED, "rapidload"),
    ],
)
def test_a_200_stands_unless_it_surely_says_that_nothing_was_done(server, body, preset):
    server.routes["a"] = in_body(200, body)
    with Live(policy=preset) as live:
        assert live.send(server.url("/a"), hours=0, json={}).state == "succeeded"


@pytest.mark.parametrize(("bucket", "sent"), [("39/40", 2), ("40/40", 1)])
def test_a_full_shopify_bucket_holds_the_host(server, bucket, sent):
    server.routes["a"] = saying(200, {"X-Shopify-Shop-Api-Call-Limit": bucket})
    with Live() as live:
        for path in ("/a/1", "/a/2"):
            live.ledger.enqueue(server.url(path))
            live.ledger.work(once=True)
    assert len(server.seen) == sent


def test_a_server_may_say_not_to_retry(server):
    server.routes["a"] = saying(500, {"x-should-retry": "false"})
    with Live() as live:
        assert (live.send(server.url("/a")).state, len(server.seen)) == ("failed", 1)


def test_a_202_is_first_polled_after_its_retry_after(server):
    server.routes["a"] = saying(202, {"Location": "/status", "Retry-After": "30"})
    with Live(poll="location") as live:
        assert 30 <= live.waits(live.send(server.url("/a"), hours=0, json={})) <= 33


def test_one_retry_after_does_not_bring_all_jobs_back_at_once(server):
    server.routes["a"] = saying(429, {"Retry-After": "600"})
    with Live() as live:
        for n in range(40):
            live.ledger.enqueue(server.url(f"/a/{n}"))
        live.run()
        waits = sorted(map(live.waits, live.ledger.jobs()))
    assert waits[0] >= 600
    assert waits[-1] - waits[0] > 30


def test_a_410_ends_a_schedule(server):
    server.routes["a"] = in_turn(answering(), answering(410))
    with Live(every="2h") as live:
        job = live.send(server.url("/a"), hours=48)
    assert (len(server.seen), job.run_at) == (2, None)


def feed(versions, validator="ETag", condition="If-None-Match"):
    async def reply(request):
        version = versions.pop(0) if len(versions) > 1 else versions[0]
        if request.headers.get(condition) == version:
            return web.Response(status=304)
        return web.Response(text=f"[{version}]", headers={validator: version})

    return reply


@pytest.mark.parametrize(
    "names", [("ETag", "If-None-Match"), ("Last-Modified", "If-Modified-Since")]
)
def test_a_conditional_kind_keeps_its_result_through_304s_and_retention(server, names):
    server.routes["a"] = redirecting(301, "/moved")
    server.routes["moved"] = feed(["1", "1", "1", "2", "2"], *names)
    handled = []
    handlers = [lambda done: handled.append((done.reply.status, done.result.text))]
    kind = {"every": "2h", "conditional": True, "follow_redirects": True, "parse": "json"}
    with Live(handlers=[*handlers, retention(keep=1)], **kind) as live:
        job = live.send(server.url("/a"), hours=9)
        assert live.ledger.result(job).text == "[2]"
    assert handled == [(200, "[1]"), (304, "[1]"), (304, "[1]"), (200, "[2]"), (304, "[2]")]
    assert not any(names[1] in seen.headers for seen in server.seen if seen.path == "/a")


def test_a_request_is_conditional_only_while_its_result_is_there_to_keep(server):
    server.routes["a"] = server.routes["b"] = feed(["1"])
    with Live(conditional=True) as live:
        job = live.send(server.url("/a"), key="k")
        live.send(server.url("/b"), key="k")
        live.ledger.forget(job)
        assert live.ledger.result(live.send(server.url("/b"), key="k")).text == "[1]"
    assert ["If-None-Match" in seen.headers for seen in server.seen] == [False] * 3


def test_a_304_keeps_the_result_of_any_kind(server):
    server.routes["a"] = in_turn(answering(text="real", headers={"ETag": "1"}), answering(304))
    with Live(every="2h", handlers=[retention(keep=1)]) as live:
        assert live.ledger.result(live.send(server.url("/a"))).text == "real"
    assert ["If-None-Match" in seen.headers for seen in server.seen] == [False] * 4
