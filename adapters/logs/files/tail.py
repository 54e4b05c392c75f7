"""The bytes of logs as they are written, through rotation and truncation."""

import os
import stat
import sys
from collections import deque
from collections.abc import Generator, Sequence
from contextlib import suppress
from threading import Condition, Thread

from retryledger.adapters.text import CHUNK_BYTES, StrPath, chunks_of, is_plain, name_of
from retryledger.domain.errors import InvalidInput

Chunks = Generator[bytes, None, None]
"""One file's bytes from its first. It never waits, and gives `b""` if nothing new has come."""

_MARK_BYTES = 1024
_REMEMBERED = 1000


class Tail:
    """Keeps track of the files at some paths. A path that is rotated has one after another."""

    def __init__(self, paths: Sequence[StrPath]) -> None:
        self._new: list[tuple[str, Chunks]] = []
        self._files: dict[str, list[_File]] = {}
        self._starts: deque[tuple[str, bytes]] = deque(maxlen=_REMEMBERED)
        self.has_pipe = False
        for path in {os.path.realpath(path): os.fspath(path) for path in paths}.values():
            try:
                self._new.append((name_of(path), self._open(path)))
            except OSError as error:
                self.close()
                raise InvalidInput(f"cannot read {name_of(path)}: {error.strerror}") from None

    @property
    def may_grow(self) -> bool:
        return bool(self._files)

    def new_files(self) -> list[tuple[str, Chunks]]:
        """The names and bytes of those that have appeared since the last call."""
        new, self._new = self._new, []
        for path, files in self._files.items():
            with suppress(OSError):  # between the steps of a rotation, the path has no file
                if not files[-1].is_at(path):
                    new.append((name_of(path), self._reopen(path, files)))
        return new

    def close(self) -> None:
        for files in self._files.values():
            for file in files:
                file.close()

    def _open(self, path: str) -> Chunks:
        if path == "-" or stat.S_ISFIFO(os.stat(path).st_mode):
            self.has_pipe = True
            return _piped(path)
        file = _File(path)
        if not is_plain(file.at(0, _MARK_BYTES)):
            file.close()
            return chunks_of(path)  # an archive among `access.log*`, which is read once
        self._files[path] = [file]
        return file.chunks()

    def _reopen(self, path: str, files: list["_File"]) -> Chunks:
        file = _File(path)
        # A writer goes on with the old file until it is told, so that stays open one more turn.
        for old in files[:-1]:
            old.retired = True
        files[:] = [files[-1], file]
        self._starts.append((path, files[0].start))
        live = ((name, it.start) for name, each in self._files.items() for it in each)
        others = tuple(start for name, start in (*self._starts, *live) if name != path and start)
        # `access.log.1` may now be what was read as `access.log`.
        return file.chunks(ignored=file.at(0, _MARK_BYTES).startswith(others))


class _File:
    def __init__(self, path: str) -> None:
        self._file = open(path, "rb", buffering=0)  # noqa: SIM115
        self.close = self._file.close
        self.start = b""
        self.retired = False

    def is_at(self, path: str) -> bool:
        return not self._file.closed and os.path.samestat(os.stat(path), self._stat())

    def at(self, position: int, size: int) -> bytes:
        self._file.seek(position)
        return self._file.read(size)

    def chunks(self, *, ignored: bool = False) -> Chunks:
        position, latest = 0, b""
        with self._file:
            # A file that was truncated may have grown past its old size since, so its size won't
            # tell. A writer that keeps its place in a truncated file leaves NULs up to there.
            while self.at(position - len(latest), len(latest)) in (latest, bytes(len(latest))):
                data = b"" if ignored else self.at(position, CHUNK_BYTES)
                if not data and (self.retired or not self._stat().st_nlink):
                    return
                self.start += data[: _MARK_BYTES - len(self.start)]
                latest = (latest + data[-_MARK_BYTES:])[-_MARK_BYTES:]
                position += len(data)
                yield data

    def _stat(self) -> os.stat_result:
        return os.fstat(self._file.fileno())


def _piped(path: str) -> Chunks:
    """Read on a thread, since no way to ask whether a pipe has data works on every system."""
    waiting, room = bytearray(), Condition()

    def fill() -> None:
        with suppress(OSError):
            pipe = sys.stdin.fileno() if path == "-" else os.open(path, os.O_RDONLY)
            while chunk := os.read(pipe, 1 << 16):
                with room:
                    room.wait_for(lambda: len(waiting) < CHUNK_BYTES)
                    waiting.extend(chunk)

    filler = Thread(target=fill, daemon=True)
    filler.start()
    while filler.is_alive() or waiting:
        with room:
            data = bytes(waiting)
            waiting.clear()
            room.notify()
        yield data
