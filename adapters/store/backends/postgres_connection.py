"""A connection to PostgreSQL: its address, its time limit, and what its errors mean."""

import math
import os
import re
import secrets
import selectors
import threading
import time
from concurrent.futures import Future, wait
from contextlib import closing, suppress
from typing import Any, TypeVar
from urllib.parse import unquote

import psycopg
from psycopg import errors
from psycopg.abc import PQGen
from psycopg.conninfo import conninfo_to_dict
from psycopg.rows import TupleRow

from retryledger.adapters.store.backends import forks
from retryledger.adapters.store.backends.base import CONFLICT, NO_LIMIT, ErrorMeaning, TimeLimit
from retryledger.domain.errors import InvalidInput

T = TypeVar("T")

# After this many seconds of silence, the server is asked whether it is still at work for us.
QUIET = 4.0
_PROBE = 3.0
_OURS = "FROM pg_stat_activity WHERE starts_with(query, %s) AND state <> 'idle'"
_AT_WORK = "state = 'active' AND wait_event_type IS DISTINCT FROM 'Client'"

# Notice a dead peer in about half a minute, unless the URL says otherwise.
_DEFAULTS = {
    "application_name": "retryledger",
    "client_encoding": "utf8",
    "connect_timeout": "5",
    "keepalives_idle": "15",
    "keepalives_interval": "5",
    "keepalives_count": "3",
    "tcp_user_timeout": "30000",
}
# SQLSTATEs, or their classes: connections, an idle transaction, deadlocks, resources such as the
# disk, a lock that is held, shutdowns and cancelled statements, and I/O errors.
_PASSING = ("08", "25P03", "40", "53", "55P03", "55006", "57", "58030")
# An event of that version exists, or `Transaction.expect` has found a change.
_CONFLICTS = (errors.UniqueViolation, errors.DivisionByZero)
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

    def connect(self, limit: TimeLimit = NO_LIMIT) -> "Connection":
        if limit == NO_LIMIT:
            return self._connect()
        # In a thread, because libpq waits at least two seconds and a name lookup has no limit.
        # The next caller takes over the attempt, so an outage does not pile threads up.
        attempt = self._pending.pop(os.getpid(), None)
        if attempt is None or (attempt.done() and attempt.exception()):
            attempt = Future()
            threading.Thread(
                target=self._connect_into, args=[attempt], name="retryledger-connect", daemon=True
            ).start()
        while not wait([attempt], min(1, limit.left())).done:
            if not limit.left() or limit.give_up():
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
            connection = Connection.connect(autocommit=True, prepare_threshold=None, **self._params)
        except psycopg.OperationalError:
            os.close(os.open(os.devnull, os.O_RDONLY))  # libpq does not say if descriptors ran out
            raise
        connection.address = self
        connection.mark = f"/* retryledger {secrets.token_hex(8)} */ ".encode()
        forks.watch(connection)
        return connection


class Connection(psycopg.Connection[TupleRow], forks.Watcher):
    address: Address
    mark: bytes
    """A comment to start statements with, by which they can be found even behind a pooler."""
    limit = NO_LIMIT
    longest = math.inf
    """The most seconds to wait for one answer, even from a server that is at work on it."""

    def wait(self, gen: PQGen[T], *args: Any, **options: Any) -> T:
        """Every exchange with the server passes here, so this is the one limit on waiting."""
        return super().wait(
            self._limited(gen), interval=min(0.1, max(0.01, self.limit.left() / 10))
        )

    def _limited(self, gen: PQGen[T]) -> PQGen[T]:
        began = heard = time.monotonic()
        try:
            wanted = next(gen)
            while True:
                ready = yield wanted
                now = time.monotonic()
                if ready:
                    heard = now
                elif now >= min(self.limit.deadline, began + self.longest):
                    raise psycopg.OperationalError(
                        "the server did not answer within the time limit"
                    )
                elif now >= heard + QUIET:
                    if self.limit.give_up() or not self._is_being_served():
                        raise psycopg.OperationalError("the connection fell silent")
                    heard = time.monotonic()
                wanted = gen.send(ready)
        except StopIteration as stop:
            return stop.value  # type: ignore[no-any-return]

    def _is_being_served(self) -> bool:
        """A long query and a dead link sound the same, so ask over another connection.

        If the link is dead, end our session on the server too, which frees its locks at once.
        """
        limit = TimeLimit(min(self.limit.deadline, time.monotonic() + _PROBE), self.limit.give_up)
        mark = [self.mark.decode()]
        with suppress(psycopg.Error, OSError), closing(self.address.connect(limit)) as probe:
            probe.limit = limit
            if probe.execute(
                f"SELECT 1 {_OURS} AND {_AT_WORK}", mark
            ).fetchone() or self._hears_within(0.25):
                return True
            probe.execute(f"SELECT pg_terminate_backend(pid) {_OURS}", mark)
            return False
        return self._hears_within(0)

    def _hears_within(self, seconds: float) -> bool:
        with selectors.DefaultSelector() as selector:
            selector.register(self.fileno(), selectors.EVENT_READ)
            return bool(selector.select(seconds))

    def after_fork(self, *, in_child: bool) -> None:
        """Let go of the socket, or the parent's locks would outlive it for as long as the child."""
        if in_child and not self.closed and self not in forks.INHERITED:
            forks.INHERITED.append(self)
            with suppress(OSError), open(os.devnull, "rb") as nothing:
                os.dup2(nothing.fileno(), self.fileno(), inheritable=False)


def lost_a_race(error: BaseException) -> bool:
    """The transaction failed because of another, and nothing is wrong with the connection."""
    return isinstance(error, (*_CONFLICTS, errors.LockNotAvailable, errors.DeadlockDetected))


def diagnose(error: psycopg.Error) -> ErrorMeaning:
    if isinstance(error, _CONFLICTS):
        return CONFLICT
    cause = str(error).partition("\n")[0]
    if isinstance(error, errors.ReadOnlySqlTransaction):
        return ErrorMeaning("lasting", f"the database is read-only: {cause}")
    if isinstance(error, errors.UndefinedTable):
        return ErrorMeaning(
            "permanent", f"{cause}; it was dropped, or the role may not use the schema"
        )
    if error.sqlstate:
        return ErrorMeaning(
            "passing" if error.sqlstate.startswith(_PASSING) else "permanent", cause
        )
    if isinstance(error, psycopg.OperationalError | psycopg.InterfaceError):
        return ErrorMeaning("lasting" if _REFUSED.search(cause) else "passing", cause)
    return ErrorMeaning("permanent", cause)
