"""A whole ledger as JSON Lines: a header, events, blobs, pauses and a closing checksum."""

import base64
import hashlib
import re
import shutil
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, NamedTuple

from pydantic_core import from_json, to_json

from retryledger.adapters.store.backends.base import Session
from retryledger.adapters.store.event_store import as_bytes
from retryledger.adapters.store.queries import pauses
from retryledger.adapters.store.rebuild import rebuild, stored_events
from retryledger.adapters.store.tables import BLOBS, PAUSES, secret, set_secret
from retryledger.adapters.text import name_of
from retryledger.domain.errors import InvalidInput
from retryledger.projections.tables import Row, Table

FORMAT = 3

_BATCH_BYTES = 2 * 2**20
_LONGEST_HEADER = 4096
_LONGEST_LINE = 2**30
_EVENT_COLUMNS = "originator_id text, originator_version bigint, topic text, state bytea"


@dataclass(frozen=True)
class Transferred:
    events: int
    blobs: int


class _Pause(NamedTuple):
    field: str
    value: str
    at: int


class _Event(NamedTuple):
    id: str
    version: int
    topic: str
    state: bytes
    position: int
    """0 if it follows on from the one before."""


_Record = _Event | _Pause | Row | int | bytes
"""A plain row is a blob, a number is the last position given out, and bytes are the secret."""


def export_ledger(session: Session, file: IO[bytes]) -> Transferred:
    checksum = hashlib.sha256()

    def write(line: bytes) -> None:
        checksum.update(line)
        file.write(line + b"\n")

    write(to_json({"retryledger": "export", "format": FORMAT, "secret": secret(session).hex()}))
    events = blobs = position = 0
    for stored in stored_events(session):
        head: dict[str, Any] = {"id": stored.originator_id, "topic": str(stored.topic)}
        if stored.id != position + 1:
            head["position"] = stored.id
        write(_event_line(head, stored.originator_version, as_bytes(stored.state)))
        events, position = events + 1, stored.id
    if (last := session.last_position()) > position:
        write(to_json({"last_position": last}))
    sql = f"SELECT {BLOBS.columns} FROM rl_blobs ORDER BY job_id, ref"
    for job_id, ref, role, at, data in session.stream(sql):
        text = base64.b64encode(as_bytes(data)).decode()
        write(to_json({"id": job_id, "ref": ref, "role": role, "at": at, "base64": text}))
        blobs += 1
    for field, value, at in session.stream("SELECT field, value, at FROM rl_pauses ORDER BY 1, 2"):
        write(to_json({f"paused_{field}": value, "at": at}))
    write(to_json({"events": events, "blobs": blobs, "sha256": checksum.hexdigest()}))
    return Transferred(events, blobs)


def _event_line(head: dict[str, Any], version: int, state: bytes) -> bytes:
    if (found := _object(state)) and b"\n" not in state:
        if found.get("version") != version:
            head = head | {"version": version}
        return b'%b,"event":%b}' % (to_json(head)[:-1], state)
    # It goes as it is, so that one damaged event does not spoil the backup of all the others.
    return to_json(head | {"version": version, "damaged": base64.b64encode(state).decode()})


@contextmanager
def checked_export(path: Path) -> Iterator[IO[bytes]]:
    """Open an export, or standard input for `-`, and read it through once to check it."""
    with ExitStack() as stack:
        try:
            file = sys.stdin.buffer if str(path) == "-" else stack.enter_context(path.open("rb"))
            if not file.seekable():
                piped, file = file, stack.enter_context(tempfile.TemporaryFile())
                shutil.copyfileobj(piped, file)
            for _ in _records(file, name_of(path)):
                pass
        except OSError as error:
            raise InvalidInput(f"cannot read {name_of(path)}: {error.strerror}") from None
        yield file


def import_ledger(session: Session, checked: IO[bytes]) -> Transferred:
    """Fill an empty ledger, in the caller's one transaction.

    Events keep their positions, so that whoever follows them can go on in the new ledger.
    """
    if session.recorder.max_notification_id():
        raise InvalidInput("the ledger already holds events; import into a new one")
    table = Table("events", f"{_EVENT_COLUMNS}, {session.POSITION} bigint", key=session.POSITION)
    used = session.last_position()
    rows: defaultdict[Table, list[Row]] = defaultdict(list)
    size = blobs = position = 0
    for record in _records(checked, "the export"):
        if isinstance(record, _Event):
            position = max(position + 1, record.position)
            rows[table].append((*record[:-1], used + position))
            size += len(record.state)
        elif isinstance(record, int):
            position = max(position, record)
        elif isinstance(record, bytes):
            set_secret(session, record)
        elif isinstance(record, _Pause):
            session.upsert(PAUSES, [record])
        else:
            rows[BLOBS].append(record)
            size, blobs = size + len(record[-1]) + 200, blobs + 1
        if size >= _BATCH_BYTES:
            session.upsert_all(rows.items())
            rows.clear()
            size = 0
    session.upsert_all(rows.items())
    events = rebuild(session)
    session.skip_to(used + position)
    return Transferred(events, blobs)


def _records(file: IO[bytes], name: str) -> Iterator[_Record]:
    def refuse(why: str) -> InvalidInput:
        return InvalidInput(f"{name} {why}; nothing was imported")

    # The checksum leaves out line ends and blank lines, which a copy may well have changed.
    # Any file may be given by mistake, so little is read until its header has been seen.
    file.seek(0)
    first = b""
    raw = iter(lambda: file.readline(_LONGEST_LINE if first else _LONGEST_HEADER), b"")
    stripped = (line.removeprefix(b"\xef\xbb\xbf").strip() for line in raw)
    lines = ((number, line) for number, line in enumerate(stripped, 1) if line)
    _, first = next(lines, (0, b""))
    header = _object(first)
    if header.get("retryledger") != "export" or not isinstance(header.get("format"), int):
        raise refuse("is not a retryledger export in UTF-8" if first else "is empty")
    if header.get("format") not in range(1, FORMAT + 1):
        raise refuse("is from a newer retryledger, so upgrade to read it")
    if re.fullmatch("[0-9a-f]{32}", str(header.get("secret"))):
        yield bytes.fromhex(header["secret"])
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


def _record(found: dict[str, Any]) -> _Record:
    if "topic" in found:
        if "event" in found:
            version = found["version"] if "version" in found else found["event"]["version"]
            state = to_json(found["event"])
        else:
            version, state = found["version"], base64.b64decode(found["damaged"], validate=True)
        position = int(found.get("position", 0))
        return _Event(str(found["id"]), int(version), str(found["topic"]), state, position)
    if "last_position" in found:
        return int(found["last_position"])
    for field in pauses.FIELDS:
        if f"paused_{field}" in found:
            return _Pause(field, str(found[f"paused_{field}"]), int(found["at"]))
    data = base64.b64decode(found["base64"], validate=True)
    return str(found["id"]), str(found["ref"]), str(found["role"]), int(found["at"]), data
