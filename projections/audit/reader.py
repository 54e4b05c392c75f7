"""What an audit needs from a store. Times are microseconds since 1970."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, Protocol

from retryledger.projections.audit.questions import Grouping, Scope


class Totals(NamedTuple):
    submissions: int
    urls: int
    imported: int
    forced: int
    polls: int
    redirects: int
    groups: int
    failures: int | None = None
    """This and `first` may be left out when the scope is the whole ledger."""
    first: int | None = None


class Tally(NamedTuple):
    """The counts of one group."""

    fields: dict[str, Any]
    """What names the group. A day or an hour is the time at which it starts."""
    submissions: int
    failures: int
    urls: int
    before: int | None = None
    after: int | None = None


class PurgedDays(NamedTuple):
    submissions: int
    first: int
    last: int


class Refusals(NamedTuple):
    key: tuple[Any, ...]
    refused: int
    would_refuse: int


class Reader(Protocol):
    def count(
        self,
        scope: Scope,
        by: Sequence[Grouping],
        top: int,
        *,
        split: int | None,
        daily: Scope | None,
        group_daily: bool,
    ) -> tuple[Totals, list[Tally]]:
        """The totals, and the `top` groups with the most submissions.

        Each group is also counted before and after `split`. The daily counts in the scope `daily`
        are added to the totals and, with `group_daily`, to the groups.
        """

    def purged(self, scope: Scope) -> PurgedDays | None:
        """The daily counts of the days that start within the scope."""

    def refusals(self, scope: Scope, by: Sequence[Grouping]) -> Iterable[Refusals]:
        """The calls that guards refused, in every group."""

    def times(self, scope: Scope, more_than: int) -> Iterable[tuple[str, int]]:
        """The URL and time of each submission, in any order.

        URLs that were never submitted more often than `more_than` may be left out.
        """

    def last_imported(self) -> int | None:
        """The time of the latest submission that any log showed."""
