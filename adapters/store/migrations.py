"""Recognising a ledger, creating one, and bringing an older one up to date."""

from collections.abc import Callable
from typing import Literal

from retryledger.adapters.store.backends.base import EVENTS, PREFIX, Backend, Session
from retryledger.adapters.store.rebuild import rebuild
from retryledger.adapters.store.tables import META, OWN
from retryledger.domain.errors import StoreError
from retryledger.projections import read_models


def _to_format_2(session: Session) -> None:
    session.upgrade_events_table()


def _to_format_3(session: Session) -> None:
    pass


# The steps from format 1 onwards. Each changes the tables that cannot be rebuilt, and runs in
# the one transaction that also records the new format. Missing tables are created afterwards.
MIGRATIONS: list[Callable[[Session], None]] = [_to_format_2, _to_format_3]


def current_format() -> int:
    return len(MIGRATIONS) + 1


def inspect(session: Session, backend: Backend) -> Literal["empty", "older", "current"]:
    """Only reads, so that a file which is not a ledger is left exactly as it was."""
    name, found = backend.name, session.tables()
    ours = found & {EVENTS, *(PREFIX + table.name for table in (*OWN, *read_models.ALL))}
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
    same = stored == {"format": current_format(), "projections": read_models.VERSION}
    return "current" if same else "older"


def set_up(session: Session, backend: Backend) -> None:
    # Looked at again under the lock: another process may have got there first.
    state = inspect(session, backend)
    if state == "current":
        return
    if state == "empty":
        session.create_events_table()
    else:
        for migrate in MIGRATIONS[_versions(session)["format"] - 1 :]:
            migrate(session)
    present = session.tables()
    for table in OWN:
        if PREFIX + table.name not in present:
            session.create(table)
    rebuild(session, recreate=True)
    session.upsert(META, [("format", current_format()), ("projections", read_models.VERSION)])


def _versions(session: Session) -> dict[str, int]:
    return dict(session.execute("SELECT name, value FROM rl_meta"))
