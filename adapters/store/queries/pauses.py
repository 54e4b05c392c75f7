"""The tags and hosts that are paused. A job that is asked for under one is paused at once."""

from collections.abc import Callable, Container, Iterable
from datetime import datetime
from typing import Literal

from retryledger.adapters.store.backends.base import Session
from retryledger.adapters.store.tables import PAUSES
from retryledger.adapters.store.unit_of_work import Transaction
from retryledger.domain.job import Job
from retryledger.domain.time import to_micros
from retryledger.domain.urls import host_matches, host_of

Field = Literal["tag", "host"]
FIELDS: tuple[Field, ...] = ("tag", "host")


class Pauses:
    def __init__(self, rows: Iterable[tuple[str, str]]) -> None:
        """Each row is a field and its value."""
        given = sorted(rows)
        self.tags = dict.fromkeys(value for field, value in given if field == "tag").keys()
        self.hosts = [value for field, value in given if field == "host"]

    def holding(
        self, job: Job, endpoint: str | None = None, apart_from: Container[str] = ()
    ) -> Field | None:
        """What of the job's is paused, if anything. `endpoint` is the URL of its kind's."""
        if job.tag in self.tags and "tag" not in apart_from:
            return "tag"
        on_host = any(map(self._on_host, filter(None, (job.url, endpoint))))
        return "host" if on_host and "host" not in apart_from else None

    def _on_host(self, url: str) -> bool:
        return any(host_matches(name, host_of(url, with_default_port=True)) for name in self.hosts)


def read(session: Session) -> Pauses:
    return Pauses(session.execute("SELECT field, value FROM rl_pauses"))


def read_later(transaction: Transaction, tags: list[str], jobs: list[str]) -> Callable[[], Pauses]:
    """Call the result for the pauses of hosts, of these tags, and of these jobs' tags.

    Pausing waits for no writer. One whose pauses have changed by its commit is run again.
    """
    hosts = "SELECT field, value, at FROM rl_pauses WHERE field = 'host'"
    of_tags = "SELECT field, value, at FROM rl_pauses WHERE field = 'tag' AND value"
    sql = (
        f"{hosts} UNION {of_tags} = ANY(?) "
        f"UNION {of_tags} IN (SELECT tag FROM rl_jobs WHERE id = ANY(?))"
    )
    rows = transaction.session.later(sql, tags, jobs)

    def found() -> Pauses:
        times = f"SELECT coalesce(sum(at), 0) FROM ({sql}) p"
        transaction.expect(sum(at for _, _, at in rows()), times, tags, jobs)
        return Pauses((field, value) for field, value, _ in rows())

    return found


def hold(session: Session, field: Field, values: Iterable[str], now: datetime) -> None:
    session.upsert(PAUSES, [(field, value, to_micros(now)) for value in set(values)])


def release(session: Session, field: Field, values: Iterable[str]) -> None:
    session.execute("DELETE FROM rl_pauses WHERE field = ? AND value = ANY(?)", field, list(values))
