"""Following one call through a client's retries, among the calls that run beside it.

A line such as "retrying in 40 seconds" is about the failure just before it, if there is one. If
not, it is the only trace of a request that got no reply. Its wait says when the next try is due,
which is how that try is told from other callers' requests.
"""

from bisect import bisect_right, insort
from collections.abc import Mapping
from dataclasses import dataclass
from math import log2
from typing import Any, NamedTuple

import polars as pl

from retryledger.adapters.logs.frames import column_or_null
from retryledger.adapters.logs.joining.pairs import logged_at
from retryledger.domain.outcomes import FAILURES
from retryledger.projections.submission import CALL, SECOND, is_url

_JUST_BEFORE = SECOND
_LOOK_BACK = 50
_LONGEST_TRY = 660 * SECOND  # the openai SDK gives up on a request after ten minutes
_TYPES: dict[str, Any] = {
    "url": pl.Categorical,
    "method": pl.Categorical,
    "kind": pl.Categorical,
    "cause": pl.Categorical,
    "work": pl.Categorical,
    "attempt": pl.Int32,
    "wait": pl.Float64,
    "status": pl.Int16,
}


@dataclass(slots=True)
class _Try:
    url: str | None
    method: str | None
    kind: str | None
    cause: str | None
    work: str | None
    attempt: int | None
    wait: float | None
    status: int | None
    at: int | None
    outcome: str
    retry: bool | None
    logger: str
    line: int
    is_echo: bool = False

    @property
    def format(self) -> str:
        return self.logger.partition(" ")[0]


class _Due(NamedTuple):
    at: int
    work: str
    attempt: int
    wait: float
    first_wait: float


def with_calls(rows: pl.DataFrame, first_waits: Mapping[str, float | None]) -> pl.DataFrame:
    """Give one file's client rows their call as `work`, and merge retry lines into their failures.

    `first_waits` gives, for formats whose waits double, the wait after a first try.
    """
    rows = rows.with_columns(column_or_null(rows, name, dtype) for name, dtype in _TYPES.items())
    parts = rows.select(*_TYPES, logged_at(rows), "outcome", "retry", "logger", "line")
    tries = [_Try(*row) for row in parts.iter_rows()]
    _attach(tries, first_waits)
    _chain([each for each in tries if not each.is_echo], f"{rows['file'][0]}.")
    outcomes = pl.Series("outcome", [each.outcome for each in tries], rows.schema["outcome"])
    columns = (pl.Series(n, [getattr(each, n) for each in tries], t) for n, t in _TYPES.items())
    return rows.with_columns(*columns, outcomes).filter(pl.Series([not t.is_echo for t in tries]))


def _attach(tries: list[_Try], first_waits: Mapping[str, float | None]) -> None:
    # A retry line gives only the end of its URL, or none of it.
    latest = {_bare(each.url): each for each in reversed(tries) if not each.retry and each.url}
    for index, line in enumerate(tries):
        if not line.retry:
            latest.pop(_bare(line.url), None)  # so that the newest comes last
            latest[_bare(line.url)] = line
            continue
        if line.attempt is None and line.wait and (first_wait := first_waits.get(line.format)):
            line.attempt = _attempt_by_wait(line.wait, first_wait)
        earlier = tries[max(0, index - _LOOK_BACK) : index]
        if failure := next((each for each in reversed(earlier) if _is_about(line, each)), None):
            _merge(line, failure)
        elif line.url is None or line.url.startswith("/"):
            _name_unanswered(line, latest)
        else:
            line.kind = line.format


def _merge(line: _Try, failure: _Try) -> None:
    line.is_echo = True
    failure.wait, failure.attempt = line.wait, failure.attempt or line.attempt
    failure.cause, failure.status = failure.cause or line.cause, failure.status or line.status
    if failure.outcome == "unexpected":
        failure.outcome = line.outcome


def _name_unanswered(line: _Try, latest: dict[str, _Try]) -> None:
    ending = _bare(line.url)
    if like := next((latest[url] for url in reversed(latest) if url.endswith(ending)), None):
        line.url, line.method = like.url, like.method
    if latest:  # the log shows replies, and this try has none
        line.outcome, line.cause = "timeout", "no reply: a timeout or a connection error"
    line.url = line.url or line.format


def _bare(url: str | None) -> str:
    return (url or "").partition("?")[0]


def _is_about(line: _Try, earlier: _Try) -> bool:
    if earlier.is_echo or earlier.wait is not None or earlier.outcome not in FAILURES:
        return False
    if line.at is not None and earlier.at is not None and line.at - earlier.at > _JUST_BEFORE:
        return False
    if earlier.retry:
        return line.url == earlier.url and line.logger != earlier.logger
    return not (line.url and is_url(line.url)) or _bare(earlier.url).endswith(_bare(line.url))


def _attempt_by_wait(wait: float, first_wait: float) -> int | None:
    """Waits double and lose up to a quarter to jitter. A round one is the server's Retry-After."""
    if round(wait, 3) == wait:
        return None
    doublings = max(0, -int(-log2(wait / first_wait) // 1))
    return doublings + 1 if doublings < 4 and wait >= 0.75 * first_wait * 2**doublings else None


def _chain(tries: list[_Try], prefix: str) -> None:
    retried = {each.url for each in tries if each.wait is not None or each.attempt is not None}
    waiting: dict[str | None, list[_Due]] = {url: [] for url in retried}
    for each in tries:
        if each.url not in retried or each.work is not None:
            continue
        due = _take(waiting[each.url], each)
        each.work = due.work if due else f"{CALL}{prefix}{each.line}"
        each.attempt = each.attempt or (due.attempt + 1 if due else 1)
        if each.wait is not None:
            at = (each.at or 0) + round(each.wait * SECOND)
            first_wait = due.first_wait if due else each.wait
            insort(waiting[each.url], _Due(at, each.work, each.attempt, each.wait, first_wait))


def _take(waiting: list[_Due], each: _Try) -> _Due | None:
    """The waiting call that this try continues, if any is due."""
    count = len(waiting)
    if each.at is not None:
        del waiting[: bisect_right(waiting, each.at - _LONGEST_TRY, key=lambda due: due.at)]
        slack = SECOND if each.at % SECOND == 0 else SECOND // 20  # times and waits are rounded
        count = bisect_right(waiting, each.at + slack, key=lambda due: due.at)
    # A refusal comes back at once, and a success or a timeout takes its time.
    quick = each.outcome in FAILURES and each.outcome != "timeout"
    order = range(count - 1, -1, -1) if quick else range(count)
    for index in order[: _LOOK_BACK * 10]:
        if _continues(each, waiting[index]):
            return waiting.pop(index)
    return None


def _continues(each: _Try, due: _Due) -> bool:
    if each.attempt is not None:
        return each.attempt == due.attempt + 1
    # With no line for a success, a wait that is back where it began is all that shows a new call.
    return not (each.retry and each.wait is not None and each.wait == due.first_wait < due.wait)
