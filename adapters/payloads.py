"""Payloads and results as they are kept beside the events: a line of JSON, then the bytes."""

import json
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from pydantic_core import from_json, to_json

from retryledger.domain.urls import digest, normalise


@dataclass(frozen=True, repr=False)
class Payload:
    """What a caller asked to send, secrets and all."""

    url: str
    body: bytes | None = None
    content_type: str | None = None
    method: str | None = None
    """In place of the kind's."""
    headers: Mapping[str, str] = field(default_factory=dict, hash=False)
    """The job's own, by lower-case name. They go on top of the kind's."""
    tracing: Mapping[str, str] = field(default_factory=dict, hash=False, compare=False)
    """The caller's trace headers, which are sent but do not make it another request."""

    @cached_property
    def ref(self) -> str:
        """The same for the same request, which is how the domain tells a new payload."""
        parts: list[str | bytes] = [normalise(self.url)]
        if self.body is not None:
            parts += [self.content_type or "", self.body]
        if self.method or self.headers:  # otherwise it is as in format 1, which had neither
            parts.append(to_json([self.method, sorted(self.headers.items())]))
        return digest(*parts)

    def dump(self) -> bytes:
        head: dict[str, object] = {"url": self.url}
        if self.content_type is not None:
            head["content_type"] = self.content_type
        if self.body == b"":  # which is not the same as having none
            head["body"] = True
        if self.method or self.headers:
            head |= {"method": self.method, "headers": self.headers}
        if self.tracing:
            head["tracing"] = self.tracing
        return _joined(head, self.body or b"")

    @classmethod
    def load(cls, data: bytes) -> "Payload":
        head, body = _split(data)
        return cls(
            head["url"],
            body if body or head.get("body") else None,
            head.get("content_type"),
            head.get("method"),
            head.get("headers", {}),
            head.get("tracing", {}),
        )


@dataclass(frozen=True)
class Result:
    """A reply as the server sent it, after decompression."""

    status: int
    headers: Mapping[str, str]
    """Only content-type, etag, last-modified, link and location are kept. A failure also keeps
    those about retries, rate limits, authentication and request ids."""
    body: bytes = field(repr=False)
    url: str | None = field(default=None, repr=False)
    """Where it came from, after any redirects. None for a result that was stored in format 1."""
    complete: bool = True
    """False if `body` is only as much as could be read, or the first 64 KiB of a failure."""

    @property
    def text(self) -> str:
        import httpx  # slow to import, and few programs that read a ledger need it

        headers = {b"content-type": self.headers.get("content-type", "").encode()}
        return httpx.Response(self.status, headers=headers, content=self.body).text

    def json(self) -> Any:
        return json.loads(self.body)


def dump_result(result: Result) -> bytes:
    """It begins with a checksum of the rest. A payload needs none, since its name is a digest."""
    head = {"status": result.status, "headers": result.headers, "url": result.url}
    data = _joined(head if result.complete else head | {"complete": False}, result.body)
    return b"%08x%b" % (zlib.crc32(data), data)


def load_result(data: bytes) -> Result:
    """Raises ValueError if it is damaged."""
    if not data.startswith(b"{"):  # before format 3 there was no checksum
        checksum, data = data[:8], data[8:]
        if checksum != b"%08x" % zlib.crc32(data):
            raise ValueError("the stored reply does not match its checksum")
    head, body = _split(data)
    return Result(
        head["status"], head["headers"], body, head.get("url"), head.get("complete", True)
    )


def result_head(data: bytes | None) -> Result | None:
    """A stored result without its body. None if it was erased or is damaged."""
    try:
        return None if data is None else replace(load_result(data), body=b"")
    except (ValueError, LookupError, TypeError):
        return None


def _joined(head: Mapping[str, object], body: bytes) -> bytes:
    return to_json(head) + b"\n" + body


def _split(data: bytes) -> tuple[dict[str, Any], bytes]:
    head, _, body = data.partition(b"\n")
    return from_json(head), body
