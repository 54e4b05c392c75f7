"""What one visitor asks of one page: its parameters, and its place in each list."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar
from urllib.parse import urlencode

from retryledger.adapters.config.settings import Config
from retryledger.adapters.store.backends.base import Session
from retryledger.adapters.store.unit_of_work import Transaction
from retryledger.domain.errors import InvalidInput

T = TypeVar("T")
Values = dict[str, Any]
"""What a template is given."""

PAGE = 50


@dataclass(frozen=True)
class Page(Generic[T]):
    rows: Sequence[T]
    name: str
    number: int
    offset: int
    total: int
    previous: str | None
    next: str | None


class Query:
    """Links repeat only the parameters that a page has read, as it cleaned them."""

    def __init__(self, given: Mapping[str, str]) -> None:
        self._given = given
        self._kept: dict[str, str] = {}

    def text(self, name: str, clean: Callable[[str], str]) -> str | None:
        self._kept[name] = clean(self._given.get(name, "").strip()[:2000])
        return self._kept[name] or None

    def flag(self, name: str) -> bool:
        return bool(self.text(name, lambda text: text and "1"))

    @property
    def kept(self) -> dict[str, str]:
        return {name: value for name, value in self._kept.items() if value}

    def link(self, **changes: object) -> str:
        merged = self._kept | changes
        return "?" + urlencode({name: value for name, value in merged.items() if value})

    def page(
        self, name: str, total: int, fetch: Callable[[int, int], Sequence[T]], size: int = PAGE
    ) -> Page[T]:
        """`fetch` takes a limit and an offset."""
        number, last = self.number(name), max(1, -(-total // size))
        offset = (number - 1) * size
        rows = fetch(size, offset) if offset < total else []
        previous = self.link(**{name: min(number - 1, last)}) if number > 1 else None
        following = self.link(**{name: number + 1}) if number < last else None
        return Page(rows, name, number, offset, total, previous, following)

    def page_of(self, name: str, rows: Sequence[T], size: int = PAGE) -> Page[T]:
        return self.page(name, len(rows), lambda n, skip: rows[skip : skip + n], size)

    def number(self, name: str) -> int:
        given = self._given.get(name, "1")
        if not re.fullmatch(r"[1-9][0-9]{0,6}", given):
            raise InvalidInput("a page's number is from 1 to 9999999")
        return int(given)


@dataclass(frozen=True)
class Visit:
    transaction: Transaction
    config: Config
    query: Query
    show_replies: bool

    @property
    def session(self) -> Session:
        return self.transaction.session
