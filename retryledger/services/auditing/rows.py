"""The submissions behind an audit's total, oldest first."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from retryledger.adapters.store.queries import submissions
from retryledger.adapters.store.queries.jobs import Where
from retryledger.adapters.store.queries.submissions import COLUMNS, FLAGS
from retryledger.adapters.store.unit_of_work import Transaction
from retryledger.projections.audit.questions import Scope
from retryledger.projections.read_models import SUBMISSIONS
from retryledger.projections.tables import Row
from retryledger.services.auditing import gaps
from retryledger.services.context import Context

if TYPE_CHECKING:
    import polars as pl

FIELDS = ("at", *COLUMNS)
_PAGE = 5000


def rows_of(context: Context, scope: Scope) -> Iterator[dict[str, Any]]:
    """In constant memory. No transaction is open while the caller has a row."""
    for page in _pages(context, scope):
        for at, _, _, calls, *columns in page:
            row = dict(zip(FIELDS, (scope.local(at), *columns), strict=True))
            for flag in FLAGS:
                row[flag] = bool(row[flag])
            for _ in range(calls):
                yield row.copy()


def frame_of(context: Context, scope: Scope) -> "pl.DataFrame":
    import polars as pl  # it is slow to load

    types = {"text": pl.String, "bigint": pl.Int64, "double precision": pl.Float64}
    schema = {name: types[SUBMISSIONS.types[name]] for name in FIELDS}
    parts = [
        pl.DataFrame(
            [(at, *columns) for at, _, _, calls, *columns in page for _ in range(calls)],
            schema,
            orient="row",
        )
        for page in _pages(context, scope)
    ]
    zone = getattr(scope.zone, "key", "UTC")
    return pl.concat(parts).with_columns(
        pl.col("at").cast(pl.Datetime("us", "UTC")).dt.convert_time_zone(zone),
        pl.col(*FLAGS).cast(pl.Boolean),
    )


def notes_on(context: Context, scope: Scope) -> list[str]:
    """What the scope may mean, and yet has no row."""
    return context.store.read(
        lambda t: [
            *gaps.unseen_by("this list", t.session, scope),
            *gaps.hidden_by_folding(t.session, scope),
        ]
    )


def _pages(context: Context, scope: Scope) -> Iterator[list[Row]]:
    read = context.store.read
    # Busy workers must not keep a slow reader from ever reaching the end.
    end = 1 + (read(lambda t: submissions.end(t.session, Where(), latest=True)) or 0)
    scope = replace(scope, until=end if scope.until is None else min(end, scope.until))
    jobs = read(lambda t: submissions.jobs_if_few(t.session, scope))

    def following(after: Row | None, transaction: Transaction) -> list[Row]:
        return submissions.page(transaction.session, scope, jobs, after, _PAGE)

    yield (page := read(partial(following, None)))
    while len(page) == _PAGE:
        yield (page := read(partial(following, page[-1][:3])))
