"""From a kind and a payload to the request that goes out, and on to a poll or a redirect."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any
from urllib.parse import quote, urlencode

import httpx

from retryledger.adapters.config import placeholders
from retryledger.adapters.config.addresses import parse_url
from retryledger.adapters.config.kinds import LOCATION, Kind
from retryledger.adapters.http.redaction import HARMLESS_HEADERS
from retryledger.adapters.payloads import Payload
from retryledger.domain.errors import InvalidInput
from retryledger.domain.replies import drops_request
from retryledger.domain.urls import normalise

_parsed = lru_cache(maxsize=256)(httpx.URL)  # parsing costs a tenth of a whole request
_OF_SUBMISSION = ("content-", "idempotency-key", "if-", "webhook-")


@dataclass(repr=False)
class Outgoing:
    method: str
    url: httpx.URL
    headers: dict[str, str] = field(default_factory=dict)
    content: bytes | None = None
    trusted: bool = True
    """Whether it goes where the configuration or the caller said, and may carry credentials."""
    fresh: bool = False
    """Whether it must not risk a kept-alive connection."""
    cookies: httpx.Cookies | None = None
    """Those that were set earlier in its chain of redirects."""
    auth: Any = None


def submission(kind: Kind, payload: Payload, idempotency_key: str) -> Outgoing:
    values = _values(kind, payload)
    content, content_type = payload.body, payload.content_type
    if kind.form is not None:
        content = urlencode(placeholders.fill(kind.form, values)).encode()
        content_type = "application/x-www-form-urlencoded"
    elif isinstance(kind.body, str):
        content, content_type = placeholders.fill(kind.body, values).encode(), None
    elif kind.body is not None:
        content = json.dumps(placeholders.fill(kind.body, values)).encode()
        content_type = "application/json"
    headers = {"idempotency-key": idempotency_key}
    if content_type:
        headers["content-type"] = content_type
    if kind.headers:
        headers |= kind.filled_headers(values)
    headers |= {**payload.tracing, **payload.headers}
    return Outgoing(kind.method_for(payload), _target(kind, payload, values), headers, content)


def poll(kind: Kind, payload: Payload, ticket: str) -> Outgoing:
    values = _values(kind, payload) | {"ticket": ticket}
    headers = kind.filled_headers(values) | _without_body_headers(payload.headers)
    if kind.poll is None:
        raise InvalidInput("the kind has no `poll` setting")
    if kind.poll != LOCATION:
        return Outgoing("GET", parse_url(placeholders.fill(kind.poll, values, _in_url)), headers)
    url, target = parse_url(ticket), _target(kind, payload, values)
    if _same_origin(url, target):
        return Outgoing("GET", _with_login(url, target), headers)
    return Outgoing("GET", url, trusted=False)


def redirected(kind: Kind, sent: Outgoing, response: httpx.Response, location: str) -> Outgoing:
    url = located(sent.url, location)
    cookies = sent.cookies or httpx.Cookies()
    cookies.extract_cookies(response)
    after = replace(sent, url=url, cookies=cookies)
    if drops_request(sent.method, response.status_code):
        after.method, after.content = "GET", None
        after.headers = _without_body_headers(sent.headers)
    if _same_origin(url, sent.url):
        after.url = _with_login(url, sent.url)
        return after
    if after.content and placeholders.variables(kind.template):
        raise InvalidInput("not following a redirect to another origin: the body holds credentials")
    after.headers = {name: v for name, v in after.headers.items() if name in HARMLESS_HEADERS}
    after.trusted = False
    return after


def located(url: httpx.URL, location: str) -> httpx.URL:
    """Where a Location header points."""
    try:
        return parse_url(str(url.copy_with(userinfo=b"").join(location.strip())))
    except (httpx.InvalidURL, ValueError):  # its message would quote the reply
        raise InvalidInput("its Location is not an http or https URL") from None


def _without_body_headers(headers: Mapping[str, str]) -> dict[str, str]:
    """The headers that still apply to a GET that follows a submission."""
    return {name: value for name, value in headers.items() if not name.startswith(_OF_SUBMISSION)}


def _same_origin(a: httpx.URL, b: httpx.URL) -> bool:
    return (a.scheme, a.raw_host, a.port) == (b.scheme, b.raw_host, b.port)


def _with_login(url: httpx.URL, earlier: httpx.URL) -> httpx.URL:
    return (
        url.copy_with(userinfo=earlier.userinfo) if earlier.userinfo and not url.userinfo else url
    )


def _target(kind: Kind, payload: Payload, values: dict[str, str]) -> httpx.URL:
    if kind.endpoint is None:
        return _parsed(payload.url)  # checked when it was enqueued
    return parse_url(placeholders.fill(kind.endpoint, values, _in_url))


def _values(kind: Kind, payload: Payload) -> dict[str, str]:
    if not (kind.endpoint or kind.headers or kind.template or kind.poll):
        return {}
    return {"url": normalise(payload.url), "body": (payload.body or b"").decode(errors="replace")}


def _in_url(value: str) -> str:
    return quote(value, safe="")
