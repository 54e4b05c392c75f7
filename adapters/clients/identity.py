"""Which requests are the same request."""

import re
from functools import lru_cache
from hashlib import blake2b

from retryledger.adapters.clients import bodies
from retryledger.adapters.clients.checkpoint import Outgoing

# One customer's bad key must not hold another's identical request. Signatures, and the steps of
# a handshake, differ at each try, so only the schemes whose value stays the same are used.
_STEADY_SCHEMES = ("bearer ", "basic ", "token ")
# Not every key or token: an idempotency key or a CSRF token may be new at each try.
_CREDENTIAL = re.compile(
    r"(api|auth|access|private|subscription|functions|vault|security)[-_]?(key|token)$"
)
_WANTED = {
    "authorization",
    "content-length",
    "content-range",
    "content-type",
    "range",
    "x-stainless-retry-count",
}


@lru_cache(maxsize=256)
def _is_wanted(name: str) -> bool:
    return name in _WANTED or _CREDENTIAL.search(name) is not None


def identify(kind: str, url: str, request: Outgoing, *, with_body: bool) -> tuple[str, bool]:
    """The request's digest, and whether an SDK has marked it as a retry of its own.

    Every healthy call pays for this, so it makes one pass over the headers and hashes once.
    """
    body = (request.body or b"") if with_body else b""
    size: object = len(body)
    body = bodies.ends(body)
    telling, is_sdk_retry = [], False
    for name, value in request.headers:
        if not _is_wanted(name := name.lower()):
            continue
        if name == "content-type":
            if "boundary=" in value:  # it is new at each try
                body = body.replace(value.partition("boundary=")[2].encode(errors="replace"), b"")
        elif name == "content-length":
            size = value if with_body else size
        elif name == "x-stainless-retry-count":
            is_sdk_retry = value != "0"
        elif name != "authorization" or value.lower().startswith(_STEADY_SCHEMES):
            telling.append(f"{name}:{value}")
    told = sorted(telling) if telling else ""
    text = f"guarded\n{kind}\n{request.method}\n{url}\n{size}\n{told}\0"
    found = blake2b(text.encode("utf-8", "surrogatepass") + body, digest_size=16)
    return found.hexdigest(), is_sdk_retry
