"""Until the Ledger calls `audit.frame`."""

from types import SimpleNamespace as Stand
from typing import Any

from retryledger.services import audit


def submissions(session: Any, scope: Any) -> Any:
    context: Any = Stand(store=Stand(read=lambda work: work(Stand(session=session))))
    return audit.frame(context, **scope)
