"""Which URLs and addresses may be sent to."""

import re
import socket
from functools import lru_cache
from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network
from typing import TYPE_CHECKING, NamedTuple

from retryledger.domain.errors import InvalidInput
from retryledger.domain.masking import is_masked
from retryledger.domain.text import storable

if TYPE_CHECKING:
    import httpx

_LONGEST_URL = 16_384
_NAT64 = ip_network("64:ff9b::/96")
# The metadata and host agent addresses of clouds that lie outside the link-local ranges.
_METADATA = tuple(
    map(
        ip_network,
        (
            "fd00:ec2::/32",  # AWS
            "fd20:ce::254",  # Google
            "168.63.129.16",  # Azure
            "100.100.100.200",  # Alibaba
            "fd00:100::100:200",  # Alibaba
            "100.96.0.96",  # Volcengine
            "192.0.0.192",  # Oracle
            "fd00:c1::a9fe:a9fe",  # Oracle
            "fd00:a9fe:a9fe::1",  # Akamai
            "fd00:42::42",  # Scaleway
        ),
    )
)
_METADATA_NAMES = ("metadata.google.internal", "metadata.goog", "metadata.tencentyun.com")
_HOST_NAME = re.compile(rb"(?:[A-Za-z0-9_-]{1,63}\.)*[A-Za-z0-9_-]{1,63}\.?")
_PLAIN_URL = re.compile(
    r"https?://((?:[a-z0-9-]{1,63}\.){0,8}[a-z][a-z0-9-]{0,62}|127\.0\.0\.1)"
    r"(?::(?:[1-9][0-9]{0,3}|[1-5][0-9]{4}))?(?:[/?][\w.~:/?@!$&'()+,;=%-]{0,2000})?",
    re.ASCII,
)


class AddressRefused(InvalidInput):
    """The address is not one that this configuration sends to."""


def host_in(url: str) -> str:
    """The host of a URL that can be sent to. Parsing costs more than storing a job does."""
    plain = isinstance(url, str) and _PLAIN_URL.fullmatch(url)
    return plain[1] if plain else parse_url(url).raw_host.decode()


def parse_url(url: str) -> "httpx.URL":
    """An absolute http or https URL, or an error that says what is wrong with it."""
    if not isinstance(url, str):
        raise InvalidInput(f"a URL must be text, not {type(url).__name__}")
    try:
        if len(url) > _LONGEST_URL:
            raise ValueError(f"it is longer than {_LONGEST_URL:,} characters")
        if not re.match(r"(?i)https?://", url):
            raise ValueError("it must begin with http:// or https://")
        if is_masked(url):
            raise ValueError("its secret is masked; give the full URL")
        parsed = _parsed(url)
        host = parsed.raw_host
        if not (b":" in host or _HOST_NAME.fullmatch(host)):
            raise ValueError("its host is not a valid name" if host else "it has no host")
        if not 0 < (1 if parsed.port is None else parsed.port) < 65_536:
            raise ValueError("its port is out of range")
    except ValueError as error:
        # Where a URL is malformed, a password may lie anywhere before an @.
        shown = storable(re.sub(r"^(\w+://)?.*@", r"\1***@", url, flags=re.S), 120)
        raise InvalidInput(f"cannot send to '{shown}': {error}") from None
    return parsed


def _parsed(url: str) -> "httpx.URL":
    import httpx  # slow to import, and most URLs are plain

    try:
        return httpx.URL(url)
    except (httpx.InvalidURL, UnicodeError) as error:
        # What follows the colon quotes part of the URL.
        raise ValueError(re.split("[:,]", str(error))[0].lower()) from None


class Addresses(NamedTuple):
    """The addresses that a kind's requests may go to."""

    public_only: bool = False
    allow_link_local: bool = False

    def check(self, host: str) -> None:
        """Refuse an address. A name passes, and its addresses are checked once it is resolved."""
        if why := _objection(self, host):
            raise AddressRefused(f"refusing to send to {host}: {why}")


@lru_cache(maxsize=4096)
def _objection(allowed: Addresses, host: str) -> str | None:
    address = _address(host)
    named = host.rstrip(".").lower() in _METADATA_NAMES  # a proxy would resolve these, not we
    metadata = named or (address is not None and any(address in known for known in _METADATA))
    if metadata and not allowed.allow_link_local:
        return "it is a cloud's metadata service (set allow_link_local to permit it)"
    if address is None:
        return None
    if address.is_link_local and not allowed.allow_link_local:
        return "it is a link-local address (set allow_link_local to permit it)"
    special = address.is_multicast or address.is_reserved
    site_local = isinstance(address, IPv6Address) and address.is_site_local
    if allowed.public_only and (special or site_local or not address.is_global):
        return "it is not a public address (set public_only = false to permit it)"
    return None


def _address(host: str) -> IPv4Address | IPv6Address | None:
    """The address that a host stands for without a look-up, however it is spelled."""
    host = host.strip("[]").partition("%")[0].rstrip(".").lower()
    if host == "localhost" or host.endswith(".localhost"):
        return IPv4Address("127.0.0.1")
    try:
        address = ip_address(host if ":" in host else socket.inet_aton(host))
    except (OSError, ValueError):
        return None
    if isinstance(address, IPv4Address):
        return address
    if address in _NAT64:
        return IPv4Address(address.packed[-4:])
    return address.ipv4_mapped or address.sixtofour or address
