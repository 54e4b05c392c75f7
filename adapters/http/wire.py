"""What was seen of one request on its connection, for when the client gives no response.

It answers two questions: did the server send a status after all, and if not, was the failure ours?
"""

import errno
import os
import re
import time
from collections.abc import Iterator
from typing import Any, Literal

import aiohttp
import httpx

from retryledger.adapters.http.address_guard import Guard, Refused

_LONGEST_HEAD = 65_536
# A closed connection shows itself within a round trip. One that lasted longer was being served.
_STALE_WITHIN = 2.0
_HEAD = re.compile(rb"(?i)(?:\A|\n\r?\n)\s*HTTP/[0-9.]+[ \t]+([2-9][0-9]{2})(?![0-9])[^\n]*\n?")
_HEADER = re.compile(rb"^([!-9;-~]+)[ \t]*:[ \t]*([^\r\n]*?)[ \t]*\r?\n", re.M)
_SHORTAGES = (errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOMEM, errno.ENETDOWN)
_DROPPED = (httpx.NetworkError, httpx.RemoteProtocolError, aiohttp.ClientConnectionError)


class Wire:
    """A request's `trace` extension. httpx's own transport calls it, and ours fills it in."""

    def __init__(self, guard: Guard, *, fresh: bool) -> None:
        self.fresh = fresh
        """The request should go on a new connection."""
        self._guard = guard
        self._connected = self._reused = False
        self._written_at: float | None = None
        self._heard = b""

    async def __call__(self, event: str, info: dict[str, Any]) -> None:
        if event == "connection.connect_tcp.complete":
            self._connected, self._written_at, self._heard = True, None, b""
            stream = info["return_value"]
            try:
                self._guard.check(stream.get_extra_info("server_addr")[0])
            except Refused:
                await stream.aclose()
                raise
        elif event.endswith(".send_request_headers.started"):
            # A proxy's answer to CONNECT is not the server's.
            if info["request"].method != b"CONNECT":
                self.writing(reused=not self._connected)
        elif event.endswith(".receive_response_headers.complete") and self._written_at:
            status = next(part for part in info["return_value"] if isinstance(part, int))
            lines = (b"%b: %b\n" % header for header in info["return_value"][-1])
            self.hear(b"HTTP/1.1 %d\n%b" % (status, b"".join(lines)))

    def writing(self, *, reused: bool) -> None:
        self._reused, self._written_at, self._heard = reused, time.monotonic(), b""

    def hear(self, data: bytes) -> None:
        if len(self._heard) < _LONGEST_HEAD:
            self._heard += data[:_LONGEST_HEAD]

    def head(self, request: httpx.Request) -> httpx.Response | None:
        """The status, with the headers that are legible, of a reply that the client rejected."""
        found = _HEAD.search(self._heard) if self._heard.lstrip()[:5].upper() == b"HTTP/" else None
        if found is None:
            return None
        lines = re.split(rb"(?m)^\r?\n", self._heard[found.end() :], maxsplit=1)[0]
        return httpx.Response(int(found[1]), headers=_HEADER.findall(lines), request=request)

    def may_be_stale(self) -> bool:
        """Whether the request has only just been written to a connection that was kept alive."""
        return self._reused and time.monotonic() - (self._written_at or 0) < _STALE_WITHIN

    def unsent(self, error: BaseException, host: str) -> Literal["local", "stale"] | None:
        """See Reply.unsent."""
        if self._written_at is not None:
            dropped = isinstance(error, _DROPPED) and not self._heard
            return "stale" if dropped and self.may_be_stale() else None
        # For IPv4 this means that the local ports have run out. For IPv6 it may mean no IPv6.
        codes = _SHORTAGES if ":" in host else (*_SHORTAGES, errno.EADDRNOTAVAIL)
        # When each of a name's addresses has failed, only the message keeps their error numbers.
        short = any(
            cause.errno in codes or any(os.strerror(code) in str(cause) for code in _SHORTAGES)
            for cause in _causes(error, set())
            if isinstance(cause, OSError)
        )
        return "local" if short else None


def _causes(error: BaseException | None, seen: set[int]) -> Iterator[BaseException]:
    if error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        grouped = error.exceptions if isinstance(error, BaseExceptionGroup) else ()
        for cause in (error.__cause__, error.__context__, *grouped):
            yield from _causes(cause, seen)
