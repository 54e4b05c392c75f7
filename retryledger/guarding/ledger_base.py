"""The part that both ledgers share: their guards, which load only when one is asked for."""

from collections.abc import Callable
from typing import TYPE_CHECKING, TypeVar

from retryledger.adapters.config.settings import Config
from retryledger.adapters.store.store import Clock
from retryledger.domain.guard import GUARD_KIND
from retryledger.services.context import Context

if TYPE_CHECKING:
    from retryledger.guarding.attempts import Attempt
    from retryledger.guarding.client_guard import Key
    from retryledger.guarding.guards import Guards, Mode

C = TypeVar("C")


class Guarding:
    """Guards never wait for the store, so neither method is awaited."""

    def __init__(
        self, config: Callable[[], Config], context: Callable[[], Context], clock: Clock | None
    ) -> None:
        self._for_guards = (config, context, clock)
        self._made: dict[str, Guards] = {}

    def guard(
        self, client: C, *, key: "Key" = None, kind: str = GUARD_KIND, mode: "Mode" = "enforce"
    ) -> C:
        """Put a guard beneath an httpx, httpx2, requests or aiohttp client, and return the client.

        key: a function of the client's request that says which requests are the same.
        kind: whose policy applies, and what the calls are counted under.
        mode: "observe" refuses nothing, and counts what it would have refused.
        """
        return self._guarding().guard(client, key, kind, mode)

    def attempt(self, name: str, *, key: "Key" = None, mode: "Mode" = "enforce") -> "Attempt":
        """Guard any call, by `with`, `async with` or as a decorator. A refusal is NotDue.

        name: the kind of the calls.
        key: which piece of work this is. A decorator also takes a function of its arguments.
        """
        return self._guarding().attempt(name, key, mode)

    def _guarding(self) -> "Guards":
        from retryledger.guarding.guards import Guards

        # Of two threads that come first, both get the one that is kept.
        return self._made.get("guards") or self._made.setdefault(
            "guards", Guards(*self._for_guards)
        )

    def _flush_guards(self) -> None:
        for guards in self._made.values():
            guards.flush()

    def _close_guards(self) -> None:
        for guards in self._made.values():
            guards.close()
