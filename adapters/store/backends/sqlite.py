"""SQLite: one machine, any number of processes."""

import math
import os
import sqlite3
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from retryledger.adapters.store.backends import forks
from retryledger.adapters.store.backends.base import (
    CONFLICT,
    Diagnosis,
    Session,
)
from retryledger.adapters.store.backends.sqlite_session import MEMORY, SQLiteSession, result_code
from retryledger.domain.errors import StoreError

_SHARED = "?shared=true"
_PASSING = {
    sqlite3.SQLITE_BUSY,
    sqlite3.SQLITE_LOCKED,
    sqlite3.SQLITE_IOERR,
    sqlite3.SQLITE_PROTOCOL,
}


class SQLiteBackend:
    poll_interval = 0.2
    schema: str | None = None

    def __init__(self, db: str) -> None:
        self.name = db.removesuffix(_SHARED)
        self.may_share = db != self.name
        self.in_memory = self.name == MEMORY
        self.path = None if self.in_memory else Path(os.path.realpath(Path(self.name).expanduser()))

    def connect(self, *, create: bool, deadline: float = math.inf) -> Session:
        if path := self.path:
            if path.is_dir():
                raise StoreError(f"{self.name} is a folder, not a ledger")
            if not create and not path.exists():
                raise StoreError(f"there is no ledger at {self.name}")
            if not path.parent.is_dir():
                raise StoreError(f"cannot create {self.name}: its folder does not exist")
            if path.exists() and path.stat().st_size == 1:
                # SQLite takes a file of one byte for an empty database, and would overwrite it.
                raise StoreError(
                    f"{self.name}: it is not a retryledger ledger; nothing was changed"
                )
        with forks.LOCK:
            if path and create:
                # It holds credentials. SQLite gives the -wal and -shm files the same mode, and
                # explains any failure better when it tries the file itself.
                with suppress(OSError):
                    os.close(os.open(path, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o600))
            return SQLiteSession(path, create=create)

    def diagnose(self, error: BaseException) -> Diagnosis | None:
        code = result_code(error)
        if code is None:
            return None
        if code == sqlite3.SQLITE_NOTADB:
            return Diagnosis("permanent", "it is not a retryledger ledger; nothing was changed")
        if code == sqlite3.SQLITE_CONSTRAINT:
            return CONFLICT
        if code == sqlite3.SQLITE_FULL:
            return Diagnosis("passing", "; ".join([str(error), *getattr(error, "__notes__", ())]))
        if code == sqlite3.SQLITE_CANTOPEN and self._is_accessible():
            return Diagnosis("passing", f"{error}; the process may have too many files open")
        return Diagnosis("passing" if code in _PASSING else "permanent", str(error))

    def listen(self, wake: Callable[[], None]) -> Callable[[], None]:
        return lambda: None

    def _is_accessible(self) -> bool:
        places = (self.path, self.path.parent) if self.path else ()
        return all(os.access(place, os.R_OK | os.W_OK) for place in places)
