"""A caller's request for a job, and the checks that it must pass before anything is stored."""

import json
import re
import secrets
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field
from datetime import datetime
from typing import Any, NamedTuple

from retryledger.adapters.config import placeholders
from retryledger.adapters.config.addresses import host_in
from retryledger.adapters.config.kinds import TOKEN
from retryledger.adapters.config.settings import Config, kind_name
from retryledger.adapters.payloads import Payload
from retryledger.adapters.tracing import current_trace
from retryledger.domain.commands.enqueue import Trigger, check_trigger
from retryledger.domain.errors import InvalidInput
from retryledger.domain.identity import DEFAULT_KIND, job_id, split_trace, usual_method
from retryledger.domain.text import printable
from retryledger.domain.time import Duration, after, seconds, utc

_TOKEN = re.compile(TOKEN)
# The transport works these out from the request. A wrong one would corrupt the connection.
_FRAMING = ("connection", "content-length", "transfer-encoding", "upgrade")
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
    """A request that is fit to store."""

    request: Request
    job_id: str
    subject: str
    """The URL that identifies the job, and that audits count it by."""
    payload: Payload
    depth: int
    configured: bool
    """Its kind has settings, which only a process that has them can apply."""
    if_new: bool
    salt: str
    """For the job's idempotency keys, should it be a new job."""
    from_schedule: bool = False
    once: bool = False
    """Its key is to be delivered once, so it always gets the same idempotency key."""
    trace: str | None = None

    def start_at(self, now: datetime) -> datetime | None:
        delay = self.request.delay
        return self.request.at if delay is None else after(now, seconds(delay))


def check(request: Request, config: Config, depth: int = 0) -> Checked:
    check_trigger(request.trigger, request.force)
    name = kind_name(request.kind)
    if config.kinds and name not in config.kinds and name != DEFAULT_KIND:
        raise InvalidInput(f"no kind is called {name!r}; there is {', '.join(config.kinds)}")
    if request.key is not None and not (isinstance(request.key, str) and request.key.strip()):
        raise InvalidInput("a key must be text, and not blank")
    if request.tag is not None:
        check_tag(request.tag)
    _check_order(request)
    _check_time(request)
    kind = config.kind(name)
    url = request.url.strip() if isinstance(request.url, str) else request.url
    host = host_in(url)
    if kind.endpoint is None:
        config.addresses(name).check(host)
    payload = _payload(request, url)
    if payload.body is not None and kind.template is not None:
        if "body" not in placeholders.fields(kind.template):
            raise InvalidInput(
                f"the kind {name} has a body of its own with no {{body}} for this one"
            )
        if payload.body.decode(errors="replace").encode() != payload.body:
            raise InvalidInput(f"the kind {name} puts the body into text, so it must be UTF-8")
    subject = kind.subject(url)
    has_body = payload.body is not None or kind.template is not None
    id = job_id(
        subject,
        kind=name,
        key=secrets.token_hex(16) if kind.once and request.key is None else request.key,
        body=payload.body or b"",
        method=payload.method,
        usual=kind.method or usual_method(has_body),
        headers=payload.headers,
        coalesce=kind.coalesce,
        tag=request.tag,
    )
    if_new = request.if_new or kind.once
    salt, configured = secrets.token_hex(6), name in config.kinds
    return Checked(
        *(request, id, subject, payload, depth, configured, if_new, salt),
        once=kind.once and request.key is not None,
        trace=current_trace(payload.tracing),
    )


def check_tag(tag: object) -> None:
    fits = isinstance(tag, str) and tag.strip() and len(tag) <= _LONGEST_TAG
    if not fits or printable(str(tag)) != tag:
        raise InvalidInput(f"a tag must be 1 to {_LONGEST_TAG} characters of printable text")


def _check_order(request: Request) -> None:
    priority = 0 if request.priority is None else request.priority
    if type(priority) is not int or abs(priority) > _HIGHEST_PRIORITY:
        raise InvalidInput(
            f"a priority must be a whole number from -{_HIGHEST_PRIORITY} to {_HIGHEST_PRIORITY}"
        )
    key = request.ordering_key
    if key is not None and not (isinstance(key, str) and key.strip()):
        raise InvalidInput("an ordering key must be text, and not blank")


def _check_time(request: Request) -> None:
    if request.delay is not None and request.at is not None:
        raise InvalidInput("give `delay` or `at`, not both")
    if request.delay is not None:
        seconds(request.delay)
    if request.at is not None:
        if not isinstance(request.at, datetime):
            raise InvalidInput("`at` must be a datetime with a time zone")
        if not 1970 <= request.at.year <= _LAST_YEAR:
            raise InvalidInput(f"`at` must lie in the years from 1970 to {_LAST_YEAR}")
        utc(request.at)


def _payload(request: Request, url: str) -> Payload:
    headers = _headers(request.headers)
    body, content_type = request.body, headers.pop("content-type", request.content_type)
    if request.content_type not in (None, content_type):
        raise InvalidInput("`content_type` and the Content-Type header contradict each other")
    if content_type is not None and not re.fullmatch(r"[ -~]+", content_type):
        raise InvalidInput("a content type must be printable ASCII on one line")
    method = request.method
    if method is not None and not (isinstance(method, str) and _TOKEN.fullmatch(method)):
        raise InvalidInput(f"{method!r} is not an HTTP method; write one such as PUT")
    if not isinstance(body, bytes | str | None):
        raise InvalidInput("a body must be bytes or text; pass anything else as `json`")
    if request.json is not None and body is not None:
        raise InvalidInput("give `body` or `json`, not both")
    try:
        if request.json is not None:
            body = json.dumps(request.json, allow_nan=False, separators=(",", ":"))
            content_type = content_type or "application/json"
        if isinstance(body, str):
            body = body.encode(errors="surrogateescape")  # as the command line delivers bytes
    except (TypeError, ValueError) as error:
        raise InvalidInput(f"the body cannot be encoded: {error}") from None
    if body and content_type is None and is_json(body):
        content_type = "application/json"
    own, tracing = split_trace(headers)
    return Payload(url, body, content_type, method and method.upper(), own, tracing)


def _headers(given: Mapping[str, str] | None) -> dict[str, str]:
    """The messages never quote a value, which may be a credential."""
    if not isinstance(given, Mapping | None):
        raise InvalidInput("`headers` must map each header's name to its value")
    headers: dict[str, str] = {}
    for name, value in (given or {}).items():
        if not (isinstance(name, str) and _TOKEN.fullmatch(name)):
            raise InvalidInput("a header's name may hold only letters, digits and signs such as -")
        if not (isinstance(value, str) and re.fullmatch(r"[\t -~]*", value)):
            raise InvalidInput(f"the header {name} must be printable ASCII text on one line")
        if name.lower() in _FRAMING:
            raise InvalidInput(f"the header {name} is set when the request is sent; leave it out")
        if name.lower() in headers:
            raise InvalidInput(f"the header {name} is given twice; join its values with a comma")
        headers[name.lower()] = value.strip()
    return headers


def is_json(body: bytes) -> bool:
    """Whether the body is a JSON object or array."""
    try:
        return body.lstrip()[:1] in (b"{", b"[") and json.loads(body) is not None
    except (ValueError, RecursionError):
        return False
