"""What an open ledger hands to the worker, the dashboard and the metrics."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

from retryledger.adapters.config.settings import Config
from retryledger.adapters.store.store import Store

if TYPE_CHECKING:
    import httpx


@dataclass(frozen=True)
class Context:
    store: Store
    config: Config
    client: "httpx.AsyncClient | None" = None
    """The caller's own client to send with, if it gave one."""

    def _context(self) -> "Context":
        """It can stand in for its ledger, which is slower to import."""
        return self


class AnyLedger(Protocol):
    """A Ledger or an AsyncLedger."""

    def _context(self) -> Context: ...


def context_of(ledger: AnyLedger) -> Context:
    """This opens an AsyncLedger that is not open yet, so call it off the event loop."""
    return ledger._context()
