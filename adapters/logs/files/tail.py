"""The bytes of logs as they are written, through rotation and truncation."""

import os
import stat
import sys
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from threading import Condition, Thread
from typing import Protocol

from retryledger.adapters.text import CHUNK_BYTES, StrPath, is_plain, name_of, open_bytes
from retryledger.domain.errors import InvalidInput

_MARK_BYTES = 1024
_REMEMBERED = 1000


class Stream(Protocol):
    """One file's bytes from its first. A path that is rotated has one stream after another."""

    name: str

    def read(self) -> bytes | None:
        """What has come since the last call, without waiting. None once no more can come."""

    def close(self) -> None: ...


class Tail:
    """Keeps track of which streams the paths have."""

    def __init__(self, paths: Sequence[StrPath]) -> None:
        self._new: list[Stream] = []
        self._files: dict[str, list[_File]] = {}
        self._starts: deque[tuple[str, bytes]] = deque(maxlen=_REMEMBERED)
        for path in {os.path.realpath(path): os.fspath(path) for path in paths}.values():
            try:
                self._open(path)
            except OSError as error:
                raise InvalidInput(f"cannot read {name_of(path)}: {error.strerror}") from None

    @property
    def may_grow(self) -> bool:
        return bool(self._files)

    def new_streams(self) -> list[Stream]:
        for path, files in self._files.items():
            with suppress(OSError):  # between the steps of a rotation, the path has no file
                if files[-1].ended or not files[-1].is_at(path):
                    self._reopen(path, files)
        new, self._new = self._new, []
        return new

    def _open(self, path: str) -> None:
        if path == "-" or stat.S_ISFIFO(os.stat(path).st_mode):
            self._new.append(_Pipe(path))
            return
        file = _File(path)
        if is_plain(file.peek()):
            self._files[path] = [file]
            self._new.append(file)
        else:
            file.close()
            self._new.append(_Archive(path))

    def _reopen(self, path: str, files: list["_File"]) -> None:
        file = _File(path)
        # A writer goes on with the old file until it is told, so that stays open one more turn.
        for old in files[:-1]:
            old.retired = True
        files[:] = [files[-1], file]
        self._starts.append((path, files[0].start))
        live = ((name, it.start) for name, each in self._files.items() for it in each)
        others = [start for name, start in (*self._starts, *live) if name != path and start]
        if file.peek().startswith(tuple(others)):
            file.ignored = True  # `access.log.1` is now what was read as `access.log`
        self._new.append(file)


class _File:
    def __init__(self, path: str) -> None:
        self.name = name_of(path)
        self._file = open(path, "rb", buffering=0)  # noqa: SIM115
        self._identity = os.fstat(self._file.fileno())
        self._position = 0
        self._latest = b""
        self.start = b""
        self.ended = self.retired = self.ignored = False

    def is_at(self, path: str) -> bool:
        return os.path.samestat(os.stat(path), self._identity)

    def peek(self) -> bytes:
        return self._at(0, _MARK_BYTES)

    def read(self) -> bytes | None:
        # A file that was truncated may have grown past its old size since, so its size won't tell.
        before = self._at(self._position - len(self._latest), len(self._latest))
        # A writer that keeps its place in a truncated file leaves NULs up to there.
        self.ended = before not in (self._latest, bytes(len(self._latest)))
        data = b"" if self.ended or self.ignored else self._at(self._position, CHUNK_BYTES)
        if not data:
            self.ended |= self.retired or not os.fstat(self._file.fileno()).st_nlink
            return None if self.ended else b""
        self.start += data[: _MARK_BYTES - len(self.start)]
        self._latest = (self._latest + data[-_MARK_BYTES:])[-_MARK_BYTES:]
        self._position += len(data)
        return data

    def close(self) -> None:
        self.ended = True
        self._file.close()

    def _at(self, position: int, size: int) -> bytes:
        self._file.seek(position)
        return self._file.read(size)


class _Pipe:
    """Read on a thread, since no way to ask whether a pipe has data works on every system."""

    def __init__(self, path: str) -> None:
        self.name = name_of(path)
        self._data = bytearray()
        self._room = Condition()
        self._ended = False
        Thread(target=self._fill, args=(path,), daemon=True).start()

    def _fill(self, path: str) -> None:
        with suppress(OSError):
            pipe = sys.stdin.fileno() if path == "-" else os.open(path, os.O_RDONLY)
            while chunk := os.read(pipe, 1 << 16):
                with self._room:
                    self._room.wait_for(lambda: len(self._data) < CHUNK_BYTES)
                    self._data += chunk
        self._ended = True

    def read(self) -> bytes | None:
        ended = self._ended
        with self._room:
            data, self._data = bytes(self._data), bytearray()
            self._room.notify()
        return data or (None if ended else b"")

    def close(self) -> None:
        pass


class _Archive:
    """A compressed log, as among `access.log*`, which is read once."""

    def __init__(self, path: str) -> None:
        self.name = name_of(path)
        self._stack = ExitStack()
        self._chunks: Iterator[bytes] = self._stack.enter_context(open_bytes(path))

    def read(self) -> bytes | None:
        return next(self._chunks, None)

    def close(self) -> None:
        self._stack.close()
