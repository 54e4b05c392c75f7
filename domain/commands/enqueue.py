"""Asking for a job: for the first time, and again by change, auto or explicit request."""

from datetime import datetime
from typing import Any, Literal

from retryledger.domain import events as ev
from retryledger.domain.commands.schedule import (
    Content,
    await_cron,
    calendar_of,
    requeue,
    requeue_for_change,
    reschedule,
    rewind,
)
from retryledger.domain.commands.step import Draft, Status, Step
from retryledger.domain.cron import Cron
from retryledger.domain.errors import InvalidInput
from retryledger.domain.evolve import evolve
from retryledger.domain.identity import DEFAULT_KIND, job_id
from retryledger.domain.job import FINISHED, Job, State
from retryledger.domain.policy import Policy
from retryledger.domain.retry_rules import auto_allowed_at, jittered, throttled_until
from retryledger.domain.text import guarded_url, shown_key, shown_url
from retryledger.domain.time import DAY, after, utc
from retryledger.domain.urls import digest

Trigger = Literal["change", "auto", "explicit"]
_Result = tuple[Status, str]


def create(
    url: str,
    now: datetime,
    *,
    kind: str = DEFAULT_KIND,
    key: str | None = None,
    id: str | None = None,
    ordering_key: str | None = None,
    start_at: datetime | None = None,
    policy: Policy | None = None,
    secret: bytes | None = None,
    **fields: Any,
) -> Step:
    """A new job, due now or at `start_at`. Under a `policy` with a cron, it waits for the next run.

    `fields` are any others of the event Created. `payload` is a reference to what the job sends,
    which is kept elsewhere. Give a random `salt` if another job may ever have this id, so that
    their idempotency keys differ. A job that is made `once` gets its salt from the ledger's
    `secret` instead, and so has the same idempotency key even if it is purged and made again.
    """
    id, now = id or job_id(url, kind=kind, key=key), utc(now)
    if fields.get("once"):
        fields["salt"] = digest(secret or b"", id, length=12)
    event = ev.Created(
        version=1,
        at=now,
        job_id=id,
        kind=kind,
        url=(guarded_url if fields.get("guarded") else shown_url)(url, secret),
        key=key and shown_key(key, secret),
        ordering_key=ordering_key and shown_key(ordering_key, secret),
        **fields,
    )
    job = evolve(None, event)
    draft = Draft(job, now)
    if policy and (calendar := calendar_of(job, policy)):
        await_cron(draft, calendar, start_at)
    elif start_at:
        _start_at(draft, start_at)
    return Step(draft.job, (event, *draft.events), "queued", "a new job")


def request(
    job: Job,
    now: datetime,
    policy: Policy,
    *,
    trigger: Trigger = "change",
    payload: str | None = None,
    url: str | None = None,
    force: bool = False,
    depth: int = 0,
    tag: str | None = None,
    start_at: datetime | None = None,
    by: str | None = None,
    if_new: bool = False,
    priority: int | None = None,
    ordering_key: str | None = None,
    trace: str | None = None,
    secret: bytes | None = None,
) -> Step:
    """Ask for an existing job again. It keeps whatever the request leaves out.

    The newest request that is taken decides the time: `start_at`, or else as soon as it may go.
    """
    check_trigger(trigger, force)
    draft = Draft(job, now)
    if if_new:
        _note_if_cancelled(draft)
        return draft.done("skipped", "the job already exists")
    rewind(draft, policy)
    if tag not in (None, job.tag) and not draft.offer(ev.Tagged, tag=tag):
        return draft.done("refused", "the job with this key has another tag")
    if trigger == "auto" and (job.paused or job.cancelled):
        _note_if_cancelled(draft)
        return draft.done("refused", f"it is {'paused' if job.paused else 'cancelled'}")

    moved = shown_url(url, secret) if url else None
    content = Content(payload or job.payload, depth, trace, None if moved == job.url else moved)
    to_end = False
    if trigger == "explicit":
        status, reason = _explicit(draft, policy, content, force=force, by=by)
        to_end = _is_new(content, job)
        if status != "skipped":
            _start_at(draft, start_at)
    elif calendar := calendar_of(job, policy):
        status, reason = _for_next_run(draft, policy, content, calendar, start_at)
    elif trigger == "auto":
        status, reason = _auto(draft, policy, content, start_at)
        to_end = status == "queued"
    else:
        status, reason = _change(draft, policy, content)
        _start_at(draft, start_at)
        to_end = True

    priority = job.priority if priority is None else priority
    line = shown_key(ordering_key, secret) if ordering_key else job.ordering_key
    # What is asked for last must arrive last, even if it is merged into an earlier job.
    placed = (line and to_end) or (priority, line) != (job.priority, job.ordering_key)
    if placed and status != "refused":
        draft.add(ev.Placed, priority=priority, ordering_key=line)
    return draft.done(status, reason)


def check_trigger(trigger: str, force: bool) -> None:
    if trigger not in ("change", "auto", "explicit"):
        raise InvalidInput(f"no trigger is called {trigger!r}; choose change, auto or explicit")
    if force and trigger != "explicit":
        raise InvalidInput("only an explicit request can be forced")


def _change(draft: Draft, policy: Policy, content: Content) -> _Result:
    job = draft.job
    finished = job.state in FINISHED
    if requeue_for_change(draft, policy, content, since=draft.now):
        return "queued" if finished else "merged", draft.job.reason
    # A follow-up that already covers this change needs no second event.
    if not job.follow_up or job.follow_up_carried or _is_new(content, job):
        draft.add(ev.Changed, due_at=throttled_until(job, policy), **content._asdict())
    if finished:
        return "throttled", "it ran recently, so the change has to wait"
    return "merged", f"it is already {'paused' if job.paused else job.state}"


def _auto(draft: Draft, policy: Policy, content: Content, start_at: datetime | None) -> _Result:
    """A request that finds the job waiting must not change when it goes."""
    job = draft.job
    if job.state not in FINISHED:
        if content.payload != job.payload:
            return "refused", f"it is {job.state} with another payload; send a change"
        return "merged", f"it is already {job.state}"
    allowed_at = auto_allowed_at(job, policy)
    if allowed_at is None or draft.now < allowed_at:
        _note_refusal(draft)
        return "refused", f"its lifetime count of {job.lifetime} is past the limit"
    due_at = after(draft.now, jittered(policy.backoff(job.lifetime + 1), job, policy))
    requeue(draft, policy, "auto", due_at, content)
    _start_at(draft, start_at)
    return "queued", draft.job.reason


def _explicit(
    draft: Draft, policy: Policy, content: Content, *, force: bool, by: str | None
) -> _Result:
    job = draft.job
    # To submit again what the server has accepted would have the work done twice.
    accepted = job.lapsed and job.lapsed.poll_deadline and job.lapsed.payload == content.payload
    if accepted and not force:
        draft.add(ev.Reclaimed, poll_deadline=after(draft.now, policy.poll_deadline), by=by)
        return "queued", "the server has accepted it, so polling goes on"
    # Asking again must not send a job that is already due to the back of the line.
    due_at = min(job.due_at, draft.now) if job.state == State.QUEUED else draft.now
    if requeue(draft, policy, "explicit", due_at, content, forced=force, by=by):
        return "queued", draft.job.reason
    if content.payload == job.payload:
        return "skipped", "it is submitting"
    _change(draft, policy, content)
    return "merged", "it is submitting; the new payload follows"


def _for_next_run(
    draft: Draft, policy: Policy, content: Content, calendar: Cron, start_at: datetime | None
) -> _Result:
    """Only its cron says when the job runs, so that a program can ask for it at every start."""
    reschedule(draft, policy)
    job = draft.job
    if job.at_rest:  # it was cancelled, or its server had said that it is gone
        requeue(draft, policy, "change", draft.now, content)
        await_cron(draft, calendar, start_at)
        return "queued", "it runs by its cron again"
    if _is_new(content, job):
        draft.add(ev.Changed, **content._asdict())
    if job.start_at and job.start_at > draft.now:  # the cron may have changed
        await_cron(draft, calendar, start_at)
    return "merged", "it runs by its cron"


def _is_new(content: Content, job: Job) -> bool:
    return content.payload != job.payload or bool(content.url)


def _start_at(draft: Draft, start_at: datetime | None) -> None:
    """Set, move or withdraw the time before which the job must not go. A past time is none."""

    def ahead(moment: datetime | None) -> datetime | None:
        return utc(moment) if moment and utc(moment) > draft.now else None

    if ahead(start_at) != ahead(draft.job.start_at):
        draft.add(ev.Scheduled, start_at=ahead(start_at))


def _note_if_cancelled(draft: Draft) -> None:
    if draft.job.cancelled:
        _note_refusal(draft)


def _note_refusal(draft: Draft) -> None:
    """A purge spares a job that is still asked for, since a new one would run at once."""
    noted = draft.job.refused_at
    if noted is None or draft.now >= after(noted, DAY):
        draft.add(ev.Refused)
