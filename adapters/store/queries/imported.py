"""What imported logs showed of one URL. A loop can hold millions, so only a few are loaded."""

from collections.abc import Iterator
from dataclasses import dataclass

from retryledger.adapters.store.backends.base import Session
from retryledger.adapters.store.queries.jobs import Where
from retryledger.domain.events import Sighting
from retryledger.domain.time import from_micros
from retryledger.projections.projector import Row
from retryledger.projections.read_models import url_key

_FIELDS = tuple(Sighting.model_fields)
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

    def count(self) -> int:
        sql = f"SELECT count(*) FROM rl_submissions {self.where}"
        return int(self.session.value(sql, *self.where.params))

    def latest(self, limit: int) -> list[Sighting]:
        """Oldest first."""
        sql = f"SELECT {', '.join(_FIELDS)} FROM rl_submissions {self.where} {_NEWEST} LIMIT ?"
        return [
            Sighting.model_validate(dict(zip(_FIELDS, (from_micros(at), *rest), strict=True)))
            for at, *rest in reversed(self.session.execute(sql, *self.where.params, limit))
        ]

    def outcomes(self) -> Iterator[Row]:
        """The time and outcome of each, oldest first."""
        sql = f"SELECT at, outcome FROM rl_submissions {self.where} {_OLDEST}"
        return self.session.stream(sql, *self.where.params)


def find_sightings(
    session: Session, target: str, url: str, kind: str | None, upto: int | None
) -> Sightings | None:
    """Of a URL, or of the observed job whose id is `target`. None if no log ever showed it."""
    sql = "SELECT id, kind FROM rl_observed WHERE {} = ? AND sightings > 0"
    by_id = session.execute(sql.format("id"), target)
    found = by_id or session.execute(sql.format("url_key"), url_key(url))
    ids = [id for id, of_kind in found if kind in (None, of_kind)]
    if not ids:
        return None
    where = Where(
        ("job_id = ANY(?)", ids), ("url = ?", None if by_id else url), ("at + 0 <= ?", upto)
    )
    if by_id:
        sql = f"SELECT url FROM rl_submissions WHERE job_id = ? {_OLDEST} LIMIT 1"
        url = session.value(sql, target)
    return Sightings(session, url, where)
