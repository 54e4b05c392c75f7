"""Our events as eventsourcing's EventStore takes them and gives them back."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple, cast

from eventsourcing.persistence import EventStore, JSONTranscoder, Mapper, StoredEvent

from retryledger.domain.codec import dump_event, load_event
from retryledger.domain.errors import StoreError
from retryledger.domain.events import Event

PAGE = 2000


class Entry(NamedTuple):
    """An event with the stream that it belongs to: a job, a handler run or imported history."""

    originator_id: str
    originator_version: int
    event: Event


class DamagedEvent(StoreError):
    """A stored event cannot be read."""

    cause: str


class EventMapper(Mapper[str]):
    """Stores events under the codec's topics, which stay the same when a class moves."""

    def to_stored_event(self, domain_event: Any) -> StoredEvent:
        id, version, event = domain_event
        return StoredEvent(id, version, *dump_event(event))

    def to_domain_event(self, stored_event: StoredEvent) -> Any:
        id, version = str(stored_event.originator_id), stored_event.originator_version
        return Entry(id, version, event_of(stored_event))


MAPPER = EventMapper(JSONTranscoder())


def events_of(
    store: EventStore[str], id: str, after: int | None = None, upto: int | None = None
) -> Iterator[Event]:
    """One stream's events, in constant memory. Raises DamagedEvent on reaching one."""
    while True:
        count = 0
        for entry in store.get(id, gt=after, lte=upto, limit=PAGE):
            yield cast(Entry, entry).event
            after, count = entry.originator_version, count + 1
        if count < PAGE:
            return


def event_of(stored: StoredEvent) -> Event:
    with suppress(StoreError):
        event = load_event(str(stored.topic), stored.state)
        if event.version == stored.originator_version:
            return event
    cause = f"event {stored.originator_version}, {stored.topic!r}, cannot be read"
    damaged = DamagedEvent(f"the history of {stored.originator_id} is damaged: {cause}")
    damaged.cause = cause
    raise damaged
