"""The httpx client that a worker uses unless it is given one."""

import socket
import ssl
from functools import cache
from typing import Any

import httpx
from aiohttp.abc import AbstractResolver, ResolveResult

from retryledger.adapters.http.address_guard import Guard


@cache
def tls_context() -> ssl.SSLContext:
    """Slow the first time: call it off the event loop."""
    return httpx.create_ssl_context()


class GuardedResolver(AbstractResolver):
    """The connector dials only what this returns, so a name cannot change after its check."""

    def __init__(self, guard: Guard, inner: AbstractResolver) -> None:
        self._guard = guard
        self._inner = inner

    async def resolve(
        self, host: str, port: int = 0, family: socket.AddressFamily = socket.AF_INET
    ) -> list[ResolveResult]:
        found = await self._inner.resolve(host, port, family)
        for address in found:
            self._guard.check(address["host"])
        return found

    async def close(self) -> None:
        await self._inner.close()


class _NoCookies(httpx.Cookies):
    def extract_cookies(self, response: httpx.Response) -> None:
        """One job's cookies must not travel with another's request."""


class _Client(httpx.AsyncClient):
    cookies: Any = _NoCookies()


def default_client(transport: httpx.AsyncBaseTransport) -> httpx.AsyncClient:
    return _Client(transport=transport, trust_env=False, timeout=None)
