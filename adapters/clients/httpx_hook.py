"""httpx and httpx2, sync and async: a wrapper around the transport."""

from collections.abc import Mapping
from functools import partial, wraps
from types import ModuleType
from typing import Any

from retryledger.adapters.clients.intercepted import (
    Checkpoint,
    Copy,
    Intercepted,
    error_class,
    peek,
    peek_at_form,
)


def install(client: Any, library: ModuleType, checkpoint: Checkpoint) -> None:
    """A client has no public way to change its transports.

    To make it with a `transport=` is no substitute, since it would then ignore its proxy settings.
    """
    client._transport = _guarded(client._transport, library, checkpoint)
    client._mounts = {
        pattern: transport and _guarded(transport, library, checkpoint)
        for pattern, transport in client._mounts.items()
    }


def install_everywhere(library: ModuleType, checkpoint: Checkpoint) -> None:
    """Only the transports that use the network, so that mocks and test clients are left alone."""
    send = library.HTTPTransport.handle_request
    send_async = library.AsyncHTTPTransport.handle_async_request

    @wraps(send)
    def handle_request(self: Any, request: Any) -> Any:
        return checkpoint.send(_Sync(library, request, partial(send, self, request), self))

    @wraps(send_async)
    async def handle_async_request(self: Any, request: Any) -> Any:
        intercepted = _Async(library, request, partial(send_async, self, request), self)
        return await checkpoint.send_async(intercepted)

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
        send = partial(self.inner.handle_request, request)
        return self._checkpoint.send(_Sync(self._library, request, send, self.inner))

    async def handle_async_request(self, request: Any) -> Any:
        send = partial(self.inner.handle_async_request, request)
        return await self._checkpoint.send_async(_Async(self._library, request, send, self.inner))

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


class _Sync(Intercepted):
    def body(self) -> bytes | None:
        stream = self.request.stream
        if isinstance(stream, self.library.ByteStream):
            return b"".join(stream)
        if not hasattr(stream, "boundary"):
            return peek(getattr(stream, "_stream", stream))
        return peek_at_form(
            (field.render_headers(), peek(field.file if hasattr(field, "file") else field.value))
            for field in stream.fields
        )

    def proxy(self) -> object:
        pool = getattr(self.via, "_pool", None)
        url = getattr(pool, "_proxy_url", None)
        return url and (url, getattr(pool, "_proxy_headers", None))

    def head(self, response: Any) -> tuple[int, Mapping[str, str]]:
        return response.status_code, response.headers

    def copy(self, response: Any) -> Any:
        try:
            return Copy.of(response.status_code, response.headers.raw, b"".join(response.stream))
        finally:
            response.stream.close()

    def restore(self, response: Any, copy: Copy) -> Any:
        response.stream = self.library.ByteStream(copy.body)
        return response

    def response(self, copy: Copy) -> Any:
        headers = [(name, value.encode("latin-1", "replace")) for name, value in copy.headers]
        stream = self.library.ByteStream(copy.body)
        return self.library.Response(copy.status, headers=headers, stream=stream)

    def error(self, name: str, message: str) -> Any:
        found = error_class(name, self.library.RequestError, self.library)
        return found and found(message)


class _Async(_Sync):
    async def copy(self, response: Any) -> Copy:
        try:
            body = b"".join([part async for part in response.stream])
        finally:
            await response.stream.aclose()
        return Copy.of(response.status_code, response.headers.raw, body)

    async def discard(self, response: Any) -> None:
        await response.aclose()
