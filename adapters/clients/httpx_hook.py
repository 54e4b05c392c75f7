"""httpx and httpx2, sync and async: a wrapper around the transport.

One client's transports are wrapped in place, because giving it a `transport=` would make it ignore
the proxy settings of its environment.
"""

from collections.abc import Callable, Mapping
from functools import partial, wraps
from types import ModuleType
from typing import Any

from retryledger.adapters.clients import bodies
from retryledger.adapters.clients.exchange import (
    Checkpoint,
    Copy,
    Exchange,
    Finder,
    Headers,
    error_class,
    text,
)


def install(client: Any, library: ModuleType, checkpoint: Checkpoint) -> None:
    client._transport = _guarded(client._transport, library, checkpoint)
    client._mounts = {
        pattern: transport and _guarded(transport, library, checkpoint)
        for pattern, transport in client._mounts.items()
    }


def install_everywhere(library: ModuleType, find: Finder) -> None:
    """Only the transports that use the network, so that mocks and test clients are left alone."""
    send = library.HTTPTransport.handle_request
    send_async = library.AsyncHTTPTransport.handle_async_request

    @wraps(send)
    def handle_request(self: Any, request: Any) -> Any:
        if checkpoint := find():
            return checkpoint.send(_Sync(library, partial(send, self), request))
        return send(self, request)

    @wraps(send_async)
    async def handle_async_request(self: Any, request: Any) -> Any:
        if checkpoint := find():
            return await checkpoint.send_async(_Async(library, partial(send_async, self), request))
        return await send_async(self, request)

    library.HTTPTransport.handle_request = handle_request
    library.AsyncHTTPTransport.handle_async_request = handle_async_request


def _guarded(transport: Any, library: ModuleType, checkpoint: Checkpoint) -> Any:
    """Go beneath a transport that wraps others, as those that retry or cache do."""
    if isinstance(transport, GuardedTransport):
        transport = transport.inner
    kinds = (library.BaseTransport, library.AsyncBaseTransport, GuardedTransport)
    fields = getattr(transport, "__dict__", {})
    inner = [name for name, value in fields.items() if isinstance(value, kinds)]
    for name in inner:
        fields[name] = _guarded(fields[name], library, checkpoint)
    return transport if inner else GuardedTransport(transport, library, checkpoint)


class GuardedTransport:
    def __init__(self, inner: Any, library: ModuleType, checkpoint: Checkpoint) -> None:
        self.inner = inner
        self._library = library
        self._checkpoint = checkpoint

    def handle_request(self, request: Any) -> Any:
        return self._checkpoint.send(_Sync(self._library, self.inner.handle_request, request))

    async def handle_async_request(self, request: Any) -> Any:
        exchange = _Async(self._library, self.inner.handle_async_request, request)
        return await self._checkpoint.send_async(exchange)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("inner"), name)

    def __enter__(self) -> "GuardedTransport":
        self.inner.__enter__()
        return self

    def __exit__(self, *error: Any) -> None:
        self.inner.__exit__(*error)

    async def __aenter__(self) -> "GuardedTransport":
        await self.inner.__aenter__()
        return self

    async def __aexit__(self, *error: Any) -> None:
        await self.inner.__aexit__(*error)


class _Httpx(Exchange):
    def __init__(self, library: ModuleType, send: Callable[[Any], Any], request: Any) -> None:
        self._library = library
        self._send = send
        self.original = request
        self.method = request.method
        self.url = str(request.url)

    def headers(self) -> Headers:
        return _pairs(self.original.headers)

    def body(self) -> bytes | None:
        stream = self.original.stream
        if isinstance(stream, self._library.ByteStream):
            return b"".join(stream)
        if not hasattr(stream, "boundary"):
            return bodies.of_value(getattr(stream, "_stream", stream))
        named = (
            (field.render_headers(), field.file if hasattr(field, "file") else field.value)
            for field in stream.fields
        )
        return bodies.of_parts(value for pair in named for value in pair)

    def send(self) -> Any:
        return self._send(self.original)

    def head(self, response: Any) -> tuple[int, Mapping[str, str]]:
        return response.status_code, response.headers

    def restore(self, response: Any, copy: Copy) -> Any:
        response.stream = self._library.ByteStream(copy.body)
        return response

    def response(self, copy: Copy) -> Any:
        headers = [(name, value.encode("latin-1", "replace")) for name, value in copy.headers]
        stream = self._library.ByteStream(copy.body)
        return self._library.Response(copy.status, headers=headers, stream=stream)

    def error(self, name: str, message: str) -> Exception | None:
        found = error_class(name, self._library)
        return found(message) if found and issubclass(found, self._library.RequestError) else None


class _Sync(_Httpx):
    def copy(self, response: Any) -> Copy:
        try:
            body = b"".join(response.stream)
        finally:
            response.stream.close()
        return Copy.of(response.status_code, _pairs(response.headers), body)


class _Async(_Httpx):
    async def copy(self, response: Any) -> Copy:
        try:
            body = b"".join([part async for part in response.stream])
        finally:
            await response.stream.aclose()
        return Copy.of(response.status_code, _pairs(response.headers), body)

    async def discard(self, response: Any) -> None:
        await response.aclose()


def _pairs(headers: Any) -> Headers:
    return [(text(name), text(value)) for name, value in headers.raw]
