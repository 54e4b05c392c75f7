"""urllib.request: a wrapper around the one method in which its handlers use the network."""

import builtins
import http.client
import io
import socket
import ssl
from collections.abc import Callable
from functools import partial, wraps
from types import ModuleType, SimpleNamespace
from typing import Any
from urllib.error import URLError

from retryledger.adapters.clients import bodies
from retryledger.adapters.clients.exchange import Copy, Exchange, Finder, Headers, error_class, text


def install_everywhere(library: ModuleType, find: Finder) -> None:
    send = library.AbstractHTTPHandler.do_open

    @wraps(send)
    def do_open(self: Any, http_class: Any, req: Any, **options: Any) -> Any:
        opened = partial(send, self, http_class, req, **options)
        checkpoint = find()
        return checkpoint.send(_Urllib(opened, req)) if checkpoint else opened()

    library.AbstractHTTPHandler.do_open = do_open


def parsed(copy: Copy, method: str) -> http.client.HTTPResponse:
    """The response that `http.client` would make of the copy if a socket gave it."""
    lines = [f"HTTP/1.1 {copy.status} {copy.reason}", *map(": ".join, copy.headers), "", ""]
    wire = io.BytesIO("\r\n".join(lines).encode("latin-1", "replace") + copy.body)
    connection: Any = SimpleNamespace(makefile=lambda _: wire)
    response = http.client.HTTPResponse(connection, method=method)
    response.begin()
    return response


def socket_error(name: str, message: str) -> Exception | None:
    found = error_class(name, builtins, socket, ssl, http.client)
    is_known = found and issubclass(found, OSError | http.client.BadStatusLine)
    return found(message) if found and is_known else None


class _Urllib(Exchange):
    def __init__(self, send: Callable[[], Any], request: Any) -> None:
        self._send = send
        self.original = request
        self.method = request.get_method()
        self.url = request.full_url

    def headers(self) -> Headers:
        return [(name, text(value)) for name, value in self.original.header_items()]

    def body(self) -> bytes | None:
        return bodies.of_value(self.original.data)

    def send(self) -> Any:
        return self._send()

    def copy(self, response: Any) -> Copy:
        with response:
            return Copy.of(response.status, response.headers.items(), response.read())

    def response(self, copy: Copy) -> Any:
        made: Any = parsed(copy, self.method)
        made.url, made.msg = self.url, made.reason
        return made

    def error(self, name: str, message: str) -> Exception | None:
        outer, _, inner = name.rpartition(": ")
        cause = socket_error(inner, message)
        return URLError(cause) if outer and cause else cause
