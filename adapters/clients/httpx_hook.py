"""httpx and httpx2, sync and async: a wrapper around each of the client's transports.

The transports are wrapped in place, because giving a client a `transport=` would make it ignore
the proxy settings of its environment.
"""

import math
from datetime import UTC, datetime
from email.utils import format_datetime
from types import ModuleType
from typing import Any

from retryledger.adapters.clients import bodies, replies
from retryledger.adapters.clients.checkpoint import Checkpoint, Outgoing
from retryledger.domain.errors import NotDue


def install(client: Any, library: ModuleType, checkpoint: Checkpoint) -> None:
    client._transport = _guarded(client._transport, library, checkpoint)
    client._mounts = {
        pattern: transport and _guarded(transport, library, checkpoint)
        for pattern, transport in client._mounts.items()
    }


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
        try:
            call = self._checkpoint.enter(self._outgoing(request))
        except NotDue as refusal:
            return self._refused(request, refusal)
        try:
            response = self.inner.handle_request(request)
        except BaseException as error:
            self._checkpoint.leave(call, replies.of_error(error))
            raise
        reply = replies.of_response(response.status_code, response.headers, request.headers)
        self._checkpoint.leave(call, reply)
        return response

    async def handle_async_request(self, request: Any) -> Any:
        try:
            call = await self._checkpoint.enter_async(self._outgoing(request))
        except NotDue as refusal:
            return self._refused(request, refusal)
        try:
            response = await self.inner.handle_async_request(request)
        except BaseException as error:
            await self._checkpoint.leave_async(call, replies.of_error(error))
            raise
        reply = replies.of_response(response.status_code, response.headers, request.headers)
        try:
            await self._checkpoint.leave_async(call, reply)
        except BaseException:  # cancelled, and nobody else has the response to close
            await response.aclose()
            raise
        return response

    def _outgoing(self, request: Any) -> Outgoing:
        headers = [(k.decode("latin-1"), v.decode("latin-1")) for k, v in request.headers.raw]
        body = self._body(request.stream)
        return Outgoing(request.method, str(request.url), headers, body, request)

    def _body(self, stream: Any) -> bytes | None:
        if isinstance(stream, self._library.ByteStream):
            return b"".join(stream)
        if not hasattr(stream, "boundary"):
            return bodies.of_value(getattr(stream, "_stream", None))
        named = (
            (field.render_headers(), field.file if hasattr(field, "file") else field.value)
            for field in stream.fields
        )
        return bodies.of_parts(value for pair in named for value in pair)

    def _refused(self, request: Any, refusal: NotDue) -> Any:
        """The SDKs made by Stainless retry after any exception, but not after this reply."""
        if "x-stainless-retry-count" not in request.headers:
            raise refusal
        wait = max(1, math.ceil((refusal.run_at - datetime.now(UTC)).total_seconds()))
        headers = {
            "x-should-retry": "false",
            "retry-after": str(wait),
            "date": format_datetime(datetime.now(UTC), usegmt=True),
            "x-retryledger-refused": refusal.reason,
        }
        error = {"type": "rate_limit_error", "code": "retryledger_not_due", "message": str(refusal)}
        return self._library.Response(429, headers=headers, json={"type": "error", "error": error})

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
