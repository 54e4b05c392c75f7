"""One run of one completion handler: an aggregate of its own, so that it cannot touch the job."""

from dataclasses import dataclass
from datetime import datetime
from typing import Literal

from retryledger.domain import events as ev
from retryledger.domain.errors import IllegalMove
from retryledger.domain.evolve import altered
from retryledger.domain.job import Job
from retryledger.domain.policy import Policy, grown
from retryledger.domain.time import after
from retryledger.domain.urls import digest


@dataclass(frozen=True, kw_only=True)
class HandlerRun:
    id: str
    origin: ev.HandlerScheduled
    version: int = 1
    status: Literal["pending", "running"] | ev.HandlerStatus = "pending"
    due_at: datetime | None
    """When to start it or, while it runs, when to presume it lost. None once it is over."""
    attempts: int = 0
    done: tuple[str, ...] = ()


@dataclass(frozen=True)
class HandlerResult:
    status: ev.HandlerStatus
    reason: str = ""
    final: bool = False
    """A failure that another try would not mend."""
    done: tuple[str, ...] = ()
    skipped: tuple[ev.SkippedItem, ...] = ()


def run_id(event: ev.HandlerScheduled) -> str:
    return digest("handler", event.job_id, str(event.job_version), event.handler)


def published_key(run: str) -> str:
    """The key of the job by which the run publishes its completion."""
    return f"publish:{run}"


def evolve_run(run: HandlerRun | None, event: ev.Event) -> HandlerRun:
    if run is None and isinstance(event, ev.HandlerScheduled):
        return HandlerRun(id=run_id(event), origin=event, due_at=event.at)
    if run and event.version == run.version + 1:
        run = altered(run, version=event.version)
        if isinstance(event, ev.HandlerStarted):
            return altered(
                run, status="running", due_at=event.expires_at, attempts=run.attempts + 1
            )
        if isinstance(event, ev.HandlerFinished):
            status = "pending" if event.retry_at else event.status
            return altered(run, status=status, due_at=event.retry_at, done=run.done + event.done)
    raise IllegalMove(f"{event.type} {event.version} does not fit this handler run")


def schedule(before: Job, ending: ev.Succeeded | ev.Failed, handler: str) -> ev.HandlerScheduled:
    return ev.HandlerScheduled(
        version=1,
        at=ending.at,
        job_id=before.id,
        job_version=ending.version,
        kind=before.kind,
        handler=handler,
        payload=held.payload if (held := before.claim or before.lapsed) else None,
        result=ending.reply.result,
        depth=before.depth,
    )


def start(run: HandlerRun, now: datetime, policy: Policy) -> ev.Event:
    """Start a run that is due. One that is due while running was lost, which costs an attempt."""
    if run.status == "running":
        return finish(
            run, HandlerResult("failed", "the worker did not report in time"), now, policy
        )
    expires_at = after(now, policy.handler_timeout)
    return ev.HandlerStarted(version=run.version + 1, at=now, expires_at=expires_at)


def finish(run: HandlerRun, verdict: HandlerResult, now: datetime, policy: Policy) -> ev.Event:
    retry_at = None
    if verdict.status == "failed" and not verdict.final and run.attempts < policy.handler_attempts:
        ceiling = max(policy.max_delay, policy.handler_delay)
        retry_at = after(now, grown(policy.handler_delay, 2, run.attempts - 1, ceiling))
    return ev.HandlerFinished(
        version=run.version + 1,
        at=now,
        status=verdict.status,
        reason=verdict.reason,
        retry_at=retry_at,
        done=verdict.done if retry_at else (),
        skipped=verdict.skipped,
    )
