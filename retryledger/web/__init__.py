"""A dashboard over a live ledger, as an ASGI app."""

from collections.abc import Iterable
from importlib.util import find_spec
from typing import TYPE_CHECKING

from retryledger.domain.errors import RetryLedgerError

if TYPE_CHECKING:
    from starlette.types import ASGIApp

    from retryledger.services.context import AnyLedger

__all__ = ["dashboard"]


def dashboard(
    ledger: "AnyLedger",
    *,
    token: str | None = None,
    allowed_hosts: Iterable[str] | None = None,
    allow_actions: bool = False,
    show_replies: bool = False,
) -> "ASGIApp":
    """An app to run or to mount under any prefix. It never closes the ledger.

    token: if given, every request must carry it, as a Bearer token or as a Basic password.
    allowed_hosts: the names that a Host header may have, such as "ops.example", "*.example" or
        "*". Default: the loopback names and, if there is no token, only from this machine.
        With names of your own and no token, your service must do the authenticating.
    allow_actions: let whoever may look also retry, cancel, pause and resume jobs. Without it the
        dashboard never writes.
    show_replies: show the start of each failed job's last reply, with likely secrets masked.
    """
    _require("starlette")
    from retryledger.web.access import Access
    from retryledger.web.app import application

    app = application(ledger, allow_actions=allow_actions, show_replies=show_replies)
    return Access(app, token, allowed_hosts, writable=allow_actions)


def _require(module: str) -> None:
    if find_spec(module) is None:
        raise RetryLedgerError(
            f"the dashboard needs {module}: install retryledger's `dashboard` extra"
        )
