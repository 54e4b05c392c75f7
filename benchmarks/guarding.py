"""What a guard adds to a healthy call, storing it included, and whether its memory is bounded."""

import asyncio
import sys
import time
from collections.abc import Callable, Iterable
from functools import partial
from itertools import count
from pathlib import Path
from statistics import median
from typing import Any

import aiohttp
import httpx
import requests
from measuring import in_turns, nginx, run, show

from retryledger import Ledger

ROUNDS = 5
BODY = b'{"model": "m", "messages": []}' * 30

Urls = Iterable[str]
Guard = Callable[[Any], Any]


def with_httpx(guard: Guard, urls: Urls) -> None:
    with guard(httpx.Client(verify=False)) as client:
        for url in urls:
            client.post(url, content=BODY)


def with_requests(guard: Guard, urls: Urls) -> None:
    with guard(requests.Session()) as session:
        for url in urls:
            session.post(url, data=BODY)


async def with_async_httpx(guard: Guard, urls: Urls) -> None:
    async with guard(httpx.AsyncClient(verify=False)) as client:
        for url in urls:
            await client.post(url, content=BODY)


async def with_aiohttp(guard: Guard, urls: Urls) -> None:
    async with guard(aiohttp.ClientSession()) as session:
        for url in urls:
            async with session.post(url, data=BODY) as response:
                await response.read()


# Each has as many calls as take it about half a second.
CLIENTS = {
    "httpx": (with_httpx, 1000),
    "httpx, async": (with_async_httpx, 600),
    "requests": (with_requests, 600),
    "aiohttp": (with_aiohttp, 3000),
}


def guard(folder: Path) -> None:
    from servers import free_port

    port, numbers = free_port(), count()
    base = f"http://127.0.0.1:{port}/v1/items"
    shapes: dict[str, Callable[[int], Urls]] = {
        "one URL": lambda size: [base] * size,
        "each URL new": lambda size: [f"{base}/{next(numbers)}" for _ in range(size)],
    }
    with nginx(folder, port), Ledger(folder / "guard.db") as ledger:

        def seconds(calls: Callable[..., Any], urls: Callable[[], Urls], guard: Guard) -> float:
            chosen, began = urls(), time.perf_counter()
            if pending := calls(guard, chosen):
                asyncio.run(pending)
            ledger.audit(top=0)  # which first stores the calls that are still waiting
            return time.perf_counter() - began

        for name, (calls, size) in CLIENTS.items():
            for shape, urls in shapes.items():
                timed = partial(seconds, calls, partial(urls, size))
                found = in_turns(
                    {"plain": partial(timed, lambda c: c), "guarded": partial(timed, ledger.guard)},
                    ROUNDS,
                )
                ratio = median(b / a for a, b in zip(*found.values(), strict=True))
                plain, guarded = (median(times) / size * 1e6 for times in found.values())
                detail = f"{guarded:.0f} us against {plain:.0f} us"
                what = f"guarded call / unguarded: {name}, {shape}"
                show(what, f"{ratio:.2f}x", detail, ratio <= 1.15)
        stored = ledger.audit().submissions
        made = sum(size for _, size in CLIENTS.values()) * ROUNDS * len(shapes)
        if stored != made:
            raise SystemExit(f"{made:,} guarded calls were made, but {stored:,} were stored")

        # Fewer calls would only show SQLite's page cache filling up to its limit of 64 MB.
        few, many = (
            run([sys.executable, __file__, folder / f"{calls}.db", base, calls]).megabytes
            for calls in (60_000, 120_000)
        )
        what = "peak memory for 120,000 distinct requests / for 60,000"
        show(what, f"{many / few:.2f}x", f"{many:.0f} MB against {few:.0f} MB")


if __name__ == "__main__":
    db, base, calls = sys.argv[1:]
    with Ledger(db) as opened:
        asyncio.run(with_aiohttp(opened.guard, (f"{base}/{n}" for n in range(int(calls)))))
