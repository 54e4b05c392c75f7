"""The stored submissions as data frames. Polars is slow to load, so import this only when used."""

from itertools import islice

import polars as pl

from retryledger.adapters.store.backends.base import Session
from retryledger.adapters.store.queries import jobs, views
from retryledger.adapters.store.queries.audit import within
from retryledger.projections.audit.questions import Scope
from retryledger.projections.loops.frames import frame_of
from retryledger.projections.read_models import SUBMISSIONS

_SLICE = 5000
_TYPES = {"text": pl.String, "int": pl.Int64, "real": pl.Float64}


def for_diagnosis(session: Session, scope: Scope) -> pl.DataFrame:
    """In the shape that a log's submissions have, so that both get the same verdicts."""
    return frame_of(jobs.submissions(session, within(session, scope)))


def submissions(session: Session, scope: Scope) -> pl.DataFrame:
    """Oldest first, with the columns of the SQL view."""
    names = ["at", *views.SUBMISSION_COLUMNS]
    schema = {name: _TYPES[SUBMISSIONS.types[name]] for name in [*names, "seq"]}
    where = within(session, scope)
    rows = session.stream(f"SELECT {', '.join(schema)} FROM rl_submissions {where}", *where.params)
    parts = [pl.DataFrame(schema=schema)]
    while batch := list(islice(rows, _SLICE)):
        parts.append(pl.DataFrame(dict(zip(schema, zip(*batch, strict=True), strict=True)), schema))
    return (
        pl.concat(parts)
        .sort("at", "job_id", "seq")
        .select(names)
        .with_columns(
            pl.col("at").cast(pl.Datetime("us", "UTC")),
            pl.coalesce("endpoint", "host"),
            pl.col(*views.FLAGS).cast(pl.Boolean),
        )
    )
