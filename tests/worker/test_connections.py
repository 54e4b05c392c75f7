"""A fault of our own machine or of our pool never costs a job an attempt."""

import asyncio
import json
import socket
import subprocess
import sys
import threading
from contextlib import suppress

import httpx
import pytest
from aiohttp import web
from sending import Live

from retryledger import Config, Ledger, Request

# Every name resolves to the test's own server.
UNDER_A_LIMIT = """
import json, logging, os, resource, socket, sys
import aiohttp, httpx
from retryledger import Config, Kind, Ledger, Request
from retryledger.testing import VirtualClock

async def resolve(self, host, port, family):
    found = {"hostname": host, "host": "127.0.0.1", "port": port, "proto": 0, "flags": 0}
    return [found | {"family": socket.AF_INET}]

def report(ledger):
    jobs = ledger.jobs(limit=10_000)
    print(json.dumps([[job.state, job.submissions, job.lifetime] for job in jobs]))

logging.disable()
resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
port = sys.argv[1]
"""
MANY_HOSTS = """
aiohttp.ThreadedResolver.resolve = resolve
with Ledger(":memory:", config=Config(policy={"max_attempts": 1})) as ledger:
    ledger.enqueue_many(Request(f"http://h{n}.example:{port}/") for n in range(600))
    ledger.work(drain=True)
    report(ledger)
"""
NONE_LEFT = """
hoard, clock = [], VirtualClock()

def use_up(request):
    while starved:
        try:
            hoard.append(os.open(os.devnull, os.O_RDONLY))
        except OSError:
            break
    return request

with Ledger(":memory:") as other, socket.socket() as deaf:  # imports what storing a failure needs
    deaf.bind(("127.0.0.1", 0))
    other.submit(f"http://127.0.0.1:{deaf.getsockname()[1]}/")

client = httpx.AsyncClient(trust_env=False) if sys.argv[3] == "own" else None
config = Config(policy={"max_attempts": 1}, kinds={"default": Kind(auth=use_up)})
with Ledger(":memory:", config=config, client=client, clock=clock) as ledger:
    starved = False
    ledger.submit(Request(f"http://127.0.0.1:{port}/close"))  # imports what sending needs
    ledger.enqueue(f"http://{sys.argv[2]}:{port}/")
    for starved in (True, True, True, True, False):
        ledger.work(once=True)
        while hoard:
            os.close(hoard.pop())
        clock.advance("1m")
    report(ledger)
"""


def under_a_limit(script, *args):
    command = [sys.executable, "-c", UNDER_A_LIMIT + script, *map(str, args)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def test_many_hosts_fit_in_few_descriptors(server):
    assert under_a_limit(MANY_HOSTS, server.port) == [["succeeded", 1, 0]] * 600


@pytest.mark.parametrize(
    ("host", "client"), [("127.0.0.1", "ours"), ("localhost", "ours"), ("127.0.0.1", "own")]
)
def test_having_no_descriptor_uses_no_attempt(server, host, client):
    async def close(request):
        response = web.Response()
        response.force_close()
        return response

    server.routes["close"] = close
    jobs = under_a_limit(NONE_LEFT, server.port, host, client)
    assert sorted(jobs) == [["succeeded", 1, 0], ["succeeded", 5, 0]]


@pytest.fixture
def closing_server():
    """It offers keep-alive, yet closes a connection, unread, when a second request arrives."""
    read, parting = [], []

    def serve(connection):
        with connection, suppress(OSError):
            read.append(connection.recv(65_536).split()[1])
            connection.sendall(b"HTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n")
            connection.recv(1, socket.MSG_PEEK)
            connection.sendall(b"".join(parting))

    def accept():
        with suppress(OSError):
            while True:
                threading.Thread(target=serve, args=[listener.accept()[0]], daemon=True).start()

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=accept, daemon=True).start()
        yield f"http://127.0.0.1:{listener.getsockname()[1]}", read, parting
        listener.shutdown(socket.SHUT_RDWR)


@pytest.mark.parametrize("how", ["in silence", "with a 408", "own client", "rapidload"])
def test_a_closed_kept_alive_connection_uses_no_attempt(closing_server, how):
    url, read, parting = closing_server
    if how == "with a 408":
        parting.append(b"HTTP/1.1 408 Request Timeout\r\nConnection: close\r\n\r\n")
    client = httpx.AsyncClient(trust_env=False) if how == "own client" else None
    policy = {"preset": "rapidload" if how == "rapidload" else "default", "max_attempts": 1}
    with Ledger(":memory:", config=Config(policy=policy), client=client) as ledger:
        ledger.enqueue_many(Request(f"{url}/{n}", method="POST") for n in range(40))
        ledger.work(drain=True, concurrency=1 if client else 8)
        jobs = ledger.jobs()
    assert {job.state for job in jobs} == {"succeeded"}
    assert len(read) == len(set(read)) == 40
    # Each resend is a stored claim. A policy that has none to spare risks no such connection.
    assert max(job.submissions for job in jobs) == (1 if how == "rapidload" else 2)


def test_a_server_that_drops_a_request_it_has_worked_on_uses_an_attempt(server, monkeypatch):
    async def crash(request):
        await asyncio.sleep(0.02)
        request.transport.close()
        return web.Response()

    monkeypatch.setattr("retryledger.adapters.http.wire._STALE_WITHIN", 0.01)
    server.routes["crash"] = crash
    with Live() as live:
        live.ledger.enqueue(server.url("/first"))
        live.clock.advance(1)
        id = live.ledger.enqueue(server.url("/crash")).job.id
        live.ledger.work(once=True, concurrency=1)
        assert ([seen.path for seen in server.seen], live.ledger.job(id).failures) == (
            ["/first", "/crash"],
            1,
        )
