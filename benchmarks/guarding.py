"""What a guard adds to a healthy call, storing it included, and whether its memory is bounded.

Two copies of this file make the calls in turns, one of them under `retryledger run`.
"""

import asyncio
import subprocess
import sys
import time
import urllib.request
from collections.abc import Iterable
from functools import partial
from itertools import count
from pathlib import Path
from statistics import median

import aiohttp
import httpx
import requests
import urllib3
from measuring import CLI, in_turns, nginx, run, show

ROUNDS = 5
BODY = b'{"model": "m", "messages": []}' * 30
SHAPES = {"one URL": "/v1/items", "each URL new": "/v1/items/{}"}

Urls = Iterable[str]


def with_httpx(urls: Urls) -> None:
    with httpx.Client(verify=False) as client:
        for url in urls:
            client.post(url, content=BODY)


async def with_async_httpx(urls: Urls) -> None:
    async with httpx.AsyncClient(verify=False) as client:
        for url in urls:
            await client.post(url, content=BODY)


def with_requests(urls: Urls) -> None:
    with requests.Session() as session:
        for url in urls:
            session.post(url, data=BODY)


def with_urllib3(urls: Urls) -> None:
    with urllib3.PoolManager() as pool:
        for url in urls:
            pool.request("POST", url, body=BODY)


def with_urllib(urls: Urls) -> None:
    for url in urls:
        with urllib.request.urlopen(url, BODY) as response:
            response.read()


async def with_aiohttp(urls: Urls) -> None:
    async with aiohttp.ClientSession() as session:
        for url in urls:
            async with session.post(url, data=BODY) as response:
                await response.read()


# Each has as many calls as take it about half a second.
CLIENTS = {
    "httpx": (with_httpx, 1000),
    "httpx, async": (with_async_httpx, 600),
    "requests": (with_requests, 600),
    "urllib3": (with_urllib3, 2000),
    "urllib": (with_urllib, 1500),
    "aiohttp": (with_aiohttp, 3000),
}


def guard(folder: Path) -> None:
    from servers import free_port

    from retryledger import Ledger

    port, caller = free_port(), [sys.executable, __file__]
    base, pipes = f"http://127.0.0.1:{port}", {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}

    def guarded(db: str) -> list[object]:
        return [*CLI, "run", "--db", folder / db, "--", *caller]

    with nginx(folder, port):
        with (
            subprocess.Popen(caller, text=True, **pipes) as plain,
            subprocess.Popen(guarded("guard.db"), text=True, **pipes) as under_guard,
        ):
            for name in CLIENTS:
                for shape, path in SHAPES.items():
                    sides = {
                        it: partial(_time, it, name, base + path) for it in (plain, under_guard)
                    }
                    _compare(f"{name}, {shape}", *in_turns(sides, ROUNDS).values())
        with Ledger(folder / "guard.db") as ledger:
            stored = ledger.audit().submissions
        made = sum(size for _, size in CLIENTS.values()) * ROUNDS * len(SHAPES)
        if stored != made:
            raise SystemExit(f"{made:,} guarded calls were made, but {stored:,} were stored")

        few, many = (
            run([*guarded(f"{calls}.db"), base, calls]).megabytes for calls in (60_000, 120_000)
        )
        what = "peak memory for 120,000 distinct requests / for 60,000"
        show(what, f"{many / few:.2f}x", f"{many:.0f} MB against {few:.0f} MB")


def _time(caller: "subprocess.Popen[str]", client: str, url: str) -> float:
    assert caller.stdout
    print(url, client, file=caller.stdin, flush=True)
    return float(caller.stdout.readline())


def _compare(what: str, plain: list[float], guarded: list[float]) -> None:
    ratio = median(b / a for a, b in zip(plain, guarded, strict=True))
    detail = f"{median(guarded) * 1e6:.0f} us against {median(plain) * 1e6:.0f} us"
    show(f"guarded call / unguarded: {what}", f"{ratio:.2f}x", detail, ratio <= 1.15)


def _make_calls() -> None:
    """Each line of input names a URL and a client, and is answered with the seconds of a call."""
    numbers = count()
    for line in sys.stdin:
        url, name = line.strip().split(" ", 1)
        calls, size = CLIENTS[name]
        urls, began = [url.format(next(numbers)) for _ in range(size)], time.perf_counter()
        if pending := calls(urls):
            asyncio.run(pending)
        print((time.perf_counter() - began) / size, flush=True)


if __name__ == "__main__":
    if len(sys.argv) == 1:
        _make_calls()
    else:
        asyncio.run(with_aiohttp(f"{sys.argv[1]}/{n}" for n in range(int(sys.argv[2]))))
