"""Giving a command that an operator has confirmed, and telling what it did.

The form carries the ids of the jobs that its page counted. So the command goes to exactly those,
however the filter's matches have changed in the meantime.
"""

import re
from collections.abc import Mapping
from typing import NamedTuple, Self, cast

from retryledger.adapters.store.backends.base import Session
from retryledger.adapters.store.queries import dashboard, pauses
from retryledger.adapters.store.unit_of_work import Transaction
from retryledger.domain.commands.control import Action
from retryledger.domain.errors import InvalidInput, NotFound
from retryledger.domain.job import State
from retryledger.domain.urls import digest
from retryledger.services.context import Context
from retryledger.services.jobs import control
from retryledger.services.limiter import waiting_for
from retryledger.services.lookup import Select, is_id

_EVENTS: dict[Action, tuple[str, ...]] = {
    "retry": ("requeued", "reclaimed"),
    "cancel": ("cancelled",),
    "pause": ("paused", "pause_requested"),
    "resume": ("resumed",),
}
ACTIONS = tuple(_EVENTS)
TO_SEND = ("retry", "resume")


class Trace(NamedTuple):
    """Finds the jobs that one command changed, by their events. So no server has to remember."""

    action: Action
    after: int
    upto: int
    """The command's events lie past the position `after`, and up to this one."""
    operator: str
    """A digest of who gave it."""

    @classmethod
    def of(cls, action: Action, after: int, upto: int, by: str) -> Self:
        return cls(action, after, upto, digest(by, length=8))

    @classmethod
    def parse(cls, text: str) -> Self:
        found = re.fullmatch(rf"({'|'.join(_EVENTS)})-(\d{{1,18}})-(\d{{1,18}})-(\w{{8}})", text)
        if not found:
            raise InvalidInput("this link to the jobs of a command is damaged")
        return cls(cast(Action, found[1]), int(found[2]), int(found[3]), found[4])

    def __str__(self) -> str:
        return "-".join(map(str, self))

    def jobs(self, session: Session) -> dict[str, int]:
        """Each job's id, with the position of the command's latest event in it."""
        events = dashboard.commands(session, _EVENTS[self.action], self.after, self.upto)
        return {id: at for id, at, by in events if digest(by, length=8) == self.operator}


class Done(NamedTuple):
    """What a command did. It travels in the address of the page that says so."""

    trace: Trace
    changed: int
    held: int
    """Further jobs that a retry reset, but that are still held."""
    left: int
    waiting: int
    """Of those that changed, how many wait for their host or their ordering key."""

    def __str__(self) -> str:
        return ".".join(map(str, self))

    @classmethod
    def parse(cls, text: str) -> Self | None:
        found = re.fullmatch(r"([\w-]+)" + r"\.(\d{1,9})" * 4, text)
        try:
            return found and cls(Trace.parse(found[1]), *map(int, found.groups()[1:]))
        except InvalidInput:
            return None


def action_named(name: str) -> Action:
    if name not in ACTIONS:
        raise NotFound(f"there is no such action; choose from {', '.join(ACTIONS)}")
    return name


def carry_out(context: Context, action: Action, form: Mapping[str, str], by: str) -> Done:
    """Give the command that a page confirmed. Sent twice, a form does its work once."""
    seen = {id: str(state) for state in State for id in form.get(state, "").split()}
    position = form.get("position", "")
    if not (all(map(is_id, seen)) and re.fullmatch("[0-9]{1,18}", position)):
        raise InvalidInput("the form is damaged, so nothing was changed")
    lasting = {name: form[name] for name in pauses.FIELDS if name in form}

    def changed_since(transaction: Transaction) -> dict[str, int]:
        upto = transaction.session.last_position()
        found = Trace.of(action, int(position), upto, by).jobs(transaction.session)
        return {id: at for id, at in found.items() if lasting or id in seen}

    if lasting and action in ("pause", "resume"):
        receipts = control.operate(context, action, Select.of(**lasting), by=by)
    else:
        # A job that was retried by the first click may have failed again by the second.
        earlier = context.store.read(changed_since) if action == "retry" else {}
        rest = {id: state for id, state in seen.items() if id not in earlier}
        receipts = control.operate_on(context, action, rest, by=by, force="force" in form)
    after = {receipt.job.id: receipt.job for receipt in receipts if receipt.status != "skipped"}

    def done(transaction: Transaction) -> Done:
        positions = changed_since(transaction)
        changed = after | transaction.jobs([id for id in positions if id not in after])
        held = sum(job.state == State.DEFERRED for job in changed.values()) * (action == "retry")
        first, last = min(positions.values(), default=1), max(positions.values(), default=0)
        trace = Trace.of(action, first - 1, last, by)
        freed = [j for j in changed.values() if j.state == State.QUEUED and action in TO_SEND]
        waiting = len(waiting_for(transaction, context.config, freed))
        return Done(trace, len(changed) - held, held, len(seen.keys() - changed.keys()), waiting)

    return context.store.read(done)
