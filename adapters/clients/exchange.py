"""One real request, as every hook presents it to its guard."""

from collections.abc import Callable, Iterable, Mapping
from contextvars import ContextVar
from http import HTTPStatus
from typing import Any, NamedTuple, Protocol

Headers = Iterable[tuple[str, str]]

_FRAMING = ("content-length", "transfer-encoding")


class Copy(NamedTuple):
    """A whole response, from which a hook can make its client's own kind."""

    status: int
    headers: list[tuple[str, str]]
    body: bytes

    @classmethod
    def of(cls, status: int, headers: Headers, body: bytes, *, decoded: bool = False) -> "Copy":
        dropped = (*_FRAMING, "content-encoding") if decoded else _FRAMING
        kept = [(name, value) for name, value in headers if name.lower() not in dropped]
        return cls(status, [*kept, ("Content-Length", str(len(body)))], body)

    @property
    def reason(self) -> str:
        return next((each.phrase for each in HTTPStatus if each == self.status), "")


class Held(Protocol):
    """Why a guard did not send a request."""

    @property
    def retry_after(self) -> str: ...

    def as_error(self, error: Exception) -> Exception:
        """The same error, which is now a NotDue too."""


class Exchange:
    """Only the method and the URL are read for a healthy call. The rest is read on demand."""

    method: str
    url: str
    original: Any
    """The client's own request object, for the user's `key` function."""
    held: Held | None = None
    obeys_retry_after = False
    """The client would sleep for any Retry-After, unknown to its program."""

    def headers(self) -> Headers:
        raise NotImplementedError

    def body(self) -> bytes | None:
        """The body or a stand-in for it. None if it is a stream, which only the client may read."""
        raise NotImplementedError

    def send(self) -> Any:
        """The client's response, or an awaitable of it."""
        raise NotImplementedError

    def head(self, response: Any) -> tuple[int, Mapping[str, str]]:
        """The status and headers."""
        return response.status, response.headers

    def copy(self, response: Any) -> Any:
        """A Copy, or an awaitable of one. This uses the response up."""
        raise NotImplementedError

    def restore(self, response: Any, copy: Copy) -> Any:
        """The response that was copied, as if it had not been read."""
        return self.response(copy)

    async def discard(self, response: Any) -> None:
        response.close()

    def response(self, copy: Copy) -> Any:
        raise NotImplementedError

    def error(self, name: str, message: str) -> Exception | None:
        """The client's own error that `replies.of_error` gave this name, if it has one."""
        raise NotImplementedError


class Checkpoint(Protocol):
    """A guard, as its hook sees it. It returns or raises just what `Exchange.send` would."""

    def send(self, exchange: Exchange) -> Any: ...

    async def send_async(self, exchange: Exchange) -> Any: ...


class Outer:
    """Marks the time in which a guard sends, so that no hook beneath counts the request again.

    A task that is born then inherits the mark, so the mark itself has to say when it is over.
    """

    _current: ContextVar["Outer | None"] = ContextVar("retryledger_outer", default=None)
    is_over = False

    def __enter__(self) -> None:
        self._current.set(self)

    def __exit__(self, *_: object) -> None:
        self.is_over = True

    @classmethod
    def is_sending(cls) -> bool:
        mark = cls._current.get()
        return mark is not None and not mark.is_over


Finder = Callable[[], Checkpoint | None]
"""Gives a hook that covers a whole library its guard, or None if the call is to be left alone."""


def text(value: object) -> str:
    return value.decode("latin-1") if isinstance(value, bytes) else str(value)


def error_class(name: str, *modules: object) -> type[Exception] | None:
    for module in modules:
        found = getattr(module, name, None)
        if isinstance(found, type) and issubclass(found, Exception):
            return found
    return None
