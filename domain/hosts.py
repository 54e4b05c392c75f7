"""The limits that a user sets on hosts, and which entry covers which host."""

import re
from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

from pydantic import BeforeValidator

from retryledger.domain.policy import OptionalCount, Positive
from retryledger.domain.quotas import Rate
from retryledger.domain.settings import Settings
from retryledger.domain.time import Seconds

_PATTERN = re.compile(r"(\*|(?:\*\.)?[\w.-]+|\[[0-9A-Fa-f:.]+\])(?::([0-9]{1,5}))?")


def _rate(given: object) -> str | None:
    if given is None or given is False:
        return None
    Rate.parse(str(given))
    return str(given)


class HostLimits(Settings):
    """docs/how-to/quotas.md explains each setting."""

    rate: Annotated[str | None, BeforeValidator(_rate)] = None
    """At most this many requests in any such period, written as "60/1m"."""
    min_interval: Seconds = 0
    """The least time between the starts of two requests."""
    max_in_flight: OptionalCount = None
    circuit_failures: OptionalCount = None
    """This many timeouts, connection errors, 5xx or 429 in a row open the host's circuit."""
    circuit_open: Positive = 300
    """How long it stays open before one probe may go."""
    hold_on_retry_after: bool = False
    """One job's Retry-After holds every job for the host."""
    hold_on_none_remaining: bool = True
    """A reply which says that the host's own rate limit is used up holds every job for it."""

    if TYPE_CHECKING:

        def __init__(self, **settings: Any) -> None: ...

    @cached_property
    def quota(self) -> Rate | None:
        return Rate.parse(self.rate) if self.rate else None


NO_LIMITS = HostLimits()


def host_pattern(name: str) -> str:
    """Check a key of the `hosts` table."""
    if not _PATTERN.fullmatch(name):
        raise ValueError("name a host as `api.example`, `api.example:8443`, `*.example` or `*`")
    return name.lower()


class Limited(NamedTuple):
    name: str
    """What is counted together: hosts with the same name share their limits."""
    limits: HostLimits


class HostTable:
    """Finds a host's limits in a time that does not depend on how many entries there are."""

    def __init__(self, entries: Mapping[str, HostLimits]) -> None:
        self._entries = {_split(name): Limited(name, limits) for name, limits in entries.items()}

    def find(self, address: str) -> Limited:
        """The most specific entry that covers `host:port`. Entries are never combined."""
        host, port = _split(address)
        if exact := self._entry(host, port):
            return exact
        name = host if port in (None, 80, 443) else f"{host}:{port}"
        labels = host.split(".")
        for start in range(1, len(labels) + 1):
            if wild := self._entry(".".join(["*", *labels[start:]]), port):
                return Limited(name, wild.limits)
        return Limited(name, NO_LIMITS)

    def _entry(self, host: str, port: int | None) -> Limited | None:
        return self._entries.get((host, port)) or self._entries.get((host, None))


@lru_cache(maxsize=8192)
def _split(address: str) -> tuple[str, int | None]:
    """The port, and the host in the one spelling that DNS would look up."""
    host, _, port = address.rpartition(":")
    if not (host and port.isdecimal()):
        host, port = address, ""
    if not host.isascii():
        with suppress(UnicodeError):
            host = host.encode("idna").decode()
    return host.lower().removesuffix("."), int(port) if port else None
