"""Finding again the jobs that one command of one operator changed, from their own events.

Nothing is remembered in the process, so it holds across restarts and several servers.
"""

import re
from typing import NamedTuple, Self, cast

from retryledger.adapters.store.backends.base import Session
from retryledger.adapters.store.queries import dashboard
from retryledger.domain.commands.control import Action
from retryledger.domain.errors import InvalidInput
from retryledger.domain.urls import digest

_EVENTS: dict[Action, tuple[str, ...]] = {
    "retry": ("requeued", "reclaimed"),
    "cancel": ("cancelled",),
    "pause": ("paused", "pause_requested"),
    "resume": ("resumed",),
}


class Trace(NamedTuple):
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
