"""The ceiling of one PostgreSQL ledger: more workers, one write lock, and a network between."""

import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from pathlib import Path
from statistics import mean, median, quantiles

import psycopg
from draining import fill, new_database
from measuring import CLI, ENVIRONMENT, listening, nginx, show
from servers import Postgres, free_port

from retryledger import Config, Kind, Ledger

JOBS = 50_000
SECONDS = 12

# It holds back what passes by 1 ms each way, and keeps its order.
PROXY = r"""
import queue, socket, sys, threading, time

def pump(source, sink):
    held = queue.SimpleQueue()

    def deliver():
        while (item := held.get())[1]:
            time.sleep(max(0, item[0] - time.monotonic()))
            sink.sendall(item[1])
        sink.shutdown(socket.SHUT_WR)

    threading.Thread(target=deliver, daemon=True).start()
    while True:
        data = source.recv(1 << 20)
        held.put((time.monotonic() + 0.001, data))
        if not data:
            return

threading.excepthook = lambda _: None  # a peer that has gone
listener = socket.create_server(("127.0.0.1", int(sys.argv[1])))
while True:
    ends = listener.accept()[0], socket.create_connection(("127.0.0.1", int(sys.argv[2])))
    for source, sink in (ends, ends[::-1]):
        source.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        threading.Thread(target=pump, args=(source, sink), daemon=True).start()
"""
HELD = (
    "SELECT count(*) > 0 FROM pg_locks "
    "WHERE granted AND mode = 'ExclusiveLock' AND relation = 'rl_meta'::regclass"
)


def _share_held(db: str, until: float) -> float:
    """Sampled, on a connection that bypasses the proxy."""
    samples = []
    with psycopg.connect(db, autocommit=True) as connection:
        while time.monotonic() < until:
            samples.append(connection.execute(HELD, prepare=True).fetchone()[0])
            time.sleep(0.01)
    return mean(samples)


def _enqueue_times(db: str, until: float) -> list[float]:
    """The workers lack this kind, so these jobs add nothing to what they send."""
    times = []
    with Ledger(db, config=Config(kinds={"probe": Kind()})) as ledger:
        while (began := time.monotonic()) < until:
            ledger.enqueue(f"http://127.0.0.1/{began}", kind="probe")
            times.append(time.monotonic() - began)
            time.sleep(0.05)
    return times


def _start(stack: ExitStack, db: str, log: Path) -> None:
    errors = stack.enter_context(log.open("w"))
    worker = subprocess.Popen(
        [*CLI, "work", "--db", db], stdout=subprocess.DEVNULL, stderr=errors, env=ENVIRONMENT
    )
    stack.callback(worker.wait)
    stack.callback(worker.terminate)
    while "decision=claimed" not in log.read_text():
        if worker.poll() is not None:
            raise SystemExit(log.read_text())
        time.sleep(0.1)


def _measure(folder: Path, direct: str, proxied: str, count: Path, workers: int) -> float:
    with ExitStack() as stack, ThreadPoolExecutor() as pool:
        for number in range(workers):
            _start(stack, proxied, folder / f"worker-{number}.log")
        before, began = count.stat().st_size, time.monotonic()
        held = pool.submit(_share_held, direct, began + SECONDS)
        times = _enqueue_times(proxied, began + SECONDS)
        rate = (count.stat().st_size - before) / (time.monotonic() - began)
    detail = (
        f"lock held {held.result():.0%} of the time; enqueue {median(times) * 1000:.0f} ms at the "
        f"median and {quantiles(times, n=100, method='inclusive')[-1] * 1000:.0f} ms at the 99th "
        f"percentile, of {len(times)}"
    )
    show(f"PostgreSQL 2 ms away: workers: {workers}", f"{rate:,.0f}/s", detail)
    return rate


def ceiling(folder: Path) -> None:
    port, proxy = free_port(), free_port()
    with (
        closing(Postgres()) as server,
        nginx(folder, port) as count,
        listening([sys.executable, "-c", PROXY, proxy, server.port], proxy),
    ):
        fill(new_database(server, "filled"), port, JOBS)
        rates = {}
        for workers in (0, 1, 2, 4):
            direct = new_database(server, "copy", "filled")
            proxied = direct.replace(f":{server.port}/", f":{proxy}/")
            before = count.stat().st_size
            rates[workers] = _measure(folder, direct, proxied, count, workers)
            if count.stat().st_size - before >= JOBS:
                raise SystemExit("the queue ran dry during the measurement; raise JOBS")
    for workers in (2, 4):
        show(
            f"PostgreSQL 2 ms away: {workers} workers against 1",
            f"{rates[workers] / rates[1]:.2f}x",
            "",
        )
