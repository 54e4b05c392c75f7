"""What a server says about coming back, from a real reply to the job's next request."""

from datetime import timedelta

import pytest
from aiohttp import web
from sending import Live, answering, in_turn, redirecting

from retryledger.handlers import retention
from retryledger.testing import VirtualClock

NOW = VirtualClock().now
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
]


def saying(status, headers):
    return answering(status, headers={"Date": NOW.strftime("%a, %d %b %Y %H:%M:%S GMT")} | headers)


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
