"""What a hook asks of its guard before and after each real request."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Protocol

from retryledger.domain.outcomes import Reply

Headers = Iterable[tuple[str, str]]


@dataclass(slots=True)
class Outgoing:
    """A request as a client is about to send it."""

    method: str
    url: str
    headers: Headers
    body: bytes | None
    """The body or a stand-in for it. None if it is a stream, which only the client may read."""
    original: object
    """The client's own request object, for the user's `key` function."""


class Checkpoint(Protocol):
    """`enter` raises NotDue, or returns a call that has to be passed to `leave` once."""

    def enter(self, request: Outgoing) -> Any: ...

    def leave(self, call: Any, reply: Reply) -> None: ...

    async def enter_async(self, request: Outgoing) -> Any: ...

    async def leave_async(self, call: Any, reply: Reply) -> None: ...
