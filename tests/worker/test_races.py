"""Worker processes race on PostgreSQL, and the server's own count shows every limit kept."""

import asyncio
import signal
from collections import Counter, defaultdict

import pytest
from aiohttp import web
from processes import finish, until
from proxy import Proxy
from servers import Server

from retryledger import Ledger, Request

pytestmark = pytest.mark.slow

CONFIG = """
[policy]
base_delay = 0.01
max_attempts = 3
[kinds.capped]
[kinds.ordered]
[kinds.budgeted]
policy = {{ max_attempts = 50, budget = 4 }}
[kinds.shared]
url_budget = 7
[hosts."127.0.0.1:{rated}"]
rate = "20/1h"
[hosts."127.0.0.1:{narrow}"]
max_in_flight = 2
[hosts."127.0.0.1:{broken}"]
max_in_flight = 1
circuit_failures = 5
circuit_open = "1h"
"""
KEYS, PLACES = 8, 6


@pytest.fixture
def hosts():
    servers = {name: Server() for name in ("rated", "narrow", "broken")}
    yield servers
    for one in servers.values():
        one.close()


class Overlaps:
    """A reply that takes a moment, and notes the most that were under way for each group."""

    def __init__(self):
        self.most, self._out, self._seen = Counter(), Counter(), set()

    async def __call__(self, request):
        group = request.query.get("key")
        self._out[group] += 1
        self.most[group] = max(self.most[group], self._out[group])
        await asyncio.sleep(0.02)
        self._out[group] -= 1
        fails = request.query.get("place") in ("1", "4") and request.path_qs not in self._seen
        self._seen.add(request.path_qs)
        return web.Response(status=500 if fails else 200)


def test_caps_budgets_limits_and_order_hold_across_four_workers(
    cli, postgres, postgres_db, server, hosts
):
    cli.configure(CONFIG.format(**{name: one.port for name, one in hosts.items()}))
    server.routes |= {"capped": 500, "budgeted": 500, "ordered": (ordered := Overlaps())}
    hosts["narrow"].routes["a"], hosts["broken"].routes["a"] = (narrow := Overlaps()), 500
    with (
        Proxy(postgres.port, delay=0.004) as proxy,
        Ledger(postgres_db, config=cli.folder / "retryledger.toml") as ledger,
    ):
        options = ("work", "--concurrency", 8, "--db", proxy.url(postgres_db))
        workers = [cli.start(*options) for _ in range(4)]
        until(lambda: all("decision=started" in worker.log.read_text() for worker in workers))
        ledger.enqueue_many(
            request
            for n in range(30)
            for request in (
                *(Request(one.url(f"/a/{n}")) for one in hosts.values()),
                Request(server.url(f"/capped/{n % 10}"), kind="capped"),
                Request(server.url(f"/budgeted/{n % 5}"), kind="budgeted"),
                Request(server.url("/shared"), kind="shared", json=n),
            )
        )
        for place in range(PLACES):  # while their lines are moving
            for key in range(KEYS):
                url = server.url(f"/ordered?key={key}&place={place}")
                ledger.enqueue(url, kind="ordered", ordering_key=str(key))
        ends = {"succeeded": 20 + 30 + 7 + KEYS * PLACES, "deferred": 5 + 23}
        until(lambda: all(ledger.counts()[state] >= count for state, count in ends.items()))
        until(lambda: len(hosts["broken"].seen) >= 5 and ledger.counts()["failed"] >= 10)
        for worker in workers:
            worker.send_signal(signal.SIGTERM)
        finish(*workers)
        assert ledger.verify() == {}
        everything = [seen for one in (server, *hosts.values()) for seen in one.seen]
        assert ledger.audit().submissions == len(everything)
    assert sum("decision=claimed" in worker.log.read_text() for worker in workers) > 1
    sent, places = server.counts(), defaultdict(list)
    assert [sent[f"/capped/{n}"] for n in range(10)] == [3] * 10
    assert [sent[f"/budgeted/{n}"] for n in range(5)] == [4] * 5
    assert (sent["/shared"], len(hosts["rated"].seen), len(hosts["broken"].seen)) == (7, 20, 5)
    assert max(narrow.most.values()) <= 2
    assert set(ordered.most.values()) == {1}
    for seen in (seen for seen in server.seen if seen.path.startswith("/ordered")):
        line, _, place = seen.path.rpartition("=")
        places[line].append(int(place))
    assert list(places.values()) == [[0, 1, 1, 2, 3, 4, 4, 5]] * KEYS


def test_a_line_keeps_its_order_when_the_worker_of_its_first_job_is_killed(any_cli, server):
    any_cli.configure("[policy]\nbase_delay = 0.01\nrequest_timeout = 2\nclaim_timeout = 2\n")
    release = server.hold("first")
    with Ledger(any_cli.db) as ledger:
        ledger.enqueue_many(Request(server.url(p), ordering_key="k") for p in ("/first", "/next"))
        doomed = any_cli.start("work")
        until(lambda: server.seen)
        doomed.kill()
        release()
        any_cli("work", "--drain")
    assert [seen.path for seen in server.seen] == ["/first", "/first", "/next"]
