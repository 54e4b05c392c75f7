"""The audit's former entry points, until the ledger calls the new ones."""

from collections.abc import Iterable
from typing import Any

from retryledger.projections.audit.answers import Audit as Audit
from retryledger.services.auditing import auditor, rows
from retryledger.services.auditing.filters import Filters as Filters
from retryledger.services.auditing.filters import Moment as Moment
from retryledger.services.auditing.filters import scope_of
from retryledger.services.context import Context


def count(
    context: Context,
    *,
    since: Moment,
    until: Moment,
    by: str | Iterable[str],
    top: int,
    quota: str | None,
    compare: Moment,
    **filters: Any,
) -> Audit:
    scope = scope_of(context, since, until, filters)  # type: ignore[arg-type]
    return auditor.answer(context, scope, by, top, quota, compare)


def pages(context: Context, since: Moment, until: Moment, **filters: Any) -> Any:
    return [rows.rows_of(context, scope_of(context, since, until, filters))]  # type: ignore[arg-type]


def frame(context: Context, since: Moment, until: Moment, **filters: Any) -> Any:
    return rows.frame_of(context, scope_of(context, since, until, filters))  # type: ignore[arg-type]
