"""Procrastinate, sending through retryledger's httpx transport: `fill`, or `work CONCURRENCY`."""

import asyncio
import json
import logging
import os
import sys
from functools import cache

import httpx
from procrastinate import App, PsycopgConnector

from retryledger.adapters.http.client import default_transport

logging.getLogger("procrastinate.blueprints").setLevel(logging.ERROR)  # about being __main__
app = App(connector=PsycopgConnector(conninfo=os.environ["BENCH_DB"], min_size=2, max_size=10))


@cache
def http() -> httpx.AsyncClient:
    return httpx.AsyncClient(transport=default_transport()(), trust_env=False)


@app.task(name="post")
async def post(url: str, body: object) -> None:
    (await http().post(url, json=body)).raise_for_status()


async def fill() -> None:
    await app.schema_manager.apply_schema_async()
    await post.batch_defer_async(*({"url": u, "body": b} for u, b in json.load(sys.stdin)))


async def work(concurrency: int) -> None:
    await app.run_worker_async(concurrency=concurrency)


async def main() -> None:
    async with app.open_async():
        await {"fill": fill, "work": work}[sys.argv[1]](*map(int, sys.argv[2:]))


if __name__ == "__main__":
    asyncio.run(main())
