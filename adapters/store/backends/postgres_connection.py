"""A connection to PostgreSQL: its address, its time limit, and what its errors mean."""

import math
import os
import re
import sys
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager, suppress
from typing import Any, TypeVar
from urllib.parse import unquote

import psycopg
from psycopg import errors
from psycopg.abc import PQGen
from psycopg.conninfo import conninfo_to_dict
from psycopg.rows import DictRow, dict_row

from retryledger.adapters.store.backends import forks
from retryledger.adapters.store.backends.base import CONFLICT, Diagnosis
from retryledger.domain.errors import InvalidInput

T = TypeVar("T")

# Notice a dead peer in about half a minute, unless the URL says otherwise.
_DEFAULTS = {
    "application_name": "retryledger",
    "client_encoding": "utf8",
    "connect_timeout": "10",
    "keepalives_idle": "15",
    "keepalives_interval": "5",
    "keepalives_count": "3",
    "tcp_user_timeout": "30000",
}
# SQLSTATEs, or their classes: connections, an idle transaction, deadlocks, resources such as the
# disk, a lock that is held, shutdowns and cancelled statements, and I/O errors.
_PASSING = ("08", "25P03", "40", "53", "55P03", "55006", "57", "58030")
# A connection that is refused has no SQLSTATE.
_REFUSED = re.compile(r"authentication failed|no password supplied|pg_hba|does not exist")


class Address:
    def __init__(self, url: str) -> None:
        base, _, query = url.partition("?")
        options = query.split("&") if query else []
        schemas = [unquote(option[7:]) for option in options if option.startswith("schema=")]
        self.schema = schemas[-1] if schemas else "public"
        if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]{0,62}", self.schema):
            raise InvalidInput("a schema's name is up to 63 letters, digits and underscores")
        rest = "&".join(option for option in options if not option.startswith("schema="))
        try:
            given = conninfo_to_dict(f"{base}?{rest}" if rest else base)
        except psycopg.Error:  # libpq's message would quote the URL, password and all
            given = None
        # An unescaped / or @ in a password makes libpq read part of it as the host or database.
        if given is None or any("@" in str(given.get(p, "")) for p in ("host", "port", "dbname")):
            raise InvalidInput(
                "the PostgreSQL URL cannot be read; check its options, and percent-encode any of "
                "@ / ? % and spaces in the password"
            )
        self._params: dict[str, Any] = _DEFAULTS | given
        port = f":{given['port']}" if given.get("port") else ""
        self.name = f"postgresql://{given.get('host', '')}{port}/{given.get('dbname', '')}"
        self.name += f"?schema={self.schema}" if schemas else ""
        self._pending: dict[int, Future[Connection]] = {}
        """For each process, a connection that its caller could not wait for."""

    def connect(self, deadline: float = math.inf) -> "Connection":
        if deadline == math.inf:
            return self._connect()
        # In a thread, because libpq waits at least two seconds and a name lookup has no limit.
        # The next caller takes over the attempt, so an outage does not pile threads up.
        attempt = self._pending.pop(os.getpid(), None)
        if attempt is None or (attempt.done() and attempt.exception()):
            attempt = Future()
            threading.Thread(
                target=self._connect_into, args=[attempt], name="retryledger-connect", daemon=True
            ).start()
        if not wait([attempt], max(0, deadline - time.monotonic())).done:
            self._pending[os.getpid()] = attempt
            raise psycopg.OperationalError("no connection was made within the time limit")
        return attempt.result()

    def _connect_into(self, attempt: "Future[Connection]") -> None:
        try:
            attempt.set_result(self._connect())
        except Exception as error:
            attempt.set_exception(error)

    def _connect(self) -> "Connection":
        try:
            connection = Connection.connect(autocommit=True, row_factory=dict_row, **self._params)
        except psycopg.OperationalError:
            os.close(os.open(os.devnull, os.O_RDONLY))  # libpq does not say if descriptors ran out
            raise
        forks.watch(connection)
        return connection


class Connection(psycopg.Connection[DictRow]):
    deadline = math.inf

    def wait(self, gen: PQGen[T], *args: Any, **options: Any) -> T:
        """Every exchange with the server passes here, so a silent one is cut off here."""
        if self.deadline == math.inf:
            return super().wait(gen, *args, **options)
        return super().wait(self._until_deadline(gen), interval=0.01)

    def _until_deadline(self, gen: PQGen[T]) -> PQGen[T]:
        try:
            wanted = next(gen)
            while True:
                ready = yield wanted
                if not ready and time.monotonic() >= self.deadline:
                    raise psycopg.OperationalError(
                        "the server did not answer within the time limit"
                    )
                wanted = gen.send(ready)
        except StopIteration as stop:
            return stop.value  # type: ignore[no-any-return]

    @contextmanager
    def pipelined(self) -> Iterator[None]:
        """A pipeline that raises its first error. psycopg raises the last, which only follows."""
        outside, failure = sys.exception(), None
        try:
            with self.pipeline():
                try:
                    yield
                except psycopg.Error as error:  # or psycopg would log those that follow
                    failure = error
        except psycopg.Error as error:
            failure = failure or error
        if failure:
            while isinstance(earlier := failure.__context__, psycopg.Error) and earlier != outside:
                failure = earlier
            raise failure

    def is_pooled(self) -> bool:
        """A pooler such as PgBouncer greets its clients with a process id of its own making."""
        (row,) = self.execute("SELECT pg_backend_pid() AS pid", prepare=False)
        return bool(row["pid"] != self.info.backend_pid)

    def before_fork(self) -> None:
        """The parent keeps its connection."""

    def after_fork(self, *, in_child: bool) -> None:
        """Let go of the socket, or the parent's locks would outlive it for as long as the child."""
        if in_child and not self.closed and self not in forks.INHERITED:
            forks.INHERITED.append(self)
            with suppress(OSError), open(os.devnull, "rb") as nothing:
                os.dup2(nothing.fileno(), self.fileno(), inheritable=False)


def diagnose(error: psycopg.Error) -> Diagnosis:
    if isinstance(error, errors.UniqueViolation):
        return CONFLICT
    cause = str(error).partition("\n")[0]
    if isinstance(error, errors.ReadOnlySqlTransaction):
        return Diagnosis("lasting", f"the database is read-only: {cause}")
    if isinstance(error, errors.UndefinedTable):
        return Diagnosis(
            "permanent", f"{cause}; it was dropped, or the role may not use the schema"
        )
    if error.sqlstate:
        return Diagnosis("passing" if error.sqlstate.startswith(_PASSING) else "permanent", cause)
    if isinstance(error, psycopg.OperationalError | psycopg.InterfaceError):
        return Diagnosis("lasting" if _REFUSED.search(cause) else "passing", cause)
    return Diagnosis("permanent", cause)
