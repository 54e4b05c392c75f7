"""A job and its events, in words."""

from datetime import datetime

from retryledger.domain import events as ev
from retryledger.domain.job import Job, State
from retryledger.domain.outcomes import Outcome
from retryledger.domain.text import plural
from retryledger.domain.time import iso, spoken


def explain(job: Job, now: datetime) -> str:
    """What the job is doing at `now`, and why."""
    sentences = [_state(job, now)]
    if job.pausing:
        sentences.append("It pauses when this submission ends")
    if job.follow_up_at and job.state in (State.SUCCEEDED, State.FAILED):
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
    details, by = _details(event), vars(event).get("by")
    return "; ".join(filter(None, (details, f"by {by}"))) if by else details


def _place(event: ev.Created | ev.Placed) -> tuple[tuple[str, object], ...]:
    return ("priority", event.priority), ("ordering key", event.ordering_key)


def _details(event: ev.Event) -> str:
    def wait(until: datetime) -> str:
        return spoken(max(0.0, (until - event.at).total_seconds()))

    match event:
        case ev.Succeeded():
            return str(event.reply)
        case ev.Created():
            named = (("kind", event.kind), ("key", event.key), ("tag", event.tag), *_place(event))
            origin = "; it follows up a recurring job, so it does not recur" * event.from_schedule
            return ", ".join(f"{name} {value}" for name, value in named if value) + origin
        case ev.Scheduled():
            return f"not before {wait(event.start_at)} from now" if event.start_at else "no delay"
        case ev.Placed():
            return ", ".join(
                f"{name} {value}" for name, value in _place(event) if value is not None
            )
        case ev.Refused():
            return "it is still being asked for"
        case ev.Rewound():
            return "the clock had been ahead, so its times were moved back"
        case ev.Reclaimed():
            return "polling goes on" if event.poll_deadline else "its reply came after all"
        case ev.Tagged():
            return f"tag {event.tag}"
        case ev.Requeued():
            forced = ", forced" if event.forced else ""
            return f"{event.trigger}{forced}; due in {wait(event.due_at)}"
        case ev.Changed() | ev.FollowUpPostponed():
            alone = f", or by itself in {wait(event.due_at)}" if event.due_at else ""
            return f"goes with the next claim{alone}"
        case ev.Rescheduled():
            return f"recurs in {wait(event.recur_at)}" if event.recur_at else "no longer recurs"
        case ev.Claimed():
            return ", ".join(filter(None, (event.method, "forced" * event.forced, event.site)))
        case ev.Accepted() | ev.Polled():
            return f"{event.reply}; poll in {wait(event.poll_at)}"
        case ev.RetryScheduled() | ev.Deferred() | ev.Failed():
            parts = [event.reply.brief() if event.reply else "", event.reason]
            if event.reply and event.reply.detail and event.reason.endswith(event.reply.detail):
                status = event.reply.status  # the reason repeats the rest
                parts[0] = f"status {status}" if status else ""
            if not isinstance(event, ev.Failed):
                circuit = isinstance(event, ev.Deferred) and event.hold == "circuit"
                parts.append(f"{'circuit open for' if circuit else 'waits'} {wait(event.due_at)}")
            return "; ".join(filter(None, parts))
        case ev.LateReply():
            return f"{event.reply}; its claim had already ended, so nothing changed"
        case ev.Rejected():
            return event.reason
        case ev.Resumed():
            return f"back to {event.state}"
        case ev.HandlerFinished():
            parts = [event.status, event.reason]
            if event.skipped:
                first = event.skipped[0]
                parts.append(
                    f"{plural(len(event.skipped), 'item')} skipped ({first.item}: {first.reason})"
                )
            if event.retry_at:
                parts.append(f"tries again in {wait(event.retry_at)}")
            return "; ".join(filter(None, parts))
        case ev.HandlerScheduled():
            return event.handler
        case ev.Joined():
            return ", ".join(filter(None, (event.method, "beside the request that is out")))
        case ev.Reported():
            waits = f"waits {wait(event.due_at)}" if event.due_at else ""
            said = event.reply.brief() if event.reason else str(event.reply)
            return "; ".join(filter(None, (event.method, said, event.reason, waits, event.site)))
        case ev.Slowed():
            where = f" at {event.site}" if event.site else ""
            return f"{'slowed' if event.enforced else 'would have slowed'} the loop{where}"
        case ev.Abandoned():
            return "its caller stopped trying"
        case ev.Observed() if event.guarded:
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
        case ev.Purged():
            return "the metrics keep what purged jobs had added to them"
        case ev.PauseRequested():
            return "it pauses when its submission ends"
        case ev.Forgotten():
            return "its payloads and results were erased"
        case ev.PollStarted() | ev.HandlerStarted():
            return f"presumed lost in {wait(event.expires_at)}"
        case ev.Cancelled() | ev.Paused() | ev.Hit():
            return ""  # the type says it all
    raise NotImplementedError(f"the event {event.type} has no description")
