"""aiohttp: the innermost middleware, which also sees the session's own silent resend."""

import errno
import inspect
from collections.abc import Callable
from functools import partial, wraps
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


def install(session: Any, library: ModuleType, checkpoint: Checkpoint) -> None:
    # The class's method is looked up each time, since `install_everywhere` may come later.
    def request(session: Any, *args: Any, **options: Any) -> Any:
        return type(session)._request(session, *args, **options)

    vars(session)["_request"] = partial(_beneath(request, library, lambda: checkpoint), session)


def install_everywhere(library: ModuleType, find: Finder) -> None:
    if hasattr(library, "ClientMiddlewareType"):  # from aiohttp 3.12
        session = library.ClientSession
        session._request = _beneath(session._request, library, find)


def _beneath(request: Callable[..., Any], library: ModuleType, find: Finder) -> Callable[..., Any]:
    def middleware(sent: Any, send: Callable[[Any], Any]) -> Any:
        checkpoint = find()
        return checkpoint.send_async(_Aiohttp(library, send, sent)) if checkpoint else send(sent)

    @wraps(request)
    def guarded(session: Any, *args: Any, middlewares: Any = None, **options: Any) -> Any:
        above = (session._middlewares or ()) if middlewares is None else middlewares
        return request(session, *args, middlewares=(*above, middleware), **options)

    return guarded


class _Aiohttp(Exchange):
    def __init__(self, library: ModuleType, send: Callable[[Any], Any], request: Any) -> None:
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
        from aiohttp.base_protocol import BaseProtocol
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
        made.content = self._library.StreamReader(BaseProtocol(loop), 2**20, loop=loop)
        made.content.feed_data(copy.body)
        made.content.feed_eof()
        return made

    def error(self, name: str, message: str) -> Exception | None:
        library = self._library
        found: Any = error_class(name, library)
        if found and issubclass(found, library.ClientConnectorError):
            args = (self.original.connection_key, OSError(errno.ECONNREFUSED, message))
        elif found and issubclass(found, library.ClientConnectionError):
            args = (errno.ECONNRESET, message) if found is library.ClientOSError else (message,)  # type: ignore[assignment]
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
