"""What a user can tell the readers."""

import datetime
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import polars as pl

from retryledger.adapters.logs.fields import FIELDS
from retryledger.adapters.text import encoding_named
from retryledger.domain.errors import InvalidInput

DATE_ORDERS = ("dmy", "mdy", "ymd")
OWN_KEYS = ("url", "id", "kind", "method", "client", "user", "payload", "work")
"""What `--key` can name in any format. Other names are looked up in the record."""


@dataclass(frozen=True, kw_only=True)
class ReadOptions:
    """See `retryledger.replay` for what each means."""

    format: str | None = None
    pattern: str | None = None
    columns: Mapping[str, str] = field(default_factory=dict)
    method: str | None = None
    timezone: str | None = None
    date_order: str | None = None
    year: int | None = None
    key: Sequence[str] = ()
    url_in: str | None = None
    ignore_params: Sequence[str] = ()
    ignore_query: bool = False
    fold_slash: bool = False
    date: str | None = None
    encoding: str | None = None
    true_times: bool = False
    """Refuse a time that could mean two things, because it will be stored or compared."""

    def __post_init__(self) -> None:
        if self.pattern is not None and (self.format or self.columns):
            raise InvalidInput("--pattern describes the lines itself; drop --format and --column")
        for name in self.columns.keys() - set(FIELDS):
            raise InvalidInput(f"--column {name}: no such field; choose from {', '.join(FIELDS)}")
        if self.date_order not in (None, *DATE_ORDERS):
            raise InvalidInput(f"--date-order must be one of {', '.join(DATE_ORDERS)}")
        if self.year is not None and not 1970 <= self.year <= 2068:
            raise InvalidInput("--year must be from 1970 to 2068")
        if self.encoding is not None:
            encoding_named(self.encoding)
        if self.date is not None and not 1973 <= self.first_day.year <= 2068:
            raise InvalidInput("--date must be from 1973 to 2068")
        for text in (self.pattern, self.method, self.timezone, *self.key):
            try:
                pl.Series([text], dtype=pl.String)
            except UnicodeError:
                raise InvalidInput(f"{text!r} is not valid text") from None

    @property
    def names_a_format(self) -> bool:
        return self.format is not None or self.pattern is not None

    @property
    def record_keys(self) -> list[str]:
        return [name for name in self.key if name not in OWN_KEYS]

    @property
    def first_day(self) -> datetime.date:
        """The day on which a log whose times have no date begins."""
        try:
            return datetime.date.fromisoformat(self.date or "1970-01-01")
        except ValueError:
            raise InvalidInput(f"--date {self.date!r} is not a date such as 2025-03-14") from None
