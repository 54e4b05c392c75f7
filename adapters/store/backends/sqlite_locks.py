"""Keeps other processes from deleting a SQLite ledger's write-ahead log while we use it.

The last process to close a database deletes its log, and it knows that it is the last by the
POSIX locks that the others hold. A process can lack those locks without knowing: they are not
inherited over a fork, and they all vanish when any code in the process closes any descriptor of
the file, as copying it does. Its commits then go to a deleted file. So we hold the same locks a
second time, as Linux's open file description locks, which have neither weakness.

The offsets are those of https://www.sqlite.org/walformat.html. Call with `forks.LOCK` held.
"""

import errno
import os
import struct
import sys
from contextlib import suppress
from pathlib import Path
from weakref import WeakSet

from retryledger.domain.errors import StoreError

if sys.platform == "linux":
    import fcntl

# By the file's suffix: where the lock that says "in use" starts, and its length.
_RANGES = {"": (0x40000002, 510), "-shm": (128, 1)}


class _LockedFile:
    def __init__(self, path: Path, suffix: str) -> None:
        self.descriptor = os.open(f"{path}{suffix}", os.O_RDONLY)
        self.holders: WeakSet[object] = WeakSet()
        self.shared = self.locked = False
        self.index = Path(f"{path}-shm")
        self._range = _RANGES[suffix]

    def set(self, *, locked: bool) -> None:
        if sys.platform == "linux":
            kind = fcntl.F_RDLCK if locked else fcntl.F_UNLCK
            request = struct.pack("hhqqi4x", kind, os.SEEK_SET, *self._range, 0)
            try:
                fcntl.fcntl(self.descriptor, fcntl.F_OFD_SETLK, request)
            except OSError as error:
                if error.errno not in (errno.EINVAL, errno.ENOLCK, errno.ENOTSUP):
                    raise  # the others mean that this file system has no such locks
        self.locked = locked

    def may_close(self) -> bool:
        """Closing it would drop the locks of any connection that the application has open."""
        deleted = not os.fstat(self.descriptor).st_nlink
        return not self.holders and (deleted or not (self.shared or self.index.exists()))


# By process, device and inode. A child opens its own, because it shares its parent's locks.
_files: dict[tuple[int, int, int], _LockedFile] = {}


def hold(path: Path, holder: object, *, shared: bool) -> None:
    """`holder` has just read the database. `shared` says that the application uses it too."""
    if sys.platform != "linux":
        return
    first = False
    for suffix in _RANGES:
        with suppress(FileNotFoundError):  # which the check below explains
            found = Path(f"{path}{suffix}").stat()
            key = os.getpid(), found.st_dev, found.st_ino
            file = _files[key] = _files.get(key) or _LockedFile(path, suffix)
            file.shared |= shared
            file.holders.add(holder)
            if not file.locked:
                file.set(locked=True)
                first = True
    if first and _uses_deleted_index(path):
        raise StoreError(
            f"{path}: this process has an older connection to the file, probably from before a "
            "fork, and through it writes would be lost; close connections before forking"
        )


def release(holder: object) -> None:
    for file in _ours().values():
        file.holders.discard(holder)  # the garbage collector may have done so already
        if file.locked and not file.holders:
            file.set(locked=False)


def close_unused() -> None:
    for key, file in _ours().items():
        if key in _files and file.may_close():  # a finalizer may have got there first
            del _files[key]
            os.close(file.descriptor)


def _ours() -> dict[tuple[int, int, int], _LockedFile]:
    pid = os.getpid()
    return {key: file for key, file in list(_files.items()) if key[0] == pid}


def _uses_deleted_index(path: Path) -> bool:
    """A process's connections all use the log index that its first one mapped into memory."""
    try:
        mapped = Path("/proc/self/maps").read_bytes()
    except (FileNotFoundError, PermissionError):
        return False
    index = os.fsencode(f" {path}-shm")
    return index + b" (deleted)\n" in mapped and index + b"\n" not in mapped
