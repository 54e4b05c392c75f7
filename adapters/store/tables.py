"""The tables that do not come from events. Changing one needs a step in migrations.MIGRATIONS."""

from retryledger.adapters.store.backends.base import Session
from retryledger.projections.tables import BYTES, INTEGER, TEXT, TIME, Table

# Each backend creates this one itself. It is only appended to, so it is declared with no key.
EVENTS = Table(
    "events",
    {
        "originator_id": TEXT,
        "originator_version": INTEGER,
        "topic": TEXT,
        "state": BYTES,
        "rowid": INTEGER,  # its position, under the name by which eventsourcing reads that
    },
    key="",
)
META = Table("meta", {"name": TEXT, "value": INTEGER}, key="name")
# Payloads, results and poll tickets: beside the events, so that they can be erased.
BLOBS = Table(
    "blobs",
    {"job_id": TEXT, "ref": TEXT, "role": TEXT, "at": TIME, "data": BYTES},
    key="job_id, ref",
    wide=True,
    secret=True,
)
# The tags and hosts that are paused. A pause is no event, so that a purge leaves no trace of it.
PAUSES = Table("pauses", {"field": TEXT, "value": TEXT, "at": TIME}, key="field, value")
# Requests from callers' own transactions: see inbox.py.
INBOX = Table(
    "inbox",
    {
        "id": TEXT,
        "at": TIME,
        "job_id": TEXT,
        "kind": TEXT,
        "configured": INTEGER,
        "url": TEXT,
        "tag": TEXT,
        "request": TEXT,
        "payload": BYTES,
        "line": TEXT,  # its ordering key, shortened for the index
    },
    key="id",
    indexes=("(at, id)", "(job_id)", "(line) WHERE line IS NOT NULL"),
    wide=True,
)
# Where each host, URL and endpoint stands, and who has the runner lease: see limits.py.
LIMITS = Table(
    "limits",
    {
        "id": TEXT,
        "scope": TEXT,
        "kind": TEXT,
        "name": TEXT,  # only for showing
        "shut_until": TIME,  # the end of an open circuit or of a server's hold
        "idle_at": TIME,  # when the row can go
        "snapshot": TEXT,
    },
    key="id",
    indexes=("(idle_at)", "(shut_until) WHERE shut_until IS NOT NULL"),
    wide=True,
)

OWN = (META, BLOBS, PAUSES, INBOX, LIMITS)


def secret(session: Session) -> bytes:
    """The ledger's own random key for the digests in masked URLs."""
    rows = session.execute("SELECT value FROM rl_meta WHERE name LIKE 'secret%' ORDER BY name")
    return b"".join(part.to_bytes(8, signed=True) for (part,) in rows)


def set_secret(session: Session, key: bytes) -> None:
    """Its 16 bytes, in an exclusive write."""
    parts = (int.from_bytes(key[start : start + 8], signed=True) for start in (0, 8))
    session.upsert(META, [(f"secret_{number}", part) for number, part in enumerate(parts)])
