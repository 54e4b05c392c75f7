"""A whole ledger as JSON Lines: a header, events, blobs, pauses and a closing checksum."""

import base64
import hashlib
import shutil
import sys
import tempfile
from codecs import BOM_UTF8
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from pydantic_core import from_json, to_json

from retryledger.adapters.store import tables
from retryledger.adapters.store.backends.base import Session
from retryledger.adapters.store.event_store import as_bytes, stored_events
from retryledger.adapters.store.queries import pauses
from retryledger.adapters.store.rebuild import rebuild
from retryledger.adapters.store.tables import BLOBS, EVENTS, PAUSES
from retryledger.adapters.text import name_of
from retryledger.domain.errors import InvalidInput
from retryledger.projections.tables import Row, Table

FORMAT = 3

_BATCH_BYTES = 2 * 2**20
_LONGEST_HEADER = 4096
_LONGEST_LINE = 2**30


@dataclass(frozen=True)
class Transferred:
    events: int
    blobs: int


def export_ledger(session: Session, file: IO[bytes]) -> Transferred:
    checksum = hashlib.sha256()

    def write(line: bytes) -> None:
        checksum.update(line)
        file.write(line + b"\n")

    secret = tables.secret(session).hex()
    write(to_json({"retryledger": "export", "format": FORMAT, "secret": secret}))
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
    for job_id, ref, role, at, data in session.stream(sql, large=True):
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
            fault = _fault_in(file)
        except OSError as error:
            raise InvalidInput(f"cannot read {name_of(path)}: {error.strerror}") from None
        if fault:
            raise InvalidInput(f"{name_of(path)} {fault}; nothing was imported")
        yield file


def import_ledger(session: Session, checked: IO[bytes]) -> Transferred:
    """Fill an empty ledger, in the caller's one transaction.

    Events keep their positions, so that whoever follows them can go on in the new ledger.
    """
    if session.value("SELECT 1 FROM rl_events LIMIT 1"):
        raise InvalidInput("the ledger already holds events; import into a new one")
    try:
        blobs, last_position = _copy_in(session, checked)
    except (KeyError, TypeError, ValueError):  # although its checksum is right
        raise InvalidInput(
            "the export has a record that cannot be read; nothing was imported"
        ) from None
    events = rebuild(session)
    session.skip_to(last_position)
    return Transferred(events, blobs)


def _copy_in(session: Session, checked: IO[bytes]) -> tuple[int, int]:
    """Returns the number of blobs, and the last position that is taken."""
    used, rows, size = session.last_position(), defaultdict[Table, list[Row]](list), 0
    blobs = position = 0
    for line in _lines(checked):
        record = from_json(line)
        if "topic" in record:
            position = max(position + 1, record.get("position", 0))
            rows[EVENTS].append((*_event_in(record), used + position))
        elif "base64" in record:
            head = (record[name] for name in ("id", "ref", "role", "at"))
            rows[BLOBS].append((*head, base64.b64decode(record["base64"])))
            blobs += 1
        elif "last_position" in record:
            position = max(position, record["last_position"])
        elif "secret" in record:
            tables.set_secret(session, bytes.fromhex(record["secret"]))
        for field in pauses.FIELDS:
            if f"paused_{field}" in record:
                rows[PAUSES].append((field, record[f"paused_{field}"], record["at"]))
        if (size := size + len(line)) >= _BATCH_BYTES:
            session.upsert_all(rows.items())
            rows, size = defaultdict(list), 0
    session.upsert_all(rows.items())
    return blobs, used + position


def _event_in(record: dict[str, Any]) -> Row:
    event = record.get("event")
    version = record["version"] if "version" in record else record["event"]["version"]
    state = base64.b64decode(record["damaged"]) if event is None else to_json(event)
    return record["id"], version, record["topic"], state


def _fault_in(file: IO[bytes]) -> str | None:
    lines = _lines(file)
    first = next(lines, b"")
    header, checksum = _object(first), hashlib.sha256(first)
    if header.get("retryledger") != "export" or not isinstance(header.get("format"), int):
        return "is not a retryledger export in UTF-8" if first else "is empty"
    if header["format"] not in range(1, FORMAT + 1):
        return "is from a newer retryledger, so upgrade to read it"
    for line in lines:
        if b'"sha256"' in line and (expected := _object(line).get("sha256")):
            if expected != checksum.hexdigest():
                return "is damaged: its checksum does not match"
            return "is damaged: it goes on after its closing record" if any(lines) else None
        checksum.update(line)
    return "is cut short: its closing record is missing"


def _lines(file: IO[bytes]) -> Iterator[bytes]:
    """Without line ends and blank lines, which a copy may well have changed."""
    file.seek(0)
    longest = _LONGEST_HEADER  # any file may be given by mistake, so little is read at first
    while raw := file.readline(longest):
        if line := raw.removeprefix(BOM_UTF8).strip():
            yield line
            longest = _LONGEST_LINE


def _object(line: bytes) -> dict[str, Any]:
    try:
        found = from_json(line)
    except ValueError:
        return {}
    return found if isinstance(found, dict) else {}
