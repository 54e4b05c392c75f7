"""Recognising a ledger, creating one, and bringing an older one up to date."""

import secrets
from collections.abc import Callable
from typing import Literal

from retryledger.adapters.store import limits
from retryledger.adapters.store.backends import postgres_upgrade
from retryledger.adapters.store.backends.base import PREFIX, Backend, Session
from retryledger.adapters.store.tables import INBOX, LIMITS, META, OWN, PAUSES, secret, set_secret
from retryledger.domain.errors import StoreError
from retryledger.projections import read_models


def _to_format_2(session: Session) -> None:
    """Format 1 had the table of events that eventsourcing makes."""
    if session.DIALECT == "postgres":
        postgres_upgrade.events_from_format_1(session)
        return
    session.execute("PRAGMA legacy_alter_table = ON")  # so that views do not follow the renaming
    session.execute("ALTER TABLE rl_events RENAME TO rl_old_events")
    session.create_events_table()
    session.execute(
        "INSERT INTO rl_events SELECT originator_id, originator_version, "
        "coalesce(topic, ''), coalesce(state, x''), rowid FROM rl_old_events ORDER BY rowid"
    )
    session.execute("DROP TABLE rl_old_events")


def _to_format_3(session: Session) -> None:
    old = session.tables()
    session.create(LIMITS)
    session.create(PAUSES)
    if "rl_held_tags" in old:
        session.execute("INSERT INTO rl_pauses SELECT 'tag', tag, at FROM rl_held_tags")
    if session.DIALECT == "postgres":
        postgres_upgrade.events_from_format_2(session)
    if "rl_inbox" in old:
        text = 'text COLLATE "C"' if session.DIALECT == "postgres" else "TEXT"
        session.execute(f"ALTER TABLE rl_inbox ADD COLUMN line {text}")
        session.execute(f"CREATE INDEX rl_inbox_3 ON rl_inbox {INBOX.indexes[2]}")
    limits.carry_over(session)
    for name in ("gates", "url_budgets", "leases", "guard_limits", "held_tags", "lanes"):
        session.execute(f"DROP TABLE IF EXISTS {PREFIX}{name}")


# The steps from format 1 onwards. Each changes the tables that cannot be rebuilt, and runs in
# the one transaction that also records the new format. Missing tables are created afterwards.
MIGRATIONS: list[Callable[[Session], None]] = [_to_format_2, _to_format_3]


def current_format() -> int:
    return len(MIGRATIONS) + 1


def inspect(session: Session, backend: Backend) -> Literal["empty", "older", "current"]:
    """Only reads, so that a file which is not a ledger is left exactly as it was."""
    name, found = backend.name, session.tables()
    ours = found & {"rl_events", *(PREFIX + table.name for table in (*OWN, *read_models.ALL))}
    if not ours and (backend.may_share or not found):
        return "empty"
    if not ours:
        raise StoreError(
            f"{name}: it is not a retryledger ledger; nothing was changed. To keep a ledger "
            "beside the tables that it has, add ?shared=true to the path"
        )
    stored = _versions(session) if "rl_meta" in found else {}
    if "format" not in stored:
        raise StoreError(
            f"{name}: it is not a retryledger ledger, but has tables by our names "
            f"({', '.join(sorted(ours))}); nothing was changed"
        )
    if stored["format"] > current_format() or stored["projections"] > read_models.VERSION:
        raise StoreError(
            f"{name} was written by a newer retryledger (format {stored['format']}, projections "
            f"{stored['projections']}; this one reads up to {current_format()} and "
            f"{read_models.VERSION}); upgrade to open it"
        )
    same = (stored["format"], stored["projections"]) == (current_format(), read_models.VERSION)
    return "current" if same else "older"


def set_up(session: Session, backend: Backend) -> None:
    from retryledger.adapters.store.rebuild import rebuild  # slow to import, and rarely needed

    # Looked at again under the lock: another process may have got there first.
    state = inspect(session, backend)
    if state == "current":
        return
    if state == "empty":
        session.create_events_table()
    restore_grants = postgres_upgrade.save_grants(session) if backend.schema else None
    if state == "older":
        for migrate in MIGRATIONS[_versions(session)["format"] - 1 :]:
            migrate(session)
    present = session.tables()
    for table in OWN:
        if PREFIX + table.name not in present:
            session.create(table)
    if not secret(session):
        set_secret(session, secrets.token_bytes(16))
    rebuild(session, recreate=True)
    if restore_grants:
        restore_grants()
    session.upsert(META, [("format", current_format()), ("projections", read_models.VERSION)])


def _versions(session: Session) -> dict[str, int]:
    return dict(session.execute("SELECT name, value FROM rl_meta"))
