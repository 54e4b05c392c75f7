"""Telling a form that the dashboard served from one that another site made a browser send."""

import re
import secrets
from hmac import compare_digest
from urllib.parse import parse_qsl, urlsplit

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from retryledger.web.access import basic_credentials

_COOKIE = "retryledger_form"
_TOKEN = re.compile(r"[\w-]{43}", re.ASCII)
_MOST_BYTES = 4 * 2**20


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
    typed, password = basic_credentials(request.headers)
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
