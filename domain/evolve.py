"""How each event changes a job. Every counter is derived here and nowhere else."""

from collections.abc import Iterable
from datetime import datetime
from typing import Any, TypeVar

from retryledger.domain import events as ev
from retryledger.domain.errors import IllegalMove
from retryledger.domain.job import Claim, Episode, Job
from retryledger.domain.machine import State, move
from retryledger.domain.outcomes import Reply

T = TypeVar("T")
Changes = dict[str, Any]

# Claims remembered when no budget asks for more, so that adding the usual budget later works.
_RECENT = 24
_REQUEUED_BY = {
    "explicit": "an explicit request",
    "change": "a change",
    "auto": "an automatic requeue",
    "schedule": "its schedule",
}
_NO_RUN: Changes = {"put_off": 0, "put_off_since": None}
_NO_FOLLOW_UP: Changes = {"follow_up_at": None, "follow_up_carried": False}
_UNHELD: Changes = {"hold": None, "recur_at": None, "pausing": False, "paused_from": None}


def fold(events: Iterable[ev.Event], job: Job | None = None) -> Job:
    """The job after these events, starting from nothing or from a snapshot."""
    for event in events:
        job = evolve(job, event)
    if job is None:
        raise IllegalMove("a job has at least one event")
    return job


def evolve(job: Job | None, event: ev.Event) -> Job:
    expected = job.version + 1 if job else 1
    if event.version != expected:
        raise IllegalMove(f"expected event {expected} of the job, not {event.version}")
    if job:
        return altered(job, version=event.version, updated_at=event.at, **_changes(job, event))
    if not isinstance(event, ev.Created):
        raise IllegalMove(f"a job cannot begin with {event.type}")
    return Job(
        id=event.job_id,
        kind=event.kind,
        url=event.url,
        key=event.key,
        payload=event.payload,
        depth=event.depth,
        state=State.QUEUED,
        version=1,
        updated_at=event.at,
        requeued_at=event.at,
        due_at=event.at,
    )


def altered(value: T, **changes: Any) -> T:
    """`dataclasses.replace` without its field-by-field copy, which would dominate a fold."""
    copy = object.__new__(type(value))
    object.__setattr__(copy, "__dict__", value.__dict__ | changes)
    return copy


def _changes(job: Job, event: ev.Event) -> Changes:
    rule = _RULES.get(type(event))
    if rule is None:
        raise IllegalMove(f"{event.type} cannot happen to an existing job")
    changes: Changes = rule(job, event)
    return changes


def _requeued(job: Job, event: ev.Requeued) -> Changes:
    changes = _UNHELD | {
        "state": move(job.state, "requeue"),
        "requeued_at": event.at,
        "due_at": event.due_at,
        "reason": _REQUEUED_BY[event.trigger],
        "payload": event.payload,
        "url": event.url or job.url,
        "depth": event.depth,
        "generation": job.generation + 1,
        "episode": _ended(job.episode, event.at, "requeued"),
        "failures": 0,
        "forced": event.forced,
        "cancelled": False,
    }
    if event.trigger in ("explicit", "change"):
        changes |= _NO_RUN | _NO_FOLLOW_UP | {"lifetime": 0}
    elif event.trigger == "auto":
        changes["lifetime"] = job.lifetime + 1
    if event.forced:
        changes["not_before"] = None
    return changes


def _changed(job: Job, event: ev.Changed) -> Changes:
    return {
        "follow_up_at": event.due_at,
        "follow_up_carried": False,
        "payload": event.payload,
        "url": event.url or job.url,
        "depth": event.depth,
        "generation": job.generation + (event.payload != job.payload),
    }


def _claimed(job: Job, event: ev.Claimed) -> Changes:
    changes = {
        "state": move(job.state, "claim"),
        "claim": Claim(
            version=event.version,
            at=event.at,
            url=job.url,
            token=event.token,
            due_at=event.expires_at,
            payload=job.payload,
            method=event.method,
            forced=event.forced,
        ),
        "submissions": job.submissions + 1,
        "recent": tuple(sorted((*job.recent, event.at))[-max(_RECENT, event.budget or 0) :]),
        "hold": None,
        "reason": "",
        "forced": False,
        "not_before": None,
    }
    if job.episode and not job.episode.ending:
        episode = altered(job.episode, submissions=job.episode.submissions + 1)
        return changes | {"episode": episode, "follow_up_carried": job.follow_up}
    number = job.episode.number + 1 if job.episode else 1
    episode = Episode(number=number, started_at=event.at, submissions=1)
    return changes | _NO_FOLLOW_UP | {"episode": episode}


def _polling(job: Job, **claim: Any) -> Changes:
    return {"state": move(job.state, "poll"), "claim": altered(job.claim, **claim)}


def _answered(job: Job, event: ev.Accepted | ev.Polled, **claim: Any) -> Changes:
    redirects = (job.claim.redirects if job.claim else 0) + event.reply.redirects
    changes = _polling(job, token=None, due_at=event.poll_at, redirects=redirects, **claim)
    return changes | _NO_RUN | {"last_reply": event.reply}


def _accepted(job: Job, event: ev.Accepted) -> Changes:
    return _answered(job, event, poll_deadline=event.deadline, ticket=event.reply.result)


def _poll_started(job: Job, event: ev.PollStarted) -> Changes:
    polls = job.claim.polls + 1 if job.claim else 1
    return _polling(job, token=event.token, due_at=event.expires_at, polls=polls)


def _settled(job: Job, trigger: str, reply: Reply, reason: str, *, counted: bool) -> Changes:
    """What every end of a claim has in common."""
    changes = _NO_RUN | {
        "state": move(job.state, trigger),
        "claim": None,
        "last_reply": reply,
        "reason": reason,
        "follow_up_carried": False,
        "episode": job.episode,
    }
    if counted:
        changes["failures"] = job.failures + 1
        changes["lifetime"] = job.lifetime + 1
        changes["episode"] = altered(job.episode, failures=job.failures + 1)
    return changes


def _succeeded(job: Job, event: ev.Succeeded) -> Changes:
    changes = _settled(job, "succeed", event.reply, "", counted=False)
    changes["episode"] = _ended(job.episode, event.at, "succeeded")
    changes |= {"failures": 0, "result": event.reply.result, "recur_at": event.recur_at}
    return changes | _NO_FOLLOW_UP if job.follow_up_carried else changes


def _retry_scheduled(job: Job, event: ev.RetryScheduled) -> Changes:
    changes = _settled(job, "retry", event.reply, event.reason, counted=True)
    return changes | {"due_at": event.due_at}


def _deferred(job: Job, event: ev.Deferred) -> Changes:
    changes: Changes = {"hold": event.hold, "due_at": event.due_at}
    if (event.reply is None) != (job.claim is None):
        raise IllegalMove("a deferral has a reply exactly when it ends a claim")
    if event.reply is None:
        return changes | {"state": move(job.state, "defer"), "reason": event.reason}
    changes |= _settled(job, "defer", event.reply, event.reason, counted=event.hold == "circuit")
    if event.hold == "circuit":
        return changes | {"failures": 0, "episode": _ended(changes["episode"], event.at, "circuit")}
    return changes | {
        "not_before": event.due_at,
        "put_off": job.put_off + 1,
        "put_off_since": job.put_off_since or event.at,
    }


def _failed(job: Job, event: ev.Failed) -> Changes:
    counted = event.ending == "exhausted"
    changes = _settled(job, "give_up", event.reply, event.reason, counted=counted)
    changes["episode"] = _ended(changes["episode"], event.at, event.ending)
    return changes | {"not_before": event.not_before, "recur_at": event.recur_at}


def _cancelled(job: Job, event: ev.Cancelled) -> Changes:
    return {
        **_UNHELD,
        **_NO_FOLLOW_UP,
        "state": move(job.state, "cancel"),
        "claim": None,
        "due_at": min(job.due_at, event.at),
        "reason": "cancelled",
        "episode": _ended(job.episode, event.at, "cancelled"),
        "cancelled": True,
        "forced": False,
    }


def _paused(job: Job, event: ev.Paused) -> Changes:
    return {"state": move(job.state, "pause"), "paused_from": job.state, "pausing": False}


def _resumed(job: Job, event: ev.Resumed) -> Changes:
    if job.pausing:
        return {"pausing": False}
    return {"state": move(job.state, f"resume_{event.state}"), "paused_from": None}


def _ended(episode: Episode | None, at: datetime, ending: str) -> Episode | None:
    if episode is None or episode.ending:
        return episode
    return altered(episode, ended_at=max(at, episode.started_at), ending=ending)


_RULES: dict[type[ev.Event], Any] = {
    ev.Requeued: _requeued,
    ev.Changed: _changed,
    ev.FollowUpPostponed: lambda job, event: {"follow_up_at": event.due_at},
    ev.Rescheduled: lambda job, event: {"recur_at": event.recur_at},
    ev.Claimed: _claimed,
    ev.Accepted: _accepted,
    ev.PollStarted: _poll_started,
    ev.Polled: _answered,
    ev.Succeeded: _succeeded,
    ev.RetryScheduled: _retry_scheduled,
    ev.Deferred: _deferred,
    ev.Failed: _failed,
    ev.LateReply: lambda job, event: {},
    ev.Cancelled: _cancelled,
    ev.PauseRequested: lambda job, event: {"pausing": True},
    ev.Paused: _paused,
    ev.Resumed: _resumed,
    ev.Hit: lambda job, event: {"hits": job.hits + 1},
    ev.Forgotten: lambda job, event: {"payload": None, "result": None},
}
