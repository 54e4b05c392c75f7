"""Reading small text files however an editor saved them, and writing files whole."""

import os
import re
import sqlite3
import tomllib
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import IO, Any, NamedTuple

from retryledger.adapters.text import text_of
from retryledger.domain.errors import InvalidInput

_LARGEST = 256 * 2**20
_OWNER_ONLY = 0o600
_DESCRIPTORS = Path("/proc/self/fd")


class Output(NamedTuple):
    """A sort of file that we write, with how its name ends and how its bytes begin."""

    name: str
    suffix: str
    start: bytes


EXPORT = Output("an export", ".jsonl", b'{"retryledger"')
REPORT = Output("a report", ".html", b"<!doctype html>")
SCENARIO = Output("a scenario", ".json", b'{\n  "format"')


def read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(_LARGEST + 1)
    except OSError as error:
        raise InvalidInput(f"cannot read {path}: {error.strerror}") from None
    if len(data) > _LARGEST:
        raise InvalidInput(f"{path} is larger than {_LARGEST // 2**20} MiB")
    return text_of(data).replace("\r\n", "\n").replace("\r", "\n")


def read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(read_text(path))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise InvalidInput(f"{path} is not valid TOML: {error}") from None


@contextmanager
def replacing(path: Path, output: Output) -> Iterator[IO[bytes]]:
    """Write a file for its owner alone. It is renamed into place, so a failure changes nothing."""
    check_destination(path, output)
    if path.exists() and not path.is_file():  # a pipe or a device must not be renamed over
        with path.open("wb") as file:
            yield file
        return
    real = path.resolve()  # a link stays a link
    draft = real.with_name(f".{real.name}.{os.getpid()}.part")
    try:
        nameless = _open_nameless(real.parent)
        draft.unlink(missing_ok=True)
        flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL | getattr(os, "O_BINARY", 0)
        descriptor = os.open(draft, flags, _OWNER_ONLY) if nameless is None else nameless
        with open(descriptor, "wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
            if nameless is not None:
                # Giving src_dir_fd makes Python call linkat, which follows the link.
                os.link(f"{_DESCRIPTORS}/{nameless}", draft, src_dir_fd=nameless)
        draft.replace(real)
    except OSError as error:
        raise InvalidInput(f"cannot write {path}: {error.strerror}") from None
    finally:
        with suppress(OSError):
            draft.unlink()


def check_destination(path: Path, output: Output) -> None:
    """Only a file of the same sort may be replaced, so `--html *.log` costs no log."""
    real = path.resolve()
    if path.is_dir():
        raise InvalidInput(f"{path} is a folder; name a file")
    if not (path.exists() or real.parent.is_dir()):
        raise InvalidInput(f"cannot write {path}: its folder does not exist")
    main = real.with_name(re.sub(r"-(wal|shm|journal)$", "", real.name) or real.name)
    if any(map(_is_database, {real, main})):
        raise InvalidInput(f"cannot overwrite {path}: it belongs to a ledger or another database")
    if path.is_file() and real.suffix.lower() != output.suffix:
        with path.open("rb") as file:
            if file.read(len(output.start)) not in (b"", output.start):
                raise InvalidInput(f"will not overwrite {path}, which is not {output.name}")


def _is_database(path: Path) -> bool:
    """SQLite is asked, since closing a file of our own would drop this process's locks on it."""
    if not path.is_file() or not path.stat().st_size:
        return False
    try:
        with closing(sqlite3.connect(f"{path.as_uri()}?immutable=1", uri=True)) as connection:
            connection.execute("PRAGMA schema_version")
    except sqlite3.Error as error:
        return error.sqlite_errorcode != sqlite3.SQLITE_NOTADB
    return True


def _open_nameless(folder: Path) -> int | None:
    """On Linux, a file that has no name until it is whole, so that not even a kill leaves it."""
    if hasattr(os, "O_TMPFILE") and _DESCRIPTORS.is_dir():
        with suppress(OSError):  # not every file system has them
            return os.open(folder, os.O_WRONLY | os.O_TMPFILE, _OWNER_ONLY)
    return None
