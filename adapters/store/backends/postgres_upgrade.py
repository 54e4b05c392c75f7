"""What a migration has to do on PostgreSQL alone."""

from collections.abc import Callable

from retryledger.adapters.logger import log
from retryledger.adapters.store.backends.base import Session
from retryledger.domain.events import TYPES

EVENTS = "rl_events"
# Purging leaves dead rows, so vacuum sooner than the default fifth of the table.
VACUUM = "autovacuum_vacuum_scale_factor = 0.05, autovacuum_analyze_scale_factor = 0.01"
_COLUMNS = ("originator_id text", "originator_version bigint", "topic text", "state bytea")
_OURS = "relnamespace = ?::regnamespace AND relkind IN ('r', 'v') AND starts_with(relname, 'rl_')"
_GRANTS = f"""
    SELECT relname, attname, privilege_type,
        CASE grantee WHEN 0 THEN 'PUBLIC' ELSE grantee::regrole::text END
        || CASE WHEN is_grantable THEN ' WITH GRANT OPTION' ELSE '' END
    FROM pg_class c, LATERAL (
        SELECT NULL, relacl
        UNION ALL SELECT attname, attacl FROM pg_attribute WHERE attrelid = c.oid
    ) AS acls (attname, acl), aclexplode(acl)
    WHERE {_OURS} AND grantee <> relowner
"""
_RELATIONS = f"""
    SELECT oid, relname, relowner::regrole::text,
        ARRAY(SELECT attname::text FROM pg_attribute WHERE attrelid = pg_class.oid)
    FROM pg_class WHERE {_OURS}
"""


def save_grants(session: Session) -> Callable[[], None]:
    """A table that is made anew keeps its owner and its grants.

    A new one gets the rights that a role has on both the events and the jobs. So it is open to
    the roles that use the whole ledger, and not to one that was only let into the inbox.
    """
    before = session.execute(_RELATIONS, session.schema)
    kept, owners = {row[0] for row in before}, {name: owner for _, name, owner, _ in before}
    grants: dict[str, set[tuple[str | None, str, str]]] = {name: set() for name in owners}
    for name, column, privilege, grantee in session.execute(_GRANTS, session.schema):
        grants[name].add((column, privilege, grantee))
    general = grants[EVENTS] & grants.get("rl_jobs", grants[EVENTS])

    def restore() -> None:
        for oid, name, owner, columns in session.execute(_RELATIONS, session.schema):
            if oid in kept:
                continue
            for column, privilege, grantee in grants.get(name, general):
                if column is None or column in columns:
                    of = f' ("{column}")' if column else ""
                    session.later(f"GRANT {privilege}{of} ON {name} TO {grantee}")
            if owner != (rightful := owners.get(name, owners[EVENTS])):
                session.later(f"ALTER TABLE {name} OWNER TO {rightful}")

    return restore


def events_from_format_1(session: Session) -> None:
    """That format appended through eventsourcing's function `es_insert_events_text`."""
    session.execute(
        f"UPDATE {EVENTS} SET topic = coalesce(topic, ''), state = coalesce(state, '') "
        "WHERE topic IS NULL OR state IS NULL"
    )
    session.execute(
        f"ALTER TABLE {EVENTS} ALTER topic SET NOT NULL, ALTER state SET NOT NULL, "
        "RESET (autovacuum_enabled, autovacuum_vacuum_threshold, autovacuum_analyze_threshold), "
        f"SET ({VACUUM})"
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


def events_from_format_2(session: Session) -> None:
    """Positions get the name that they have on SQLite, and ids an order that is quick to index."""
    session.later('ALTER TABLE rl_events ALTER originator_id TYPE text COLLATE "C"')
    session.later("ALTER TABLE rl_events RENAME notification_id TO rowid")
    session.later("ALTER SEQUENCE rl_events_notification_id_seq RENAME TO rl_events_rowid_seq")
    session.later("DROP INDEX rl_events_notification_id_idx")
    session.execute("CREATE UNIQUE INDEX rl_events_1 ON rl_events (rowid)")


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
