"""Storing the calls that needed no job, and the counts of those that were refused."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from datetime import date, datetime
from functools import lru_cache
from typing import Any, NamedTuple

from retryledger.adapters import guard_state
from retryledger.adapters.store.unit_of_work import Transaction
from retryledger.domain.commands.enqueue import shown_url
from retryledger.domain.events import Observed, RefusalReason
from retryledger.domain.urls import digest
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


class _Stream(NamedTuple):
    """The day is part of it so that a purge, which takes whole streams, can take the old ones."""

    kind: str
    url: str
    day: date


masked = lru_cache(maxsize=1024)(shown_url)


def store(
    transaction: Transaction, calls: Iterable[Call], refused: Mapping[Refused, Tally]
) -> None:
    sightings: defaultdict[_Stream, list[dict[str, Any]]] = defaultdict(list)
    refusals: defaultdict[_Stream, list[dict[str, Any]]] = defaultdict(list)
    for call in calls:
        url = masked(call.subject.url)
        sightings[_Stream(call.subject.kind, url, call.sent_at.date())].append(_sighting(call, url))
    for (kind, url, reason, enforced), (at, count) in refused.items():
        refusals[_Stream(kind, url, at.date())].append(
            {"at": at, "url": url, "reason": reason, "count": count, "enforced": enforced}
        )
    ids = {s: digest(f"guarded {s.kind} {s.day} {s.url}") for s in (*sightings, *refusals)}
    known = guard_state.observed_so_far(transaction.session, ids.values())
    for stream, id in ids.items():
        version, first = known.get(id, (0, 0))
        seen = sightings.get(stream, [])
        for start in range(0, len(seen) or 1, _PER_EVENT):
            version += 1
            event = {
                "version": version,
                "at": transaction.now,
                "kind": stream.kind,
                "job": stream.url,
                "guarded": True,
                "first": first + start,
                "sightings": seen[start : start + _PER_EVENT],
                "refusals": refusals.pop(stream, ()),
            }
            transaction.observe(id, Observed.model_validate(event))


def _sighting(call: Call, url: str) -> dict[str, Any]:
    reply = call.reply
    assert reply
    return {
        "at": call.sent_at,
        "url": url,
        "outcome": reply.outcome.value,
        "method": call.subject.method,
        "status": reply.status,
        "duration": call.duration,
        "retry_after": reply.retry_after,
        "cause": reply.detail or None,
        "work": call.subject.id if call.is_identified else None,
    }
