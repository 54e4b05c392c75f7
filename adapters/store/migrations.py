"""Recognising a ledger, creating one, and bringing an older one up to date."""

from collections.abc import Callable
from typing import Literal

from retryledger.adapters.store.backends.base import Session
from retryledger.adapters.store.rebuild import rebuild
from retryledger.adapters.store.tables import GUARD_LIMITS, HELD_TAGS, INBOX, META, OWN, URL_BUDGETS
from retryledger.domain.errors import StoreError
from retryledger.projections import read_models


def _to_format_2(session: Session) -> None:
    for table in (HELD_TAGS, INBOX, GUARD_LIMITS, URL_BUDGETS):
        session.create(table)


# The steps from format 1 onwards. Each changes the tables that cannot be rebuilt, and runs in
# the one transaction that also records the new format.
MIGRATIONS: list[Callable[[Session], None]] = [_to_format_2]


def current_format() -> int:
    return len(MIGRATIONS) + 1


def inspect(session: Session, name: str) -> Literal["empty", "older", "current"]:
    """Only reads, so that a file which is not a ledger is left exactly as it was."""
    found = session.tables()
    if not found:
        return "empty"
    stored = _versions(session) if "rl_meta" in found else {}
    if "format" not in stored:
        raise StoreError(f"{name}: it is not a retryledger ledger; nothing was changed")
    if stored["format"] > current_format() or stored["projections"] > read_models.VERSION:
        raise StoreError(
            f"{name} was written by a newer retryledger (format {stored['format']}, projections "
            f"{stored['projections']}; this one reads up to {current_format()} and "
            f"{read_models.VERSION}); upgrade to open it"
        )
    same = stored == {"format": current_format(), "projections": read_models.VERSION}
    return "current" if same else "older"


def set_up(session: Session, name: str) -> None:
    # Looked at again under the lock: another process may have got there first.
    state = inspect(session, name)
    if state == "current":
        return
    if state == "empty":
        session.create_events_table()
        for table in OWN:
            session.create(table)
    else:
        for migrate in MIGRATIONS[_versions(session)["format"] - 1 :]:
            migrate(session)
    rebuild(session, recreate=True)
    session.upsert(META, [("format", current_format()), ("projections", read_models.VERSION)])


def _versions(session: Session) -> dict[str, int]:
    return dict(session.execute("SELECT name, value FROM rl_meta"))
