"""What may happen to a job: the one table of states, events and conditions.

Each trigger of the machine is the type of an event, and each condition is a function of the job
and that event. Every event is fired, when a command adds it and when a history is folded, so one
that breaks the table raises IllegalMove.

A worker's request leaves only after `claimed`, and nothing requeues or pauses a job that is
`submitting`, so one job never has two live claims. The callers of a guarded job may overlap, and
`joined` and `reported` count their other requests.

Conditions never look at a policy, because stored events have to fold under any policy. They may be
loosened, but a tighter one could refuse a stored history.
"""

import logging
from collections.abc import Callable, Iterable
from typing import Any

import transitions

from retryledger.domain import events as ev
from retryledger.domain.job import FINISHED, WAITING, Job, State
from retryledger.domain.outcomes import SUCCESSES

Condition = Callable[[Job, Any], bool]


def paused(job: Job, event: ev.Event) -> bool:
    return job.paused


def pausing(job: Job, event: ev.Event) -> bool:
    return job.pausing


def awaits_reply(job: Job, event: ev.Event) -> bool:
    return job.claim is not None and job.claim.token is not None


def accepted(job: Job, event: ev.Event) -> bool:
    return job.claim is not None and job.claim.poll_deadline is not None


def has_lapsed_claim(job: Job, event: ev.Event) -> bool:
    return job.lapsed is not None


def has_reply(job: Job, event: ev.Deferred) -> bool:
    return event.reply is not None


def asked_for(job: Job, event: ev.Requeued) -> bool:
    """Only an operator's request gets past a pause."""
    return event.trigger == "explicit" or (event.trigger == "change" and not job.paused)


def asked_or_not_cancelled(job: Job, event: ev.Requeued) -> bool:
    """Neither an `auto` request nor a schedule revives a cancelled job."""
    return event.trigger in ("explicit", "change") or not job.cancelled


def at_rest(job: Job, event: ev.Event) -> bool:
    return job.at_rest


def cancelled_for_good(job: Job, event: ev.Event) -> bool:
    return job.cancelled and job.at_rest


def tagged(job: Job, event: ev.Event) -> bool:
    return job.tag is not None


def guarded(job: Job, event: ev.Event) -> bool:
    return job.guarded


def went_well(job: Job, event: ev.Reported) -> bool:
    return event.reply.outcome in SUCCESSES


def _was(state: State) -> Condition:
    def condition(job: Job, event: ev.Event) -> bool:
        return job.paused_from == state

    condition.__name__ = f"was_{state}"
    return condition


def _row(
    event: type[ev.Event],
    sources: Iterable[State],
    dest: State | None,
    *conditions: Condition,
    unless: Condition | None = None,
) -> dict[str, Any]:
    """With no `dest`, the event leaves the state as it is."""
    return {
        "trigger": event.type,
        "source": [state.value for state in State if state in sources],
        "dest": dest and dest.value,
        "conditions": list(conditions),
        "unless": [unless] if unless else [],
    }


_SUBMITTING = {State.SUBMITTING}
_IDLE = WAITING | FINISHED

_TABLE: list[Any] = [
    # Sending
    _row(ev.Claimed, WAITING, State.SUBMITTING, unless=paused),
    _row(ev.Reclaimed, WAITING | {State.FAILED}, State.SUBMITTING, has_lapsed_claim),
    _row(ev.Accepted, _SUBMITTING, None, awaits_reply, unless=accepted),
    _row(ev.PollStarted, _SUBMITTING, None, unless=awaits_reply),
    _row(ev.Polled, _SUBMITTING, None, awaits_reply, accepted),
    _row(ev.Succeeded, _SUBMITTING, State.SUCCEEDED, awaits_reply),
    _row(ev.RetryScheduled, _SUBMITTING, State.QUEUED, awaits_reply),
    _row(ev.Failed, _SUBMITTING, State.FAILED, awaits_reply),
    _row(ev.Deferred, _SUBMITTING, State.DEFERRED, awaits_reply, has_reply),
    _row(ev.Deferred, WAITING, State.DEFERRED, unless=has_reply),
    _row(ev.LateReply, State, None),
    _row(ev.Rejected, WAITING, State.FAILED, unless=paused),
    # Under a guard
    _row(ev.Joined, _SUBMITTING, None, guarded, unless=pausing),
    _row(ev.Reported, WAITING, State.SUCCEEDED, guarded, went_well, unless=paused),
    _row(ev.Reported, State, None, guarded),
    _row(ev.Slowed, WAITING | _SUBMITTING, None, guarded),
    _row(ev.Abandoned, WAITING, State.FAILED, guarded, unless=paused),
    # Asking again
    _row(ev.Requeued, WAITING, State.QUEUED, asked_for),
    _row(ev.Requeued, FINISHED, State.QUEUED, asked_or_not_cancelled),
    _row(ev.Changed, State, None),
    _row(ev.Scheduled, State, None),
    _row(ev.Placed, State, None),
    _row(ev.Tagged, State, None, unless=tagged),
    _row(ev.Refused, State, None),
    _row(ev.Rewound, State, None),
    _row(ev.FollowUpPostponed, FINISHED, None),
    _row(ev.Rescheduled, FINISHED, None),
    # An operator's commands
    _row(ev.Cancelled, WAITING | _SUBMITTING, State.FAILED),
    _row(ev.Cancelled, {State.SUCCEEDED}, State.FAILED, unless=at_rest),
    _row(ev.Cancelled, {State.FAILED}, None, unless=cancelled_for_good),
    _row(ev.PauseRequested, _SUBMITTING, None, unless=pausing),
    _row(ev.Paused, _IDLE, State.DEFERRED, unless=paused),
    _row(ev.Resumed, _SUBMITTING, None, pausing),
    *(_row(ev.Resumed, {State.DEFERRED}, state, _was(state)) for state in State if state in _IDLE),
    _row(ev.Hit, State, None),
    _row(ev.Forgotten, State, None),
]


class _BareState(transitions.State):
    """No state has callbacks, and looking for them would slow every move by a sixth."""

    def enter(self, event_data: transitions.EventData) -> None:
        pass

    def exit(self, event_data: transitions.EventData) -> None:
        pass


_SETTINGS: dict[str, Any] = {"initial": State.QUEUED.value, "auto_transitions": False}
MACHINE = transitions.Machine(
    model=None,
    states=[_BareState(state.value) for state in State],
    transitions=_TABLE,
    name="retryledger",
    **_SETTINGS,
)
_STATES = {state.value: state for state in State}

# The library logs each move, which would flood the application's log. Its own machines still do.
logging.getLogger("transitions.core").addFilter(
    lambda record: not (isinstance(record.args, tuple) and record.args[:1] == (MACHINE.name,))
)


class _Marker:
    """What the machine moves. A job is frozen, and only `evolve` makes the next one."""

    def __init__(self, state: str) -> None:
        self.state = state


def state_after(job: Job, event: ev.Event) -> State | None:
    """The state that the event leads to, or None if it may not happen to this job."""
    marker, trigger = _Marker(str(job.state)), MACHINE.events.get(event.type)
    try:
        fired = trigger is not None and trigger.trigger(marker, job, event)
    except transitions.MachineError:  # no row has the job's state
        return None
    return _STATES[marker.state] if fired else None


def diagram() -> str:
    """The moves that change the state, with their conditions, as Mermaid text."""
    from transitions.extensions import GraphMachine

    moves = [row for row in _TABLE if row["dest"]]
    drawn = GraphMachine(
        states=list(_STATES),
        transitions=moves,
        show_conditions=True,
        graph_engine="mermaid",
        title="A job",
        **_SETTINGS,
    )
    lines = str(drawn.get_graph().draw(None)).splitlines()
    return "\n".join(["stateDiagram-v2", *(line for line in lines if "-->" in line)])
