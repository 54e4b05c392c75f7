"""Asking for jobs: checking a request, and storing it."""

import json
import re
from collections.abc import Iterable, Sequence
from dataclasses import KW_ONLY, dataclass, field
from datetime import datetime
from functools import partial
from typing import Any, NamedTuple

from retryledger.adapters.config import placeholders
from retryledger.adapters.config.settings import Config, kind_name
from retryledger.adapters.http.address_guard import Guard, parse_url
from retryledger.adapters.payloads import Payload
from retryledger.adapters.store.store import Store
from retryledger.adapters.store.unit_of_work import Transaction
from retryledger.domain.commands import enqueue as commands
from retryledger.domain.commands.enqueue import DEFAULT_KIND, Trigger
from retryledger.domain.commands.step import Status, Step
from retryledger.domain.errors import InvalidInput
from retryledger.domain.job import Job

PER_COMMIT = 1000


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
    trigger: Trigger = "change"
    force: bool = False
    if_new: bool = False


@dataclass(frozen=True)
class Receipt:
    """What came of a request or an operator's command."""

    job: Job
    status: Status
    reason: str
    run_at: datetime | None
    """When the next request is expected; None if none is, or if it waits on the one in flight."""
    replaced: bool = False
    """The new payload took the place of an older one."""

    @classmethod
    def of(cls, step: Step, *, replaced: bool = False) -> "Receipt":
        reason = step.reason
        if replaced:
            reason += "; its payload was replaced"
        return cls(step.job, step.status, reason, step.job.run_at, replaced)


class Checked(NamedTuple):
    """A request that is fit to store."""

    request: Request
    job_id: str
    subject: str
    payload: Payload
    depth: int


def check(request: Request, config: Config, depth: int = 0) -> Checked:
    commands.check_trigger(request.trigger, request.force)
    name = kind_name(request.kind)
    if config.kinds and name not in config.kinds and name != DEFAULT_KIND:
        raise InvalidInput(f"no kind is called {name!r}; there is {', '.join(config.kinds)}")
    if request.key is not None and not (isinstance(request.key, str) and request.key.strip()):
        raise InvalidInput("a key must be text, and not blank")
    kind = config.kind(name)
    url = request.url.strip() if isinstance(request.url, str) else request.url
    host = parse_url(url).raw_host.decode()
    if kind.endpoint is None:
        Guard(config.public_only, config.allow_link_local).check(host)
    payload = _payload(request, url)
    if payload.body is not None and kind.template is not None:
        if "body" not in placeholders.fields(kind.template):
            raise InvalidInput(
                f"the kind {name} has a body of its own with no {{body}} for this one"
            )
        if payload.body.decode(errors="replace").encode() != payload.body:
            raise InvalidInput(f"the kind {name} puts the body into text, so it must be UTF-8")
    subject = kind.subject(url)
    body = b"" if kind.coalesce else payload.body or b""
    id = commands.job_id(subject, kind=name, key=request.key, body=body)
    return Checked(request, id, subject, payload, depth)


def enqueue_all(store: Store, config: Config, requests: Iterable[Request]) -> list[Receipt]:
    """Check every request, and only then store them, in few commits."""
    checked = [check(request, config) for request in requests]
    receipts = []
    for start in range(0, len(checked), PER_COMMIT):
        batch = checked[start : start + PER_COMMIT]
        receipts += store.write(partial(enqueue, config=config, batch=batch))
    return receipts


def enqueue(transaction: Transaction, config: Config, batch: Sequence[Checked]) -> list[Receipt]:
    jobs = transaction.jobs([checked.job_id for checked in batch])
    receipts = []
    for request, id, subject, payload, depth in batch:
        before, ref = jobs.get(id), payload.ref
        if before is None:
            step = commands.create(
                subject,
                transaction.now,
                kind=request.kind,
                key=request.key,
                id=id,
                payload=ref,
                depth=depth,
                configured=request.kind in config.kinds,
            )
        elif request.if_new:
            step = Step(before, (), "skipped", "the job already exists")
        else:
            step = commands.request(
                before,
                transaction.now,
                config.policy_for(request.kind),
                trigger=request.trigger,
                payload=ref,
                url=subject,
                force=request.force,
                depth=depth,
            )
        jobs[id] = transaction.append(step).job
        old = before.payload if before else None
        if step.job.payload != old:
            transaction.put_blob(id, ref, "payload", payload.dump())
        receipts.append(Receipt.of(step, replaced=old not in (None, step.job.payload)))
    return receipts


def _payload(request: Request, url: str) -> Payload:
    body, content_type = request.body, request.content_type
    if content_type is not None and not re.fullmatch(r"[ -~]+", content_type):
        raise InvalidInput("a content type must be printable ASCII on one line")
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
    if body and content_type is None and _is_json(body):
        content_type = "application/json"
    return Payload(url, body, content_type)


def _is_json(body: bytes) -> bool:
    try:
        return body.lstrip()[:1] in (b"{", b"[") and json.loads(body) is not None
    except (ValueError, RecursionError):
        return False
