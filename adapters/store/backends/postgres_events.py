"""The events table on PostgreSQL, and eventsourcing's recorders for it.

The recorders would create a type and a function under names that every eventsourcing application
in the schema shares. So we create the table ourselves, and nothing but the table.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import psycopg
from eventsourcing.postgres import (
    PostgresAggregateRecorder,
    PostgresApplicationRecorder,
    PostgresDatastore,
)
from psycopg.rows import DictRow
from psycopg.sql import SQL, Identifier
from pydantic_core import to_json

from retryledger.adapters.logger import log
from retryledger.adapters.store.backends.base import EVENTS, Session
from retryledger.domain.codec import TYPES

# Purging leaves dead rows, so vacuum sooner than the default fifth of the table.
_VACUUM = "autovacuum_vacuum_scale_factor = 0.05, autovacuum_analyze_scale_factor = 0.01"
_COLUMNS = ("originator_id text", "originator_version bigint", "topic text", "state bytea")
_APPEND = SQL(
    "WITH appended AS (INSERT INTO {} SELECT r->>0, (r->>1)::bigint, r->>2, decode(r->>3, 'hex') "
    "FROM unnest(%b::text[]::jsonb[]) r) SELECT pg_notify({}, '')"
)


class _SharedConnection(PostgresDatastore):
    """Lends our connection to eventsourcing's recorders, in place of their own pool.

    They then run inside our transaction, so events and projections commit together. psycopg's
    errors pass through untranslated, which keeps them from retrying in a lost transaction.
    """

    def __init__(self, connection: psycopg.Connection[DictRow], schema: str) -> None:
        super().__init__("", "", "", "", "", schema=schema, originator_id_type="text")
        self._connection = connection

    @contextmanager
    def get_connection(self) -> Iterator[psycopg.Connection[DictRow]]:
        yield self._connection

    def register_type_adapters(self) -> None:
        """Send each event as JSON, which needs no type in the schema and is quicker to quote."""
        self.psycopg_python_types.update(dict.fromkeys(self.db_type_names, _as_json))


def _as_json(id: str, version: int, topic: str, state: bytes) -> str:
    return to_json((id, version, topic, state.hex())).decode()


def recorders(
    connection: psycopg.Connection[DictRow], schema: str
) -> tuple[PostgresAggregateRecorder, PostgresApplicationRecorder]:
    """One to append with, and one to read by position.

    The second would lock the events table to append, and so wait for its every vacuum. Positions
    follow the order of commits without that, because each writer holds the ledger's own lock.
    """
    shared = _SharedConnection(connection, schema)
    appender = PostgresAggregateRecorder(shared, events_table_name=EVENTS)
    appender.insert_events_statement = _APPEND.format(Identifier(schema, EVENTS), EVENTS)
    return appender, PostgresApplicationRecorder(shared, events_table_name=EVENTS)


def create(session: Session) -> None:
    session.execute(
        f"CREATE TABLE {EVENTS} (originator_id text NOT NULL, originator_version bigint NOT NULL, "
        "topic text NOT NULL, state bytea NOT NULL, notification_id bigserial, "
        f"PRIMARY KEY (originator_id, originator_version)) WITH ({_VACUUM})"
    )
    session.execute(
        f"CREATE UNIQUE INDEX {EVENTS}_notification_id_idx ON {EVENTS} (notification_id)"
    )


def upgrade(session: Session) -> None:
    """From format 1, which appended through eventsourcing's function `es_insert_events_text`."""
    session.execute(
        f"UPDATE {EVENTS} SET topic = coalesce(topic, ''), state = coalesce(state, '') "
        "WHERE topic IS NULL OR state IS NULL"
    )
    session.execute(
        f"ALTER TABLE {EVENTS} ALTER topic SET NOT NULL, ALTER state SET NOT NULL, "
        "RESET (autovacuum_enabled, autovacuum_vacuum_threshold, autovacuum_analyze_threshold), "
        f"SET ({_VACUUM})"
    )
    if others := _other_event_tables(session):
        _recover_strays(session, others)
    function = session.value(
        "SELECT oid::regprocedure::text FROM pg_proc WHERE proname = 'es_insert_events_text' "
        "AND pronamespace = (SELECT relnamespace FROM pg_class WHERE oid = ?::regclass) "
        "AND strpos(prosrc, ?) > 0 AND pg_has_role(proowner, 'USAGE')",
        *(EVENTS, f'."{EVENTS}"'),
    )
    if function:  # it is still ours
        session.execute(f"DROP FUNCTION {function}")
        if not others:
            session.execute(
                "DO $$ BEGIN DROP TYPE stored_event_text; EXCEPTION WHEN "
                "dependent_objects_still_exist OR insufficient_privilege THEN NULL; END $$"
            )


def _other_event_tables(session: Session) -> list[str]:
    rows = session.execute(
        "SELECT c.oid::regclass::text FROM pg_class c "
        "JOIN pg_class ours ON ours.oid = ?::regclass AND ours.relnamespace = c.relnamespace "
        "JOIN pg_attribute a ON a.attrelid = c.oid "
        "WHERE c.relkind = 'r' AND c.oid <> ours.oid AND has_table_privilege(c.oid, 'SELECT') "
        "AND a.attname::text || ' ' || a.atttypid::regtype = ANY(?) GROUP BY 1 HAVING count(*) = 5",
        EVENTS,
        [*_COLUMNS, "notification_id bigint"],
    )
    return [name for (name,) in rows]


def _recover_strays(session: Session, tables: list[str]) -> None:
    """An application that replaced the function got our events in its table. Copy them back."""
    topics = [f"{name}.v1" for name in TYPES]  # its own all have a colon
    found = " UNION ALL ".join(
        "SELECT originator_id, originator_version, topic, state, notification_id "
        f"FROM {table} WHERE topic = ANY(?)"
        for table in tables
    )
    count = session.value(
        f"WITH copied AS (INSERT INTO {EVENTS} "
        f"SELECT originator_id, originator_version, topic, state FROM ({found}) strays "
        # The order of the table, and that of each stream even if it is spread over several.
        "ORDER BY max(notification_id) OVER (PARTITION BY originator_id "
        "ORDER BY originator_version), originator_version "
        "ON CONFLICT DO NOTHING RETURNING 1) SELECT count(*) FROM copied",
        *[topics] * len(tables),
    )
    if count:
        reason = (
            f"{count} of the ledger's events were in another application's table "
            f"({', '.join(tables)}) and were copied back; the rows there whose topic has no "
            "colon can be deleted"
        )
        log("warning", "store", "migration", decision="recovered", reason=reason)
