"""urllib3, and so requests and botocore: a wrapper around the pool's one real request.

urllib3 retries and follows redirects inside its public `urlopen`, so only `_make_request` sees each
try. A reply or an error that is made there is retried and translated above, like a real one.
"""

from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache, partial, wraps
from types import ModuleType
from typing import Any

from retryledger.adapters.clients.intercepted import (
    Checkpoint,
    Copy,
    Headers,
    Intercepted,
    as_text,
    peek,
)
from retryledger.adapters.clients.urllib_hook import parsed, socket_error


@dataclass
class Sending:
    """One request of a library above urllib3, which may become several real ones."""

    checkpoint: Checkpoint
    request: Any
    latest: Intercepted | None = None


sending: ContextVar[Sending | None] = ContextVar("retryledger_sending", default=None)
_everywhere: list[Checkpoint] = []


def install_everywhere(library: ModuleType, checkpoint: Checkpoint) -> None:
    _everywhere[:] = [checkpoint]
    wrap_pools(library)


@cache
def wrap_pools(library: ModuleType) -> None:
    """The wrapper does nothing for a request that no guard has asked for."""
    unguarded = library.HTTPConnectionPool._make_request

    @wraps(unguarded)
    def _make_request(pool: Any, conn: Any, method: str, url: str, *args: Any, **more: Any) -> Any:
        send = partial(unguarded, pool, conn, method, url, *args, **more)
        if above := sending.get():
            above.latest = _Pool(library, above.request, send)
            return above.checkpoint.send(above.latest)
        return _everywhere[0].send(_Pool(library, None, send)) if _everywhere else send()

    library.HTTPConnectionPool._make_request = _make_request


class _Pool(Intercepted):
    """urllib3 2 gives its own response here, and urllib3 1 that of `http.client`."""

    obeys_retry_after = True

    def __init__(self, library: ModuleType, request: Any, send: "partial[Any]") -> None:
        self._pool, self._connection, self.method, self._target = send.args[:4]
        self._options = send.keywords
        self.library, self.send, self.url = library, send, _url(self._pool, self._target)
        self.request = request

    def headers(self) -> Headers:
        return as_text((self._options.get("headers") or {}).items())

    def body(self) -> bytes | None:
        return peek(self._options.get("body"))

    def proxy(self) -> object:
        return self._pool.proxy and (self._pool.proxy.url, self._pool.proxy_headers)

    def copy(self, response: Any) -> Copy:
        status, headers = response.status, response.headers.items()
        if "preload_content" not in self._options:
            return Copy.of(status, headers, response.read())
        self._options = self._options | {"response_conn": None}  # reading gives it back
        if self._options["preload_content"]:
            copy = Copy.of(status, headers, response.data, response.decode_content)
        else:
            copy = Copy.of(status, headers, response.read(decode_content=False))
        response.release_conn()
        return copy

    def response(self, copy: Copy) -> Any:
        options, raw = self._options, parsed(copy, self.method)
        if "preload_content" not in options:
            return raw
        made = self.library.HTTPResponse(
            raw,
            headers=self.library.HTTPHeaderDict(copy.headers),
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

    def error(self, name: str, message: str) -> Any:
        arguments = {
            "NewConnectionError": (self._connection, message),
            "NameResolutionError": (self._pool.host, self._connection, message),
            "ConnectTimeoutError": (self._connection, message),
            "ReadTimeoutError": (self._pool, self._target, message),
            "SSLError": (message,),
        }
        found = name in arguments and getattr(self.library.exceptions, name, None)
        return found(*arguments[name]) if found else socket_error(name, message)


def _url(pool: Any, target: str) -> str:
    if not target.startswith("/"):  # it goes through a proxy
        return target
    host = f"[{pool.host}]" if ":" in pool.host else pool.host
    is_usual = pool.port in (None, 443 if pool.scheme == "https" else 80)
    return f"{pool.scheme}://{host}{'' if is_usual else f':{pool.port}'}{target}"
