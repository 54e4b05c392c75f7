"""The request that follows a redirect."""

from dataclasses import replace

import httpx

from retryledger.adapters.config import placeholders
from retryledger.adapters.config.addresses import parse_url
from retryledger.adapters.config.kinds import Kind
from retryledger.adapters.http.client import Received
from retryledger.adapters.http.redaction import HARMLESS_HEADERS
from retryledger.adapters.http.request_builder import (
    Outgoing,
    same_origin,
    with_login,
    without_body_headers,
)
from retryledger.domain.errors import InvalidInput
from retryledger.domain.replies import drops_request
from retryledger.domain.text import storable
from retryledger.domain.urls import route

MOST_REDIRECTS = 20  # as in browsers


def target(url: httpx.URL, location: str) -> httpx.URL:
    """Where a Location header points."""
    try:
        joined = url.copy_with(userinfo=b"").join(location.strip())
    except (httpx.InvalidURL, ValueError):
        raise InvalidInput("its Location is not a URL") from None
    return parse_url(str(joined))


def not_followed(kind: Kind, sent: Outgoing, status: int, location: str) -> str:
    """It goes into an event, so it gives the target without its query and ids."""
    try:
        where = storable(route(str(target(sent.url, location))), 140)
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


def following(kind: Kind, received: Received) -> Outgoing:
    sent, response = received.sent, received.response
    assert response
    url = target(sent.url, received.headers["location"])
    cookies = sent.cookies or httpx.Cookies()
    cookies.extract_cookies(response)
    after = replace(sent, url=url, cookies=cookies)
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
