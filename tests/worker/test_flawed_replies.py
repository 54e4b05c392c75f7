"""A status that the server sent stands, whatever is wrong with the rest of the reply."""

import gzip

import httpx
import pytest
from sending import Live, answering, in_turn, writing

FLAWS = {
    "plain but labelled gzip": b"Content-Encoding: gzip\r\nContent-Length: 2\r\n\r\n{}",
    "an encoding not offered": b"Content-Encoding: br\r\nContent-Length: 2\r\n\r\n{}",
    "cut short": b"Content-Length: 99\r\n\r\n{",
    "too large": b"Content-Length: 2000\r\n\r\n" + b"1" * 2000,
}
# The parser gives up on these, so nothing of them is known but the status and Retry-After.
INVALID = {
    "a bad chunk": b"Transfer-Encoding: chunked\r\n\r\nzz\r\n{}\r\n",
    "two lengths": b"Content-Length: 2\r\nContent-Length: 3\r\n\r\n{}",
    "a malformed header": b"PHP Warning: oops\r\nContent-Length: 2\r\n\r\n{}",
    "an endless header": b"X-Big: " + b"x" * 70_000 + b"\r\n\r\n",
    "half of its headers": b"Content-Ty",
}


@pytest.mark.parametrize("flaw", FLAWS | INVALID)
def test_an_accepted_post_is_sent_once_unless_the_kind_needs_the_body(server, flaw):
    server.routes["a"] = writing(
        b"HTTP/1.1 201 Created\r\nLocation: /7\r\n" + (FLAWS | INVALID)[flaw]
    )
    with Live(max_reply_bytes=1000) as live:
        job = live.send(server.url("/a"), json={})
        result = live.ledger.result(job)
    assert (job.state, job.last_reply.outcome, len(server.seen)) == ("succeeded", "degraded", 1)
    assert (result.status, result.complete) == (201, False)
    assert flaw in INVALID or result.headers["location"] == "/7"
    with Live(max_reply_bytes=1000, parse="json") as live:
        job = live.send(server.url("/a"), json={})
    assert (job.state, job.submissions, job.last_reply.status) == ("failed", 3, 201)


@pytest.mark.parametrize("flaw", FLAWS | INVALID)
def test_a_retry_after_stands(server, flaw):
    head = b"HTTP/1.1 100 Continue\r\n\r\nHTTP/1.1 429 Slow\r\nRetry-After: 900\r\n"
    server.routes["a"] = writing(head + (FLAWS | INVALID)[flaw])
    with Live(
        max_reply_bytes=1000, classify=httpx.Response.json if "cut" in flaw else None
    ) as live:
        job = live.send(server.url("/a"), hours=0)
        assert (job.state, job.failures) == ("deferred", 0)
        assert 900 <= live.waits(job) <= 990


@pytest.mark.parametrize("own_client", [False, True])
@pytest.mark.parametrize(
    ("raw", "then"),
    [
        (b"HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\n{", "hang"),
        (b"HTTP/1.1 100 Continue\r\n\r\nHTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\n", "close"),
        (b"HTTP/1.1 204 No Content\r\n\r\nand yet some", "close"),
        (b"HTTP/1.1 303 See Other\r\nLocation: http://a:b/\r\nContent-Length: 0\r\n\r\n", "close"),
    ],
)
def test_it_stands_on_either_client(server, raw, then, own_client):
    server.routes["a"] = writing(raw, then=then)
    client = httpx.AsyncClient(trust_env=False) if own_client else None
    with Live(client, policy={"request_timeout": 1 if then == "hang" else 60}) as live:
        assert live.send(server.url("/a"), json={}).state == "succeeded"
    assert len(server.seen) == 1


@pytest.mark.parametrize("raw", [b"HTTP/1.1 200 O", b"http/1.1 200 OK\r\n\r\n", b"HTTP/2 201\n\n"])
def test_a_status_line_stands_if_it_can_be_read(server, raw):
    server.routes["a"] = writing(raw)
    with Live() as live:
        assert (live.send(server.url("/a"), json={}).state, len(server.seen)) == ("succeeded", 1)


def test_an_interim_status_is_no_reply(server):
    server.routes["a"] = writing(b"HTTP/1.1 100 Continue\r\n\r\n")
    with Live() as live:
        reply = live.send(server.url("/a"), json={}).last_reply
    assert (reply.outcome, reply.status) == ("connection", None)


def test_a_download_that_is_cut_short_is_fetched_again(server):
    cut = writing(b"HTTP/1.1 200 OK\r\n" + FLAWS["cut short"])
    server.routes["a"] = in_turn(cut, answering(text="whole"))
    with Live() as live:
        assert live.ledger.result(live.send(server.url("/a"))).text == "whole"


@pytest.mark.parametrize("headers", [{}, {"location": "mailto:a@b.example"}])
def test_a_202_with_nothing_to_poll_is_not_sent_again(server, headers):
    server.routes["a"] = answering(202, headers=headers)
    with Live(poll="location") as live:
        job = live.send(server.url("/a"), json={})
    assert (job.last_reply.outcome, len(server.seen)) == ("degraded", 1)


def test_a_classifier_that_breaks_on_an_empty_reply_leaves_it_to_the_status(server):
    server.routes["a"] = answering(204)
    with Live(classify=httpx.Response.json) as live:
        assert live.send(server.url("/a"), json={}).state == "succeeded"


def test_each_attempts_reply_can_be_read_back_and_a_failures_is_bounded(server):
    server.routes["a"] = in_turn(
        answering(500, body=gzip.compress(b"x" * 200_000), headers={"content-encoding": "gzip"}),
        answering(502, headers={"x-request-id": "r2", "set-cookie": "a=b"}),
        answering(text="done"),
    )
    with Live() as live:
        results = [it.result for it in live.ledger.exchanges(live.send(server.url("/a")))]
    assert [(r.status, r.body, r.complete) for r in results] == [
        (500, b"x" * 65_536, False),
        (502, b"", True),
        (200, b"done", True),
    ]
    assert results[1].headers == {"x-request-id": "r2"}


@pytest.mark.parametrize(
    ("encoding", "declared", "title"),
    [
        *(("Shift_JIS", True, "日本語"), ("EUC-KR", True, "한국어"), ("GB2312", True, "中文")),
        *(("Big5", False, "中文"), ("UTF-16", True, "日本語"), ("latin-1", False, "Zoë")),
    ],
)
def test_xml_parses_in_any_charset(server, encoding, declared, title):
    prolog = f'<?xml version="1.0" encoding="{encoding}"?>' * declared
    good = f"{prolog}<rss><title>{title}</title></rss>"
    headers = {"content-type": f'text/xml; Charset="{"utf-8" if declared else encoding}"'}
    server.routes["good"] = answering(body=good.encode(encoding), headers=headers)
    server.routes["bad"] = answering(body=good[:-3].encode(encoding), headers=headers)
    with Live(parse="xml") as live:
        job = live.send(server.url("/good"))
        assert job.state == "succeeded"
        assert declared or live.ledger.result(job).text == good
        assert live.send(server.url("/bad"), hours=0).last_reply.outcome == "parsing"


def test_xml_never_fetches_what_it_refers_to(server):
    here = server.url("/entity")
    body = f'<!DOCTYPE a SYSTEM "{here}" [<!ENTITY e SYSTEM "{here}">]><a>&e;</a>'
    server.routes["a"] = answering(text=body)
    with Live(parse="xml") as live:
        live.send(server.url("/a"), hours=0)
    assert server.counts() == {"/a": 1}
