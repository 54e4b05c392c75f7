"""A job's snapshot: its folded state as JSON, which loads as quickly however long its history is.

Most jobs are queued, claimed and done at the first try, and most of their fields then follow from
a few. Those are written briefly, in a third of the bytes. That is done only if the job reads back
equal, so a new field or rule can make a snapshot longer but never wrong.
"""

from contextlib import suppress
from datetime import timedelta
from functools import cache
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
# These stand under their own names in either form, as do the others that the SQL views read.
_NAMED = ("url", "key", "tag", "priority", "ordering_key", "trace", "once", "depth", "submissions")
_DAMAGE = (ArithmeticError, AttributeError, LookupError, TypeError, ValueError)


def dump_job(job: Job) -> str:
    if job.version <= 3 and _fields(job.id, brief := _brief(job)) == vars(job):
        return to_json(brief).decode()
    return _adapter(Job).serializer.to_json(job, exclude_defaults=True).decode()


def load_job(id: str, snapshot: Any) -> Job | None:
    """None if the snapshot is damaged."""
    with suppress(*_DAMAGE):
        if snapshot.startswith(_BRIEF):
            fields = _fields(id, from_json(snapshot))
            return altered(_NEW, **fields) if fields else None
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


def _brief(job: Job) -> dict[str, Any]:
    """`first` has a list for each of the three steps that the job has taken or is taking."""
    made, claim, reply = job.requeued_at, job.claim, job.last_reply
    steps: list[list[Any]] = [[job.id[:6], job.kind, job.salt, job.payload, _span(made - EPOCH)]]
    brief, fields, usual = {"first": steps}, vars(job), vars(_NEW)
    brief.update({name: fields[name] for name in _NAMED if fields[name] != usual[name]})
    if job.episode:
        sent = job.episode.started_at
        steps.append([_span(sent - made), job.budget, job.max_attempts])
        if claim:
            steps.append([_span(claim.due_at - sent), claim.token, claim.method, claim.endpoint])
        elif reply:
            steps.append([_span(job.updated_at - sent), reply.result, reply.duration])
            return brief | {"last_reply": {"outcome": reply.outcome.value, "status": reply.status}}
    return brief


def _fields(id: str, brief: dict[str, Any]) -> dict[str, Any] | None:
    (start, kind, salt, payload, since), *steps = brief["first"]
    if id[:6] != start or len(steps) == 1:
        return None
    made = EPOCH + since * MICROSECOND
    fields = vars(_NEW) | brief
    fields.update(id=id, kind=kind, salt=salt, payload=payload)
    fields["updated_at"] = fields["requeued_at"] = fields["due_at"] = made
    del fields["first"]
    if not steps:
        return fields
    (waited, fields["budget"], fields["max_attempts"]), (lasts, ref, *rest) = steps
    sent = made + waited * MICROSECOND
    end, fields["recent"] = sent + lasts * MICROSECOND, (sent,)
    if reply := fields["last_reply"]:
        outcome, (duration,) = Outcome(reply["outcome"]), rest
        fields.update(
            state=State.SUCCEEDED,
            version=3,
            updated_at=end,
            result=ref,
            last_reply=Reply(
                outcome=outcome, status=reply["status"], duration=duration, result=ref
            ),
            episode=altered(_EPISODE, started_at=sent, ended_at=end, ending="succeeded"),
        )
    else:
        method, endpoint = rest
        held = {"url": fields["url"], "payload": payload, "method": method, "endpoint": endpoint}
        fields.update(
            state=State.SUBMITTING,
            version=2,
            updated_at=sent,
            claim=altered(_CLAIM, at=sent, token=ref, due_at=end, **held),
            episode=altered(_EPISODE, started_at=sent),
        )
    return fields


def _span(time: timedelta) -> int:
    return time // MICROSECOND
