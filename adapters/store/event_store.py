"""Appending events and reading them back, through `eventsourcing`. All that we change is here.

- Its recorders borrow our session in place of a pool, so that events commit with their
  projections. The driver's errors pass through, so it never retries in a lost transaction.
- Its SQLite recorders serve both databases, since their SQL is plain. Those for PostgreSQL would
  lock the table while a client, perhaps a frozen one, finishes. They also need a type that every
  such application in the schema shares.
- The session inserts the recorder's rows in one statement, which on PostgreSQL travels in the
  message that commits.
- Its mapper keeps our topics, which stay the same when a class moves, and our JSON.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any, NamedTuple, TypeVar, cast

from eventsourcing.application import AggregateNotFoundError, Repository
from eventsourcing.persistence import EventStore, JSONTranscoder, Mapper, Notification, StoredEvent
from eventsourcing.sqlite import SQLiteAggregateRecorder, SQLiteApplicationRecorder, SQLiteDatastore

from retryledger.adapters.store.backends.base import Session
from retryledger.adapters.store.tables import EVENTS
from retryledger.domain.codec import dump_event, load_event
from retryledger.domain.errors import StoreError
from retryledger.domain.events import Event
from retryledger.projections.tables import Row

T = TypeVar("T")

_PAGE = 2000
_NAMES = tuple(EVENTS.types)
_APPENDED = EVENTS.only(*_NAMES[:-1])  # the database gives the position


class StreamEvent(NamedTuple):
    """An event with the stream that it belongs to: a job, a handler run or imported history."""

    originator_id: str
    originator_version: int
    event: Event


class DamagedEvent(StoreError):
    """A stored event cannot be read."""

    def __init__(self, id: str, cause: str) -> None:
        super().__init__(f"the history of {id} is damaged: {cause}")
        self.cause = cause


def append(session: Session, entries: Sequence[StreamEvent]) -> None:
    _store(session).put(cast(Any, entries))


def is_stored(session: Session, entry: StreamEvent) -> bool:
    id, version, _ = entry
    found = _store(session).recorder.select_events(id, gt=version - 1, lte=version)
    return bool(found) and found[0].state == _MAPPER.to_stored_event(entry).state


def replay(session: Session, id: str, fold: Callable[[Iterator[Event]], T]) -> T | None:
    """What `fold` makes of a stream's whole history, which may raise DamagedEvent on it."""

    def project(_: object, entries: Iterator[StreamEvent]) -> T:
        return fold(entry.event for entry in entries)

    try:
        return cast(T, Repository(_store(session)).get(id, projector_func=cast(Any, project)))
    except AggregateNotFoundError:
        return None


def events_of(
    session: Session, id: str, after: int | None = None, upto: int | None = None
) -> Iterator[Event]:
    """One stream's events, in constant memory. Raises DamagedEvent on reaching one."""
    while True:
        count = 0
        for entry in _store(session).get(id, gt=after, lte=upto, limit=_PAGE):
            yield cast(StreamEvent, entry).event
            after, count = entry.originator_version, count + 1
        if count < _PAGE:
            return


def page_after(session: Session, position: int) -> Sequence[Notification]:
    """The next events of all streams. They are few, as one from a log holds 200 submissions."""
    recorder = SQLiteApplicationRecorder(_Borrowed(session), "rl_events")
    return recorder.select_notifications(position + 1, 250)


def stored_events(session: Session) -> Iterator[Notification]:
    """Every event, in the order of their commits."""
    position = 0
    while page := page_after(session, position):
        yield from page
        position = page[-1].id


def event_of(stored: StoredEvent) -> Event:
    return decoded(str(stored.originator_id), stored.originator_version, stored.topic, stored.state)


def decoded(id: str, version: int, topic: str, state: bytes) -> Event:
    with suppress(StoreError):
        event = load_event(str(topic), as_bytes(state), (id, version))
        if event.version == version:
            return event
    raise DamagedEvent(id, f"event {version}, {topic!r}, cannot be read")


def as_bytes(data: Any) -> bytes:
    """SQLite lets damage leave a value of any type in a column."""
    return data if isinstance(data, bytes) else str(data).encode()


class _Mapper(Mapper[str]):
    def to_stored_event(self, domain_event: Any) -> StoredEvent:
        id, version, event = domain_event
        return StoredEvent(id, version, *dump_event(event, placed=True))

    def to_domain_event(self, stored_event: StoredEvent) -> Any:
        id, version = str(stored_event.originator_id), stored_event.originator_version
        return StreamEvent(id, version, event_of(stored_event))


class _Borrowed(SQLiteDatastore):
    """A session as the recorders' datastore, and as the cursor that they get from that."""

    def __init__(self, session: Session) -> None:
        self.originator_id_type = "text"
        self._session = session
        self._rows: list[Row] = []

    def transaction(self, *, commit: bool) -> AbstractContextManager[Any]:  # type: ignore[override]
        return nullcontext(self)

    def execute(self, sql: str, params: Sequence[Any]) -> None:
        self._rows = self._session.execute(sql, *params)

    def executemany(self, sql: str, rows: Sequence[Row]) -> None:
        self._session.upsert(_APPENDED, rows)

    def fetchall(self) -> list[dict[str, Any]]:
        """Each of their queries ends with all the table's columns."""
        return [dict(zip(_NAMES, row[-len(_NAMES) :], strict=True)) for row in self._rows]

    def close(self) -> None:
        """The session stays open."""


_MAPPER = _Mapper(JSONTranscoder())


def _store(session: Session) -> EventStore[str]:
    return EventStore(_MAPPER, SQLiteAggregateRecorder(_Borrowed(session), "rl_events"))
