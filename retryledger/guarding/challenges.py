"""Telling the 401 that opens an authentication flow from a loop that has no credentials.

Many clients first ask without credentials, and repeat the request with them when the server
challenges it. The 401 looks the same either way, so it is a failure until an answer has succeeded.
"""

from contextvars import ContextVar

from retryledger.adapters.clients import bodies
from retryledger.adapters.clients.checkpoint import Outgoing
from retryledger.domain.outcomes import Outcome, Reply
from retryledger.guarding.call import Call

# How many challenges one answer excuses. That many callers can be in the flow at once, and a client
# that stops answering gets that many more tries.
EXCUSED = 50
_MOST_REQUESTS = 1_000

_latest: ContextVar[tuple[int, str] | None] = ContextVar("retryledger_challenge", default=None)
"""The `_outline` and id of the request for which this thread or task was last challenged."""


class Challenges:
    """It takes no lock. A count that is lost in a race excuses one 401 more."""

    def __init__(self) -> None:
        self._excuses: dict[str, int] = {}

    def judge(self, call: Call, request: Outgoing, reply: Reply) -> Reply:
        """A successful answer takes the challenged request's id, and so ends its episode."""
        latest = _latest.get()
        if reply.status == 401 and reply.outcome is not Outcome.OK and _is_anonymous(request):
            _latest.set((_outline(request), call.id))
            if left := self._excuses.get(call.id):
                self._excuses[call.id] = left - 1
                return Reply(outcome=Outcome.OK, status=401)
        elif latest and latest[0] == _outline(request):
            _latest.set(None)
            if reply.outcome is Outcome.OK and not _is_anonymous(request):
                if len(self._excuses) >= _MOST_REQUESTS:
                    self._excuses = {}
                self._excuses[latest[1]] = EXCUSED
                if not any(tried and tried.is_counted for tried in (call.stored, call.remembered)):
                    call.id = latest[1]
        return reply


def _is_anonymous(request: Outgoing) -> bool:
    return all(name.lower() != "authorization" for name, _ in request.headers)


def _outline(request: Outgoing) -> int:
    return hash((request.method, request.url, bodies.ends(request.body or b"")))
