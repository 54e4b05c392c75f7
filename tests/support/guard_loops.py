"""A clock to move by hand, and ways to press on a guard."""

import asyncio
from contextlib import suppress
from datetime import UTC, datetime, timedelta

import aiohttp
import httpx
import httpx2
import requests

from retryledger import Config, NotDue, Policy

CLIENTS = ["httpx", "httpx async", "httpx2", "httpx2 async", "requests", "aiohttp"]


class Clock:
    def __init__(self):
        self.now = datetime.now(UTC)

    def __call__(self):
        return self.now

    def wait(self, seconds):
        self.now += timedelta(seconds=seconds)

    def until(self, moment):
        return (moment - self.now).total_seconds()


def settings(hosts=None, kinds=None, **policy):
    """With pauses that take no real time to speak of, and patience for a busy machine."""
    policy = {"slow_gap": 0.001, "refusal_pause": 0, "store_timeout": 20} | policy
    return Config(policy=Policy.of("guard", **policy), hosts=hosts or {}, kinds=kinds or {})


def refusal(call):
    """The NotDue that the call raises, or None if it is made."""
    try:
        call()
    except NotDue as error:
        return error
    return None


def until_held(call, clock):
    """Fail for 70 s, after which the request is held for 7 s."""
    for number in range(8):
        clock.wait(10 if number else 0)
        with suppress(Exception):
            call()


def fail(ledger, name="work", key=None, error=ConnectionResetError):
    """One attempt that fails, unless it is refused."""
    try:
        with ledger.attempt(name, key=key):
            raise error
    except NotDue:
        raise
    except Exception:
        return


def succeed(ledger, name="work", key=None):
    with ledger.attempt(name, key=key):
        pass


def mocked(ledger, answer, **guard):
    """A guarded client whose requests get `answer`, and the list of those that it has sent."""
    sent = []

    def reply(request):
        sent.append(request)
        given = answer(request) if callable(answer) else answer
        status, headers = (given, {}) if isinstance(given, int) else given
        return httpx.Response(status, headers=headers)

    return ledger.guard(httpx.Client(transport=httpx.MockTransport(reply)), **guard), sent


class Caller:
    """One way to call, whichever client it is. `headers` and `body` are the latest response's."""

    def __init__(self, name, ledger):
        self.name, self._runner = name, asyncio.Runner()
        self.client = ledger.guard(self._runner.run(self._make()))

    async def _make(self):
        if self.name in ("requests", "aiohttp"):
            return requests.Session() if self.name == "requests" else aiohttp.ClientSession()
        library = httpx2 if "httpx2" in self.name else httpx
        return (library.AsyncClient if "async" in self.name else library.Client)(verify=False)

    def post(self, url, body=b"x", **options):
        options["content" if "httpx" in self.name else "data"] = body
        if seconds := options.get("timeout"):  # only for the reply, so that the error is certain
            options["timeout"] = {
                "aiohttp": aiohttp.ClientTimeout(sock_read=seconds),
                "requests": (None, seconds),
            }.get(self.name, (None, seconds, None, None))
        if self.name == "aiohttp" or "async" in self.name:
            return self._runner.run(self._post(url, options))
        return self._read(self.client.post(url, **options))

    async def _post(self, url, options):
        response = await self.client.post(url, **options)
        if self.name != "aiohttp":
            return self._read(response)
        async with response:
            self.headers, self.body = response.headers, await response.read()
            return response.status

    def _read(self, response):
        self.headers, self.body = response.headers, response.content
        return response.status_code

    def close(self):
        closing = getattr(self.client, "aclose", None) or self.client.close
        if pending := closing():
            self._runner.run(pending)
        self._runner.close()
