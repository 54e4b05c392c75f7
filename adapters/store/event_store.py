"""All that we change of `eventsourcing`, which appends our events and reads them back.

- Its recorders borrow our connection in place of a pool, so that events commit with their
  projections. The driver's errors pass through, so it never retries in a lost transaction.
- Its mapper keeps our topics, which stay the same when a class moves, and our JSON.
- Its aggregate recorders append. The application recorders only read by position, since on
  PostgreSQL they would lock the table while a client, perhaps a frozen one, finishes.
- The statement that appends is ours. Its own for SQLite leaves no room for a position that is
  never reused, and its own for PostgreSQL needs a type that every such application shares.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import cache
from sqlite3 import Cursor
from typing import Any, NamedTuple, Self, TypeVar, cast

from eventsourcing.application import AggregateNotFoundError, Repository
from eventsourcing.persistence import (
    AggregateRecorder,
    ApplicationRecorder,
    EventStore,
    JSONTranscoder,
    Mapper,
    StoredEvent,
)
from eventsourcing.sqlite import (
    SQLiteAggregateRecorder,
    SQLiteApplicationRecorder,
    SQLiteCursor,
    SQLiteDatastore,
)
from pydantic_core import to_json

from retryledger.domain.codec import dump_event, load_event
from retryledger.domain.errors import StoreError
from retryledger.domain.events import Event

T = TypeVar("T")

EVENTS = "rl_events"
PAGE = 2000

Recorders = tuple[EventStore[str], ApplicationRecorder]
NamedRows = Callable[[], list[dict[str, Any]]]


class Entry(NamedTuple):
    """An event with the stream that it belongs to: a job, a handler run or imported history."""

    originator_id: str
    originator_version: int
    event: Event


class DamagedEvent(StoreError):
    """A stored event cannot be read."""

    def __init__(self, id: str, cause: str) -> None:
        super().__init__(f"the history of {id} is damaged: {cause}")
        self.cause = cause


def append(store: EventStore[str], entries: Sequence[Entry]) -> None:
    for start in range(0, len(entries), PAGE):
        store.put(cast(Any, entries[start : start + PAGE]))


def replay(store: EventStore[str], id: str, fold: Callable[[Iterator[Event]], T]) -> T | None:
    """What `fold` makes of a stream's whole history, which may raise DamagedEvent on it."""

    def project(_: object, entries: Iterator[Entry]) -> T:
        return fold(entry.event for entry in entries)

    try:
        return cast(T, Repository(store).get(id, projector_func=cast(Any, project)))
    except AggregateNotFoundError:
        return None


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


def as_bytes(data: Any) -> bytes:
    """SQLite lets damage leave a value of any type in a column."""
    return data if isinstance(data, bytes) else str(data).encode()


def event_of(stored: StoredEvent) -> Event:
    return decoded(str(stored.originator_id), stored.originator_version, stored.topic, stored.state)


def decoded(id: str, version: int, topic: str, state: bytes) -> Event:
    with suppress(StoreError):
        event = load_event(str(topic), as_bytes(state), (id, version))
        if event.version == version:
            return event
    raise DamagedEvent(id, f"event {version}, {topic!r}, cannot be read")


class _Mapper(Mapper[str]):
    def to_stored_event(self, domain_event: Any) -> StoredEvent:
        id, version, event = domain_event
        return StoredEvent(id, version, *dump_event(event, placed=True))

    def to_domain_event(self, stored_event: StoredEvent) -> Any:
        id, version = str(stored_event.originator_id), stored_event.originator_version
        return Entry(id, version, event_of(stored_event))


def _event_store(recorder: AggregateRecorder) -> EventStore[str]:
    return EventStore(_Mapper(JSONTranscoder()), recorder)


def on_sqlite(cursor: Callable[[], AbstractContextManager[Cursor]]) -> Recorders:
    datastore = _SQLiteDatastore(cursor)
    appender = SQLiteAggregateRecorder(datastore, EVENTS)
    appender.insert_events_statement = f"INSERT OR FAIL INTO {EVENTS} VALUES (?,?,?,?,NULL)"
    return _event_store(appender), SQLiteApplicationRecorder(datastore, EVENTS)


class _SQLiteDatastore(SQLiteDatastore):
    def __init__(self, cursor: Callable[[], AbstractContextManager[Cursor]]) -> None:
        super().__init__(":memory:", originator_id_type="text")  # its pool is never opened
        self._cursor = cursor

    @contextmanager
    def transaction(self, *, commit: bool) -> Iterator[SQLiteCursor]:
        with self._cursor() as cursor:
            yield SQLiteCursor(cursor)


def on_postgres(schema: str, later: Callable[..., NamedRows]) -> Recorders:
    """`later` queues a statement, so that an append travels in the message that commits."""
    from eventsourcing.postgres import PostgresAggregateRecorder, PostgresApplicationRecorder
    from psycopg.sql import SQL, Identifier

    datastore = _postgres_datastore()("", "", "", "", "", schema=schema, originator_id_type="text")
    datastore.lent = _Queue(later)
    appender = PostgresAggregateRecorder(datastore, events_table_name=EVENTS)
    appender.insert_events_statement = SQL(
        "INSERT INTO {} SELECT r->>0, (r->>1)::bigint, r->>2, decode(r->>3, 'hex') "
        "FROM jsonb_array_elements(%s) r"
    ).format(Identifier(schema, EVENTS))
    return _event_store(appender), PostgresApplicationRecorder(datastore, events_table_name=EVENTS)


@cache
def _postgres_datastore() -> Any:
    """Defined on first use, because psycopg is optional and slow to import."""
    from eventsourcing.postgres import PostgresDatastore

    class Datastore(PostgresDatastore):
        lent: _Queue

        def get_connection(self) -> Any:
            return nullcontext(self.lent)

        def register_type_adapters(self) -> None:
            for name in self.db_type_names:
                self.psycopg_python_types[name] = lambda *event: (*event[:3], event[3].hex())

    return Datastore


@dataclass
class _Queue:
    """As much of a connection and its cursor as the recorders use."""

    later: Callable[..., NamedRows]
    fetchall: NamedRows = list
    autocommit = True

    def cursor(self) -> AbstractContextManager[Self]:
        return nullcontext(self)

    def execute(self, query: Any, params: Sequence[Any] = (), **_: object) -> None:
        values = (to_json(p).decode() if isinstance(p, list) else p for p in params)
        self.fetchall = self.later(query.as_string().replace("%s", "?"), *values)

    def fetchone(self) -> dict[str, Any]:
        return self.fetchall()[0]
