"""Who may look and who may act, and the headers that every reply carries."""

import re
import secrets
from base64 import b64decode
from collections.abc import Iterable
from hashlib import sha256
from hmac import compare_digest
from ipaddress import IPv4Address, IPv6Address, ip_address
from urllib.parse import parse_qsl, urlsplit

from starlette.datastructures import Headers, MutableHeaders
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from retryledger.adapters.html.environment import content_security_policy
from retryledger.domain.errors import InvalidInput

LOOPBACK_NAMES = ("localhost", "127.0.0.1", "[::1]")

_HOST = re.compile(r"([a-z0-9_.-]+|\[[0-9a-f:.]+\])(?::[0-9]{1,5})?")
_CHALLENGE = {"WWW-Authenticate": 'Basic realm="retryledger", charset="UTF-8"'}
_COOKIE = "retryledger_form"
_TOKEN = re.compile(r"[\w-]{43}", re.ASCII)
_MOST_BYTES = 4 * 2**20


def is_loopback(host: str) -> bool:
    """By its spelling alone: what a name resolves to is someone else's to change."""
    address = _address(host)
    return address.is_loopback if address else host.lower() == "localhost"


class Access:
    def __init__(
        self, app: ASGIApp, token: str | None, hosts: Iterable[str] | None, *, writable: bool
    ) -> None:
        # An unset variable must not quietly turn the check off, nor a stray newline lock all out.
        if token is not None and not (token and token.isprintable() and token == token.strip()):
            raise InvalidInput("the token is empty, or has control codes or spaces at its ends")
        self._app = app
        self._writable = writable
        self._token = None if token is None else sha256(token.encode()).digest()
        # Any client but a browser can forge a Host header, so that check alone keeps nobody out.
        self._local_only = token is None and hosts is None
        names = LOOPBACK_NAMES if hosts is None else [hosts] if isinstance(hosts, str) else hosts
        self._hosts = [_pattern(name) for name in names]
        self._headers = {
            "Content-Security-Policy": f"{content_security_policy()}; frame-ancestors 'none'",
            "Cache-Control": "no-store",
            "Cross-Origin-Resource-Policy": "same-origin",
            # Under no-referrer a browser would hide the origin of our own forms too.
            "Referrer-Policy": "same-origin" if writable else "no-referrer",
            "X-Content-Type-Options": "nosniff",
        }

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":  # no route takes a WebSocket
            await self._app(scope, receive, send)
            return

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(self._headers)
            await send(message)

        await (self._refusal(scope) or self._app)(scope, receive, send_with_headers)

    def _refusal(self, scope: Scope) -> Response | None:
        headers = Headers(scope=scope)
        if not self._is_ours(headers.getlist("host")):
            return PlainTextResponse(
                "This Host is not allowed: see --allow-host or allowed_hosts.\n", 400
            )
        peer = _address((scope.get("client") or [""])[0])
        if self._local_only and peer and not peer.is_loopback:
            return PlainTextResponse("Without a token, only this machine may look.\n", 403)
        if self._token and not compare_digest(self._token, sha256(_offered(headers)).digest()):
            text = "Give the token as the password, with any user name, or as a Bearer token.\n"
            return PlainTextResponse(text, 401, _CHALLENGE)
        if not self._writable and scope["method"] not in ("GET", "HEAD"):
            return PlainTextResponse("The dashboard is read-only.\n", 405, {"Allow": "GET, HEAD"})
        return None

    def _is_ours(self, given: list[str]) -> bool:
        found = _HOST.fullmatch(given[0].lower()) if len(given) == 1 else None
        return found is not None and any(
            found[1].endswith(name[1:]) if name.startswith("*") else found[1] == name
            for name in self._hosts
        )


def _pattern(name: str) -> str:
    """A name as a Host header has it. Ports are not compared: tunnels and proxies change them."""
    if name == "*":
        return name
    wildcard = "*." if name.startswith("*.") else ""
    bare = name.lower().removeprefix(wildcard)
    found = _HOST.fullmatch(f"[{bare}]" if ":" in bare and _address(bare) else bare)
    if found is None:
        raise InvalidInput("an allowed host is a name such as ops.example, *.example or *")
    return wildcard + found[1]


def _address(text: str) -> IPv4Address | IPv6Address | None:
    try:
        address = ip_address(text)
    except ValueError:
        return None
    return getattr(address, "ipv4_mapped", None) or address


def _basic_credentials(headers: Headers) -> tuple[str, bytes]:
    """The user name and the password, or two empty values."""
    scheme, _, value = headers.get("authorization", "").partition(" ")
    try:
        name, _, password = b64decode(value if scheme.lower() == "basic" else "").partition(b":")
    except ValueError:
        return "", b""
    return name.decode(errors="replace"), password


def _offered(headers: Headers) -> bytes:
    scheme, _, value = headers.get("authorization", "").partition(" ")
    if scheme.lower() == "bearer":
        return value.strip().encode("latin-1")
    return _basic_credentials(headers)[1]


# Telling a form that the dashboard served from one that another site made a browser send


def token_for(request: Request) -> str:
    """The value that a form must repeat. It is kept across pages, so two tabs both work."""
    held = request.cookies.get(_COOKIE, "")
    return held if _TOKEN.fullmatch(held) else secrets.token_urlsafe(32)


def remember(request: Request, response: Response, token: str) -> None:
    # With no path, the browser keeps it for the folder of this page, under whatever prefix.
    secure = request.url.scheme == "https"
    response.set_cookie(_COOKIE, token, path=None, secure=secure, httponly=True, samesite="strict")


async def own_form(request: Request) -> dict[str, str]:
    """The fields of a form that came from one of our own pages.

    Another site cannot read the cookie, so it cannot repeat it in a form. But a sibling domain, or
    another port, can plant a cookie, so the browser's word on the request's origin counts too.
    """
    if not _is_same_origin(request):
        raise HTTPException(403, "This request came from another site, so nothing was changed.")
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > _MOST_BYTES:
            raise HTTPException(413, "The form is too large, so nothing was changed.")
    form = dict(parse_qsl(body.decode("latin-1")))
    if not compare_digest(token_for(request).encode(), form.get("csrf", "").encode()):
        raise HTTPException(
            403, "The form has expired, or cookies are off. Nothing was changed; start again."
        )
    return form


def operator(request: Request) -> str:
    """Who is acting, for the job's history."""
    user = request.scope.get("user")  # set by the authentication middleware of a host service
    typed, password = _basic_credentials(request.headers)
    # Someone who pastes the token into both boxes must not have it written into the history.
    name = str(getattr(user, "display_name", "")) or ("" if typed.encode() == password else typed)
    address = f" from {request.client.host}" if request.client else ""
    return f"{name[:60]} on the dashboard{address}" if name else f"the dashboard{address}"


def _is_same_origin(request: Request) -> bool:
    if site := request.headers.get("sec-fetch-site"):
        return site == "same-origin"
    # Browsers send that header only over HTTPS and loopback. What sends neither is no browser.
    origin = request.headers.get("origin")
    try:
        return origin is None or urlsplit(origin).netloc.lower() == request.headers["host"].lower()
    except ValueError:
        return False
