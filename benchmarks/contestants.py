"""One queue draining POST jobs, in a process of its own. Prints the seconds that it took.

    contestants.py NAME DB URL JOBS CONCURRENCY TRANSPORT

Imports and enqueueing are not timed. Every queue runs at its default durability or stronger,
with its per-job logging off.
"""

import gc
import io
import logging
import sys
import threading
import time
from contextlib import redirect_stdout
from importlib import import_module

import httpx
import uvloop

name, db, url, jobs_text, concurrency_text, transport = sys.argv[1:]
jobs, concurrency = int(jobs_text), int(concurrency_text)
urls = [f"{url}/{number}" for number in range(jobs)]
BODY = {"event": "order.paid", "amount": 1250}


def client() -> httpx.AsyncClient:
    if transport == "stock":
        return httpx.AsyncClient(trust_env=False)
    import aiohttp

    from retryledger.adapters.http.aiohttp_transport import Transport
    from retryledger.adapters.http.client import tls_context

    ours = Transport(tls_context(), aiohttp.ThreadedResolver())
    return httpx.AsyncClient(transport=ours, trust_env=False)


def retryledger() -> float:
    from retryledger import Ledger, Request
    from retryledger.cli import app

    import_module("retryledger.worker.runner")
    with Ledger(db, client=client() if transport == "stock" else None) as ledger:
        ledger.enqueue_many(Request(url, json=BODY) for url in urls)
        began = time.perf_counter()
        if transport == "stock":
            ledger.work(drain=True, concurrency=concurrency)
        else:
            with redirect_stdout(io.TextIOWrapper(io.BytesIO())):
                options = ["--db", db, "--concurrency", concurrency_text, "--log-level", "warning"]
                app(["work", "--drain", *options], standalone_mode=False)
        seconds = time.perf_counter() - began
        assert ledger.counts()["succeeded"] == jobs
    return seconds


def huey() -> float:
    from huey import SqliteHuey
    from huey.signals import SIGNAL_COMPLETE

    queue, http = SqliteHuey(filename=db, fsync=False), httpx.Client(trust_env=False)
    finished = threading.Semaphore(0)

    def post(url: str) -> None:
        http.post(url, json=BODY).raise_for_status()

    queue.task(name="post")(post).map(urls)
    queue = SqliteHuey(filename=db, fsync=True)  # only the untimed enqueueing went without
    queue.task(name="post")(post)
    queue.signal(SIGNAL_COMPLETE)(lambda *_: finished.release())
    consumer = queue.create_consumer(workers=concurrency, periodic=False)
    began = time.perf_counter()
    consumer.start()
    for _ in urls:
        assert finished.acquire(timeout=60)
    seconds = time.perf_counter() - began
    consumer.stop(graceful=True)
    return seconds


async def pgqueuer() -> float:
    import asyncpg
    from pgqueuer import AsyncpgDriver, Job, Queries, QueueManager
    from pgqueuer.types import QueueExecutionMode

    queries, http = Queries(AsyncpgDriver(await asyncpg.connect(db))), client()
    await queries.install()
    await queries.enqueue(["post"] * jobs, [url.encode() for url in urls], [0] * jobs)
    manager = QueueManager(queries)

    @manager.entrypoint("post")
    async def post(job: Job) -> None:
        (await http.post(job.payload.decode(), json=BODY)).raise_for_status()

    began = time.perf_counter()
    await manager.run(
        batch_size=concurrency // 2, max_concurrent_tasks=concurrency, mode=QueueExecutionMode.drain
    )
    seconds = time.perf_counter() - began
    await http.aclose()
    return seconds


async def procrastinate() -> float:
    from procrastinate import App, PsycopgConnector

    logging.getLogger("procrastinate").setLevel(logging.ERROR)
    app, http = App(connector=PsycopgConnector(conninfo=db)), client()

    @app.task(name="post")
    async def post(url: str) -> None:
        (await http.post(url, json=BODY)).raise_for_status()

    async with app.open_async():
        await app.schema_manager.apply_schema_async()
        await post.batch_defer_async(*({"url": url} for url in urls))
        began = time.perf_counter()
        await app.run_worker_async(concurrency=concurrency, wait=False)
        seconds = time.perf_counter() - began
    await http.aclose()
    return seconds


gc.set_threshold(50_000)  # as the `retryledger` command does
if name in ("retryledger", "huey"):
    print({"retryledger": retryledger, "huey": huey}[name]())
else:  # on the loop that retryledger's and PgQueuer's own commands use
    print(uvloop.run({"pgqueuer": pgqueuer, "procrastinate": procrastinate}[name]()))
