"""Payloads and results as they are kept beside the events: a line of JSON, then the bytes."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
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

    @property
    def ref(self) -> str:
        """The same for the same request, which is how the domain tells a new payload."""
        parts: list[str | bytes] = [normalise(self.url)]
        if self.body is not None:
            parts += [self.content_type or "", self.body]
        if self.method or self.headers:  # otherwise it is as in format 1, which had neither
            parts.append(to_json([self.method, sorted(self.headers.items())]))
        return digest(*parts)

    def dump(self) -> bytes:
        head: dict[str, object] = {
            "url": self.url,
            "content_type": self.content_type,
            "body": self.body is not None,
        }
        if self.method or self.headers:
            head |= {"method": self.method, "headers": self.headers}
        return _joined(head, self.body or b"")

    @classmethod
    def load(cls, data: bytes) -> "Payload":
        head, body = _split(data)
        return cls(
            head["url"],
            body if head["body"] else None,
            head["content_type"],
            head.get("method"),
            head.get("headers", {}),
        )


@dataclass(frozen=True)
class Result:
    """A reply as the server sent it, after decompression."""

    status: int
    headers: Mapping[str, str]
    """Only content-type, etag, last-modified, link and location are kept."""
    body: bytes = field(repr=False)

    @property
    def text(self) -> str:
        charset = self.headers.get("content-type", "").lower().partition("charset=")[2]
        try:
            return self.body.decode(charset.split(";")[0].strip("\"' ") or "utf-8", "replace")
        except (LookupError, ValueError):
            return self.body.decode("utf-8", "replace")

    def json(self) -> Any:
        return json.loads(self.body)


def dump_result(result: Result) -> bytes:
    return _joined({"status": result.status, "headers": result.headers}, result.body)


def load_result(data: bytes) -> Result:
    head, body = _split(data)
    return Result(head["status"], head["headers"], body)


def _joined(head: Mapping[str, object], body: bytes) -> bytes:
    return to_json(head) + b"\n" + body


def _split(data: bytes) -> tuple[dict[str, Any], bytes]:
    head, _, body = data.partition(b"\n")
    return from_json(head), body
