"""Which URLs are the same, and which belong to one host or route."""

import hashlib
import re
from collections.abc import Collection
from functools import lru_cache
from urllib.parse import quote, unquote, unquote_plus

_ORIGIN = re.compile(r"([A-Za-z][A-Za-z0-9+.-]*)://([^/?#]*)")
_PARTS = re.compile(rf"(?:{_ORIGIN.pattern})?([^?#]*)(?:\?([^#]*))?", re.S)
_HOST_PORT = re.compile(r"(.*?)(?::([0-9]{0,5}))?", re.S)
_DEFAULT_PORTS = {"http": 80, "https": 443}
_NEEDS_ENCODING = re.compile(r"%[0-9A-Fa-f]{2}|[^A-Za-z0-9._~:/?@!$&'()*+,;=%\[\]|-]")
_is_normal = re.compile(
    r"https?://[a-z0-9.-]+(?::(?!80/|443/|0)[0-9]{1,5})?/[A-Za-z0-9._~:/?@!$&'()*+,;=\[\]|-]*"
).fullmatch
_UNRESERVED = re.compile(r"[A-Za-z0-9._~-]")

_ID_SEGMENT = (
    r"(?:[0-9]+|[^/]*[-_:=,~][0-9]+|[^/]*[0-9]{3}[^/]*"  # 42, order-7, INV2024x
    r"|[0-9a-fA-F-]{8,}"  # a hash or a UUID
    r"|(?:[^v/][^/]*|v[^0-9/][^/]*)?[0-9][A-Za-z]+[0-9][^/]*"  # cus_9s6XKz, and not v1beta1
    r"|[^/]{15,}[0-9][^/]*|[^/]{7,}[0-9][^/]{7,}|[^/]*[0-9][^/]{15,}"  # long, with a digit
    r"|[^/]{200,}|[^/]*(?:@|\*\*\*|\ufffd)[^/]*)"  # an e-mail address, a masked secret, or bytes
    r"(?:\.[a-z]{2,5})?"
)
"""One whole segment of a path that names a thing, not a kind of thing, once it is decoded."""
ID = "{id}"
_LONGEST_WORD = 200  # as in the pattern, which Python would be slow to run on more


def digest(*parts: str | bytes, length: int = 32) -> str:
    """A stable name for these values. Lengths are hashed too, so ("ab", "c") != ("a", "bc")."""
    found = hashlib.sha256()
    for part in parts:
        data = part if isinstance(part, bytes) else part.encode("utf-8", "surrogatepass")
        found.update(b"%d:%b" % (len(data), data))
    return found.hexdigest()[:length]


def normalise(
    url: str,
    *,
    drop_query: bool = False,
    drop_params: Collection[str] = (),
    fold_slash: bool = False,
) -> str:
    """One spelling for URLs that mean the same (RFC 3986, 6.2). Bare paths work too.

    The options change meaning, so they are off unless asked for.
    """
    if not (drop_query or drop_params or fold_slash) and _is_normal(url):
        return url
    scheme, authority, path, query = _split(url.strip())
    origin = ""
    if scheme:
        origin, path = _origin(scheme, authority), path or "/"
    if fold_slash:
        path = path.rstrip("/") or path[:1]
    if query is not None and drop_params:
        kept = (p for p in query.split("&") if unquote_plus(p.partition("=")[0]) not in drop_params)
        query = "&".join(kept) or None
    tail = "" if query is None or drop_query else f"?{_encode(query)}"
    return origin + _encode(path) + tail


def route(url: str) -> str:
    """A normalised URL or path with its ids folded, and no login or query: `/orders/{id}`."""
    scheme, authority, path, _ = _split(url)
    first, *segments = path.split("/")
    origin = scheme and f"{scheme}://{authority.rpartition('@')[2]}"
    return origin + "/".join((first, *map(_folded, segments)))


@lru_cache(maxsize=1024)
def _folded(segment: str) -> str:
    text = unquote(segment).replace("/", "|")  # the digits of an escape are none of the word's
    is_id = len(text) >= _LONGEST_WORD or re.fullmatch(_ID_SEGMENT, text)
    return ID if is_id else segment


def _origin(scheme: str, authority: str) -> str:
    user, at, address = authority.rpartition("@")
    return f"{scheme}://{_encode(user) if user else ''}{at}{_normal_address(scheme, address)}"


@lru_cache(maxsize=4096)
def _normal_address(scheme: str, address: str) -> str:
    host, port = _host_port(address)
    shown = "" if port in (None, _DEFAULT_PORTS.get(scheme)) else f":{port}"
    return (_encode(host) if host.isascii() else host) + shown


def host_of(url: str, *, with_default_port: bool = False) -> str:
    """The host, with its port if that is not the scheme's own. Empty for a bare path."""
    origin = _ORIGIN.match(url)
    return _host_at(origin[1], origin[2], with_default_port) if origin else ""


@lru_cache(maxsize=4096)
def _host_at(scheme: str, authority: str, with_default_port: bool) -> str:
    host, port = _host_port(authority.rpartition("@")[2])
    default = _DEFAULT_PORTS.get(scheme.lower())
    port = default if port is None else port
    return host if port is None or (port == default and not with_default_port) else f"{host}:{port}"


def host_matches(name: str, host: str) -> bool:
    """Whether a user's name for a host covers `host:port`. No port in the name means any."""
    wanted, wanted_port = _host_port(name)
    actual, port = _host_port(host)
    return wanted == actual and wanted_port in (None, port)


def _split(url: str) -> tuple[str, str, str, str | None]:
    found = _PARTS.match(url)
    assert found  # every part of the pattern is optional
    return (found[1] or "").lower(), found[2] or "", found[3], found[4]


@lru_cache(maxsize=4096)
def _host_port(address: str) -> tuple[str, int | None]:
    found = _HOST_PORT.fullmatch(address)
    assert found
    return found[1].lower(), int(found[2]) if found[2] else None


def _encode(text: str) -> str:
    return _NEEDS_ENCODING.sub(_encode_one, text)


def _encode_one(found: re.Match[str]) -> str:
    if len(found[0]) == 1:
        return quote(found[0], safe="", errors="surrogatepass")
    plain = chr(int(found[0][1:], 16))
    return plain if _UNRESERVED.match(plain) else found[0].upper()
