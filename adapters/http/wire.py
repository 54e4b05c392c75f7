"""What was seen of one request on its connection.

It checks the address that is dialled. If the client then gives no response, it answers two
questions: did the server send a status after all, and if not, was the failure ours?
"""

import errno
import re
import socket
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from typing import Any, Literal

import httpx

from retryledger.adapters.config.addresses import Addresses, AddressRefused

# A closed connection shows itself within a round trip. One that lasted longer was being served.
_STALE_WITHIN = 2.0
_SHORTAGES = (errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOMEM, errno.ENETDOWN)
_SPARE_DESCRIPTORS = 8
_STATUS = re.compile(rb"(?i)(?:\A|\n\r?\n)HTTP/[0-9.]+ ([2-9][0-9]{2})\s")
_RETRY_AFTER = re.compile(rb"(?im)^(retry-after): *([ -~]+)\r?\n")
_MOST_HEARD = 4096


class Wire:
    """A request's `trace` extension. httpx's own transport calls it, and ours fills it in."""

    def __init__(self, addresses: Addresses, host: str, *, fresh: bool) -> None:
        self.host = host
        self.fresh = fresh
        """The request should go on a new connection."""
        self.head: tuple[int, Sequence[tuple[bytes, bytes]]] | None = None
        """The reply's status and headers."""
        self.refused: AddressRefused | None = None
        self.requests = 0
        """More than one if an auth flow sent it again."""
        self._addresses = addresses
        self._heard = b""
        self._connected = self._to_proxy = self._tunnelling = False
        self._reused_at: float | None = None

    def asking(self) -> None:
        """The request goes on a kept-alive connection, unless `dialling` follows."""
        self.requests += 1
        self.head, self._heard, self._reused_at = None, b"", time.monotonic()

    def hear(self, data: bytes) -> None:
        self._heard += data[: _MOST_HEARD - len(self._heard)]

    def response(self, request: httpx.Request) -> httpx.Response | None:
        """What is known of a reply that the client rejected.

        Work that a server has accepted must not be sent again for a flaw in how it said so.
        """
        if self.head:
            return httpx.Response(self.head[0], headers=self.head[1], request=request)
        if self._heard[:5].upper() == b"HTTP/" and (status := _STATUS.search(self._heard)):
            wait = _RETRY_AFTER.findall(self._heard)[:1]
            return httpx.Response(int(status[1]), headers=wait, request=request)
        return None

    def dialling(self, address: str) -> None:
        self._reused_at = None
        try:
            self._addresses.check(address)
        except AddressRefused as refusal:
            self.refused = refusal
            raise

    async def __call__(self, event: str, info: dict[str, Any]) -> None:
        if event == "connection.connect_tcp.started":
            self._to_proxy = info["host"] != self.host  # which is then the one to check
            self._connected = True
        elif event == "connection.connect_tcp.complete" and not self._to_proxy:
            stream = info["return_value"]
            try:
                self.dialling(stream.get_extra_info("server_addr")[0])
            except AddressRefused:
                await stream.aclose()
                raise
        elif event.endswith(".send_request_headers.started"):
            self._tunnelling = info["request"].method == b"CONNECT"
            if not self._tunnelling:
                self.asking()
                self._reused_at = None if self._connected else self._reused_at
        elif event.endswith(".receive_response_headers.complete") and not self._tunnelling:
            status = next(part for part in info["return_value"] if isinstance(part, int))
            self.head = status, info["return_value"][-1]

    def may_be_stale(self) -> bool:
        """Whether the request has only just been written to a connection that was kept alive."""
        return self._reused_at is not None and time.monotonic() - self._reused_at < _STALE_WITHIN

    def unsent(self, error: BaseException) -> Literal["local", "stale"] | None:
        """See Reply.unsent."""
        if isinstance(error, httpx.ConnectError):
            return "local" if self._is_shortage(error) else None
        dropped = isinstance(error, httpx.NetworkError | httpx.RemoteProtocolError)
        return "stale" if dropped and not self._heard and self.may_be_stale() else None

    def _is_shortage(self, error: BaseException) -> bool:
        # For IPv4 this means that the local ports have run out. For IPv6 it may mean no IPv6.
        codes = _SHORTAGES if ":" in self.host else (*_SHORTAGES, errno.EADDRNOTAVAIL)
        if any(getattr(cause, "errno", None) in codes for cause in _causes(error, set())):
            return True
        # The C library may call a name unknown when it had no descriptor to look it up with.
        try:
            with ExitStack() as spare:
                for _ in range(_SPARE_DESCRIPTORS):
                    spare.enter_context(socket.socket())
        except OSError:
            return True
        return False


def _causes(error: BaseException | None, seen: set[int]) -> Iterator[BaseException]:
    if error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        grouped = error.exceptions if isinstance(error, BaseExceptionGroup) else ()
        for cause in (error.__cause__, error.__context__, *grouped):
            yield from _causes(cause, seen)
