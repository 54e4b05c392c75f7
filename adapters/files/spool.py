"""A list that may be too long for memory."""

import pickle
from collections.abc import Iterable, Iterator
from tempfile import TemporaryFile
from typing import IO, Generic, TypeVar

T = TypeVar("T")

_PAGE = 1000


class Spool(Generic[T]):
    """Append everything first, then iterate. Full pages wait in a private temporary file."""

    def __init__(self, items: Iterable[T] = ()) -> None:
        self._file: IO[bytes] | None = None
        self._pages = 0
        self._last: list[T] = []
        for item in items:
            self.append(item)

    def append(self, item: T) -> None:
        self._last.append(item)
        if len(self._last) == _PAGE:
            self._file = self._file or TemporaryFile()  # noqa: SIM115
            pickle.dump(self._last, self._file)
            self._pages += 1
            self._last = []

    def __len__(self) -> int:
        return self._pages * _PAGE + len(self._last)

    def __iter__(self) -> Iterator[T]:
        if self._file:
            self._file.seek(0)
            for _ in range(self._pages):
                yield from pickle.load(self._file)
        yield from self._last

    def __del__(self) -> None:
        if self._file:
            self._file.close()
