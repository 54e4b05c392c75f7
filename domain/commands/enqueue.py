"""Asking for a job: for the first time, and again by change, auto, explicit or schedule."""

from datetime import datetime
from typing import Literal, NamedTuple

from retryledger.domain import events as ev
from retryledger.domain.commands.schedule import calendar_of, reschedule
from retryledger.domain.commands.step import Draft, Step
from retryledger.domain.cron import Cron
from retryledger.domain.errors import InvalidInput
from retryledger.domain.evolve import evolve
from retryledger.domain.identity import DEFAULT_KIND, job_id
from retryledger.domain.job import Job
from retryledger.domain.masking import mask, mask_text
from retryledger.domain.policy import Policy
from retryledger.domain.retry_rules import (
    auto_allowed_at,
    budget_frees_at,
    jittered,
    throttled_until,
)
from retryledger.domain.states import FINISHED, WAITING, State
from retryledger.domain.text import printable
from retryledger.domain.time import DAY, after, utc
from retryledger.domain.urls import digest, normalise

Trigger = Literal["change", "auto", "explicit"]


class Content(NamedTuple):
    """What a request brings to its job."""

    payload: str | None
    url: str | None
    depth: int
    trace: str | None = None


def create(
    url: str,
    now: datetime,
    *,
    kind: str = DEFAULT_KIND,
    key: str | None = None,
    id: str | None = None,
    payload: str | None = None,
    depth: int = 0,
    configured: bool = False,
    tag: str | None = None,
    salt: str | None = None,
    start_at: datetime | None = None,
    guarded: bool = False,
    from_schedule: bool = False,
    once: bool = False,
    priority: int = 0,
    ordering_key: str | None = None,
    trace: str | None = None,
    site: str | None = None,
    policy: Policy | None = None,
    secret: bytes | None = None,
) -> Step:
    """A new job, due now or at `start_at`. Under a `policy` with a cron, it waits for the next run.

    `payload` is a reference to what it sends, which is kept elsewhere. Give a random `salt` if
    another job may ever have this id, so that their idempotency keys differ. A job that is made
    `once` gets its salt from the ledger's `secret` instead, and so has the same idempotency key
    even if it is purged and made again.
    """
    id = id or job_id(url, kind=kind, key=key)
    if once:
        salt = digest(secret or b"", id, length=12)
    event = ev.Created(
        version=1,
        at=utc(now),
        job_id=id,
        kind=kind,
        url=shown_url(url, secret),
        key=None if key is None else shown_key(key, secret),
        payload=payload,
        depth=depth,
        configured=configured,
        tag=tag,
        salt=salt,
        guarded=guarded,
        from_schedule=from_schedule,
        once=once,
        priority=priority,
        ordering_key=ordering_key and shown_key(ordering_key, secret),
        trace=trace,
        site=site,
    )
    draft = Draft(evolve(None, event), now)
    if policy and (calendar := calendar_of(draft.job, policy)):
        start_at = calendar.first_from(max(draft.now, utc(start_at or now)))
    _start_at(draft, start_at)
    return Step(draft.job, (event, *draft.events), "queued", "a new job")


def shown_url(url: str, secret: bytes | None = None) -> str:
    """A URL as events hold it. `secret` is the ledger's own: see `mask`."""
    return printable(mask(normalise(url), secret))


def shown_key(key: str, secret: bytes | None = None) -> str:
    return printable(mask_text(key, secret))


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
        if job.cancelled:
            _note_refusal(draft)
        return draft.done("skipped", "the job already exists")
    draft.rewind()
    if tag not in (None, job.tag) and not draft.offer(ev.Tagged, tag=tag):
        return draft.done("refused", "the job with this key has another tag")
    moved = shown_url(url, secret) if url else None
    content = Content(payload or job.payload, None if moved == job.url else moved, depth, trace)
    calendar = None if trigger == "explicit" else calendar_of(job, policy)
    if calendar and not (trigger == "auto" and (job.cancelled or job.paused)):
        step = _for_next_run(draft, policy, content, calendar)
        start_at = draft.job.start_at
    elif trigger == "auto":
        step = _auto(draft, policy, content)
    elif trigger == "change":
        step = _change(draft, policy, content)
    else:
        step = _explicit(draft, policy, content, force, by)
    # An `auto` request that finds the job waiting must not change when it goes.
    if step.status == "queued" or (trigger != "auto" and step.status != "skipped"):
        _start_at(draft, start_at)
    if step.status != "refused":
        ordering_key = ordering_key and shown_key(ordering_key, secret)
        # What is asked for last must arrive last, even if it is merged into an earlier job.
        overtaken = ordering_key and trigger == "change" and job.state in WAITING and not calendar
        place = job.priority if priority is None else priority, ordering_key or job.ordering_key
        if overtaken or place != (job.priority, job.ordering_key):
            draft.add(ev.Placed, priority=place[0], ordering_key=place[1])
    return draft.done(step.status, step.reason)


def _note_refusal(draft: Draft) -> None:
    """A purge spares a job that is still asked for, since a new one would run at once."""
    noted = draft.job.refused_at
    if noted is None or draft.now >= after(noted, DAY):
        draft.add(ev.Refused)


def _start_at(draft: Draft, start_at: datetime | None) -> None:
    later = utc(start_at) if start_at and utc(start_at) > draft.now else None
    current = draft.job.start_at
    if later != current and (later or (current and current > draft.now)):
        draft.add(ev.Scheduled, start_at=later)


def _explicit(draft: Draft, policy: Policy, content: Content, force: bool, by: str | None) -> Step:
    job = draft.job
    # To submit again what the server has accepted would have the work done twice.
    accepted = job.lapsed and job.lapsed.poll_deadline and job.lapsed.payload == content.payload
    if accepted and not force:
        draft.add(ev.Reclaimed, poll_deadline=after(draft.now, policy.poll_deadline), by=by)
        return draft.done("queued", "the server has accepted it, so polling goes on")
    if _may_requeue(draft, "explicit"):
        # Asking again must not send a job that is already due to the back of the line.
        due_at = min(job.due_at, draft.now) if job.state == State.QUEUED else draft.now
        requeue(draft, policy, "explicit", due_at, content, forced=force, by=by)
        return draft.done("queued", draft.job.reason)
    if content.payload == job.payload:
        return draft.done("skipped", "it is submitting")
    _change(draft, policy, content)
    return draft.done("merged", "it is submitting; the new payload follows")


def _may_requeue(draft: Draft, trigger: Trigger) -> bool:
    return draft.may(ev.Requeued, trigger=trigger, due_at=draft.now)


def check_trigger(trigger: str, force: bool) -> None:
    if trigger not in ("change", "auto", "explicit"):
        raise InvalidInput(f"no trigger is called {trigger!r}; choose change, auto or explicit")
    if force and trigger != "explicit":
        raise InvalidInput("only an explicit request can be forced")


def requeue(
    draft: Draft,
    policy: Policy,
    trigger: Literal["explicit", "change", "auto", "schedule"],
    due_at: datetime,
    content: Content,
    *,
    forced: bool = False,
    by: str | None = None,
) -> None:
    draft.add(
        ev.Requeued, trigger=trigger, due_at=due_at, **content._asdict(), forced=forced, by=by
    )
    hold(draft, policy)  # now rather than at the claim, so that the caller learns when it runs


def hold(draft: Draft, policy: Policy) -> bool:
    """Defer the job if a Retry-After or the budget rules out sending it when it is due."""
    job = draft.job
    if job.forced:
        return False
    due_at = max(job.due_at, draft.now)
    frees_at = budget_frees_at(job, policy)
    if frees_at and frees_at > max(due_at, job.not_before or due_at):
        reason = f"the budget of {policy.budget} submissions in 24 h is used up"
        draft.add(ev.Deferred, hold="budget", reason=reason, due_at=frees_at, budget=policy.budget)
    elif job.not_before and job.not_before > due_at:
        reason = "the server's Retry-After still holds"
        draft.add(ev.Deferred, hold="retry_after", reason=reason, due_at=job.not_before)
    else:
        return False
    return True


def change_due_at(draft: Draft, policy: Policy) -> datetime | None:
    """Since when a change has been free to start the job afresh, or None if it is not."""
    job = draft.job
    until = throttled_until(job, policy)
    if draft.now < until or not _may_requeue(draft, "change"):
        return None
    # A job stuck in a backlog keeps its place in the line.
    return until if job.state in FINISHED else job.due_at


def _change(draft: Draft, policy: Policy, content: Content) -> Step:
    job = draft.job
    if since := change_due_at(draft, policy):
        due_at = draft.now if job.state in FINISHED else since
        requeue(draft, policy, "change", due_at, content)
        return draft.done("queued" if job.state in FINISHED else "merged", draft.job.reason)
    until = throttled_until(job, policy)
    # A follow-up that already covers this change needs no second event.
    if not job.follow_up or job.follow_up_carried or content.payload != job.payload or content.url:
        draft.add(ev.Changed, due_at=until, **content._asdict())
    if job.state in FINISHED:
        return draft.done("throttled", "it ran recently, so the change has to wait")
    return draft.done("merged", f"it is already {'paused' if job.paused else job.state}")


def _for_next_run(draft: Draft, policy: Policy, content: Content, calendar: Cron) -> Step:
    """Only its cron says when the job runs, so that a program can ask for it at every start."""
    reschedule(draft, policy)
    job = draft.job
    if job.at_rest:  # it was cancelled, or its server had said that it is gone
        requeue(draft, policy, "change", draft.now, content)
        _start_at(draft, calendar.first_from(draft.now))
        return draft.done("queued", "it runs by its cron again")
    if content.payload != job.payload or content.url:
        draft.add(ev.Changed, **content._asdict())
    rewound = any(isinstance(event, ev.Rewound) for event in draft.events)
    if job.start_at and (rewound or not calendar.names(job.start_at)):
        _start_at(draft, calendar.first_from(draft.now))
    return draft.done("merged", "it runs by its cron")


def _auto(draft: Draft, policy: Policy, content: Content) -> Step:
    job = draft.job
    if job.cancelled:
        _note_refusal(draft)
    if job.paused or job.cancelled:
        return draft.done("refused", f"it is {'paused' if job.paused else 'cancelled'}")
    if job.state not in FINISHED:
        if content.payload != job.payload:
            return draft.done("refused", f"it is {job.state} with another payload; send a change")
        return draft.done("merged", f"it is already {job.state}")
    allowed_at = auto_allowed_at(job, policy)
    if allowed_at is None or draft.now < allowed_at:
        _note_refusal(draft)
        return draft.done("refused", f"its lifetime count of {job.lifetime} is past the limit")
    due_at = after(draft.now, jittered(policy.backoff(job.lifetime + 1), job, policy))
    requeue(draft, policy, "auto", due_at, content)
    return draft.done("queued", draft.job.reason)
