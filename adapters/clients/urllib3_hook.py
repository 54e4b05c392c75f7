"""urllib3, and so requests and botocore: a wrapper around the pool's one real request.

urllib3 retries and follows redirects inside `urlopen`, so only `_make_request` sees each try. A
reply or an error that is made there is retried and translated by the layers above, like a real one.
"""

import sys
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache, partial, wraps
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
    text,
)
from retryledger.adapters.clients.urllib_hook import parsed, socket_error

Send = Callable[..., Any]


@dataclass
class _Sending:
    """One `send` of a requests adapter, which may make several real requests."""

    checkpoint: Checkpoint
    request: Any
    latest: "_Pool | None" = None


_sending: ContextVar[_Sending | None] = ContextVar("retryledger_sending", default=None)
_finders: list[Finder] = []


def install(session: Any, checkpoint: Checkpoint) -> None:
    """Guard one requests session. An adapter that is mounted later is guarded too."""
    _wrap_pools(sys.modules["urllib3"])
    session.get_adapter = lambda url: GuardedAdapter(
        type(session).get_adapter(session, url), checkpoint
    )


def install_everywhere(library: ModuleType, find: Finder) -> None:
    _finders[:] = [find]
    _wrap_pools(library)


def install_in_requests(library: ModuleType, find: Finder) -> None:
    adapter = library.adapters.HTTPAdapter
    send = adapter.send

    @wraps(send)
    def guarded(self: Any, request: Any, *args: Any, **options: Any) -> Any:
        sent = partial(send, self, request, *args, **options)
        checkpoint = None if _is_sending(request) else find()
        return _through_pool(checkpoint, request, sent) if checkpoint else sent()

    adapter.send = guarded


def _is_sending(request: Any) -> bool:
    sending = _sending.get()
    return sending is not None and sending.request is request


@cache
def _wrap_pools(library: ModuleType) -> None:
    """The wrapper does nothing for a request that no guard has asked for."""
    send = library.HTTPConnectionPool._make_request

    @wraps(send)
    def _make_request(pool: Any, conn: Any, method: str, url: str, *args: Any, **more: Any) -> Any:
        sending = _sending.get()
        checkpoint = sending.checkpoint if sending else _finders and _finders[0]()
        if not checkpoint:
            return send(pool, conn, method, url, *args, **more)
        sent = partial(send, pool, conn, method, url, *args, **more)
        exchange = _Pool(library, sent, sending.request if sending else None)
        if sending:
            sending.latest = exchange
        return checkpoint.send(exchange)

    library.HTTPConnectionPool._make_request = _make_request


class GuardedAdapter:
    _adapter: Any
    _checkpoint: Checkpoint

    def __init__(self, adapter: Any, checkpoint: Checkpoint) -> None:
        vars(self).update(_adapter=adapter, _checkpoint=checkpoint)

    def send(self, request: Any, *args: Any, **options: Any) -> Any:
        send = partial(self._adapter.send, request, *args, **options)
        if hasattr(self._adapter, "poolmanager"):
            response = _through_pool(self._checkpoint, request, send)
        else:
            response = self._checkpoint.send(_OwnAdapter(send, request))
        response.connection = self  # digest authentication sends its second request through this
        return response

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_adapter"), name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._adapter, name, value)


def _through_pool(checkpoint: Checkpoint, request: Any, send: Send) -> Any:
    """Put back what the program should learn of a hold, and urllib3 should not or would lose."""
    sending = _Sending(checkpoint, request)
    outer = _sending.set(sending)
    try:
        response = send()
    except Exception as error:
        if sending.latest and (held := sending.latest.held):
            raise held.as_error(error) from None
        raise
    finally:
        _sending.reset(outer)
    if sending.latest and (held := sending.latest.held):
        response.headers.setdefault("Retry-After", held.retry_after)
    return response


class _Pool(Exchange):
    """urllib3 2 gives its own response here, and urllib3 1 that of `http.client`."""

    obeys_retry_after = True

    def __init__(self, library: ModuleType, send: "partial[Any]", prepared: Any) -> None:
        self._library = library
        self._send = send
        self._options = send.keywords
        self._pool, self._connection, self.method, self._target, *_ = send.args
        self.url = _url(self._pool, self._target)
        self.original = prepared or SimpleNamespace(method=self.method, url=self.url)

    def headers(self) -> Headers:
        return _pairs(self._options.get("headers") or {})

    def body(self) -> bytes | None:
        return bodies.of_value(self._options.get("body"))

    def send(self) -> Any:
        return self._send()

    def copy(self, response: Any) -> Copy:
        status, headers = response.status, response.headers.items()
        if "preload_content" not in self._options:
            return Copy.of(status, headers, response.read())
        self._options = self._options | {"response_conn": None}  # reading gives it back
        if self._options["preload_content"]:
            copy = Copy.of(status, headers, response.data, decoded=response.decode_content)
        else:
            copy = Copy.of(status, headers, response.read(decode_content=False))
        response.release_conn()
        return copy

    def response(self, copy: Copy) -> Any:
        options, raw = self._options, parsed(copy, self.method)
        if "preload_content" not in options:
            return raw
        made = self._library.HTTPResponse(
            raw,
            headers=self._library.HTTPHeaderDict(copy.headers),
            status=raw.status,
            version=raw.version,
            reason=raw.reason,
            preload_content=options["preload_content"],
            decode_content=options["decode_content"],
            original_response=raw,
            pool=self._pool,
            connection=options["response_conn"],
            retries=options["retries"],
            request_method=self.method,
            request_url=self._target,
        )
        made.release_conn()
        return made

    def error(self, name: str, message: str) -> Exception | None:
        connection, errors = self._connection, self._library.exceptions
        arguments = {
            "NewConnectionError": (connection, message),
            "NameResolutionError": (self._pool.host, connection, message),
            "ConnectTimeoutError": (connection, message),
            "ReadTimeoutError": (self._pool, self._target, message),
            "SSLError": (message,),
        }
        found = error_class(name, errors) if name in arguments else None
        return found(*arguments[name]) if found else socket_error(name, message)


def _url(pool: Any, target: str) -> str:
    if not target.startswith("/"):  # it goes through a proxy
        return target
    host = f"[{pool.host}]" if ":" in pool.host else pool.host
    is_usual = pool.port in (None, 443 if pool.scheme == "https" else 80)
    return f"{pool.scheme}://{host}{'' if is_usual else f':{pool.port}'}{target}"


class _OwnAdapter(Exchange):
    """A requests adapter that does not send through urllib3."""

    def __init__(self, send: Send, request: Any) -> None:
        self._requests = sys.modules["requests"]
        self._send = send
        self.original = request
        self.method = request.method
        self.url = request.url

    def headers(self) -> Headers:
        return _pairs(self.original.headers)

    def body(self) -> bytes | None:
        return bodies.of_value(self.original.body)

    def send(self) -> Any:
        return self._send()

    def head(self, response: Any) -> tuple[int, Mapping[str, str]]:
        return response.status_code, response.headers

    def copy(self, response: Any) -> Copy:
        headers = _pairs(response.headers)
        return Copy.of(response.status_code, headers, response.content or b"", decoded=True)

    def response(self, copy: Copy) -> Any:
        raw = parsed(copy, self.method)
        made = sys.modules["urllib3"].HTTPResponse(
            raw, copy.headers, copy.status, preload_content=False, original_response=raw
        )
        return self._requests.adapters.HTTPAdapter().build_response(self.original, made)

    def error(self, name: str, message: str) -> Exception | None:
        found: Any = error_class(name, self._requests)
        return found(message, request=self.original) if found else None


def _pairs(headers: Mapping[Any, Any]) -> Headers:
    return [(text(name), text(value)) for name, value in headers.items()]
