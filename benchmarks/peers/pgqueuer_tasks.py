"""PgQueuer, sending through retryledger's httpx transport: `fill`, or `drain [CONCURRENCY]`.

It is run through its library, on the event loop that its own command uses, because that command
fails at start-up under the version of typer that retryledger needs.
"""

import json
import os
import sys

import asyncpg
import httpx
import uvloop
from pgqueuer import AsyncpgDriver, Job, Queries, QueueManager
from pgqueuer.types import QueueExecutionMode

from retryledger.adapters.http.client import default_transport


async def connect() -> Queries:
    return Queries(AsyncpgDriver(await asyncpg.connect(os.environ["BENCH_DB"])))


async def drain(concurrency: int | None = None) -> None:
    manager = QueueManager(await connect())
    transport = default_transport()()
    async with httpx.AsyncClient(transport=transport, trust_env=False) as http:

        @manager.entrypoint("post")
        async def post(job: Job) -> None:
            url, body = json.loads(job.payload)
            (await http.post(url, json=body)).raise_for_status()

        tuning = {}
        if concurrency:
            tuning = {"batch_size": concurrency // 2, "max_concurrent_tasks": concurrency}
        await manager.run(mode=QueueExecutionMode.drain, **tuning)


async def fill() -> None:
    jobs, queries = json.load(sys.stdin), await connect()
    await queries.install()
    payloads = [json.dumps(job).encode() for job in jobs]
    await queries.enqueue(["post"] * len(jobs), payloads, [0] * len(jobs))


if __name__ == "__main__":
    uvloop.run({"fill": fill, "drain": drain}[sys.argv[1]](*map(int, sys.argv[2:])))
