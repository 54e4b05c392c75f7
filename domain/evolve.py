"""How each event changes a job. Every counter is derived here and nowhere else.

The machine decides whether the event may happen and which state follows. The event's rule, in
RULES at the end of this file, then sets the other fields.
"""

from collections.abc import Callable, Iterable
from datetime import datetime
from typing import TYPE_CHECKING, Any, TypeVar

from retryledger.domain import events as ev
from retryledger.domain.errors import IllegalMove
from retryledger.domain.job import FINISHED, Claim, Episode, EpisodeEnding, Job, State
from retryledger.domain.machine import state_after
from retryledger.domain.outcomes import SUCCESSES, Outcome, Reply
from retryledger.domain.time import EPOCH

if TYPE_CHECKING:  # type checkers know `replace`, and check each field's name and type
    from dataclasses import replace

    altered = replace
else:

    def altered(value, /, **changes):
        """`dataclasses.replace` without its field-by-field copy, which would dominate a fold."""
        copy, fields = object.__new__(type(value)), value.__dict__ | changes
        if len(fields) != len(value.__dict__):
            unknown = ", ".join(fields.keys() - value.__dict__.keys())
            raise TypeError(f"{type(value).__name__} has no field called {unknown}")
        object.__setattr__(copy, "__dict__", fields)
        return copy


E = TypeVar("E", bound=ev.Event)

# Claims remembered when no budget asks for more, so that adding the usual budget later works.
_RECENT = 24
# Altering one of these takes half the time of making a frozen dataclass.
_TIMES: dict[str, Any] = dict.fromkeys(("updated_at", "requeued_at", "due_at"), EPOCH)
_NEW = Job(id="", kind="", url="", state=State.QUEUED, version=1, **_TIMES)
_CLAIM = Claim(version=0, at=EPOCH, url="", token=None, due_at=EPOCH)
_EPISODE = Episode(number=1, started_at=EPOCH, submissions=1)
_REQUEUED_BY = {
    "explicit": "an explicit request",
    "change": "a change",
    "auto": "an automatic requeue",
    "schedule": "its schedule",
}


def fold(events: Iterable[ev.Event], job: Job | None = None) -> Job:
    """The job after these events, starting from nothing or from a snapshot."""
    for event in events:
        job = evolve(job, event)
    if job is None:
        raise IllegalMove("a job has at least one event")
    return job


def evolve(job: Job | None, event: ev.Event) -> Job:
    """The job after one more event."""
    expected = job.version + 1 if job else 1
    if event.version != expected:
        raise IllegalMove(f"expected event {expected} of the job, not {event.version}")
    if job is None:
        return _created(event)
    state = state_after(job, event)
    if state is None:
        paused = " and paused" if job.paused else ""
        raise IllegalMove(f"the event {event.type} cannot happen to a {job.state}{paused} job")
    changed = RULES[type(event)](job, event)
    return altered(
        changed,
        state=state,
        version=expected,
        updated_at=max(changed.updated_at, event.at),
        waits=job.waits if changed.due_at == job.due_at else changed.due_at > event.at,
    )


# Asking for a job


def _created(event: ev.Event) -> Job:
    if not isinstance(event, ev.Created):
        raise IllegalMove(f"a job cannot begin with {event.type}")
    return altered(
        _NEW,
        id=event.job_id,
        kind=event.kind,
        url=event.url,
        key=event.key,
        tag=event.tag,
        guarded=event.guarded,
        site=event.site,
        salt=event.salt,
        once=event.once,
        priority=event.priority,
        ordering_key=event.ordering_key,
        trace=event.trace,
        payload=event.payload,
        depth=event.depth,
        from_schedule=event.from_schedule,
        updated_at=event.at,
        requeued_at=event.at,
        due_at=event.at,
    )


def _requeued(job: Job, event: ev.Requeued) -> Job:
    job = altered(
        _released(_with_content(job, event)),
        requeued_at=event.at,
        due_at=event.due_at,
        reason=_REQUEUED_BY[event.trigger],
        from_schedule=job.from_schedule and (event.depth > 0 or event.trigger != "change"),
        generation=job.generation + (not job.once),
        episode=_ended(job.episode, event.at, "requeued"),
        failures=0,
        unsent=0,
        forced=event.forced,
        cancelled=False,
        not_before=None if event.forced else job.not_before,
    )
    if event.trigger in ("explicit", "change"):
        return altered(_without_follow_up(job), lifetime=0, put_off=0, put_off_since=None)
    return altered(job, lifetime=job.lifetime + 1) if event.trigger == "auto" else job


def _changed(job: Job, event: ev.Changed) -> Job:
    return altered(
        _with_content(job, event),
        follow_up_at=event.due_at,
        follow_up_carried=False,
        from_schedule=job.from_schedule and event.depth > 0,
        generation=job.generation + (event.payload != job.payload),
    )


def _with_content(job: Job, event: ev.Requeued | ev.Changed) -> Job:
    url = event.url or job.url
    return altered(job, payload=event.payload, url=url, depth=event.depth, trace=event.trace)


def _placed(job: Job, event: ev.Placed) -> Job:
    claim = job.claim and altered(job.claim, placed=event.version)
    return altered(job, priority=event.priority, ordering_key=event.ordering_key, claim=claim)


def _rewound(job: Job, event: ev.Rewound) -> Job:
    """Each wait keeps the length that it had left. A time that the caller named stays."""

    def back(moment: datetime) -> datetime:
        return min(moment, max(event.at, moment - (job.updated_at - event.at)))

    claim = job.claim and altered(
        job.claim,
        due_at=back(job.claim.due_at),
        poll_deadline=job.claim.poll_deadline and back(job.claim.poll_deadline),
    )
    return altered(
        job,
        claim=claim,
        updated_at=event.at,
        requeued_at=back(job.requeued_at),
        due_at=back(job.due_at),
        recent=tuple(map(back, job.recent)),
        not_before=job.not_before and back(job.not_before),
        put_off_since=job.put_off_since and back(job.put_off_since),
        follow_up_at=job.follow_up_at and back(job.follow_up_at),
        recur_at=job.recur_at and back(job.recur_at),
    )


# Sending


def _claimed(job: Job, event: ev.Claimed) -> Job:
    episode = _with_submission(job.episode, event.at)
    # A first attempt carries the pending change, however it ends.
    follow_up_at = job.follow_up_at if episode.submissions > 1 else None
    claim = altered(
        _CLAIM,
        version=event.version,
        at=event.at,
        url=job.url,
        endpoint=event.endpoint,
        token=event.token,
        due_at=event.expires_at,
        payload=job.payload,
        method=event.method,
        forced=event.forced,
        site=event.site,
    )
    return altered(
        job,
        claim=claim,
        lapsed=None,
        site=event.site or job.site,
        episode=episode,
        submissions=job.submissions + 1,
        recent=_recent(job, event.at, event.budget),
        budget=event.budget,
        max_attempts=event.max_attempts,
        follow_up_at=follow_up_at,
        follow_up_carried=follow_up_at is not None,
        hold=None,
        reason="",
        forced=False,
        not_before=None,
        start_at=None,
    )


def _reclaimed(job: Job, event: ev.Reclaimed) -> Job:
    assert job.lapsed  # the machine asks for it
    claim = altered(job.lapsed, placed=None)
    if event.poll_deadline:
        claim = altered(claim, token=None, due_at=event.at, poll_deadline=event.poll_deadline)
    # An expiry was counted as a failure, and turns out not to have been one.
    miscounted = job.failures > 0 and claim.poll_deadline is None
    failures = job.failures - miscounted
    return altered(
        _released(job),
        claim=claim,
        episode=job.episode and altered(job.episode, ended_at=None, ending=None, failures=failures),
        failures=failures,
        lifetime=job.lifetime - miscounted,
        due_at=min(job.due_at, event.at),
        reason="",
    )


def _poll_started(job: Job, event: ev.PollStarted) -> Job:
    held = _claim_of(job)
    claim = altered(held, token=event.token, due_at=event.expires_at, polls=held.polls + 1)
    return altered(job, claim=claim)


def _still_pending(job: Job, event: ev.Accepted | ev.Polled) -> Job:
    claim = altered(_claim_of(job), token=None, due_at=event.poll_at)
    if isinstance(event, ev.Accepted):
        claim = altered(claim, poll_deadline=event.deadline, ticket=event.reply.result)
    return altered(job, claim=claim, last_reply=event.reply, put_off=0, put_off_since=None)


def _succeeded(job: Job, event: ev.Succeeded) -> Job:
    unchanged = event.reply.status == 304 and job.result
    return altered(
        _settled(job, event.reply, ""),
        episode=_ended(job.episode, event.at, "succeeded"),
        failures=0,
        result=job.result if unchanged else event.reply.result,
        recur_at=event.recur_at,
        follow_up_at=None if job.follow_up_carried else job.follow_up_at,
    )


def _retry_scheduled(job: Job, event: ev.RetryScheduled) -> Job:
    settled = altered(_settled(job, event.reply, event.reason), due_at=event.due_at)
    if event.counted:
        return altered(_counted(settled), generation=job.generation + event.new_key)
    # The server said nothing, so its run of Retry-Afters is neither longer nor over.
    return altered(
        settled, unsent=job.unsent + 1, put_off=job.put_off, put_off_since=job.put_off_since
    )


def _deferred(job: Job, event: ev.Deferred) -> Job:
    job = altered(job, hold=event.hold, due_at=event.due_at, budget=event.budget or job.budget)
    if event.reply is None:
        not_before = event.due_at if event.hold == "retry_after" else job.not_before
        return altered(job, reason=event.reason, not_before=not_before)
    generation = job.generation + event.new_key
    settled = altered(_settled(job, event.reply, event.reason), generation=generation)
    if event.hold == "circuit":
        counted = _counted(settled)
        return altered(counted, failures=0, episode=_ended(counted.episode, event.at, "circuit"))
    since = job.put_off_since or event.at
    return altered(settled, not_before=event.due_at, put_off=job.put_off + 1, put_off_since=since)


def _failed(job: Job, event: ev.Failed) -> Job:
    job = _settled(job, event.reply, event.reason)
    if event.ending == "exhausted":
        job = _counted(job)
    episode = _ended(job.episode, event.at, event.ending)
    return altered(job, episode=episode, not_before=event.not_before, recur_at=event.recur_at)


def _cancelled(job: Job, event: ev.Cancelled) -> Job:
    stopped = _stopped(job, event.at, "cancelled", "cancelled")
    return altered(stopped, claim=None, due_at=min(job.due_at, event.at), cancelled=True)


# Under a guard


def _reported(job: Job, event: ev.Reported) -> Job:
    if event.joined is None and not event.late:
        job = _sent_unclaimed(job, event.sent_at, event.budget)
    job = altered(job, last_reply=event.reply, site=event.site or job.site)
    if event.reply.outcome in SUCCESSES:
        job = altered(job, failures=0, not_before=None, due_at=min(job.due_at, event.at))
        if job.claim or job.paused:
            return job
        episode = _ended(job.episode, event.at, "succeeded")
        return altered(job, episode=episode, hold=None, reason="")
    return altered(
        _counted(job) if event.counted else job,
        hold=job.hold if job.paused else None,
        reason=event.reason or job.reason,
        due_at=event.due_at or job.due_at,
        not_before=event.not_before or job.not_before,
    )


def _joined(job: Job, event: ev.Joined) -> Job:
    return altered(_sent_unclaimed(job, event.at, event.budget), site=event.site or job.site)


def _slowed(job: Job, event: ev.Slowed) -> Job:
    reason = "its caller keeps coming straight back after a failure"
    return altered(job, site=event.site or job.site, reason=reason)


def _abandoned(job: Job, event: ev.Abandoned) -> Job:
    episode = _ended(job.episode, event.at, "abandoned")
    return altered(job, episode=episode, hold=None, reason="its caller stopped trying")


def _sent_unclaimed(job: Job, at: datetime, budget: int | None) -> Job:
    """The job with one more request that has no claim of its own."""
    episode, recent = job.episode, _recent(job, at, budget)
    if job.state not in FINISHED or (episode and not episode.ending):
        episode = _with_submission(episode, at)
    submissions = job.submissions + 1
    return altered(job, episode=episode, submissions=submissions, recent=recent, budget=budget)


# What several rules have in common


def _claim_of(job: Job) -> Claim:
    assert job.claim  # the machine lets these events happen only while the job is submitting
    return job.claim


def _recent(job: Job, at: datetime, budget: int | None) -> tuple[datetime, ...]:
    return tuple(sorted((*job.recent, at))[-max(_RECENT, budget or 0) :])


def _with_submission(episode: Episode | None, at: datetime) -> Episode:
    """The open episode with one more submission, or else the next episode with its first."""
    if episode and not episode.ending:
        return altered(episode, submissions=episode.submissions + 1)
    return altered(_EPISODE, number=episode.number + 1 if episode else 1, started_at=at)


def _ended(episode: Episode | None, at: datetime, ending: EpisodeEnding) -> Episode | None:
    if episode is None or episode.ending:
        return episode
    return altered(episode, ended_at=max(at, episode.started_at), ending=ending)


def _settled(job: Job, reply: Reply, reason: str) -> Job:
    """The job once a reply has ended its claim."""
    return altered(
        job,
        claim=None,
        lapsed=job.claim if _leaves_open(job, reply) else None,
        last_reply=reply,
        reason=reason,
        follow_up_carried=False,
        unsent=0,
        put_off=0,
        put_off_since=None,
    )


def _leaves_open(job: Job, reply: Reply) -> bool:
    """Whether the server may have done the work, or be doing it, although the claim has ended."""
    if job.guarded or reply.outcome in SUCCESSES or reply.outcome == Outcome.REMOTE_FAILED:
        return False
    if _claim_of(job).poll_deadline is None:
        return reply.outcome == Outcome.CLAIM_EXPIRED
    return reply.status not in (None, 404, 410)


def _counted(job: Job) -> Job:
    """The job with one more attempt used."""
    failures = job.failures + 1
    episode = job.episode and altered(job.episode, failures=failures)
    return altered(job, failures=failures, lifetime=job.lifetime + 1, episode=episode)


def _stopped(job: Job, at: datetime, ending: EpisodeEnding, reason: str) -> Job:
    """The job ended with no reply, and with nothing left pending."""
    job, episode = _without_follow_up(_released(job)), _ended(job.episode, at, ending)
    return altered(job, episode=episode, reason=reason, start_at=None, forced=False)


def _released(job: Job) -> Job:
    return altered(job, lapsed=None, hold=None, recur_at=None, pausing=False, paused_from=None)


def _without_follow_up(job: Job) -> Job:
    return altered(job, follow_up_at=None, follow_up_carried=False)


def _on(event: type[E], rule: Callable[[Job, E], Job]) -> tuple[type[ev.Event], Any]:
    """A row of RULES. It lets a type checker see that the rule fits its event."""
    return event, rule


RULES: dict[type[ev.Event], Callable[[Job, ev.Event], Job]] = dict(
    [
        _on(ev.Claimed, _claimed),
        _on(ev.Reclaimed, _reclaimed),
        _on(ev.Accepted, _still_pending),
        _on(ev.PollStarted, _poll_started),
        _on(ev.Polled, _still_pending),
        _on(ev.Succeeded, _succeeded),
        _on(ev.RetryScheduled, _retry_scheduled),
        _on(ev.Failed, _failed),
        _on(ev.Deferred, _deferred),
        _on(ev.LateReply, lambda job, _: job),
        _on(ev.Rejected, lambda job, e: _stopped(job, e.at, "permanent", e.reason)),
        _on(ev.Joined, _joined),
        _on(ev.Reported, _reported),
        _on(ev.Slowed, _slowed),
        _on(ev.Abandoned, _abandoned),
        _on(ev.Requeued, _requeued),
        _on(ev.Changed, _changed),
        _on(ev.Scheduled, lambda job, e: altered(job, start_at=e.start_at, by_cron=e.by_cron)),
        _on(ev.Placed, _placed),
        _on(ev.Tagged, lambda job, e: altered(job, tag=e.tag)),
        _on(ev.Refused, lambda job, e: altered(job, refused_at=e.at)),
        _on(ev.Rewound, _rewound),
        _on(ev.FollowUpPostponed, lambda job, e: altered(job, follow_up_at=e.due_at)),
        _on(ev.Rescheduled, lambda job, e: altered(job, recur_at=e.recur_at)),
        _on(ev.Cancelled, _cancelled),
        _on(ev.PauseRequested, lambda job, _: altered(job, pausing=True)),
        _on(ev.Paused, lambda job, _: altered(job, paused_from=job.state, pausing=False)),
        _on(ev.Resumed, lambda job, _: altered(job, paused_from=None, pausing=False)),
        _on(ev.Hit, lambda job, _: altered(job, hits=job.hits + 1)),
        _on(ev.Forgotten, lambda job, _: altered(job, payload=None, result=None, lapsed=None)),
    ]
)
