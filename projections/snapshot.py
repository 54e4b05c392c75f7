"""A job's snapshot: its folded state as JSON, which loads as quickly however long its history is.

Most jobs are queued, claimed and done at the first try, and most of their fields then follow from
a few. Those are written briefly, in a third of the bytes. It matters in flight too, because a page
of SQLite stays as large as its rows ever were.
"""

from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from functools import cache
from operator import itemgetter
from typing import Any

from pydantic import TypeAdapter
from pydantic_core import from_json, to_json

from retryledger.domain.evolve import altered
from retryledger.domain.handler_run import HandlerRun
from retryledger.domain.job import Claim, Episode, Job
from retryledger.domain.outcomes import Outcome, Reply
from retryledger.domain.states import State
from retryledger.domain.time import EPOCH, MICROSECOND

_adapter = cache(TypeAdapter[Any])  # on first use, since making one slows a command's start

_BRIEF = '{"first":'
_TIMES: dict[str, Any] = dict.fromkeys(("updated_at", "requeued_at", "due_at"), EPOCH)
_NEW = Job(id="", kind="", url="", state=State.QUEUED, version=1, **_TIMES)
_CLAIM = Claim(version=2, at=EPOCH, url="", token=None, due_at=EPOCH)
_EPISODE = Episode(number=1, started_at=EPOCH, submissions=1)
_REPLY = Reply(outcome=Outcome.OK)
_STEPS = {1: State.QUEUED, 2: State.SUBMITTING, 3: State.SUCCEEDED}
# These stand under their own names in either form, as does all else that the SQL views read.
_NAMED = ("url", "key", "tag", "priority", "ordering_key", "trace", "once", "depth", "submissions")
_DAMAGE = (ArithmeticError, AttributeError, LookupError, TypeError, ValueError)


def _differs_only(usual: object, *names: str) -> Callable[[object], bool]:
    """A test that a value is like `usual` in every other field, including any added later."""
    others = itemgetter(*(vars(usual).keys() - names))
    expected = others(vars(usual))
    return lambda value: value is None or others(vars(value)) == expected


_is_plain_job = _differs_only(
    _NEW,
    *(*_NAMED, *_TIMES, "id", "kind", "salt", "payload", "state", "version", "budget"),
    *("max_attempts", "claim", "episode", "recent", "result", "last_reply"),
)
_is_plain_claim = _differs_only(
    _CLAIM, "at", "url", "token", "due_at", "payload", "method", "endpoint"
)
_is_plain_reply = _differs_only(_REPLY, "status", "duration", "result")


def dump_job(job: Job) -> str:
    if _is_first_try(job):
        return to_json(_brief(job)).decode()
    return _adapter(Job).serializer.to_json(job, exclude_defaults=True).decode()


def load_job(id: str, snapshot: Any) -> Job | None:
    """None if the snapshot is damaged."""
    with suppress(*_DAMAGE):
        if snapshot.startswith(_BRIEF):
            return _from_brief(id, from_json(snapshot))
        job: Job = _adapter(Job).validate_json(snapshot)
        return job if job.id == id else None
    return None


def dump_run(run: HandlerRun) -> str:
    return _adapter(HandlerRun).dump_json(run, exclude_defaults=True).decode()


def load_run(id: str, snapshot: Any) -> HandlerRun | None:
    with suppress(*_DAMAGE):
        run: HandlerRun = _adapter(HandlerRun).validate_json(snapshot)
        return run if run.id == id else None
    return None


def _is_first_try(job: Job) -> bool:
    return (
        _STEPS.get(job.version) == job.state
        and job.due_at == job.requeued_at
        and (job.episode is None or job.episode.started_at >= job.due_at)
        and _is_plain_job(job)
        and _is_plain_claim(job.claim)
        and _is_plain_reply(job.last_reply)
    )


def _brief(job: Job) -> dict[str, Any]:
    """`first` has a list for each of the three steps that the job has taken or is taking."""
    made, claim, reply = job.requeued_at, job.claim, job.last_reply
    steps: list[list[Any]] = [[job.id[:6], job.kind, job.salt, job.payload, _span(made - EPOCH)]]
    brief: dict[str, Any] = {"first": steps}
    fields, usual = vars(job), vars(_NEW)
    for name in _NAMED:
        if fields[name] != usual[name]:
            brief[name] = fields[name]
    if job.episode:
        sent = job.episode.started_at
        steps.append([_span(sent - made), job.budget, job.max_attempts])
        if claim:
            steps.append([_span(claim.due_at - sent), claim.token, claim.method, claim.endpoint])
        elif reply:
            steps.append([_span(job.updated_at - sent), reply.result, reply.duration])
            brief["last_reply"] = {"outcome": "ok", "status": reply.status}
    return brief


def _from_brief(id: str, fields: dict[str, Any]) -> Job | None:
    (start, fields["kind"], fields["salt"], fields["payload"], since), *steps = fields.pop("first")
    if id[:6] != start:
        return None
    made = EPOCH + since * MICROSECOND
    fields["updated_at"] = fields["requeued_at"] = fields["due_at"] = made
    if not steps:
        return altered(_NEW, id=id, **fields)
    (waited, fields["budget"], fields["max_attempts"]), (lasts, ref, *rest) = steps
    sent = made + waited * MICROSECOND
    end = sent + lasts * MICROSECOND
    if reply := fields.get("last_reply"):
        fields.update(
            state=State.SUCCEEDED,
            version=3,
            updated_at=end,
            result=ref,
            last_reply=Reply(**reply, duration=rest[0], result=ref),
            episode=altered(_EPISODE, started_at=sent, ended_at=end, ending="succeeded"),
        )
    else:
        method, endpoint = rest
        held = {"url": fields["url"], "payload": fields["payload"], "endpoint": endpoint}
        fields.update(
            state=State.SUBMITTING,
            version=2,
            updated_at=sent,
            claim=altered(_CLAIM, at=sent, token=ref, due_at=end, method=method, **held),
            episode=altered(_EPISODE, started_at=sent),
        )
    return altered(_NEW, id=id, recent=(sent,), **fields)


def _span(time: timedelta) -> int:
    return time // MICROSECOND
