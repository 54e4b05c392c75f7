"""Pages of a list, and links that keep the rest of the query."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar
from urllib.parse import urlencode

from retryledger.domain.errors import InvalidInput

T = TypeVar("T")

PAGE = 50


@dataclass(frozen=True)
class Page(Generic[T]):
    rows: Sequence[T]
    name: str
    number: int
    offset: int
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

    def link(self, **changes: object) -> str:
        merged = self._kept | changes
        return "?" + urlencode({name: value for name, value in merged.items() if value})

    def page(
        self, name: str, fetch: Callable[[int, int], Sequence[T]], size: int = PAGE
    ) -> Page[T]:
        """`fetch` takes a limit and an offset. One row more than a page spares us a count."""
        given = self._given.get(name, "1")
        if not re.fullmatch(r"[1-9][0-9]{0,6}", given):
            raise InvalidInput("a page's number is from 1 to 9999999")
        number = int(given)
        offset = (number - 1) * size
        rows = fetch(size + 1, offset)
        previous = self.link(**{name: number - 1}) if number > 1 else None
        following = self.link(**{name: number + 1}) if len(rows) > size else None
        return Page(rows[:size], name, number, offset, previous, following)
