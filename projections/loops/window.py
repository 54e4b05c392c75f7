"""The part of an endless log that the judge is shown. Its size has a fixed limit.

The latest rows are all kept. Of earlier ones, only those of jobs that could become a loop are, so
that a slow loop is not pushed out by a busy server's healthy traffic.
"""

import polars as pl

from retryledger.projections.loops.frames import FAILED, REDIRECTED, SCHEMA, WRITES
from retryledger.projections.loops.messages import LINES
from retryledger.projections.loops.sameness import without_challenges
from retryledger.projections.loops.thresholds import Thresholds

LATEST_ROWS = 20_000
REPEATING_ROWS, STRAY_ROWS, MESSAGE_ROWS = 15_000, 5000, 20_000
_OF_ONE_JOB = 1000
_REPEATS = 3

_TROUBLED = FAILED | REDIRECTED
_KEY = pl.col("key")


class Window:
    def __init__(self, thresholds: Thresholds) -> None:
        self._keys = thresholds.keys
        self._of_one = max(_OF_ONE_JOB, 2 * thresholds.daily_successes, 2 * thresholds.failures)
        self._fewest = min(_REPEATS, thresholds.fewest)
        self._rows = self._keyed_rows(pl.DataFrame(schema=SCHEMA))
        self._messages = _keyed_messages(pl.DataFrame(schema=LINES))
        self._trimmed = self._earlier = 0
        """How many of the rows, from the first, are kept only for their job's sake."""

    def __len__(self) -> int:
        return self._rows.height + self._messages.height

    @property
    def fullness(self) -> float:
        """How much has been added since the last `trim`, as a share of the latest rows."""
        return (len(self) - self._trimmed) / LATEST_ROWS

    def add(self, rows: pl.DataFrame, messages: pl.DataFrame) -> bool:
        """Returns whether any of these could make a loop, or add to one."""
        self._rows = pl.concat([self._rows, self._keyed_rows(rows)])
        self._messages = pl.concat([self._messages, _keyed_messages(messages)])
        return bool(messages.height or rows.select((_TROUBLED | WRITES).any()).item())

    def frames(self) -> tuple[pl.DataFrame, pl.DataFrame]:
        """The submissions and the messages."""
        # Without the successes around them, scattered old failures would look like one run.
        repeats = self._repeats(_TROUBLED | WRITES)
        rows = self._rows.filter(repeats | (pl.int_range(pl.len()) >= self._earlier))
        return rows.drop("key").cast(SCHEMA), self._messages.drop("key").cast(LINES)

    def trim(self) -> None:
        # A challenge is only known by its answer, which is not kept.
        rows = without_challenges(self._rows).with_row_index("row")
        latest = rows.tail(LATEST_ROWS)
        if rows.height > latest.height:
            rows = rows.filter((_TROUBLED | WRITES).any().over(_KEY))
            failing = _TROUBLED.any().over(_KEY)
            # Each sort has its own room, so that a flood of one cannot push out another.
            parts = (
                self._most_recent(rows.filter(sort, self._repeats(counts) == often), most, counts)
                for sort, counts in ((failing, _TROUBLED), (~failing, WRITES))
                for often, most in ((True, REPEATING_ROWS), (False, STRAY_ROWS))
            )
            earlier = pl.concat(parts).filter(pl.col("row") < latest["row"][0])
            self._earlier = earlier.height
            self._rows = plain_copy(pl.concat([earlier.sort("row"), latest]).drop("row"))
        messages = self._messages.with_row_index("row")
        kept = self._most_recent(messages, MESSAGE_ROWS, pl.col("row") >= 0)
        self._messages = plain_copy(kept.drop("row"))
        self._trimmed = len(self)

    def _repeats(self, counts: pl.Expr) -> pl.Expr:
        return counts.sum().over(_KEY) >= self._fewest

    def _most_recent(self, rows: pl.DataFrame, most: int, counts: pl.Expr) -> pl.DataFrame:
        """The last rows of the keys that most recently had one that `counts`."""
        rows = rows.filter((pl.len() - pl.int_range(pl.len())).over(_KEY) <= self._of_one)
        keys = rows.group_by(_KEY).agg(pl.len(), last=pl.col("row").filter(counts).max())
        keys = keys.drop_nulls().sort("last", descending=True)
        keys = keys.filter(pl.col("len").cum_sum() <= max(most, self._of_one))
        return rows.filter(_KEY.is_in(keys["key"].implode()))

    def _keyed_rows(self, rows: pl.DataFrame) -> pl.DataFrame:
        return plain_copy(rows).with_columns(key=pl.struct(self._keys).hash())


def _keyed_messages(messages: pl.DataFrame) -> pl.DataFrame:
    shape = pl.col("message").str.replace_all("[0-9][0-9a-fA-F-]*", "").str.head(120)
    return plain_copy(messages).with_columns(key=shape.hash())


def plain_copy(rows: pl.DataFrame) -> pl.DataFrame:
    """Rows that can be kept for long, because they hold on to nothing else.

    Polars forgets no category while any column has one, and rows that are picked from a frame
    keep all of its text in memory.
    """
    plain = rows.with_columns(pl.col(pl.Categorical).cast(pl.String))
    return pl.DataFrame.deserialize(plain.rechunk().serialize())
