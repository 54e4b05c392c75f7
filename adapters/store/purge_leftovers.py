"""The copies of deleted rows that SQLite keeps in its files."""

import sqlite3

from retryledger.adapters.logger import log
from retryledger.adapters.store.backends.base import PREFIX, Session

# Rewriting a file of this size holds up writers for about a second.
_LARGEST_REWRITE = 64 * 2**20
_CHECKPOINT_TRIES = 3


def erase(session: Session) -> None:
    """Remove them, or else warn of what is left. Call it outside any transaction."""
    if why := _rewrite(session):
        _warn(f"the file {why}, so pieces of deleted rows may remain until you VACUUM it")
    busy = (session.value("PRAGMA wal_checkpoint(TRUNCATE)") for _ in range(_CHECKPOINT_TRIES))
    if all(busy):
        _warn("a transaction is open, so deleted rows remain in the -wal file until the next purge")


def _rewrite(session: Session) -> str | None:
    """secure_delete zeroes a row where it lies, but not where it lay before its page was split.

    Returns why the file was not rewritten.
    """
    if any(not name.startswith(PREFIX) for name in session.tables()):
        return "is shared"  # VACUUM may renumber the application's rows
    pages = session.value("PRAGMA page_count") - session.value("PRAGMA freelist_count")
    if pages * session.value("PRAGMA page_size") > _LARGEST_REWRITE:
        return "is too large to rewrite now"
    try:
        session.execute("VACUUM")
    except sqlite3.OperationalError as error:
        return f"could not be rewritten ({error})"
    return None


def _warn(reason: str) -> None:
    log("warning", "store", "erase", decision="incomplete", reason=reason)
