"""A job and its events, in words."""

from datetime import datetime

from retryledger.domain import events as ev
from retryledger.domain.job import FINISHED, Job, State
from retryledger.domain.outcomes import Outcome, Reply
from retryledger.domain.text import plural
from retryledger.domain.time import iso, spoken

# For the events that have no details.
_SENTENCES: dict[type[ev.Event], str] = {
    ev.Refused: "it is still being asked for",
    ev.Rewound: "the clock had been ahead, so its times were moved back",
    ev.PauseRequested: "it pauses when its submission ends",
    ev.Forgotten: "its payloads and results were erased",
    ev.Abandoned: "its caller stopped trying",
    ev.Purged: "the metrics keep what purged jobs had added to them",
    **dict.fromkeys((ev.Cancelled, ev.Paused, ev.Hit), ""),  # the type says it all
}


def explain(job: Job, now: datetime) -> str:
    """What the job is doing at `now`, and why."""
    sentences = [_state(job, now)]
    if job.pausing:
        sentences.append("It pauses when this submission ends")
    if job.follow_up_at and job.state in FINISHED:
        sentences.append(f"A change is throttled until {_when(job.follow_up_at, now)}")
    elif job.follow_up_at:
        sentences.append("A change is pending")
    if job.recur_at and not job.paused:
        sentences.append(f"It recurs at {_when(job.recur_at, now)}")
    return ". ".join(sentences) + "."


def _state(job: Job, now: datetime) -> str:
    if job.paused:
        return "Paused until someone resumes it"
    if held := job.claim:
        if held.token:
            what = "A poll" if held.poll_deadline else "A request"
            return f"{what} is out; its claim expires at {_when(held.due_at, now)}"
        return f"The server accepted it; the next poll is at {_when(held.due_at, now)}"
    if job.state == State.SUCCEEDED:
        degraded = job.last_reply and job.last_reply.outcome == Outcome.DEGRADED
        return f"Succeeded with warnings: {job.last_reply}" if degraded else "Succeeded"
    if job.state == State.FAILED:
        return "Cancelled" if job.cancelled else f"Given up: {job.reason}"
    if job.start_at and job.start_at > max(now, job.due_at):
        return f"Scheduled for {_when(job.start_at, now)}"
    if job.due_at <= now and job.guarded:
        return "The guard will let its caller's next try go; no worker sends it"
    if job.is_due(now):
        return f"Due since {_when(min(job.due_at, now), now)}; waiting for its turn"
    lead = {"circuit": "Its circuit is open", None: "Backing off"}.get(job.hold, "Deferred")
    return f"{lead} until {_when(job.due_at, now)}: {job.reason}"


def _when(moment: datetime, now: datetime) -> str:
    gap = (moment - now).total_seconds()
    relative = f"in {spoken(gap)}" if gap > 0 else f"{spoken(abs(gap))} ago"
    return f"{iso(moment, 'seconds')} ({relative})"


def describe(event: ev.Event) -> str:
    """One line on what an event says beyond its type."""
    by = vars(event).get("by")
    details = _SENTENCES[type(event)] if type(event) in _SENTENCES else _details(event)
    return _joined(details, by and f"by {by}")


def _details(event: ev.Event) -> str:
    def wait(until: datetime) -> str:
        return spoken(max(0.0, (until - event.at).total_seconds()))

    match event:
        case ev.Created():
            named = _named(event, "kind", "key", "tag", "priority", "ordering_key")
            origin = "it follows up a recurring job, so it does not recur"
            return _joined(named, event.from_schedule and origin)
        case ev.Tagged():
            return f"tag {event.tag}"
        case ev.Placed():
            return _joined(f"priority {event.priority}", _named(event, "ordering_key"), by=", ")
        case ev.Scheduled():
            return f"not before {wait(event.start_at)} from now" if event.start_at else "no delay"
        case ev.Requeued():
            return f"{event.trigger}{', forced' * event.forced}; due in {wait(event.due_at)}"
        case ev.Changed() | ev.FollowUpPostponed():
            alone = f", or by itself in {wait(event.due_at)}" if event.due_at else ""
            return f"goes with the next claim{alone}"
        case ev.Rescheduled():
            return f"recurs in {wait(event.recur_at)}" if event.recur_at else "no longer recurs"
        case ev.Claimed():
            return _joined(event.method, event.forced and "forced", event.site, by=", ")
        case ev.Reclaimed():
            return "polling goes on" if event.poll_deadline else "its reply came after all"
        case ev.PollStarted() | ev.HandlerStarted():
            return f"presumed lost in {wait(event.expires_at)}"
        case ev.Accepted() | ev.Polled():
            return f"{event.reply}; poll in {wait(event.poll_at)}"
        case ev.Succeeded():
            return str(event.reply)
        case ev.Failed():
            return _failure(event.reply, event.reason)
        case ev.Deferred(hold="circuit"):
            return f"{_failure(event.reply, event.reason)}; circuit open for {wait(event.due_at)}"
        case ev.RetryScheduled() | ev.Deferred():
            return _joined(_failure(event.reply, event.reason), f"waits {wait(event.due_at)}")
        case ev.LateReply():
            return f"{event.reply}; its claim had already ended, so nothing changed"
        case ev.Rejected():
            return event.reason
        case ev.Resumed():
            return f"back to {event.state}"
        case ev.Joined():
            return _joined(event.method, "beside the request that is out", by=", ")
        case ev.Reported():
            said = event.reply.brief() if event.reason else str(event.reply)
            waits = event.due_at and f"waits {wait(event.due_at)}"
            return _joined(event.method, said, event.reason, waits, event.site)
        case ev.Slowed():
            where = f" at {event.site}" if event.site else ""
            return f"{'slowed' if event.enforced else 'would have slowed'} the loop{where}"
        case ev.HandlerScheduled():
            return event.handler
        case ev.HandlerFinished():
            again = event.retry_at and f"tries again in {wait(event.retry_at)}"
            return _joined(event.status, event.reason, _skipped(event.skipped), again)
        case ev.Observed(guarded=True):
            refused = sum(each.count for each in event.refusals if each.enforced)
            calls = sum(each.calls for each in event.sightings)
            return f"{plural(calls, 'request')} passed a guard; {refused} refused"
        case ev.Observed():
            return f"{plural(len(event.sightings), 'request')} imported from a log"
        case ev.Retracted():
            return f"{plural(len(event.sightings), 'imported request')} taken back"
        case ev.DayPurged():
            count = sum(count for _, count in event.outcomes)
            return f"{plural(count, 'submission')} of {event.day:%Y-%m-%d} remain only as a count"
    raise NotImplementedError(f"the event {event.type} has no description")


def _failure(reply: Reply | None, reason: str) -> str:
    if reply and reply.detail and reason.endswith(reply.detail):  # the reason has said it
        return _joined(reply.status and f"status {reply.status}", reason)
    return _joined(reply and reply.brief(), reason)


def _skipped(items: tuple[ev.SkippedItem, ...]) -> str:
    if not items:
        return ""
    return f"{plural(len(items), 'item')} skipped ({items[0].item}: {items[0].reason})"


def _named(event: ev.Event, *fields: str) -> str:
    given = (name for name in fields if getattr(event, name))
    return ", ".join(f"{name.replace('_', ' ')} {getattr(event, name)}" for name in given)


def _joined(*parts: object, by: str = "; ") -> str:
    return by.join(str(part) for part in parts if part)
