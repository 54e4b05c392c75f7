"""One real request, as every hook presents it to its guard."""

import io
import os
import stat
from collections.abc import Awaitable, Callable, Iterable, Mapping
from http import HTTPStatus
from types import ModuleType
from typing import Any, NamedTuple, Protocol

Headers = list[tuple[str, str]]
Send = Callable[..., Any]


class Copy(NamedTuple):
    """A whole response, from which a hook can make its client's own kind."""

    status: int
    headers: Headers
    body: bytes

    @classmethod
    def of(cls, status: int, headers: Iterable[Any], body: bytes, decoded: bool = False) -> "Copy":
        dropped = ("content-length", "transfer-encoding", "content-encoding" if decoded else "")
        kept = [(name, value) for name, value in as_text(headers) if name.lower() not in dropped]
        return cls(status, [*kept, ("Content-Length", str(len(body)))], body)

    @property
    def reason(self) -> str:
        return next((each.phrase for each in HTTPStatus if each == self.status), "")


class Intercepted:
    """Only the method and the URL are read for a healthy call. The rest is read on demand.

    request: the client's own object, which a user's `key` function is given.
    send: returns the client's response, or an awaitable of it.
    via: what carries the request, if the request does not name its proxy.
    """

    obeys_retry_after = False
    """The client would sleep for any Retry-After, unknown to its program."""
    held: Any = None
    """The `Held` that says why it was not sent."""

    def __init__(self, library: ModuleType, request: Any, send: Send, via: Any = None) -> None:
        self.library = library
        self.request = request
        self.send = send
        self.via = via
        self.method: str = request.method
        self.url = str(request.url)

    def headers(self) -> Headers:
        return as_text(self.request.headers.items())

    def body(self) -> bytes | None:
        """The body or a stand-in for it. None if it is a stream, which only the client may read."""
        return peek(self.request.body)

    def proxy(self) -> object:
        """Something whose text tells one proxy from another, if the request goes through one."""
        return getattr(self.request, "proxy", None)

    def head(self, response: Any) -> tuple[int, Mapping[str, str]]:
        """The status and headers."""
        return response.status, response.headers

    def copy(self, response: Any) -> Any:
        """A Copy, or an awaitable of one. This uses the response up."""
        raise NotImplementedError

    def restore(self, response: Any, copy: Copy) -> Any:
        """The response that was copied, as if it had not been read."""
        return self.response(copy)

    def response(self, copy: Copy) -> Any:
        raise NotImplementedError

    def error(self, name: str, message: str) -> Exception | None:
        """The client's own error that `replies.of_error` gave this name, if it has one."""
        raise NotImplementedError

    async def discard(self, response: Any) -> None:
        response.close()


class Checkpoint(Protocol):
    """A guard, as its hook sees it. It returns or raises just what `Intercepted.send` would."""

    def send(self, intercepted: Intercepted) -> Any: ...

    def send_async(self, intercepted: Intercepted) -> Awaitable[Any]: ...


def as_text(headers: Iterable[Any]) -> Headers:
    def text(value: object) -> str:
        return value.decode("latin-1") if isinstance(value, bytes) else str(value)

    return [(text(name), text(value)) for name, value in headers]


def peek(body: Any) -> bytes | None:
    """What tells one upload from another, found without reading or moving any stream."""
    body = getattr(body, "_file", body)  # asked for its number, a spooled file moves to disk
    try:
        if isinstance(body, io.BytesIO | io.StringIO):
            body = body.getvalue()
        if isinstance(body, str):
            return body.encode("utf-8", "surrogatepass")
        if isinstance(body, bytes | bytearray | memoryview | None):
            return bytes(body or b"")
        file = os.fstat(body.fileno())
    except (AttributeError, OSError, TypeError, ValueError):
        return None
    is_on_disk = stat.S_ISREG(file.st_mode)
    return f"file {file.st_ino} {file.st_size} {file.st_mtime_ns}".encode() if is_on_disk else None


def peek_at_form(parts: Iterable[tuple[object, bytes | None]]) -> bytes | None:
    """A stand-in for a multipart form, given the heading of each part and a peek at it."""
    found: list[bytes] = []
    for heading, content in parts:
        if content is None:
            return None
        found += repr(heading).encode(), content
    return b"\0".join(found)


def error_class(name: str, base: Any, *modules: object) -> Any:
    """The subclass of `base` that one of the modules has under this name, if there is one."""
    found = (getattr(module, name, None) for module in modules)
    return next((each for each in found if isinstance(each, type) and issubclass(each, base)), None)
