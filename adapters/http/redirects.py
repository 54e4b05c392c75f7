"""What a redirect means for a job, and the request that follows it."""

import httpx

from retryledger.adapters.config import placeholders
from retryledger.adapters.config.kinds import Kind
from retryledger.adapters.http.address_guard import parse_url
from retryledger.adapters.http.request_builder import (
    HARMLESS_HEADERS,
    Outgoing,
    same_origin,
    with_login,
    without_body_headers,
)
from retryledger.domain.errors import InvalidInput
from retryledger.domain.text import storable

MOST_REDIRECTS = 20  # as in browsers


def accepts(kind: Kind, method: str, status: int, *, polling: bool) -> bool:
    """Whether the redirect says that the work is done, and points at its result."""
    if polling:
        return status in (302, 303)
    if status == 303 and method not in ("GET", "HEAD"):
        return True
    # A redirect that repeats the request, and is followed, leaves the verdict to the next reply.
    repeated = kind.follow_redirects and not drops_request(method, status)
    return kind.redirect_is_success and status in (301, 302, 303, 307, 308) and not repeated


def drops_request(method: str, status: int) -> bool:
    """Whether a browser goes on with a GET and no body, in place of the request."""
    if status == 303:
        return method not in ("GET", "HEAD")
    return status in (301, 302) and method == "POST"


def target(url: httpx.URL, location: str) -> httpx.URL:
    """Where a Location header points."""
    try:
        joined = url.copy_with(userinfo=b"").join(location.strip())
    except (httpx.InvalidURL, ValueError):
        raise InvalidInput("its Location is not a URL") from None
    return parse_url(str(joined))


def not_followed(kind: Kind, sent: Outgoing, status: int, location: str) -> str:
    try:
        where = storable(str(target(sent.url, location)), 140)
    except InvalidInput as error:
        return f"a redirect that cannot be followed: {error}"
    if drops_request(sent.method, status):
        return (
            f"redirected to {where}, which follow_redirects would reach only with a GET; "
            "send the job there, or set redirect_is_success"
        )
    if kind.follow_redirects:
        return f"redirected to {where}, in a reply that could not be read"
    return f"redirected to {where}; send the job there, or set follow_redirects"


def following(kind: Kind, sent: Outgoing, response: httpx.Response) -> Outgoing:
    url = target(sent.url, response.headers["location"])
    cookies = sent.cookies or httpx.Cookies()
    cookies.extract_cookies(response)
    after = Outgoing(
        sent.method, url, sent.headers, sent.content, sent.trusted, sent.fresh, cookies
    )
    if drops_request(sent.method, response.status_code):
        after.method, after.content = "GET", None
        after.headers = without_body_headers(sent.headers)
    if same_origin(url, sent.url):
        after.url = with_login(url, sent.url)
        return after
    if after.content and placeholders.variables(kind.template):
        raise InvalidInput("not following a redirect to another origin: the body holds credentials")
    after.headers = {name: v for name, v in after.headers.items() if name in HARMLESS_HEADERS}
    after.trusted = False
    return after
