"""Reading back what a job sent, and what came of it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from datetime import datetime
from typing import TypeVar

from retryledger.adapters.payloads import Payload, Result, load_result
from retryledger.adapters.store.unit_of_work import Transaction
from retryledger.domain.errors import StoreError
from retryledger.domain.events import Accepted, Claimed, LateReply, Polled
from retryledger.domain.evolve import evolve
from retryledger.domain.job import Claim, Job
from retryledger.domain.outcomes import Outcome, Reply

T = TypeVar("T")


@dataclass(frozen=True, kw_only=True)
class Exchange:
    """One submission and its reply."""

    number: int
    """Its place among the job's submissions, from 1."""
    at: datetime
    method: str | None
    url: str
    """Where it went, with secrets masked."""
    idempotency_key: str
    headers: Mapping[str, str] | None = field(repr=False)
    """The job's own headers, without those that its kind adds. None once they are erased."""
    body: bytes | None = field(repr=False)
    """The job's own body, before any template of its kind."""
    reply: Reply | None
    """None while the request is out."""
    result: Result | None
    """The reply's headers and body, unless it had none or they were erased."""


def exchanges(transaction: Transaction, job_id: str, limit: int | None) -> list[Exchange]:
    """The job's submissions, oldest first; with `limit`, only the latest."""
    claims: list[tuple[Job, Claim]] = []
    replies: dict[int, Reply] = {}
    tokens: dict[str, int] = {}
    job = None
    for event in transaction.replay(job_id, list) or ():
        job = evolve(job, event)
        if isinstance(event, Claimed) and job.claim:
            claims.append((job, job.claim))
            tokens[event.token] = job.submissions
        elif isinstance(event, LateReply):  # it is still what the server said
            replies[tokens.get(event.token, 0)] = event.reply
        elif (reply := getattr(event, "reply", None)) and not isinstance(event, Polled):
            accepted = isinstance(event, Accepted)
            replies[job.submissions] = (
                reply.model_copy(update={"result": None}) if accepted else reply
            )
    shown = claims if limit is None else claims[max(0, len(claims) - limit) :]
    return [
        _exchange(transaction, job, claim, replies.get(job.submissions)) for job, claim in shown
    ]


def result(transaction: Transaction, job: Job, *, last_reply: bool) -> Result | None:
    if not last_reply:
        return _result(transaction, job.id, job.result)
    last = job.last_reply
    # An acceptance refers to a ticket, which is no reply body.
    ref = last.result if last and last.outcome != Outcome.PENDING else None
    return _result(transaction, job.id, ref)


def _exchange(transaction: Transaction, job: Job, claim: Claim, reply: Reply | None) -> Exchange:
    payload = _load(transaction, job.id, claim.payload, Payload.load)
    typed = {"content-type": payload.content_type} if payload and payload.content_type else {}
    return Exchange(
        number=job.submissions,
        at=claim.at,
        method=claim.method,
        url=claim.endpoint or claim.url,
        idempotency_key=job.idempotency_key,
        headers=None if payload is None else {**typed, **payload.headers},
        body=payload.body if payload else None,
        reply=reply,
        result=_result(transaction, job.id, reply.result if reply else None),
    )


def _result(transaction: Transaction, job_id: str, ref: str | None) -> Result | None:
    return _load(transaction, job_id, ref, load_result)


def _load(
    transaction: Transaction, job_id: str, ref: str | None, load: Callable[[bytes], T]
) -> T | None:
    data = transaction.blob(job_id, ref)
    try:
        return None if data is None else load(data)
    except (ValueError, LookupError, TypeError):
        raise StoreError(f"a stored payload or result of the job {job_id} is damaged") from None
