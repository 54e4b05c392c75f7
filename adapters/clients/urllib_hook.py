"""urllib.request: a wrapper around the one method in which its handlers use the network."""

import builtins
import http.client
import io
import socket
import ssl
from functools import partial, wraps
from types import ModuleType, SimpleNamespace
from typing import Any
from urllib.error import URLError

from retryledger.adapters.clients.intercepted import Checkpoint, Copy, Intercepted, error_class


def install_everywhere(library: ModuleType, checkpoint: Checkpoint) -> None:
    send = library.AbstractHTTPHandler.do_open

    @wraps(send)
    def do_open(self: Any, http_class: Any, req: Any, **options: Any) -> Any:
        request = SimpleNamespace(
            method=req.get_method(),
            url=req.full_url,
            headers=req.headers | req.unredirected_hdrs,
            body=req.data,
            proxy=req.host,  # the server's own, if there is no proxy
        )
        opened = partial(send, self, http_class, req, **options)
        return checkpoint.send(_Urllib(library, request, opened))

    library.AbstractHTTPHandler.do_open = do_open


def parsed(copy: Copy, method: str) -> http.client.HTTPResponse:
    """The response that `http.client` would make of the copy if a socket gave it."""
    lines = [f"HTTP/1.1 {copy.status} {copy.reason}", *map(": ".join, copy.headers), "", ""]
    wire = io.BytesIO("\r\n".join(lines).encode("latin-1", "replace") + copy.body)
    connection: Any = SimpleNamespace(makefile=lambda _: wire)
    response = http.client.HTTPResponse(connection, method=method)
    response.begin()
    return response


def socket_error(name: str, message: str) -> Any:
    kinds = (OSError, http.client.BadStatusLine)
    found = error_class(name, kinds, builtins, socket, ssl, http.client)
    return found and found(message)


class _Urllib(Intercepted):
    def copy(self, response: Any) -> Copy:
        with response:
            return Copy.of(response.status, response.headers.items(), response.read())

    def response(self, copy: Copy) -> Any:
        made: Any = parsed(copy, self.method)
        made.url, made.msg = self.url, made.reason
        return made

    def error(self, name: str, message: str) -> Any:
        outer, _, inner = name.rpartition(": ")
        cause = socket_error(inner, message)
        return URLError(cause) if outer and cause else cause
