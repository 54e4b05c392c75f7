"""Draining a queue of POST jobs, beside other queues; and many slow requests at once.

Each figure is for a whole command, from its start to its exit, with its log going to a file.
Only filling the queue is left out. Every run starts from a copy of the same full queue.
"""

import json
import re
import shutil
import subprocess
import sys
from collections.abc import Callable, Mapping
from contextlib import closing
from functools import partial
from pathlib import Path
from statistics import median

import psycopg
from measuring import CLI, ENVIRONMENT, HERE, Usage, in_turns, listening, nginx, run, show
from servers import Postgres, free_port

from retryledger import Ledger, Request

JOBS = 8000
ROUNDS = 5
BODY = {"event": "order.paid", "amount": 1250}
PEERS = HERE / "peers"

# As light as it can be, since it shares the machine with what is measured.
SLOW_SERVER = r"""
import asyncio, sys, uvloop

REPLY = b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok"

class Slow(asyncio.Protocol):
    def connection_made(self, transport):
        self.write = transport.write

    def data_received(self, data):
        if data.endswith(b"}"):  # the end of the JSON body
            asyncio.get_running_loop().call_later(1, self.write, REPLY)

async def serve():
    loop = asyncio.get_running_loop()
    server = await loop.create_server(Slow, "127.0.0.1", int(sys.argv[1]), backlog=2048)
    await server.serve_forever()

uvloop.run(serve())
"""


def fill(db: str | Path, port: int, jobs: int) -> None:
    with Ledger(db) as ledger:
        ledger.enqueue_many(Request(f"http://127.0.0.1:{port}/{n}", json=BODY) for n in range(jobs))


def peer_settings(db: str | Path) -> dict[str, str]:
    return {"PYTHONPATH": str(PEERS), "BENCH_DB": str(db), "BENCH_JOBS": str(JOBS)}


def fill_peer(script: str, db: str | Path, port: int, count: int) -> None:
    jobs = json.dumps([(f"http://127.0.0.1:{port}/{n}", BODY) for n in range(count)])
    env = ENVIRONMENT | peer_settings(db)
    subprocess.run(
        [sys.executable, PEERS / script, "fill"], input=jobs, text=True, env=env, check=True
    )


def copy_file(full: Path) -> Path:
    copy = full.with_name("copy.db")
    for suffix in ("", "-wal", "-shm"):
        Path(f"{copy}{suffix}").unlink(missing_ok=True)
    return Path(shutil.copy(full, copy))


def new_database(server: Postgres, name: str, template: str = "template1") -> str:
    with psycopg.connect(server.url(), autocommit=True) as connection:
        connection.execute(f"DROP DATABASE IF EXISTS {name} (FORCE)")
        connection.execute(f"CREATE DATABASE {name} TEMPLATE {template}")
    return f"{server.url().rpartition('/')[0]}/{name}"


def _work(folder: Path, db: Callable[[], object], *options: object) -> Usage:
    command = [*CLI, "work", "--drain", "--db", db(), *options]
    usage = run(command, log=folder / "worker.log")
    if not re.fullmatch(r"(\S+) submissions: \1 succeeded, 0 given up.\n", usage.output):
        raise SystemExit(f"not every job succeeded at once: {usage.output}")
    return usage


def _peer(folder: Path, db: Callable[[], str | Path], *command: object) -> Usage:
    env = peer_settings(db())
    return run([sys.executable, "-m", *command], env=env, log=folder / "peer.log")


def _race(count: Path, contestants: Mapping[str, Callable[[], Usage]]) -> dict[str, list[Usage]]:
    def counted(name: str) -> Usage:
        before = count.stat().st_size
        usage = contestants[name]()
        if (received := count.stat().st_size - before) != JOBS:
            raise SystemExit(f"{name} sent {received} requests for {JOBS} jobs")
        return usage

    results = in_turns({name: partial(counted, name) for name in contestants}, ROUNDS)
    for name, usages in results.items():
        rates = [JOBS / usage.seconds for usage in usages]
        cpu = median(usage.cpu_seconds for usage in usages)
        detail = f"{min(rates):,.0f} to {max(rates):,.0f}; {cpu:.1f} s of CPU"
        show(name, f"{median(rates):,.0f}/s", detail)
    return results


def _ratio(what: str, ours: list[Usage], theirs: list[Usage], target: float | None = None) -> None:
    """The worst of the rounds' own ratios, since the machine's speed drifts between rounds."""
    ratios = [b.seconds / a.seconds for a, b in zip(ours, theirs, strict=True)]
    detail = f"in the worst round; median {median(ratios):.2f}, best {max(ratios):.2f}"
    detail += f"; target {target}x" if target else ""
    show(what, f"{min(ratios):.2f}x", detail, min(ratios) >= target if target else None)


def _fastest(*contestants: list[Usage]) -> list[Usage]:
    return min(contestants, key=lambda usages: median(usage.seconds for usage in usages))


def sqlite(folder: Path) -> None:
    port, ours, theirs = free_port(), folder / "ours.db", folder / "huey.db"
    fill(ours, port, JOBS)
    fill_peer("huey_tasks.py", theirs, port, JOBS)
    huey = partial(
        _peer, folder, partial(copy_file, theirs), "huey.bin.huey_consumer", "huey_tasks.queue"
    )
    contestants = {
        "SQLite: retryledger work --drain": partial(_work, folder, partial(copy_file, ours)),
        "SQLite: huey_consumer --quiet": partial(huey, "--quiet"),
        "SQLite: huey_consumer --quiet --workers 4": partial(huey, "--quiet", "--workers", 4),
    }
    with nginx(folder, port) as count:
        retryledger, *hueys = _race(count, contestants).values()
    _ratio("SQLite: against the faster huey", retryledger, _fastest(*hueys), 1.5)
    idle = median(_work(folder, lambda: folder / "empty.db").seconds for _ in range(ROUNDS))
    show("SQLite: work --drain with nothing to do", f"{idle:.2f} s", "")


def longer(folder: Path) -> None:
    """The start of the command is left out, or it would flatter the longer queue."""
    port, each = free_port(), {}
    with nginx(folder, port):
        idle = min(_work(folder, lambda: folder / "empty.db").seconds for _ in range(2))
        for jobs in (JOBS, 10 * JOBS):
            fill(full := folder / f"{jobs}.db", port, jobs)
            each[jobs] = (_work(folder, partial(copy_file, full)).seconds - idle) / jobs
    few, many = each.values()
    detail = f"{many * 1000:.2f} ms against {few * 1000:.2f} ms; target at most 1.3x"
    show(
        "SQLite: a job in a queue ten times as long",
        f"{many / few:.2f}x",
        detail,
        many <= 1.3 * few,
    )


def postgres(folder: Path) -> None:
    port = free_port()
    with closing(Postgres()) as server, nginx(folder, port) as count:
        fill(new_database(server, "ours"), port, JOBS)
        fill_peer("pgqueuer_tasks.py", new_database(server, "theirs"), port, JOBS)
        work = partial(_work, folder, partial(new_database, server, "copy", "ours"))
        copy = partial(new_database, server, "copy", "theirs")
        pgqueuer = partial(_peer, folder, copy, "pgqueuer_tasks", "drain")
        contestants = {
            "PostgreSQL: retryledger work --drain": work,
            "PostgreSQL: PgQueuer": pgqueuer,
            "PostgreSQL: retryledger, 256 at once": partial(work, "--concurrency", 256),
            "PostgreSQL: PgQueuer, 256 at once in batches of 128": partial(pgqueuer, 256),
        }
        ours, theirs, ours_tuned, theirs_tuned = _race(count, contestants).values()
    _ratio("PostgreSQL: against PgQueuer, default options", ours, theirs, 1.0)
    _ratio("PostgreSQL: against PgQueuer, both at 256", ours_tuned, theirs_tuned)


def in_flight(folder: Path) -> None:
    port, jobs = free_port(), 20_000
    fill(folder / "slow.db", port, jobs)
    with listening([sys.executable, "-c", SLOW_SERVER, port], port):
        db = partial(copy_file, folder / "slow.db")
        rate = jobs / median(_work(folder, db, "--concurrency", 1000).seconds for _ in range(3))
    detail = f"{rate:,.0f}/s of an ideal 1,000/s; target 80%"
    show("1,000 in flight, 1 s each, 20,000 jobs", f"{rate / 1000:.0%}", detail, rate >= 800)
