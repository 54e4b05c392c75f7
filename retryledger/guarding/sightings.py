"""Storing the calls that needed no job, and the counts of those that were refused."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from datetime import date, datetime
from functools import lru_cache
from typing import Any, NamedTuple

from retryledger.adapters.store import guard_state
from retryledger.adapters.store.unit_of_work import Transaction
from retryledger.domain.commands.enqueue import shown_url
from retryledger.domain.events import Observed, RefusalReason
from retryledger.domain.urls import digest, mask
from retryledger.guarding.call import Call

_PER_EVENT = 200


class Refused(NamedTuple):
    """What refusals are counted by. The URL is masked."""

    kind: str
    url: str
    reason: RefusalReason
    enforced: bool


class Tally(NamedTuple):
    first_at: datetime
    calls: int


# A kind, a URL and a day, so that a purge, which takes whole streams, can take the old ones.
_Stream = tuple[str, str, date]


# Most URLs are in this form, which normalising would only confirm, at some cost.
_NORMAL = re.compile(r"https?://[a-z0-9.-]+(?::(?!80/|443/)[1-9][0-9]{0,4})?/[\w/.~?=&-]*", re.A)


@lru_cache(maxsize=1024)
def masked(url: str) -> str:
    return mask(url) if _NORMAL.fullmatch(url) else shown_url(url)


def store(
    transaction: Transaction, calls: Iterable[Call], refused: Mapping[Refused, Tally]
) -> None:
    sightings: defaultdict[_Stream, list[dict[str, Any]]] = defaultdict(list)
    refusals: defaultdict[_Stream, list[dict[str, Any]]] = defaultdict(list)
    for call in calls:
        url, at = masked(call.url), call.sent_at
        sightings[call.kind, url, at.date()].append(_sighting(call, url, at))
    for (kind, url, reason, enforced), (at, count) in refused.items():
        refusals[kind, url, at.date()].append(
            {"at": at, "url": url, "reason": reason, "count": count, "enforced": enforced}
        )
    ids = {s: digest(f"guarded {s[0]} {s[1]} {s[2]}") for s in (*sightings, *refusals)}
    known = guard_state.observed_so_far(transaction.session, ids.values())
    for stream, id in ids.items():
        version, first = known.get(id, (0, 0))
        seen, (kind, url, _) = sightings.get(stream, []), stream
        for start in range(0, len(seen) or 1, _PER_EVENT):
            version += 1
            event = {
                "version": version,
                "at": transaction.now,
                "kind": kind,
                "job": url,
                "guarded": True,
                "first": first + start,
                "sightings": seen[start : start + _PER_EVENT],
                "refusals": refusals.pop(stream, ()),
            }
            transaction.observe(id, Observed.model_validate(event))


def _sighting(call: Call, url: str, at: datetime) -> dict[str, Any]:
    reply = call.reply
    assert reply
    return {
        "at": at,
        "url": url,
        "outcome": reply.outcome.value,
        "method": call.method,
        "status": reply.status,
        "duration": call.duration,
        "retry_after": reply.retry_after,
        "cause": reply.detail or None,
        "work": call.id if call.is_identified else None,
    }
