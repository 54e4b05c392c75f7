"""What a status or a redirect means. The worker, the guard and the simulator all ask here."""

from collections.abc import Mapping
from datetime import datetime
from typing import NamedTuple

from retryledger.domain.outcomes import Outcome, Reply, logged_outcome_of, outcome_of
from retryledger.domain.policy import Policy
from retryledger.domain.server_hints import Signals, is_throttled, signals

REDIRECTS = (301, 302, 303, 307, 308)


class Asked(NamedTuple):
    """All that a reply's meaning depends on in the request that it answers."""

    method: str = "GET"
    polling: bool = False
    polls_location: bool = False
    """A 202 says that the work has begun, and its Location says where to ask about it."""
    follow_redirects: bool = False
    redirect_is_success: bool = False


_A_GET = Asked()


def reply_to(
    status: int,
    headers: Mapping[str, str],
    now: datetime,
    policy: Policy,
    asked: Asked = _A_GET,
    body: bytes = b"",
) -> Reply:
    """A response as a Reply, with whatever it says about coming back."""
    outcome = meaning(status, policy, asked, body)
    named = {name.lower(): value for name, value in headers.items()}
    said = hints(outcome, status, named, now, policy, body)
    return Reply(outcome=outcome, status=status, **said._asdict())


def hints(
    outcome: Outcome,
    status: int,
    headers: Mapping[str, str],
    now: datetime,
    policy: Policy,
    body: bytes = b"",
) -> Signals:
    """What a response says about coming back. The headers' names must be in lower case."""
    refusal = body if outcome == Outcome.HTTP_429 and policy.server_hints else b""
    return signals(status, headers, now, refusal)


def meaning(status: int, policy: Policy, asked: Asked = _A_GET, body: bytes = b"") -> Outcome:
    if policy.guarded:  # the caller's own client deals with redirects, and each hop is a call
        return Outcome.OK if status in policy.healthy_statuses else logged_outcome_of(status)
    if status == 202 and (asked.polling or asked.polls_location):
        return Outcome.PENDING
    if 300 <= status < 400:
        unchanged = status == 304 and not policy.only_2xx
        return Outcome.OK if unchanged or accepts(status, policy, asked) else Outcome.UNEXPECTED
    # A webhook's receiver has accepted it with any 2xx, whatever the body says.
    if policy.server_hints and not policy.only_2xx and is_throttled(status, body):
        return Outcome.HTTP_429
    return outcome_of(status)


def accepts(status: int, policy: Policy, asked: Asked) -> bool:
    """Whether the status is a redirect which says that the work is done."""
    if policy.only_2xx and not asked.redirect_is_success:
        return False
    if asked.polling:
        return status in (302, 303)
    dropped = drops_request(asked.method, status)
    if status == 303 and dropped:
        return True
    # A redirect that repeats the request, and is followed, leaves the verdict to the next reply.
    repeated = asked.follow_redirects and not dropped
    return asked.redirect_is_success and status in REDIRECTS and not repeated


def has_content(status: int) -> bool:
    """Whether the status is a success that comes with a body."""
    return 200 <= status < 300 and status not in (204, 205)


def needs_its_body(status: int, asked: Asked, flaw: Outcome | str) -> bool:
    """Whether a 2xx whose body could not be read is a failure, rather than a degraded success."""
    if asked.polling:  # any other failure of a poll would submit the job again
        return flaw != Outcome.UNEXPECTED
    # A GET is made to fetch a body, and making it again repeats no work.
    return asked.method == "GET" and status != 202


def drops_request(method: str, status: int) -> bool:
    """Whether a browser goes on with a GET and no body, in place of the request."""
    if status == 303:
        return method not in ("GET", "HEAD")
    return status in (301, 302) and method == "POST"


def is_lasting_redirect(method: str | None, status: int | None) -> bool:
    """A permanent redirect would only come again, and a 302 may mean that a POST was accepted."""
    return status in (301, 308) or (status == 302 and method == "POST")
