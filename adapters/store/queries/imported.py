"""What logs and guards recorded of one URL. A loop can hold millions, so only a few are loaded."""

from collections.abc import Iterator
from dataclasses import dataclass

from retryledger.adapters.store.backends.base import Session
from retryledger.adapters.store.queries.jobs import Where, among, named
from retryledger.domain.events import Sighting
from retryledger.domain.time import from_micros
from retryledger.projections.read_models import SUBMISSIONS
from retryledger.projections.tables import Row

_FIELDS = [name for name in Sighting.model_fields if name in SUBMISSIONS.types]
_COLUMNS = ", ".join(f'"{name}"' for name in _FIELDS)
_CALLS = "coalesce(calls, 1)"
# `+ 0` keeps the planner on the job's rows, off the index of everything by time.
_OLDEST = "ORDER BY at + 0, seq, job_id"
_NEWEST = "ORDER BY at + 0 DESC, seq DESC, job_id DESC"


@dataclass(frozen=True)
class Sightings:
    """Times are microseconds since 1970."""

    session: Session
    url: str
    """The first that was seen, where a job has several."""
    where: Where

    def counts(self) -> tuple[int, int]:
        """How many requests there were, and how many of them came from logs."""
        sql = f"SELECT sum({_CALLS}), sum(imported * {_CALLS}) FROM rl_submissions {self.where}"
        [(total, logged)] = self.session.execute(sql, *self.where.params)
        return int(total or 0), int(logged or 0)

    def latest(self, limit: int) -> list[Sighting]:
        """Oldest first."""
        sql = f"SELECT {_COLUMNS} FROM rl_submissions {self.where} {_NEWEST} LIMIT ?"
        rows = reversed(self.session.execute(sql, *self.where.params, limit))
        fields = (zip(_FIELDS, (from_micros(at), *rest), strict=True) for at, *rest in rows)
        return [Sighting.model_validate({n: v for n, v in row if v is not None}) for row in fields]

    def outcomes(self) -> Iterator[Row]:
        """The time and outcome of each, oldest first."""
        sql = f"SELECT at, outcome FROM rl_submissions {self.where} {_OLDEST}"
        return self.session.stream(sql, *self.where.params)


def find_sightings(
    session: Session, ids: list[str], urls: list[str], kinds: list[str] | None, upto: int | None
) -> Sightings | None:
    """Of these streams, or of a URL in any of its spellings. None if nothing ever recorded it."""
    streams = Where(named(ids, urls), among("kind", kinds), ("sightings > ?", 0))
    rows = session.execute(f"SELECT id FROM rl_observed {streams}", *streams.params)
    where = Where(among("job_id", [id for (id,) in rows]), among("url", None if ids else urls))
    url = session.value(f"SELECT url FROM rl_submissions {where} {_OLDEST} LIMIT 1", *where.params)
    return url and Sightings(session, url, Where(where.condition, ("at + 0 <= ?", upto)))
