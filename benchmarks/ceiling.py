"""More workers and more callers on one PostgreSQL database 20 ms away, beside other queues.

Each worker has 8 slots, so that the distance and the locks set its pace, and not this machine.
"""

import asyncio
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

import asyncpg
import procrastinate
from draining import BODY, PEERS, fill, fill_peer, new_database, peer_settings
from measuring import CLI, ENVIRONMENT, nginx, show
from pgqueuer import AsyncpgDriver, Queries
from proxy import Proxy
from servers import Postgres, free_port

from retryledger import Ledger

JOBS = 20_000
SECONDS = 4
DISTANCE = 0.02
SLOTS = 8
WORKERS = (1, 2, 4, 8)
CALLERS = (1, 6)
TARGETS = {("workers", 4): 3, ("callers", 6): 4.5}

Enqueue = Callable[[str], object]


@contextmanager
def _our_caller(db: str) -> Iterator[Enqueue]:
    with Ledger(db) as ledger:
        yield lambda url: ledger.enqueue(url, json=BODY)


@contextmanager
def _pgqueuer_caller(db: str) -> Iterator[Enqueue]:
    with asyncio.Runner() as runner:
        connection = runner.run(asyncpg.connect(db))
        queries = Queries(AsyncpgDriver(connection))
        yield lambda url: runner.run(queries.enqueue("post", url.encode()))
        runner.run(connection.close())


@contextmanager
def _procrastinate_caller(db: str) -> Iterator[Enqueue]:
    connector = procrastinate.SyncPsycopgConnector(conninfo=db, min_size=1, max_size=1)
    with procrastinate.App(connector=connector).open() as app:
        yield lambda url: app.configure_task("post").defer(url=url, body=BODY)


QUEUES = {
    "retryledger": (_our_caller, [*CLI, "work", "--concurrency"]),
    "PgQueuer": (_pgqueuer_caller, [sys.executable, PEERS / "pgqueuer_tasks.py", "drain"]),
    "Procrastinate": (
        _procrastinate_caller,
        [sys.executable, PEERS / "procrastinate_tasks.py", "work"],
    ),
}


def _enqueue_rate(name: str, db: str, callers: int) -> float:
    connected = threading.Barrier(callers)

    def call(caller: int) -> float:
        with QUEUES[name][0](db) as enqueue:
            enqueue(f"http://127.0.0.1/{callers}/{caller}")
            connected.wait(60)
            began, done = time.monotonic(), 0
            while time.monotonic() < began + SECONDS:
                enqueue(f"http://127.0.0.1/{callers}/{caller}/{done}")
                done += 1
            return done / (time.monotonic() - began)

    with ThreadPoolExecutor(callers) as pool:
        return sum(pool.map(call, range(callers)))


def _send_rates(name: str, db: str, count: Path, log: Path) -> dict[int, float]:
    """Workers are added to those that are running, and given time to start."""
    command, rates, running = [*map(str, QUEUES[name][1]), str(SLOTS)], {}, []
    env = ENVIRONMENT | peer_settings(db) | {"RETRYLEDGER_DB": db}
    at_start = count.stat().st_size
    with log.open("w") as errors, ExitStack() as stack:
        for workers in WORKERS:
            for _ in range(added := workers - len(running)):
                running.append(subprocess.Popen(command, stdout=errors, stderr=errors, env=env))
                stack.callback(running[-1].wait)
                stack.callback(running[-1].kill)
            time.sleep(2 + 1.5 * added)
            before, began = count.stat().st_size, time.monotonic()
            time.sleep(SECONDS)
            rates[workers] = (count.stat().st_size - before) / (time.monotonic() - began)
            if count.stat().st_size - at_start >= JOBS:
                raise SystemExit("the queue ran dry during the measurement; raise JOBS")
            if any(worker.poll() is not None for worker in running):
                raise SystemExit(f"a worker of {name} has ended:\n{log.read_text()[-2000:]}")
    return rates


def _show(name: str, what: str, rates: dict[int, float]) -> None:
    for number, rate in rates.items():
        target = TARGETS.get((what, number)) if name == "retryledger" else None
        ratio = rate / rates[1]
        detail = f"{ratio:.1f}x one" + (f"; target {target}x" if target else "")
        met = ratio >= target if target else None
        show(f"PostgreSQL 20 ms away: {name}, {what}: {number}", f"{rate:,.0f}/s", detail, met)


def ceiling(folder: Path) -> None:
    port = free_port()
    with (
        closing(Postgres()) as server,
        nginx(folder, port) as count,
        Proxy(server.port, delay=DISTANCE) as proxy,
    ):
        for name in QUEUES:
            db = new_database(server, name.lower())
            if name == "retryledger":
                fill(db, port, JOBS)
            else:
                fill_peer(f"{name.lower()}_tasks.py", db, port, JOBS)
            db = proxy.url(db)
            _show(name, "workers", _send_rates(name, db, count, folder / "workers.log"))
            _show(name, "callers", {n: _enqueue_rate(name, db, n) for n in CALLERS})
