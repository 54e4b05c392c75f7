"""What `pgq run pgqueuer_tasks:queue` loads. It sends through retryledger's httpx transport."""

import json
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import aiohttp
import asyncpg
import httpx
from pgqueuer import AsyncpgDriver, Job, Queries, QueueManager

from retryledger.adapters.http.aiohttp_transport import Transport


async def connect() -> Queries:
    return Queries(AsyncpgDriver(await asyncpg.connect(os.environ["BENCH_DB"])))


@asynccontextmanager
async def queue() -> AsyncIterator[QueueManager]:
    manager = QueueManager(await connect())
    transport = Transport(httpx.create_ssl_context(), aiohttp.ThreadedResolver())
    async with httpx.AsyncClient(transport=transport, trust_env=False) as http:

        @manager.entrypoint("post")
        async def post(job: Job) -> None:
            url, body = json.loads(job.payload)
            (await http.post(url, json=body)).raise_for_status()

        yield manager


async def fill(jobs: list[object]) -> None:
    queries = await connect()
    await queries.install()
    payloads = [json.dumps(job).encode() for job in jobs]
    await queries.enqueue(["post"] * len(jobs), payloads, [0] * len(jobs))


if __name__ == "__main__":
    import asyncio
    import sys

    asyncio.run(fill(json.load(sys.stdin)))
