"""Limits that requests share: those of a host, of a URL and of an endpoint.

All three have the same rules, and differ only in which requests they count together.
standing.py does the counting.
"""

import re
from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, Annotated, Any, Literal, NamedTuple, Self

from pydantic import BeforeValidator, model_validator

from retryledger.domain.errors import InvalidInput
from retryledger.domain.masking import mask
from retryledger.domain.settings import OFF, OptionalCount, Positive, Seconds, Settings
from retryledger.domain.time import seconds
from retryledger.domain.urls import digest

Scope = Literal["host", "url", "endpoint"]


class Rate(NamedTuple):
    """At most so many requests in any stretch of so many seconds."""

    most: int
    period: float

    @classmethod
    def parse(cls, text: str) -> "Rate":
        """Read "60/1m", or "60/m"."""
        found = re.fullmatch(r" *([0-9]{1,12}) */ *([0-9]?)(.*[a-zA-Z]) *", text)
        with suppress(InvalidInput):
            if found and int(found[1]) and (period := seconds((found[2] or "1") + found[3])):
                return cls(int(found[1]), period)
        raise InvalidInput(f'{text!r} is not a rate; write a count and a period, such as "60/1m"')


def _rate(given: object) -> str | None:
    if str(given).lower() in OFF:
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

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if "circuit_open" in self.changed() and not self.circuit_failures:
            raise ValueError("`circuit_open` needs `circuit_failures` to say when it opens")
        return self

    @cached_property
    def quota(self) -> Rate | None:
        return Rate.parse(self.rate) if self.rate else None


NO_LIMITS = HostLimits.defaults()


class Limit(NamedTuple):
    id: str
    """A digest, so that a limit can outlast the purge of its name."""
    scope: Scope
    kind: str | None
    name: str
    rules: HostLimits


@lru_cache(maxsize=4096)
def _host_id(name: str) -> str:
    return digest("host", name)


def of_host(name: str, rules: HostLimits) -> Limit:
    """Hosts with the same `name` are counted together."""
    return Limit(_host_id(name), "host", None, name, rules)


def of_url(kind: str, url: str, budget: int) -> Limit:
    """A kind's daily budget for a URL, which all of the kind's jobs for that URL share."""
    return Limit(digest(kind, url), "url", kind, url, _rules(rate=f"{budget}/1d"))


def endpoint_of(url: str) -> str:
    return mask(url.partition("?")[0], None)


def of_endpoint(kind: str, method: str, endpoint: str, failures: int, open_for: float) -> Limit:
    """The circuit of one method and URL, whatever the query and the body."""
    rules = _rules(circuit_failures=failures, circuit_open=open_for)
    return Limit(digest("endpoint", kind, method, endpoint), "endpoint", kind, endpoint, rules)


@lru_cache(maxsize=256)
def _rules(**settings: Any) -> HostLimits:
    return HostLimits(hold_on_none_remaining=False, **settings)


def host_pattern(name: str) -> str:
    """Check a key of the `hosts` table."""
    found = re.fullmatch(r"(\*|(?:\*\.)?[\w.-]+|\[[0-9A-Fa-f:.]+\])(?::([0-9]{1,5}))?", name)
    if not found or not 0 < int(found[2] or 1) < 65_536:
        raise ValueError("name a host as `api.example`, `api.example:8443`, `*.example` or `*`")
    return name


class HostTable:
    """Finds a host's limit in a time that does not depend on how many entries there are."""

    def __init__(self, entries: Mapping[str, HostLimits]) -> None:
        self._entries: dict[tuple[str, int | None], Limit] = {}
        for name, rules in entries.items():
            if _split(name) in self._entries:
                raise InvalidInput(f"hosts: {name} has a second entry in another spelling")
            self._entries[_split(name)] = of_host(name.lower(), rules)

    def limit(self, address: str) -> Limit:
        """That of the most specific entry that covers `host:port`. Entries are never combined."""
        host, port = _split(address)
        if exact := self._entry(host, port):
            return exact
        name = host if port in (None, 80, 443) else f"{host}:{port}"
        labels = host.split(".")
        for start in range(1, len(labels) + 1):
            if wild := self._entry(".".join(["*", *labels[start:]]), port):
                return of_host(name, wild.rules)
        return of_host(name, NO_LIMITS)

    def _entry(self, host: str, port: int | None) -> Limit | None:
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
