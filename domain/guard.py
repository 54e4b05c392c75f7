"""A guard's rules that need no job: which calls are the same, and how a loop is slowed.

A guard's action matches its evidence. A call with no failing history goes. A caller that comes
straight back after each failure is slowed, which loses no work and invents no answer. Only the
very same request is ever held, by the rules in `commands.guard`.
"""

import re
import zlib
from collections.abc import Hashable, Iterable
from hashlib import blake2b
from typing import Literal, NamedTuple

from retryledger.domain.identity import changes_each_try
from retryledger.domain.outcomes import TRANSIENT, Outcome, Reply
from retryledger.domain.policy import Policy
from retryledger.domain.urls import ID, digest, route

GUARD_KIND = "guard"
Mode = Literal["off", "observe", "enforce"]
MODES: tuple[Mode, ...] = ("off", "observe", "enforce")
"""From the one that does least."""

RUN_ENDS_AFTER = 5.0
"""A caller that stays away for this many seconds has not come straight back."""

_SIGNED_PART = re.compile(
    r'(?i)\b\w*(signature|nonce|nc|response|opaque|timestamp|ts|mac)=("[^"]*"|[^,\s]*)|/\d{8}/'
)
_NEW_AT_EACH_TRY = r"_?(t|ts|cb)?|time(stamp)?|nonce|rand(om)?|cache_?bust\w*|attempt|(re)?try"
# Such a field of a query, a form or JSON.
_OF_ONE_TRY = re.compile(
    rf'(?i)(?<=[?&])({_NEW_AT_EACH_TRY})=[^&]*|"({_NEW_AT_EACH_TRY})"\s*:[^,}}]*'
)
_LONGEST_FORM = 2_000
# A random id may have too few digits for `route` to be sure of it.
_MAYBE_AN_ID = re.compile(r"(?<=[^/:]/)(?=[\w-]{6,}(/|$))[\w-]*?(\d|[A-Z][\w-]*[A-Z])[\w-]*")
_MARK = 6
_DOUBLED_GAPS = 10
_MOST_CREDIT = 8


def request_id(
    kind: str, method: str, url: str, headers: Iterable[tuple[str, str]], body: bytes
) -> str:
    """Taking two users for one is far worse than the reverse, so nearly every header counts."""
    telling = []
    for name, value in headers:
        name = name.lower()
        if name == "content-type" and "boundary=" in value:  # it is new at each try
            value, _, boundary = value.partition("boundary=")
            body = body.replace(boundary.encode(errors="replace"), b"")
        elif name == "authorization" and not value.lower().startswith(("bearer ", "basic ")):
            value = _SIGNED_PART.sub("", value)
        # A new idempotency key is how a caller says that this is new work.
        if not changes_each_try(name) or "idempotency" in name:
            telling.append(f"{name}:{value}")
    head = "\n".join(("guarded", kind, method, url, *sorted(telling), "\0"))
    found = blake2b(head.encode("utf-8", "surrogatepass"), digest_size=16 - _MARK // 2)
    found.update(body)
    return found.hexdigest() + url_mark(url)


def url_mark(url: str) -> str:
    """How the id of any request to this URL ends, which spares most calls working out their own."""
    return f"{zlib.crc32(url.encode('utf-8', 'surrogatepass')) & 0xFFFFFF:06x}"


def mark_of(id: str) -> str:
    return id[-_MARK:]


def keyed_id(kind: str, key: str) -> str:
    """It differs from the id of a worker's job with this key, so neither can swallow the other."""
    return digest("guarded key", kind, key)


def is_outage(reply: Reply) -> bool:
    """Whether the failure gives no answer. Any other 4xx does, and could be false if repeated."""
    return reply.outcome in TRANSIENT or reply.outcome is Outcome.UNEXPECTED


def is_routine(reply: Reply, *, is_retry: bool) -> bool:
    """Whether a count says all that there is to say. A 404 for each of many URLs is no failure."""
    return reply.outcome is Outcome.OK or (reply.status == 404 and not is_retry)


def asks_for_a_credential(reply: Reply) -> bool:
    return reply.status == 401


def is_long_poll(previous: Reply, took: float, pause: float) -> bool:
    """Whether a caller spends its time waiting for the server, so that no reply means no news."""
    return (previous.outcome is Outcome.TIMEOUT or took >= 1) and pause < took / 2


class Aims(NamedTuple):
    """What a call is after, from the widest reading to the narrowest."""

    route: Hashable
    path: Hashable
    request: Hashable

    @classmethod
    def of(cls, method: str | None, url: str, body: bytes | None) -> "Aims":
        content: Hashable = object() if body is None else hash(body)
        if body and len(body) <= _LONGEST_FORM:
            content = hash(_OF_ONE_TRY.sub("", f"&{body.decode('latin-1')}"))
        return cls(
            (method, _MAYBE_AN_ID.sub(ID, route(url))),
            (method, url.partition("?")[0]),
            (method, _OF_ONE_TRY.sub("", url), content),
        )

    def failed(self, status: int | None) -> Hashable:
        """What a later call must share to be another try at what got this status.

        Some statuses are answers about one thing, so asking about the next is no retry.
        """
        if status in (404, 409, 410, 412):
            return self.request
        return self.path if status == 403 or 300 <= (status or 0) < 400 else self.route


def gap_after(tries: int, policy: Policy) -> float:
    """The least time from a loop's try to its next.

    The first gaps are doubled, so that the free tries cost the server nothing in the end.
    """
    if tries < policy.slow_after:
        return 0
    return policy.slow_gap * (2 if tries < policy.slow_after + _DOUBLED_GAPS else 1)


def next_turn(turn: float, sent_at: float, tries: int, policy: Policy) -> float:
    """When a loop may send again. One that has been slower than it had to be is owed a little."""
    gap = gap_after(tries, policy)
    return min(max(turn, sent_at - _MOST_CREDIT * policy.slow_gap), sent_at) + gap
