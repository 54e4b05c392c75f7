from contextlib import closing

import httpx
import pytest
from sending import Live, answering, in_turn, redirecting, writing
from servers import Server, free_port


def requests(server):
    return [f"{seen.method} {seen.path}" for seen in server.seen]


@pytest.mark.parametrize("status", [301, 302])
@pytest.mark.parametrize("follow", [False, True])
def test_a_post_that_would_become_a_get_is_a_success_only_if_the_kind_says_so(
    server, status, follow
):
    server.routes["a"] = redirecting(status, "/new")
    with Live(follow_redirects=follow) as live:
        job = live.send(server.url("/a"), json={})
    assert (job.state, requests(server)) == ("failed", ["POST /a"])
    assert all(it in job.reason for it in (server.url("/new"), "redirect_is_success"))
    with Live(follow_redirects=follow, redirect_is_success=True) as live:
        assert live.send(server.url("/a"), json={}).state == "succeeded"
    assert requests(server)[1:] == ["POST /a", "GET /new"][: 1 + follow]


@pytest.mark.parametrize(("status", "method"), [(307, "POST"), (308, "POST"), (301, "PUT")])
def test_other_redirects_repeat_the_request(server, status, method):
    server.routes |= {"a": redirecting(status, "/new"), "new": 404}
    with Live(follow_redirects=True, redirect_is_success=True) as live:
        assert live.send(server.url("/a"), body="x", method=method).last_reply.status == 404
    assert [(seen.method, seen.body) for seen in server.seen] == [(method, b"x")] * 2


@pytest.mark.parametrize("method", ["POST", "PUT", "DELETE"])
def test_a_303_says_that_the_work_is_done(server, method):
    server.routes |= {"a": redirecting(303, "/7"), "7": answering(text="made")}
    with Live(parse="json", classify=httpx.Response.json) as live:
        result = live.ledger.result(live.send(server.url("/a"), json={}, method=method))
    assert (result.status, result.headers["location"], len(server.seen)) == (303, "/7", 1)
    with Live(follow_redirects=True) as live:
        result = live.ledger.result(live.send(server.url("/a"), json={}, method=method))
    assert (result.text, result.url) == ("made", server.url("/7"))
    assert (server.seen[-1].body, "content-type" in server.seen[-1].headers) == (b"", False)


@pytest.mark.parametrize("target", ["/broken", "/cut", "/loop", "ftp://a.example/", "closed"])
def test_accepted_work_is_not_sent_again_when_its_result_cannot_be_fetched(server, target):
    target = f"http://127.0.0.1:{free_port()}/" if target == "closed" else target
    server.routes |= {
        "a": redirecting(303, target),
        "broken": 500,
        "cut": writing(b"HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\n"),
        "loop": redirecting(302, "/loop"),
    }
    with Live(follow_redirects=True) as live:
        job = live.send(server.url("/a"), json={})
    assert (job.state, job.last_reply.outcome, server.counts()["/a"]) == (
        "succeeded",
        "degraded",
        1,
    )


@pytest.mark.parametrize("status", [302, 303])
@pytest.mark.parametrize("follow", [False, True])
def test_a_poll_that_is_redirected_has_finished(server, status, follow):
    server.routes["a"] = redirecting(202, "/status")
    server.routes["status"] = in_turn(answering(202), redirecting(status, "/result"))
    with Live(poll="location", follow_redirects=follow) as live:
        assert live.send(server.url("/a"), json={}).state == "succeeded"
    assert requests(server) == ["POST /a", *["GET /status"] * 2, *["GET /result"] * follow]


def test_a_303_to_a_status_page_is_polled(server):
    server.routes["a"] = redirecting(303, "/status")
    server.routes["status"] = in_turn(answering(202), answering(text="done"))
    with Live(poll="location", follow_redirects=True) as live:
        assert live.ledger.result(live.send(server.url("/a"), json={})).text == "done"


@pytest.mark.parametrize(("status", "sent"), [(301, 1), (308, 1), (302, 3), (303, 3), (307, 3)])
def test_a_redirect_that_is_not_followed_names_its_target_and_the_setting(server, status, sent):
    server.routes["a"] = redirecting(status, "../new?token=hunter2&pad=" + "x" * 500)
    with Live() as live:
        job = live.send(server.url("/a"))
    assert (job.state, len(server.seen), "hunter2" in job.reason) == ("failed", sent, False)
    assert all(it in job.reason for it in (server.url("/new"), "follow_redirects"))


@pytest.mark.parametrize("own_client", [False, True])
def test_a_chain_keeps_its_cookies_and_the_next_job_gets_none(server, own_client):
    server.routes["a"] = redirecting(302, "b/c", **{"set-cookie": "consent=1; Path=/"})
    server.routes["b"] = redirecting(302, "/d#part", **{"set-cookie": "narrow=2; Path=/b"})
    client = httpx.AsyncClient(trust_env=False) if own_client else None
    with Live(client, follow_redirects=True) as live:
        live.send(server.url("/a"), headers={"Cookie": "own=0"})
        live.send(server.url("/e"))
    cookies = [(seen.path, seen.headers.get("cookie")) for seen in server.seen]
    assert cookies[:3] == [
        ("/a", "own=0"),
        ("/b/c", "own=0; consent=1"),
        ("/d", "own=0; consent=1"),
    ]
    assert own_client or cookies[3] == ("/e", None)


def test_a_location_and_a_cookie_need_not_be_ascii(server):
    head = (
        "HTTP/1.1 301 Moved\r\nConnection: close\r\nSet-Cookie: n=é\r\nLocation: /é x?q=ü\r\n\r\n"
    )
    server.routes["a"] = writing(head.encode())
    with Live(follow_redirects=True) as live:
        live.send(server.url("/a"))
    assert (server.seen[1].path, server.seen[1].headers["cookie"]) == (
        "/%C3%A9%20x?q=%C3%BC",
        "n=é",
    )


def test_a_location_is_requested_with_its_own_bytes(server):
    head = b"HTTP/1.1 302 Found\r\nConnection: close\r\nX-Note: \xe9\r\nLocation: %b\r\n\r\n"
    server.routes |= {"a": writing(head % b"/caf\xe9?q=\xfc"), "b": writing(head % "/é".encode())}
    with Live(follow_redirects=True) as live:
        live.send(server.url("/a"))
        live.send(server.url("/b"))
    assert [seen.path for seen in server.seen] == ["/a", "/caf%E9?q=%FC", "/b", "/%C3%A9"]


def test_another_origin_gets_only_harmless_headers_and_handlers_get_the_final_url(server):
    urls = []
    with closing(Server()) as other:
        server.routes["a"] = redirecting(301, other.url("/moved"))
        kind = {"headers": {"User-Agent": "reader/1"}, "follow_redirects": True}
        with Live(handlers=[lambda done: urls.append((done.url, done.result.url))], **kind) as live:
            live.send(server.url("/a"), headers={"X-Key": "hunter2"})
    (seen,) = other.seen
    assert (seen.headers["user-agent"], "x-key" in seen.headers) == ("reader/1", False)
    assert urls == [(server.url("/a"), other.url("/moved"))]


@pytest.mark.parametrize("follow", [False, True])
def test_a_location_that_cannot_be_followed_is_quoted_in_no_event(server, follow):
    server.routes["a"] = redirecting(302, "myapp://login/ann-lee")
    with Live(follow_redirects=follow) as live:
        job = live.send(server.url("/a"), hours=0)
        assert "not an http or https URL" in job.last_reply.detail
        assert "ann-lee" not in repr(live.ledger.history(job))
