"""From a kind and a payload to the request that goes out."""

import json
import re
from dataclasses import dataclass, field
from urllib.parse import quote, urlencode

import httpx

from retryledger.adapters.config import placeholders
from retryledger.adapters.config.kinds import LOCATION, Kind
from retryledger.adapters.http.address_guard import parse_url
from retryledger.adapters.payloads import Payload
from retryledger.domain.errors import InvalidInput
from retryledger.domain.urls import normalise

PLAIN_HEADERS = {"user-agent": "retryledger", "accept": "*/*", "accept-encoding": "gzip, deflate"}
_NO_TIMEOUTS = httpx.Timeout(None).as_dict()


@dataclass(repr=False)
class Outgoing:
    method: str
    url: httpx.URL
    headers: dict[str, str] = field(default_factory=dict)
    content: bytes | None = None
    trusted: bool = True
    """Whether it goes where the configuration or the caller said, and may carry credentials."""


def method_of(kind: Kind, payload: Payload) -> str:
    return kind.method or ("GET" if payload.body is None and kind.template is None else "POST")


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
        headers |= _headers(kind, values)
    return Outgoing(method_of(kind, payload), _target(kind, payload, values), headers, content)


def poll(kind: Kind, payload: Payload, ticket: str) -> Outgoing:
    values = _values(kind, payload) | {"ticket": ticket}
    headers = _headers(kind, values)
    if kind.poll is None:
        raise InvalidInput("the kind has no `poll` setting")
    if kind.poll != LOCATION:
        return Outgoing("GET", parse_url(placeholders.fill(kind.poll, values, _in_url)), headers)
    url, target = parse_url(ticket), _target(kind, payload, values)
    if same_origin(url, target):
        return Outgoing("GET", _with_login(url, target), headers)
    return Outgoing("GET", url, trusted=False)


def redirected(kind: Kind, sent: Outgoing, status: int, location: str) -> Outgoing:
    url = parse_url(str(sent.url.join(location)))
    keeps_body = status in (307, 308) or (status != 303 and sent.method != "POST")
    method = sent.method if keeps_body or sent.method == "HEAD" else "GET"
    content = sent.content if keeps_body else None
    headers = {n: v for n, v in sent.headers.items() if keeps_body or n != "content-type"}
    if same_origin(url, sent.url):
        return Outgoing(method, _with_login(url, sent.url), headers, content, sent.trusted)
    if content and placeholders.variables(kind.template):
        raise InvalidInput("not following a redirect to another origin: the body holds credentials")
    headers = {n: v for n, v in headers.items() if n in ("content-type", "idempotency-key")}
    return Outgoing(method, url, headers, content, trusted=False)


def bare_request(outgoing: Outgoing) -> httpx.Request:
    """A request with none of a client's own headers, cookies, parameters or timeouts."""
    content = outgoing.content or b""
    headers = {"host": outgoing.url.netloc.decode(), **PLAIN_HEADERS, **outgoing.headers}
    if content or outgoing.method in ("POST", "PUT", "PATCH"):
        headers["content-length"] = str(len(content))
    return httpx.Request(
        outgoing.method,
        outgoing.url,
        headers=headers,
        stream=httpx.ByteStream(content),
        extensions={"timeout": _NO_TIMEOUTS},
    )


def same_origin(a: httpx.URL, b: httpx.URL) -> bool:
    return (a.scheme, a.raw_host, a.port) == (b.scheme, b.raw_host, b.port)


def _with_login(url: httpx.URL, earlier: httpx.URL) -> httpx.URL:
    return (
        url.copy_with(userinfo=earlier.userinfo) if earlier.userinfo and not url.userinfo else url
    )


def _target(kind: Kind, payload: Payload, values: dict[str, str]) -> httpx.URL:
    if kind.endpoint is None:
        return httpx.URL(payload.url)  # checked when it was enqueued
    return parse_url(placeholders.fill(kind.endpoint, values, _in_url))


def _values(kind: Kind, payload: Payload) -> dict[str, str]:
    if not (kind.endpoint or kind.headers or kind.template or kind.poll):
        return {}
    return {"url": normalise(payload.url), "body": (payload.body or b"").decode(errors="replace")}


def _headers(kind: Kind, values: dict[str, str]) -> dict[str, str]:
    headers = {
        name.lower(): placeholders.fill(value, values) for name, value in kind.headers.items()
    }
    for name, value in headers.items():
        if not re.fullmatch(r"[\t -~]*", value):
            raise InvalidInput(f"the header {name} must be printable ASCII on one line")
    return headers


def _in_url(value: str) -> str:
    return quote(value, safe="")
