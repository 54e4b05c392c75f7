"""The logs that replay is timed on: the same traffic, as each format writes it."""

import json
from collections.abc import Callable, Iterator
from datetime import UTC, datetime, timedelta
from functools import lru_cache
from http import HTTPStatus
from itertools import count, islice
from os import PathLike
from random import Random
from typing import NamedTuple

URLS = 50_000
LOOPING_URLS = 100
LOOPING_SHARE = 0.02
LINES_A_DAY = 1_000_000
START = datetime(2025, 3, 4, tzinfo=UTC)

_AGENTS = (
    "Mozilla/5.0 (Windows NT 10.0; Win64; x64) AppleWebKit/537.36 (KHTML, like Gecko) "
    "Chrome/131.0.0.0 Safari/537.36",
    "Mozilla/5.0 (X11; Linux x86_64; rv:133.0) Gecko/20100101 Firefox/133.0",
    "python-httpx/0.28.1",
)
_REFERER = "https://shop.example/"
_COLUMNS = ("time", "client", "method", "url", "status", "bytes", "duration", "user_agent")


class Request(NamedTuple):
    micros: int
    """Since the log began."""
    client: str
    method: str
    url: str
    status: int
    size: int
    agent: str
    loop: int | None


def requests(looping_urls: int, every: int) -> Iterator[Request]:
    """Endless traffic, in which every so many requests is the next try of one of the loops."""
    random = Random(8)
    # A fifth of the URLs have a query, which costs more to normalise and mask than a path does.
    urls = [
        f"/search?q=term{n}&page={n % 7}" if n % 5 == 0 else f"/catalog/{n % 97}/item-{n}"
        for n in range(URLS - looping_urls)
    ]
    clients = [f"198.18.{n // 250}.{n % 250 + 1}" for n in range(5000)]
    statuses = [200] * 90 + [304] * 6 + [301, 404, 404, 500]
    for number in count():
        at, size = number * 86_400_000_000 // LINES_A_DAY, int(random.random() * 50_000)
        if number % every == 0:
            job = number // every % looping_urls
            client, url = f"203.0.113.{job + 1}", f"/api/jobs/{job}"
            yield Request(at, client, "POST", url, 503, size, _AGENTS[2], job)
        else:
            pick = random.getrandbits(60)
            client, url = clients[pick % len(clients)], urls[(pick >> 20) % len(urls)]
            status, agent = statuses[(pick >> 40) % len(statuses)], _AGENTS[size % len(_AGENTS)]
            yield Request(at, client, "GET", url, status, size, agent, None)


@lru_cache(maxsize=8)
def _second(second: int, layout: str) -> str:
    return (START + timedelta(seconds=second)).strftime(layout)


def _time(it: Request, layout: str, point: str = "") -> str:
    second, micros = divmod(it.micros, 1_000_000)
    return _second(second, layout) + (point and f"{point}{micros // 1000:03}")


def _uuid(number: int) -> str:
    return f"5b0c7e52-91d4-4a6f-8c13-{number:012x}"


def _combined(it: Request) -> Iterator[str]:
    yield (
        f'{it.client} - - [{_time(it, "%d/%b/%Y:%T %z")}] "{it.method} {it.url} HTTP/1.1" '
        f'{it.status} {it.size} "{_REFERER}" "{it.agent}"'
    )


def _values(it: Request) -> tuple[object, ...]:
    time = _time(it, "%FT%T", ".") + "Z"
    return time, it.client, it.method, it.url, it.status, it.size, it.size / 1e5, it.agent


def _json(it: Request) -> Iterator[str]:
    yield json.dumps(dict(zip(_COLUMNS, _values(it), strict=True)))


def _csv(it: Request) -> Iterator[str]:
    *plain, agent = _values(it)
    yield f'{",".join(map(str, plain))},"{agent}"'


def _celery(it: Request) -> Iterator[str]:
    stamp = f"[{_time(it, '%F %T', ',')}: INFO"
    number = it.micros if it.loop is None else it.loop
    task = f"Task shop.tasks.job_{it.size % 40 if it.loop is None else 0}[{_uuid(number)}]"
    yield f"{stamp}/MainProcess] {task} received"
    if it.status < 500:
        yield f"{stamp}/ForkPoolWorker-2] {task} succeeded in {it.size / 1e5}s: None"
    else:
        yield f"{stamp}/ForkPoolWorker-2] {task} retry: Retry in 432s: ConnectionError('refused')"


def _rails(it: Request) -> Iterator[str]:
    stamp = f"I, [{_time(it, '%FT%T', '.')}000 #7]  INFO -- : [{_uuid(it.micros)}]"
    yield f'{stamp} Started {it.method} "{it.url}" for {it.client} at {_time(it, "%F %T %z")}'
    yield f"{stamp} Processing by CatalogController#show as HTML"
    yield f"{stamp} Completed {it.status} {HTTPStatus(it.status).phrase} in {it.size // 100}ms"


def _application(it: Request) -> Iterator[str]:
    """No line is a request. One in twenty tells of trouble, and a few have a traceback."""
    stamp = _time(it, "%F %T", ",")
    if it.loop is not None:
        yield (
            f"{stamp} ERROR shop.sync Could not reach the warehouse (try {it.micros % 997}): "
            "[Errno 111] Connection refused"
        )
    elif it.status == 500:
        yield f"{stamp} ERROR shop.cart Unexpected error in the cart of session {_uuid(it.size)}"
        yield "Traceback (most recent call last):"
        yield '  File "/srv/shop/cart.py", line 41, in total'
        yield f"KeyError: 'item-{it.size}'"
    elif it.status == 404:
        yield f"{stamp} WARNING shop.stock Item {it.size} is out of stock, and was hidden"
    else:
        yield (
            f"{stamp} INFO shop.orders Order {it.size} of customer {it.client} was priced in "
            f"{it.size % 90} ms, session {_uuid(it.micros)}"
        )


FORMATS: dict[str, Callable[[Request], Iterator[str]]] = {
    "combined": _combined,
    "json": _json,
    "csv": _csv,
    "celery": _celery,
    "rails": _rails,
    "application": _application,
}


def write_log(
    path: str | PathLike[str], lines: int, format: str = "combined", *, one_loop: bool = False
) -> None:
    """50,000 URLs and 2% of the requests in 100 loops, or else one loop. Always the same bytes."""
    traffic = requests(1, 1) if one_loop else requests(LOOPING_URLS, round(1 / LOOPING_SHARE))
    written = (line for request in traffic for line in FORMATS[format](request))
    with open(path, "w", encoding="ascii") as log:
        if format == "csv":
            log.write(",".join(_COLUMNS) + "\n")
        log.writelines(f"{line}\n" for line in islice(written, lines))
