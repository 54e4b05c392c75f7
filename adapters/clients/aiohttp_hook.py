"""aiohttp: the innermost middleware, which also sees the session's own silent resend."""

import errno
import inspect
from collections.abc import Callable
from functools import wraps
from types import ModuleType, SimpleNamespace
from typing import Any

from retryledger.adapters.clients import bodies
from retryledger.adapters.clients.exchange import (
    Checkpoint,
    Copy,
    Exchange,
    Finder,
    Headers,
    error_class,
)

Send = Callable[[Any], Any]


def install(session: Any, library: ModuleType, checkpoint: Checkpoint) -> None:
    def middleware(request: Any, send: Send) -> Any:
        return checkpoint.send_async(_Aiohttp(library, send, request))

    def request(*args: Any, **options: Any) -> Any:
        return type(session)._request(session, *args, **_with(middleware, session, options))

    vars(session)["_request"] = request


def install_everywhere(library: ModuleType, find: Finder) -> None:
    if not hasattr(library, "ClientMiddlewareType"):
        raise ImportError("it needs version 3.12 or later")
    unguarded = library.ClientSession._request

    def middleware(request: Any, send: Send) -> Any:
        if checkpoint := find():
            return checkpoint.send_async(_Aiohttp(library, send, request))
        return send(request)

    @wraps(unguarded)
    def request(session: Any, *args: Any, **options: Any) -> Any:
        return unguarded(session, *args, **_with(middleware, session, options))

    library.ClientSession._request = request


def _with(middleware: object, session: Any, options: dict[str, Any]) -> dict[str, Any]:
    """A request's own middlewares replace the session's."""
    own = options.get("middlewares")
    options["middlewares"] = (*((session._middlewares or ()) if own is None else own), middleware)
    return options


class _Aiohttp(Exchange):
    def __init__(self, library: ModuleType, send: Send, request: Any) -> None:
        self._library = library
        self._send = send
        self.original = request
        self.method = request.method
        self.url = str(request.url)

    def headers(self) -> Headers:
        return list(self.original.headers.items())

    def body(self) -> bytes | None:
        return _body(self.original.body)

    def send(self) -> Any:
        return self._send(self.original)

    async def copy(self, response: Any) -> Copy:
        body = await response.read()
        decoded = self.original.session.auto_decompress
        return Copy.of(response.status, response.headers.items(), body, decoded=decoded)

    def response(self, copy: Copy) -> Any:
        """aiohttp has no public way to make a response, so this does as its test doubles do."""
        from multidict import CIMultiDict, CIMultiDictProxy

        request, loop = self.original, self.original.loop
        options = {
            "request_info": request.request_info,
            "traces": [],
            "loop": loop,
            "session": request.session,
            "stream_writer": SimpleNamespace(output_size=0),
        }
        _, _, *wanted = inspect.signature(self._library.ClientResponse).parameters
        made = request.response_class(
            request.method, request.url, **{name: options.get(name) for name in wanted}
        )
        made.version, made.status, made.reason = request.version, copy.status, copy.reason
        made._headers = CIMultiDictProxy(CIMultiDict(copy.headers))
        made._raw_headers = tuple(
            (name.encode(), value.encode(errors="surrogateescape")) for name, value in copy.headers
        )
        return self.restore(made, copy)

    def restore(self, response: Any, copy: Copy) -> Any:
        from aiohttp.base_protocol import BaseProtocol

        loop, room = self.original.loop, len(copy.body) + 1
        response.content = self._library.StreamReader(BaseProtocol(loop), room, loop=loop)
        response.content.feed_data(copy.body)
        response.content.feed_eof()
        return response

    def error(self, name: str, message: str) -> Exception | None:
        library = self._library
        found: Any = error_class(name, library)
        args: tuple[object, ...]
        if found and issubclass(found, library.ClientConnectorError):
            args = (self.original.connection_key, OSError(errno.ECONNREFUSED, message))
        elif found and issubclass(found, library.ClientConnectionError):
            args = (errno.ECONNRESET, message) if found is library.ClientOSError else (message,)
        else:
            return None
        error: Exception = found(*args)
        return error


def _body(payload: Any) -> bytes | None:
    if not hasattr(payload, "boundary"):
        return bodies.of_value(getattr(payload, "_value", payload))
    named = ((part.headers.get("Content-Disposition", ""), _body(part)) for part, *_ in payload)
    values = [value for pair in named for value in pair]
    return None if None in values else bodies.of_parts(values)
