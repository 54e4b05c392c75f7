"""Which requests are the same request."""

import hashlib
from typing import NamedTuple

from retryledger.adapters.clients.checkpoint import Outgoing

# One customer's bad key must not hold another's identical request. Signatures, and the steps of
# a handshake, differ at each try, so only the schemes whose value stays the same are used.
_STEADY_SCHEMES = ("bearer ", "basic ", "token ")
_TELLING = frozenset({"x-api-key", "api-key", "x-goog-api-key", "range"})
_WANTED = _TELLING | {"authorization", "content-type", "content-length", "x-stainless-retry-count"}
# Hashing all of a large upload would cost as much as sending it, and would stall an event loop.
_END = 64 * 1024


class Identity(NamedTuple):
    digest: str
    is_exact: bool
    """False if the body is a stream, so that only its length tells it from others."""
    is_sdk_retry: bool


def identify(kind: str, url: str, request: Outgoing, *, with_body: bool = True) -> Identity:
    headers = {low: value for name, value in request.headers if (low := name.lower()) in _WANTED}
    body = (request.body or b"") if with_body else b""
    size = len(body) or (headers.get("content-length") if with_body else None) or 0
    if len(body) > 2 * _END:
        body = body[:_END] + body[-_END:]
    text = f"guarded\n{kind}\n{request.method}\n{url}\n{size}\n"
    if headers:
        if boundary := headers.get("content-type", "").partition("boundary=")[2]:
            body = body.replace(boundary.encode(errors="replace"), b"")  # it is new at each try
        text += "".join(f"{name}:{headers[name]}\n" for name in sorted(_TELLING & headers.keys()))
        if headers.get("authorization", "").lower().startswith(_STEADY_SCHEMES):
            text += headers["authorization"]
    found = hashlib.sha256(text.encode("utf-8", "surrogatepass") + b"\0" + body)
    return Identity(
        found.hexdigest()[:32],
        request.body is not None,
        headers.get("x-stainless-retry-count", "0") != "0",
    )
