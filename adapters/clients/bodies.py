"""What tells one upload from another, found without reading or moving any stream."""

import io
import os
import stat
from collections.abc import Iterable
from typing import Any


def of_value(value: Any) -> bytes | None:
    """The body itself, or a stand-in for a file on disk. None if only reading it could tell."""
    if value is None:
        return b""
    value = getattr(value, "_file", value)  # asked for its number, a spooled file moves to disk
    if isinstance(value, bytes):
        return value
    if isinstance(value, str):
        return value.encode("utf-8", "surrogatepass")
    if isinstance(value, bytearray | memoryview):
        return bytes(value)
    try:
        if isinstance(value, io.BytesIO | io.StringIO):
            return of_value(value.getvalue())
        found = os.fstat(value.fileno())
    except (AttributeError, OSError, TypeError, ValueError):
        return None
    if not stat.S_ISREG(found.st_mode):
        return None
    return f"file {found.st_ino} {found.st_size} {found.st_mtime_ns}".encode()


def of_parts(values: Iterable[Any]) -> bytes | None:
    """A stand-in for a multipart form, given the names and contents of its parts."""
    parts = []
    for value in values:
        if (part := of_value(value)) is None:
            return None
        parts.append(part)
    return b"\0".join(parts)
