"""Our events as eventsourcing's EventStore takes them and gives them back."""

from typing import Any, NamedTuple

from eventsourcing.persistence import JSONTranscoder, Mapper, StoredEvent

from retryledger.domain.codec import dump_event, load_event
from retryledger.domain.errors import StoreError
from retryledger.domain.events import Event


class Entry(NamedTuple):
    """An event with the stream that it belongs to: a job, a handler run or imported history."""

    originator_id: str
    originator_version: int
    event: Event


class DamagedEvent(StoreError):
    """A stored event cannot be read."""


class EventMapper(Mapper[str]):
    """Stores events under the codec's topics, which stay the same when a class moves."""

    def to_stored_event(self, domain_event: Any) -> StoredEvent:
        id, version, event = domain_event
        return StoredEvent(id, version, *dump_event(event))

    def to_domain_event(self, stored_event: StoredEvent) -> Any:
        id, version = str(stored_event.originator_id), stored_event.originator_version
        return Entry(id, version, event_of(stored_event))


MAPPER = EventMapper(JSONTranscoder())


def event_of(stored: StoredEvent) -> Event:
    try:
        event = load_event(str(stored.topic), stored.state)
    except StoreError as error:
        cause = str(error)
    else:
        if event.version == stored.originator_version:
            return event
        cause = f"it calls itself event {event.version}"
    raise DamagedEvent(
        f"event {stored.originator_version} of {stored.originator_id} cannot be read: {cause}"
    )
