"""Some submissions in time order, and what the judge asks of them."""

from collections import Counter
from functools import cached_property
from itertools import pairwise
from typing import Any

import polars as pl

from retryledger.domain.outcomes import Outcome
from retryledger.projections.loops import traffic
from retryledger.projections.loops.frames import TOLD_WAIT
from retryledger.projections.loops.rhythm import MOST_GAPS, Rhythm
from retryledger.projections.submission import SECOND, Submission

_SAMPLE = 500


class Rows:
    """A column becomes Python values only when it is asked for, since a loop may have millions."""

    def __init__(self, frame: pl.DataFrame) -> None:
        self.frame = frame
        self._commonest: dict[str, Any] = {}

    def __len__(self) -> int:
        return self.frame.height

    def has(self, column: str) -> bool:
        values = self.frame.get_column(column, default=None)
        return values is not None and values.null_count() < len(self)

    def where(self, column: str) -> "Rows":
        keep = self.frame[column]
        return self if keep.all() else Rows(self.frame.filter(keep))

    def sample(self, column: str) -> list[Any]:
        """A column's values, thinned evenly if there are many."""
        values = self.frame[column]
        if len(values) > _SAMPLE:
            values = values.gather_every(len(values) // _SAMPLE + 1)
        return values.to_list()

    def commonest(self, column: str) -> Any:
        if column not in self._commonest:
            counts = Counter(filter(None, self.sample(column))) if self.has(column) else None
            self._commonest[column] = counts.most_common(1)[0][0] if counts else None
        return self._commonest[column]

    @cached_property
    def first(self) -> Submission:
        return Submission(*self.frame.row(0)[: len(Submission._fields)])

    @property
    def start(self) -> int:
        return self.first.at

    @cached_property
    def end(self) -> int:
        return int(self.frame["at"][-1])

    @property
    def seconds(self) -> float:
        return (self.end - self.start) / SECOND

    @cached_property
    def gaps(self) -> list[float]:
        """The seconds from each row to the next."""
        return (self.frame["at"].diff().slice(1) / SECOND).to_list()

    @cached_property
    def blur(self) -> float:
        """How far off a gap can be: a second, if the times are in whole seconds."""
        return 0.0 if any(at % SECOND for at in self.sample("at")) else 1.0

    def more_than(self, count: int, seconds: float) -> bool:
        """Whether more than so many of them come within so many seconds."""
        return len(self) > count and (self.frame["at"].diff(count) < seconds * SECOND).any()

    def counts_up(self, fewest: int) -> bool:
        """Whether the client's own count of its tries shows a run of at least so many."""
        tries = self.frame["attempt"].drop_nulls()
        return tries.n_unique() >= fewest and (tries.diff() == 1).sum() >= (tries > 0).sum() / 2

    @cached_property
    def rhythm(self) -> Rhythm:
        return Rhythm(self.gaps, self.blur, self.restarts)

    @property
    def restarts(self) -> list[int]:
        """The gaps after which one call follows another, or the count of tries starts again."""
        if self.works is not None:
            works = self.works.head(MOST_GAPS + 1).to_list()
            turns = [index for index, (a, b) in enumerate(pairwise(works)) if a != b]
            return turns if len(turns) < 1.1 * len(set(works)) else []
        tries = self.frame["attempt"].head(MOST_GAPS + 1).to_list() if self.has("attempt") else []
        return [index for index, (a, b) in enumerate(pairwise(tries)) if b == 1 and (a or 0) > 1]

    @cached_property
    def works(self) -> pl.Series | None:
        """The ids or payloads of the rows, if most have one and they are not all the same."""
        works = self.frame["work" if self.has("work") else "payload"]
        return (
            works if works.count() >= len(self) / 2 and works.drop_nulls().n_unique() > 1 else None
        )

    @cached_property
    def told_waits(self) -> list[float | None]:
        """For each row, how long the server is known to have asked the client to wait."""
        if not (self.has("retry_after") or self.has("wait")):
            return [None] * len(self)
        return self.frame.select(TOLD_WAIT).to_series().to_list()

    @property
    def of_messages(self) -> bool:
        return "message" in self.frame.columns

    @cached_property
    def retried(self) -> bool:
        """Whether the log itself says that these are retries."""
        return self.has("attempt") or self.has("wait")

    @cached_property
    def program(self) -> bool:
        """Whether a person is known not to be behind each one."""
        if self.retried or self.of_messages:
            return self.retried
        return traffic.is_program(self.first, self.commonest("agent"))

    @property
    def cause(self) -> str | None:
        """Why the rows failed, in the log's words if it has any."""
        found = self.commonest("cause") or self.commonest("status") or self.commonest("outcome")
        if found == Outcome.UNEXPECTED:
            return None
        return f"status {found}" if isinstance(found, int) else found
