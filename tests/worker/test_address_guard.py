"""The address guard. Resolvers and transports are injected: only loopback is ever dialled."""

import asyncio
import socket
import time
from datetime import UTC, datetime

import httpx
import pytest
from aiohttp.abc import AbstractResolver

from retryledger import Config, InvalidInput, Kind
from retryledger.adapters.http.address_guard import Guard, Refused
from retryledger.adapters.http.client import GuardedResolver
from retryledger.adapters.http.sender import Order, Sender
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


class Resolves(AbstractResolver):
    def __init__(self, *addresses):
        self.addresses = addresses

    async def resolve(self, host, port=0, family=0):
        found = {"hostname": host, "port": port, "family": socket.AF_INET, "proto": 0, "flags": 0}
        return [found | {"host": address} for address in self.addresses]

    async def close(self):
        pass


def send(url, config, resolver, client=None, started=None):
    async def once():
        sender = Sender(config, client)
        sender.open(resolver)
        at = started or time.monotonic()
        try:
            return await sender.send(
                Order("j", "default", "t", "k", Payload(url), None, datetime.now(UTC), at)
            )
        finally:
            await sender.close()

    return asyncio.run(once()).reply


@pytest.mark.parametrize("host", LINK_LOCAL)
def test_link_local_addresses_are_refused_however_spelled(host):
    with pytest.raises(Refused, match="link-local"):
        Guard().check(host)
    Guard(allow_link_local=True).check(host)


@pytest.mark.parametrize(
    "host",
    [
        *("fd00:ec2::254", "[FD00:EC2:0::23]", "fd20:ce::254", "168.63.129.16", "192.0.0.192"),
        *("100.100.100.200", "1684301000", "::ffff:100.100.100.200", "Metadata.Google.Internal."),
    ],
)
def test_metadata_services_outside_the_link_local_ranges_are_refused_too(host):
    with pytest.raises(Refused, match="metadata service"):
        Guard().check(host)
    Guard(allow_link_local=True).check(host)


@pytest.mark.parametrize("host", PRIVATE)
def test_public_only_also_refuses_private_and_loopback_addresses(host):
    Guard().check(host)
    with pytest.raises(Refused, match="not a public address"):
        Guard(public_only=True).check(host)


def test_public_only_passes_public_addresses_and_names():
    async def resolve():
        return await GuardedResolver(Guard(public_only=True), Resolves("192.0.0.9")).resolve(
            "a.example"
        )

    assert [found["host"] for found in asyncio.run(resolve())] == ["192.0.0.9"]


def test_one_bad_address_among_a_names_answers_refuses_it():
    resolver = GuardedResolver(Guard(), Resolves("127.0.0.1", "169.254.0.7"))
    with pytest.raises(Refused, match="link-local"):
        asyncio.run(resolver.resolve("api.example"))


def test_a_refused_address_is_not_even_enqueued():
    with Harness() as h, pytest.raises(InvalidInput, match="link-local"):
        h.ledger.enqueue("http://169.254.0.7/")


def test_the_address_that_is_checked_is_the_one_that_is_dialled(server):
    url = server.url("/", host="innocent.example")
    assert send(url, Config(public_only=True), Resolves("127.0.0.1")).outcome == "blocked"
    assert server.seen == []
    assert send(url, Config(), Resolves("127.0.0.1")).outcome == "ok"


def test_a_users_client_is_checked_at_the_peer_it_really_reached(server, monkeypatch):
    def refuse_loopback(guard, host):  # the name passes, as after a rebinding
        if host in ("127.0.0.1", "::1"):
            raise Refused("refused at the peer")

    monkeypatch.setattr(Guard, "check", refuse_loopback)
    reply = send(
        server.url("/", host="localhost"), Config(), Resolves(), httpx.AsyncClient(trust_env=False)
    )
    assert (reply.outcome, reply.detail, server.seen) == ("blocked", "refused at the peer", [])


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


def test_public_only_resolves_names_for_a_users_client_too():
    client = httpx.AsyncClient(transport=httpx.MockTransport(lambda request: httpx.Response(200)))
    assert (
        send("https://a.example/", Config(public_only=True), Resolves("127.0.0.1"), client).outcome
        == "blocked"
    )


def test_a_worker_that_was_frozen_past_its_deadline_does_not_send(server):
    reply = send(server.url(), Config(), Resolves(), started=time.monotonic() - 361)
    assert (reply.outcome, reply.unsent, server.seen) == ("timeout", "local", [])
