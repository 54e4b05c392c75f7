"""aiohttp: the innermost middleware, which also sees the session's own silent resend.

aiohttp has no public way to give a middleware to a session that exists, or to make a response.
"""

import errno
import inspect
from functools import partial, wraps
from types import ModuleType, SimpleNamespace
from typing import Any

from retryledger.adapters.clients.intercepted import (
    Checkpoint,
    Copy,
    Headers,
    Intercepted,
    Send,
    error_class,
    peek,
    peek_at_form,
)


def install(session: Any, library: ModuleType, checkpoint: Checkpoint) -> None:
    middleware = _middleware(library, checkpoint)

    def request(*args: Any, **options: Any) -> Any:
        return type(session)._request(session, *args, **_with(middleware, session, options))

    vars(session)["_request"] = request


def install_everywhere(library: ModuleType, checkpoint: Checkpoint) -> None:
    middleware, unguarded = _middleware(library, checkpoint), library.ClientSession._request

    @wraps(unguarded)
    async def request(session: Any, *args: Any, **options: Any) -> Any:
        return await unguarded(session, *args, **_with(middleware, session, options))

    library.ClientSession._request = request


def _middleware(library: ModuleType, checkpoint: Checkpoint) -> Send:
    if not hasattr(library, "ClientMiddlewareType"):
        raise ImportError("a guard needs aiohttp 3.12 or later")

    def middleware(request: Any, send: Send) -> Any:
        return checkpoint.send_async(_Aiohttp(library, request, partial(send, request)))

    return middleware


def _with(middleware: Send, session: Any, options: dict[str, Any]) -> dict[str, Any]:
    """A request's own middlewares replace the session's."""
    own = options.get("middlewares")
    options["middlewares"] = (*((session._middlewares or ()) if own is None else own), middleware)
    return options


class _Aiohttp(Intercepted):
    def headers(self) -> Headers:
        """Sending adds some, and a request has to be the same before and after."""
        added = ("Connection", "Proxy-Authorization")
        usual = ("Content-Type", "application/octet-stream")
        return [pair for pair in super().headers() if pair[0] not in added and pair != usual]

    def proxy(self) -> object:
        return self.request.proxy and (str(self.request.proxy), self.request.proxy_auth)

    def body(self) -> bytes | None:
        return _peek(self.request.body)

    async def copy(self, response: Any) -> Copy:
        body, decoded = await response.read(), self.request.session.auto_decompress
        return Copy.of(response.status, response.headers.items(), body, decoded)

    def response(self, copy: Copy) -> Any:
        from multidict import CIMultiDict, CIMultiDictProxy

        request = self.request
        options = {
            "request_info": request.request_info,
            "traces": [],
            "loop": request.loop,
            "session": request.session,
            "stream_writer": SimpleNamespace(output_size=0),
        }
        _, _, *wanted = inspect.signature(self.library.ClientResponse).parameters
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

        loop, room = self.request.loop, len(copy.body) + 1
        response.content = self.library.StreamReader(BaseProtocol(loop), room, loop=loop)
        response.content.feed_data(copy.body)
        response.content.feed_eof()
        return response

    def error(self, name: str, message: str) -> Any:
        library = self.library
        if found := error_class(name, library.ClientConnectorError, library):
            return found(self.request.connection_key, OSError(errno.ECONNREFUSED, message))
        if name == "ClientOSError":
            return library.ClientOSError(errno.ECONNRESET, message)
        found = error_class(name, library.ClientConnectionError, library)
        return found and found(message)


def _peek(payload: Any) -> bytes | None:
    if not hasattr(payload, "boundary"):
        return peek(getattr(payload, "_value", payload))
    return peek_at_form(
        (part.headers.get("Content-Disposition"), _peek(part)) for part, *_ in payload
    )
