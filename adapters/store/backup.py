"""A whole ledger as JSON Lines: a header, events, blobs, paused tags and a closing checksum."""

import base64
import hashlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, NamedTuple

from eventsourcing.persistence import StoredEvent
from pydantic_core import from_json, to_json

from retryledger.adapters.store.backends.base import Session
from retryledger.adapters.store.rebuild import rebuild, stored_events
from retryledger.adapters.store.tables import BLOBS, HELD_TAGS
from retryledger.domain.errors import InvalidInput, StoreError
from retryledger.projections.projector import Row

FORMAT = 2

_BATCH_BYTES = 2 * 2**20
_LONGEST_LINE = 2**30


@dataclass(frozen=True)
class Transferred:
    events: int
    blobs: int


class _HeldTag(NamedTuple):
    tag: str
    at: int


def export_ledger(session: Session, file: IO[bytes]) -> Transferred:
    checksum = hashlib.sha256()

    def write(line: bytes) -> None:
        checksum.update(line)
        file.write(line + b"\n")

    write(to_json({"retryledger": "export", "format": FORMAT}))
    events = blobs = 0
    for stored in stored_events(session):
        head = to_json({"id": stored.originator_id, "topic": stored.topic})
        write(b'%b,"event":%b}' % (head[:-1], stored.state))
        events += 1
    sql = f"SELECT {BLOBS.columns} FROM rl_blobs ORDER BY job_id, ref"
    for job_id, ref, role, at, data in session.stream(sql):
        text = base64.b64encode(data).decode()
        write(to_json({"id": job_id, "ref": ref, "role": role, "at": at, "base64": text}))
        blobs += 1
    for tag, at in session.stream("SELECT tag, at FROM rl_held_tags ORDER BY tag"):
        write(to_json({"paused_tag": tag, "at": at}))
    write(to_json({"events": events, "blobs": blobs, "sha256": checksum.hexdigest()}))
    return Transferred(events, blobs)


def check_export(path: Path) -> None:
    for _ in _records(path):
        pass


def import_ledger(session: Session, path: Path) -> Transferred:
    """Fill an empty ledger, in the caller's one transaction. Call `check_export` first."""
    if session.recorder.max_notification_id():
        raise InvalidInput("the ledger already holds events; import into a new one")
    events: list[StoredEvent] = []
    blobs: list[Row] = []
    size = blob_count = 0

    def flush() -> None:
        session.events.recorder.insert_events(events)
        session.upsert(BLOBS, blobs)
        events.clear()
        blobs.clear()

    for record in _records(path):
        if isinstance(record, StoredEvent):
            events.append(record)
            size += len(record.state)
        elif isinstance(record, _HeldTag):
            session.upsert(HELD_TAGS, [record])
        else:
            blobs.append(record)
            size += len(record[-1]) + 200
            blob_count += 1
        if size >= _BATCH_BYTES:
            flush()
            size = 0
    flush()
    try:
        return Transferred(rebuild(session), blob_count)
    except StoreError as error:
        raise InvalidInput(f"{path}: {error}; nothing was imported") from None


def _records(path: Path) -> Iterator[StoredEvent | Row]:
    if path.is_fifo():
        raise InvalidInput(
            f"{path} is a pipe; an export is checked before it is used, so give a file"
        )
    try:
        with path.open("rb") as file:
            yield from _read(file, str(path))
    except OSError as error:
        raise InvalidInput(f"cannot read {path}: {error.strerror}") from None


def _read(file: IO[bytes], name: str) -> Iterator[StoredEvent | Row]:
    def refuse(why: str) -> InvalidInput:
        return InvalidInput(f"{name} {why}; nothing was imported")

    # The checksum leaves out line ends and blank lines, which a copy may well have changed.
    raw = iter(lambda: file.readline(_LONGEST_LINE), b"")
    stripped = (line.removeprefix(b"\xef\xbb\xbf").strip() for line in raw)
    lines = ((number, line) for number, line in enumerate(stripped, 1) if line)
    _, first = next(lines, (0, b""))
    header = _object(first)
    if header.get("retryledger") != "export":
        raise refuse("is not a retryledger export in UTF-8" if first else "is empty")
    if header.get("format") not in range(1, FORMAT + 1):
        raise refuse("is from a newer retryledger, so upgrade to read it")
    checksum = hashlib.sha256(first)
    for number, line in lines:
        found = _object(line)
        if "sha256" in found:
            if found["sha256"] != checksum.hexdigest():
                raise refuse("is damaged: its checksum does not match")
            if next(lines, None):
                raise refuse(f"is damaged: it goes on after its last record, line {number}")
            return
        checksum.update(line)
        try:
            yield _record(found)
        except (KeyError, TypeError, ValueError):
            raise refuse(f"is damaged or cut short at line {number}") from None
    raise refuse("is cut short: its closing record is missing")


def _object(line: bytes) -> dict[str, Any]:
    try:
        found = from_json(line)
    except ValueError:
        return {}
    return found if isinstance(found, dict) else {}


def _record(found: dict[str, Any]) -> StoredEvent | Row:
    if "event" in found:
        version = int(found["event"]["version"])
        return StoredEvent(str(found["id"]), version, str(found["topic"]), to_json(found["event"]))
    if "paused_tag" in found:
        return _HeldTag(str(found["paused_tag"]), int(found["at"]))
    data = base64.b64decode(found["base64"], validate=True)
    return str(found["id"]), str(found["ref"]), str(found["role"]), int(found["at"]), data
