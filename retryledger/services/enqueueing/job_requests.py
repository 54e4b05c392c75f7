"""A caller's request for a job, and the checks that it must pass before anything is stored."""

import json
import os
import re
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field
from datetime import datetime
from typing import Any, NamedTuple

from retryledger.adapters.config import placeholders
from retryledger.adapters.config.addresses import host_in
from retryledger.adapters.config.settings import Config, kind_name
from retryledger.adapters.payloads import Payload
from retryledger.adapters.tracing import current_trace
from retryledger.domain.commands.enqueue import Trigger, check_trigger
from retryledger.domain.errors import InvalidInput
from retryledger.domain.identity import DEFAULT_KIND, job_id, split_trace, usual_method
from retryledger.domain.text import TOKEN, check_header, printable
from retryledger.domain.time import Duration, after, seconds, utc

# The transport works these out from the request. A wrong one would corrupt the connection.
_FRAMING = ("connection", "upgrade")
_LONGEST_TAG = 200
_HIGHEST_PRIORITY = 2**31 - 1
_LAST_YEAR = 2200


@dataclass(frozen=True)
class Request:
    """One job to ask for. The fields are the arguments of `Ledger.enqueue`."""

    url: str = field(repr=False)
    _: KW_ONLY
    kind: str = DEFAULT_KIND
    key: str | None = None
    body: bytes | str | None = field(default=None, repr=False)
    json: Any = field(default=None, repr=False)
    content_type: str | None = None
    headers: Mapping[str, str] | None = field(default=None, repr=False)
    method: str | None = None
    delay: Duration | None = None
    at: datetime | None = None
    tag: str | None = None
    priority: int | None = None
    ordering_key: str | None = field(default=None, repr=False)
    trigger: Trigger = "change"
    force: bool = False
    if_new: bool = False


class Checked(NamedTuple):
    """A request that is fit to store. The inbox stores these names, so they must not change."""

    job_id: str
    kind: str
    configured: bool
    """Its kind has settings, which only a process that has them can apply."""
    subject: str
    """The URL that identifies the job, and that audits count it by."""
    payload: Payload
    salt: str
    """For the job's idempotency keys, should it be a new job."""
    key: str | None = None
    tag: str | None = None
    start_at: datetime | None = None
    delay: float | None = None
    priority: int | None = None
    ordering_key: str | None = None
    trigger: Trigger = "change"
    force: bool = False
    if_new: bool = False
    once: bool = False
    """Its key is to be delivered once, so it always gets the same idempotency key."""
    trace: str | None = None
    depth: int = 0
    from_schedule: bool = False

    def starts(self, now: datetime) -> datetime | None:
        return self.start_at if self.delay is None else after(now, self.delay)


def check(request: Request | str, config: Config, depth: int = 0) -> Checked:
    """`depth` is the number of handlers that led to the request."""
    if not isinstance(request, Request):
        request = Request(request)
    _check_labels(request, config)
    _check_timing(request)
    name, key, kind = request.kind, request.key, config.kind(request.kind)
    url = request.url.strip() if isinstance(request.url, str) else request.url
    host = host_in(url)
    if kind.endpoint is None:
        config.addresses(name).check(host)
    payload, template, subject = _payload(request, url), kind.template, kind.subject(url)
    if payload.body is not None and template is not None:
        _check_fit(payload.body, template, name)
    id = job_id(
        subject,
        kind=name,
        key=os.urandom(16).hex() if kind.once and key is None else key,
        body=payload.body or b"",
        method=payload.method,
        usual=kind.method or usual_method(payload.body is not None or template is not None),
        headers=payload.headers,
        coalesce=kind.coalesce,
        tag=request.tag,
    )
    return Checked(
        id,
        name,
        name in config.kinds,
        subject,
        payload,
        salt=os.urandom(6).hex(),
        key=key,
        tag=request.tag,
        start_at=request.at and utc(request.at),
        delay=None if request.delay is None else seconds(request.delay),
        priority=request.priority,
        ordering_key=request.ordering_key,
        trigger=request.trigger,
        force=bool(request.force),
        if_new=bool(request.if_new or kind.once),
        once=kind.once and key is not None,
        trace=current_trace(payload.tracing),
        depth=depth,
    )


def check_tag(tag: object) -> None:
    if not (_is_text(tag) and len(str(tag)) <= _LONGEST_TAG and printable(str(tag)) == tag):
        raise InvalidInput(f"a tag must be 1 to {_LONGEST_TAG} characters of printable text")


def is_json(body: bytes) -> bool:
    """Whether the body is a JSON object or array."""
    try:
        return body.lstrip()[:1] in (b"{", b"[") and json.loads(body) is not None
    except (ValueError, RecursionError):
        return False


def _is_text(value: object) -> bool:
    return isinstance(value, str) and bool(value.strip())


def _check_labels(request: Request, config: Config) -> None:
    if request.kind != DEFAULT_KIND and request.kind not in config.kinds:
        name = kind_name(request.kind)
        if config.kinds:
            raise InvalidInput(f"no kind is called {name!r}; there is {', '.join(config.kinds)}")
    if request.key is not None and not _is_text(request.key):
        raise InvalidInput("a key must be text, and not blank")
    if request.ordering_key is not None and not _is_text(request.ordering_key):
        raise InvalidInput("an ordering key must be text, and not blank")
    if request.tag is not None:
        check_tag(request.tag)


def _check_timing(request: Request) -> None:
    check_trigger(request.trigger, request.force)
    priority, at = request.priority, request.at
    if priority is not None and (type(priority) is not int or abs(priority) > _HIGHEST_PRIORITY):
        raise InvalidInput(
            f"a priority must be a whole number from -{_HIGHEST_PRIORITY} to {_HIGHEST_PRIORITY}"
        )
    if at is None:
        return
    if request.delay is not None:
        raise InvalidInput("give `delay` or `at`, not both")
    if not isinstance(at, datetime):
        raise InvalidInput("`at` must be a datetime with a time zone")
    if not 1970 <= at.year <= _LAST_YEAR:
        raise InvalidInput(f"`at` must lie in the years from 1970 to {_LAST_YEAR}")


def _check_fit(body: bytes, template: object, kind: str) -> None:
    if "body" not in placeholders.fields(template):
        raise InvalidInput(f"the kind {kind} has a body of its own with no {{body}} for this one")
    if body.decode(errors="replace").encode() != body:
        raise InvalidInput(f"the kind {kind} puts the body into text, so it must be UTF-8")


def _payload(request: Request, url: str) -> Payload:
    headers, tracing = ({}, {}) if request.headers is None else _headers(request.headers)
    content_type, method = headers.pop("content-type", request.content_type), request.method
    if request.content_type not in (None, content_type):
        raise InvalidInput("`content_type` and the Content-Type header contradict each other")
    if content_type is not None and not re.fullmatch(r"[ -~]+", content_type):
        raise InvalidInput("a content type must be printable ASCII on one line")
    if method is not None and not (isinstance(method, str) and re.fullmatch(TOKEN, method)):
        raise InvalidInput(f"{method!r} is not an HTTP method; write one such as PUT")
    body = _body(request)
    if body and content_type is None and (request.json is not None or is_json(body)):
        content_type = "application/json"
    return Payload(url, body, content_type, method and method.upper(), headers, tracing)


def _body(request: Request) -> bytes | None:
    body = request.body
    if body is not None and request.json is not None:
        raise InvalidInput("give `body` or `json`, not both")
    try:
        if request.json is not None:
            return json.dumps(request.json, allow_nan=False, separators=(",", ":")).encode()
        if isinstance(body, str):
            return body.encode(errors="surrogateescape")  # as the command line delivers bytes
    except (TypeError, ValueError) as error:
        raise InvalidInput(f"the body cannot be encoded: {error}") from None
    if body is not None and not isinstance(body, bytes):
        raise InvalidInput("a body must be bytes or text; pass anything else as `json`")
    return body


def _headers(given: Mapping[str, str]) -> tuple[dict[str, str], dict[str, str]]:
    """The request's own, and its trace headers. No message quotes a value, which may be secret."""
    if not isinstance(given, Mapping):
        raise InvalidInput("`headers` must map each header's name to its value")
    headers: dict[str, str] = {}
    for name, value in given.items():
        check_header(name, value)
        if name.lower() in _FRAMING:
            raise InvalidInput(f"the header {name} is set when the request is sent; leave it out")
        if name.lower() in headers:
            raise InvalidInput(f"the header {name} is given twice; join its values with a comma")
        headers[name.lower()] = value.strip()
    return split_trace(headers)
