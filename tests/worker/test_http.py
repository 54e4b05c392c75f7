"""Requests through the real transport, to a real server on loopback."""

import asyncio
import gzip
import json
import logging
import shutil
import ssl
import subprocess
import zlib
from contextlib import closing

import httpx
import pytest
from aiohttp import web
from sending import Live, answering, in_turn, redirecting
from servers import Server, free_port

from retryledger import Config, InvalidInput, Kind, Ledger, Verdict

QUICK = {"base_delay": 0, "poll_min": 0.01}


@pytest.fixture
def run(server):
    """Drain one job under a kind; return the ledger."""
    opened = []

    def drain(url, client=None, policy=None, **kind):
        config = Config(policy=QUICK | (policy or {}), kinds={"default": Kind(**kind)})
        ledger = Ledger(":memory:", config=config, client=client)
        opened.append(ledger)
        ledger.job_id = ledger.enqueue(server.url(url) if url.startswith("/") else url).job.id
        ledger.work(drain=True)
        ledger.reply = ledger.job(ledger.job_id).last_reply
        return ledger

    yield drain
    for ledger in opened:
        ledger.close()


@pytest.fixture
def other():
    started = Server()
    yield started
    started.close()


@pytest.mark.parametrize("method", ["GET", "PUT", "POST"])
def test_a_server_that_closes_without_replying_gets_one_request_for_each_claim(server, run, method):
    async def hang_up(request):
        request.transport.close()
        return web.Response()

    server.routes["a"] = hang_up
    assert run("/a", method=method).reply.outcome == "connection"
    assert len(server.seen) == 3


def test_a_kept_alive_connection_that_is_closed_is_sent_again_only_under_a_new_claim(server, run):
    async def fail_then_hang_up(request):
        if len(server.seen) % 2 == 0:
            request.transport.close()
        return web.Response(status=500)

    server.routes["a"] = fail_then_hang_up
    assert run("/a").audit().submissions == len(server.seen) == 4


def test_a_refused_connection_is_a_counted_failure(run):
    ledger = run(f"http://127.0.0.1:{free_port()}/")
    assert (ledger.reply.outcome, ledger.audit().submissions) == ("connection", 3)
    assert not ledger.reply.connected


def test_a_body_that_arrives_a_byte_at_a_time_ends_at_the_deadline(server, run):
    async def drip(request):
        response = web.StreamResponse()
        await response.prepare(request)
        for _ in range(3000):
            await response.write(b".")
            await asyncio.sleep(0.01)
        return response

    server.routes["a"] = drip
    assert run("/a", policy={"request_timeout": 0.3, "max_attempts": 1}).reply.outcome == "timeout"


@pytest.mark.parametrize(
    ("encoding", "encode"),
    [
        ("identity", bytes),
        ("gzip", gzip.compress),
        ("gzip", lambda data: gzip.compress(data[:9]) + gzip.compress(data[9:])),
        ("deflate", zlib.compress),
        ("deflate", lambda data: zlib.compress(data, wbits=-15)),
        ("gzip, gzip", lambda data: gzip.compress(gzip.compress(data))),
    ],
)
def test_the_size_cap_counts_after_decompression(server, run, encoding, encode):
    body = b"x" * 500_000
    server.routes["a"] = answering(body=encode(body), headers={"content-encoding": encoding})
    assert run("/a", max_reply_bytes=len(body)).result(server.url("/a")).body == body
    for limit in (len(body) - 1, 1000):
        reply = run("/a", max_reply_bytes=limit).reply
        assert (reply.outcome, reply.detail) == (
            "unexpected",
            "the reply is larger than max_reply_bytes",
        )


def test_a_retry_after_is_honoured_even_if_its_page_is_too_large(server):
    server.routes["a"] = answering(status=429, text="x" * 100, headers={"retry-after": "500"})
    with Ledger(":memory:", config=Config(kinds={"default": Kind(max_reply_bytes=10)})) as ledger:
        done = ledger.submit(server.url("/a"))
    assert (done.status, done.reply.retry_after) == ("deferred", 500)


def test_https_is_verified_against_the_trusted_certificates(cli, needs):
    key, certificate = cli.folder / "key.pem", cli.folder / "certificate.pem"
    options = "req -x509 -nodes -newkey rsa:2048 -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    command = [needs(shutil.which("openssl"), "openssl"), *options.split()]
    subprocess.run([*command, "-keyout", key, "-out", certificate], check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, key)
    with closing(Server(tls)) as secure:
        url = secure.url().replace("http:", "https:")
        (refused,) = cli.json("check", url, expect=1)["results"]
        assert (refused["outcome"], "certificate" in refused["detail"]) == ("connection", True)
        cli.env["SSL_CERT_FILE"] = str(certificate)
        assert (cli.json("check", url)["healthy"], len(secure.seen)) == (1, 1)


def test_the_path_and_query_are_sent_as_they_were_given(server, run):
    run("/a%2Fb/%7e/é x?q=%2f+1&q=[2]#fragment")
    assert server.seen[0].path == "/a%2Fb/%7e/%C3%A9%20x?q=%2f+1&q=[2]"


@pytest.mark.parametrize("body", [b"not gzip at all", gzip.compress(b"x" * 1000, mtime=0)[:-9]])
def test_a_broken_compressed_body_is_not_a_success(server, run, body):
    server.routes["a"] = answering(body=body, headers={"content-encoding": "gzip"})
    assert run("/a").reply.outcome == "unexpected"


@pytest.mark.parametrize(
    ("raw", "outcome"),
    [
        (b"\x00\xff\x1b[2J not HTTP\r\n\r\n", "connection"),
        (b"HTTP/1.1 200 OK\r\nContent-Length: 99\r\n\r\nshort", "connection"),
        (b"HTTP/1.1 200 Tr\xe8s bien\r\nETag: \xff\xfe\r\nContent-Length: 1\r\n\r\n\xff", "ok"),
        (b"HTTP/1.1 999 Odd\r\nContent-Length: 0\r\n\r\n", "unexpected"),
        (b"HTTP/1.1 302 Found\r\nLocation: http://[\r\nContent-Length: 0\r\n\r\n", "unexpected"),
    ],
)
def test_any_bytes_in_a_reply_can_be_stored_and_shown(server, run, raw, outcome):
    async def write(request):
        request.transport.write(raw)
        request.transport.close()
        return web.Response()

    server.routes["a"] = write
    ledger = run("/a")
    assert ledger.reply.outcome == outcome
    assert all(entry.summary.isprintable() for entry in ledger.history(ledger.job_id).events)


def test_the_idempotency_key_is_the_same_across_retries_and_new_after_a_requeue(server, run):
    server.routes["a"] = 500
    ledger = run("/a")
    ledger.retry(ledger.job_id)
    ledger.work(drain=True)
    keys = [seen.headers["idempotency-key"] for seen in server.seen]
    assert keys == [keys[0]] * 3 + [ledger.job(ledger.job_id).idempotency_key] * 3
    assert keys[0] != keys[3]


def test_a_jobs_own_method_and_headers_are_sent_and_reach_no_event(server, caplog):
    async def quote_them(request):
        token = request.headers["authorization"].split()[1]
        return web.Response(status=500, text=f"{token} {request.headers['x-customer']}")

    server.routes["a"] = in_turn(quote_them, redirecting(202, "/status"))
    headers = {"Authorization": "Bearer hunter2-token", "X-Customer": "hunter2-name"}
    kind = {"method": "POST", "headers": {"X-Customer": "the kind's", "X-Kind": "1"}}

    def classify(response):
        return Verdict("http_5xx", response.text) if response.is_error else None

    with Live(classify=classify, poll="location", **kind) as live:
        job = live.send(server.url("/a"), method="PATCH", headers=headers, json={})
        assert "hunter2" not in caplog.text + repr(live.ledger.history(job))
        assert live.ledger.exchanges(job)[0].result.text == "*** ***"
    assert [(s.method, s.headers["x-customer"], s.headers["x-kind"]) for s in server.seen] == [
        (method, "hunter2-name", "1") for method in ("PATCH", "PATCH", "GET")
    ]


def test_one_jobs_cookies_do_not_travel_with_later_requests(server, run):
    server.routes["a"] = answering(status=500, headers={"set-cookie": "session=1"})
    run(server.url("/a", host="localhost"))
    assert [seen.headers.get("cookie") for seen in server.seen] == [None] * 3


def test_a_kind_sends_the_url_to_its_endpoint_and_never_expands_a_callers_text(
    server, run, monkeypatch
):
    monkeypatch.setenv("API_KEY", "hunter2\n")
    run(
        "https://site.example/?a=1&b=${API_KEY}",
        endpoint=server.url("/submit?for={url}"),
        headers={"X-Key": "${API_KEY}"},
        body={"page": {"url": "{url}"}},
    )
    (seen,) = server.seen
    assert (seen.method, seen.headers["x-key"]) == ("POST", "hunter2")
    assert json.loads(seen.body) == {"page": {"url": "https://site.example/?a=1&b=$%7BAPI_KEY%7D"}}
    assert seen.path.startswith("/submit?for=https%3A%2F%2Fsite.example%2F%3Fa%3D1%26b")


def test_a_redirect_is_unexpected_unless_followed_and_hops_are_audited_apart(server, run):
    server.routes["a"] = answering(status=302, headers={"location": "/b"})
    assert run("/a").reply.outcome == "unexpected"
    audit = run("/a", follow_redirects=True).audit()
    assert (audit.submissions, audit.redirects, audit.top[0].failures) == (1, 1, 0)
    server.routes["b"] = server.routes["a"]
    assert run("/a", follow_redirects=True).reply.detail == "too many redirects"


@pytest.mark.parametrize("own_client", [False, True])
def test_credentials_never_follow_a_redirect_to_another_origin(
    server, other, run, monkeypatch, own_client
):
    monkeypatch.setenv("API_KEY", "hunter2")
    server.routes["a"] = answering(status=307, headers={"location": "/b"})
    server.routes["b"] = answering(status=307, headers={"location": other.url("/c")})
    client = httpx.AsyncClient(
        headers={"X-Own": "x"}, cookies={"c": "x"}, params={"key": "x"}, auth=("o", "x")
    )
    kind = {"headers": {"X-Key": "${API_KEY}"}, "auth": ("me", "pw"), "follow_redirects": True}
    assert run("/a", client if own_client else None, **kind).reply.outcome == "ok"
    assert [("x-key" in s.headers, "authorization" in s.headers) for s in server.seen] == [
        (True, True)
    ] * 2
    assert ("x-own" in server.seen[0].headers) is own_client
    (crossed,) = other.seen
    assert crossed.path == "/c"
    assert not any(
        name in crossed.headers for name in ("x-key", "authorization", "x-own", "cookie")
    )


def test_a_body_with_credentials_does_not_follow_either(server, other, run, monkeypatch):
    monkeypatch.setenv("API_KEY", "hunter2")
    server.routes["a"] = answering(status=307, headers={"location": other.url("/c")})
    ledger = run("/a", form={"key": "${API_KEY}"}, follow_redirects=True)
    assert ("holds credentials" in ledger.reply.detail, other.seen) == (True, [])


def test_credentials_reach_no_event_log_or_output(server, run, monkeypatch, caplog):
    async def quote_them(request):
        return web.Response(
            status=500, text=f"rejected {request.headers['x-key']} {request.query['token']}"
        )

    caplog.set_level(logging.DEBUG)
    logging.getLogger("aiohttp.access").disabled = True  # the test's own server
    monkeypatch.setenv("API_KEY", "hunter2-key")
    server.routes["a"] = quote_them
    ledger = run(
        server.url("/a?token=hunter2-token").replace("//", "//me:hunter2-password@"),
        headers={"X-Key": "${API_KEY}"},
        classify=lambda response: Verdict("http_5xx", response.text),
    )
    assert server.seen[0].headers["authorization"].startswith("Basic ")
    assert "HTTP Request" in caplog.text
    assert (
        ledger.reply.detail
        == ledger.result(ledger.job_id, last_reply=True).text
        == "rejected *** ***"
    )
    assert "hunter2" not in caplog.text + repr(ledger.history(ledger.job_id)) + repr(ledger.audit())


def test_a_location_on_another_origin_is_polled_without_credentials(server, other, run):
    async def ready_at_the_third(request):
        return web.Response(status=[503, 202, 200][len(other.seen) - 1], text="css")

    server.routes["a"] = answering(status=202, headers={"location": other.url("/t")})
    other.routes["t"] = ready_at_the_third
    ledger = run("/a", poll="location", auth=("me", "pw"))
    assert (
        ledger.audit().submissions,
        ledger.audit().polls,
        ledger.result(ledger.job_id).text,
    ) == (1, 3, "css")
    assert not any("authorization" in seen.headers for seen in other.seen)


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"policy": "rapidload-legacy"}, "simulation only"),
        (
            {"kinds": {"a": {"headers": {"X": "${NOT_SET_ANYWHERE}"}}}},
            "kinds.a: .* NOT_SET_ANYWHERE is not set",
        ),
        ({"kinds": {"a": {"classify": "no_such_module:f"}}}, "cannot load 'no_such_module:f'"),
        (
            {"kinds": {"a": {"handlers": [{"use": "retention", "kep": 1}]}}},
            "kinds.a.handlers: .*kep",
        ),
        ({"kinds": {"a": {"endpoint": "file:///etc/hosts"}}}, "kinds.a: endpoint must begin"),
        ({"kinds": {"a": {"headers": {"X": "a\r\nY: b"}}}}, "on one line"),
        ({"kinds": {"a": {"every": "1m"}}}, "kinds.a: .*budget is 24"),
        ({"hosts": {"https://api.example": {}}}, "name a host as"),
    ],
)
def test_a_bad_configuration_is_refused_before_any_claim(server, config, cause):
    def start():
        with Ledger(":memory:", config=Config(**config)) as ledger:
            ledger.enqueue(server.url())
            ledger.work(once=True)

    with pytest.raises(InvalidInput, match=cause):
        start()
    assert server.seen == []


def test_a_large_body_and_a_head_request_go_whole(server):
    body = bytes(range(256)) * 3900
    with Live() as live:
        live.ledger.enqueue(server.url("/head"), method="HEAD")
        live.ledger.enqueue(server.url("/large"), body=body)
        live.ledger.enqueue(server.url("/empty"), method="POST")
        assert live.ledger.work(once=True, concurrency=1).succeeded == 3
    sent = {seen.path: (seen.headers.get("content-length"), seen.body) for seen in server.seen}
    assert sent == {"/head": (None, b""), "/large": ("998400", body), "/empty": ("0", b"")}


def test_an_idempotency_key_is_not_reused_for_dead_work_or_by_another_ledger(server):
    for body in ("one", "two"):
        with Live(classify=lambda response: "remote_failed") as live:
            live.send(server.url(), key="order-7", body=body)
    assert len({seen.headers["idempotency-key"] for seen in server.seen}) == len(server.seen) == 6
