"""Telling the 401 that opens an authentication flow from a loop that has no credentials.

Many clients first ask without credentials, and repeat the request with them when the server
challenges it. The 401 looks the same either way, so each challenge that the client has answered
excuses one more.
"""

from retryledger.adapters.clients.checkpoint import Outgoing
from retryledger.domain.outcomes import Outcome, Reply

_MOST_URLS = 1_000


class Challenges:
    """It takes no lock. A count that is lost in a race makes one 401 more or fewer a failure."""

    def __init__(self) -> None:
        self._counts: dict[str, tuple[int, int]] = {}
        """By URL: the challenges that have no answer yet, and the answers not yet used up."""

    def judge(self, request: Outgoing, reply: Reply) -> Reply:
        url = request.url
        if reply.status != 401 and url not in self._counts:
            return reply
        unanswered, answered = self._counts.get(url, (0, 0))
        if any(name.lower() == "authorization" for name, _ in request.headers):
            if unanswered and reply.outcome is Outcome.OK:
                self._counts[url] = unanswered - 1, answered + 1
        elif reply.status == 401 and reply.outcome is not Outcome.OK:
            if url not in self._counts and len(self._counts) >= _MOST_URLS:
                self._counts = {}
            self._counts[url] = unanswered + 1, max(answered - 1, 0)
            if answered:
                return Reply(outcome=Outcome.OK, status=401)
        return reply
