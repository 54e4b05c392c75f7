"""Which addresses are sent to. Look-ups and transports are injected: only loopback is dialled."""

import asyncio
import socket
import time
from datetime import UTC, datetime

import httpx
import pytest
from sending import Live, redirecting

from retryledger import AsyncLedger, Config, InvalidInput, Kind
from retryledger.adapters.config.addresses import Addresses, AddressRefused, host_in, parse_url
from retryledger.adapters.http.orders import Order
from retryledger.adapters.http.sender import Sender
from retryledger.adapters.payloads import Payload
from retryledger.testing import Harness

LINK_LOCAL = [
    "169.254.0.7",
    "2851995655",
    "0xa9.0376.7",
    "fe80::1%eth0",
    "::ffff:169.254.0.7",
    "64:ff9b::a9fe:7",
]
PRIVATE = [
    "127.0.0.1",
    "127.1",
    "localhost",
    "0.0.0.0",
    "10.0.0.1",
    "100.64.0.1",
    "::1",
    "fd00::1",
    "224.0.0.1",
]


@pytest.fixture
def names(monkeypatch):
    """What each look-up answers, in turn. The last repeats, and None is a failure."""
    answers, real = [], socket.getaddrinfo

    def look_up(host, port, *options, **more):
        if (found := answers.pop(0) if len(answers) > 1 else answers[0]) is None:
            raise socket.gaierror(socket.EAI_AGAIN, "try again")
        return real(found, port, *options, **more)

    monkeypatch.setattr(socket, "getaddrinfo", look_up)
    return answers


def sent(url, config, client=None, kinds=("default",)):
    """A job of each kind, after one try. Unlike uvloop, asyncio's own loop asks `names`."""

    async def send():
        async with AsyncLedger(":memory:", config=config, client=client) as ledger:
            jobs = [(await ledger.enqueue(url, kind=kind)).job for kind in kinds]
            await ledger.work(once=True, concurrency=1)
            return [(await ledger.job(job)).last_reply for job in jobs]

    return asyncio.run(send())


@pytest.mark.parametrize("host", LINK_LOCAL)
def test_link_local_addresses_are_refused_however_spelled(host):
    with pytest.raises(AddressRefused, match="link-local"):
        Addresses().check(host)
    Addresses(allow_link_local=True).check(host)


@pytest.mark.parametrize(
    "host",
    [
        *("fd00:ec2::254", "[FD00:EC2:0::23]", "fd20:ce::254", "168.63.129.16", "192.0.0.192"),
        *("100.100.100.200", "1684301000", "::ffff:100.100.100.200", "Metadata.Google.Internal."),
    ],
)
def test_metadata_services_outside_the_link_local_ranges_are_refused_too(host):
    with pytest.raises(AddressRefused, match="metadata service"):
        Addresses().check(host)
    Addresses(allow_link_local=True).check(host)


@pytest.mark.parametrize("host", PRIVATE)
def test_public_only_also_refuses_private_and_loopback_addresses(host):
    Addresses().check(host)
    with pytest.raises(AddressRefused, match="not a public address"):
        Addresses(public_only=True).check(host)


def test_public_only_passes_public_addresses_and_names():
    for host in ("192.0.0.9", "a.example"):
        Addresses(public_only=True).check(host)
    with pytest.raises(AddressRefused):
        Addresses(public_only=True).check("a.localhost")


@pytest.mark.parametrize(
    "url", ["http://a.example", "https://a-b.c.example:8443/x?y=%2F", "http://127.0.0.1:59999/"]
)
def test_the_quick_reading_of_a_plain_url_agrees_with_httpx(url):
    assert host_in(url) == parse_url(url).host


def test_a_refused_address_is_not_even_enqueued():
    with Harness() as h, pytest.raises(InvalidInput, match="link-local"):
        h.ledger.enqueue("http://169.254.0.7/")


@pytest.mark.parametrize("own_client", [False, True])
@pytest.mark.parametrize("first_answer", ["127.0.0.1", None])
def test_the_address_that_is_checked_is_the_one_that_is_dialled(
    server, names, own_client, first_answer
):
    names += [first_answer] * own_client + ["127.0.0.1"]
    url = server.url("/", host="innocent.example")
    clients = (httpx.AsyncClient(trust_env=False) if own_client else None for _ in range(2))
    (reply,) = sent(url, Config(public_only=True), next(clients))
    assert (reply.outcome, reply.left, server.seen) == ("blocked", False, [])
    assert sent(url, Config(), next(clients))[0].outcome == "ok"


def test_a_webhook_goes_only_to_public_addresses_even_beside_a_kind_that_may_go_anywhere(
    server, names
):
    names.append("127.0.0.1")
    url = server.url("/", host="innocent.example")
    kinds = {"hook": Kind(policy={"preset": "webhook", "max_attempts": 1}), "own": Kind()}
    own, hook = sent(url, Config(kinds=kinds), kinds=["own", "hook"])
    assert (own.outcome, "public_only = false" in hook.detail, len(server.seen)) == ("ok", True, 1)
    with Harness(config=Config(kinds=kinds)) as h, pytest.raises(InvalidInput, match="public_only"):
        h.ledger.enqueue(server.url(), kind="hook")


def test_a_request_that_is_refused_after_a_redirect_is_no_hop(server):
    server.routes["a"] = redirecting(302, "ftp://a.example/")
    with Live(follow_redirects=True) as live:
        reply = live.send(server.url("/a"), 0).last_reply
    assert (reply.left, reply.redirects) == (True, 0)


@pytest.mark.parametrize(
    ("location", "outcome"),
    [
        ("http://169.254.0.7/", "blocked"),
        ("http://[fe80::1]/", "blocked"),
        ("file:///etc/hosts", "unexpected"),
    ],
)
def test_the_check_holds_after_a_redirect(location, outcome):
    config = Config(kinds={"default": Kind(follow_redirects=True)})
    with Harness([httpx.Response(302, headers={"location": location})], config=config) as h:
        assert h.ledger.submit("https://api.example/").reply.outcome == outcome
        assert len(h.requests) == 1


def test_public_only_resolves_names_for_a_users_client_too(names):
    names.append("127.0.0.1")
    client = httpx.AsyncClient(transport=httpx.MockTransport(lambda request: httpx.Response(200)))
    assert sent("https://a.example/", Config(public_only=True), client)[0].outcome == "blocked"


def test_a_worker_that_was_frozen_past_its_deadline_does_not_send(server):
    async def send():
        sender, claimed = Sender(Config()), (datetime.now(UTC), time.monotonic() - 361)
        order = Order("default", "t", "k", Payload(server.url()), None, *claimed)
        answer = await sender.send([order])[0]
        await sender.close()
        return answer.reply

    reply = asyncio.run(send())
    assert (reply.outcome, reply.unsent, server.seen) == ("timeout", "local", [])
